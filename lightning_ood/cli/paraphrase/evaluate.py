"""`lightning paraphrase evaluate`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from lightning_ood.cli.options import add_reading_options, read_options
from lightning_ood.errors import UserError
from lightning_ood.paraphrase.transfer import transfer_text
from lightning_ood.report.record import FinishedRun
from lightning_ood.runs.directory import Run, find_runs


def run(args: list[str]) -> int:
    parser = ArgumentParser(
        prog="lightning paraphrase evaluate",
        description="Print runs on sentence pairs as one table of sources against targets, with means over seeds.",
        usage="%(prog)s RUN [RUN ...] [options]",
        allow_abbrev=False,
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a finished run, or a folder with runs below")
    parser.add_argument(
        "--targets", nargs="+", action="extend", default=[], metavar="NAME[=FILE]", help="add these to the runs first"
    )
    parser.add_argument("--cap", type=int, metavar="N", help="the most pairs to keep of each added target")
    constant = parser.add_mutually_exclusive_group()
    constant.add_argument("--c", type=float, help="show the figures for this C; the runs keep their own")
    constant.add_argument("--calibration", metavar="FILE", help="likewise, for the C that these labelled pairs choose")
    parser.add_argument("--device", help="cpu, cuda:1, ... (default: an accelerator, if there is one)")
    add_reading_options(parser, ["text1", "text2", "label"])
    options = parser.parse_args(args)
    found = find_runs(options.runs)
    finished = [each for each in found if each.finished] or found
    if not (runs := [each for each in finished if "transfer" in each.read_results()]):
        raise UserError(f"{finished[0].path} is no run on sentence pairs. Use `lightning evaluate`.")
    changes = options.targets or options.calibration or options.c is not None
    results = _changed(runs, options) if changes else map(Run.read_results, runs)
    print(transfer_text(list(map(FinishedRun, runs, results))))
    for each in found:
        if not each.finished:
            print(f"{each.path} is left out: it has not finished.")
    return 0


def _changed(runs: list[Run], options: Namespace) -> list[dict[str, Any]]:
    from lightning_ood.catalogue.registry import load_pairs
    from lightning_ood.corpus.sampling import cap
    from lightning_ood.encoders.devices import find_device
    from lightning_ood.libraries import quieten_libraries
    from lightning_ood.paraphrase.calibration import checked_c
    from lightning_ood.paraphrase.corpus import PairReader, target_files
    from lightning_ood.paraphrase.extension import add_targets, c_for, with_c

    quieten_libraries()
    c = None if options.c is None else checked_c(options.c)
    reader = PairReader(read_options(options, "text1"), options.text2_column, options.label_column)
    entries = [entry for value in options.targets for entry in ([value] if Path(value).suffix else value.split(","))]
    targets, sample = {}, options.calibration and reader.read(options.calibration, "calibration")
    for name, file in target_files(entries).items():
        listed, notes = ({name: {"test": reader.read(file, "test")}}, []) if file else load_pairs({name: ["test"]})
        pairs, capping = cap(name, listed[name]["test"], options.cap, seed=0)
        targets[name] = pairs, notes + capping
    results = [
        add_targets(each, targets, find_device(options.device))
        if targets and (len(runs) == 1 or "rca" not in each.read_results())
        else each.read_results()
        for each in runs
    ]
    for each, found in zip(runs, results, strict=True):
        if sample and "calibration" in found:
            with_c(each, found, chosen := c_for(each, sample, find_device(options.device)), "calibration")
            print(f"To use that sample's C with {each.path}, give `paraphrase score` --c {chosen:.4f}")
        elif c is not None:
            with_c(each, found, c, "given")
    return results
