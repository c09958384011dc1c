"""One label in several spellings."""

import pandas as pd
import pytest

from lightning_ood import Guard
from lightning_ood.corpus.examples import Example
from lightning_ood.corpus.spellings import with_one_spelling
from lightning_ood.data import CustomData, ListData
from lightning_ood.encoders.ngrams import CharacterNgrams
from lightning_ood.report.assessment import assessment_report, summary
from lightning_ood.report.page import write_page
from tests.tiny import LABELS, TEST, TEXTS, TRUTH

SPELLINGS = [str.capitalize, str.upper, lambda label: label.replace("_", " "), lambda label: label.replace("_", "-")]


def respelt(labels):
    """Every third label is spelt in another way."""
    return [label if row % 3 else SPELLINGS[row % 4](label) for row, label in enumerate(labels)]


def test_fitting_takes_the_commonest_spelling(quick_guard, tmp_path):
    guard = Guard.fit(TEXTS, respelt(LABELS), backbone=CharacterNgrams())
    assert guard.classes == quick_guard.classes and guard.predict(TEST) == quick_guard.predict(TEST)
    pd.DataFrame({"text": TEXTS, "label": respelt(LABELS)}).to_csv(file := tmp_path / "train.csv")
    assert CustomData(str(file)).classes == ListData(TEXTS, respelt(LABELS)).classes == quick_guard.classes


def test_updating_and_assessing_take_the_guards_spelling(quick_guard):
    updated, expected = (quick_guard.update(TEST[:30], labels[:30]) for labels in (respelt(TRUTH), TRUTH))
    assert updated.classes == quick_guard.classes and updated.predict(TEST) == expected.predict(TEST)
    assert quick_guard.assess(TEST, respelt(TRUTH)) == quick_guard.assess(TEST, TRUTH)


@pytest.mark.parametrize(
    "labels",
    [
        ["A", "A-", "A+"],
        ["1-2", "12", "1_2"],
        ["1", "-1", "01"],
        ["c", "c#", "c++"],
        ["score_1", "score_-1"],
        ["A grade", "A- grade"],
    ],
)
def test_labels_that_differ_in_more_than_spelling_stay_apart(labels):
    rows = [Example("", "", label) for label in labels]
    assert with_one_spelling({"train": rows}) == {"train": rows}


@pytest.mark.parametrize("label", ["tier_1", "100_night_trial", "ऑर्डर_की_स्थिति"])
def test_words_may_be_numbers_and_in_any_script(label):
    [row] = with_one_spelling({"new": [Example("", "", label.replace("_", " ").upper())]}, known=[label])["new"]
    assert row.label == label


def test_classes_that_a_guard_already_tells_apart_stay_apart():
    rows = [Example("", "", label) for label in ("CO", "Co")]
    assert with_one_spelling({"new": rows}, known=["Co", "CO"]) == {"new": rows}


def test_the_page_names_the_labels_that_it_counts_as_out_of_scope(quick_guard, tmp_path):
    labels = ["trak_order"] * 3 + ["fallback"] + TRUTH[4:]
    found = quick_guard.assess(TEST, labels)
    assert (found.out_of_scope, found.unknown_labels) == (4, {"trak_order": 3})
    rows = [Example("", text, label) for text, label in zip(TEST, labels, strict=True)]
    write_page(assessment_report("", found, rows, None, None, []), page := tmp_path / "page.html")
    for shown in (summary(found), page.read_text(encoding="utf-8")):
        assert "because the guard does not know their labels: trak_order (3)." in shown
