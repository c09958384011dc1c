"""Runs on sentence pairs as a table of sources against targets, for a terminal and for the HTML report."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.ticker import MaxNLocator

from lightning_ood.paraphrase.formulas import ROLES, SWITCH
from lightning_ood.report.document import EXPERIMENT, Cell, Picture, Report, Share, Table
from lightning_ood.report.drawing import GREY, dotted_line, facets, legend, line, style
from lightning_ood.report.record import Experiment, FinishedRun, departures_of, experiments_of, over_seeds
from lightning_ood.report.text import counted, departure_lines, model_of, shown

METRICS = {"macro_f1": "Macro F1", "accuracy": "Accuracy", "auroc": "AUROC"}
_RCA_NOTE = (
    "RCA* is the points of accuracy on the source that a model loses by learning from a target's pairs instead of the "
    "source's. One that is over two deviations above 0 marks a shift."
)
_NEGATIVE_NOTE = (
    "For the negative model a higher loss counts for a paraphrase, as in IDP, so its own AUROC is often below 50."
)
_C_FROM = {"validation": "chosen on the source's validation pairs", "calibration": "chosen on the calibration pairs"}


class _TransferRow(NamedTuple):
    """One predictor of one experiment, with its metrics by target."""

    experiment: Experiment
    predictor: str
    figures: dict[str, dict[str, Share]]


def _shared_targets(experiment: Experiment) -> list[str]:
    """Return the targets on which all seeds of the experiment have the same pairs."""
    names = experiment.results["transfer"]
    return [name for name in names if len({run.results["data"].get(name) for run in experiment.runs}) == 1]


def _transfer_rows(experiments: Sequence[Experiment]) -> Iterator[_TransferRow]:
    for experiment in experiments:
        transfer = experiment.results["transfer"]
        targets = _shared_targets(experiment)
        for predictor in dict.fromkeys(name for row in transfer.values() for name in row):
            figures = {
                target: {
                    key: over_seeds([run.results["transfer"][target][predictor][key] for run in experiment.runs])
                    for key in transfer[target][predictor]
                }
                for target in targets
                if all(predictor in run.results["transfer"][target] for run in experiment.runs)
            }
            yield _TransferRow(experiment, predictor, figures)


def _remarks(experiment: Experiment) -> list[str]:
    """Return what a reader needs to know about an experiment's figures, apart from its departures."""
    runs, results = [run.results for run in experiment.runs], experiment.results
    targets = _shared_targets(experiment)
    sizes = (f"{name} {size:,}" for name, size in results["sizes"].items())
    found = [f"Pairs: {', '.join(sizes)}."]
    if unshared := {name for run in runs for name in run["transfer"]} - set(targets):
        found.append(f"Left out, since not all seeds have the same pairs of it: {', '.join(sorted(unshared))}.")
    if cut := [f"{name} {count:,}" for name, count in results["truncated"].items() if count]:
        found.append(f"Pairs cut at max_length: {', '.join(cut)}.")
    if results["variant"] == "negative":
        found.append(_NEGATIVE_NOTE)
    scored = {name: next(iter(results["transfer"][name].values())) for name in targets}
    if one_label := [name for name, row in scored.items() if "accuracy" in row and "auroc" not in row]:
        found.append(f"Only one label, so there is no AUROC and macro F1 says little: {', '.join(one_label)}.")
    if "calibration" in results:
        constants = ", ".join(dict.fromkeys(f"{run['calibration']['c']:.3g}" for run in runs))
        found.append(f"C = {constants}, {_C_FROM.get(results['calibration']['c_from'], 'as given')}.")
        shares = (f"{name} {over_seeds([run['unfamiliar'][name] for run in runs]).value:.0%}" for name in targets)
        found.append(f"Unfamiliar pairs (λ ≥ 0.9), which GAPX scores by GAP: {', '.join(shares)}.")
        if any("blend" in row for row in results["transfer"].values()):
            found.append("The blend adapts to each target's pairs, and is told neither their labels nor their share.")
            found.append("Its settings were chosen on PAWS, PIT and WMT17, which favours it there.")
        if not all(run["calibration"]["weibull"] for run in runs):
            found.append("λ is an empirical CDF: no Weibull fitted.")
    return found


def _title(experiment: Experiment) -> str:
    results, seeds = experiment.results, [run.results["seed"] for run in experiment.runs]
    seed = f"seed {seeds[0]}" if len(seeds) == 1 else counted(len(seeds), "seed")
    parts = [model_of(results), results["variant"], seed, *experiment.changes]
    return f"{results['benchmark']}: {', '.join(filter(None, parts))}"


def _rca_figures(experiment: Experiment) -> dict[str, Share]:
    """Return RCA* for each target and then for the source against itself, with the deviation over all repeats."""
    runs = [run.results["rca"] for run in experiment.runs]
    chance = [value for run in runs for value in run["same_source"]["values"]]
    targets = {name: over_seeds([run["targets"][name] for run in runs]) for name in runs[0]["targets"]}
    return targets | {f"the source itself ({len(chance)} repeats)": over_seeds(chance)}


def transfer_text(records: Sequence[FinishedRun]) -> str:
    """Format the runs for a terminal, as means over the seeds of each recipe."""
    experiments, omissions = experiments_of(records)
    prefixes = {each.number: f"[{each.number}] " if len(experiments) > 1 else "" for each in experiments}
    rows = list(_transfer_rows(experiments))
    targets = list(dict.fromkeys(target for row in rows for target in row.figures))
    table = [["source", "predictor", *(f"to {target}" for target in targets)]] if rows else []
    for experiment, predictor, figures in rows:
        source = prefixes[experiment.number] + experiment.results["benchmark"]
        table.append([source, predictor, *(_cell(figures.get(target, {})) for target in targets)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    text = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    if any(" / " in cell for row in table for cell in row):
        text += ["", "Macro F1 / accuracy / AUROC, in percent."]
    for experiment in experiments:
        text += ["", prefixes[experiment.number] + shown(_title(experiment), 500)]
        if "rca" in experiment.results:
            shares = _rca_figures(experiment).items()
            text += [*(f"{share.percent:>8} {share.spread:8} to {name}" for name, share in shares), _RCA_NOTE]
        text += _remarks(experiment)
        text += departure_lines(experiment.departures)
    return "\n".join([*text, *omissions]).strip()


def _cell(figures: dict[str, Any]) -> str:
    if "accuracy" in figures or not figures:
        return " / ".join(f"{100 * figures[key].value:.1f}" if key in figures else "-" for key in METRICS)
    auroc = f", AUROC {100 * figures['auroc'].value:.1f}" if "auroc" in figures else ""
    return f"loss {figures['loss'].value:.2f}{auroc}"


# From the authors' README, trained on QQP: macro F1, accuracy and AUROC in percent.
_PUBLISHED = {
    "classifier": [(83.4, 83.5, 91.2), (44.7, 49.8, 57.1), (63.6, 66.5, 82.0), (66.7, 66.8, 74.2)],
    "gapx": [(83.1, 83.2, 88.4), (56.6, 56.9, 59.5), (62.3, 63.6, 73.5), (74.4, 74.7, 79.3)],
}
_PUBLISHED_COLUMNS = ("to qqp", "to paws", "to pit", "to wmt17")
_VALIDATION_STYLE: dict[str, Any] = {"color": GREY, "marker": "*"}


def report_on(*records: FinishedRun) -> Report:
    experiments, omissions = experiments_of(records)
    sources = list(dict.fromkeys(each.results["benchmark"] for each in experiments))
    parts: list[Table | Picture] = [*_transfer(experiments), *_rca(experiments)]
    if "qqp" in sources and any(each.results["transfer"] for each in experiments):
        parts.append(_published())
    headline = f"{counted(len(records) - len(omissions), 'run')} of {counted(len(experiments), 'experiment')}."
    if len(records) == 1:
        headline = _headline(records[0]) or headline
        with style():
            parts += [*_unfamiliarity(records[0]), *_training_pictures(records[0])]
    return Report(f"Paraphrases: {', '.join(sources)}", headline, parts, omissions=omissions)


def _headline(record: FinishedRun) -> str | None:
    variant = record.results["variant"]
    rows = {name: found[variant] for name, found in record.results["transfer"].items()}
    if not (accuracies := [(name, row["accuracy"]) for name, row in rows.items() if "accuracy" in row]):
        return None
    (_, own), *others = accuracies
    elsewhere = "".join(f", {accuracy:.1%} of {name}" for name, accuracy in others)
    return f"In this run {variant} is right on {own:.1%} of the source's test pairs{elsewhere}."


def _notes(experiments: Sequence[Experiment]) -> list[str]:
    return [f"Experiment {each.number} is {_title(each)}. {' '.join(_remarks(each))}" for each in experiments]


def _transfer(experiments: Sequence[Experiment]) -> Iterator[Table]:
    rows: list[dict[str, Cell]] = []
    for key, title in METRICS.items():
        for experiment, predictor, figures in _transfer_rows(experiments):
            if cells := {f"to {target}": found[key] for target, found in figures.items() if key in found}:
                source, seeds = experiment.results["benchmark"], len(experiment.runs)
                names: dict[str, Cell] = {"Metric": title, EXPERIMENT: experiment.number, "Source": source}
                rows.append(names | {"Predictor": predictor, "Seeds": seeds, **cells})
    if rows:
        own = [each for each in experiments if each.results["transfer"]]
        notes = ["Percentages, with the standard deviation over seeds where there are several.", *_notes(own)]
        yield Table("transfer", "From each source to each target", rows, notes, departures_of(own))


def _published() -> Table:
    rows: list[dict[str, Cell]] = [
        {"Metric": title, "Source": "qqp", "Predictor": predictor}
        | {key: Share(round(found[place] / 100, 3)) for key, found in zip(_PUBLISHED_COLUMNS, figures, strict=True)}
        for place, title in enumerate(METRICS.values())
        for predictor, figures in _PUBLISHED.items()
    ]
    note = (
        "From the README of Zhou et al. (2022), to one decimal. Their classifier is BART, their C is set for each "
        "target, and their WMT17 is probably its Chinese-English part alone."
    )
    return Table("transfer_published", "Published figures", rows, [note])


def _rca(experiments: Sequence[Experiment]) -> Iterator[Table]:
    own = [each for each in experiments if "rca" in each.results]
    rows: list[dict[str, Cell]] = [
        {EXPERIMENT: each.number, "Source": each.results["benchmark"], "Target": name, "RCA*": share}
        for each in own
        for name, share in _rca_figures(each).items()
    ]
    if rows:
        yield Table("rca", "The distance to each target", rows, [_RCA_NOTE, *_notes(own)], departures_of(own))


def _unfamiliarity(record: FinishedRun) -> Iterator[Picture]:
    if "calibration" not in record.results:
        return
    names = ["validation", *record.results["transfer"]]
    figure, plots = facets(names, "unfamiliarity λ", "pairs (%)", sharex=True, sharey=True)
    edges = np.linspace(0, 1, 11)
    entries: dict[str, Artist] = {}
    for name, axes in zip(names, plots, strict=True):
        table = record.run.read_scores(name)
        values, labels = np.array(table["unfamiliarity"]), np.array(table["label"])
        for number, (title, label) in enumerate({"paraphrases": 1, "other pairs": 0}.items()):
            if len(own := values[labels == label]):
                shares = 100 * np.histogram(own, edges)[0] / len(own)
                entries[title] = axes.stairs(shares, edges, linewidth=1.4, **line(number))
        entries["GAPX's switch"] = axes.axvline(SWITCH, color="black", linewidth=0.8, zorder=1)
    legend(figure, entries)
    caption = (
        "λ is about level over the source's validation pairs, on which it is fitted. To the left of the switch GAPX "
        "takes the classifier's score, and to the right GAP's."
    )
    yield Picture("unfamiliarity", "How unfamiliar each target is", caption, figure)


def _training_pictures(record: FinishedRun) -> Iterator[Picture]:
    variant, targets = record.results["variant"], list(record.results["transfer"])
    runs = {variant: record.run}
    if "calibration" in record.results:
        runs = {role: record.run.model(role) for role in ROLES}
    histories = {role: found for role, run in runs.items() if (found := FinishedRun(run, {}).history)}
    for metric, heading, title, scale in [("auroc", "AUROC", "AUROC (%)", 100), ("loss", "Loss", "loss", 1)]:
        curves = {
            role: {name: history[key] for name in targets if (key := f"track/{name}/{role}/{metric}") in history}
            | ({"validation": history[f"val/{metric}"]} if f"val/{metric}" in history else {})
            for role, history in histories.items()
        }
        if not (curves := {role: found for role, found in curves.items() if found}):
            continue
        figure, plots = facets(list(curves), "epoch", title, sharex=True, sharey=metric == "auroc")
        entries: dict[str, Artist] = {}
        for found, axes in zip(curves.values(), plots, strict=True):
            for name, curve in found.items():
                look = dotted_line(targets.index(name), len(curve)) if name in targets else _VALIDATION_STYLE
                [entries[name]] = axes.plot(list(curve), scale * np.array(list(curve.values())), **look)
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        legend(figure, entries)
        caption = "Each model alone, on a fixed sample of each target. Epoch 0 is the model before training."
        if metric == "auroc" and "positive" in curves:
            caption += " The positive model's AUROC is that of OODP."
        if metric == "auroc" and "negative" in curves:
            caption += f" {_NEGATIVE_NOTE}"
        if curves.keys() & {"positive", "negative"} and metric == "loss":
            caption += " The positive and negative models are validated on their own class, and tracked on both."
        yield Picture(f"transfer_{metric}", f"{heading} during training", caption, figure)
