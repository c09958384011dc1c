"""`lightning report`."""

from argparse import ArgumentParser
from pathlib import Path

from lightning_ood.errors import UserError
from lightning_ood.runs.directory import find_runs


def run(args: list[str]) -> int:
    parser = ArgumentParser(
        prog="lightning report",
        description="Write one self-contained HTML file: on one run in detail, or on many as means over their seeds.",
        allow_abbrev=False,
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run, or a folder with runs below it")
    parser.add_argument("--output", type=Path, metavar="OUT", help="default: report.html, in the run if there is one")
    parser.add_argument(
        "--export",
        type=Path,
        metavar="FOLDER",
        help="also write the tables as Markdown, CSV and LaTeX, and the pictures as PDF and PNG",
    )
    options = parser.parse_args(args)
    if options.output and (options.output.suffix.lower() not in (".html", ".htm") or options.output.is_dir()):
        raise UserError(f"--output {options.output}: name an .html file. --export FOLDER writes the other formats.")
    runs = find_runs(options.runs)
    from lightning_ood.experiments.reporting import write_report

    output = (options.output or (runs[0].report if len(runs) == 1 else Path("report.html"))).expanduser()
    report = write_report(runs, output, options.export and options.export.expanduser())
    print("\n".join(filter(None, [report.headline, *report.omissions])))
    print(f"Written to {output}" + (f" and {options.export}" if options.export else ""))
    return 0
