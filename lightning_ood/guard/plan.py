"""From a model's features to its guard: the way that runs and `Guard.fit` share."""

import logging
from collections.abc import Mapping

import torch
from torch.nn.functional import normalize

from lightning_ood.catalogue import Corpus, Split
from lightning_ood.catalogue.benchmark import Label
from lightning_ood.encoding.encoder import Encoder
from lightning_ood.encoding.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.guard import neighbours
from lightning_ood.guard.calibration import Calibration, Guarantee, check_share
from lightning_ood.guard.guard import Guard
from lightning_ood.guard.neighbours import TrainingTexts
from lightning_ood.guard.scorer import Scorer
from lightning_ood.guard.settings import GuardSettings
from lightning_ood.scoring.evaluation import needs_predictions, training_classes
from lightning_ood.scoring.panel import Panel
from lightning_ood.scoring.specs import Spec, name_of, resolve, views_of
from lightning_ood.scoring.views import LOGITS, Features, View
from lightning_ood.texts import copy_key, unseen_rows

log = logging.getLogger(__name__)


def calibration_rows(validation: Split, calibration: Split | None, seen: set[int]) -> list[int]:
    """Those of `calibration`, or else of `validation`, that are new. `seen` has training, and gets validation."""
    fresh = unseen_rows(validation.texts, seen)
    return unseen_rows(calibration.texts, set(seen)) if calibration else fresh


class Plan:
    """Checks before any long work that the guard can be made, names the views that it needs, and builds it.

    Args:
        known: Further names that the settings may use, `auto` among them.
        classifies: Whether there will be logits.
        given: Whether the classifier was trained elsewhere, on texts that we do not know.
    """

    def __init__(
        self, settings: GuardSettings, corpus: Corpus, known: Mapping[str, Spec], classifies: bool, given: bool
    ) -> None:
        check_share("guard.alpha", settings.alpha)
        detector = settings.detector
        self.specs = resolve([{"name": "guard", **detector} if isinstance(detector, dict) else str(detector)], known)
        [(name, spec)] = self.specs.items()
        for view in views_of(spec):
            if view.source not in ("pre", "ft"):
                raise UserError(f"A guard cannot use {name!r}, which reads {view}. Choose another, such as auto.")
            if view == LOGITS and not (classifies and len(corpus.classes) > 1):
                raise UserError(f"{name!r} reads a classifier's logits, and this guard only detects. Choose auto.")
        self.settings, self.corpus, self.classifies = settings, corpus, classifies
        self.panel = Panel(self.specs)
        self._part_names = [name_of(part, known) for part in self.panel.parts]

        self._seen: set[int] = set()
        self._distinct = unseen_rows(corpus.train.texts, self._seen)
        self._held_out = "calibration" if corpus.calibration else "validation"
        self._rows = calibration_rows(corpus.validation, corpus.calibration, self._seen)
        if not self._rows:
            raise UserError(f"Every {self._held_out} text was also trained or validated on. Give texts of its own.")
        if corpus.calibration and (repeated := len(corpus.calibration) - len(self._rows)):
            log.warning(
                "%d calibration text(s) are left out: they are copies, or are trained or validated on.", repeated
            )
        self._guarantee: Guarantee = "exact"
        if given and not corpus.origin.calibration_given:
            self._guarantee = "unverified"
        elif not corpus.calibration or corpus.origin.calibration_skewed:
            self._guarantee = "approximate"
        if (
            self._guarantee == "unverified" or corpus.origin.calibration_skewed
        ):  # The same file must not lift the doubt.
            self._seen.update(map(copy_key, [*corpus.splits[self._held_out].texts, *corpus.test.texts]))

    def views(self, split: str) -> set[View]:
        """Those that building the guard reads on a split, or that its verdicts on it do."""
        logits = {LOGITS} if self.classifies else set()
        if split == "train":
            kept = {neighbours.VIEW} if self.settings.store_texts else set()
            return self.panel.views(split) | kept | (logits if needs_predictions(split, self.corpus.train) else set())
        if split == "validation" and split != self._held_out:
            return self.panel.views(split)
        return self.panel.views("test") | logits

    def build(self, encoders: Mapping[str, Encoder], features: Mapping[str, Features], placement: Placement) -> Guard:
        """Fit on `train` and `validation`, and calibrate."""
        corpus = self.corpus
        self.panel.fit(
            features["train"],
            training_classes(corpus.train, features["train"]),
            features["validation"],
            placement.device,
        )
        classes: list[Label] = list(corpus.origin.labels or corpus.classes)
        kept = None
        if self.settings.store_texts:
            train = corpus.train.take(self._distinct)
            labels: list[Label | None] = [classes[label] for label in train.labels or []] or [None] * len(train)
            kept = TrainingTexts(train.texts, labels, normalize(features["train"][neighbours.VIEW][self._distinct]))
        _remark_on_unknown_words(encoders["pre"], corpus.train.take(self._distinct).texts)
        used = sorted({view.source for split in ("train", "test") for view in self.views(split)})
        held_out = {view: values[self._rows] for view, values in features[self._held_out].items()}
        [scores] = self.panel.score(held_out).values()
        scorer = Scorer(
            {name: encoders[name] for name in used},
            self._as_saved(held_out, scores, placement.device),
            self._part_names,
            classes if self.classifies else None,
            Placement(precision=placement.precision),
            torch.tensor(sorted(self._seen)),
            kept,
        )
        return Guard(scorer, Calibration(scores.numpy(), self._guarantee))

    def _as_saved(self, features: Features, scores: torch.Tensor, device: torch.device) -> Panel:
        """The panel as loading will rebuild it, which must give the scores that were calibrated on."""
        panel = Panel(self.specs)
        remedy = "Keep all that it learns with register_buffer, and draw no random numbers in compute."
        try:
            panel.detectors.load_state_dict(self.panel.detectors.state_dict())
            panel.search_on(device)
            [again] = panel.score(features).values()
        except Exception as error:  # A user's class can fail in any way without its attributes.
            raise UserError(
                f"The guard's detector would fail once it is saved and loaded ({error}). {remedy}"
            ) from error
        if not torch.allclose(again, scores):
            raise UserError(f"The guard's detector would give other scores once it is saved and loaded. {remedy}")
        return panel


def _remark_on_unknown_words(encoder: Encoder, texts: list[str]) -> None:
    """Texts in which the tokenizer knows nothing all look alike, so a few of them make all the others familiar."""
    special = set(encoder.tokenizer.all_special_ids)
    if (count := sum(set(row) <= special for row in encoder.tokenize(texts))) > 1:
        log.warning(
            "The tokenizer knows no part of %d training texts, such as lone emoji. The guard may therefore accept any "
            "text in a script that it does not know. Remove those rows, or choose a multilingual backbone.",
            count,
        )
