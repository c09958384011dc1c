"""Steps of the paper's recipe on SST-2, on the same batches of 16. The first step, which sets Adam up, is not timed."""

import tempfile
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pytorch_lightning
import torch
import transformers
from torch import nn

from benchmarks.speed.encoding import needed
from benchmarks.speed.harness import ROBERTA, Bench, Timed, Work, gap, now
from lightning_ood.data import BenchmarkData
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.loading import quietly
from lightning_ood.libraries import quiet_lightning
from lightning_ood.modules import Classifier

PEER = "Trainer with per-batch padding"


class Watch:
    """Notes when each step ends, and every 97th gradient of the first."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device = model, device
        self.ends: list[float] = []
        self.gradients: Any = None

    def before_update(self, *args: Any, **options: Any) -> None:
        if not self.ends:
            self.gradients = torch.cat([each.grad.flatten()[::97] for each in self.model.parameters()]).cpu().numpy()

    def after_step(self, *args: Any, **options: Any) -> None:
        self.ends.append(now(self.device))

    @property
    def result(self) -> Timed:
        return Timed(self.gradients, self.ends[-1] - self.ends[0])


def _without_dropout(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0


def _batches(steps: int) -> list[dict[str, Any]]:
    return list(islice(BenchmarkData("sst2").train_dataloader(), steps))


def ours(start: Path, device: torch.device, steps: int, exact: bool) -> Work:
    data = BenchmarkData("sst2")
    module = Classifier(data.classes, str(start))
    if exact:
        _without_dropout(module)

    def work() -> Timed:
        watch = Watch(module, device)
        hooks = {"on_before_optimizer_step": watch.before_update, "on_train_batch_end": watch.after_step}
        with quiet_lightning():
            pytorch_lightning.Trainer(
                accelerator=device.type,
                devices=1,
                max_steps=steps,
                gradient_clip_val=None if exact else 1.0,
                limit_val_batches=0,
                callbacks=[pytorch_lightning.callbacks.LambdaCallback(**hooks)],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(module, datamodule=data)
        module.zero_grad()
        return watch.result

    return work


def peer(start: Path, device: torch.device, steps: int, exact: bool) -> Work:
    with quietly():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(start)
        tokenizer = transformers.AutoTokenizer.from_pretrained(start)
    pairs = (pair for batch in _batches(steps) for pair in zip(batch["texts"], batch["labels"].tolist(), strict=True))
    rows = [{**tokenizer(text), "label": label} for text, label in pairs]
    if exact:
        _without_dropout(model)

    def work() -> Timed:
        watch, callback = Watch(model, device), transformers.TrainerCallback()
        callback.on_pre_optimizer_step, callback.on_step_end = watch.before_update, watch.after_step
        with tempfile.TemporaryDirectory() as folder:
            settings = transformers.TrainingArguments(
                folder,
                use_cpu=device.type == "cpu",
                max_steps=steps,
                per_device_train_batch_size=16,
                train_sampling_strategy="sequential",
                optim="adamw_torch_fused",
                learning_rate=2e-5,
                lr_scheduler_type="constant",
                adam_epsilon=1e-6,
                max_grad_norm=0 if exact else 1.0,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            settings._n_gpu = min(1, settings.n_gpu)  # It would spread each batch, and enlarge it, over all GPUs.
            padding = transformers.DataCollatorWithPadding(tokenizer)
            trainer = transformers.Trainer(model, settings, padding, rows, callbacks=[callback])
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
        trainer.accelerator.free_memory()
        trainer.optimizer = trainer.lr_scheduler = None
        return watch.result

    return work


def steps(bench: Bench) -> None:
    count = 6 if bench.device.type == "cpu" else 100
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        HuggingFaceEncoder(ROBERTA).save(start := Path(folder))  # So that both begin with the same head.

        def contenders(steps: int, exact: bool) -> dict[str, Any]:
            ways = {"ours": ours, PEER: peer}
            return {name: partial(way, start, bench.device, steps, exact) for name, way in ways.items()}

        found = bench.race(title := f"{count} training steps on sst2", contenders(count + 1, exact=False))
        work = (
            3
            * needed([text for batch in _batches(count + 1)[1:] for text in batch["texts"]], first_token=False)
            / bench.rate()
        )
        bench.table(title, found, {PEER: 1.2}, work)
        memory = found["ours"].peak / found[PEER].peak
        bench.check(f"Our peak memory is {memory:.2f} times the Trainer's.", memory <= 1.1)
        first, second = (each.answer for each in bench.race("Gradients", contenders(1, exact=True), 1).values())
    share = gap(first, second) / abs(second).max()
    bench.check(f"With dropout off, gradients differ by at most {share:.0e} of the largest.", share <= 1e-4)
