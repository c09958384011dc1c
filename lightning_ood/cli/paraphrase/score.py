"""`lightning paraphrase score`."""

import sys
from argparse import ArgumentParser
from pathlib import Path

from lightning_ood.cli.options import add_reading_options, read_options
from lightning_ood.paraphrase.corpus import second_column
from lightning_ood.runs import saved
from lightning_ood.tables import open_table


def run(args: list[str]) -> int:
    parser = ArgumentParser(
        prog="lightning paraphrase score",
        description="Write each row of FILE with a score, which is above 0 if its two sentences mean the same.",
        allow_abbrev=False,
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a finished run, or a predictor's folder")
    parser.add_argument("file", metavar="FILE", help="a file of pairs, or - for standard input")
    parser.add_argument("--output", metavar="OUT", help=".jsonl, .json, .csv, .tsv, .parquet or .xlsx (default: print)")
    parser.add_argument("--method", default="gapx", help="gapx (the default), gap, oodp, idp or classifier")
    parser.add_argument("--c", type=float, help="in place of the predictor's own C")
    parser.add_argument("--device", help="cpu, cuda:1, ... (default: an accelerator, if there is one)")
    add_reading_options(parser, ["text1", "text2"])
    options = parser.parse_args(args)
    folder = saved.find(options.run, "predictor")
    if options.output:
        saved.check_outside(options.output, folder)
    with open_table(options.file, read_options(options, "text1"), lenient=True) as table:
        second = second_column(table, options.text2_column)
        from lightning_ood.paraphrase import Predictor
        from lightning_ood.paraphrase.files import score_table

        predictor = Predictor.load(folder, device=options.device)
        counts = score_table(predictor, table, second, options.output, method=options.method, c=options.c)
    rows = counts.pop("rows", 0)
    shares = "".join(f"\n{count:12,}  {count / rows:7.2%}  {name}" for name, count in counts.most_common() if count)
    constant = f" with C = {predictor.c if options.c is None else options.c:.3g}"
    print(f"Scored {rows:,} row(s){constant * (options.method not in ('idp', 'classifier'))}.{shares}", file=sys.stderr)
    return 0
