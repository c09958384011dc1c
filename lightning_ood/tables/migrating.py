"""Reads the training files of other tools: fastText's lines, and a folder for each class. Rasa's has `rasa.py`."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from lightning_ood.errors import UserError
from lightning_ood.tables.inputs import Input, cannot_read, files_below
from lightning_ood.tables.table import ReadOptions, Records, Table

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s?")
_SPLITS = {"data", "dev", "eval", "test", "testing", "train", "training", "val", "valid", "validation"}
_NO_PLAIN_TEXT = {".arrow", ".csv", ".gz", ".json", ".jsonl", ".parquet", ".tsv", ".xlsx", ".yaml", ".yml", ".zip"}
_NO_PLAIN_TEXT |= {".docx", ".gif", ".jpeg", ".jpg", ".pdf", ".png"}

log = logging.getLogger(__name__)


def is_fasttext(head: Iterable[str]) -> bool:
    labelled = [bool(_FASTTEXT_LABEL.search(line)) for line in head if line.strip()]
    return 2 * sum(labelled) > len(labelled)


def read_fasttext(file: Input, options: ReadOptions) -> Table:
    """Any word of a line that starts with `__label__` is a label. A line that has several gets them as a list."""

    def records() -> Records:
        for number, line in enumerate(file.lines(), 1):
            if line.strip() or options.lenient:
                labels = list(dict.fromkeys(_FASTTEXT_LABEL.findall(line)))
                text = _FASTTEXT_LABEL.sub("", line).strip()
                yield number, {options.text_column: text, "label": labels if labels[1:] else "".join(labels)}, None

    return Table(file.name, "line", [options.text_column, "label"], records(), options)


def class_files(folder: Path) -> list[Path]:
    """Return the files of a folder that has a folder for each class. A Hugging Face data set's folder has none."""
    files = [file for file in files_below(folder) if file.parent != folder]
    texts = [file for file in files if file.suffix.lower() not in _NO_PLAIN_TEXT]
    if 2 * len(texts) <= len(files) or {file.stem.lower() for file in texts} <= _SPLITS:
        return []
    places = [file.relative_to(folder).parts for file in texts]
    tops = {parts[0] for parts in places}
    nested = [parts[0] for parts in places if len(parts) > 2]
    if 2 * len(nested) > len(places) and (len(tops) == 1 or any(map(names_a_split, tops))):
        example = folder / max(nested, key=lambda name: "train" in name.lower())
        raise UserError(
            f"{folder} holds splits, or one folder of classes. Name one with a folder for each class: {example}."
        )
    return [] if {name.lower() for name in tops} <= _SPLITS else texts


def names_a_split(name: str) -> bool:
    return not _SPLITS.isdisjoint(re.split("[^a-z]+", name.lower()))


def read_folder(folder: Path, files: list[Path], options: ReadOptions) -> Table:
    """Each file is one text, and its label is the name of the first folder above it, seen from `folder`."""
    others = [path for path in folder.glob("[!.]*/**/[!.]*") if path.suffix.lower() in _NO_PLAIN_TEXT]
    if others:
        log.warning("%d file(s) are skipped, as they are no plain texts, such as %s.", len(others), others[0])

    def records() -> Records:
        for number, path in enumerate(files, 1):
            place = path.relative_to(folder)
            try:
                text = Input(str(path), path, options.encoding).text().removesuffix("\n")
            except OSError as error:
                raise cannot_read(error) from None
            yield number, {options.text_column: text, "label": place.parts[0], "file": place.as_posix()}, None

    columns = [options.text_column, "label", "file"]
    return Table(str(folder), "file", columns, records(), options, typed=False, places=list(map(str, files)))
