"""Time this package against its peers on an idle machine, and print Markdown. A missed target gives exit code 1."""

from argparse import ArgumentParser
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.speed import default, detectors, encoding, guard, precision, server, serving, training
from benchmarks.speed.harness import Bench
from lightning_ood.encoders.devices import find_device
from lightning_ood.errors import UserError, unknown

PARTS = {
    "encoding": encoding.short_texts,
    "long": encoding.long_texts,
    "bf16": precision.speed,
    "bf16_auroc": precision.detection,
    "bf16_guard": precision.guard_on_a_cpu,
    "training": training.steps,
    "detectors": detectors.against_peers,
    "scale": detectors.at_scale,
    "default": default.against_gnome,
    "export": serving.exported,
    "guard": guard.against_embedding,
    "start": guard.starting,
    "http": server.under_load,
    "soak": server.soak,
    "deployed": server.deployed,
}
_PACKAGES = ("torch", "transformers", "sentence-transformers", "scikit-learn", "pytorch-ood", "onnxruntime")


def main() -> int:
    parser = ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="the turns that each contender gets (default: 3)")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default the first visible GPU, if there is one")
    parser.add_argument("--work", type=Path, default="runs/benchmark", help="a folder with 6 GB free")
    options = parser.parse_args()
    try:
        for name in set(options.parts) - set(PARTS):
            raise unknown("part", name, PARTS)
        options.work.mkdir(parents=True, exist_ok=True)
        bench = Bench(find_device(options.device), max(1, options.rounds), options.work)
        cpu = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
        name = f"{torch.cuda.get_device_name(bench.device)} beside {cpu}" if bench.device.type == "cuda" else cpu
        print(f"{name}: {bench.rate() / 1e9:.0f} GFLOP/s in float32. Medians of {bench.rounds} rounds.")
        print(", ".join(f"{package} {version(package)}" for package in _PACKAGES), flush=True)
        for part in options.parts or PARTS:
            PARTS[part](bench)
    except UserError as error:
        parser.exit(2, f"error: {error}\n")
    print("\nMissed:" if bench.missed else "\nEvery target was reached.", *bench.missed, sep="\n- ")
    return int(bool(bench.missed))


if __name__ == "__main__":
    raise SystemExit(main())
