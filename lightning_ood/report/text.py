"""A run's results as plain text, and the headings and text helpers that every kind of report shares."""

import unicodedata
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

METRICS = {"auroc": "AUROC", "far95": "FAR95", "frr95": "FRR95", "aupr_in": "AUPR-in", "aupr_out": "AUPR-out"}
LEGEND = (
    "Figures are percentages. Lower is better for FAR95 and FRR95, and higher for the others.",
    "FAR95: OOD texts accepted when 95% of in-distribution texts are.",
    "FRR95: in-distribution texts rejected when 95% of OOD texts are.",
)
ABOVE_CHANCE = "more than chance explains"
NO_OOD = "No OOD set was scored. To measure detection, use --data.holdout_classes or `evaluate --ood NAME=FILE`."


def shown(text: str, width: int = 60) -> str:
    r"""Return a user's text on one short line, with nothing that a terminal or an XML parser would act on.

    >>> print(shown("a\x1b[0m\n b"), shown("abcdef", 4))
    a\x1b[0m b abc…
    """
    line = " ".join(text.split())
    line = line if len(line) <= width else f"{line[: width - 1]}…"
    return "".join(ascii(character)[1:-1] if _is_control(character) else character for character in line)


def _is_control(character: str) -> bool:
    reorders = unicodedata.bidirectional(character) in ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")
    return reorders or unicodedata.category(character) in ("Cc", "Cs") or character in "\ufffe\uffff"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def model_of(results: Mapping[str, Any]) -> str:
    given = results.get("classifier")
    return f"{given} with {results['backbone']}" if given not in (None, results["backbone"]) else results["backbone"]


_TEST = {"accuracy": "accuracy {:.2%}", "macro_f1": "macro F1 {:.2%}", "loss": "loss {:.3f}"}


def run_title(results: Mapping[str, Any]) -> str:
    seed = "" if results["seed"] is None else f", seed {results['seed']}"
    epoch = f", epoch {results['epoch']}" if results.get("epoch") else ""
    return f"{model_of(results)}, {results['variant']}{seed}{epoch}"


def results_table(results: Mapping[str, Any]) -> str:
    is_guards = "ood" in (results.get("guard") or {})  # The default guard labels by itself, and has no loss.
    figures = {name: value for name, value in results["test"].items() if not (is_guards and name == "loss")}
    test = [form.format(value) for name, form in _TEST.items() if (value := figures.get(name)) is not None]
    lines = [
        f"{results['benchmark']}: {run_title(results)}",
        f"Test ({results['sizes']['test']} texts): {', '.join(test) or 'no classifier or no labels, so no accuracy'}",
    ]
    of_guard = {name: {"the guard": row} for name, row in (results.get("guard") or {}).get("ood", {}).items()}
    sets = {name: of_guard.get(name, {}) | rows for name, rows in results["ood"].items()}
    tables = {f"{name} ({results['sizes'][name]} texts)": rows for name, rows in sets.items() if rows}
    if len(tables) > 2:
        each = list(tables.values())
        tables[f"mean of the {len(each)} sets"] = {
            name: {key: fmean(rows[name][key] for rows in each) for key in METRICS} for name in each[0]
        }
    for title, rows in tables.items():
        width = max(len(name) for name in [*tables, *rows])
        lines += ["", title.ljust(width) + "".join(heading.rjust(10) for heading in METRICS.values())]
        lines += [
            name.ljust(width) + "".join(f"{100 * row[key]:10.2f}" for key in METRICS) for name, row in rows.items()
        ]
    lines += ["", *(LEGEND if tables else [NO_OOD])]
    if of_guard:
        lines += ["The rows below `the guard` are other detectors, for comparison. They use the training split alone."]
    if results.get("guard"):
        lines += ["", *guard_lines(results["guard"]), ""]
    return "\n".join(lines + departure_lines(results["departures"]))


def departure_lines(departures: Sequence[str]) -> list[str]:
    return ["Departures:", *(f"- {departure}" for departure in departures)] if departures else []


def detector_of(report: Mapping[str, Any]) -> str:
    return f"{report['detector']} ({name})" if (name := report.get("stands_for")) else str(report["detector"])


def guard_lines(report: Mapping[str, Any]) -> list[str]:
    from lightning_ood.guard.calibration import CAVEATS, rows_needed  # The `guard` package loads torch.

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
    if report["detector"] == "kernel" and report["guarantee"] == "approximate":
        lines += ["That is approximate, since the calibration rows also train. --guard.exact true holds them out."]
    elif caveat := CAVEATS[report["guarantee"]]:
        lines += [f"That is {report['guarantee']}: {caveat}. `recalibrate` on fresh texts puts it right."]
    lines += ["Rejected: " + ", ".join(f"{share:.2%} of {name}" for name, share in report["rejected"].items()) + "."]
    if report["rejected"]["test"] > high:
        lines += ["The test share is above the interval: a small test split can be so by chance, a large one by shift."]
    if report["accepted_accuracy"] is not None:
        lines += [f"Accuracy on the accepted test texts: {report['accepted_accuracy']:.2%}."]
    if "fine_tuned" in report:
        lines += [f"Its encoder is {'fine-tuned' if report['fine_tuned'] else 'not fine-tuned'}."]
    if rows := report.get("refitted_on"):
        lines += [
            f"These figures are from a guard without the test rows. The saved one has learnt from all {rows:,} rows."
        ]
    for kind in report["by"]:
        lines += ["", *_group_table(report, kind)]
    return lines


def most_rejected_groups(report: Mapping[str, Any], kind: str, limit: int) -> tuple[str, dict[str, Any]]:
    """Return the `limit` most rejected groups and any flagged ones, after a note for the title if some are left out."""
    groups = report["by"][kind]
    kept = {key: rate for place, (key, rate) in enumerate(groups.items()) if place < limit or rate["high"]}
    return f" (highest {len(kept)} of {len(groups)})" if len(kept) < len(groups) else "", kept


def _group_table(report: Mapping[str, Any], kind: str) -> list[str]:
    note, groups = most_rejected_groups(report, kind, limit=5)
    title = f"test by {_group_name(report['column'] if kind == 'column' else kind)}{note}"
    width = max(map(len, [title, *map(_group_name, groups)]))
    lines = [f"{title:{width}}{'texts':>10}{'rejected':>10}"]
    for key, rate in groups.items():
        remark = f"  {ABOVE_CHANCE}" if rate["high"] else ""
        lines.append(f"{_group_name(key):{width}}{rate['texts']:10}{100 * rate['rejected']:10.2f}{remark}")
    return lines


def _group_name(name: str) -> str:
    return shown(name) or "(blank)"
