"""Reads Rasa's NLU data, and finds its files in a Rasa project."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from lightning_ood.errors import UserError
from lightning_ood.tables.inputs import Input, cannot_read, files_below
from lightning_ood.tables.table import ReadOptions, Records, Table

# Rasa writes an entity as [text](name), [text]{JSON} or [text][{JSON}, {JSON}].
_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]+\)|\{[^{}]+\}|\[\s*\{[^\[\]]+\}\s*\])")
_LAYOUT = "Rasa's training data has a list under `nlu`, whose items have an `intent` and `examples`."
_NO_INTENTS = ("synonym", "regex", "lookup")
_NLU_KEY = re.compile(r"""^[ {]*["']?nlu["']? *:""", re.MULTILINE)
_OLDER_FORMATS = {".md": re.compile(r"^## *intent:", re.MULTILINE), ".json": re.compile('"rasa_nlu_data"')}

log = logging.getLogger(__name__)


def read(file: Input, options: ReadOptions) -> Table:
    """YAML's nodes keep their line numbers, and keep an intent such as `yes` as it is written."""
    if not (items := _items(file)):
        raise UserError(f"{file.name} has no intents. {_LAYOUT}")

    def records() -> Records:
        for item in items:
            line = item.start_mark.line + 1
            names = [name.value for name in _under(item, "intent")]
            blocks = _under(item, "examples")
            if len(names) != 1 or not isinstance(names[0], str) or (not blocks and len(item.value) > 1):
                yield line, {}, f"not an intent with its examples. {_LAYOUT}"
                continue
            found = [example for block in blocks for example in _examples(block)]
            if not found:
                log.warning("%s, line %d: the intent %r has no `examples`, and is left out.", file.name, line, names[0])
            for number, text in found:
                if text is None:
                    yield number, {}, "not an example of an intent. Write each as `- text`, below `examples: |`."
                else:
                    yield number, {options.text_column: _ENTITY.sub(r"\1", text).strip(), "label": names[0]}, None

    return Table(file.name, "line", [options.text_column, "label"], records(), options)


def nlu_files(folder: Path) -> list[Path]:
    """Return the files with intents in Rasa's `data` folder, at any depth. Any other folder has none."""
    is_project = (folder / "config.yml").is_file() and (folder / "data").is_dir()
    files = files_below(folder / "data" if is_project else folder)  # The rest of a project has its test data.
    with_nlu = [path for path in files if path.suffix.lower() in (".yml", ".yaml") and _holds(path, _NLU_KEY)]
    for path in files if with_nlu else ():
        if (pattern := _OLDER_FORMATS.get(path.suffix.lower())) and _holds(path, pattern):
            raise UserError(
                f"{path} has intents in an older format of Rasa's. Convert it to YAML with `rasa data convert nlu`, "
                f"or move it out of {folder}."
            )
    return [path for path in with_nlu if _items(Input(str(path), path, "utf-8"))]


def _holds(path: Path, pattern: re.Pattern[str]) -> bool:
    try:
        return bool(pattern.search(path.read_text(encoding="utf-8-sig", errors="replace")))
    except OSError as error:
        raise cannot_read(error) from None


def _items(file: Input) -> list[yaml.Node]:
    """Return the items under `nlu` that should be intents."""
    try:
        roots = list(yaml.compose_all(file.text(), yaml.SafeLoader))
    except (yaml.YAMLError, RecursionError) as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise UserError(f"{file.name}{line}: broken YAML ({getattr(error, 'problem', error)}). Correct it.") from None
    sections = [nlu for root in roots for nlu in _under(root, "nlu") if nlu.value]
    items = [item for nlu in sections for item in (nlu.value if isinstance(nlu, yaml.SequenceNode) else [nlu])]
    return [item for item in items if _under(item, "intent") or not any(_under(item, key) for key in _NO_INTENTS)]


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
