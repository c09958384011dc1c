"""The texts that an export is calibrated on."""

from collections.abc import Sequence
from pathlib import Path

from lightning_ood.errors import UserError
from lightning_ood.export.destination import run_of
from lightning_ood.guard.calibration import Guarantee
from lightning_ood.guard.guard import Guard
from lightning_ood.guard.plan import calibration_rows
from lightning_ood.runs.directory import Run
from lightning_ood.texts import copy_key


def calibration_texts(
    guard: Guard, folder: Path, int8: bool, given: Sequence[str] | None
) -> tuple[list[str] | None, Guarantee]:
    """None if the graph computes as the guard in `folder` does, so that its calibration holds."""
    if given is not None:
        return list(guard._fresh(given)), "exact"
    own, new = guard._scorer.placement.precision, "int8" if int8 else "float32"
    if own == new:
        return None, guard.guarantee
    if (run := run_of(folder)) and _is_the_runs_own(guard, run):
        train, validation = run.read_split("train"), run.read_split("validation")
        calibration = run.read_split("calibration") if run.read_results()["sizes"]["calibration"] else None
        rows = calibration_rows(validation, calibration, set(map(copy_key, train.texts)))
        return (calibration or validation).take(rows).texts, guard.guarantee
    raise UserError(
        f"The guard was calibrated in {own}, and the export runs in {new}, so it must be calibrated again. Name the "
        "guard's run, which keeps its texts, or give fresh familiar texts with --calibration FILE."
    )


def _is_the_runs_own(guard: Guard, run: Run) -> bool:
    """Not if another, such as a recalibrated one, has been saved in its place."""
    scored = run.read_scores("test")
    return "p_value" in scored and guard._calibration.p_values(scored["ood_score"]).tolist() == scored["p_value"]
