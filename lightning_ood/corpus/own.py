"""A user's own rows as a corpus: hidden classes, missing splits, and a word on whatever is odd about them."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from random import Random

from lightning_ood.corpus.examples import Example, classes_of, split_of
from lightning_ood.corpus.splits import Corpus, Origin, Split
from lightning_ood.corpus.splitting import cut
from lightning_ood.errors import UserError, unknown
from lightning_ood.texts import copy_key, rows_not_seen

HOLDOUT = "holdout"
_FEW_ROWS = 5
_TAIL = 0.01

log = logging.getLogger(__name__)


def own_corpus(
    given: Mapping[str, Sequence[Example]],
    source: str,
    seed: int,
    holdout: Collection[str] | int = (),
    with_test: bool = True,
    tag_column: str | None = None,
) -> Corpus:
    """The corpus of the `given` splits. Those that are missing are cut from `train`, which messages call `source`.

    Args:
        holdout: Classes whose texts leave every split and form an OOD set, or how many of them to draw.
        with_test: Without it no text is spent on a test split, and the validation split stands in for one.
    """
    hidden = _hidden_classes(given, holdout, seed)
    hidden_texts = [row.text for rows in given.values() for row in rows if row.class_name in hidden]
    parts = {name: [row for row in rows if row.class_name not in hidden] for name, rows in given.items()}
    for name in (name for name, rows in parts.items() if not rows):
        raise UserError(f"data.holdout_classes hides every {name} row. Hide fewer classes.")
    classes = classes_of(parts["train"])
    if "calibration" in parts:
        parts["calibration"] = _apart(parts["calibration"], parts["train"], source)
    departures = _overlaps(parts)

    missing = [name for name in ("validation", "calibration", *["test"] * with_test) if name not in parts]
    rows = len(parts["train"])
    made = cut(parts["train"], missing, seed, source)
    parts |= made
    if missing:
        copies = rows - sum(map(len, made.values()))
        note = f"; {copies} further copies of held-out texts are not used" if copies else ""
        log.info("Split %s into %s%s.", source, ", ".join(f"{len(rows)} {name}" for name, rows in made.items()), note)
    _remark_on_classes(parts["train"])

    splits = {name: split_of(rows, [] if name == "calibration" else list(classes)) for name, rows in parts.items()}
    skewed = _related(parts) or ("calibration" in missing and _long_tailed(given["train"], hidden))
    return Corpus(
        classes=list(classes),
        ood={HOLDOUT: Split(hidden_texts).take(rows_not_seen(hidden_texts, set()))} if hidden else {},
        departures=departures + [f"hidden from training as {HOLDOUT}: {', '.join(hidden)}"] * bool(hidden),
        origin=Origin(list(classes.values()), "calibration" in given, skewed, tag_column),
        **{"test": splits["validation"]} | splits,
    )


def _hidden_classes(given: Mapping[str, Sequence[Example]], holdout: Collection[str] | int, seed: int) -> list[str]:
    if not holdout:
        return []
    trained = list(classes_of(given["train"]))
    if not trained:
        raise UserError("data.holdout_classes needs labels, and the training data has none. Set data.label_column.")
    if isinstance(holdout, int):
        if not 0 < holdout < len(trained):
            raise UserError(
                f"data.holdout_classes is {holdout}, and there are {len(trained)} classes. Give a smaller count, or "
                f"names in brackets, such as [{trained[0]}]."
            )
        draw = Random(seed).random
        hidden = sorted(sorted(trained, key=lambda _: draw())[:holdout])
        hint = f" To hide the class named {holdout}, write [{holdout}]." if str(holdout) in trained else ""
        log.info("Hiding %d of %d classes, drawn at random: %s.%s", holdout, len(trained), ", ".join(hidden), hint)
        return hidden
    known = sorted({row.class_name for rows in given.values() for row in rows if row.class_name is not None})
    for name in set(holdout) - set(known):
        raise unknown("class in data.holdout_classes:", name, known)
    return sorted(set(holdout))


def _related(parts: Mapping[str, Sequence[Example]]) -> bool:
    """Whether a calibration text shares its group with another, or with a text that is trained or validated on."""
    groups = [row.group for row in parts["calibration"] if row.group]
    used = {row.group for name in ("train", "validation") for row in parts[name]}
    return len(set(groups) - used) < len(groups)


def _long_tailed(train: Sequence[Example], hidden: Collection[str]) -> bool:
    """A class's only text must be trained on, so calibration lacks the rarest classes, which fresh texts have."""
    texts = {(row.class_name, copy_key(row.text)) for row in train if row.class_name not in hidden}
    alone = sum(count == 1 for count in Counter(name for name, _ in texts).values())
    return alone > _TAIL * len(texts)


def _keys(rows: Sequence[Example]) -> set[int]:
    return {copy_key(row.text) for row in rows}


def _apart(calibration: list[Example], train: list[Example], source: str) -> list[Example]:
    kept = [calibration[row] for row in rows_not_seen((row.text for row in calibration), _keys(train))]
    if not kept:
        raise UserError(f"Every calibration text is also in {source}. Give other texts, or none to have some cut.")
    if left_out := len(calibration) - len(kept):
        log.warning("%d calibration text(s) are left out: they are copies, or are also in %s.", left_out, source)
    return kept


def _overlaps(parts: Mapping[str, Sequence[Example]]) -> list[str]:
    """The user's validation and test splits stay as they are, but one that repeats other texts flatters the results."""
    notes = []
    for name, other in [("validation", "train"), ("test", "train"), ("test", "validation"), ("test", "calibration")]:
        if name in parts and other in parts:
            seen = _keys(parts[other])
            if count := sum(copy_key(row.text) in seen for row in parts[name]):
                notes.append(f"{count} of {len(parts[name])} {name} texts are also in {other}")
    return notes


def _remark_on_classes(train: Sequence[Example]) -> None:
    counts = Counter(row.class_name for row in train if row.class_name is not None)
    if len(counts) == 1:
        log.warning(
            "There is one class, %r, so nothing is fine-tuned. Without a given classifier, every text gets it.", *counts
        )
    if few := sorted((count, name) for name, count in counts.items() if count < _FEW_ROWS):
        listed = ", ".join(f"{name} ({count})" for count, name in few[:10]) + ", ..." * (len(few) > 10)
        log.warning(
            "%d class(es) have fewer than %d training rows: %s. Their texts will often be mislabelled or rejected. "
            "Add rows, or merge them into other classes.",
            len(few),
            _FEW_ROWS,
            listed,
        )
