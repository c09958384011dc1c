"""How much faster is GAPX's scoring than six fixed-padding passes a pair? Run it on an idle machine.

Both use the models of RUN on the first 128 pairs of its source's test split, each in a process of its own. The peer is
Hugging Face's plain forward pass in batches of 32, with masks, so that the scores can be compared.
"""

import resource
import sys
import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from lightning_ood.paraphrase import Predictor
from lightning_ood.runs.directory import Run
from lightning_ood.texts import Pair

PAIRS, BATCH = 128, 32


@torch.no_grad()
def six_passes(predictor: Predictor, pairs: list[Pair]) -> list[float]:
    models = predictor._state.models

    def padded(role: str, *texts: list[str]) -> Any:
        length = models[role].max_length
        return models[role].tokenizer(
            *texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )

    def loss(role: str, sources: list[str], *targets: list[str]) -> torch.Tensor:
        source, target, model = padded(role, sources), padded(role, *targets), models[role].model
        shifted = model.prepare_decoder_input_ids_from_labels(target.input_ids)
        logits = model(source.input_ids, source.attention_mask, shifted, use_cache=False).logits
        losses = cross_entropy(logits.flatten(0, 1), target.input_ids.flatten(), reduction="none")
        return (losses.view_as(shifted) * target.attention_mask).sum(1) / target.attention_mask.sum(1)

    scores = []
    for start in range(0, len(pairs), BATCH):
        a, b = map(list, zip(*pairs[start : start + BATCH], strict=True))
        values = {role: (loss(role, a, b) + loss(role, b, a)) / 2 for role in ("positive", "negative")}
        values["distribution"] = loss("distribution", [""] * len(a), a, b)
        classifier = models["classifier"]
        states = classifier.model(**padded("classifier", a, b)).last_hidden_state
        values["classifier"] = classifier.head(states[:, 0])[:, 0]
        scores += predictor._state.calibration.columns({key: each.double().numpy() for key, each in values.items()})[
            "gapx"
        ].tolist()
    return scores


def ours(predictor: Predictor, pairs: list[Pair]) -> list[float]:
    return [each.score for each in predictor.predict(pairs, method="gapx")]


def every_pair_unfamiliar(predictor: Predictor, pairs: list[Pair]) -> list[float]:
    return [each.score for each in predictor.predict(pairs, method="gap")]


def measure(way: Any, run: Path, pairs: list[Pair]) -> tuple[list[float], float, float]:
    """The scores, the seconds and the process's peak in MB."""
    predictor = Predictor.load(run, device="cpu")
    way(predictor, pairs[:4])
    start = time.perf_counter()
    scores = way(predictor, pairs)
    seconds = time.perf_counter() - start
    return (
        scores,
        seconds,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6,
    )


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="a finished run of `paraphrase fit`")
    run = Run(parser.parse_args().run)
    table = run.read_scores(next(iter(run.read_results()["transfer"])))
    pairs = list(zip(table["text1"], table["text2"], strict=True))[:PAIRS]
    found = {}
    print("| Scoring | Seconds | Speed over the peer's | Peak memory (MB) |\n" + "|---" * 4 + "|")
    for way in (six_passes, ours, every_pair_unfamiliar):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            _, seconds, peak = found[way] = pool.submit(measure, way, run.path, pairs).result()
        print(f"| {way.__name__} | {seconds:.1f} | {found[six_passes][1] / seconds:.1f} | {peak:.0f} |", flush=True)
    gap = np.abs(np.subtract(found[ours][0], found[six_passes][0])).max()
    unfamiliar = sum(value >= 0.9 for value in table["unfamiliarity"][:PAIRS])
    print(f"\n{unfamiliar} of {len(pairs)} pairs are unfamiliar. Scores, which span ±500, differ by at most {gap:.1g}.")
    return int(gap > 0.01 or found[six_passes][1] < 3 * found[ours][1])


if __name__ == "__main__":
    raise SystemExit(main())
