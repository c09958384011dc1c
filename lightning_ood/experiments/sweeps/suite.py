"""Expanding a suite's YAML into experiments."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from lightning_ood.errors import UserError, unknown
from lightning_ood.files import digest

_GRID = ("configs", "overlays", "seeds", "set", "ensembles")
# The options of `fit` that a suite may not set, each with what to use instead.
_TAKEN = {"seed_everything": "seeds", "config": "configs", "run_dir": "--run_dir", "ckpt_path": "", "weights_from": ""}


@dataclass(frozen=True)
class Experiment:
    """The runs of a sweep that differ only in their seed.

    Attributes:
        configs: A config, and then its overlays.
        settings: Options of `fit`, under dotted keys.
        named: The keys of `settings` that appear in its name.
        ensembles: The sizes of its ensembles. For each size, the seeds are cut into groups that do not overlap.
    """

    configs: tuple[str, ...]
    settings: Mapping[str, Any]
    named: tuple[str, ...]
    seeds: tuple[int, ...]
    ensembles: tuple[int, ...]

    @property
    def name(self) -> str:
        """The name of its folder, such as `sst2+scl+lr=1e-05`."""
        short = [key.rpartition(".")[2] for key in self.named]
        keys = short if len(set(short)) == len(short) else self.named
        values = (_safe_name(_text(self.settings[key])) for key in self.named)
        stems = (_safe_name(Path(config).name.removesuffix(".yaml").removesuffix(".yml")) for config in self.configs)
        return "+".join([*stems, *(f"{_safe_name(key)}={value}" for key, value in zip(keys, values, strict=True))])

    @property
    def arguments(self) -> list[str]:
        settings = (f"--{key}={_text(value)}" for key, value in self.settings.items())
        return [*(f"--config={config}" for config in self.configs), *settings]


@dataclass(frozen=True)
class Changes:
    """What the command line changes in every grid of a suite."""

    overlays: Sequence[str]
    seeds: Sequence[int]
    settings: Mapping[str, Any]


def experiments_of(suite: Any, path: Path, changes: Changes) -> list[Experiment]:
    """Return a suite's experiments. Its keys are one grid or, if it has `runs`, the defaults of the grids there."""
    _check_keys(suite, [*_GRID, "runs", "run_dir"], str(path))
    found: list[Experiment] = []
    for number, grid in enumerate(_as_list(suite.get("runs", {})), start=1):
        place = f"{path}, entry {number} of `runs`" if "runs" in suite else str(path)
        _check_keys(grid, _GRID, place)
        settings = {**_settings(suite, str(path)), **_settings(grid, place), **changes.settings}
        found += _expand({**suite, **grid, "set": settings}, changes, path.parent, place)
    if not found:
        raise UserError(f"{path} names no run. Give it `configs`, as in `configs: [sst2, clinc]`.")
    return _with_unique_names(found, path)


def _expand(grid: Mapping[str, Any], changes: Changes, folder: Path, place: str) -> Iterator[Experiment]:
    seeds = _numbers(list(changes.seeds) or grid.get("seeds", 0), 0, "seeds", place)
    ensembles = _numbers(grid["ensembles"], 2, "ensembles", place) if grid.get("ensembles") else ()
    if not grid.get("configs"):
        raise UserError(f"{place} has no `configs`. Name some, as in `configs: [sst2, clinc]`.")
    for key, values in grid["set"].items():
        if key in _TAKEN:
            remedy = f"Use `{_TAKEN[key]}`." if _TAKEN[key] else "Remove it."
            raise UserError(f"{place}: the sweep itself sets {key}. {remedy}")
        if values == []:
            raise UserError(f"{place}: {key} has no value to try. An empty list as its one value is [[]].")
    axes = {key: _as_list(values) for key, values in grid["set"].items()}
    named = tuple(key for key, values in grid["set"].items() if isinstance(values, list))
    for config, overlays, *values in product(
        _as_list(grid["configs"]), _as_list(grid.get("overlays") or [[]]), *axes.values()
    ):
        names = [*_as_list(config), *_as_list(overlays or [])]
        if not names or not all(isinstance(name, str) for name in names):
            raise UserError(f"{place}: `configs` and `overlays` take names or files, and not {names}.")
        configs = [str(folder / name) if (folder / name).is_file() else name for name in names]
        configs += [overlay for overlay in changes.overlays if overlay not in configs]
        yield Experiment(tuple(configs), dict(zip(axes, values, strict=True)), named, seeds, ensembles)


def _with_unique_names(experiments: Sequence[Experiment], path: Path) -> list[Experiment]:
    """Add to each name the settings that make it unique, and merge the experiments that two grids share."""
    by_name: dict[str, list[Experiment]] = defaultdict(list)
    for each in experiments:
        by_name[each.name].append(each)
    merged: dict[str, Experiment] = {}
    for group in by_name.values():
        for each in group:
            own = [key for key, value in each.settings.items() if any(_differs(o, key, value) for o in group)]
            each = replace(each, named=tuple(dict.fromkeys([*each.named, *own])))
            first = merged.get(each.name, each)
            if (first.configs, first.settings) != (each.configs, each.settings):
                raise UserError(f"{path}: two different experiments would be called {each.name}. Rename a config file.")
            seeds, ensembles = (*first.seeds, *each.seeds), (*first.ensembles, *each.ensembles)
            merged[each.name] = replace(first, seeds=(*dict.fromkeys(seeds),), ensembles=(*dict.fromkeys(ensembles),))
    return list(merged.values())


def _differs(other: Experiment, key: str, value: object) -> bool:
    return key not in other.settings or other.settings[key] != value


def _check_keys(grid: Any, known: Sequence[str], place: str) -> None:
    if not isinstance(grid, dict):
        raise UserError(f"{place} is no grid. A grid has keys such as `configs`, `overlays` and `seeds`.")
    for key in grid.keys() - set(known):
        raise UserError(f"{place}: {unknown('key', key, known)}")


def _settings(grid: Mapping[str, Any], place: str) -> dict[str, Any]:
    if not isinstance(settings := grid.get("set") or {}, dict):
        raise UserError(f"{place}: `set` takes options and their values, as in `set: {{model.lr: [1e-5, 2e-5]}}`.")
    return {str(key).removeprefix("--"): value for key, value in settings.items()}


def _numbers(given: Any, least: int, key: str, place: str) -> tuple[int, ...]:
    numbers = _as_list(given)
    if not numbers or not all(type(number) is int and least <= number < 2**32 for number in numbers):
        raise UserError(f"{place}: `{key}` takes a list of whole numbers from {least} up, and not {given!r}.")
    return tuple(dict.fromkeys(numbers))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _safe_name(text: str) -> str:
    """Return a form of `text` that is safe in a folder's name, and that differs for different texts.

    >>> _safe_name("1e-05"), _safe_name("FacebookAI/roberta-base")[:-6]
    ('1e-05', 'FacebookAI_roberta-base_')
    """
    word = re.sub(r"[^\w.-]+", "_", text)[-40:].strip("._")
    return word if word == text else f"{word}_{digest(text)[:6]}"
