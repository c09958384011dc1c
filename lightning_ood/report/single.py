"""The report on one run."""

from collections.abc import Iterator

import numpy as np
import torch

from lightning_ood.guard.calibration import CAVEATS
from lightning_ood.metrics.bootstrap import RESAMPLES, intervals
from lightning_ood.progress import progress
from lightning_ood.report import dynamics, published, score_plots
from lightning_ood.report.document import Cell, Picture, Report, Share, Table, share
from lightning_ood.report.drawing import style
from lightning_ood.report.record import FinishedRun
from lightning_ood.report.text import (
    ABOVE_CHANCE,
    LEGEND,
    METRICS,
    NO_OOD,
    counted,
    detector_of,
    most_rejected_groups,
    run_title,
)

TEXT = "Text"  # The only column that holds texts of the data.
_MISTAKES, _GROUPS = 15, 10


def report_on(record: FinishedRun) -> Report:
    results = record.results
    steps = (_detectors, dynamics.pictures, score_plots.pictures, score_plots.tsne_pictures, _guard, _mistakes)
    parts: list[Table | Picture] = []
    with style(), progress("Drawing the report", "parts", len(steps)) as bar:
        for step in steps:
            parts += step(record)
            bar.update()
    sizes = ", ".join(f"{name} {size:,}" for name, size in results["sizes"].items() if size)
    remarks = [f"{run_title(results)}. Texts: {sizes}."]
    if not record.ood_sets:
        remarks.append(NO_OOD)
    if results["departures"]:
        remarks.append(f"Departures: {'; '.join(results['departures'])}.")
    return Report(results["benchmark"], _headline(record), parts, remarks)


def _headline(record: FinishedRun) -> str:
    clauses, sets = [], record.ood_sets
    if (accuracy := record.results["test"]["accuracy"]) is not None:
        clauses.append(f"the classifier is right on {accuracy:.1%} of the test texts")
    if sets:
        best = max(record.detectors, key=lambda name: record.mean(name, "auroc"))
        count = len(record.detectors)
        who = f"{best}, the best of {count} detectors on these very texts," if count > 1 else best
        clauses.append(
            f"{who} has AUROC {100 * record.mean(best, 'auroc'):.1f} "
            f"{f'against {sets[0]}' if len(sets) == 1 else f'on average over {len(sets)} OOD sets'} and lets "
            f"{record.mean(best, 'far95'):.1%} of the OOD texts through when it accepts 95% of the test texts"
        )
    sentence = f"In this run {', and '.join(clauses) or 'there are no labels and no OOD set to measure with'}."
    if not (guard := record.results.get("guard")):
        return sentence
    own, *others = (guard["rejected"][name] for name in ("test", *sets) if name in guard["rejected"])
    caught = f" and {np.mean(others):.1%} of the OOD texts" if others else ""
    return f"{sentence} At α = {guard['alpha']:g} the guard rejects {own:.1%} of the test texts{caught}."


def _detectors(record: FinishedRun) -> Iterator[Table]:
    results = record.results

    def columns(name: str) -> dict[str, torch.Tensor]:
        return {key: torch.tensor(record.tables[name][key], dtype=torch.float64) for key in record.detectors}

    rows: list[dict[str, Cell]] = []
    own = published.paper_sets(results)
    for name, detectors in results["ood"].items():
        bounds = intervals(columns("test"), columns(name))
        for detector, metrics in detectors.items():
            figures = {title: Share(metrics[key], bounds[detector].get(key)) for key, title in METRICS.items()}
            theirs = published.cells(results, detector) if own == [name] else {}
            rows.append({"OOD set": name, "Detector": detector, **figures, **theirs})
    for sets in published.sets_to_average(results):
        for detector in record.detectors:
            means = np.mean([[results["ood"][name][detector][key] for key in METRICS] for name in sets], axis=0)
            figures = dict(zip(METRICS.values(), map(Share, means.tolist()), strict=True))
            theirs = published.cells(results, detector) if own == sets else {}
            rows.append({"OOD set": f"mean of {len(sets)} sets", "Detector": detector, **figures, **theirs})
    if rows:
        method = (
            f"In brackets are 95% intervals from {RESAMPLES:,} resamples of the test and OOD texts. "
            "They leave out how much another seed would change."
        )
        yield Table(
            "detectors", "Detectors", rows, [" ".join(LEGEND), method, *published.source_note(rows)], record.departures
        )


def _guard(record: FinishedRun) -> Iterator[Table]:
    if not (guard := record.results.get("guard")):
        return
    rows: list[dict[str, Cell]] = [
        {"Set": name, "Group": None, "Texts": record.results["sizes"][name], "Rejected": Share(rate)}
        for name, rate in guard["rejected"].items()
    ]
    for kind in guard["by"]:
        note, groups = most_rejected_groups(guard, kind, _GROUPS)
        title = f"test by {guard['column'] if kind == 'column' else kind}{note}"
        for key, rate in groups.items():
            row: dict[str, Cell] = {"Set": title, "Group": key, "Texts": rate["texts"]}
            rows.append(row | {"Rejected": Share(rate["rejected"]), "Remark": ABOVE_CHANCE if rate["high"] else ""})
    low, high = guard["interval"]
    notes = [
        f"Percentages at α = {guard['alpha']:g}, with the detector {detector_of(guard)} and "
        f"{counted(guard['calibration_size'], 'calibration text')}. In the long run this guard rejects {low:.2%} to "
        f"{high:.2%} of familiar texts (95% interval)."
    ]
    if caveat := CAVEATS[guard["guarantee"]]:
        notes.append(f"That is {guard['guarantee']}: {caveat}.")
    yield Table("guard", "What the guard rejects", rows, notes, record.departures)


def _mistakes(record: FinishedRun) -> Iterator[Table]:
    guard = record.results.get("guard")

    def row(name: str, number: int) -> dict[str, Cell]:
        found = {key: column[number] for key, column in record.tables[name].items()}
        verdict = None
        if guard and "p_value" in found:
            verdict = "accepts" if found["p_value"] > guard["alpha"] else "rejects"
        return {
            "OOD set": None if name == "test" else name,
            "Row": number + 1,
            TEXT: found["text"],
            "Label": found.get("label"),
            "Prediction": found.get("prediction"),
            "Confidence": share(found.get("confidence")),
            "Guard": verdict,
        }

    where = "Rows count from 1 in the run's scores folder."
    test = record.tables["test"]
    if {"label", "prediction"} <= set(test):
        wrong = [number for number, label in enumerate(test["label"]) if label != test["prediction"][number]]
        worst = sorted(wrong, key=lambda number: -test["confidence"][number])[:_MISTAKES]
        if worst:
            note = f"{len(worst)} of {counted(len(wrong), 'wrong prediction')} on the test split."
            rows = [row("test", number) for number in worst]
            yield Table("mistakes", "The most confident mistakes", rows, [f"{note} {where}"], record.departures)
    column, judge = ("ood_score", "the guard") if guard else (record.detectors[-1],) * 2
    ood_scores = {name: scores.tolist() for name, scores in record.scores(column).items() if name != "test"}
    scored = [(score, name, number) for name, scores in ood_scores.items() for number, score in enumerate(scores)]
    if rows := [row(name, number) for _, name, number in sorted(scored)[:_MISTAKES]]:
        notes = [f"Those with the lowest scores from {judge}. {where}"]
        yield Table("missed", "The OOD texts that look most familiar", rows, notes, record.departures)
