"""`Guard.fit`: training in memory, with no run directory, logger or lasting change to the process."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment

from lightning_ood.catalogue import Corpus
from lightning_ood.catalogue.examples import Example, cell_text, checked_label, checked_text
from lightning_ood.catalogue.own import own_corpus
from lightning_ood.data import BenchmarkData
from lightning_ood.data.custom import Own, epochs_for
from lightning_ood.encoding.devices import if_out_of_memory
from lightning_ood.encoding.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.experiments.quiet import quiet_lightning
from lightning_ood.guard import Guard
from lightning_ood.guard.plan import Plan
from lightning_ood.guard.settings import GuardSettings
from lightning_ood.modules import Classifier
from lightning_ood.progress import progress
from lightning_ood.scoring.presets import auto
from lightning_ood.scoring.specs import Spec
from lightning_ood.scoring.views import encode
from lightning_ood.texts import one_a_row

BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"


def plan_for(
    module: Classifier, data: BenchmarkData, settings: GuardSettings, trains: bool, known: Mapping[str, Spec]
) -> Plan:
    names = {**auto(module.has_own_encoder(trains), len(data.corpus.classes)), **known}
    return Plan(settings, data.corpus, names, classifies=trains or module.ready, given=bool(module.classifier))


def corpus_of(
    texts: Iterable[Any], labels: Iterable[Any] | None, groups: Iterable[Any] | None, calibration: Any, seed: int
) -> Corpus:
    train = _examples(texts, "texts")
    if labels is not None:
        values = enumerate(_column(labels, "labels", len(train)))
        train = [train[row]._replace(label=checked_label(value, f"labels[{row}]")) for row, value in values]
    if groups is not None:
        values = enumerate(_column(groups, "groups", len(train)))
        train = [train[row]._replace(group=cell_text(value)) for row, value in values]
    given = {"train": train} | ({} if calibration is None else {"calibration": _examples(calibration, "calibration")})
    return own_corpus(given, "`texts`", seed, with_test=False)


def _examples(texts: Iterable[Any], name: str) -> list[Example]:
    placed = ((f"{name}[{row}]", text) for row, text in enumerate(one_a_row(texts, name)))
    if not (examples := [Example(where, checked_text(text, where)) for where, text in placed]):
        raise UserError(f"`{name}` is empty. Give a list of texts.")
    return examples


def _column(values: Iterable[Any], name: str, rows: int) -> list[Any]:
    if len(column := list(one_a_row(values, name))) != rows:
        raise UserError(f"There are {rows} texts and {len(column)} {name}. Give one for each text.")
    return column


def fit_guard(
    corpus: Corpus,
    settings: GuardSettings,
    model: Mapping[str, Any],
    epochs: int | None,
    seed: int,
    placement: Placement,
) -> Guard:
    """`model` has arguments of `Classifier`."""
    if epochs is not None and (not isinstance(epochs, int) or epochs < 1):
        raise UserError(f"epochs is {epochs!r}. Give at least 1, or freeze_encoder=True to fine-tune nothing.")
    data = BenchmarkData(Own(lambda: corpus))
    data.order_seed = seed
    backbone = model["backbone"] or model["classifier"] or BACKBONE
    with placement.isolated_random_state(), torch.inference_mode(False), torch.enable_grad():
        torch.manual_seed(seed)
        module = Classifier(data.classes, **{**model, "backbone": backbone, "select_by": "loss"})
        module.align(data)
        plan = plan_for(module, data, settings, module.fine_tunes, {})
        if module.fine_tunes:
            _fine_tune(module, data, epochs or epochs_for(len(corpus.train), data.batch_size), placement)
        elif module.network.linear is not None:
            module.fit_head(data.corpus, placement)
        features = {
            name: encode(
                data.corpus.splits[name].texts, plan.views(name), module.sources(), placement, f"Encoding {name}"
            )
            for name in ("train", "validation", "calibration")
        }
        return plan.build(module.encoders(module.fine_tunes), features, placement)


class _BestEpoch(Callback):
    """Shows the steps, and keeps in memory the weights with the lowest validation loss."""

    def __init__(self, bar: Any) -> None:
        self.bar = bar
        self.loss = float("inf")
        self.weights: dict[str, torch.Tensor] = {}

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (loss := float(trainer.callback_metrics["val/loss"])) < self.loss:
            self.loss = loss
            self.weights = {key: value.to("cpu", copy=True) for key, value in pl_module.state_dict().items()}

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt):  # Lightning would end the process, and a notebook with it.
            raise exception


def _fine_tune(module: Classifier, data: BenchmarkData, epochs: int, placement: Placement) -> None:
    device = placement.device
    steps = epochs * -(-len(data.corpus.train) // data.batch_size)
    remedy = "Lower `max_length`, choose a smaller `backbone`, or fine-tune nothing with freeze_encoder=True."
    with quiet_lightning(), if_out_of_memory(remedy), progress("Fine-tuning", "steps", steps) as bar:
        best = _BestEpoch(bar)
        Trainer(
            accelerator=device.type,
            devices=1 if device.index is None or device.type == "cpu" else [device.index],
            plugins=[LightningEnvironment()],  # One process, even inside a cluster's job.
            precision="bf16-mixed" if placement.precision == "bfloat16" else "32-true",
            max_epochs=epochs,
            gradient_clip_val=1.0,
            callbacks=[best],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        ).fit(module, datamodule=data)
    if not best.weights:
        raise UserError(f"Fine-tuning gave NaN at the rate {module.lr:g}. Give a lower `lr`.")
    module.load_state_dict(best.weights)
    module.zero_grad()
