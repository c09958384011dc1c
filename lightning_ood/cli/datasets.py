"""`lightning datasets`: the benchmarks, what is on disk, and how to get the rest."""

import argparse

from lightning_ood.catalogue.registry import describe


def run(args: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="lightning datasets",
        description="List the benchmarks, what is on disk, and how to get the rest. Nothing is downloaded.",
    )
    parser.add_argument("benchmarks", nargs="*", metavar="BENCHMARK", help="list only these (default: all)")
    print(describe(parser.parse_args(args).benchmarks))
    return 0
