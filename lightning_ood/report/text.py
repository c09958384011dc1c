"""A run's results as plain text, and the headings and text helpers that every kind of report shares."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

METRICS = {"auroc": "AUROC", "far95": "FAR95", "frr95": "FRR95", "aupr_in": "AUPR-in", "aupr_out": "AUPR-out"}
LEGEND = (
    "Figures are percentages. Lower is better for FAR95 and FRR95, and higher for the others.",
    "FAR95: OOD texts accepted when 95% of in-distribution texts are.",
    "FRR95: in-distribution texts rejected when 95% of OOD texts are.",
)
ABOVE_CHANCE = "more than chance explains"
GUARD = "the guard"  # Its row in a table of detectors. No detector's name has a space.
FEW_TEXTS = 20  # With fewer test texts, one of them is more than the 5% that FAR95 rejects.
MIX = "That depends on the mix of test and OOD texts, and your traffic may have another."
UNTESTED = "There are too few rows to set test texts apart, so accuracy and detection are not measured."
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


def decimals(texts: int | None) -> int:
    """Return how many decimals of a percentage this many texts support.

    >>> [decimals(texts) for texts in (2, 99, 100, 999, 1000, None)]
    [0, 0, 1, 1, 2, 2]
    """
    return 2 if texts is None or texts >= 1000 else 1 if texts >= 100 else 0


def percent(share: float, texts: int) -> str:
    return f"{share:.{decimals(texts)}%}"


def part_of(part: int, whole: int, what: str) -> str:
    """Return a share with the counts behind it.

    >>> part_of(2, 2, "test texts"), part_of(104, 150, "OOD texts")
    ('2 of 2 test texts (100%)', '104 of 150 OOD texts (69.3%)')
    """
    return f"{part:,} of {whole:,} {what} ({percent(part / whole, whole)})"


def texts_behind(results: Mapping[str, Any], sets: Iterable[str]) -> int:
    """Return the count that limits the precision of a metric on these OOD sets: that of its smaller side."""
    return int(min(results["sizes"]["test"], sum(results["sizes"][name] for name in sets)))


def has_kernel_guard(results: Mapping[str, Any]) -> bool:
    return "fine_tuned" in (results.get("guard") or {})


def guard_row(results: Mapping[str, Any]) -> str:
    """Return the name of the guard's row: its detector's if the run has that detector too, and otherwise `GUARD`."""
    name = (results.get("guard") or {}).get("detector")
    return str(name) if name in results["detectors"] and not has_kernel_guard(results) else GUARD


def with_guard(results: Mapping[str, Any], of_guard: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the metrics by OOD set and detector, with the guard's first. `of_guard` has those by OOD set."""
    own = of_guard if guard_row(results) == GUARD else {}
    return {name: ({GUARD: own[name]} if name in own else {}) | rows for name, rows in results["ood"].items()}


def rejected_counts(results: Mapping[str, Any]) -> dict[str, int]:
    return {name: round(share * results["sizes"][name]) for name, share in results["guard"]["rejected"].items()}


class Accepted(NamedTuple):
    """How many test and OOD texts a guard accepts, and how many of them it labels rightly. No OOD text is right."""

    right: int
    test: int
    ood: int


def accepted_by_guard(results: Mapping[str, Any]) -> Accepted | None:
    """Return the counts, from figures that every release has stored. None without labels or accepted texts."""
    if results["test"]["accuracy"] is None:
        return None
    accepted = {name: results["sizes"][name] - count for name, count in rejected_counts(results).items()}
    test, ood = accepted.pop("test"), sum(accepted.values())
    return Accepted(round((results["guard"]["accepted_accuracy"] or 0) * test), test, ood) if test + ood else None


def accuracy_with_ood(results: Mapping[str, Any]) -> float | None:
    found = accepted_by_guard(results)
    return found.right / (found.test + found.ood) if found else None


def accepted_sentences(results: Mapping[str, Any]) -> list[str]:
    if not (found := accepted_by_guard(results)):
        return []
    right, test, ood = found
    share = f"Accuracy on the accepted: {part_of(right, test + ood, 'texts')}."
    if len(results["guard"]["rejected"]) == 1:
        return [f"{share} No OOD text was scored, and each accepted one would lower it."]
    return [f"{share} They include {counted(ood, 'OOD text')}, counted as wrong." if ood else share, MIX]


def data_sentences(results: Mapping[str, Any]) -> list[str]:
    """Say whether the test texts are too few to judge by, and how many rows were dropped as copies."""
    sentences = []
    if 0 < (size := results["sizes"]["test"]) < FEW_TEXTS:
        sentences.append(f"With only {counted(size, 'test text')}, these figures say little.")
    if copies := results.get("copies"):
        each = ", ".join(f"{count:,} from {name}" for name, count in copies.items())
        sentences.append(f"Dropped as copies of other texts: {counted(sum(copies.values()), 'row')} ({each}).")
    return sentences


def fitting_sentences(report: Mapping[str, Any]) -> list[str]:
    """Say what the default guard has learnt from."""
    sentences = []
    if "fine_tuned" in report:
        sentences.append(f"Its encoder is {'fine-tuned' if report['fine_tuned'] else 'not fine-tuned'}.")
    if rows := report.get("refitted_on"):
        sentences.append(
            f"These figures are from a guard without the test rows. The saved one has learnt from all {rows:,} rows."
        )
    if copies := report.get("copies"):
        sentences.append(f"Copies of a text count once, which leaves out {counted(copies, 'row')} of its data.")
    return sentences


def model_of(results: Mapping[str, Any]) -> str:
    given = results.get("classifier")
    return f"{given} with {results['backbone']}" if given not in (None, results["backbone"]) else results["backbone"]


def run_title(results: Mapping[str, Any]) -> str:
    seed = "" if results["seed"] is None else f", seed {results['seed']}"
    epoch = f", epoch {results['epoch']}" if results.get("epoch") else ""
    return f"{model_of(results)}, {results['variant']}{seed}{epoch}"


def results_table(results: Mapping[str, Any]) -> str:
    lines = [f"{results['benchmark']}: {run_title(results)}"]
    if results["sizes"]["test"]:
        lines += [_test_line(results), *data_sentences(results), *_detector_tables(results)]
    else:
        lines += [UNTESTED, *data_sentences(results)]
    if figures := results.get("open_intent"):
        lines += ["", *_open_intent_lines(figures)]
    if results.get("guard"):
        lines += ["", *guard_lines(results), ""]
    return "\n".join(lines + departure_lines(results["departures"]))


def _open_intent_lines(figures: Mapping[str, Mapping[str, Mapping[str, float]]]) -> list[str]:
    width = max(map(len, figures))
    lines = [
        "Open intents: F1 of the open class / macro F1 of the known ones / accuracy, by the share alpha to reject."
    ]
    lines.append(" " * width + "".join(f"alpha {alpha}".rjust(22) for alpha in next(iter(figures.values()))))
    for name, alphas in figures.items():
        cells = (" / ".join(f"{100 * value:.1f}" for value in own.values()) for own in alphas.values())
        lines.append(name.ljust(width) + "".join(cell.rjust(22) for cell in cells))
    return lines


def _test_line(results: Mapping[str, Any]) -> str:
    test, size = results["test"], results["sizes"]["test"]
    shares = {"accuracy": test["accuracy"], "macro F1": test["macro_f1"]}
    figures = [f"{name} {percent(value, size)}" for name, value in shares.items() if value is not None]
    if test.get("loss") is not None and not has_kernel_guard(results):  # That guard labels by itself, and has no loss.
        figures.append(f"loss {test['loss']:.3f}")
    return f"Test ({size} texts): {', '.join(figures) or 'no classifier or no labels, so no accuracy'}"


def _detector_tables(results: Mapping[str, Any]) -> list[str]:
    guard = results.get("guard") or {}
    sets = {name: rows for name, rows in with_guard(results, guard.get("ood", {})).items() if rows}
    if not sets:
        return ["", NO_OOD]
    tables = {f"{name} ({results['sizes'][name]} texts)": ([name], rows) for name, rows in sets.items()}
    if len(sets) > 2:
        each = list(sets.values())
        everywhere = [name for name in each[0] if all(name in rows for rows in each)]
        means = {name: {key: fmean(rows[name][key] for rows in each) for key in METRICS} for name in everywhere}
        tables[f"mean of the {len(each)} sets"] = list(sets), means
    lines = []
    for title, (names, rows) in tables.items():
        width, digits = max(len(name) for name in [*tables, *rows]), decimals(texts_behind(results, names))
        lines += ["", title.ljust(width) + "".join(heading.rjust(10) for heading in METRICS.values())]
        for name, row in rows.items():
            lines += [name.ljust(width) + "".join(f"{100 * row[key]:10.{digits}f}" for key in METRICS)]
    lines += ["", *LEGEND]
    if has_kernel_guard(results) and results["detectors"]:
        lines += ["The rows below `the guard` are other detectors, for comparison. They use the training split alone."]
    elif any(guard_row(results) in rows for rows in sets.values()):
        lines += [f"The row `{guard_row(results)}` is the guard's own detector, {detector_of(guard)}."]
    return lines


def departure_lines(departures: Sequence[str]) -> list[str]:
    return ["Departures:", *(f"- {departure}" for departure in departures)] if departures else []


def detector_of(report: Mapping[str, Any]) -> str:
    return f"{report['detector']} ({name})" if (name := report.get("stands_for")) else str(report["detector"])


def promise_sentence(report: Mapping[str, Any]) -> str:
    low, high = (percent(bound, report["calibration_size"]) for bound in report["interval"])
    return f"In the long run it rejects {low} to {high} of familiar texts (95% interval)."


def guard_lines(results: Mapping[str, Any]) -> list[str]:
    from lightning_ood.guard.calibration import CAVEATS, rows_needed  # The `guard` package loads torch.

    report = results["guard"]
    alpha, size = report["alpha"], report["calibration_size"]
    lines = [f"Guard: detector {detector_of(report)}, {size} calibration texts, alpha {alpha:g}"]
    if size < rows_needed(0.05):
        lines += [f"An alpha of 0.05 needs {rows_needed(0.05)} calibration texts. Add data, or use `recalibrate`."]
    elif size < rows_needed(alpha / 2):
        lines += [
            f"With under {rows_needed(alpha / 2)} calibration texts the oddest one alone sets the threshold, which may "
            "let much through. Add data, or raise alpha."
        ]
    lines += [promise_sentence(report)]
    if report["detector"] == "kernel" and report["guarantee"] == "approximate":
        lines += ["That is approximate, since the calibration rows also train. --guard.exact true holds them out."]
    elif caveat := CAVEATS[report["guarantee"]]:
        lines += [f"That is {report['guarantee']}: {caveat}. `recalibrate` on fresh texts puts it right."]
    if counts := rejected_counts(results):
        each = (part_of(count, results["sizes"][name], f"in {name}") for name, count in counts.items())
        lines += [f"Rejected: {', '.join(each)}."]
    if report["rejected"].get("test", 0) > report["interval"][1]:
        lines += ["The test share is above the interval: a small test split can be so by chance, a large one by shift."]
    lines += [*accepted_sentences(results), *fitting_sentences(report)]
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
        share = percent(rate["rejected"], rate["texts"])
        lines.append(f"{_group_name(key):{width}}{rate['texts']:10}{share:>10}{remark}")
    return lines


def _group_name(name: str) -> str:
    return shown(name) or "(blank)"
