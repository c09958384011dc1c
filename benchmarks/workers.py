"""How fast do two Ray workers score, against one? Run it on an idle machine: python -m benchmarks.workers GUARD

The texts are the shipped sample's, each with another number, so that none is a copy. The clock runs from the first
batch to the last, and leaves out starting Ray and loading the guard. All verdicts are compared with one process's.
"""

import os
import tempfile
import time
from argparse import ArgumentParser
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import ray
import torch

from lightning_ood import Guard
from lightning_ood.catalogue import get_benchmark

FIELDS = ["prediction", "p_value", "accepted"]


def start_local_ray() -> None:
    """Start a cluster of two cores that stays on loopback.

    Even with its usage statistics off, Ray asks the clouds' metadata services where it runs, unless the home folder
    describes the cluster.
    """
    home = tempfile.mkdtemp()
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with patch.dict(os.environ, HOME=home, RAY_USAGE_STATS_ENABLED="0"):
        ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=10**9, _node_ip_address="127.0.0.1")


class Judge:
    def __init__(self, guard: Any) -> None:
        torch.set_num_threads(1)
        self.guard = ray.get(guard)

    def __call__(self, batch: pd.DataFrame) -> pd.DataFrame:
        start = time.time()
        verdicts = pd.DataFrame(self.guard.predict(batch["text"]), index=batch.index)
        return batch.join(verdicts[FIELDS]).assign(start=start, end=time.time())


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("guard")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rows_of_one", type=int, help="fewer for the single worker (default: the same)")
    options = parser.parse_args()
    guard, sample = Guard.load(options.guard, device="cpu"), get_benchmark("quickstart").load()
    texts = islice(cycle([text for split in sample.splits.values() for text in split.texts]), options.rows)
    frame = pd.DataFrame([{"row": row, "text": f"{row} {text}"} for row, text in enumerate(texts)])
    start_local_ray()
    found, rates = {}, {}
    for workers, rows in {1: frame[: options.rows_of_one], 2: frame}.items():
        scored = ray.data.from_items(rows.to_dict("records"), override_num_blocks=len(rows) // 1024 + 1).map_batches(
            Judge,
            fn_constructor_args=[ray.put(guard)],
            compute=ray.data.ActorPoolStrategy(size=workers),
            num_cpus=1,
            batch_size=1024,
            batch_format="pandas",
        )
        found[workers] = table = scored.to_pandas().sort_values("row", ignore_index=True)
        rates[workers] = len(table) / (table["end"].max() - table["start"].min())
        print(f"{workers} worker(s): {len(table):,} rows at {rates[workers]:,.0f} a second", flush=True)
    ray.shutdown()
    print(f"Two workers are {rates[2] / rates[1]:.2f} times as fast as one.", flush=True)
    alone = pd.DataFrame(guard.predict(frame["text"]))
    differing = {name: int((alone[name] != found[2][name]).sum()) for name in FIELDS}
    steps = (alone["p_value"] - found[2]["p_value"]).abs().max() * (guard.calibration_size + 1)
    print(f"Rows that differ from one process's: {differing}. A p-value differs by at most {steps:.0f} step(s).")
    return int(bool(differing["prediction"] or differing["accepted"]))


if __name__ == "__main__":
    raise SystemExit(main())
