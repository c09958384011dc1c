"""Runs on sentence pairs as a table of sources against targets."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lightning_ood.report.document import Share
from lightning_ood.report.experiments import Experiment, experiments_of, over_seeds
from lightning_ood.report.record import FinishedRun
from lightning_ood.report.words import counted, model_of, shown

METRICS = {"macro_f1": "Macro F1", "accuracy": "Accuracy", "auroc": "AUROC"}
RCA = (
    "RCA* is the points of accuracy on the source that a model loses by learning from a target's pairs instead of the "
    "source's. One that is over two deviations above 0 marks a shift."
)
NEGATIVE = (
    "For the negative model a higher loss counts for a paraphrase, as in IDP, so its own AUROC is often below 50."
)
_C_FROM = {"validation": "chosen on the source's validation pairs", "calibration": "chosen on the calibration pairs"}


class Line(NamedTuple):
    """One predictor of one experiment, with its metrics by target."""

    experiment: Experiment
    predictor: str
    figures: dict[str, dict[str, Share]]


def targets_of(experiment: Experiment) -> list[str]:
    """Those on which all its seeds have the same pairs."""
    return [
        name
        for name in experiment.results["transfer"]
        if len({run.results["data"].get(name) for run in experiment.runs}) == 1
    ]


def lines(experiments: Sequence[Experiment]) -> Iterator[Line]:
    for experiment in experiments:
        transfer = experiment.results["transfer"]
        for predictor in next(iter(transfer.values()), {}):
            figures = {
                target: {
                    key: over_seeds([run.results["transfer"][target][predictor][key] for run in experiment.runs])
                    for key in transfer[target][predictor]
                }
                for target in targets_of(experiment)
            }
            yield Line(experiment, predictor, figures)


def facts(experiment: Experiment) -> list[str]:
    """What a reader needs beside an experiment's figures, other than its departures."""
    runs, results = [run.results for run in experiment.runs], experiment.results
    targets = targets_of(experiment)
    sizes = (f"{name} {size:,}" for name, size in results["sizes"].items())
    found = [f"Pairs: {', '.join(sizes)}."]
    if unshared := {name for run in runs for name in run["transfer"]} - set(targets):
        found.append(f"Left out, since not all seeds have the same pairs of it: {', '.join(sorted(unshared))}.")
    if cut := [f"{name} {count:,}" for name, count in results["truncated"].items() if count]:
        found.append(f"Pairs cut at max_length: {', '.join(cut)}.")
    found += [NEGATIVE] * (results["variant"] == "negative")
    scored = {name: next(iter(results["transfer"][name].values())) for name in targets}
    if alike := [name for name, row in scored.items() if "accuracy" in row and "auroc" not in row]:
        found.append(f"Only one label, so there is no AUROC and macro F1 says little: {', '.join(alike)}.")
    if "calibration" in results:
        constants = ", ".join(dict.fromkeys(f"{run['calibration']['c']:.3g}" for run in runs))
        found.append(f"C = {constants}, {_C_FROM.get(results['calibration']['c_from'], 'as given')}.")
        shares = (f"{name} {over_seeds([run['unfamiliar'][name] for run in runs]).value:.0%}" for name in targets)
        found.append(f"Unfamiliar pairs (λ ≥ 0.9), which GAPX scores by GAP: {', '.join(shares)}.")
        found += ["λ is an empirical CDF: no Weibull fitted."] * any(not run["calibration"]["weibull"] for run in runs)
    return found


def title_of(experiment: Experiment) -> str:
    results, seeds = experiment.results, [run.results["seed"] for run in experiment.runs]
    parts = [
        model_of(results),
        results["variant"],
        f"seed {seeds[0]}" if len(seeds) == 1 else counted(len(seeds), "seed"),
    ]
    return f"{results['benchmark']}: {', '.join(filter(None, [*parts, *experiment.changes]))}"


def rca_of(experiment: Experiment) -> dict[str, Share]:
    """By target, and last that of the source against itself, with its deviation over all repeats."""
    runs = [run.results["rca"] for run in experiment.runs]
    chance = [value for run in runs for value in run["same_source"]["values"]]
    targets = {name: over_seeds([run["targets"][name] for run in runs]) for name in runs[0]["targets"]}
    return targets | {f"the source itself ({len(chance)} repeats)": over_seeds(chance)}


def transfer_text(records: Sequence[FinishedRun]) -> str:
    """For a terminal: means over the seeds of each recipe."""
    experiments, omissions = experiments_of(records)
    several = len(experiments) > 1
    rows = list(lines(experiments))
    targets = list(dict.fromkeys(target for line in rows for target in line.figures))
    table = [["source", "predictor", *(f"to {target}" for target in targets)]] * bool(rows)
    for experiment, predictor, figures in rows:
        source = f"[{experiment.number}] " * several + experiment.results["benchmark"]
        table.append([source, predictor, *(_cell(figures.get(target, {})) for target in targets)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    text = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    text += ["", "Macro F1 / accuracy / AUROC, in percent."] * any(" / " in cell for row in table for cell in row)
    for experiment in experiments:
        text += ["", f"[{experiment.number}] " * several + shown(title_of(experiment), 500)]
        if "rca" in experiment.results:
            shares = rca_of(experiment).items()
            text += [*(f"{share.percent:>8} {share.spread:8} to {name}" for name, share in shares), RCA]
        text += facts(experiment)
        text += ["Departures:", *(f"- {note}" for note in experiment.departures)] * bool(experiment.departures)
    return "\n".join([*text, *omissions]).strip()


def _cell(figures: dict[str, Any]) -> str:
    if "accuracy" in figures or not figures:
        return " / ".join(f"{100 * figures[key].value:.1f}" if key in figures else "-" for key in METRICS)
    auroc = f", AUROC {100 * figures['auroc'].value:.1f}" if "auroc" in figures else ""
    return f"loss {figures['loss'].value:.2f}{auroc}"
