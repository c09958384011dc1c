"""Splits that are cut from a user's rows."""

from collections import Counter
from itertools import combinations
from random import Random

import pytest

from lightning_ood.catalogue import Corpus, Split
from lightning_ood.corpus.examples import MAX_CLASSES, Example, classes_of, with_classes
from lightning_ood.corpus.sampling import cut
from lightning_ood.errors import UserError

WANTED = ("validation", "calibration", "test")


def rows(labels):
    return [Example(f"row {row}", f"text {row}", label) for row, label in enumerate(labels)]


@pytest.mark.parametrize("seed", range(20))
def test_copies_and_groups_stay_together_and_every_class_is_trained_on(seed):
    random = Random(seed)
    examples = [
        Example(
            f"row {row}",
            random.choice(["Text {}", "text  {} ", "ＴＥＸＴ {}"]).format(random.randrange(600)),
            int(random.paretovariate(1)),
            random.choice([None, None, f"group {random.randrange(100)}"]),
        )
        for row in range(random.randrange(60, 400))
    ]
    splits = cut(examples, WANTED, seed, "mine")
    numbers = {name: [example.text.split()[1] for example in part] for name, part in splits.items()}
    groups = {name: {example.group for example in part} - {None} for name, part in splits.items()}
    for first, second in combinations(splits, 2):
        assert not set(numbers[first]) & set(numbers[second])
        assert not groups[first] & groups[second]
    assert all(len(set(numbers[name])) == len(numbers[name]) >= 2 for name in WANTED)
    assert set().union(*numbers.values()) == {example.text.split()[1] for example in examples}
    assert splits["train"] == [example for example in examples if example.text.split()[1] in numbers["train"]]
    assert {example.label for example in splits["train"]} == {example.label for example in examples}
    assert splits == cut(examples, WANTED, seed, "mine") != cut(examples, WANTED, seed + 1, "mine")


def test_splits_are_stratified():
    splits = cut(rows(["a"] * 700 + ["b"] * 200 + ["c"] * 100), WANTED, 0, "mine")
    assert {name: len(part) for name, part in splits.items()} == {
        "train": 600, "calibration": 150, "validation": 100, "test": 150
    }  # fmt: skip
    for part in splits.values():
        counts = Counter(example.label for example in part)
        assert [counts[label] for label in "abc"] == pytest.approx(
            [len(part) * share for share in (0.7, 0.2, 0.1)], abs=1
        )


def test_rare_classes_get_their_share_of_calibration():
    """Their texts are the hardest, so leaving them out would break the promise."""
    examples = rows(["common"] * 500 + [f"rare {row // 2}" for row in range(500)])
    rare = [sum(row.label != "common" for row in cut(examples, WANTED, seed, "")["calibration"]) for seed in range(20)]
    assert sum(rare) / 20 == pytest.approx(75, abs=3)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([Example("", "the same", "a")] * 50, r"50 row\(s\) with 1 different"),
        (rows(range(100)), r"100 class\(es\)"),
        ([row._replace(group="one") for row in rows("ab" * 50)], "smaller groups"),
    ],
)
def test_too_little_to_split(examples, message):
    with pytest.raises(UserError, match=f"mine: too few texts.*{message}"):
        cut(examples, WANTED, 0, "mine")


def test_the_limit_on_classes_names_the_row():
    assert len(classes_of(rows(range(MAX_CLASSES)))) == MAX_CLASSES
    with pytest.raises(UserError, match=f"row {MAX_CLASSES}: over 10,000 different labels"):
        classes_of(rows(range(MAX_CLASSES + 5)))


@pytest.mark.parametrize(
    ("written", "own", "labels"),
    [
        (["negative", "positive"], ["POSITIVE", "NEUTRAL", "NEGATIVE"], [2, 0]),
        (["0", "2"], ["LABEL_0", "LABEL_1", "LABEL_2"], [0, 2]),
        (["1", "2"], ["1", "2", "3"], [0, 1]),  # Names come before numbers.
    ],
)
def test_labels_meet_a_given_classifiers_classes(written, own, labels):
    split = Split(["a", "b"], [0, 1])
    corpus = with_classes(Corpus(classes=written, train=split, validation=split, test=split), own)
    assert (corpus.classes, corpus.test.labels) == (own, labels)


def test_labels_are_never_part_names_and_part_numbers():
    split = Split(["a", "b", "c"], [0, 1, 2])
    corpus = with_classes(Corpus(classes=["0", "1", "2"], train=split, validation=split, test=split), ["1", "2", "3"])
    assert corpus.test.labels == [0, 1, 2]


@pytest.mark.parametrize("seed", range(10))
def test_a_frequent_text_is_trained_on(seed):
    examples = [*rows("ab" * 20), *[Example("", "talk to an agent", "a")] * 5]
    made = cut(examples, ["validation", "calibration", "test"], seed, "a.csv")
    assert sum(row.text == "talk to an agent" for row in made["train"]) == 5
    assert cut(examples[:40] * 9, ["test"], seed, "a.csv")["test"]  # Where all are repeated, none is frequent.
