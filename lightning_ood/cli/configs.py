"""Finding config files, by path or by the name of a shipped one, and the run that a command line names."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from lightning_ood.errors import UserError, unknown

if TYPE_CHECKING:
    from lightning_ood.runs.directory import Run


PAIRS = "paraphrase-"  # The prefix of the shipped configs for sentence pairs, which users may leave out.


def shipped_configs(below: str = "") -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    # A wheel has them inside the package, and a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted((folder / below).glob("*.yaml"))}


def shipped_suites() -> dict[str, Path]:
    return dict(sorted(shipped_configs("suites").items(), key=lambda item: (len(item[0]), item[0])))


def find_suite(name: str) -> Path:
    path, shipped = Path(name).expanduser(), shipped_suites()
    if path.is_file():
        return path
    stem = path.name.removesuffix(".yaml")
    if stem in shipped and path.parent in (Path(), Path("configs/suites")):
        return shipped[stem]
    raise UserError(f"There is no file {name}. {unknown('shipped suite', stem, shipped)}")


def is_overlay(path: Path) -> bool:
    """Return whether `path` is a shipped config that only changes another config."""
    return path.resolve() in shipped_configs().values() and path.read_text(encoding="utf-8").startswith("# Overlay")


def read_yaml(path: Path) -> Any:
    from jsonargparse import get_loader  # Its YAML takes 1e-3 for a number, and plain YAML for a string.

    try:
        text = path.read_text(encoding="utf-8")
        _refuse_repeated_keys(yaml.compose(text, yaml.SafeLoader), path)
        return get_loader("yaml")(text)
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path} as YAML in UTF-8: {error}") from error


def _refuse_repeated_keys(node: yaml.Node | None, path: Path) -> None:
    """YAML's loaders keep only the last value of a key, such as the second of two training files."""
    seen = set()
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if str(key.value) in seen:
            raise UserError(
                f"{path}, line {key.start_mark.line + 1}: `{key.value}` is set twice. Set it once, and write several "
                "files as a list: [a.csv, b.csv]."
            )
        seen.add(str(key.value))
        _refuse_repeated_keys(value, path)


def find_config(name: str, prefix: str = "") -> Path:
    """Return the file `name`, or else the shipped config that `sst2`, `sst2.yaml` or `configs/sst2.yaml` names.

    If a shipped config is called `prefix` + `name`, that one is preferred.
    """
    path, shipped = Path(name).expanduser(), shipped_configs()
    if path.exists() and not path.is_dir():
        # The parser's own messages would not name the file. A pipe is left to it, since it can be read only once.
        if path.is_file() and not isinstance(read_yaml(path), dict):
            raise UserError(f"{path} holds no settings. A config has keys such as `model`, `data` and `trainer`.")
        return path
    stem = path.name.removesuffix(".yaml")
    stem = prefix + stem if prefix + stem in shipped else stem
    if stem in shipped and path.parent in (Path(), Path("configs")):
        return shipped[stem]
    raise UserError(f"There is no file {name}. {unknown('shipped config', stem, shipped)}")


def early_options(args: list[str]) -> Namespace:
    """Return the few options that decide which parser is built, and what it starts from. That parser checks them."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", nargs="?", action="append", default=[])
    parser.add_argument("--model", "--model.class_path", "--model.help", nargs="?", action="append", default=[])
    for flag in ("--run_dir", "--ckpt_path"):
        parser.add_argument(flag, nargs="?", type=lambda value: None if value == "null" else value)
    return parser.parse_known_args(args)[0]


def config_paths(args: list[str], prefix: str = "") -> list[Path]:
    """Return the file of each `--config`."""
    return [find_config(name, prefix) for name in early_options(args).config if name]


def named_run(args: list[str], configs: list[Path]) -> "Run | None":
    """Return the run that `--run_dir` names, or else the one that holds the checkpoint or the first config."""
    from lightning_ood.runs.directory import Run

    options = early_options(args)
    if options.run_dir:
        return Run(Path(options.run_dir).expanduser())
    holders = [*Path(options.ckpt_path or "").parents[1:2], *(path.parent for path in configs[:1])]
    return next((run for run in map(Run, holders) if run.started), None)


def with_continued_run(args: list[str], configs: list[Path]) -> list[str]:
    """If `--ckpt_path` is given, add the folder of the run to continue as `--run_dir`."""
    continued = named_run(args, configs) if early_options(args).ckpt_path else None
    return [*args, f"--run_dir={continued.path}"] if continued else args


def run_name(configs: list[Path]) -> str | None:
    """Name a run after its first config and the shipped overlays, as in `sst2+cpu`. A `config.yaml` gives None."""
    if not configs or configs[0].stem == "config":
        return None
    return "+".join([configs[0].stem, *(path.stem.removeprefix(PAIRS) for path in configs if is_overlay(path))])


def with_data_prefix(args: list[str]) -> list[str]:
    """Rewrite `--text_column` and the like as `--data.text_column`, so that `fit` takes the same flags as `score`."""
    return [
        re.sub(r"^--(?=(text[12]?_column|label_column|sheet|encoding|format)(=|$))", "--data.", arg) for arg in args
    ]
