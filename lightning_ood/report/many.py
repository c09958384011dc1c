"""The report on several runs."""

import re
from collections.abc import Iterator, Sequence

from lightning_ood.report import dynamics, published, suites
from lightning_ood.report.document import EXPERIMENT, Cell, Report, Table, share
from lightning_ood.report.drawing import style
from lightning_ood.report.experiments import Experiment, departures_of, experiments_of, over_seeds
from lightning_ood.report.record import FinishedRun
from lightning_ood.report.words import LEGEND, METRICS, counted

_SPREAD = "A figure is the mean over the seeds ± their standard deviation, which one seed does not have."
_TEST = {"accuracy": "Accuracy", "macro_f1": "Macro F1"}


def report_on(records: Sequence[FinishedRun]) -> Report:
    experiments, omissions = experiments_of(records)
    curves = {f"{each.number}: {each.results['benchmark']}": each.runs for each in experiments}
    with style():
        parts = [*suites.parts(experiments), *_benchmarks(experiments), *dynamics.across_seeds(curves)]
    runs = sum(len(each.runs) for each in experiments)
    benchmarks = list(dict.fromkeys(each.results["benchmark"] for each in experiments))
    counts = counted(runs, "run"), counted(len(experiments), "experiment"), counted(len(benchmarks), "benchmark")
    headline = "{} of {} on {}.".format(*counts)
    return Report(
        ", ".join(benchmarks), headline, [_overview(experiments), *parts, _runs(experiments)], omissions=omissions
    )


def _overview(experiments: Sequence[Experiment]) -> Table:
    rows: list[dict[str, Cell]] = []
    for experiment in experiments:
        results = experiment.results
        method = published.method_of(results, None)
        benchmark = {"cross_task_sst2": "sst2"}.get(results["benchmark"], results["benchmark"])  # One classifier.
        ours = {
            title: over_seeds(values)
            if None not in (values := [run.results["test"][key] for run in experiment.runs])
            else None
            for key, title in _TEST.items()
        }
        theirs = {
            f"Published {name}": share(method.figure(benchmark, key)) if ours["Accuracy"] else None
            for key, name in {"accuracy": "accuracy", "macro_f1": "F1"}.items()
        }
        rows.append(
            {
                EXPERIMENT: experiment.number,
                "Benchmark": results["benchmark"],
                "Model": experiment.model,
                "Differs by": "; ".join(experiment.changes),
                "Seeds": len(experiment.runs),
                **ours,
                **theirs,
                published.BACKBONE: method.backbone if any(theirs.values()) else None,
            }
        )
    notes = [f"An experiment is the runs of one recipe. Figures are percentages. {_SPREAD}"]
    return Table("experiments", "Experiments", rows, [*notes, *_source(rows)], departures_of(experiments))


def _benchmarks(experiments: Sequence[Experiment]) -> Iterator[Table]:
    names: set[str] = set()
    for benchmark in dict.fromkeys(each.results["benchmark"] for each in experiments):
        own = [each for each in experiments if each.results["benchmark"] == benchmark]
        if rows := [row for experiment in own for row in _rows(experiment)]:
            name = "detectors_" + re.sub(r"[^a-z0-9_-]", "_", benchmark.lower())[:60]
            names.add(name := f"{name}_{own[0].number}" if name in names else name)
            notes = [" ".join(LEGEND), _SPREAD, *_source(rows)]
            yield Table(name, f"Detectors on {benchmark}", rows, notes, departures_of(own))


def _rows(experiment: Experiment) -> Iterator[dict[str, Cell]]:
    results = experiment.results
    single = [[name] for name in dict.fromkeys(name for run in experiment.runs for name in run.ood_sets)]
    for sets in single + published.sets_to_average(results):
        found = experiment.measured(sets)
        for detector, measured in found:
            namesakes = sum(name == detector for name, _ in found) > 1
            yield {
                EXPERIMENT: experiment.number,
                "Model": experiment.model,
                "OOD set": sets[0] if len(sets) == 1 else f"mean of {len(sets)} sets",
                "Detector": detector,
                "As defined in": str(measured.runs[0].run.path) if namesakes else None,
                "Seeds": len(measured.runs),
                **{METRICS[key]: measured.metrics[key] for key in ("auroc", "far95", "frr95")},
                **(published.cells(results, detector) if sets == published.own_sets(results) else {}),
            }


def _source(rows: Sequence[dict[str, Cell]]) -> list[str]:
    return [published.NOTE] * any(row.get(published.BACKBONE) for row in rows)


def _runs(experiments: Sequence[Experiment]) -> Table:
    rows: list[dict[str, Cell]] = [
        {
            EXPERIMENT: each.number,
            "Seed": run.results["seed"],
            "Folder": str(run.run.path),
            "Recipe": run.results["recipe"],
        }
        for each in experiments
        for run in each.runs
    ]
    return Table("runs", "Runs", rows)
