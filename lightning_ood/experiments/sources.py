"""A finished run's models, loaded only when some feature is not stored."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from lightning_ood.encoders.cache import CachedEncoder
from lightning_ood.encoders.huggingface import DropoutPasses, HuggingFaceEncoder
from lightning_ood.encoders.language import CausalModel
from lightning_ood.encoders.passes import FeatureSource
from lightning_ood.errors import UserError
from lightning_ood.heads import LinearHead
from lightning_ood.modules import Classifier, LanguageModel
from lightning_ood.modules.base import read_checkpoint
from lightning_ood.runs.directory import Run
from lightning_ood.scoring.presets import auto
from lightning_ood.scoring.specs import Spec


class RunSources(Mapping[str, FeatureSource]):
    """The sources of a run, built from its own files: neither its data nor a user's loss class is needed."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.results = run.read_results()
        if "members" in self.results:
            raise UserError(f"{run.path} is an ensemble and has no model. Add to its members, then combine them again.")
        self.is_language_model = self.results["variant"] == LanguageModel.variant

    def __iter__(self) -> Iterator[str]:
        if not self.results["epoch"] and self.results["variant"] not in ("frozen", "given"):
            return iter(["pre"])
        return iter((LanguageModel if self.is_language_model else Classifier).source_names)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, name: str) -> FeatureSource:
        if name == "pre":
            return self._pretrained
        return (
            DropoutPasses(self._trained)
            if name == "mc" and isinstance(self._trained, HuggingFaceEncoder)
            else self._trained
        )

    @cached_property
    def _pretrained(self) -> CachedEncoder:
        encoder = self._model("backbone")
        assert isinstance(encoder, HuggingFaceEncoder)
        return CachedEncoder(encoder)

    @cached_property
    def _trained(self) -> HuggingFaceEncoder | CausalModel:
        state = read_checkpoint(self.run.checkpoint("best"))["state_dict"]
        network = self._model("classifier" if self.results["variant"] == "given" else "backbone")
        prefix = "network."
        if (head := state.get(f"{prefix}linear.weight")) is not None:
            network.linear = LinearHead.empty(*reversed(head.shape))
        network.load_state_dict({key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)})
        return network

    @property
    def auto(self) -> dict[str, Spec]:
        return auto(bool(self.results["epoch"]) or self.results["variant"] == "given", len(self.results["classes"]))

    def _model(self, key: str) -> HuggingFaceEncoder | CausalModel:
        """The `backbone` or the given `classifier`, as the run loaded it."""
        recipe = self.run.read_recipe()
        location, length = recipe[key]["location"], recipe["model"]["max_length"]
        head = None if key == "classifier" else len(self.results["classes"]) if self.results["epoch"] else 2
        remedy = f"Put the model back, or set {key}.location in {self.run.path / 'recipe.json'} to where it is now."
        try:
            network = (
                CausalModel(location, length) if self.is_language_model else HuggingFaceEncoder(location, head, length)
            )
        except UserError as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"{self.run.path} needs its {key}. {cause}\n{remedy}") from error
        for part, found in network.content.items():
            if found != recipe[key][part]:
                raise UserError(f"The {part} of {location} changed after {self.run.path} was trained. {remedy}")
        return network
