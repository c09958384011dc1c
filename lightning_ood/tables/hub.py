"""Opens a source of training data, which is a file or a Hugging Face data set written `NAME[:CONFIG][#SPLIT]`."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_ood.errors import UserError, unknown
from lightning_ood.tables.formats import SUFFIXES, open_table
from lightning_ood.tables.inputs import expanded
from lightning_ood.tables.migrating import class_files
from lightning_ood.tables.table import ReadOptions, Records, Table

_HUB_NAME = re.compile(r"\w[\w.-]*(?:/\w[\w.-]*)?", re.ASCII)
_FILE_SUFFIXES = {*SUFFIXES, ".arrow", ".bz2", ".gz", ".log", ".ods", ".pq", ".xls", ".xlsm", ".xz", ".zip", ".zst"}
# To `datasets`, these names mean its built-in loaders, which would read whatever lies in the current folder.
_LOADERS = {"arrow", "csv", "json", "pandas", "parquet", "text", "xml"}


@dataclass(frozen=True)
class _DatasetName:
    name: str
    config: str | None
    split: str | None

    def __str__(self) -> str:
        return f"{self.name}:{self.config}" if self.config else self.name


@contextmanager
def open_source(source: str, options: ReadOptions, splits: Sequence[str]) -> Iterator[Table]:
    """Open a file, or a data set's split: the one `source` names, else the only one, else the first in `splits`."""
    data = _parse(source)
    if data is None:
        with open_table(source, options) as table:
            yield table
        return
    found = _load(data)
    split = _choose_split(data, list(found), splits)
    with closing(_records(found[split])) as records:
        yield Table(f"{data}#{split}", "row", found[split].column_names, records, options)


def splits_of(source: str) -> list[str]:
    """Return the names of a data set's splits. A file has none, and neither has a source that names its split."""
    data = _parse(source)
    return [] if data is None or data.split else list(_load(data))


def _parse(source: str) -> _DatasetName | None:
    """Return the data set that `source` names, or None if it names a file, present or missing, or classes' folders."""
    name, marked = source, {}
    for mark in "#:":
        # A path may itself hold these marks.
        if mark in name and not os.path.exists(expanded(name)):  # noqa: PTH110 (Path.exists raises on some names)
            name, _, marked[mark] = name.rpartition(mark)
    path = expanded(name)
    if name and os.path.isdir(path):  # noqa: PTH112
        if not marked and class_files(path):
            return None
        name = str(path)
    elif not _is_hub_name(name):
        return None
    return _DatasetName(name, marked.get(":") or None, marked.get("#") or None)


def _is_hub_name(name: str) -> bool:
    if not _HUB_NAME.fullmatch(name) or name in _LOADERS or Path(name).suffix.lower() in _FILE_SUFFIXES:
        return False
    return not os.path.lexists(name.partition("/")[0])


def _load(data: _DatasetName) -> dict[str, Any]:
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


def _failure(data: _DatasetName, error: Exception) -> UserError:
    from datasets.exceptions import DatasetGenerationError

    # A failure to parse the files is wrapped in an error that says nothing.
    reported = (error.__cause__ or error) if isinstance(error, DatasetGenerationError) else error
    cause = " ".join(str(reported).splitlines()[:2])[:400].rstrip(". ") or type(reported).__name__
    if type(error) is ValueError:  # A missing or unknown configuration has no error class of its own.
        return UserError(f"{data.name}: {cause}. Does it have several configurations? Name one as {data.name}:CONFIG.")
    if Path(data.name).is_dir():
        return UserError(
            f"{data.name} is a folder, but cannot be read as a Hugging Face data set ({cause}). "
            "Name a file in it, a folder written by save_to_disk, a copy of a data set's repository, or a folder that "
            "has a folder of text files for each class. Of a Rasa project, name its nlu.yml."
        )
    return UserError(
        f"There is no file or folder {data.name} in {Path.cwd()}, and no Hugging Face data set of that name could be "
        f"loaded ({cause}). Check the spelling. For a data set, check the connection too, and run `hf auth login` if "
        "it is private or gated."
    )


def _choose_split(data: _DatasetName, found: list[str], wanted: Sequence[str]) -> str:
    if data.split:
        if data.split not in found:
            raise UserError(f"{data}: {unknown('split', data.split, found)}")
        return data.split
    candidates = found if len(found) == 1 else [split for split in wanted if split in found]
    if not candidates:
        raise UserError(f"{data} has the splits {', '.join(found)}. Name the one to use as {data}#SPLIT.")
    return candidates[0]


def _records(dataset: Any) -> Records:
    features = dataset.features
    # In Arrow form, images and sounds stay the bytes or paths that they are stored as.
    batches = dataset.with_format("arrow").iter(256)
    for number, values in enumerate((values for batch in batches for values in batch.to_pylist()), 1):
        yield number, {column: _with_label_names(value, features[column]) for column, value in values.items()}, None


def _with_label_names(value: Any, feature: Any) -> Any:
    """Replace a ClassLabel's number by its name. -1 marks a row whose label is withheld."""
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_with_label_names(item, feature.feature) for item in value]
    if isinstance(value, int) and hasattr(feature, "names") and value < len(feature.names):
        return feature.int2str(value) if value >= 0 else None
    return value
