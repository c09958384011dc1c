"""Builds a corpus from a user's own lists or files: hides classes, cuts missing splits and warns of oddities."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_ood.corpus.examples import (
    Example,
    cell_text,
    checked_label,
    checked_text,
    classes_of,
    read_examples,
    split_of,
    warn_of_joined_labels,
)
from lightning_ood.corpus.out_of_scope import out_of_scope_labels, rows_to_calibrate_on, set_apart
from lightning_ood.corpus.sampling import a_fifth, cut, in_fixed_order, shuffled
from lightning_ood.corpus.spellings import with_one_spelling
from lightning_ood.corpus.splits import ID_SPLITS, Corpus, Origin, Split, check_ood_name
from lightning_ood.corpus.unread_labels import check_unlabelled
from lightning_ood.errors import UserError, unknown
from lightning_ood.tables import ReadOptions, Table
from lightning_ood.tables.faults import RowFaults
from lightning_ood.tables.hub import Source
from lightning_ood.tables.table import is_blank
from lightning_ood.texts import as_column, copy_key, is_missing, rows_not_seen

log = logging.getLogger(__name__)

HOLDOUT, OUT_OF_SCOPE = "holdout", "out_of_scope"  # The OOD sets that come from labelled rows.
_LONG_TAIL = 0.01  # Calibration counts as skewed if a larger share of the texts are the only one of their class.
_SPLIT_NAMES = {"validation": ("validation", "valid", "val", "dev")}  # What data sets may call a split.
_NAME_LABELS = "Name the labels' column with --data.label_column, or set that to null to train on texts alone."
_LABEL_CALIBRATION = "Hidden classes must be taken out of the calibration texts. Label them, or leave that file out."


def own_corpus(
    given: Mapping[str, Sequence[Example]],
    source: str,
    seed: int,
    holdout: Collection[str] | int = (),
    with_test: bool = True,
    tag_column: str | None = None,
    guard_is_known: bool = True,
) -> Corpus:
    """Build a corpus from the `given` splits. Missing ones are cut from `train`, which messages call `source`.

    Args:
        holdout: Classes whose texts leave every split and form an OOD set, or how many of them to draw.
        with_test: Whether to cut a test split. If not, the validation split stands in for one.
        guard_is_known: Whether the guard is known to need these splits. If not, too few rows to cut them are only noted
            in `Origin.too_few`, and the caller is left to `describe_splits`.
    """
    hidden = _hidden_classes(given, holdout, seed)
    hidden_texts = [row.text for rows in given.values() for row in rows if row.class_name in hidden]
    parts = {name: [row for row in rows if row.class_name not in hidden] for name, rows in given.items()}
    if emptied := [name for name, rows in parts.items() if not rows]:
        raise UserError(f"data.holdout_classes hides every {emptied[0]} row. Hide fewer classes.")
    classes = classes_of(parts["train"])
    hidden_split = Split(hidden_texts).take(rows_not_seen(hidden_texts, set()))
    copies = {HOLDOUT: len(hidden_texts) - len(hidden_split)}
    if calibration := parts.get("calibration"):
        parts["calibration"] = _without_training_texts(calibration, parts["train"], source)
        copies["calibration"] = len(calibration) - len(parts["calibration"])
    departures = _overlaps(parts)
    if hidden:
        departures.append(f"hidden from training as {HOLDOUT}: {', '.join(hidden)}")

    missing = [name for name in ID_SPLITS if name not in parts and (with_test or name != "test")]
    uncut, too_few = dict(parts), None
    try:
        parts |= cut(parts["train"], missing, seed, source)
    except UserError as error:
        if guard_is_known or not classes:
            raise
        parts, missing, too_few = dict.fromkeys(("validation", "test"), parts["train"]) | parts, [], str(error)
    counts = Counter(row.key for row in uncut["train"])
    copies |= {name: sum(counts[row.key] - 1 for row in parts[name]) for name in missing}

    splits = {name: split_of(rows, [] if name == "calibration" else list(classes)) for name, rows in parts.items()}
    skewed = not too_few and calibration_is_skewed(parts, uncut["train"] if "calibration" in missing else [])
    corpus = Corpus(
        classes=list(classes),
        ood={HOLDOUT: hidden_split} if hidden else {},
        departures=departures,
        origin=Origin(
            labels=list(classes.values()),
            calibration_given="calibration" in given,
            calibration_skewed=skewed,
            tag_column=tag_column,
            given_rows=uncut,
            source=source,
            copies={name: count for name, count in copies.items() if count},
            too_few=too_few,
        ),
        **{"test": splits["validation"]} | splits,
    )
    if guard_is_known:
        describe_splits(corpus)
    return corpus


def describe_splits(corpus: Corpus) -> None:
    """Say which splits were cut from the user's rows, and warn of classes that have few rows left to train on."""
    origin = corpus.origin
    made = [name for name in ("calibration", "validation", "test") if name not in origin.given_rows]
    made = [name for name in made if name != "test" or corpus.test is not corpus.validation]
    if made:
        sizes = ", ".join(f"{len(corpus.splits[name])} {name}" for name in ("train", *made))
        copies = sum(origin.copies.get(name, 0) for name in made)
        note = f"; {copies} further copies of held-out texts are not used" if copies else ""
        log.info("Split %s into %s%s.", origin.source, sizes, note)
    trained = set(corpus.train.texts)
    warn_of_small_classes([row for row in origin.given_rows["train"] if row.text in trained])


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
        hidden = sorted(shuffled(trained, seed)[:holdout])
        hint = f" To hide the class named {holdout}, write [{holdout}]." if str(holdout) in trained else ""
        log.info("Hiding %d of %d classes, drawn at random: %s.%s", holdout, len(trained), ", ".join(hidden), hint)
        return hidden
    known = sorted({row.class_name for rows in given.values() for row in rows if row.class_name is not None})
    if absent := set(holdout) - set(known):
        raise unknown("class in data.holdout_classes:", min(absent), known)
    return sorted(set(holdout))


def calibration_is_skewed(parts: Mapping[str, Sequence[Example]], cut_from: Sequence[Example]) -> bool:
    """Return whether the calibration split is unlike fresh texts. `cut_from` has the rows that it came from."""
    return _calibration_shares_groups(parts) or _long_tailed(cut_from)


def _calibration_shares_groups(parts: Mapping[str, Sequence[Example]]) -> bool:
    """Return whether a calibration text is in the group of another calibration, training or validation text."""
    groups = [row.group for row in parts["calibration"] if row.group]
    used = {row.group for name in ("train", "validation") for row in parts[name]}
    return len(set(groups) - used) < len(groups)


def _long_tailed(train: Sequence[Example]) -> bool:
    """Return whether many classes have only one text. Such a text goes to training, so calibration lacks its class."""
    texts = {(row.class_name, copy_key(row.text)) for row in train}
    alone = sum(count == 1 for count in Counter(name for name, _ in texts).values())
    return alone > _LONG_TAIL * len(texts)


def _without_training_texts(calibration: list[Example], train: list[Example], source: str) -> list[Example]:
    trained = {copy_key(row.text) for row in train}
    kept = [calibration[row] for row in rows_not_seen((row.text for row in calibration), trained)]
    if not kept:
        raise UserError(
            f"Every calibration text is also in {source}. Give other texts, or name none to have them split off."
        )
    if left_out := len(calibration) - len(kept):
        log.warning("%d calibration text(s) are left out: they are copies, or are also in %s.", left_out, source)
    return kept


def _overlaps(parts: Mapping[str, Sequence[Example]]) -> list[str]:
    """Return a note for each validation or test split that repeats another split's texts, which flatters results."""
    notes = []
    for name, other in [("validation", "train"), ("test", "train"), ("test", "validation"), ("test", "calibration")]:
        if name in parts and other in parts:
            seen = {row.key for row in parts[other]}
            if count := sum(row.key in seen for row in parts[name]):
                notes.append(f"{count} of {len(parts[name])} {name} texts are also in {other}")
    return notes


def warn_of_small_classes(train: Sequence[Example], fewest: int = 5) -> None:
    counts = Counter(row.class_name for row in train if row.class_name is not None)
    if len(counts) == 1:
        log.warning(
            "There is one class, %r, so nothing is fine-tuned. Every text gets it, unless you give a classifier.",
            *counts,
        )
    if few := sorted((count, name) for name, count in counts.items() if count < fewest):
        listed = ", ".join(f"{name} ({count})" for count, name in few[:10]) + (", ..." if len(few) > 10 else "")
        log.warning(
            "%d class(es) have fewer than %d training rows: %s. Their texts will often be mislabelled or rejected. "
            "Add rows, or merge them into other classes.",
            len(few),
            fewest,
            listed,
        )


def corpus_of(
    texts: Iterable[Any], labels: Iterable[Any] | None, groups: Iterable[Any] | None, calibration: Any, seed: int
) -> Corpus:
    """Check and split the arguments of `Guard.fit`."""
    return own_corpus(examples_of(texts, labels, groups, calibration), "`texts`", seed, with_test=False)


def examples_of(
    texts: Iterable[Any], labels: Iterable[Any] | None, groups: Iterable[Any] | None, calibration: Any, prefix: str = ""
) -> dict[str, list[Example]]:
    """Check the arguments of `Guard.fit`, and return the rows of `train` and, if there is one, `calibration`."""
    faults = RowFaults()
    train = _list_examples(texts, f"{prefix}texts", faults)
    if labels is not None:
        for row, label in enumerate(_one_per_text(labels, f"{prefix}labels", len(train))):
            train[row] = train[row]._replace(label=faults.check(checked_label, label, f"{prefix}labels[{row}]"))
    if groups is not None:
        for row, group in enumerate(_one_per_text(groups, "groups", len(train))):
            train[row] = train[row]._replace(group=cell_text(group))
    given = {"train": train}
    if calibration is not None:
        given["calibration"] = _list_examples(calibration, "calibration", faults)
    faults.report()
    warn_of_joined_labels(train)
    return given


def partly_labelled(texts: Iterable[Any], labels: Iterable[Any] | None) -> list[Example]:
    """Pair the arguments of `Guard.recalibrate`. A label may be missing, and the texts are not checked."""
    texts = list(as_column(texts, "texts"))
    labels = [None] * len(texts) if labels is None else _one_per_text(labels, "labels", len(texts))
    return [
        Example(f"texts[{row}]", text, None if is_missing(label) else checked_label(label, f"labels[{row}]"))
        for row, (text, label) in enumerate(zip(texts, labels, strict=True))
    ]


def _list_examples(texts: Iterable[Any], name: str, faults: RowFaults) -> list[Example]:
    placed = ((f"{name}[{row}]", text) for row, text in enumerate(as_column(texts, name)))
    if not (examples := [Example(where, faults.check(checked_text, text, where)) for where, text in placed]):
        raise UserError(f"`{name}` is empty. Give a list of texts.")
    return examples


def _one_per_text(values: Iterable[Any], name: str, rows: int) -> list[Any]:
    if len(column := list(as_column(values, name))) != rows:
        raise UserError(f"There are {rows} texts and {len(column)} {name}. Give one for each text.")
    return column


@dataclass
class CorpusFiles:
    """The files or data sets that a user named for each split, and the settings of `CustomData` for reading them."""

    sources: Mapping[str, Sequence[str]]
    ood: Mapping[str, Sequence[str]]
    holdout: Collection[str] | int
    options: ReadOptions
    label_column: str | None
    group_column: str | None
    report_column: str | None
    seed: int
    ignore_row_order: bool
    named_out_of_scope: Sequence[str] | None = None

    def read(self) -> Corpus:
        taken = [name for name, used in [(HOLDOUT, self.holdout), (OUT_OF_SCOPE, self.named_out_of_scope)] if used]
        for name in self.ood:
            check_ood_name(name, [*set(self.ood) - {name}, *taken])
        sources, faults = self._all_sources(), RowFaults()
        given, labelled = self._read_splits(sources, faults)
        ood = {name: self._read_ood(name, files, faults) for name, files in self.ood.items()}
        faults.report()
        named = {name: _in_words([source.given for source in own]) for name, own in sources.items()}
        if self.label_column and not labelled:
            check_unlabelled(given["train"], named["train"])
        given = with_one_spelling(given)
        warn_of_joined_labels(given["train"])
        if self.ignore_row_order:
            given["train"] = in_fixed_order(given["train"])
        labels = {row.class_name for name, rows in given.items() if name != "calibration" for row in rows}
        outside_labels = out_of_scope_labels(labels - {*self._hidden_names()}, self.named_out_of_scope)
        outside = {}
        for name, rows in given.items():
            given[name], (_, outside[name]) = set_apart(rows, outside_labels)
            if outside[name] and not given[name]:
                raise UserError(
                    f"Every row of {named[name]} has an out_of_scope_label. Add rows of the classes to accept, or "
                    "give that file as --data.ood.NAME."
                )
        if "calibration" in given:
            classes = [*classes_of(given["train"]), *self._hidden_names()]
            given["calibration"] = rows_to_calibrate_on(given["calibration"], classes, outside_labels)
        corpus = own_corpus(
            given, named["train"], self.seed, self.holdout, tag_column=self.report_column, guard_is_known=False
        )
        if outside_labels:
            corpus = _with_out_of_scope(corpus, outside_labels, outside, self.seed)
        return replace(corpus, ood=ood | corpus.ood | ood)  # The user's own sets come first, and keep their names.

    def _hidden_names(self) -> Collection[str]:
        return () if isinstance(self.holdout, int) else self.holdout

    def _read_splits(
        self, sources: Mapping[str, Sequence[Source]], faults: RowFaults
    ) -> tuple[dict[str, list[Example]], bool]:
        """Return the rows of each split, and whether they have labels. The first training file decides that."""
        given: dict[str, list[Example]] = {name: [] for name in sources}
        reported = "test" if "test" in sources else "train"
        labelled, first = bool(self.label_column), sources["train"][0]
        for name, source in [(name, source) for name, own in sources.items() for source in own]:
            with source.open(self.options, _SPLIT_NAMES.get(name, [name])) as table:
                if source is first and name == "train" and len(table.columns) == 1 and self.label_column == "label":
                    labelled = False
                elif name == "train" and not labelled and self.label_column and len(table.columns) > 1:
                    raise UserError(f"{first.given} has only texts, unlike {table.source}. {_NAME_LABELS}")
                needs_labels = name != "calibration" or bool(self.holdout)
                if labelled and needs_labels:
                    remedy = _LABEL_CALIBRATION if name == "calibration" else _NAME_LABELS
                    label: str | None = table.column(str(self.label_column), remedy)
                else:  # Any labels of calibration rows show which of them are out of scope.
                    label = _optional_column(table, self.label_column) if name == "calibration" else None
                group = _optional_column(table, self.group_column, name == "train")
                tag = _optional_column(table, self.report_column, name == reported)
                given[name] += read_examples(table, label, group, tag, needs_labels=needs_labels, faults=faults)
        return given, labelled

    def _read_ood(self, name: str, files: Sequence[str], faults: RowFaults) -> Split:
        texts = []
        for file in files:
            with Source(file).open(self.options, [name, "test"]) as table:
                texts += [example.text for example in read_examples(table, faults=faults)]
        return Split(texts)

    def _all_sources(self) -> dict[str, list[Source]]:
        """Return the named sources. A data set in `train` adds its other splits, unless their labels are withheld."""
        sources = {name: list(map(Source, files)) for name, files in self.sources.items()}
        data_sets = [source for source in sources["train"] if "train" in source.splits]
        for name in ID_SPLITS:
            if name not in sources and (brought := [each for each in data_sets if self._brings(each, name)]):
                sources[name] = brought
        return sources

    def _brings(self, data_set: Source, name: str) -> bool:
        spellings = _SPLIT_NAMES.get(name, [name])
        if set(spellings).isdisjoint(data_set.splits):
            return False
        with data_set.open(self.options, spellings) as table:
            label = _optional_column(table, self.label_column)
            return not label or name == "calibration" or not all(is_blank(row.values[label]) for row in table)


def _in_words(files: Sequence[str]) -> str:
    return " and ".join(files) if len(files) <= 2 else f"{files[0]} and {len(files) - 1} more files"


def _with_out_of_scope(
    corpus: Corpus, labels: Sequence[str], rows: Mapping[str, Sequence[Example]], seed: int
) -> Corpus:
    """Add the out-of-scope `rows` of each given split. Those of a test file, or else a fifth, become an OOD set."""
    taught, held = in_fixed_order([*rows["train"], *rows.get("validation", ())]), []
    tested, copies, notes = rows.get("test", []), dict(corpus.origin.copies), []
    if "test" not in rows and not corpus.origin.too_few:
        held = a_fifth(taught, seed)
        tested = [held[row] for row in rows_not_seen((each.text for each in held), set())]
        if len(tested) < len(held):
            copies[OUT_OF_SCOPE] = len(held) - len(tested)
    if learnt := {row.key for row in taught} - {row.key for row in held}:
        notes.append(f"the guard learnt from {len(learnt)} out-of-scope example(s), labelled {', '.join(labels)}")
    if count := sum(row.key in learnt for row in tested):
        notes.append(f"{count} of {len(tested)} {OUT_OF_SCOPE} texts are also among those examples")
    origin = replace(
        corpus.origin, copies=copies, out_of_scope_labels=labels, out_of_scope_rows=taught, out_of_scope_held=held
    )
    ood = {OUT_OF_SCOPE: Split([row.text for row in tested])} if tested else {}
    return replace(corpus, ood=corpus.ood | ood, departures=corpus.departures + notes, origin=origin)


def _optional_column(table: Table, name: str | None, required: bool = False) -> str | None:
    return table.column(name) if name and (required or table.has_column(name)) else None
