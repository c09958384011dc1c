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
from lightning_ood.guard.data import SPLITS, GuardData, LabelledFeatures, LeftOut
from lightning_ood.guard.neighbours import TrainingTexts
from lightning_ood.guard.plan import Plan
from lightning_ood.guard.scorer import Scorer, with_logits
from lightning_ood.heads import LinearHead
from lightning_ood.kernel import KernelFit, KernelHead, unit_rows
from lightning_ood.scoring.detector_set import DetectorSet, training_classes
from lightning_ood.scoring.views import Features
from lightning_ood.texts import copy_key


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

    def knows(self, text: str) -> bool:
        """Return whether the guard was trained or validated on `text`, in this or another wrapping."""
        reader, seen = self.scorer.plan.reader, self.data.seen.numpy()
        keys = [copy_key(text), *([reader.key(text)] if reader else [])]
        return any(seen[min(int(seen.searchsorted(key)), len(seen) - 1)] == key for key in keys)


def build_guard(
    plan: Plan, encoders: Mapping[str, Encoder], data: GuardData, placement: Placement, head: LinearHead | None = None
) -> GuardState:
    """Fit the head and the detector, and calibrate them. No text is encoded, so a saved guard can be built again.

    Args:
        encoders: Those that gave the features: `pre` is the pre-trained one, and `ft` the fine-tuned one. If nothing
            was fine-tuned, both are the same object.
        placement: The precision of the features, and the device on which neighbours are searched.
        head: The linear head, if it has been fitted to these features already.
    """
    used = {source: encoders[source] for source in sorted({view.source for view in plan.views()})}
    fitted_head: LinearHead | KernelHead | None
    if plan.kernel_views:
        fitted_head, scores, left_out = _fit_kernel(plan, data)
        detectors, data = DetectorSet({plan.detector: plan.spec}), replace(data, left_out=left_out)
    else:
        fitted_head, detectors, scores = _fit_detector(plan, data, placement.device, head)
    texts = TrainingTexts.of(data, plan)
    scorer = Scorer(plan, used, fitted_head, detectors, Placement(precision=placement.precision), texts)
    return GuardState(scorer, Calibration(scores.numpy(), data.guarantee), data)


def kernel_fit(plan: Plan, data: GuardData) -> KernelFit:
    train = data.splits["train"]
    assert plan.classes and train.labels is not None and train.groups is not None
    views = [train.features[view] for view in plan.kernel_views]
    return KernelFit(views, train.labels, train.groups, len(plan.classes), train.emphasis)


def _fit_kernel(plan: Plan, data: GuardData) -> tuple[KernelHead, Tensor, LeftOut]:
    """Return the head, the calibration scores, and the answers for the validation texts."""
    fit = kernel_fit(plan, data)

    def left_out(split: LabelledFeatures) -> tuple[Tensor, Tensor]:
        rows = unit_rows([split.features[view] for view in plan.kernel_views], fit.head.centre)
        return fit.left_out(rows, split.columns["groups"])

    validation = data.splits["validation"]
    votes, scores = left_out(validation)  # The temperature is still 1.
    best, labels = most_familiar(scores, validation.keys), validation.columns["labels"]
    fit.head.calibrate(votes[best], labels[best])
    predictions, texts = votes[best].argmax(1), validation.keys.unique_consecutive(return_inverse=True)[1]
    leads = (votes.gather(1, predictions[texts, None]) - votes.gather(1, labels[:, None]))[:, 0]
    leads = leads[most_familiar(leads, validation.keys)]
    if calibration := data.splits.get("calibration"):
        scores = left_out(calibration)[1]
    scores = scores[most_familiar(scores, (calibration or validation).keys)]
    return fit.head, scores, LeftOut(validation.keys[best], labels[best], predictions, leads)


def most_familiar(scores: Tensor, keys: Tensor) -> Tensor:
    """Return the row with the lowest score in each stretch of equal `keys`."""
    _, stretches, sizes = keys.unique_consecutive(return_inverse=True, return_counts=True)
    by_score = scores.argsort(stable=True)
    return by_score[stretches[by_score].argsort(stable=True)][sizes.cumsum(0) - sizes]


def _fit_detector(
    plan: Plan, data: GuardData, device: torch.device, head: LinearHead | None
) -> tuple[LinearHead | None, DetectorSet, Tensor]:
    """Return the linear head if there is one, the fitted detector, and the calibration scores."""
    train, validation = data.splits["train"], data.splits["validation"]
    if (view := plan.head_view) and head is None:
        assert plan.classes and train.labels is not None and validation.labels is not None
        head = LinearHead.empty(train.features[view].shape[1], len(plan.classes))
        head.fit((train.features[view], train.labels), (validation.features[view], validation.labels))
    features = {name: with_logits(data.splits[name].features, plan, head) for name in SPLITS}

    detectors = DetectorSet({plan.detector: plan.spec})
    labels = training_classes(None if train.labels is None else train.labels.tolist(), features["train"])
    detectors.fit(features["train"], labels, features["validation"], device)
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
