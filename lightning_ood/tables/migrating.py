"""Reads the training files of other tools: Rasa's NLU YAML, fastText's lines, and a folder for each class."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import yaml

from lightning_ood.errors import UserError
from lightning_ood.tables.inputs import Input
from lightning_ood.tables.table import ReadOptions, Records, Table

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s?")
# Rasa writes an entity as [text](name), [text]{JSON} or [text][{JSON}, {JSON}].
_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]+\)|\{[^{}]+\}|\[\s*\{[^\[\]]+\}\s*\])")
_RASA = "Rasa's training data has a list under `nlu`, whose items have an `intent` and `examples`."
_SPLITS = {"data", "dev", "eval", "test", "testing", "train", "training", "val", "valid", "validation"}
_NO_PLAIN_TEXT = {".arrow", ".csv", ".gz", ".json", ".jsonl", ".parquet", ".tsv", ".xlsx", ".yaml", ".yml", ".zip"}
_NO_PLAIN_TEXT |= {".docx", ".gif", ".jpeg", ".jpg", ".pdf", ".png"}
_LEFT_BY_WINDOWS = {"desktop.ini", "thumbs.db"}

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


def read_rasa(file: Input, options: ReadOptions) -> Table:
    """YAML's nodes keep their line numbers, and keep an intent such as `yes` as it is written."""
    try:
        roots = list(yaml.compose_all("".join(file.lines()), yaml.SafeLoader))
    except (yaml.YAMLError, RecursionError) as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise UserError(f"{file.name}{line}: broken YAML ({getattr(error, 'problem', error)}). Correct it.") from None
    lists = [nlu for root in roots for nlu in _under(root, "nlu")]
    items = [item for nlu in lists if isinstance(nlu, yaml.SequenceNode) for item in nlu.value]
    if not (intents := [(name.value, item) for item in items for name in _under(item, "intent")]):
        raise UserError(f"{file.name} has no intents. {_RASA}")

    def records() -> Records:
        for intent, item in intents:
            if not (found := [each for examples in _under(item, "examples") for each in _examples(examples)]):
                log.warning(
                    "%s, line %d: the intent %r has no `examples`, and is left out.",
                    file.name,
                    item.start_mark.line + 1,
                    intent,
                )
            for number, text in found:
                if text is None or not isinstance(intent, str):
                    yield number, {}, "not an example of an intent. Write each as `- text`, below `examples: |`."
                else:
                    yield number, {options.text_column: _ENTITY.sub(r"\1", text).strip(), "label": intent}, None

    return Table(file.name, "line", [options.text_column, "label"], records(), options)


def _under(node: yaml.Node | None, key: str) -> list[yaml.Node]:
    return [value for name, value in node.value if name.value == key] if isinstance(node, yaml.MappingNode) else []


def _examples(node: yaml.Node) -> Iterator[tuple[int, str | None]]:
    """Yield each example's line and text, which is None if it is faulty. They are one block of lines, or a list."""
    if isinstance(node, yaml.ScalarNode):
        for number, line in enumerate(node.value.split("\n"), node.start_mark.line + 1 + (node.style == "|")):
            if line.strip() and not line.lstrip().startswith("#"):
                yield number, line.lstrip()[1:] if line.lstrip().startswith("-") else None
        return
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        [text, *_] = [*_under(item, "text"), item]
        yield text.start_mark.line + 1, text.value if isinstance(text, yaml.ScalarNode) else None


def class_files(folder: Path) -> list[Path]:
    """Return the files of a folder that has a folder for each class. A Hugging Face data set's folder has none."""
    files = []
    for parent, folders, names in os.walk(folder, onerror=_cannot_read, followlinks=True):
        above = Path(parent).resolve()  # A link to a folder above would never end.
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and not above.is_relative_to(Path(parent, name).resolve())
        ]
        kept = (name for name in names if not name.startswith(".") and name.lower() not in _LEFT_BY_WINDOWS)
        files += [Path(parent, name) for name in kept if Path(parent) != folder]
    texts = sorted(file for file in files if file.suffix.lower() not in _NO_PLAIN_TEXT)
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


def _cannot_read(error: OSError) -> None:
    raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its path and permissions.")


def read_folder(folder: Path, files: list[Path], options: ReadOptions) -> Table:
    """Each file is one text, and its label is the name of the first folder above it, seen from `folder`."""
    others = [path for path in folder.glob("[!.]*/**/[!.]*") if path.suffix.lower() in _NO_PLAIN_TEXT]
    if others:
        log.warning("%d file(s) are skipped, as they are no plain texts, such as %s.", len(others), others[0])

    def records() -> Records:
        for number, path in enumerate(files, 1):
            place = path.relative_to(folder)
            try:
                text = "".join(Input(str(path), path, options.encoding).lines()).removesuffix("\n")
            except OSError as error:
                _cannot_read(error)
            yield number, {options.text_column: text, "label": place.parts[0], "file": place.as_posix()}, None

    columns = [options.text_column, "label", "file"]
    return Table(str(folder), "file", columns, records(), options, typed=False, files=files)
