"""Finding config files, by path or by the name of a shipped one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from lightning_ood.errors import UserError, unknown


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    # A wheel has them inside the package, and a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def is_overlay(path: Path) -> bool:
    """Whether `path` is a shipped config that only changes another."""
    return path in shipped_configs().values() and path.read_text(encoding="utf-8").startswith("# Overlay")


def read_yaml(path: Path) -> Any:
    from jsonargparse import get_loader  # Its YAML takes 1e-3 for a number, and plain YAML for a string.

    try:
        return get_loader("yaml")(path.read_text(encoding="utf-8"))
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path} as YAML in UTF-8: {error}") from error


def find_config(name: str) -> Path:
    """An existing file, or else the shipped config that `sst2`, `sst2.yaml` or `configs/sst2.yaml` names."""
    path, shipped = Path(name).expanduser(), shipped_configs()
    if path.exists() and not path.is_dir():
        if path.is_file():  # A pipe could be read only once.
            read_yaml(path)  # The parser's own message would not name the file.
        return path
    stem = path.name.removesuffix(".yaml")
    if stem in shipped and path.parent in (Path(), Path("configs")):
        return shipped[stem]
    raise UserError(f"There is no file {name}. {unknown('shipped config', stem, shipped)}")


def with_config_paths(args: list[str]) -> tuple[list[str], list[Path]]:
    """`args` with the value of each `--config` replaced by a path, and those paths."""
    found: list[Path] = []
    rewritten = []
    rest: Iterator[str] = iter(args)
    for arg in rest:
        flag, _, value = arg.partition("=")
        if flag in ("--config", "-c") and (value := value or next(rest, "")):
            found.append(find_config(value))
            arg = f"--config={found[-1]}"
        rewritten.append(arg)
    return rewritten, found
