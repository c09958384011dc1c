"""The commands that use trained models of sentence pairs: `paraphrase evaluate`, `score` and `calibrate`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from lightning_ood.cli.options import (
    DEVICE_HELP,
    OUTPUT_HELP,
    REPEATABLE,
    Once,
    add_overwrite_option,
    add_reading_options,
    exiting_on_sigterm,
    new_parser,
    print_counts,
    read_options,
)
from lightning_ood.corpus.pair_labels import pair_label
from lightning_ood.corpus.pairs import PairReader, second_column
from lightning_ood.errors import UserError
from lightning_ood.outputs import claiming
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
    constant.add_argument(
        "--calibration", action=Once, metavar="FILE", help="likewise, for the C that these labelled pairs choose"
    )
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


def _predictor_parser(command: str, description: str, columns: list[str]) -> ArgumentParser:
    parser = new_parser(f"paraphrase {command}", description)
    parser.add_argument("run", type=location, metavar="RUN", help="a finished run, or a predictor's folder")
    parser.add_argument("file", metavar="FILE", help="a file of pairs, or - for standard input")
    parser.add_argument("--share", type=float, metavar="S", help="the expected share of paraphrases, such as 0.3")
    parser.add_argument("--device", help=DEVICE_HELP)
    add_overwrite_option(parser)
    add_reading_options(parser, columns)
    return parser


@exiting_on_sigterm()
def score(args: list[str]) -> int:
    about = (
        "Write each row of FILE with a prediction, which is 1 if its two sentences mean the same, and a probability."
    )
    parser = _predictor_parser("score", about, ["text1", "text2"])
    parser.add_argument("--output", metavar="OUT", help=OUTPUT_HELP)
    about = "blend, classifier, gapx, gap, oodp or idp (default: blend; classifier for under 20 pairs; gapx with a C)"
    parser.add_argument("--method", help=about)
    parser.add_argument("--c", type=float, help="in place of the predictor's own C")
    options = parser.parse_args(args)
    folder = saved.find(options.run, "predictor")
    if options.output:
        saved.check_outside(options.output, folder)
    with open_table(options.file, read_options(options, "text1"), lenient=True) as table:
        second = second_column(table, options.text2_column)
        from lightning_ood.paraphrase import Predictor
        from lightning_ood.paraphrase.files import score_table
        from lightning_ood.paraphrase.judging import Judge

        predictor = Predictor.load(folder, device=options.device)
        judge = Judge(predictor._state, options.method, options.c, options.share)
        with claiming([options.output], "paraphrase score", options.overwrite):
            counts = score_table(predictor, judge, table, second, options.output)
    rows = counts.pop("rows", 0)
    how = f" with {judge.method}"
    how += f" and C = {judge.c:.3g}" if judge.method in ("gapx", "gap", "oodp") else ""
    how += f" for a share of paraphrases of {judge.share:.0%}" if judge.share else ""
    print_counts(f"Scored {rows:,} row(s){f' {judge.rule.summary}' if judge.rule else how}.", counts, rows)
    return 0


@exiting_on_sigterm()
def calibrate(args: list[str]) -> int:
    about = (
        "Write a new predictor whose decisions suit the pairs of FILE, a random sample of those that it will judge. "
        "About 50 of them should have a label. Without labels, give --share, or the share is guessed."
    )
    parser = _predictor_parser("calibrate", about, ["text1", "text2", "label"])
    parser.add_argument("--output", type=Path, required=True, metavar="OUT", help="a folder for the new predictor")
    options = parser.parse_args(args)
    folder, output = saved.find(options.run, "predictor"), options.output.expanduser()
    saved.check_outside(str(output), folder)
    saved.check_free(output, "predictor")
    if not options.overwrite:
        saved.check_related(output, folder, "predictor")
    with open_table(options.file, read_options(options, "text1")) as table:
        second = second_column(table, options.text2_column)
        is_labelled = options.label_column != "label" or table.has_column("label")
        column = table.column(options.label_column) if is_labelled else None
        rows = list(table.filled_rows())
    labels = [pair_label(row.values[column], table.where(row.number)) if column else None for row in rows]
    from lightning_ood.paraphrase import Predictor

    pairs: list[Any] = [(row.text, table.text_in(row, second)[0]) for row in rows]
    predictor = Predictor.load(folder, device=options.device).calibrate(pairs, labels, share=options.share)
    predictor.save(output)
    rule, labelled = predictor._state.rule, sum(label is not None for label in labels)
    assert rule
    print(f"Written to {output}. From {len(rows):,} pairs and {labelled:,} labels, it decides {rule.summary}.")
    if not rule.is_informed:
        print("That is a guess. Give --share, or name a column of labels with --label_column.")
    return 0
