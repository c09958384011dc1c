"""`lightning score`."""

import sys

from lightning_ood.cli.options import guard_parser, load_guard, read_options
from lightning_ood.runs import saved
from lightning_ood.tables import open_table


def run(args: list[str]) -> int:
    parser = guard_parser("score", "Write each row of FILE with its verdict: a label, and whether to trust it.")
    parser.add_argument(
        "--alpha", type=float, default=0.05, help="the share of familiar texts to reject (default: 0.05)"
    )
    parser.add_argument("--output", metavar="OUT", help=".jsonl, .json, .csv, .tsv, .parquet or .xlsx (default: print)")
    parser.add_argument("--neighbours", type=int, default=0, metavar="K", help="add the K nearest training texts")
    options = parser.parse_args(args)
    folder = saved.find(options.run, "guard")
    with open_table(options.file, read_options(options), lenient=True) as table:
        from lightning_ood.guard.files import score_table

        if options.output:
            saved.check_outside(options.output, folder)
        outcomes = score_table(load_guard(options), table, options.output, options.alpha, options.neighbours)
    if options.output or sys.stdout.isatty():
        rows = outcomes.total()
        shares = "".join(f"\n{count:12,}  {count / rows:7.2%}  {name}" for name, count in outcomes.most_common())
        print(f"Scored {rows:,} row(s) at alpha {options.alpha:g}.{shares}", file=sys.stderr)
    return 0
