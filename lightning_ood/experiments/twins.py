"""Taking the weights of a finished run that was trained alike, instead of training them again."""

from collections.abc import Mapping
from typing import Any

from lightning_ood.errors import UserError
from lightning_ood.runs.claims import differences
from lightning_ood.runs.directory import Run


def check_twin(source: Run, recipe: Mapping[str, Any], seed: int | None) -> None:
    """Only the detectors, the test split and the OOD sets may differ, since training sees none of them."""
    if not source.read_results().get("steps", {}).get("done") or not source.checkpoint("best").is_file():
        raise UserError(f"{source.path} has no fine-tuned weights to take. Leave --weights_from out.")
    if changes := differences(_training(source.read_recipe()), _training({**recipe, "seed": seed})):
        raise UserError(f"{source.path} was trained otherwise: {'; '.join(changes)}. Leave --weights_from out.")


def _training(recipe: Mapping[str, Any]) -> dict[str, Any]:
    data = {key: value for key, value in recipe["data"].items() if key not in ("benchmark", "splits")}
    data |= {name: recipe["data"]["splits"][name] for name in ("train", "validation")}
    return {key: recipe[key] for key in ("seed", "model", "trainer")} | {"data": data}
