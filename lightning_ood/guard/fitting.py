"""The steps of `Guard.fit`: load the encoders, fine-tune one if that is wanted, encode the texts, and build."""

import os

import torch

from lightning_ood.corpus.examples import with_classes
from lightning_ood.corpus.splits import Corpus
from lightning_ood.encoders.base import Encoder
from lightning_ood.encoders.cache import CachedEncoder
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.passes import FeatureSource
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.guard.building import GuardState, build_guard
from lightning_ood.guard.data import SPLITS, guard_data
from lightning_ood.guard.plan import plan_guard
from lightning_ood.guard.settings import GuardSettings
from lightning_ood.scoring.views import encode

BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"


def fit_guard(
    corpus: Corpus,
    settings: GuardSettings,
    placement: Placement,
    *,
    backbone: str | os.PathLike[str] | Encoder | None,
    classifier: str | os.PathLike[str] | None,
    freeze_encoder: bool,
    epochs: int | None,
    lr: float | None,
    max_length: int,
    seed: int,
) -> GuardState:
    """`Guard.fit` describes the keyword arguments. Only the feature cache is written, and no seed is changed."""
    if epochs is not None and (not isinstance(epochs, int) or epochs < 1):
        raise UserError(f"epochs is {epochs!r}. Give at least 1, or freeze_encoder=True to fine-tune nothing.")
    if isinstance(backbone, type):
        raise UserError(f"`backbone` takes an instance of an encoder, and not its class. Write {backbone.__name__}().")
    with placement.isolated_random_state(), torch.inference_mode(False), torch.enable_grad():
        torch.manual_seed(seed)
        given = HuggingFaceEncoder.of_classifier(os.fspath(classifier), max_length) if classifier else None
        if given:
            corpus, max_length = with_classes(corpus, given.own_classes), given.max_length
        source = backbone if isinstance(backbone, Encoder) else os.fspath(backbone or classifier or BACKBONE)
        if isinstance(source, Encoder) and (epochs or lr):
            raise UserError("Only a Hugging Face model can be fine-tuned. Leave out `epochs` and `lr`.")
        pretrained = source if isinstance(source, Encoder) else HuggingFaceEncoder(source, max_length=max_length)
        encoders = {"pre": pretrained, "ft": given or pretrained}
        if given and isinstance(pretrained, HuggingFaceEncoder) and pretrained.fingerprint == given.fingerprint:
            encoders["pre"] = given  # They have the same weights, so one pass serves both.
        trains = isinstance(source, str) and not given and not freeze_encoder and len(corpus.classes) > 1
        fine_tuned = trains or given is not None
        plan = plan_guard(settings, corpus, pretrained, fine_tuned, frozen=bool(corpus.classes) and not fine_tuned)
        if trains:
            from lightning_ood.finetuning import fine_tune  # The only step that needs Lightning.

            encoders["ft"] = fine_tune(corpus, str(source), lr, epochs, max_length, seed, placement)

        sources: dict[str, FeatureSource] = dict(encoders)
        if isinstance(pretrained, HuggingFaceEncoder):
            pretrained.warn_of_unknown_words(corpus.train.texts)
            sources |= dict.fromkeys(
                (key for key in encoders if encoders[key] is pretrained), CachedEncoder(pretrained)
            )
        features = {
            name: encode(corpus.splits[name].texts, plan.views(), sources, placement, f"Encoding {name}")
            for name in SPLITS
        }
        return build_guard(plan, encoders, guard_data(corpus, features, settings.store_texts), placement)
