"""A user's rows as the features, labels and groups that a kernel head is fitted to."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import torch
from torch.nn.functional import normalize

from lightning_ood.corpus.examples import Example
from lightning_ood.corpus.out_of_scope import lies_under, out_of_scope_labels
from lightning_ood.corpus.spellings import with_one_spelling
from lightning_ood.corpus.splits import Label
from lightning_ood.guard.data import NAMES, LabelledFeatures, keys_of
from lightning_ood.guard.plan import Plan
from lightning_ood.kernel import OUT_OF_SCOPE
from lightning_ood.scoring.views import Features

NEAR_COPY = 0.85  # The cosine of two texts' character n-grams from which they count as near-copies.


def positions_of(plan: Plan) -> dict[str, int]:
    """Map the name of each label to the number that a row with that label gets."""
    positions = {str(label): position for position, label in enumerate(plan.classes or [])}
    return positions | dict.fromkeys(plan.out_of_scope, OUT_OF_SCOPE)


def in_guards_terms(
    rows: Sequence[Example], plan: Plan, named: Collection[str] | None = None
) -> tuple[list[Example], list[str]]:
    """Return the rows with their labels as the guard spells them, and all the labels that mean out of scope.

    So `Track order` is the guard's `track_order`. And 7.0 or "7" is its 7, and TRUE its True, as a table may give them.

    Args:
        named: Out-of-scope labels beside the guard's own. Only these can turn one of its classes into one. An empty
            list says that every new label is a class.
    """
    all_are_classes = named is not None and not named
    classes, named = plan.classes or [], named or []
    known = [*classes, *plan.out_of_scope, *named]
    by_number, names = {_number_in(str(label)): label for label in reversed(known)}, set(map(str, known))

    def translated(label: Label | None) -> Label | None:
        if label is None or str(label) in names or (number := _number_in(str(label))) is None:
            return label
        return by_number.get(number, number if all(type(each) is int for each in classes) else label)

    rows = with_one_spelling({"rows": [row._replace(label=translated(row.label)) for row in rows]}, known)["rows"]
    class_names = set(map(str, classes))
    new_labels = set() if all_are_classes else {row.class_name for row in rows} - class_names
    outside = out_of_scope_labels(new_labels, [*plan.out_of_scope, *named] or None)
    return rows, sorted({*outside, *(name for name in class_names if lies_under(name, named))})


def _number_in(name: str) -> int | None:
    found = re.fullmatch(r"(0|-?[1-9]\d{0,17})([.,]0+)?", name)
    return int(found[1]) if found else {"true": 1, "false": 0}.get(name.casefold())


def encoded(
    entries: Mapping[str, Sequence[tuple[Example, int]]], plan: Plan, encode: Callable[[list[str]], Features]
) -> dict[str, LabelledFeatures]:
    """Encode each split's rows with their groups. Splits other than `train` read a text as `predict` will."""
    assert plan.reader
    read = {row.text: plan.reader.read(row.text) for split in entries.values() for row, _ in split}
    requests = {text: plan.reader.key_of(found) for text, found in read.items()}
    readings = {
        name: [
            (text, row, group)
            for row, group in split
            for found in [read[row.text]]
            for text in (found.whole if name == "train" else found.all)
        ]
        for name, split in entries.items()
    }
    # The training split comes first and keeps its copies, so that its features are one stretch and need no copying.
    texts = [text for text, *_ in readings["train"]]
    places = {text: place for place, text in enumerate(texts)}
    for text in (text for split in readings.values() for text, *_ in split if text not in places):
        places[text] = len(texts)
        texts.append(text)
    features, positions, splits = encode(texts), positions_of(plan), {}
    for name, split in readings.items():
        taken = slice(len(split)) if name == "train" else [places[text] for text, *_ in split]
        labels = [positions[row.class_name] for _, row, _ in split if row.class_name is not None]
        splits[name] = LabelledFeatures(
            features={view: values[taken] for view, values in features.items()},
            keys=keys_of([row.text for _, row, _ in split]),
            labels=torch.tensor(labels) if labels else None,
            groups=torch.tensor([group for *_, group in split]),
            requests=torch.tensor([requests[row.text] for _, row, _ in split]),
            scores=torch.full([len(split)], torch.nan),
            emphasis=torch.zeros(len(split)),
            is_sentence=torch.tensor([text not in read[row.text].whole for text, row, _ in split]),
        )
    return splits


def with_near_copies_grouped(splits: dict[str, LabelledFeatures], plan: Plan) -> dict[str, LabelledFeatures]:
    """Join the groups of texts that are spelt almost alike, so that one cannot vouch for the other when it is left out.

    A chain of them that covers a third of its class is that class's usual wording, and is not joined.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    train, validation = splits["train"], splits["validation"]
    assert train.groups is not None and train.labels is not None and validation.groups is not None
    texts = train.groups != NAMES
    groups, labels, spelling = train.groups[texts], train.labels[texts], train.features[plan.kernel_views[-1]][texts]
    alike = (normalize(spelling) @ normalize(spelling).T >= NEAR_COPY) & (labels[:, None] == labels)
    first, second = groups[alike.nonzero().T].int().numpy()  # With 64-bit indices, scipy 1.11 finds no components.
    size = int(groups.max()) + 1
    chains = torch.from_numpy(connected_components(coo_array((first >= 0, (first, second)), (size, size)))[1]).long()
    too_long = chains[groups][3 * chains[groups].bincount()[chains[groups]] > (labels + 1).bincount()[labels + 1]]
    joined = torch.where(torch.isin(chains, too_long), torch.arange(size), size + chains)
    return splits | {
        "train": replace(train, groups=torch.cat([joined[groups], train.groups[~texts]])),
        "validation": replace(validation, groups=joined[validation.groups]),
    }
