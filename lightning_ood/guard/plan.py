"""The choices that shape a guard. They are made and checked before any long work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_ood.corpus.splits import Corpus, Label
from lightning_ood.encoders.base import Encoder
from lightning_ood.encoders.ngrams import CharacterNgrams
from lightning_ood.encoders.pooling import MIDDLE
from lightning_ood.errors import UserError
from lightning_ood.guard.calibration import check_share
from lightning_ood.guard.data import check_calibration_texts
from lightning_ood.guard.requests import Reader
from lightning_ood.guard.settings import GuardSettings
from lightning_ood.scoring.detector_set import DetectorSet
from lightning_ood.scoring.presets import auto
from lightning_ood.scoring.specs import Spec, auto_named, name_of, resolve, views_of
from lightning_ood.scoring.views import HEAD_SCORE, LOGITS, View

KERNEL = "kernel"  # What results and verdicts call the score of the kernel head.


@dataclass(frozen=True)
class Plan:
    """What a guard is made of.

    Attributes:
        detector: The detector's name.
        spec: The detector's settings.
        part_names: What a verdict's `reason` calls each part of the detector.
        classes: The labels that the guard predicts, or None if it only detects.
        head_view: What the linear head reads. None if the guard has no such head, because it only detects or because
            its fine-tuned encoder gives the logits.
        neighbour_view: The view in which the nearest training texts are sought. None if the guard keeps no texts.
        kernel_views: What the kernel head reads, if the guard has one. It gives both the logits and the score.
        reader: Finds the request in a text. With None, a text is encoded as it is.
        out_of_scope: The labels that mark a row as out of scope, as strings. They are not among the `classes`.
    """

    detector: str
    spec: Spec
    part_names: list[str]
    classes: list[Label] | None
    head_view: View | None
    neighbour_view: View | None
    kernel_views: Sequence[View] = ()
    reader: Reader | None = None
    out_of_scope: Sequence[str] = ()

    @property
    def title(self) -> str:
        """The detector's name for a user: what `auto` stood for, and for settings without a name, their parts."""
        if self.detector in ("auto", "guard"):
            return auto_named(self.spec) or " + ".join(self.part_names)
        return self.detector

    def views(self, neighbours: bool = True) -> set[View]:
        """Return the views that the encoders must give for a text."""
        views = set(views_of(self.spec))
        if self.kernel_views:
            views = set(self.kernel_views)
        elif self.head_view:
            views = views - {LOGITS} | {self.head_view}
        elif self.classes:
            views.add(LOGITS)
        if neighbours and self.neighbour_view:
            views.add(self.neighbour_view)
        return views


def kernel_plan(
    classes: list[Label], out_of_scope: Sequence[str], encoder: Encoder, reader: Reader, store_texts: bool
) -> Plan:
    """Return the plan of the default guard for a user's own data."""
    main_view = View("pre", encoder.views[0])
    middle = [View("pre", MIDDLE)] if MIDDLE in encoder.views[1:] else []
    entry = {"name": KERNEL, "class_path": "MeanValue", "view": str(HEAD_SCORE)}
    return Plan(
        detector=KERNEL,
        spec=resolve([entry], views=[HEAD_SCORE])[KERNEL],
        part_names=[KERNEL],
        classes=classes,
        head_view=None,
        neighbour_view=main_view if store_texts else None,
        kernel_views=[main_view, *middle, View("spelling", CharacterNgrams.views[0])],
        reader=reader,
        out_of_scope=out_of_scope,
    )


def plan_guard(
    settings: GuardSettings,
    corpus: Corpus,
    encoder: Encoder,
    fine_tuned: bool,
    frozen: bool,
    known: Mapping[str, Spec] | None = None,
) -> Plan:
    """Decide what the guard for `corpus` will be made of, or raise `UserError` if it cannot be made.

    Args:
        encoder: The pre-trained encoder.
        fine_tuned: Whether there will also be a fine-tuned encoder, which gives the logits.
        frozen: Whether a linear head gives the logits instead. With neither, the guard only detects.
        known: Further detectors that the settings may name.
    """
    check_share("guard.alpha", settings.alpha)
    check_calibration_texts(corpus)
    known = {**auto(fine_tuned, len(corpus.classes), encoder.views), **(known or {})}
    entry = {"name": "guard", **settings.detector} if isinstance(settings.detector, dict) else str(settings.detector)
    pretrained = [View(source, name) for source in ("pre", "ft") for name in encoder.views]
    [(name, spec)] = resolve([entry], known, pretrained).items()
    classes = list(corpus.origin.labels or corpus.classes) if fine_tuned or frozen else None
    for view in views_of(spec):
        if view == LOGITS:
            if len(classes or []) < 2:
                raise UserError(f"{name!r} reads a classifier's logits, and this guard only detects. Choose auto.")
        elif view.output == "penultimate" and not fine_tuned:
            raise UserError(f"{name!r} reads a fine-tuned model's head. Fine-tune the encoder, or choose auto.")
        elif view not in pretrained and not (fine_tuned and view.source == "ft"):
            raise UserError(f"A guard cannot use {name!r}, which reads {view}. Choose another, such as auto.")
    main_view = View("pre", encoder.views[0])
    return Plan(
        detector=name,
        spec=spec,
        part_names=[name_of(part, known) for part in DetectorSet({name: spec}).parts],
        classes=classes,
        head_view=main_view if frozen else None,
        neighbour_view=main_view if settings.store_texts else None,
    )
