"""Rows that teach a guard what to reject, and the checks on the training data."""

import random
from statistics import fmean

import pandas as pd
import pytest

from lightning_ood import Guard
from lightning_ood.data import CustomData, ListData
from lightning_ood.encoders.ngrams import CharacterNgrams
from lightning_ood.errors import UserError
from tests.tiny import LABELS, NEW_INTENTS, TEST, TEXTS, TRUTH

SHUFFLED = random.Random(0).sample(NEW_INTENTS, len(NEW_INTENTS))


def fit(texts, labels, **more):
    return Guard.fit(texts, labels, backbone=CharacterNgrams(), **more)


def accepted(guard, texts):
    return fmean(each.accepted for each in guard.predict(texts))


def test_examples_get_their_like_rejected_and_are_no_class(quick_guard, tmp_path):
    examples, fresh = ([f"{text[:40]} pepperoni pizza" for text in part] for part in (TEST[::10], TEST[1::2]))
    taught = fit(TEXTS + examples, LABELS + ["oos", -1] * 10, out_of_scope_label=["oos", -1], store_texts=True)
    assert taught.classes == quick_guard.classes and taught.calibration_size == len(TEXTS)
    assert accepted(taught, examples) == 0 and accepted(taught, fresh) < 0.2 < 0.5 < accepted(quick_guard, fresh)
    taught.save(tmp_path)
    [verdict] = Guard.load(tmp_path).predict(examples[:1], neighbours=1, top_k=99)
    assert (verdict.neighbours[0].text, verdict.neighbours[0].label) == (examples[0], "-1")  # The first such label.
    assert sorted(each.label for each in verdict.candidates) == taught.classes


@pytest.mark.parametrize("by", ["fit", "update"])
def test_the_false_alarm_rate_holds(by):
    rows, rejected = list(zip(TEXTS, LABELS, strict=True)), []
    for seed in range(20):
        texts, labels = map(list, zip(*random.Random(seed).sample(rows, 350), strict=True))
        outside = random.Random(seed).sample(NEW_INTENTS, 30)
        if by == "fit":
            guard = fit(texts[:150] + outside, labels[:150] + ["x"] * 30, out_of_scope_label="x")
        else:
            guard = fit(texts[:150], labels[:150]).update(outside, ["x"] * 30, out_of_scope_label="x")
        rejected.append(fmean(not each.accepted for each in guard.predict(texts[150:], alpha=0.1)))
    assert fmean(rejected) == pytest.approx(0.1, abs=0.02)


def test_one_class_is_enough():
    own = [text for text, label in zip(TEXTS, LABELS, strict=True) if label == LABELS[0]]
    guard = fit(own[:30] + SHUFFLED[:20], ["yes"] * 30 + ["no"] * 20, out_of_scope_label="no")
    untaught = fit(own[:30], ["yes"] * 30, out_of_scope_label="no")
    assert guard.classes == untaught.classes == ["yes"] and accepted(guard, SHUFFLED[:20]) == 0
    assert accepted(guard, own[30:]) > 0.8 and accepted(guard, SHUFFLED[20:]) < accepted(untaught, SHUFFLED[20:])


def test_an_example_is_rejected_though_one_of_its_sentences_is_familiar():
    text = f"{NEW_INTENTS[0]} {TEXTS[1]}"
    assert accepted(fit(TEXTS, LABELS), [text]) == 1
    taught = fit([*TEXTS, text], [*LABELS, "x"], out_of_scope_label="x")
    for guard in (taught, fit(TEXTS, LABELS).update([text], ["x"], out_of_scope_label="x")):
        assert [each.accepted for each in guard.predict([text, TEXTS[1]])] == [False, True]


@pytest.mark.parametrize(("label", "named"), [("None", None), ("Other", "x")])
def test_a_label_that_may_be_a_real_class_is_pointed_out(caplog, label, named):
    assert label in fit(TEXTS[:60] + SHUFFLED[:5], LABELS[:60] + [label] * 5, out_of_scope_label=named).classes
    assert f"{label!r} looks like a label for out-of-scope texts" in caplog.text
    caplog.clear()
    fit(TEXTS[:60] + SHUFFLED[:5], LABELS[:60] + [label] * 5, out_of_scope_label=label)
    assert "looks like" not in caplog.text


@pytest.mark.parametrize(
    ("label", "named"),
    [
        *((label, None) for label in ("oos", "out_of_scope", "out_of_scope/other", "nlu_fallback", "Out of Scope")),
        ("AMAZON.FallbackIntent", "spam"),
        ("out_of_scope/other", "out_of_scope"),
        ("chitchat/weather", "chitchat"),
        ("Spam", "spam"),
    ],
)
def test_a_label_that_means_out_of_scope_needs_no_naming(label, named):
    texts, labels, outside = TEXTS[:100], LABELS[:100], SHUFFLED[:8]
    expected = fit(texts + outside, labels + ["x"] * 8, out_of_scope_label="x")
    fitted = fit(texts + outside, labels + [label] * 8, out_of_scope_label=named)
    assert fitted.classes == expected.classes and fitted.predict(TEST) == expected.predict(TEST)
    updated = fit(texts, labels, out_of_scope_label=named).update(outside, [label] * 8)
    assert updated.classes == expected.classes and accepted(fitted, outside) == accepted(updated, outside) == 0
    found = fit(texts, labels, out_of_scope_label=named).assess(outside, [label] * 8)
    assert (found.out_of_scope, found.unknown_labels) == (8, {})


def test_an_empty_list_makes_every_label_a_class():
    labels = [*LABELS[:60], *["oos"] * 5, *["oos/soon"] * 5]
    guard = fit(TEXTS[:60] + SHUFFLED[:10], labels, out_of_scope_label=[])
    assert guard.classes == guard.update(SHUFFLED[10:11], ["oos"]).classes == sorted(set(labels))
    assert "fallback" in guard.update(SHUFFLED[10:13], ["fallback"] * 3, out_of_scope_label=[]).classes
    assert guard.update(out_of_scope_label="oos").classes == sorted(set(LABELS[:60]))


def test_a_label_that_was_not_named_is_mentioned(caplog):
    fit(TEXTS[:60] + SHUFFLED[:6], LABELS[:60] + ["irrelevant", "x/y"] * 3, out_of_scope_label="x")
    assert "Rows labelled 'irrelevant' are taken as out of scope" in caplog.text


def test_lists_of_out_of_scope_rows_become_an_ood_set():
    texts, labels = TEXTS[:100] + SHUFFLED[:10], LABELS[:100] + ["oos"] * 10
    corpus = ListData(texts, labels).corpus
    assert corpus.classes == sorted(set(LABELS)) and corpus.ood["out_of_scope"].texts == SHUFFLED[:10]
    assert "oos" in ListData(texts, labels, out_of_scope_label=[]).classes


def test_a_file_needs_no_naming_either(tmp_path):
    rows = {"text": TEXTS[:100] + SHUFFLED[:10], "label": LABELS[:100] + ["out_of_scope/other", "oos"] * 5}
    pd.DataFrame(rows).to_csv(train := tmp_path / "train.csv")
    rows = {"text": TEST[:20] + SHUFFLED[10:30], "label": TRUTH[:10] + [""] * 10 + ["oos", "weather"] * 10}
    pd.DataFrame(rows).to_csv(calibration := tmp_path / "calibration.csv")
    corpus = CustomData(str(train), calibration=str(calibration)).corpus
    assert corpus.classes == sorted(set(LABELS)) and len(corpus.origin.out_of_scope_rows) == 10
    assert corpus.calibration.texts == TEST[:20]
    assert "oos" in CustomData(str(train), out_of_scope_label=[]).classes
    assert len(CustomData(str(train), holdout_classes=["oos"]).corpus.ood["holdout"]) == 5


@pytest.mark.parametrize(
    ("labels", "more", "message"),
    [(LABELS, {"reject_style": True}, "Only the default guard"), (["x"] * 600, {}, "rows with another label")],
)
def test_what_cannot_learn_from_them_is_refused(labels, more, message):
    with pytest.raises(UserError, match=message):
        fit(TEXTS, labels, out_of_scope_label="x", **more)


def test_a_text_under_two_labels_is_named_with_its_rows(caplog):
    other = next(label for label in LABELS if label != LABELS[3])
    texts, labels = [*TEXTS[:100], f"Hello, {TEXTS[3].upper()}"], [*LABELS[:100], other]
    [finding] = (each for each in fit(texts, labels).assess(texts, labels).findings if each.kind == "conflict")
    assert (finding.rows, finding.labels) == ([3, 100], sorted([LABELS[3], other]))
    assert f"has {LABELS[3]!r} (texts[3]) and {other!r} (texts[100])" in caplog.text


def test_rows_with_swapped_labels_are_found():
    draw, topics = random.Random(0), [set(" ".join(TEXTS[start::50]).lower().split()) for start in range(5)]
    words = [sorted(own.difference(*(other for other in topics if other is not own)))[:12] for own in topics]
    labels, swapped = [row % 5 for row in range(200)], set(draw.sample(range(200), 10))
    texts = [" ".join(draw.sample(words[label], 5)).replace(".", "").replace("?", "") for label in labels]
    labels = [(label + (row in swapped)) % 5 for row, label in enumerate(labels)]
    found = fit(texts, labels).assess(texts, labels).findings
    named = {each.rows[0]: each.labels for each in found if each.kind == "mislabelled"}
    assert len(named.keys() - swapped) <= 1 and len(swapped - named.keys()) <= 1
    assert all(named[row] == [str(labels[row]), str(row % 5)] for row in swapped & named.keys())


def test_one_class_under_two_names_is_found(quick_guard, caplog):
    labels = [f"{label}_2" if label == LABELS[0] and row % 2 else label for row, label in enumerate(LABELS)]
    overlaps = [each.labels for each in fit(TEXTS, labels).assess(TEXTS, labels).findings if each.kind == "overlap"]
    assert overlaps == [[LABELS[0], f"{LABELS[0]}_2"]] and "1 pair(s) of classes overlap" in caplog.text
    assert not [each for each in quick_guard.assess(TEXTS, LABELS).findings if each.kind == "overlap"]
