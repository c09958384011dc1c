"""A source of training data: a path, or a data set on the Hub, written `hf://datasets/NAME[:CONFIG][#SPLIT]`."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning_ood.errors import UserError, unknown
from lightning_ood.tables import data_sets
from lightning_ood.tables.formats import SUFFIXES, open_table, read_together
from lightning_ood.tables.inputs import expanded, no_such_file
from lightning_ood.tables.migrating import class_files
from lightning_ood.tables.rasa import nlu_files
from lightning_ood.tables.table import ReadOptions, Table

_ON_THE_HUB = re.compile("hf://(?:datasets/)?")
_HUB_NAME = re.compile(r"\w[\w.-]*(?:/\w[\w.-]*)?", re.ASCII)


class Source:
    """What a user named as data. Nothing is downloaded unless the name starts with `hf://`."""

    def __init__(self, given: str | os.PathLike[str]) -> None:
        self.given = os.fspath(given)
        prefix = _ON_THE_HUB.match(self.given)
        self._on_the_hub = bool(prefix)
        name, marked = self.given[prefix.end() if prefix else 0 :], {}
        for mark in "#:":
            # A path may itself hold these marks.
            if mark in name and (prefix or not os.path.exists(expanded(name))):  # noqa: PTH110 (Path.exists can raise)
                name, _, marked[mark] = name.rpartition(mark)
        self._name, self._config, self._split = name, marked.get(":") or None, marked.get("#") or None

    @property
    def splits(self) -> list[str]:
        """The names of a data set's splits. A file has none, and neither has a source that names its split."""
        return [] if self._split else list(self._data_set)

    @contextmanager
    def open(self, options: ReadOptions, wanted: Sequence[str]) -> Iterator[Table]:
        """Open a file, or a data set's split: the one that is named, else the only one, else the first in `wanted`."""
        if not self._data_set:
            if self._could_be_on_the_hub() and not os.path.lexists(self.given):
                hint = f"For a data set on the Hugging Face Hub, write {data_sets.PREFIX}{self.given}."
                raise UserError(f"{no_such_file(Path(self.given))} {hint}")
            with open_table(self.given, options) as table:
                yield table
            return
        split = self._chosen_split(wanted)
        name, data = f"{self._without_split}#{split}", self._data_set[split]
        if isinstance(data, list):
            yield read_together(name, data, options)
            return
        with closing(data_sets.records_of(data)) as records:
            yield Table(name, "row", data.column_names, records, options)

    @property
    def _without_split(self) -> str:
        return self.given.removesuffix(f"#{self._split}")

    def _could_be_on_the_hub(self) -> bool:
        is_a_file_name = Path(self._name).suffix.lower() in SUFFIXES
        return bool(_HUB_NAME.fullmatch(self._name)) and not is_a_file_name

    @cached_property
    def _data_set(self) -> data_sets.Splits:
        """Empty for what `open_table` reads: a file, a pipe, Rasa's folder or a folder of classes."""
        if self._on_the_hub:
            if not _HUB_NAME.fullmatch(self._name):
                raise UserError(f"{self.given} names no data set. Write {data_sets.PREFIX}ORG/NAME[:CONFIG][#SPLIT].")
            return data_sets.load_from_hub(self._name, self._config)
        folder = expanded(self._name)
        if not self._name or not os.path.isdir(folder):  # noqa: PTH112
            return {}
        if self._name == self.given and (nlu_files(folder) or class_files(folder)):
            return {}
        return data_sets.load_from_folder(folder, self._config)

    def _chosen_split(self, wanted: Sequence[str]) -> str:
        found, name = list(map(str, self._data_set)), self._without_split
        if self._split:
            if self._split not in found:
                raise UserError(f"{name}: {unknown('split', self._split, found)}")
            return self._split
        candidates = found if len(found) == 1 else [split for split in wanted if split in found]
        if not candidates:
            raise UserError(f"{name} has the splits {', '.join(found)}. Name the one to use as {name}#SPLIT.")
        return candidates[0]


def source_names(given: Any, option: str) -> list[str]:
    """Return one source or several as a list, in which each occurs once."""
    several = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not several:
        raise UserError(f"data.{option} is an empty list. Name a file, or leave the option out.")
    return list(dict.fromkeys(map(str, several)))


def open_source(source: str, options: ReadOptions, splits: Sequence[str]) -> AbstractContextManager[Table]:
    return Source(source).open(options, splits)
