"""The report on one run."""

from collections.abc import Iterator
from statistics import fmean

import torch

from lightning_ood.guard.calibration import CAVEATS
from lightning_ood.metrics.bootstrap import RESAMPLES, intervals
from lightning_ood.progress import progress
from lightning_ood.report import dynamics, glossary, open_intent, published, score_plots
from lightning_ood.report.document import Cell, Picture, Report, Share, Table, from_data, share
from lightning_ood.report.drawing import style
from lightning_ood.report.record import Experiment, FinishedRun
from lightning_ood.report.text import (
    ABOVE_CHANCE,
    GUARD,
    LEGEND,
    METRICS,
    NO_OOD,
    UNTESTED,
    accepted_sentences,
    counted,
    data_sentences,
    decimals,
    detector_of,
    fitting_sentences,
    has_kernel_guard,
    most_rejected_groups,
    part_of,
    percent,
    promise_sentence,
    rejected_counts,
    run_title,
    texts_behind,
)

_MISTAKES, _GROUPS = 15, 10
_FEWEST_TO_RESAMPLE = 10  # Resamples of fewer texts often all agree, which would pass for certainty.


def report_on(record: FinishedRun) -> Report:
    results, is_tested = record.results, bool(record.results["sizes"]["test"])
    steps = (
        _detectors,
        _open_intent,
        dynamics.pictures,
        score_plots.pictures,
        score_plots.tsne_pictures,
        _guard,
        _mistakes,
    )
    parts: list[Table | Picture] = []
    with style(), progress("Drawing the report", "parts", len(steps)) as bar:
        for step in steps if is_tested else [_guard]:
            parts += step(record)
            bar.update()
    sizes = ", ".join(f"{name} {size:,}" for name, size in results["sizes"].items() if size)
    remarks = [f"{run_title(results)}. Texts: {sizes}.", *data_sentences(results)]
    if record.detectors and has_kernel_guard(results):
        remarks.append(
            "The other detectors learn from the training split alone, and so from fewer rows than the guard."
        )
    if is_tested and not record.ood_sets:
        remarks.append(NO_OOD)
    if results["departures"]:
        remarks.append(f"Departures: {'; '.join(results['departures'])}.")
    headline = [_run_sentence(record), *_guard_sentences(record)] if is_tested else [UNTESTED]
    return Report(results["benchmark"], " ".join(headline), parts, remarks)


def _open_intent(record: FinishedRun) -> Iterator[Table]:
    return open_intent.tables([Experiment([record], number=1)])


def _detectors_on(record: FinishedRun, sets: list[str]) -> list[str]:
    """Return the detectors that scored all these sets. A guard misses a set that was added after it was moved away."""
    return [name for name in record.ood[sets[0]] if all(name in record.ood[each] for each in sets)]


def _run_sentence(record: FinishedRun) -> str:
    clauses, sets, results = [], record.ood_sets, record.results
    if (accuracy := results["test"]["accuracy"]) is not None:
        size = results["sizes"]["test"]
        clauses.append(f"the classifier is right on {part_of(round(accuracy * size), size, 'test texts')}")
    if sets:
        detectors, texts = _detectors_on(record, sets), texts_behind(results, sets)
        best = max(detectors, key=lambda name: record.mean(name, "auroc"))
        who = f"{best}, the best of {len(detectors)} detectors on these very texts," if len(detectors) > 1 else best
        auroc, far95 = f"{100 * record.mean(best, 'auroc'):.{decimals(texts)}f}", record.mean(best, "far95")
        if len(sets) == 1:
            clauses.append(
                f"{who} has AUROC {auroc} against {sets[0]} and lets {percent(far95, texts)} of the OOD texts through "
                "when it accepts 95% of the test texts"
            )
        else:
            clauses.append(f"{who} has a mean AUROC of {auroc} and a mean FAR95 of {percent(far95, texts)}")
            clauses[-1] += f" over {len(sets)} OOD sets"
    return f"In this run {', and '.join(clauses) or 'there are no labels and no OOD set to measure with'}."


def _guard_sentences(record: FinishedRun) -> list[str]:
    if not (guard := record.results.get("guard")):
        return []
    rejected, sizes = rejected_counts(record.results), record.results["sizes"]
    shares = [part_of(rejected.pop("test"), sizes["test"], "test texts")]
    if rejected:
        shares.append(part_of(sum(rejected.values()), sum(sizes[name] for name in rejected), "OOD texts"))
    return [f"At α = {guard['alpha']:g} the guard rejects {' and '.join(shares)}.", *accepted_sentences(record.results)]


def _detectors(record: FinishedRun) -> Iterator[Table]:
    results = record.results

    def columns(name: str, detectors: list[str]) -> dict[str, torch.Tensor]:
        table = record.tables[name]
        return {
            key: torch.tensor(table["ood_score" if key == GUARD else key], dtype=torch.float64) for key in detectors
        }

    rows: list[dict[str, Cell]] = []
    own, resampled = published.paper_sets(results), False
    for name, detectors in record.ood.items():
        texts, bounds = texts_behind(results, [name]), {}
        if texts >= _FEWEST_TO_RESAMPLE:
            bounds, resampled = intervals(columns("test", [*detectors]), columns(name, [*detectors])), True
        for detector, metrics in detectors.items():
            found = bounds.get(detector, {})
            figures = {title: Share(metrics[key], found.get(key), texts=texts) for key, title in METRICS.items()}
            theirs = published.cells(results, detector) if own == [name] else {}
            rows.append({"OOD set": name, "Detector": detector, **figures, **theirs})
    for sets in published.sets_to_average(results):
        for detector in _detectors_on(record, sets):
            means = {title: fmean(record.ood[name][detector][key] for name in sets) for key, title in METRICS.items()}
            figures = {title: Share(mean, texts=texts_behind(results, sets)) for title, mean in means.items()}
            theirs = published.cells(results, detector) if own == sets else {}
            rows.append({"OOD set": f"mean of {len(sets)} sets", "Detector": detector, **figures, **theirs})
    if not rows:
        return
    notes = [" ".join(LEGEND)]
    if resampled:
        notes.append(
            f"In brackets are 95% intervals from {RESAMPLES:,} resamples of the test and OOD texts. "
            "They leave out how much another seed would change."
        )
    terms = glossary.terms([results], [row["Detector"] for row in rows])
    yield Table("detectors", "Detectors", rows, notes + published.source_note(rows), record.departures, "AUROC", terms)


def _guard(record: FinishedRun) -> Iterator[Table]:
    if not (guard := record.results.get("guard")):
        return
    sizes = record.results["sizes"]
    rows: list[dict[str, Cell]] = [
        {"Set": name, "Group": None, "Texts": sizes[name], "Rejected": Share(rate, texts=sizes[name])}
        for name, rate in guard["rejected"].items()
    ]
    for kind in guard["by"]:
        note, groups = most_rejected_groups(guard, kind, _GROUPS)
        title = from_data(f"test by {guard['column'] if kind == 'column' else kind}{note}", f"test by {kind}{note}")
        for rank, (key, rate) in enumerate(groups.items(), start=1):
            names = {"length": key, "class": record.class_cell(key)}
            group = names.get(kind, from_data(key, f"value {rank}"))
            row: dict[str, Cell] = {"Set": title, "Group": group, "Texts": rate["texts"]}
            row["Rejected"] = Share(rate["rejected"], texts=rate["texts"])
            rows.append(row | {"Remark": ABOVE_CHANCE if rate["high"] else ""})
    notes = [
        f"Percentages at α = {guard['alpha']:g}, for a guard with the detector {detector_of(guard)} and "
        f"{counted(guard['calibration_size'], 'calibration text')}. {promise_sentence(guard)}"
    ]
    if caveat := CAVEATS[guard["guarantee"]]:
        notes.append(f"That is {guard['guarantee']}: {caveat}.")
    if rows:
        yield Table("guard", "What the guard rejects", rows, notes + fitting_sentences(guard), record.departures)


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
            "Text": from_data(found["text"]),
            "Label": record.class_cell(found.get("label")),
            "Prediction": record.class_cell(found.get("prediction")),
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
