"""The report on runs of sentence pairs."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.ticker import MaxNLocator

from lightning_ood.paraphrase import transfer
from lightning_ood.paraphrase.formulas import ROLES, SWITCH
from lightning_ood.report.document import EXPERIMENT, Cell, Picture, Report, Share, Table
from lightning_ood.report.drawing import GREY, dotted_line, facets, legend, line, style
from lightning_ood.report.experiments import Experiment, departures_of, experiments_of
from lightning_ood.report.record import FinishedRun
from lightning_ood.report.words import counted

# From the authors' README, trained on QQP: macro F1, accuracy and AUROC in percent.
_PUBLISHED = {
    "classifier": {
        "qqp": (83.4, 83.5, 91.2),
        "paws": (44.7, 49.8, 57.1),
        "pit": (63.6, 66.5, 82.0),
        "wmt17": (66.7, 66.8, 74.2),
    },
    "gapx": {
        "qqp": (83.1, 83.2, 88.4),
        "paws": (56.6, 56.9, 59.5),
        "pit": (62.3, 63.6, 73.5),
        "wmt17": (74.4, 74.7, 79.3),
    },
}


def report_on(*records: FinishedRun) -> Report:
    experiments, omissions = experiments_of(records)
    sources = list(dict.fromkeys(each.results["benchmark"] for each in experiments))
    parts: list[Table | Picture] = [*_transfer(experiments), *_rca(experiments)]
    parts += [_published()] * ("qqp" in sources and any(each.results["transfer"] for each in experiments))
    headline = f"{counted(len(records) - len(omissions), 'run')} of {counted(len(experiments), 'experiment')}."
    if len(records) == 1:
        headline = _headline(records[0]) or headline
        with style():
            parts += [*_unfamiliarity(records[0]), *_course(records[0])]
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
    return [
        f"Experiment {each.number} is {transfer.title_of(each)}. {' '.join(transfer.facts(each))}"
        for each in experiments
    ]


def _transfer(experiments: Sequence[Experiment]) -> Iterator[Table]:
    rows: list[dict[str, Cell]] = []
    for key, title in transfer.METRICS.items():
        for experiment, predictor, figures in transfer.lines(experiments):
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
        | {f"to {target}": Share(round(found[place] / 100, 3)) for target, found in figures.items()}
        for place, title in enumerate(transfer.METRICS.values())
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
        for name, share in transfer.rca_of(each).items()
    ]
    if rows:
        yield Table("rca", "The distance to each target", rows, [transfer.RCA, *_notes(own)], departures_of(own))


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


def _course(record: FinishedRun) -> Iterator[Picture]:
    variant, targets = record.results["variant"], list(record.results["transfer"])
    runs = (
        {role: record.run.model(role) for role in ROLES} if "calibration" in record.results else {variant: record.run}
    )
    histories = {role: found for role, run in runs.items() if (found := FinishedRun(run, {}).history)}
    for metric, title, scale in [("auroc", "AUROC (%)", 100), ("loss", "loss", 1)]:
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
                look = (
                    dotted_line(targets.index(name), len(curve)) if name in targets else {"color": GREY, "marker": "*"}
                )
                [entries[name]] = axes.plot(list(curve), scale * np.array(list(curve.values())), **look)
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        legend(figure, entries)
        caption = "Each model alone, on a fixed sample of each target. Epoch 0 is the model before training."
        caption += " The positive model's AUROC is that of OODP." * ("positive" in curves and metric == "auroc")
        caption += f" {transfer.NEGATIVE}" * ("negative" in curves and metric == "auroc")
        if curves.keys() & {"positive", "negative"} and metric == "loss":
            caption += " The positive and negative models are validated on their own class, and tracked on both."
        yield Picture(
            f"transfer_{metric}", f"{title.split()[0]} during training".replace("loss", "Loss"), caption, figure
        )
