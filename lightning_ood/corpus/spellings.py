"""Labels that are spelt in several ways, such as `Track order` and `track_order`, are one label."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from unicodedata import normalize

from lightning_ood.corpus.examples import Example
from lightning_ood.corpus.splits import Label

# Not between two digits, and not a minus sign, as in `score_-1`.
_BETWEEN_WORDS = re.compile(r"(?<=[^\s_-])(?:[\s_]+|-)(?=[^\W\d_])|(?<=[^\s\d_-])(?:[\s_]+|-)(?=\d)")
_LONGEST = 1000  # Normalising a longer label could take long.

log = logging.getLogger(__name__)


def label_key(label: Label) -> str:
    """Return a label without its letter case, its Unicode form, the marks between its words, and a closing `.0`.

    >>> [label_key(label) for label in ("Track order", "TRACK_ORDER", "7.0", "A-", "1-2")]
    ['trackorder', 'trackorder', '7', 'a-', '1-2']
    """
    if len(name := str(label)) > _LONGEST:
        return name
    name = normalize("NFKC", name).casefold()
    name = _BETWEEN_WORDS.sub("", name)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def with_one_spelling(splits: Mapping[str, Sequence[Example]], known: Iterable[Label] = ()) -> dict[str, list[Example]]:
    """Spell each label as in `known`, or else as most rows do. A label that is in `known` stays as it is."""
    known = list(known)
    counts = Counter(row.class_name for rows in splits.values() for row in rows if row.class_name is not None)
    written = {row.class_name: row.label for rows in splits.values() for row in reversed(rows) if row.label is not None}
    commonest_first = [written[name] for name in sorted(counts, key=lambda name: (-counts[name], name))]
    chosen: dict[str, Label] = {}
    for label in [*known, *commonest_first]:
        chosen.setdefault(label_key(label), label)
    unknown_names = counts.keys() - set(map(str, known))
    respelt = {name: label for name in sorted(unknown_names) if str(label := chosen[label_key(name)]) != name}
    if respelt:
        listed = ", ".join(f"{name!r:.40} as {label!r:.40}" for name, label in list(respelt.items())[:5])
        log.warning("%d label(s) are taken for another spelling of the same label: %s.", len(respelt), listed)
    return {
        split: [row._replace(label=respelt[row.class_name]) if row.class_name in respelt else row for row in rows]
        for split, rows in splits.items()
    }
