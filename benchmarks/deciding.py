"""How well are a GAPX run's targets decided? It reads the stored values: python -m benchmarks.deciding RUN

The blend's settings are chosen from a grid with one target left out at a time, and each target is reported only from
the choice that did not see it. The source's own test pairs are in no choice, and get that of all other targets.
"""

from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from benchmarks.open_set.printing import print_table
from lightning_ood.paraphrase.deciding import Rule, Settings, Source
from lightning_ood.paraphrase.formulas import ROLES, Calibration
from lightning_ood.runs.directory import Run

FAR = [(1, 0, 0), (0, 0, 1), (1, 1, 1), (1, 0, 1), (2, 1, 1), (2, 0, 1), (1, 0, 2), (3, 1, 1)]
GAINS, SHRINKAGES, PENALTIES = (1, 2, 4), (0, 0.25, 0.5, 0.75, 1), (2, 10, 50)
SHARES, LABELLED, DRAWS = (None, 0.2, 0.8), 50, 20  # None keeps the test set as it is.

Table = dict[str, NDArray]


def macro_f1(labels: NDArray, answers: NDArray) -> NDArray:
    wrong = (answers != labels).sum(-1)
    rights = [((answers == kind) & (labels == kind)).sum(-1) for kind in (0, 1)]
    return 100 * sum(right / np.maximum(2 * right + wrong, 1) for right in rights)


def with_best_threshold(table: Table, scores: NDArray) -> float:
    return macro_f1(table["label"], scores > scores[:, None]).max()


def rows(table: Table, chosen: NDArray) -> Table:
    return {name: column[chosen] for name, column in table.items()}


def samples(table: Table, share: float | None, draws: int) -> Iterator[Table]:
    """Yield the largest samples with that share of paraphrases."""
    sides = [np.flatnonzero(table["label"] == label) for label in (1, 0)]
    if share is None:
        yield table
        return
    size = min(len(sides[0]) / share, len(sides[1]) / (1 - share))
    for random in map(np.random.default_rng, range(draws)):
        parts = [
            random.permutation(side)[: int(size * part)] for side, part in zip(sides, (share, 1 - share), strict=True)
        ]
        yield rows(table, random.permutation(np.concatenate(parts)))


def decided(source: Source, table: Table, share: float | None) -> float:
    return macro_f1(table["label"], source.rule_for(table, share).scores(table) > 0)


def with_labels(source: Source, table: Table, draws: int) -> NDArray:
    """Return the macro F1 on the pairs that were not labelled, and that of the blend's best threshold on them."""
    found = []
    for random in map(np.random.default_rng, range(draws)):
        order = random.permutation(len(table["label"]))
        sample, rest = rows(table, order[:LABELLED]), rows(table, order[LABELLED:])
        rule = source.rule_for(sample, labels=sample["label"].astype(float))
        best = max(with_best_threshold(rest, each.scores(rest)) for each in (rule, source.rule_for(rest)))
        found.append([macro_f1(rest["label"], rule.scores(rest) > 0), best])
    return np.mean(found, axis=0)


def calibration_error(rule: Rule, table: Table) -> float:
    return gap_to_labels(expit(rule.log_odds(table)), table["label"])


def gap_to_labels(probabilities: NDArray, labels: NDArray) -> float:
    """The expected calibration error, in five bins of equal size."""
    bins = np.array_split(probabilities.argsort(), 5)
    return 100 * np.mean([abs(probabilities[each].mean() - labels[each].mean()) for each in bins])


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="a finished run of `paraphrase fit`")
    run = Run(parser.parse_args().run)
    results, validation = run.read_results(), run.read_scores("validation")
    kept = (*ROLES, "label", "gapx")
    tables = {name: {key: np.array(run.read_scores(name)[key]) for key in kept} for name in results["transfer"]}
    _, *targets = tables
    source = cache(lambda settings: Source(validation, settings))

    @cache
    def quality(settings: Settings, target: str, given: str) -> float:
        if given == "labels":
            return with_labels(source(settings), tables[target], 10)[0]
        means = [
            np.mean(
                [decided(source(settings), each, each["label"].mean() if given == "share" else None) for each in drawn]
            )
            for drawn in (samples(tables[target], share, 3) for share in SHARES)
        ]
        return float(np.mean(means))

    def choose(seen: list[str]) -> Settings:
        def best(options: list[Settings], given: str) -> Settings:
            return max(options, key=lambda each: sum(quality(each, target, given) for target in seen))

        chosen = best([Settings(far, gain) for far, gain in product(FAR, GAINS)], "share")
        chosen = best([chosen._replace(share_shrinkage=share_shrinkage) for share_shrinkage in SHRINKAGES], "nothing")
        return best([chosen._replace(label_penalty=label_penalty) for label_penalty in PENALTIES], "labels")

    choices = {name: choose([target for target in targets if target != name]) for name in tables}
    print(*(f"For {name}: {settings}" for name, settings in choices.items()), sep="\n")

    def draws_of(table: Table) -> int:
        """A sample with another share is itself one of the draws."""
        return DRAWS if any(table is whole for whole in tables.values()) else 1

    def told(error: float) -> Callable[[Source, Table], float]:
        return lambda source, table: decided(source, table, table["label"].mean() + error)

    ways: dict[str, Callable[[Source, Table], float]] = {
        "classifier": lambda source, table: macro_f1(table["label"], table["classifier"] > 0),
        "gapx": lambda source, table: macro_f1(table["label"], table["gapx"] > 0),
        "blend, with nothing given": lambda source, table: decided(source, table, None),
        "blend, given the share": told(0),
        "blend, given a share 15 points too low": told(-0.15),
        "blend, given a share 15 points too high": told(0.15),
        "blend, with the best threshold": lambda source, table: with_best_threshold(
            table, source.rule_for(table).scores(table)
        ),
        "classifier, with the best threshold": lambda source, table: with_best_threshold(table, table["classifier"]),
        "oodp, with the best threshold": lambda source, table: with_best_threshold(table, -table["positive"]),
        f"blend, with {LABELLED} labels": lambda source, table: with_labels(source, table, draws_of(table))[0],
        "the best threshold on the same pairs": lambda source, table: with_labels(source, table, draws_of(table))[1],
        "shipped blend, with nothing given": lambda _, table: decided(source(Settings()), table, None),
        "shipped blend, given the share": lambda _, table: told(0)(source(Settings()), table),
        "the share that it estimates": lambda source, table: 100 * source.rule_for(table).share,
    }
    for share in SHARES:
        found = [
            [
                title,
                *(
                    float(np.mean([way(source(choices[name]), each) for each in samples(table, share, DRAWS)]))
                    for name, table in tables.items()
                ),
            ]
            for title, way in ways.items()
        ]
        print_table(
            f"Macro F1 with the share of paraphrases at {share or 'that of the test sets'}", ["", *tables], found
        )

    calibration, errors = Calibration(**results["calibration"]), []
    for name, table in tables.items():
        own = source(choices[name])
        plain = expit(own.log_odds("gapx", calibration.columns(table), calibration))
        rules = [own.rule_for(table, share) for share in (None, table["label"].mean())]
        errors.append([gap_to_labels(plain, table["label"]), *(calibration_error(rule, table) for rule in rules)])
    titles = ["gapx", "blend, with nothing given", "blend, given the share"]
    print_table(
        "The probability's calibration error",
        ["", *tables],
        [[title, *row] for title, row in zip(titles, np.array(errors).T.tolist(), strict=True)],
    )


if __name__ == "__main__":
    main()
