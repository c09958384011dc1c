"""The steps of `Guard.fit`: load the encoders, fine-tune one if that is wanted, encode the texts, and build."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Literal

import torch

from lightning_ood.corpus.examples import Example, with_classes
from lightning_ood.corpus.out_of_scope import (
    OutOfScope,
    out_of_scope_labels,
    set_apart,
    tell_of_unnamed,
    warn_of_ambiguous,
)
from lightning_ood.corpus.own import own_corpus, warn_of_small_classes
from lightning_ood.corpus.sampling import in_fixed_order
from lightning_ood.corpus.spellings import with_one_spelling
from lightning_ood.corpus.splits import Corpus
from lightning_ood.encoders.base import Encoder
from lightning_ood.encoders.cache import CachedEncoder
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.passes import FeatureSource
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.source import as_backbone
from lightning_ood.errors import UserError
from lightning_ood.guard.building import GuardState, build_guard
from lightning_ood.guard.checks import warn_of_findings
from lightning_ood.guard.choosing import better_guard, fine_tuning_may_pay, readable_encoder
from lightning_ood.guard.data import SPLITS, guard_data
from lightning_ood.guard.kernel_guard import fit_kernel_guard, tuning_of
from lightning_ood.guard.plan import plan_guard
from lightning_ood.guard.settings import GuardSettings
from lightning_ood.scoring.views import encode

BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The arguments of `Guard.fit` that choose the encoder and its training."""

    backbone: str | os.PathLike[str] | Encoder | None
    classifier: str | os.PathLike[str] | None
    freeze_encoder: bool | None
    epochs: int | None
    lr: float | None
    max_length: int
    seed: int

    def __post_init__(self) -> None:
        if self.epochs is not None and (not isinstance(self.epochs, Integral) or self.epochs < 1):
            raise UserError(f"epochs is {self.epochs!r}. Give at least 1, or freeze_encoder=True to fine-tune nothing.")
        if isinstance(kind := self.backbone, type):
            raise UserError(f"`backbone` takes an instance of an encoder, and not its class. Write {kind.__name__}().")
        if isinstance(self.backbone, Encoder) and (self.epochs or self.lr):
            raise UserError("Only a Hugging Face model can be fine-tuned. Leave out `epochs` and `lr`.")

    @property
    def source(self) -> str | Encoder:
        """The pre-trained encoder, or its name."""
        if isinstance(self.backbone, Encoder):
            return self.backbone
        return as_backbone(self.backbone or self.classifier or BACKBONE)

    def fine_tune(
        self, corpus: Corpus, backbone: str, loss: Literal["ce", "prototype"], placement: Placement
    ) -> HuggingFaceEncoder:
        from lightning_ood.finetuning import fine_tune  # The only step that needs Lightning.

        return fine_tune(
            corpus, backbone, loss, self.lr, self.epochs and int(self.epochs), self.max_length, self.seed, placement
        )


def fit_guard(
    given: Mapping[str, Sequence[Example]],
    named_out_of_scope: Sequence[str] | None,
    settings: GuardSettings,
    model: ModelSettings,
    placement: Placement,
) -> GuardState:
    """Fit on the rows of `train` and any of `calibration`. Only the feature cache is written, and no seed changes."""
    given = with_one_spelling(given)
    outside_labels = out_of_scope_labels((row.class_name for row in given["train"]), named_out_of_scope)
    inside, outside = set_apart(given["train"], outside_labels)
    classes = {row.class_name for row in inside} - {None}
    warn_of_ambiguous(classes)
    tell_of_unnamed(outside.labels, named_out_of_scope or ())
    with placement.isolated_random_state(), torch.inference_mode(False), torch.enable_grad():
        torch.manual_seed(model.seed)
        if settings.uses_kernel(len(classes), bool(model.classifier), outside.labels):
            state = _fit_default({**given, "train": inside}, outside, settings, model, placement)
        else:
            corpus = own_corpus(given, "`texts`", model.seed, with_test=False)
            state = _fit_with_detector(corpus, settings, model, placement)
    warn_of_findings(given["train"], state)
    return state


def _fit_default(
    given: Mapping[str, Sequence[Example]],
    outside: OutOfScope,
    settings: GuardSettings,
    model: ModelSettings,
    placement: Placement,
) -> GuardState:
    """Fit the guard with a kernel head. Its encoder is fine-tuned if the user asks for that, or if it pays."""
    rows = in_fixed_order(given["train"])
    calibration = given.get("calibration")
    fit = partial(
        fit_kernel_guard,
        rows,
        calibration,
        settings=settings,
        placement=placement,
        seed=model.seed,
        out_of_scope=outside,
    )
    warn_of_small_classes(rows, fewest=3)
    if isinstance(source := model.source, Encoder):
        return fit(source)
    encoder = readable_encoder(source, model.max_length, rows, may_switch=model.backbone is None)
    asked_for = model.freeze_encoder is False or bool(model.epochs or model.lr)
    one_class = len({row.class_name for row in rows}) == 1  # Fine-tuning needs classes to tell apart.
    if model.freeze_encoder or one_class or not (asked_for or fine_tuning_may_pay(rows)):
        return fit(encoder)
    corpus = own_corpus({**given, "train": rows}, "`texts`", model.seed, with_test=False, guard_is_known=False)
    if corpus.origin.too_few:
        raise UserError(corpus.origin.too_few)
    network = model.fine_tune(corpus, encoder.backbone, "prototype", placement)
    tuned = fit(encoder.with_weights_of(network), tuning=tuning_of(corpus))
    return tuned if asked_for else better_guard(fit(encoder), tuned)


def _fit_with_detector(
    corpus: Corpus, settings: GuardSettings, model: ModelSettings, placement: Placement
) -> GuardState:
    """Fit a guard whose detector is apart from its classifier, if it has one."""
    source, max_length, given = model.source, model.max_length, None
    if model.classifier:
        given = HuggingFaceEncoder.of_classifier(as_backbone(model.classifier), max_length)
        corpus, max_length = with_classes(corpus, given.own_classes), given.max_length
    pretrained = source if isinstance(source, Encoder) else HuggingFaceEncoder(source, max_length=max_length)
    encoders = {"pre": pretrained, "ft": given or pretrained}
    if given and isinstance(pretrained, HuggingFaceEncoder) and pretrained.fingerprint == given.fingerprint:
        encoders["pre"] = given  # They have the same weights, so one pass serves both.
    trains = isinstance(source, str) and not given and not model.freeze_encoder and len(corpus.classes) > 1
    fine_tuned = trains or given is not None
    plan = plan_guard(settings, corpus, pretrained, fine_tuned, frozen=bool(corpus.classes) and not fine_tuned)
    if trains:
        encoders["ft"] = model.fine_tune(corpus, str(source), "ce", placement)

    sources: dict[str, FeatureSource] = dict(encoders)
    if isinstance(pretrained, HuggingFaceEncoder):
        sources |= dict.fromkeys((key for key in encoders if encoders[key] is pretrained), CachedEncoder(pretrained))
    features = {
        name: encode(corpus.splits[name].texts, plan.views(), sources, placement, f"Encoding {name}") for name in SPLITS
    }
    return build_guard(plan, encoders, guard_data(corpus, features, pretrained, settings.store_texts), placement)
