"""Training data that may be a file, or a Hugging Face data set written `NAME[:CONFIG][#SPLIT]`."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_ood.errors import UserError, unknown
from lightning_ood.tables import ReadOptions, Table, open_table
from lightning_ood.tables.reading import SUFFIXES
from lightning_ood.tables.sources import expanded
from lightning_ood.tables.table import Contents, RawRow, RawRows

_HUB_NAME = re.compile(r"\w[\w.-]*(?:/\w[\w.-]*)?", re.ASCII)
_FILE_SUFFIXES = {*SUFFIXES, ".arrow", ".bz2", ".gz", ".log", ".ods", ".pq", ".xls", ".xlsm", ".xz", ".zip", ".zst"}
# `datasets` takes these for its own loaders, which would read whatever lies in the current folder.
_LOADERS = {"arrow", "csv", "json", "pandas", "parquet", "text", "xml"}


@dataclass(frozen=True)
class _DataSet:
    name: str
    config: str | None
    split: str | None

    def __str__(self) -> str:
        return f"{self.name}:{self.config}" if self.config else self.name


@contextmanager
def open_source(source: str, options: ReadOptions, splits: Sequence[str]) -> Iterator[Table]:
    """The rows of a file, or of one split of a data set: the one named, the first of `splits`, or the only one."""
    data = _parse(source)
    if data is None:
        with open_table(source, options) as table:
            yield table
        return
    found = _load(data)
    split = _choose_split(data, list(found), splits)
    contents = Contents(f"{data}#{split}", "row", found[split].column_names, _records(found[split]))
    with closing(Table(contents, options.text_column)) as table:
        yield table


def splits_of(source: str) -> list[str]:
    """The names of a data set's splits. A file has none, and neither has a source that names its split."""
    data = _parse(source)
    return [] if data is None or data.split else list(_load(data))


def _parse(source: str) -> _DataSet | None:
    """The data set that `source` names, or None if it names a file, present or missing."""
    name, marked = source, {}
    for mark in "#:":
        # A path may itself hold these marks.
        if mark in name and not os.path.exists(expanded(name)):  # noqa: PTH110 (Path.exists raises on some names)
            name, _, marked[mark] = name.rpartition(mark)
    path = expanded(name)
    if name and os.path.isdir(path):  # noqa: PTH112
        name = str(path)
    elif not _is_hub_name(name):
        return None
    return _DataSet(name, marked.get(":") or None, marked.get("#") or None)


def _is_hub_name(name: str) -> bool:
    if not _HUB_NAME.fullmatch(name) or name in _LOADERS or Path(name).suffix.lower() in _FILE_SUFFIXES:
        return False
    return not os.path.lexists(name.partition("/")[0])


def _load(data: _DataSet) -> dict[str, Any]:
    import datasets

    folder = Path(data.name)
    saved = any((folder / name).is_file() for name in ("dataset_dict.json", "state.json"))
    if saved and data.config:
        raise UserError(f"{data.name} was written by save_to_disk, so it has no configurations. Drop :{data.config}.")
    try:
        loaded = (
            datasets.load_from_disk(str(folder.resolve())) if saved else datasets.load_dataset(data.name, data.config)
        )
    except Exception as error:  # The library passes on the errors of HTTP, Arrow, pandas and YAML as they are.
        raise _failure(data, error) from None
    return {str(name): split for name, split in loaded.items()} if isinstance(loaded, dict) else {"train": loaded}


def _failure(data: _DataSet, error: Exception) -> UserError:
    # A failure to parse the files is wrapped in an error that says nothing.
    told = error.__cause__ if type(error).__name__ == "DatasetGenerationError" and error.__cause__ else error
    cause = " ".join(str(told).partition("Example of usage")[0].split())[:400].rstrip(".") or type(told).__name__
    if re.search("Config name is missing|BuilderConfig .* not found", cause):
        return UserError(f"{data.name}: {cause}. Name one as {data.name}:CONFIG.")
    if Path(data.name).is_dir():
        return UserError(
            f"{data.name} is a folder, but cannot be read as a Hugging Face data set ({cause}). "
            "Name a file in it, a folder written by save_to_disk, or a copy of a data set's repository."
        )
    return UserError(
        f"There is no file or folder {data.name} in {Path.cwd()}, and no Hugging Face data set of that name could be "
        f"loaded ({cause}). Check the spelling. For a data set, check the connection too, and run `hf auth login` if "
        "it is private or gated."
    )


def _choose_split(data: _DataSet, found: list[str], wanted: Sequence[str]) -> str:
    if data.split:
        if data.split not in found:
            raise UserError(f"{data}: {unknown('split', data.split, found)}")
        return data.split
    candidates = found if len(found) == 1 else [split for split in wanted if split in found]
    if not candidates:
        raise UserError(f"{data} has the splits {', '.join(found)}. Name the one to use as {data}#SPLIT.")
    return candidates[0]


def _records(dataset: Any) -> RawRows:
    features = dataset.features
    # In Arrow form, images and sounds stay the bytes or paths that they are stored as.
    batches = dataset.with_format("arrow").iter(256)
    for number, values in enumerate((values for batch in batches for values in batch.to_pylist()), 1):
        yield RawRow(number, {column: _named(value, features[column]) for column, value in values.items()})


def _named(value: Any, feature: Any) -> Any:
    """A ClassLabel's name for its number. -1 marks a row whose label is withheld."""
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_named(item, feature.feature) for item in value]
    if isinstance(value, int) and hasattr(feature, "names") and value < len(feature.names):
        return feature.int2str(value) if value >= 0 else None
    return value
