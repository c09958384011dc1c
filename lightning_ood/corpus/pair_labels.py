"""The ways to write whether a pair is a paraphrase."""

from lightning_ood.errors import UserError
from lightning_ood.texts import is_missing

PAIR_LABELS = dict.fromkeys(["1", "1.0", "true", "yes"], 1) | dict.fromkeys(["0", "0.0", "false", "no"], 0)


def pair_label(value: object, where: str) -> int | None:
    """Return 1 for a paraphrase, 0 for another pair, and None for a missing label."""
    if is_missing(value) or str(value).lower() == "nan":
        return None
    if (label := PAIR_LABELS.get(str(value).strip().lower())) is None:
        raise UserError(
            f"{where}: {value!r:.60} is no label. Write 1 for a paraphrase, 0 for another pair, or nothing."
        )
    return label
