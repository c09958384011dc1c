"""A guard's assessment, as a printed summary and as a page."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from lightning_ood.corpus.examples import Example
from lightning_ood.guard.assessment import Assessment, Comparison
from lightning_ood.guard.checks import summaries
from lightning_ood.guard.precision import Threshold
from lightning_ood.report.document import Cell, Picture, Report, Share, Table
from lightning_ood.report.drawing import COLOURS, GREY, style
from lightning_ood.report.text import counted, percent, shown

_FIGURES = {
    "accuracy": ("Accuracy", "of all texts are accepted with their label, or are out of scope and rejected"),
    "precision": ("Precision", "of the accepted texts get the right label"),
    "coverage": ("Coverage", "of all texts are accepted"),
    "false_alarms": ("False alarms", "of the in-scope texts are rejected"),
    "auroc": ("AUROC", "is the chance that an out-of-scope text scores as less familiar than an in-scope one"),
    "far95": ("FAR95", "of the out-of-scope texts would be accepted if 95% of the in-scope ones were"),
    "oscr": ("OSCR", "is like AUROC, but an in-scope text also has to get its label"),
}
_OUT_OF_SCOPE, _REJECTED = "(out of scope)", "(rejected)"
_PRINTED, _LISTED, _IN_MATRIX = 3, 50, 30


def summary(found: Assessment) -> str:
    lines = [_scope(found)]
    for key, (name, meaning) in _FIGURES.items():
        if (value := getattr(found, key)) is not None:
            low, high = (_rounded(bound, found) for bound in found.intervals[key])
            lines.append(f"  {name:13}{_rounded(value, found):>6} {f'({low} to {high})':18} {meaning}")
    lines += _remarks(found)
    if pairs := _confused(found)[:_PRINTED]:
        lines.append("Most confused:")
        lines += [f"  {row['Texts']:5,}  {shown(str(row['Label']))} → {shown(str(row['Answer']))}" for row in pairs]
    if mistakes := found.mistakes[:_PRINTED]:
        lines.append("Worst mistakes:")
        lines += [f'  "{shown(row["text"])}": {shown(str(row["label"]))} → {shown(_answer(row))}' for row in mistakes]
    return "\n".join(
        lines + [f"In the training data, {paragraph}" for paragraph in summaries(found.findings, "The page")]
    )


def comparison_summary(found: Comparison, other: str) -> str:
    chance = "That could be chance" if found.p_value > 0.05 else "That is more than chance explains"
    return (
        f"Against {other}, on {counted(found.texts, 'text')} that neither was trained on, this guard mends "
        f"{len(found.mended):,} and breaks {len(found.broken):,}. Accuracy goes from {found.other_accuracy:.1%} to "
        f"{found.accuracy:.1%}. {chance} (p = {found.p_value:.2g})."
    )


def _rounded(value: float, found: Assessment) -> str:
    return percent(value, min(found.texts, 999))  # One decimal at most.


def _scope(found: Assessment) -> str:
    if not found.texts:
        return "The guard was trained on all of these texts, so they cannot measure it."
    return (
        f"On {counted(found.texts, 'text')}, {found.out_of_scope:,} of them out of scope, at alpha {found.alpha:.3g}:"
    )


def _remarks(found: Assessment) -> list[str]:
    remarks = ["The ranges are 95% intervals."] if found.texts else []
    if found.texts and not found.out_of_scope:
        remarks.append("No text is out of scope, so the figures say nothing about how many such texts get through.")
    if unknown := list(found.unknown_labels.items()):
        listed = ", ".join(f"{shown(label)} ({count:,})" for label, count in unknown[:_LISTED])
        remarks.append(
            f"Counted as out of scope, because the guard does not know their labels: {listed}"
            f"{', ...' if unknown[_LISTED:] else '.'}"
        )
    if found.trained_on:
        remarks.append(
            f"Counted apart: {counted(found.trained_on, 'text')} that the guard was trained on. It handles "
            f"{round(found.trained_on * (found.trained_accuracy or 0)):,} of them rightly."
        )
    return remarks


def _answer(mistake: Mapping[str, Any]) -> str:
    return str(mistake["prediction"] or "(accepted)") if mistake["accepted"] else _REJECTED


def _confused(found: Assessment) -> list[dict[str, Cell]]:
    return [
        {"Label": row["label"] or _OUT_OF_SCOPE, "Answer": row["answer"] or _REJECTED, "Texts": row["count"]}
        for row in found.confusions
        if row["label"] != row["answer"]
    ]


def assessment_report(
    title: str,
    found: Assessment,
    rows: Sequence[Example],
    threshold: Threshold | None,
    comparison: tuple[Comparison, str] | None,
    conclusions: Sequence[str],
) -> Report:
    """`comparison` comes with the name of the other guard. `conclusions` are about it and the threshold."""
    parts: list[Table | Picture] = []
    if found.texts:
        figures: list[dict[str, Cell]] = [
            {
                "Figure": name,
                "%": Share(value, found.intervals[key], texts=min(found.texts, 999)),
                "Meaning": f"… {meaning}",
            }
            for key, (name, meaning) in _FIGURES.items()
            if (value := getattr(found, key)) is not None
        ]
        parts.append(Table("figures", "Figures", figures))
        with style():
            parts += [_curve(found, threshold), _matrix(found)]
        parts += [_by_class(found), Table("confused", "The most confused pairs", _confused(found)[:_LISTED])]
        parts.append(_mistakes(found, rows))
    if comparison:
        parts += _differences(*comparison, rows)
    checks: list[dict[str, Cell]] = [{"Kind": each.kind, "Finding": each.description} for each in found.findings]
    parts.append(Table("training-data", "Likely faults in the training data", checks))
    headline = _scope(found)
    if found.texts:
        headline += f" the guard accepts {_rounded(found.coverage or 0, found)}"
        if found.precision is not None:
            headline += f", and {_rounded(found.precision, found)} of those answers are right"
        headline += "."
    remarks = [*conclusions, *_remarks(found)]
    return Report(
        title, headline, [part for part in parts if isinstance(part, Picture) or part.rows], remarks, of_runs=False
    )


def _percent(value: float | None) -> int | None:
    return None if value is None else round(100 * value)


def _by_class(found: Assessment) -> Table:
    rows: list[dict[str, Cell]] = [
        {
            "Label": row["label"] or _OUT_OF_SCOPE,
            "Texts": row["texts"],
            "Handled rightly, %": _percent(row["recall"]),
            "Rejected, %": _percent(row["rejected"]),
            "Given as the answer": row["answers"],
            "Right when given, %": _percent(row["precision"]),
        }
        for row in sorted(found.by_class, key=lambda row: -row["texts"] * (1 - (row["recall"] or 0)))
    ]
    note = "The labels with the most mishandled texts come first. For out of scope, the answer is a rejection."
    return Table("classes", "By class", rows, [note])


def _mistakes(found: Assessment, rows: Sequence[Example]) -> Table:
    wrong_answers, false_alarms = ([row for row in found.mistakes if row["accepted"] == kind] for kind in (True, False))
    listed: list[dict[str, Cell]] = [
        {
            "Place": rows[row["row"]].where.rpartition(", ")[2],
            "Text": row["text"],
            "Label": row["label"],
            "Answer": _answer(row),
            "Confidence, %": _percent(row["confidence"]),
            "p-value": f"{row['p_value']:.3f}",
        }
        for row in wrong_answers[:_LISTED] + false_alarms[: _LISTED // 2]
    ]
    note = "First come the wrong answers to the most familiar texts, and then the least familiar texts in scope."
    return Table("mistakes", "The worst mistakes", listed, [note])


def _differences(found: Comparison, other: str, rows: Sequence[Example]) -> list[Table]:
    return [
        Table(
            name,
            f"What this guard {name}, against {other}",
            [
                {
                    "Place": rows[row["row"]].where.rpartition(", ")[2],
                    "Text": row["text"],
                    "Label": row["label"],
                    "This guard": row["answer"] or _REJECTED,
                    "The other": row["other_answer"] or _REJECTED,
                }
                for row in changed[:_LISTED]
            ],
            [f"These are the first {_LISTED} of {len(changed):,}. The JSON file has all."] if changed[_LISTED:] else [],
        )
        for name, changed in [("breaks", found.broken), ("mends", found.mended)]
    ]


def _curve(found: Assessment, threshold: Threshold | None) -> Picture:
    figure = Figure((7, 4))
    axes = figure.subplots()
    coverage, precision = ([100 * point[key] for point in found.curve] for key in ("coverage", "precision"))
    axes.plot(coverage, precision, color=COLOURS[0])
    if found.coverage and found.precision is not None:
        point = 100 * found.coverage, 100 * found.precision
        axes.plot(*point, "o", color=COLOURS[1], markersize=8, label=f"now: alpha {found.alpha:.3g}")
        if threshold:
            axes.axhline(100 * threshold.goal, color=GREY, linestyle=":", label=f"goal: {100 * threshold.goal:g}%")
            point = 100 * threshold.coverage, 100 * threshold.precision
            axes.plot(*point, "s", color=COLOURS[2], markersize=8, label=f"tuned: alpha {threshold.alpha:.3g}")
        axes.legend(loc="lower left")
    axes.set(xlabel="Coverage: texts that are accepted, %", ylabel="Precision: right answers among them, %")
    axes.set_xlim(0, 101)
    axes.set_ylim(top=101)
    caption = "A higher alpha moves the guard to the left. The left end rests on few texts, and so is noisy."
    return Picture("curve", "Precision and coverage", caption, figure)


def _matrix(found: Assessment) -> Picture:
    """With many classes, those with the fewest mistakes share a row and a column."""
    mistakes = {row["label"]: 0 for row in found.by_class if row["label"] is not None}
    for row in found.confusions:
        for label in {row["label"], row["answer"]} - {None} if row["label"] != row["answer"] else ():
            mistakes[label] += row["count"]
    own = sorted(sorted(mistakes, key=lambda label: -mistakes[label])[:_IN_MATRIX])
    names = [shown(label, 28) for label in own] + (["(other classes)"] if len(own) < len(mistakes) else [])
    places = {label: place for place, label in enumerate(own)} | {None: len(names)}
    counts = np.zeros((len(names) + 1, len(names) + 1), int)
    for row in found.confusions:
        counts[places.get(row["label"], len(own)), places.get(row["answer"], len(own))] += row["count"]
    side = 3 + 0.24 * len(counts)
    figure = Figure((side, side))
    axes = figure.subplots()
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.pcolormesh(shares, cmap="Blues", norm=PowerNorm(0.6, 0, 1), edgecolors="#EBEBEB", linewidth=0.3)
    for (row, column), count in np.ndenumerate(counts):
        if count:
            colour = "white" if shares[row, column] > 0.45 else "black"
            axes.text(column + 0.5, row + 0.5, str(count), ha="center", va="center", color=colour, size=7)
    middles = np.arange(len(counts)) + 0.5
    axes.set_xticks(middles, [*names, _REJECTED], rotation=90, size=8)
    axes.set_yticks(middles, [*names, _OUT_OF_SCOPE], size=8)
    axes.set(xlabel="The guard's answer", ylabel="Label", aspect="equal")
    axes.invert_yaxis()
    axes.grid(False)
    caption = "Each cell counts texts, and its shade is its share of the row."
    if len(own) < len(mistakes):
        caption += f" The {_IN_MATRIX} classes with the most mistakes are named."
    return Picture("matrix", "Confusion matrix", caption, figure)
