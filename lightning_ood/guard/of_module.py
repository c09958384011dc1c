"""A guard for a `Classifier` that the user has trained with a Trainer of their own."""

from copy import deepcopy
from typing import TYPE_CHECKING

from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.guard.building import GuardState, build_guard
from lightning_ood.guard.data import SPLITS, guard_data
from lightning_ood.guard.plan import plan_guard
from lightning_ood.guard.settings import GuardSettings
from lightning_ood.scoring.views import encode

if TYPE_CHECKING:
    from lightning_ood.data.text import TextData
    from lightning_ood.modules import Classifier


def guard_of_module(
    module: "Classifier", data: "TextData", settings: GuardSettings, placement: Placement
) -> GuardState:
    if not hasattr(module, "encoders") or not hasattr(data, "corpus"):
        raise UserError(
            "from_module takes a lightning_ood Classifier and its DataModule. For a Hugging Face classifier, save it "
            "and use Guard.fit(..., classifier=FOLDER). For any other model, write an Encoder."
        )
    module.align(data)
    corpus, fine_tuned = data.corpus, module.fine_tunes or bool(module.classifier)
    if corpus.classes != list(module.classes):
        raise UserError("The data has other classes than the module. Give the data that it was trained on.")
    if module.fine_tunes and not module.epochs_done:
        raise UserError("The module has not been trained. Call trainer.fit first, or Classifier.load_from_checkpoint.")
    if corpus.origin.too_few:
        raise UserError(corpus.origin.too_few)
    plan = plan_guard(settings, corpus, module.network, fine_tuned, frozen=module.variant == "frozen")
    encoders = deepcopy(module.encoders(trained=module.fine_tunes))  # The module may be trained on.
    if module.network.lora:
        encoders["pre"] = encoders["ft"].unadapted()
    for encoder in encoders.values():
        if not encoder.dtype_name:
            encoder.float()  # As it will be loaded, whatever `bf16-true` made of it.
    splits = {name: corpus.splits[name] for name in SPLITS if name in corpus.splits}
    features = {
        name: encode(split.texts, plan.views(), encoders, placement, f"Encoding {name}")
        for name, split in splits.items()
    }
    return build_guard(plan, encoders, guard_data(corpus, features, encoders["pre"], settings.store_texts), placement)
