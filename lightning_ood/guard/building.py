"""Building a guard from encoders and labelled features. `lightning fit` and `Guard.fit` both call `build_guard`."""

from collections.abc import Mapping
from dataclasses import replace
from hashlib import sha256
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ood.encoders.base import Encoder
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.files import digest
from lightning_ood.guard.calibration import Calibration
from lightning_ood.guard.data import NO_GROUP, SPLITS, GuardData, LabelledFeatures, LeftOut
from lightning_ood.guard.neighbours import TrainingTexts
from lightning_ood.guard.plan import Plan
from lightning_ood.guard.scorer import Scorer, with_logits
from lightning_ood.heads import LinearHead
from lightning_ood.kernel import KernelFit, KernelHead, stands_alone, unit_rows
from lightning_ood.scoring.detector_set import DetectorSet, training_classes
from lightning_ood.scoring.supplies import ModelSupplies
from lightning_ood.scoring.views import Features
from lightning_ood.texts import copy_key

_CLEARLY_FAMILIAR = 0.8  # The share of familiar texts that count as clearly so.


class GuardState(NamedTuple):
    """Everything that a guard holds."""

    scorer: Scorer
    calibration: Calibration
    data: GuardData

    @property
    def fingerprint(self) -> str:
        """Any change to the models or the training rows shows in the calibration scores."""
        scores, plan = sha256(self.calibration.scores.tobytes()).hexdigest(), self.scorer.plan
        return digest([scores, self.calibration.alpha, plan.classes, list(plan.out_of_scope)])

    @property
    def lineage(self) -> tuple[str, ...]:
        """The `ancestors` of a guard that is made from this one."""
        return (*self.data.ancestors, self.fingerprint)

    def without_texts(self) -> "GuardState":
        plan = replace(self.scorer.plan, neighbour_view=None)
        scorer = replace(self.scorer, plan=plan, training_texts=None)
        return self._replace(scorer=scorer, data=replace(self.data, texts=None))

    def knows(self, text: str) -> bool:
        """Return whether the guard was trained or validated on `text`, in this or another wrapping."""
        reader, seen = self.scorer.plan.reader, self.data.seen.numpy()
        keys = [copy_key(text), *([reader.key(text)] if reader else [])]
        return any(seen[min(int(seen.searchsorted(key)), len(seen) - 1)] == key for key in keys)


def build_guard(
    plan: Plan, encoders: Mapping[str, Encoder], data: GuardData, placement: Placement, head: LinearHead | None = None
) -> GuardState:
    """Fit the head and the detector, and calibrate them. It needs no texts, so a saved guard can be built again.

    Args:
        encoders: Those that gave the features: `pre` is the pre-trained one, and `ft` the fine-tuned one. If nothing
            was fine-tuned, both are the same object.
        placement: The precision of the features, and the device on which neighbours are searched.
        head: The linear head, if it has been fitted to these features already.
    """
    used = {source: encoders[source] for source in sorted({view.source for view in plan.views()})}
    fitted_head: LinearHead | KernelHead | None
    if plan.kernel_views:
        fitted_head, scores, data = _fit_kernel(plan, data)
        detectors = DetectorSet({plan.detector: plan.spec})
    else:
        fitted_head, detectors, scores = _fit_detector(plan, data, ModelSupplies(encoders, placement), head)
    texts = TrainingTexts.of(data, plan)
    scorer = Scorer(plan, used, fitted_head, detectors, Placement(precision=placement.precision), texts)
    doubted = _calibration_is_doubted(scorer, data)
    data = replace(data, guarantee="unverified" if doubted else data.guarantee, unchecked=None)
    return GuardState(scorer, Calibration(scores.numpy(), data.guarantee), data)


def _calibration_is_doubted(scorer: Scorer, data: GuardData) -> bool:
    """Compare the user's unlabelled calibration texts with the validation texts. Refuse them if they are far off."""
    if data.unchecked is None or not len(data.unchecked):
        return False

    def keys_and_scores(split: LabelledFeatures) -> tuple[Tensor, Tensor]:
        if not isinstance(scorer.head, KernelHead):
            return split.keys, scorer.judge(split.features)[0]
        rows = deciding_rows(split.columns["scores"], split, scorer.head)
        return split.keys[rows], split.columns["scores"][rows]

    (_, familiar), (keys, scores) = (keys_and_scores(data.splits[name]) for name in ("validation", "calibration"))
    remedy = (
        "Give a calibration file with labels, so that rows out of scope can be left out. Or fit without these texts, "
        "and then use `recalibrate`, which takes labels and `all_in_scope`."
    )
    unchecked = scores[torch.isin(keys, data.unchecked)].tolist()
    return Calibration(familiar.numpy(), "approximate").guarantee_from(unchecked, remedy) == "unverified"


def kernel_fit(plan: Plan, data: GuardData) -> KernelFit:
    train = data.splits["train"]
    assert plan.classes and train.labels is not None and train.groups is not None
    views = [train.features[view] for view in plan.kernel_views]
    return KernelFit(views, train.labels, train.groups, len(plan.classes), train.emphasis)


def _fit_kernel(plan: Plan, data: GuardData) -> tuple[KernelHead, Tensor, GuardData]:
    """Return the head, the calibration scores, and `data` with the head's answers for the rows that it leaves out."""
    fit, splits = kernel_fit(plan, data), dict(data.splits)

    def left_out(name: str) -> tuple[Tensor, Tensor]:
        split, groups = splits[name], splits[name].columns["groups"]
        # A fit through landmarks cannot leave out a text that `update` has learnt. It keeps its score from before.
        learnt = torch.isin(groups, splits["train"].columns["groups"]) & (not fit.is_exact)
        rows = unit_rows([split.features[view] for view in plan.kernel_views], fit.head.centre)
        votes, scores = fit.left_out(rows, groups.masked_fill(learnt, NO_GROUP))  # The temperature is still 1.
        splits[name] = replace(split, scores=split.columns["scores"].where(learnt, scores))
        return votes, splits[name].columns["scores"]

    validation = splits["validation"]
    votes, scores = left_out("validation")
    fit.head.clearly_familiar.fill_(scores[_lowest(scores, validation.keys)].quantile(_CLEARLY_FAMILIAR))
    best, labels = deciding_rows(scores, validation, fit.head), validation.columns["labels"]
    fit.head.calibrate(votes[best], labels[best])
    predictions, texts = votes[best].argmax(1), validation.keys.unique_consecutive(return_inverse=True)[1]
    margins = (votes.gather(1, predictions[texts, None]) - votes.gather(1, labels[:, None]))[:, 0]
    margins = margins[_lowest(margins, validation.keys)]
    if calibration := data.splits.get("calibration"):
        scores = left_out("calibration")[1]
    scores = scores[deciding_rows(scores, calibration or validation, fit.head)]
    answers = LeftOut(validation.keys[best], labels[best], predictions, margins)
    return fit.head, scores, replace(data, splits=splits, left_out=answers)


def deciding_rows(scores: Tensor, readings: LabelledFeatures, head: KernelHead) -> Tensor:
    """Return the row that gives each text its verdict, as `Scorer.score` chooses it."""
    whole = _lowest(scores.masked_fill(readings.columns["is_sentence"], torch.inf), readings.keys)
    return whole.where(stands_alone(scores[whole], float(head.clearly_familiar)), _lowest(scores, readings.keys))


def _lowest(scores: Tensor, keys: Tensor) -> Tensor:
    """Return the row with the lowest score in each stretch of equal `keys`."""
    _, stretches, sizes = keys.unique_consecutive(return_inverse=True, return_counts=True)
    by_score = scores.argsort(stable=True)
    return by_score[stretches[by_score].argsort(stable=True)][sizes.cumsum(0) - sizes]


def _fit_detector(
    plan: Plan, data: GuardData, supplies: ModelSupplies, head: LinearHead | None
) -> tuple[LinearHead | None, DetectorSet, Tensor]:
    """Return the linear head if there is one, the fitted detector, and the calibration scores."""
    train, validation, device = data.splits["train"], data.splits["validation"], supplies.placement.device
    if (view := plan.head_view) and head is None:
        assert plan.classes and train.labels is not None and validation.labels is not None
        head = LinearHead.empty(train.features[view].shape[1], len(plan.classes))
        head.fit((train.features[view], train.labels), (validation.features[view], validation.labels))
    features = {name: with_logits(data.splits[name].features, plan, head) for name in SPLITS}

    detectors = DetectorSet({plan.detector: plan.spec})
    labels = training_classes(None if train.labels is None else train.labels.tolist(), features["train"])
    detectors.fit(features["train"], labels, features["validation"], device, supplies)
    [scores] = detectors.score(features["calibration"]).values()
    return head, _reloaded(detectors, features["calibration"], scores, device), scores


def _reloaded(fitted: DetectorSet, features: Features, scores: Tensor, device: torch.device) -> DetectorSet:
    """Return the detector as loading will rebuild it, after checking that it still gives the calibration's `scores`."""
    reloaded = DetectorSet(fitted.specs)
    remedy = "Keep all that it learns with register_buffer, and draw no random numbers in compute."
    try:
        reloaded.detectors.load_state_dict(fitted.detectors.state_dict())
        reloaded.search_on(device)
        [again] = reloaded.score(features).values()
    except Exception as error:  # A user's class can fail in any way without its attributes.
        raise UserError(f"The guard's detector would fail once it is saved and loaded ({error}). {remedy}") from error
    if not torch.allclose(again, scores):
        raise UserError(f"The guard's detector would give other scores once it is saved and loaded. {remedy}")
    return reloaded
