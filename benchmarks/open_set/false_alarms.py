"""How often the default guard rejects fresh familiar texts, over random splits of BANKING77. Prints a Markdown table.

The frozen guards use MiniLM. The fine-tuned ones use a tiny random model, since the rate does not depend on how good
the model is, and each needs training.
"""

import logging
import tempfile
from argparse import ArgumentParser
from collections.abc import Sequence
from random import Random
from statistics import fmean, stdev
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from benchmarks.open_set.remembering import Remembering
from lightning_ood import Guard
from lightning_ood.catalogue.entries.open_set import BANKING77
from lightning_ood.catalogue.loading import Need, read_all
from lightning_ood.encoders.sentence import SentenceEncoder
from lightning_ood.encoders.source import NAMED_ENCODERS

ALPHAS, CLASSES_BY_ROWS, FRESH = (0.05, 0.1), {60: 10, 300: 30, 3000: 77}, 500


def save_tiny_model(folder: str) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    AutoModel.from_config(AutoConfig.from_pretrained(NAMED_ENCODERS["fast"], **sizes)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(NAMED_ENCODERS["fast"]).save_pretrained(folder)


def rejected(pool: Sequence[Any], size: int, seed: int, options: dict[str, Any]) -> list[float]:
    """Return the share of fresh texts that one guard rejects, at each alpha."""
    draw = Random(seed)
    classes = draw.sample(sorted({row.label for row in pool}), CLASSES_BY_ROWS[size])
    rows = draw.sample([row for row in pool if row.label in classes], size + FRESH)
    guard = Guard.fit([row.text for row in rows[:size]], [row.label for row in rows[:size]], seed=seed, **options)
    p_values = [each.p_value or 0 for each in guard.predict([row.text for row in rows[size:]])]
    return [100 * fmean(value <= alpha for value in p_values) for alpha in ALPHAS]


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.open_set.false_alarms", description=__doc__)
    parser.add_argument("--splits", type=int, default=20)
    splits = parser.parse_args().splits
    logging.getLogger("lightning_ood").setLevel(logging.ERROR)
    pool = read_all([Need(BANKING77, ["train"])], "This benchmark")[0]["banking77"]["train"]
    print(f"| Encoder | Rows | {' | '.join(f'α = {alpha}' for alpha in ALPHAS)} |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as tiny:
        save_tiny_model(tiny)
        kinds = {
            "frozen": {"backbone": Remembering(SentenceEncoder("fast"))},
            "fine-tuned": {"backbone": tiny, "freeze_encoder": False},
        }
        for kind, options in kinds.items():
            for size in CLASSES_BY_ROWS:
                shares = zip(*(rejected(pool, size, seed, options) for seed in range(splits)), strict=True)
                cells = (f"{fmean(each):.1f} ± {stdev(each) / splits**0.5:.1f}" for each in shares)
                print(f"| {kind} | {size:,} | {' | '.join(cells)} |", flush=True)


main()
