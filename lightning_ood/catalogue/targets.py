"""The targets that a model of sentence pairs is tested on: data sets of the catalogue, or a user's files."""

from collections.abc import Sequence
from pathlib import Path

from lightning_ood.catalogue.registry import PAIR_SETS
from lightning_ood.corpus.splits import check_name
from lightning_ood.errors import UserError


def targets_for(source: str, given: Sequence[str] | str | None) -> dict[str, str | None]:
    """Parse `data.targets`, a list or a string with commas. None means the usual targets of `source`."""
    if isinstance(given, str):
        given = [entry.strip() for entry in given.split(",") if entry.strip()]
    usual = PAIR_SETS[source].targets if source in PAIR_SETS else []
    return target_files(usual if given is None else given)


def target_files(entries: Sequence[str]) -> dict[str, str | None]:
    """Map each target's name to its file, or to None if it is in the catalogue. A bare file is named by its stem.

    >>> target_files(["paws", "mine=a.csv", "data/tickets.xlsx"])
    {'paws': None, 'mine': 'a.csv', 'tickets': 'data/tickets.xlsx'}
    """
    targets: dict[str, str | None] = {}
    for entry in dict.fromkeys(entries):
        name, _, file = entry.partition("=")
        if not file and Path(entry).suffix:
            name, file = Path(entry).stem, entry
        try:
            reserved = ["train", "validation", "calibration", "test", "targets", *(PAIR_SETS if file else ())]
            check_name("a target", name, [*reserved, *targets])
        except UserError as error:
            raise UserError(f"{error} Give the file a name of your own, as in mine=FILE.") from None
        targets[name] = file or None
    return targets
