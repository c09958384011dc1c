"""Notices labels that were read as a part of the texts, which would give a guard without classes by accident."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lightning_ood.corpus.examples import Example
from lightning_ood.errors import UserError
from lightning_ood.tables.migrating import names_a_split

_OF_OTHER_TOOLS = re.compile(r"(?<!\S)__label__|^\s*(?:- |## ?)intent:")
# A label in front of a text or after it. In prose, a comma at the start has a space after it.
_BESIDE_A_TEXT = [
    re.compile(pattern)
    for pattern in (
        r"^([^\t]{1,60})\t",
        r"\t([^\t]{1,60})$",
        r'^"?([\w./:-]{1,60})"?(?:[,;|](?! )| \| )',
        r'[,;|] ?"?([\w/:-]{1,60})"?$',
        r"^(\d{1,3}|\w{1,30}[:_]\w{1,30}) ",
    )
]
_AS_THEY_ARE = "To train on the texts as they are, for a guard that only detects, give --data.label_column null."

log = logging.getLogger(__name__)


def check_unlabelled(rows: Sequence[Example], source: str) -> None:
    """Refuse a single column of texts that seems to hold labels too, and otherwise say that the guard only detects."""
    folder, entries = Path(source).expanduser(), []
    with suppress(OSError):  # It is no folder.
        entries = [each for each in folder.iterdir() if each.is_dir() or each.suffix == ".txt"]
    if (
        len(
            classes := [each.stem for each in entries if not each.name.startswith(".") and not names_a_split(each.name)]
        )
        > 1
    ):
        raise UserError(
            f"{source} was read as texts without labels. If {classes[0]!r} and the like are classes, give each a "
            "folder with one text in each file, or join them into one file with the columns `text` and `label`. "
            f"{_AS_THEY_ARE}"
        )
    sample = rows[:: len(rows) // 2000 + 1]
    suspect = next((row for row in sample if _OF_OTHER_TOOLS.search(row.text)), None)
    for pattern in _BESIDE_A_TEXT:
        found = [(row, match[1]) for row in sample if (match := pattern.search(row.text))]
        if len(found) >= 0.9 * len(sample) and 2 <= len({label for _, label in found}) <= len(found) / 2:
            suspect = suspect or found[0][0]
    if suspect:
        raise UserError(
            f"{source} was read as texts without labels, but seems to have some, as in {suspect.where}: "
            f"{suspect.text!r:.80}. Put a header above it that names the columns `text` and `label`, with the file's "
            f"own delimiter, or name its --format: fasttext, or yaml for Rasa. {_AS_THEY_ARE}"
        )
    log.warning("%s has texts and no labels, so the guard will only detect. It will predict no class.", source)
