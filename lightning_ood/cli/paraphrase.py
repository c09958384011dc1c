"""The commands that use trained models of sentence pairs: `paraphrase evaluate` and `paraphrase score`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from lightning_ood.cli.options import (
    DEVICE_HELP,
    OUTPUT_HELP,
    REPEATABLE,
    add_reading_options,
    exiting_on_sigterm,
    new_parser,
    print_counts,
    read_options,
)
from lightning_ood.errors import UserError
from lightning_ood.paraphrase.corpus import PairReader, second_column
from lightning_ood.runs import saved
from lightning_ood.runs.directory import Run, find_runs
from lightning_ood.runs.hub import location
from lightning_ood.tables import open_table


def evaluate(args: list[str]) -> int:
    parser = new_parser(
        "paraphrase evaluate",
        "Print runs on sentence pairs as one table of sources against targets, with means over seeds.",
        usage="%(prog)s RUN [RUN ...] [options]",
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a finished run, or a folder with runs below")
    parser.add_argument("--targets", metavar="NAME[=FILE]", help="add these to the runs first", **REPEATABLE)
    parser.add_argument("--cap", type=int, metavar="N", help="the most pairs to keep of each added target")
    constant = parser.add_mutually_exclusive_group()
    constant.add_argument("--c", type=float, help="show the figures for this C; the runs keep their own")
    constant.add_argument("--calibration", metavar="FILE", help="likewise, for the C that these labelled pairs choose")
    parser.add_argument("--device", help=DEVICE_HELP)
    add_reading_options(parser, ["text1", "text2", "label"])
    options = parser.parse_args(args)
    found = find_runs(options.runs)
    finished = [each for each in found if each.finished] or found
    if not (runs := [each for each in finished if "transfer" in each.read_results()]):
        raise UserError(f"{finished[0].path} is no run on sentence pairs. Use `lightning evaluate`.")
    changes = options.targets or options.calibration or options.c is not None
    results = _with_changes(runs, options) if changes else map(Run.read_results, runs)
    from lightning_ood.paraphrase.report import transfer_text
    from lightning_ood.report.record import FinishedRun

    print(transfer_text(list(map(FinishedRun, runs, results))))
    for each in found:
        if not each.finished:
            print(f"{each.path} is left out: it has not finished.")
    return 0


def _with_changes(runs: list[Run], options: Namespace) -> list[dict[str, Any]]:
    from lightning_ood.paraphrase.extension import reevaluate

    reader = PairReader(read_options(options, "text1"), options.text2_column, options.label_column)
    targets = [entry for value in options.targets for entry in ([value] if Path(value).suffix else value.split(","))]
    return reevaluate(runs, reader, targets, options.cap, options.c, options.calibration, options.device)


@exiting_on_sigterm()
def score(args: list[str]) -> int:
    parser = new_parser(
        "paraphrase score",
        "Write each row of FILE with a score, which is above 0 if its two sentences mean the same.",
    )
    parser.add_argument("run", type=location, metavar="RUN", help="a finished run, or a predictor's folder")
    parser.add_argument("file", metavar="FILE", help="a file of pairs, or - for standard input")
    parser.add_argument("--output", metavar="OUT", help=OUTPUT_HELP)
    parser.add_argument("--method", default="gapx", help="gapx (the default), gap, oodp, idp or classifier")
    parser.add_argument("--c", type=float, help="in place of the predictor's own C")
    parser.add_argument("--device", help=DEVICE_HELP)
    add_reading_options(parser, ["text1", "text2"])
    options = parser.parse_args(args)
    folder = saved.find(options.run, "predictor")
    if options.output:
        saved.check_outside(options.output, folder)
    with open_table(options.file, read_options(options, "text1"), lenient=True) as table:
        second = second_column(table, options.text2_column)
        from lightning_ood.paraphrase import Predictor
        from lightning_ood.paraphrase.predictor import score_table

        predictor = Predictor.load(folder, device=options.device)
        counts = score_table(predictor, table, second, options.output, method=options.method, c=options.c)
    rows = counts.pop("rows", 0)
    c = predictor.c if options.c is None else options.c
    with_c = "" if options.method in ("idp", "classifier") else f" with C = {c:.3g}"
    print_counts(f"Scored {rows:,} row(s){with_c}.", counts, rows)
    return 0
