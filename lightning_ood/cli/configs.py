"""Finding config files, by path or by the name of a shipped one."""

from collections.abc import Iterator
from pathlib import Path

from lightning_ood.errors import UserError, unknown


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel has them inside the package, and a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name: str) -> Path:
    """An existing file, or else the shipped config that `sst2`, `sst2.yaml` or `configs/sst2.yaml` names."""
    path, shipped = Path(name).expanduser(), shipped_configs()
    if path.exists() and not path.is_dir():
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
