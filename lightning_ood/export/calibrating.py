"""The texts that an export is calibrated on."""

from pathlib import Path

from lightning_ood.corpus.splits import ID_SPLITS
from lightning_ood.errors import UserError
from lightning_ood.export.destination import run_of
from lightning_ood.guard.building import GuardState
from lightning_ood.guard.calibration import Guarantee
from lightning_ood.guard.data import calibration_rows
from lightning_ood.runs.directory import Run
from lightning_ood.texts import copy_key


def calibration_texts(guard: GuardState, folder: Path, int8: bool) -> tuple[list[str] | None, Guarantee]:
    """Return the guard's own texts and their guarantee. None are needed if the export keeps its precision."""
    own, new = guard.scorer.placement.precision, "int8" if int8 else "float32"
    if own == new:
        return None, guard.calibration.guarantee
    if (run := run_of(folder)) and _is_the_runs_own(guard, run):
        if guard.scorer.plan.kernel_views:
            return _kernel_calibration_texts(guard, run), guard.calibration.guarantee
        train, validation = run.read_split("train"), run.read_split("validation")
        calibration = run.read_split("calibration") if run.read_results()["sizes"]["calibration"] else None
        rows = calibration_rows(train, validation, calibration)
        return (calibration or validation).take(rows).texts, guard.calibration.guarantee
    raise UserError(
        f"The guard was calibrated in {own}, and the export runs in {new}, so it must be calibrated again. Name the "
        "guard's run, which keeps its texts, or give fresh familiar texts with --calibration FILE."
    )


def _kernel_calibration_texts(guard: GuardState, run: Run) -> list[str]:
    keys = guard.data.splits.get("calibration", guard.data.splits["validation"]).keys
    names = [name for name in ID_SPLITS if run.read_results()["sizes"][name]]
    texts = {copy_key(text): text for name in names for text in run.read_split(name).texts}
    return [texts[key] for key in dict.fromkeys(keys.tolist()) if key in texts]


def _is_the_runs_own(guard: GuardState, run: Run) -> bool:
    """Return whether this is the guard that the run wrote. Another may have been saved in its place."""
    if guard.scorer.plan.kernel_views:  # The run reports on a guard that was fitted without the test rows.
        return len(_kernel_calibration_texts(guard, run)) == len(guard.calibration)
    scored = run.read_scores("test")
    return "p_value" in scored and guard.calibration.p_values(scored["ood_score"]).tolist() == scored["p_value"]
