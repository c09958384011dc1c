"""The commands that work on finished runs: `evaluate` and `report`."""

from pathlib import Path
from typing import Any

from lightning_ood.cli.configs import find_config, read_yaml
from lightning_ood.cli.options import (
    DEVICE_HELP,
    REPEATABLE,
    Once,
    add_overwrite_option,
    add_reading_options,
    new_parser,
    read_options,
)
from lightning_ood.corpus.splits import Split
from lightning_ood.errors import UserError
from lightning_ood.report.text import results_table
from lightning_ood.runs.directory import Run, find_runs
from lightning_ood.tables import ReadOptions, read_texts


def evaluate(args: list[str]) -> int:
    parser = new_parser(
        "evaluate",
        "Add detectors or OOD files to finished runs, without training. With no option, print them.",
        usage="%(prog)s RUN [RUN ...] [options]",
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a finished run's folder")
    parser.add_argument("--detectors", metavar="NAME", help="names, all_detectors, or .yaml files", **REPEATABLE)
    parser.add_argument("--ood", metavar="NAME=FILE", help="further OOD sets, from files of texts", **REPEATABLE)
    parser.add_argument(
        "--lm_run", action=Once, type=Path, metavar="RUN", help="a run of --config gpt2, which adds `ppl`"
    )
    parser.add_argument("--device", help=DEVICE_HELP)
    add_reading_options(parser)
    ensembles = parser.add_argument_group("ensembles")
    ensembles.add_argument("--ensemble", action="store_true", help="add up the runs' scores (default: msp, md_ft)")
    ensembles.add_argument("--run_dir", type=Path, metavar="OUT", help="a new folder for the ensemble")
    options = parser.parse_args(args)
    if options.ensemble != bool(options.run_dir):
        parser.error("--ensemble and --run_dir OUT go together")
    if options.ensemble and (options.ood or options.lm_run):
        parser.error("add --ood and --lm_run to the runs first, then combine them with --ensemble")
    runs = [Run(path) for path in options.runs]
    finished = [each.read_results() for each in runs]
    if paired := [each.path for each, found in zip(runs, finished, strict=True) if "transfer" in found]:
        raise UserError(f"{paired[0]} is a run on sentence pairs. Use `lightning paraphrase evaluate`.")
    detectors = [entry for value in options.detectors for entry in _detector_entries(value)]
    if options.ensemble:
        from lightning_ood.experiments.ensemble import DEFAULT_DETECTORS, combine

        names = [str(entry.get("name")) if isinstance(entry, dict) else entry for entry in detectors]
        results = combine(runs, names or DEFAULT_DETECTORS, options.run_dir)
        print(f"{results_table(results)}\nWritten to {options.run_dir}")
    elif options.detectors or options.ood or options.lm_run:
        ood = _ood_sets(options.ood, read_options(options))
        from lightning_ood.experiments.extension import extend

        for each in runs:
            results = extend(each, detectors, ood, options.lm_run and Run(options.lm_run), options.device)
            print(f"\n{results_table(results)}\nWritten to {each.path}")
    else:
        print("\n\n".join(f"{each.path}\n{results_table(found)}" for each, found in zip(runs, finished, strict=True)))
    return 0


def _detector_entries(value: str) -> list[Any]:
    """Return the detectors that one value of `--detectors` names, directly or in a YAML file or shipped config."""
    if not value.endswith((".yaml", ".yml")) and value != "all_detectors":
        return value.strip("[]").replace(",", " ").split()
    content = read_yaml(Path(value) if Path(value).is_file() else find_config(value))
    if isinstance(content, dict) and isinstance(content.get("ood"), dict):
        content = content["ood"].get("detectors")
    if not isinstance(content, list):
        raise UserError(f"{value} must hold a list of detectors, at its top or under ood.detectors.")
    return content


def _ood_sets(values: list[str], reading: ReadOptions) -> dict[str, Split]:
    sets = {}
    for value in values:
        name, _, file = value.partition("=")
        if not file or name in sets:
            raise UserError(f"--ood {value}: write NAME=FILE, such as tweets=tweets.csv, with a name for each file.")
        sets[name] = Split(read_texts(Path(file).expanduser(), reading))
    return sets


def report(args: list[str]) -> int:
    parser = new_parser(
        "report",
        "Write one self-contained HTML file: on one run in detail, or on many as means over their seeds.",
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run, or a folder with runs below it")
    parser.add_argument("--output", type=Path, metavar="OUT", help="default: report.html, in the run if there is one")
    formats = "also write the tables as Markdown, CSV and LaTeX, and the pictures as PDF and PNG"
    parser.add_argument("--export", type=Path, metavar="FOLDER", help=formats)
    add_overwrite_option(parser)
    options = parser.parse_args(args)
    if options.output and (options.output.suffix.lower() not in (".html", ".htm") or options.output.is_dir()):
        raise UserError(f"--output {options.output}: name an .html file. --export FOLDER writes the other formats.")
    runs = find_runs(options.runs)
    from lightning_ood.experiments.reporting import write_report

    output = (options.output or (runs[0].report if len(runs) == 1 else Path("report.html"))).expanduser()
    report = write_report(runs, output, options.export and options.export.expanduser(), overwrite=options.overwrite)
    print("\n".join(filter(None, [report.headline, *report.omissions])))
    print(f"Written to {output}" + (f" and {options.export}" if options.export else ""))
    return 0
