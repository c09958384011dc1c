"""`Guard.update`."""

import hashlib
import logging
import random
from dataclasses import replace
from hashlib import blake2b
from statistics import fmean

import numpy as np
import pytest
import torch

from lightning_ood import Guard, kernel
from lightning_ood.encoders.ngrams import CharacterNgrams
from lightning_ood.errors import UserError
from lightning_ood.guard import kernel_guard
from tests.tiny import CORPUS, LABELS, NEW_INTENTS, TEST, TEXTS, TRUTH

FIRST, SECOND = CORPUS.classes[:2]


def fit(texts, labels, **more):
    return Guard.fit(texts, labels, backbone=CharacterNgrams(), **more)


def of_class(label, texts=TEXTS, labels=LABELS):
    return [text for text, own in zip(texts, labels, strict=True) if own == label]


def without(label):
    return map(list, zip(*(row for row in zip(TEXTS, LABELS, strict=True) if row[1] != label), strict=True))


def answers(guard, texts):
    return [each.prediction if each.accepted else "fallback" for each in guard.predict(texts)]


@pytest.mark.parametrize("seed", range(4))
def test_any_correction_holds_even_against_similar_rows(quick_guard, seed):
    draw = random.Random(seed)
    texts = [*draw.sample(TEST, 4), *draw.sample(TEXTS, 3), f"{TEXTS[seed]} x", f"{TEST[seed]} {TEST[50]}"]
    labels = [draw.choice([*CORPUS.classes, "fallback"]) for _ in texts]
    before = quick_guard.predict(TEST)
    assert answers(quick_guard.update(texts, labels), texts) == labels
    assert quick_guard.predict(TEST) == before


def test_a_correction_holds_in_another_wrapping_and_through_later_updates(quick_guard, tmp_path):
    label = FIRST if LABELS[0] != FIRST else SECOND
    quick_guard.update([f"Hi, {TEXTS[0]} Thanks!"], [label]).save(tmp_path)
    later = Guard.load(tmp_path).update(TEST[:20], TRUTH[:20])
    assert answers(later, TEXTS[:1]) == [label]
    assert (later.parent, Guard.load(tmp_path).parent) == (Guard.load(tmp_path).fingerprint, quick_guard.fingerprint)
    assert quick_guard.parent is None and later.fingerprint != later.parent


def test_only_the_new_texts_are_encoded(quick_guard, monkeypatch):
    encoded, encode = set(), CharacterNgrams.encode
    monkeypatch.setattr(CharacterNgrams, "encode", lambda self, texts: encoded.update(texts) or encode(self, texts))
    quick_guard.update(["one text", "and another"], [FIRST, SECOND])
    assert encoded == {"one text", "and another"}


@pytest.mark.parametrize("exact", [False, True])
def test_corrections_do_not_calibrate(exact):
    guard = fit(TEXTS, LABELS, exact=exact)
    hardest = np.argsort([each.p_value for each in guard.predict(TEST)])[:40]
    updated = guard.update([TEST[row] for row in hardest], [TRUTH[row] for row in hardest])
    assert (updated.calibration_size, updated.guarantee) == (guard.calibration_size, guard.guarantee)


def test_a_calibration_text_that_is_learnt_is_still_scored_as_unseen():
    guard = fit(TEXTS, LABELS, calibration=TEST)
    hardest = int(np.argmax([each.ood_score for each in guard.predict(TEST)]))
    updated = guard.update([TEST[hardest]], [TRUTH[hardest]])
    assert updated._calibration.scores[-1] == pytest.approx(guard._calibration.scores[-1], abs=0.01)
    assert (updated.calibration_size, updated.guarantee) == (len(TEST), "approximate")
    assert guard.update([TEST[0]], ["x"], out_of_scope_label="x").calibration_size == len(TEST) - 1


def test_a_new_class_is_learnt_as_by_a_fresh_fit():
    (texts, labels), examples = without(FIRST), of_class(FIRST)[:5]
    labels = list(map(CORPUS.classes.index, labels))
    updated, fresh = fit(texts, labels).update(examples, [0] * 5), fit(texts + examples, labels + [0] * 5)
    assert (updated.classes, updated.calibration_size) == (fresh.classes, fresh.calibration_size)
    for ours, theirs in zip(updated.predict(TEST), fresh.predict(TEST), strict=True):
        assert ours.prediction == theirs.prediction and ours.ood_score == pytest.approx(theirs.ood_score, abs=1e-4)


def test_a_large_new_class_does_not_dominate_calibration():
    guard = fit(TEXTS[:100], LABELS[:100])
    assert guard.update(NEW_INTENTS, ["new"] * len(NEW_INTENTS)).calibration_size == 100 + 100 // len(guard.classes)


def test_nor_does_it_beside_other_new_rows():
    guard = fit(TEXTS[:100], LABELS[:100])
    templated = [f"please wrap {number} as a gift" for number in range(300)]
    updated = guard.update([*templated, *TEXTS[100:110]], ["gift"] * 300 + LABELS[100:110])
    assert updated.calibration_size == 110 and rejected(updated) < 0.1


def test_removing_a_class_equals_never_having_had_it():
    removed, fresh = fit(TEXTS, LABELS, store_texts=True).update(remove_classes=[FIRST]), fit(*without(FIRST))
    assert removed.classes == fresh.classes and answers(removed, TEST) == answers(fresh, TEST)
    assert sorted(removed._state.data.texts) == sorted(next(without(FIRST)))


def test_removing_a_class_takes_its_texts_out_of_a_given_calibration():
    removed = fit(TEXTS, LABELS, calibration=TEST).update(remove_classes=FIRST)
    assert removed.calibration_size == pytest.approx(len(TEST) - TRUTH.count(FIRST), abs=3)


def test_a_class_can_be_renamed_or_become_out_of_scope(quick_guard):
    renamed = quick_guard.update(of_class(FIRST), [7] * LABELS.count(FIRST))
    assert renamed.classes == [7, *CORPUS.classes[1:]] and renamed.calibration_size == len(TEXTS)
    refusing = quick_guard.update(out_of_scope_label=FIRST)
    assert FIRST not in refusing.classes
    own, forgetting = of_class(FIRST, TEST, TRUTH), quick_guard.update(remove_classes=FIRST)
    assert set(answers(refusing, of_class(FIRST))) == {"fallback"}
    assert answers(refusing, own).count("fallback") > 2 * answers(forgetting, own).count("fallback")
    assert refusing.update(remove_classes=[FIRST, "fallback"]).predict(TEST) == forgetting.predict(TEST)


def test_the_order_of_the_rows_changes_nothing(quick_guard):
    first, second = quick_guard.update(TEST[:30], TRUTH[:30]), quick_guard.update(TEST[29::-1], TRUTH[29::-1])
    assert first.predict(TEST) == second.predict(TEST)


def test_a_guard_can_outgrow_its_landmarks(monkeypatch):
    monkeypatch.setattr(kernel, "MAX_LANDMARKS", 400)
    monkeypatch.setattr(kernel_guard, "MAX_LANDMARKS", 400)
    guard = fit(TEXTS[:350], LABELS[:350], out_of_scope_label="fallback").update(TEXTS[350:], LABELS[350:])
    texts, labels = [TEST[0], NEW_INTENTS[0], TEXTS[0]], [SECOND, "fallback", SECOND]
    guard = guard.update(texts, labels)
    assert len(guard._scorer.head.landmarks) == 400 and answers(guard, texts) == labels
    assert guard.calibration_size == pytest.approx(600 / 4, abs=5)  # No class gives up more than a quarter.
    ours, fresh = (each.assess(TEST, TRUTH).accuracy for each in (guard, fit(TEXTS, LABELS)))
    assert ours == pytest.approx(fresh, abs=0.05)


def test_it_says_what_changed(quick_guard, caplog):
    caplog.set_level(logging.INFO, "lightning_ood")
    other = FIRST if LABELS[1] != FIRST else SECOND
    texts = [TEXTS[0], TEXTS[1], TEST[0], *NEW_INTENTS[:4]]
    quick_guard.update(texts, [LABELS[0], other, TRUTH[0], "fallback", "gift", "gift", "gift"])
    for part in ["1 known already", "1 with a corrected label", "1 of known classes", "1 out of scope", "3 of new"]:
        assert part in caplog.text
    assert "New class(es): 'gift'. Of 600 earlier texts" in caplog.text and "WARNING" not in caplog.text
    quick_guard.update(of_class(FIRST, TEST, TRUTH) + of_class(FIRST)[:35], [SECOND] * (TRUTH.count(FIRST) + 35))
    assert "earlier texts lose the right label" in caplog.text


def test_a_tuned_alpha_stays_with_a_warning(quick_guard, caplog):
    tuned = quick_guard.tune(TEST + NEW_INTENTS, TRUTH + ["fallback"] * 150, 0.6, confidence=None)
    assert tuned.update(TEST[:1], TRUTH[:1]).alpha == tuned.alpha > 0.05 and "Tune it again" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing to learn"),
        ({"texts": ["a"]}, "1 texts and 0 labels"),
        ({"texts": ["a", ""], "labels": ["b", "b"]}, r"texts\[1\]: the text is empty"),
        ({"remove_classes": "nope"}, "class to remove: 'nope'"),
        ({"remove_classes": CORPUS.classes}, "No class would be left"),
        ({"texts": ["a"], "labels": [FIRST], "remove_classes": [FIRST]}, "is to be removed"),
    ],
)
def test_mistakes_are_refused(quick_guard, arguments, message):
    with pytest.raises(UserError, match=message):
        quick_guard.update(**arguments)


def test_another_kind_of_guard_is_refused_with_the_way_forward(frozen_guard):
    with pytest.raises(UserError, match="leave out `reject_style`"):
        frozen_guard.update(TEST[:1], TRUTH[:1])


def rejected(guard):
    return fmean(not each.accepted for each in guard.predict(TEST))


@pytest.mark.parametrize("exact", [False, True])
def test_near_copies_do_not_vouch_for_calibration_texts(exact):
    guard = fit(TEXTS, LABELS, exact=exact)
    updated = guard.update([text[: len(text) // 2] + text[len(text) // 2 + 1 :] for text in TEXTS], LABELS)
    assert rejected(updated) == pytest.approx(rejected(guard), abs=0.04) and updated.guarantee == "approximate"


def test_a_large_guard_that_learns_its_hardest_calibration_texts_keeps_their_scores(monkeypatch, tmp_path):
    monkeypatch.setattr(kernel, "MAX_LANDMARKS", 300)
    monkeypatch.setattr(kernel_guard, "MAX_LANDMARKS", 300)
    guard = fit(TEXTS, LABELS)
    hardest = np.argsort([each.p_value for each in guard.predict(TEXTS)])[:40]
    guard.update([TEXTS[row] for row in hardest], [LABELS[row] for row in hardest]).save(tmp_path)
    updated = Guard.load(tmp_path).update(["one more"], [FIRST])
    assert updated.calibration_size == guard.calibration_size
    np.testing.assert_allclose(updated._calibration.scores[-10:], guard._calibration.scores[-10:], atol=1e-5)


def test_the_texts_of_a_removed_class_are_new_again(quick_guard):
    assert quick_guard.update(remove_classes=FIRST).assess(TEXTS, LABELS).trained_on == 600 - LABELS.count(FIRST)


def test_merging_classes_keeps_their_calibration_texts(quick_guard):
    merged = quick_guard.update(of_class(FIRST), [SECOND] * LABELS.count(FIRST))
    assert (merged.classes, merged.calibration_size) == (CORPUS.classes[1:], 600)


def test_the_same_texts_cannot_make_the_guarantee_exact_again():
    updated = fit(TEXTS, LABELS, calibration=TEST).update(NEW_INTENTS[:9], ["new"] * 9)
    with pytest.raises(UserError, match="nothing to calibrate on"):
        updated.recalibrate(TEST)


def test_a_class_that_becomes_out_of_scope_has_each_sentence_rejected():
    texts = [f"{one} {other}" for one, other in zip(NEW_INTENTS[:20], TEST, strict=False)]
    guard = fit(TEXTS + texts, LABELS + ["x"] * 20).update(out_of_scope_label="x")
    assert set(answers(guard, texts)) == {"fallback"}


def test_whole_numbers_are_the_same_labels_in_any_type():
    guard = fit(TEXTS, list(map(CORPUS.classes.index, LABELS))).update(TEST[:3], [1.0, "2", "77"])
    assert sorted(guard.classes) == [*range(10), 77]
    assert guard.assess(TEST[3:], [float(CORPUS.classes.index(label)) for label in TRUTH[3:]]).out_of_scope == 0
    assert guard.update(TEST[:2], [-1.0, "-1,0"], out_of_scope_label=-1).classes == guard.classes
    either = fit(TEXTS[:40], [label == FIRST for label in LABELS[:40]])
    assert either.update(TEST[:3], ["TRUE", 1, "false"]).classes == [False, True]


@pytest.mark.parametrize("label", ["fallback", SECOND])
def test_a_request_keeps_its_label_when_it_is_one_sentence_of_a_correction(quick_guard, label):
    request = next(text for text in of_class(FIRST) if "." not in text[:-1])
    texts = [f"{request} {NEW_INTENTS[0]}", request]
    assert answers(quick_guard.update(texts[:1], [label]), texts) == [label, FIRST]


def test_a_mistyped_or_tiny_class_is_pointed_out(quick_guard, caplog):
    quick_guard.update(TEST[:1], [FIRST[:-1]])
    assert f"Did you mean {FIRST!r}?" in caplog.text and "under three rows" in caplog.text


def test_a_guard_keeps_every_row_through_updates(monkeypatch, tmp_path):
    for module in (kernel, kernel_guard):
        monkeypatch.setattr(module, "MAX_LANDMARKS", 100)
    monkeypatch.setattr(CharacterNgrams, "encode", lambda _, texts: {"ngrams": torch.rand(len(texts), 4)})
    guard = fit([f"text {row}" for row in range(40_000)], [row % 2 for row in range(40_000)])
    guard.update(["one more"], [0]).save(tmp_path)
    assert sum(map(len, Guard.load(tmp_path).update(["and another"], [1])._state.data.splits.values())) == 40_002


def test_a_guard_that_was_saved_without_some_rows_is_not_updated(quick_guard, tmp_path):
    state = quick_guard._state
    Guard(state._replace(data=replace(state.data, rows_not_kept=7))).save(tmp_path)
    with pytest.raises(UserError, match="without 7 of its training rows"):
        Guard.load(tmp_path).update(TEST[:1], [SECOND])


@pytest.mark.parametrize(("step", "landmarks"), [(300, 4096), (30, 4096), (300, 200)])
def test_a_guard_that_began_with_ten_rows_calibrates_on_what_it_has_learnt_since(monkeypatch, step, landmarks):
    monkeypatch.setattr(kernel, "MAX_LANDMARKS", landmarks)
    guard = fit([f"It is about {label.replace('_', ' ')}." for label in CORPUS.classes], CORPUS.classes)
    for start in range(0, 300, step):
        guard = guard.update(TEXTS[start : start + step], LABELS[start : start + step])
    assert guard.calibration_size >= (50 if landmarks == 200 else 155) and guard.alpha == 0.05
    assert 0.01 < fmean(not each.accepted for each in guard.predict(TEXTS[300:] + TEST)) < 0.1


@pytest.mark.parametrize("command", ["fit", "update", "recalibrate"])
def test_a_text_is_not_hashed_again_for_each_of_its_parts(quick_guard, monkeypatch, command):
    def hashed(parts):
        sizes, text = [], " ".join(f"This is sentence {number} {'word ' * 150}." for number in range(parts))
        with monkeypatch.context() as patch:
            patch.setattr(hashlib, "blake2b", lambda data, **more: sizes.append(len(data)) or blake2b(data, **more))
            if command == "fit":
                fit([*TEXTS[:40], text], [*LABELS[:40], FIRST])
            else:
                getattr(quick_guard, command)(*[[text], [FIRST]][: 1 + (command == "update")])
        return sum(size > 1000 for size in sizes)

    assert 0 < hashed(40) == hashed(4)
