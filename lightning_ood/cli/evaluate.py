"""`lightning evaluate`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from lightning_ood.cli.configs import find_config, read_yaml
from lightning_ood.cli.options import add_reading_options, read_options
from lightning_ood.corpus.splits import Split
from lightning_ood.errors import UserError
from lightning_ood.report.table import results_table
from lightning_ood.runs.directory import Run
from lightning_ood.tables import ReadOptions, read_texts


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="lightning evaluate",
        description="Add detectors or OOD files to finished runs, without training. With no option, print them.",
        usage="%(prog)s RUN [RUN ...] [options]",
        allow_abbrev=False,
    )
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a finished run's folder")
    parser.add_argument("--detectors", metavar="NAME", help="names, all_detectors, or .yaml files", **several)
    parser.add_argument("--ood", metavar="NAME=FILE", help="further OOD sets, from files of texts", **several)
    parser.add_argument("--lm_run", type=Path, metavar="RUN", help="a run of --config gpt2, which adds `ppl`")
    parser.add_argument("--device", help="cpu, cuda:1, ... (default: an accelerator, if there is one)")
    add_reading_options(parser)
    ensembles = parser.add_argument_group("ensembles")
    ensembles.add_argument("--ensemble", action="store_true", help="add up the runs' scores (default: msp, md_ft)")
    ensembles.add_argument("--run_dir", type=Path, metavar="OUT", help="a new folder for the ensemble")
    return parser


def run(args: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(args)
    if options.ensemble != bool(options.run_dir):
        parser.error("--ensemble and --run_dir OUT go together")
    if options.ensemble and (options.ood or options.lm_run):
        parser.error("add --ood and --lm_run to the runs first, then combine them with --ensemble")
    runs = [Run(path) for path in options.runs]
    finished = [each.read_results() for each in runs]
    if paired := [each.path for each, found in zip(runs, finished, strict=True) if "transfer" in found]:
        raise UserError(f"{paired[0]} is a run on sentence pairs. Use `lightning paraphrase evaluate`.")
    if options.ensemble:
        from lightning_ood.experiments.ensemble import DEFAULT_DETECTORS, combine

        names = [str(entry.get("name")) if isinstance(entry, dict) else entry for entry in _detectors(options)]
        results = combine(runs, names or DEFAULT_DETECTORS, options.run_dir)
        print(f"{results_table(results)}\nWritten to {options.run_dir}")
    elif options.detectors or options.ood or options.lm_run:
        _extend(runs, options)
    else:
        print("\n\n".join(f"{each.path}\n{results_table(found)}" for each, found in zip(runs, finished, strict=True)))
    return 0


def _extend(runs: list[Run], options: Namespace) -> None:
    detectors = _detectors(options)
    ood = _ood_sets(options.ood, read_options(options))
    from lightning_ood.encoders.devices import find_device
    from lightning_ood.experiments.extension import extend
    from lightning_ood.libraries import quieten_libraries

    quieten_libraries()
    for each in runs:
        results = extend(each, detectors, ood, options.lm_run and Run(options.lm_run), find_device(options.device))
        print(f"\n{results_table(results)}\nWritten to {each.path}")


def _detectors(options: Namespace) -> list[Any]:
    return [entry for value in options.detectors for entry in _listed(value)]


def _listed(value: str) -> list[Any]:
    """Names, or what a YAML file or a shipped config lists: at its top or under `ood.detectors`."""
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
