"""The table of the open intent protocol, as means over the draws of the known classes, beside the published figures."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from lightning_ood.report.document import EXPERIMENT, Cell, Share, Table
from lightning_ood.report.record import Experiment, departures_of, over_seeds

_FIGURES = {"f1_open": "F1 open", "f1_known": "F1 known", "accuracy": "Accuracy"}
# From the README of TEXTOIR's open intent detection, in the order of `_FIGURES`, for the methods of `_METHODS`.
_METHODS = ("ADB", "DA-ADB", "KNNCL")
_PUBLISHED = {
    "open_banking77_25": [(85.05, 70.92, 79.33), (86.57, 73.05, 81.19), (90.55, 76.30, 86.14)],
    "open_banking77_50": [(79.43, 81.39, 79.61), (81.93, 82.54, 81.51), (84.28, 81.23, 82.76)],
    "open_banking77_75": [(67.34, 86.44, 81.39), (69.37, 85.93, 81.12), (67.01, 82.56, 77.50)],
    "open_clinc_25": [(92.36, 77.85, 88.30), (93.20, 79.57, 89.48), (95.73, 82.10, 93.07)],
    "open_clinc_50": [(88.60, 85.12, 86.54), (90.10, 85.58, 87.93), (91.17, 83.89, 88.66)],
    "open_clinc_75": [(84.85, 88.97, 86.99), (86.00, 88.43, 87.39), (84.31, 85.11, 85.07)],
}
_NOTES = [
    "A benchmark's name ends in the percentage of its classes that are known. All other test texts are the open class. "
    "F1 known is the macro F1 of the known classes. A figure is the mean over the runs ± their standard deviation.",
    "A text is open if it scores above all but a share α of the validation texts, which are of known classes. "
    "Choose α before you look: the best row is chosen on out-of-scope test texts.",
    "Published figures are from TEXTOIR (Zhang et al., 2021): BERT-base, with ten other draws and each method's own "
    "threshold.",
]


def tables(experiments: Sequence[Experiment]) -> Iterator[Table]:
    """Each draw has other texts, and so is an experiment of its own. Those with the same training are joined."""
    groups: dict[str, dict[str, list[Experiment]]] = defaultdict(lambda: defaultdict(list))
    for each in experiments:
        if each.results.get("open_intent"):
            groups[each.results["benchmark"]][each.training].append(each)
    for benchmark, trainings in groups.items():
        rows = [row for draws in trainings.values() for row in _rows(draws)]
        for method, figures in zip(_METHODS, _PUBLISHED[benchmark], strict=True):
            cells = {
                title: Share(round(value / 100, 4)) for title, value in zip(_FIGURES.values(), figures, strict=True)
            }
            rows.append({"Model": "published, BERT-base", "Detector": method, **cells})
        departures = departures_of(each for draws in trainings.values() for each in draws)
        yield Table(benchmark, f"Open intents: {benchmark}", rows, _NOTES, departures)


def _rows(draws: Sequence[Experiment]) -> Iterator[dict[str, Cell]]:
    runs = [run.results["open_intent"] for each in draws for run in each.runs]
    for detector, alphas in {name: own for run in runs for name, own in run.items()}.items():
        for alpha in alphas:
            found = [run[detector][alpha] for run in runs if detector in run]
            row: dict[str, Cell] = {EXPERIMENT: ", ".join(str(each.number) for each in draws), "Model": draws[0].model}
            row |= {"Detector": detector, "α": alpha, "Runs": len(found)}
            yield row | {title: over_seeds([each[key] for each in found]) for key, title in _FIGURES.items()}
