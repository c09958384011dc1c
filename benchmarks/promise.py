"""Does a guard keep its false-alarm rate, and does `drift` alarm when it should? Prints Markdown tables.

For each seed, the training and validation texts of a benchmark, without copies, form one pool. A fifth of it stays
fresh, and `Guard.fit` gets the rest, from which it cuts its own calibration split. Finished seeds are kept in --work.
"""

import json
from argparse import ArgumentParser
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from scipy.stats import betabinom

from lightning_ood import Guard
from lightning_ood.catalogue import Corpus, Split, get_benchmark
from lightning_ood.files import write_text
from lightning_ood.texts import rows_not_seen

ALPHAS = (0.01, 0.05, 0.1)
BATCH, BATCHES, SHIFTED = 200, 1000, 40


def measure(corpus: Corpus, seed: int) -> dict[str, Any]:
    random = np.random.default_rng(seed)
    both = Split(corpus.train.texts + corpus.validation.texts, corpus.train.labels + corpus.validation.labels)
    rows = random.permutation(rows_not_seen(both.texts, set())).tolist()
    fresh, rest = both.take(rows[: len(rows) // 5]), both.take(rows[len(rows) // 5 :])
    guard = Guard.fit(rest.texts, rest.labels, freeze_encoder=True, reject_style=True, seed=seed)
    [ood] = corpus.ood.values()
    verdicts = {
        name: guard.predict(split.texts) for name, split in {"fresh": fresh, "test": corpus.test, "ood": ood}.items()
    }
    scores = {name: np.array([each.ood_score for each in found]) for name, found in verdicts.items()}

    def alarms(source: str, shifted: int) -> float:
        """The share of batches that alarm. Each text is scored once, and then goes through the test of `drift`."""
        batches = (
            [
                *random.choice(scores[source], BATCH - shifted, replace=False),
                *random.choice(scores["ood"], shifted, replace=False),
            ]
            for _ in range(BATCHES)
        )
        return fmean(guard._calibration.drift(batch, alpha=0.05, min_effect=0.05).alarm for batch in batches)

    return {
        "calibration": guard.calibration_size,
        "sizes": {name: len(found) for name, found in verdicts.items()},
        "accuracy": fmean(
            each.prediction == label for each, label in zip(verdicts["test"], corpus.test.labels, strict=True)
        ),
        "rejected": {
            name: [sum((each.p_value or 0) <= alpha for each in found) for alpha in ALPHAS]
            for name, found in verdicts.items()
        },
        "alarms": [alarms("fresh", 0), alarms("fresh", SHIFTED), alarms("test", 0)],
    }


def interval(run: dict[str, Any], alpha: float, level: float) -> tuple[int, int]:
    """How many fresh texts the theory expects to be rejected."""
    ranks = int(alpha * (run["calibration"] + 1) + 1e-9)
    low, high = betabinom.interval(level, run["sizes"]["fresh"], ranks, run["calibration"] + 1 - ranks)
    return int(low), int(high)


def percent(values: Any, total: float = 1) -> str:
    return ", ".join(f"{100 * value / total:.2f}" for value in values)


def show(results: dict[str, list[dict[str, Any]]]) -> bool:
    """Print the tables, and tell whether every figure is as promised."""
    cells = [(run, place) for runs in results.values() for run in runs for place in range(len(ALPHAS))]
    joint = 1 - 0.05 / len(cells)  # Intervals at this level hold all together at least 95% of the time.
    print(
        "| Data | α | Fresh, by seed | 95% interval | Joint interval | Official test | Out of scope |\n"
        + "|---" * 7
        + "|"
    )
    for name, runs in results.items():
        sizes = runs[0]["sizes"]
        for place, alpha in enumerate(ALPHAS):
            row = [name, str(alpha), percent([run["rejected"]["fresh"][place] for run in runs], sizes["fresh"])]
            row += [
                percent(interval(runs[0], alpha, level), sizes["fresh"]).replace(", ", "–") for level in (0.95, joint)
            ]
            row += [
                percent([fmean(run["rejected"][split][place] for run in runs)], sizes[split])
                for split in ("test", "ood")
            ]
            print(f"| {' | '.join(row)} |")
    print("\n| Data | Unshifted | With 20% out of scope | Official test |\n" + "|---" * 4 + "|")
    for name, runs in results.items():
        by_seed = list(zip(*(run["alarms"] for run in runs), strict=True))
        row = [f"{100 * fmean(shares):.1f} ({100 * min(shares):.1f}–{100 * max(shares):.1f})" for shares in by_seed]
        print(f"| {name} | {' | '.join(row)} |")

    def inside(level: float) -> int:
        bounds = [(run["rejected"]["fresh"][place], *interval(run, ALPHAS[place], level)) for run, place in cells]
        return sum(low <= count <= high for count, low, high in bounds)

    print(f"\nOf {len(cells)} rates, {inside(0.95)} lie in their 95% interval and {inside(joint)} in the joint one.")
    for name, runs in results.items():
        accuracy = percent([fmean(run["accuracy"] for run in runs)])
        print(f"{name}: {runs[0]['calibration']} calibration texts, {runs[0]['sizes']}, test accuracy {accuracy}")
    false, true = (fmean(run["alarms"][kind] for run in results["clinc"]) for kind in (0, 1))
    return inside(joint) == len(cells) and false <= 0.06 and true >= 0.9


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/promise"))
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    results: dict[str, list[dict[str, Any]]] = {}
    for name in ("clinc", "rostd"):
        corpus = get_benchmark(name).load()
        for seed in range(options.seeds):
            if not (path := options.work / f"{name}-{seed}.json").is_file():
                write_text(path, json.dumps(measure(corpus, seed)))
            results.setdefault(name, []).append(json.loads(path.read_text()))
    return 0 if show(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
