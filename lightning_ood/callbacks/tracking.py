"""OOD metrics before training and after each epoch."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer

from lightning_ood.callbacks.extraction import Extract
from lightning_ood.callbacks.own_module import OwnModuleTracking
from lightning_ood.callbacks.periodic import PeriodicEvaluation, corpus_of, monitors, rough_tokens
from lightning_ood.catalogue.background import background_texts
from lightning_ood.corpus.sampling import stratified_sample
from lightning_ood.corpus.splits import Corpus, Split
from lightning_ood.data.text import TextData
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.pooling import POOLINGS
from lightning_ood.errors import UserError
from lightning_ood.metrics.functional import linear_cka
from lightning_ood.modules.base import TextModule
from lightning_ood.scoring.detector_set import DetectorSet
from lightning_ood.scoring.evaluation import log_keys, measure, score_splits
from lightning_ood.scoring.instances import spec_of_instance, split_off_instances
from lightning_ood.scoring.presets import auto
from lightning_ood.scoring.specs import Spec, on_pretrained_views, resolve, views_of
from lightning_ood.scoring.supplies import ModelSupplies
from lightning_ood.scoring.views import LOGITS, Features, View, encode

_TRAIN_SIZE, _SIZE, _MIN_SIZE, _BACKGROUND_SIZE = 1000, 200, 16, 300
DEFAULT_DETECTORS = ("msp", "energy", "md_pre", "md_ft", "gnome")

log = logging.getLogger(__name__)


class OODTracker(PeriodicEvaluation):
    """Scores the detectors before training and after each epoch. It has no effect on training.

    It logs `track/<set>/<detector>/<metric>` and, of the test texts, `track/accuracy` and `cka/<pooling>`. They also
    reach `trainer.callback_metrics`, but choosing a checkpoint by them uses the test and OOD texts.

    With our own modules and DataModules, it takes a fixed, stratified sample of their texts. The sizes that you leave
    unset shrink until one evaluation reads about as many tokens as one forward pass over the training split, a third of
    an epoch's work. With any other module, give `extract` and the loaders, which are read whole unless you set sizes.

    Args:
        detectors: A list of names or settings of detectors, or names joined by commas. From Python, it may also hold
            instances, which are named after their class in lower case, and pairs `(name, instance)`.
        track_size: Texts tracked from the validation split, the test split and each OOD set: up to 200 if unset.
            0 turns tracking off. The evaluation after training always uses whole splits.
        track_train_size: Training texts that the tracked detectors are fitted on: up to 1000 if unset.
        track_every_n_steps: Also track, and probe, after every so many optimiser steps.
        extract: Takes the module and a batch, and returns a dict with the `features` and, if there are any, `logits`
            and `labels`. The views `pre.*` are those features before the first step, and `ft.*` are the current ones.
        train: A loader of the rows that the detectors are fitted on.
        validation: One of familiar rows, which scale the parts of a fusion such as `gnome`.
        test: One of familiar rows, to set against each OOD set.
        ood: A loader for each OOD set, by name.
        background: One of general texts, for `flats`.
    """

    def __init__(
        self,
        detectors: Sequence[Any] | str = DEFAULT_DETECTORS,
        track_size: int | None = None,
        track_train_size: int | None = None,
        track_every_n_steps: int | None = None,
        *,
        extract: Extract | None = None,
        train: Iterable[Any] | None = None,
        validation: Iterable[Any] | None = None,
        test: Iterable[Any] | None = None,
        ood: Mapping[str, Iterable[Any]] | None = None,
        background: Iterable[Any] | None = None,
    ) -> None:
        super().__init__(track_every_n_steps)
        if track_every_n_steps is not None and track_every_n_steps < 1:
            raise UserError("ood.track_every_n_steps must be at least 1, or null to track by epoch alone.")
        if (track_size or 0) < 0 or (track_train_size is not None and track_train_size < 2):
            raise UserError("ood.track_size must be at least 0, and ood.track_train_size at least 2.")
        entries = detectors.replace(",", " ").split() if isinstance(detectors, str) else detectors
        entries = list(entries) if isinstance(entries, Iterable) else [entries]
        if not entries:
            raise UserError("ood.detectors is empty. Name at least one, such as msp, which costs nothing.")
        self._entries, self._instances = split_off_instances(entries)
        self.specs = self._resolved(auto(fine_tuned=True, classes=2))
        self.track_size = track_size
        self.track_train_size = track_train_size
        self._sample: dict[str, Split] = {}
        self._pretrained: dict[str, Features] = {}
        self._own_module: OwnModuleTracking | None = None
        loaders = {"train": train, "validation": validation, "test": test, "background": background}
        if extract or ood or any(loader is not None for loader in loaders.values()):
            are_default = detectors is DEFAULT_DETECTORS
            sizes = track_size, track_train_size
            self._own_module = OwnModuleTracking(self.specs, self._instances, are_default, extract, loaders, ood, sizes)

    def _resolved(self, known: Mapping[str, Spec]) -> dict[str, Spec]:
        instances = {name: spec_of_instance(name, instance) for name, instance in self._instances.items()}
        if taken := [name for name in instances if name in self._entries]:
            raise UserError(f"Two detectors are named {min(taken)!r}. Give the instance a name, as (name, instance).")
        return resolve(self._entries, {**known, **instances}) | instances

    @property
    def state_key(self) -> str:
        """Lightning wants it to differ between a Trainer's callbacks, and to stay the same when a run is continued."""
        if self._own_module:
            extraction = self._own_module.extraction
            return self._generate_state_key(
                extract=getattr(extraction.extract, "__name__", ""), ood=self._own_module.sets
            )
        return self._generate_state_key(detectors=list(self.specs), size=self.track_size)

    def state_dict(self) -> dict[str, Any]:
        """A continued run can no longer compute the features of the model before its first step."""
        return self._own_module.extraction.state_dict() if self._own_module else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._own_module:
            self._own_module.extraction.load_state_dict(state_dict)

    def usable(self, module: TextModule, corpus: Corpus, trains: bool) -> dict[str, Spec]:
        """Return the detectors that this run can score. Without training, those are the ones on pre-trained views."""
        specs = self._resolved(auto(module.has_own_encoder(trains), len(corpus.classes)))
        for name, spec in specs.items():
            if not {view.source for view in views_of(spec)} <= set(module.source_names):
                raise UserError(
                    f"A {type(module).__name__} cannot supply the detector {name!r}. Remove it from ood.detectors. "
                    "`ppl` and `likelihood_ratio` come from a run with --config gpt2, "
                    "and `evaluate RUN --lm_run LM --detectors NAME` adds them."
                )
        if "background" in DetectorSet(specs, self._instances).needs:
            background_texts()  # Missing data shows before the training.
        if trains or module.ready:
            return specs
        if not (usable := on_pretrained_views(specs)):
            raise UserError("With max_epochs=0 only pre-trained views exist. Add md_pre to ood.detectors, or train.")
        return usable

    def sample(self, corpus: Corpus, module: TextModule) -> dict[str, Split]:
        """Choose the texts to track, which are the same for every seed."""
        detector_set, length = DetectorSet(self.specs, self._instances), module.network.max_length
        budget = rough_tokens(corpus.train, length)
        scale = 1.0
        while True:
            size = self.track_size or max(round(_SIZE * scale), _MIN_SIZE)
            train_size = self.track_train_size or max(round(_TRAIN_SIZE * scale), _MIN_SIZE, 2 * len(corpus.classes))
            sample = {
                name: stratified_sample(split, train_size if name == "train" else size)
                for name, split in corpus.splits.items()
                if corpus.ood or name == "test"
            }
            cost = sum(rough_tokens(split, length) * passes(detector_set, name) for name, split in sample.items())
            if cost <= budget or _TRAIN_SIZE * scale <= _MIN_SIZE:
                return sample
            scale *= min(0.8, budget / cost)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._sample, self._pretrained = {}, {}
        for kind, key in monitors(trainer, "track/") if stage == "fit" and trainer.is_global_zero else ():
            log.warning("%s monitors %s. Results on those test and OOD texts will be too favourable.", kind, key)
        if stage == "fit" and trainer.max_epochs != 0 and self.track_size != 0 and not self._own_module:
            if not isinstance(pl_module, TextModule) or not isinstance(trainer.datamodule, TextData):  # type: ignore[attr-defined]
                raise UserError(
                    "With a module or data of your own, tell OODTracker how to get features: "
                    "OODTracker(detectors, extract=function, train=loader, validation=loader, test=loader, "
                    'ood={"name": loader}).'
                )
            module, corpus = pl_module, corpus_of(trainer)
            if self.usable(module, corpus, trains=True) and (corpus.ood or module.main_view == LOGITS):
                self._sample = self.sample(corpus, module)

    def measure(self, module: TextModule, placement: Placement, step: int) -> dict[str, float]:
        if self._own_module and self.track_size != 0:
            return self._own_module.measure(module, placement, step)
        if not self._sample:
            return {}
        detector_set, sources = DetectorSet(self.specs, self._instances), module.sources()
        poolings: list[str] = []
        test_views: set[View] = set()
        if classifies := module.main_view == LOGITS:
            read = {view.output for view in detector_set.views("test") if view.source == "ft"}
            poolings = [name for name in POOLINGS if name in read or name == "last_cls"]
            test_views = {LOGITS, *(View(source, name) for source in ("pre", "ft") for name in poolings)}
            if not step:  # Fine-tuning has not changed the encoder yet, so one pass serves both.
                sources["pre"] = sources["ft"]
        has_ood_sets = len(self._sample) > 1
        features = {}
        for name, split in self._sample.items():
            known = self._pretrained.get(name, {})
            views = (detector_set.views(name) if has_ood_sets else set()) | (test_views if name == "test" else set())
            features[name] = known | encode(split.texts, views - set(known), sources, placement, f"Tracking {name}")
            unchanging = ("pre", "base_lm")
            self._pretrained[name] = {view: rows for view, rows in features[name].items() if view.source in unchanging}
        if placement.rank:
            return {}
        test, labels = features["test"], self._sample["test"].labels
        metrics = {}
        if has_ood_sets:
            supplies = ModelSupplies(module.sources(), placement, _BACKGROUND_SIZE)
            metrics = log_keys(
                "track", measure(score_splits(detector_set, self._sample, features, placement.device, supplies))
            )
        if classifies and labels:
            metrics["track/accuracy"] = module.summarise(test[LOGITS], torch.tensor(labels))["accuracy"]
        metrics["track/texts"] = sum(map(len, self._sample.values()))
        drifts = {name: linear_cka(test[View("pre", name)], test[View("ft", name)]) for name in poolings}
        return metrics | log_keys("cka", drifts)


def passes(detector_set: DetectorSet, split: str) -> int:
    """Count the passes over `split` that the model in training must make. Pre-trained features are computed once."""
    views = detector_set.views(split)
    dropout = [int(view.output.removeprefix("passes")) for view in views if view.source == "mc"]
    return max(dropout, default=0) + any(view.source in ("ft", "lm") for view in views)
