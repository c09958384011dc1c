"""A run's report on its guard, as plain text."""

from collections.abc import Mapping
from typing import Any

from lightning_ood.guard.calibration import CAVEATS, rows_needed
from lightning_ood.report.words import shown

_SHOWN = 5


def detector_of(report: Mapping[str, Any]) -> str:
    return f"{report['detector']} ({name})" if (name := report.get("stands_for")) else str(report["detector"])


def guard_lines(report: Mapping[str, Any]) -> list[str]:
    alpha, size, (low, high) = report["alpha"], report["calibration_size"], report["interval"]
    lines = [f"Guard: detector {detector_of(report)}, {size} calibration texts, alpha {alpha:g}"]
    if size < rows_needed(0.05):
        lines += [f"An alpha of 0.05 needs {rows_needed(0.05)} calibration texts. Add data, or use `recalibrate`."]
    elif size < rows_needed(alpha / 2):
        lines += [
            f"With under {rows_needed(alpha / 2)} calibration texts the oddest one alone sets the threshold, which may "
            "let much through. Add data, or raise alpha."
        ]
    lines += [f"In the long run it rejects {low:.2%} to {high:.2%} of familiar texts (95% interval)."]
    if caveat := CAVEATS[report["guarantee"]]:
        lines += [f"That is {report['guarantee']}: {caveat}. `recalibrate` on fresh texts puts it right."]
    lines += ["Rejected: " + ", ".join(f"{share:.2%} of {name}" for name, share in report["rejected"].items()) + "."]
    if report["rejected"]["test"] > high:
        lines += ["The test share is above the interval: a small test split can be so by chance, a large one by shift."]
    if report["accepted_accuracy"] is not None:
        lines += [f"Accuracy on the accepted test texts: {report['accepted_accuracy']:.2%}."]
    for kind, groups in report["by"].items():
        lines += ["", *_group_table(_shown(report["column"] if kind == "column" else kind), groups)]
    return lines


def _group_table(kind: str, groups: Mapping[str, Mapping[str, Any]]) -> list[str]:
    rows = [(_shown(key), rate) for place, (key, rate) in enumerate(groups.items()) if place < _SHOWN or rate["high"]]
    title = f"test by {kind}" + (f" (highest {len(rows)} of {len(groups)})" if len(rows) < len(groups) else "")
    width = max(len(name) for name in [title, *(name for name, _ in rows)])
    return [f"{title:{width}}{'texts':>10}{'rejected':>10}"] + [
        f"{name:{width}}{rate['texts']:10}{100 * rate['rejected']:10.2f}" + "  more than chance explains" * rate["high"]
        for name, rate in rows
    ]


def _shown(name: str) -> str:
    return shown(name) or "(blank)"
