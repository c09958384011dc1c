"""The default guard for a user's own data."""

import logging
import random
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch

from lightning_ood import Guard
from lightning_ood.encoders.ngrams import CharacterNgrams
from lightning_ood.errors import UserError
from lightning_ood.guard import choosing, fitting
from lightning_ood.guard.building import build_guard
from lightning_ood.guard.class_names import names_fit_classes
from lightning_ood.guard.data import LeftOut
from tests import tiny
from tests.encoders.test_own_encoder import Trigrams
from tests.tiny import FRESH, LABELS, TEXTS

PREAMBLE = "This message is meant only for its addressee. Tell the sender if it is not for you. " * 12


@pytest.fixture
def frozen(backbone):
    return lambda texts, labels, **more: Guard.fit(texts, labels, backbone=backbone(), freeze_encoder=True, **more)


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "lightning_ood")
    return caplog


def scores(guard, texts=FRESH):
    return [each.ood_score for each in guard.predict(texts)]


def test_every_row_trains_and_calibrates(kernel_guard):
    assert (kernel_guard.calibration_size, kernel_guard.guarantee) == (len(TEXTS), "approximate")
    verdicts = kernel_guard.predict(TEXTS)
    assert fmean(each.prediction == label for each, label in zip(verdicts, LABELS, strict=True)) > 0.98
    assert all(each.accepted for each in verdicts)
    assert {each.reason for each in kernel_guard.predict([*FRESH, "zxq vvk"], alpha=0.3)} == {None, "unfamiliar:kernel"}


@pytest.mark.parametrize("more", [{"freeze_encoder": True}, {"freeze_encoder": True, "exact": True}, {"epochs": 1}])
def test_the_order_of_the_rows_changes_nothing(backbone, more):
    rows = list(zip(TEXTS[:150], LABELS[:150], strict=True))
    first, second = (
        Guard.fit(*zip(*each, strict=True), backbone=backbone(), **more)
        for each in (rows, random.Random(0).sample(rows, len(rows)))
    )
    assert first.predict(FRESH) == second.predict(FRESH)


def test_sentences_are_read_only_if_the_whole_text_is_not_clearly_familiar(quick_guard, monkeypatch):
    encoded, encode = [], CharacterNgrams.encode
    monkeypatch.setattr(CharacterNgrams, "encode", lambda self, texts: encoded.extend(texts) or encode(self, texts))
    quick_guard.predict([next(text for text in TEXTS if ". " in text)])
    assert len(set(encoded)) == 1
    [alone, wrapped] = quick_guard.predict([FRESH[0], f"Zyx qwv jkk zzz xqx vwv jjq kzk qqv wxz. {FRESH[0]}"])
    assert wrapped.ood_score == alone.ood_score


def test_calibration_texts_are_scored_as_predict_scores_them(quick_guard):
    pairs = [f"{one} {other}" for one, other in zip(FRESH, tiny.NEW_INTENTS, strict=False)] + FRESH
    given = Guard.fit(TEXTS, LABELS, backbone=CharacterNgrams(), calibration=pairs)
    for guard in (given, quick_guard.recalibrate(pairs).update(out_of_scope_label="other")):
        np.testing.assert_allclose(guard._calibration.scores, sorted(scores(guard, pairs)), atol=1e-4)


def test_copies_count_once(frozen):
    plain, repeated = (
        frozen(TEXTS[:90], LABELS[:90]),
        frozen(TEXTS[:90] + TEXTS[:9] * 30, LABELS[:90] + LABELS[:9] * 30),
    )
    assert plain.predict(FRESH) == repeated.predict(FRESH)


def test_three_examples_of_two_classes_give_verdicts_at_the_nearest_rate(frozen):
    guard = frozen(TEXTS[:6], [*"aaabbb"])
    assert guard.predict(FRESH) == guard.predict(FRESH, alpha=0.15)  # The least p-value is 1/7.
    assert guard.false_alarm_interval() == guard.false_alarm_interval(0.15)
    with pytest.raises(UserError, match="needs at least 19 calibration rows"):
        guard.predict(FRESH, alpha=0.05)


@pytest.mark.parametrize("exact", [False, True])
def test_the_share_of_fresh_familiar_texts_that_is_rejected(exact):
    rows, rejected = list(zip(TEXTS, LABELS, strict=True)), []
    for seed in range(30):
        random.Random(seed).shuffle(rows)
        guard = Guard.fit(*zip(*rows[:100], strict=True), backbone=Trigrams(64), exact=exact)
        rejected += [not each.accepted for each in guard.predict([text for text, _ in rows[100:300]], alpha=0.2)]
    assert guard.guarantee == ("exact" if exact else "approximate")
    assert 0.15 < fmean(rejected) < 0.23


@pytest.mark.parametrize("kind", ["wrapped", "near", "grouped"])
def test_related_rows_cannot_vouch_for_each_other(frozen, kind):
    """Each text has a twin. If it stayed in, calibration would take fresh texts for far more familiar than they are."""
    twin = {"wrapped": "Hi, {} Thanks", "near": "{} ok", "grouped": "{0:.25}"}[kind]
    groups = [*range(200)] * 2 if kind == "grouped" else None
    guard = frozen([*TEXTS[:200], *map(twin.format, TEXTS[:200])], LABELS[:200] * 2, groups=groups)
    assert fmean(not each.accepted for each in guard.predict(TEXTS[200:], alpha=0.1)) < 0.2


def test_given_calibration_texts_make_it_exact_and_shape_nothing_else(frozen, kernel_guard):
    guard = frozen(TEXTS, LABELS, calibration=[*FRESH[:50], *TEXTS[:5], FRESH[0].upper()])
    assert (guard.calibration_size, guard.guarantee, scores(guard)) == (50, "exact", scores(kernel_guard))
    held = np.array(scores(guard, FRESH[:50]))
    verdicts = guard.predict(FRESH[50:])
    assert [each.p_value for each in verdicts] == [(1 + sum(held >= each.ood_score)) / 51 for each in verdicts]
    assert kernel_guard.recalibrate([*FRESH[:50], *TEXTS]).predict(FRESH[50:]) == verdicts


@pytest.mark.parametrize("more", [{"freeze_encoder": True}, {"epochs": 1}])
def test_large_data_is_held_out_from_and_the_guard_stops_growing(backbone, monkeypatch, more):
    for module in ("kernel", "guard.kernel_guard"):
        monkeypatch.setattr(f"lightning_ood.{module}.MAX_LANDMARKS", 128)
    guard = Guard.fit(TEXTS, LABELS, backbone=backbone(), **more)
    assert (guard.guarantee, guard.calibration_size, len(guard._scorer.head.landmarks)) == ("exact", 100, 128)
    assert fmean(each.accepted for each in guard.predict(FRESH)) > 0.8


def test_it_is_saved_loaded_and_built_again(frozen, tmp_path):
    first = frozen([PREAMBLE + text for text in TEXTS[:100]], LABELS[:100], store_texts=True)
    for guard in (first, first.recalibrate([f"{one} {other}" for one, other in zip(FRESH, FRESH[50:], strict=False)])):
        guard.save(tmp_path)
        scorer, _, data = (loaded := Guard.load(tmp_path))._state
        again = Guard(build_guard(scorer.plan, scorer.encoders, data, scorer.placement))
        texts = [PREAMBLE + text for text in TEXTS[95:130]]
        verdicts = guard.predict(texts, neighbours=1, top_k=2)
        assert loaded.predict(texts, neighbours=1, top_k=2) == again.predict(texts, neighbours=1, top_k=2) == verdicts
        assert [(each.text, each.label) for each in verdicts[0].neighbours] == [(texts[0], LABELS[95])]


@pytest.mark.parametrize("kind", ["kernel_guard", "frozen_guard"])
def test_candidates(kind, request):
    guard = request.getfixturevalue(kind)
    [plain], [three, empty], [every] = (
        guard.predict(*given[:1], top_k=given[1]) for given in [(FRESH[:1], 0), ([FRESH[0], ""], 3), (FRESH[:1], 99)]
    )
    assert plain.candidates is empty.candidates is None
    assert three.candidates == every.candidates[:3]
    assert (three.candidates[0].label, three.candidates[0].probability) == (plain.prediction, plain.confidence)
    probabilities = [each.probability for each in every.candidates]
    assert (probabilities, sum(probabilities)) == (sorted(probabilities, reverse=True), pytest.approx(1))
    assert sorted(each.label for each in every.candidates) == guard.classes
    with pytest.raises(UserError, match="top_k is -1"):
        guard.predict(FRESH, top_k=-1)


@pytest.mark.parametrize("wrapping", ["{} !!!", "Hi, {} Thanks!", "Dear team,\n\n{}\n\nBest regards,\nKim\nAccounts"])
def test_the_wrapping_changes_no_verdict_unless_style_is_to_be_rejected(kernel_guard, frozen_guard, wrapping):
    wrapped = list(map(wrapping.format, FRESH))
    assert np.median(abs(np.array(scores(kernel_guard, wrapped)) - scores(kernel_guard))) < 1e-5
    assert np.median(abs(np.array(scores(frozen_guard, wrapped)) - scores(frozen_guard))) > 0.1


@pytest.mark.parametrize("in_training", [False, True])
def test_a_request_counts_after_more_tokens_than_the_model_reads(frozen, in_training):
    guard = frozen([PREAMBLE * in_training + text for text in TEXTS[:100]], LABELS[:100])
    verdicts = guard.predict([PREAMBLE + text for text in TEXTS[:100]])
    assert (
        fmean(each.prediction == label and each.accepted for each, label in zip(verdicts, LABELS, strict=False)) > 0.95
    )


def test_odd_values_stop_no_other_text(kernel_guard):
    verdicts = kernel_guard.predict(["", None, 7, "half \ud83d", "...", "my order. " * 20_000, FRESH[0]])
    assert [each.reason for each in verdicts[:4]] == ["empty", "empty", "not_text", "not_text"]
    assert [each.truncated for each in verdicts[4:]] == [False, True, False]
    assert verdicts[-1].ood_score == pytest.approx(scores(kernel_guard)[0], abs=1e-5)


def test_class_names_are_rows_only_if_they_describe_their_classes():
    words = ["parcel", "refund", "password", "invoice"]
    texts = [f"{word} {other}" for word in words for other in ("now", "please", "today")]

    def landmarks(names):
        labels = [name for name in names for _ in range(3)]
        return len(Guard.fit(texts, labels, backbone=Trigrams(256))._scorer.head.landmarks)

    assert landmarks([f"ASK_{word.upper()}" for word in words]) == 16
    assert landmarks(range(4)) == landmarks(f"LABEL_{number}" for number in range(4)) == landmarks(words[::-1]) == 12
    assert not names_fit_classes(torch.ones(2, 2), torch.arange(2), torch.eye(2), torch.arange(2))


def test_the_data_decides_whether_to_fine_tune(backbone, said, monkeypatch, kernel_guard):
    with monkeypatch.context() as patch:
        patch.setattr(fitting.ModelSettings, "fine_tune", None)
        Guard.fit(TEXTS[:340], LABELS[:340], backbone=backbone())
    assert "pays from about 350 texts for 10 classes. There are 340 texts, so the encoder stays as it is" in said.text
    guard = Guard.fit(TEXTS, LABELS, backbone=backbone())
    assert "The guard uses the fine-tuned encoder" in said.text
    assert guard.calibration_size == 160  # The rows that fine-tuning never trained on.
    assert len(guard._scorer.head.landmarks) >= len(TEXTS)
    assert scores(guard) != scores(kernel_guard)


@pytest.mark.parametrize(("mended", "broken", "kept"), [(0, 0, True), (4, 6, True), (0, 2, False), (3, 9, False)])
def test_fine_tuning_is_undone_if_it_clearly_did_harm(kernel_guard, mended, broken, kept):
    def having(right):
        size = len(right)
        left_out = LeftOut(torch.arange(size), torch.ones(size), torch.tensor(right).float(), torch.ones(size))
        return kernel_guard._state._replace(data=replace(kernel_guard._state.data, left_out=left_out))

    before, after = having([False] * mended + [True] * broken), having([True] * mended + [False] * broken)
    assert choosing.better_guard(before, after) is (after if kept else before)


def test_an_encoder_that_cannot_read_the_texts_is_refused(frozen):
    with pytest.raises(UserError, match=r"cannot read 100% of the training text.*multilingual"):
        frozen([f"посылка{number} где" for number in range(20)], [0, 1] * 10)


@pytest.mark.slow
def test_the_default_encoder_gives_way_to_one_that_reads_the_script(said):
    """The Thai texts are model-written: three about a parcel, and three about a password."""
    parcel, password = ["พัสดุของฉันอยู่ที่ไหน", "ติดตามพัสดุ", "พัสดุยังไม่มา"], ["ฉันลืมรหัสผ่าน", "เปลี่ยนรหัสผ่าน", "รหัสผ่านใช้ไม่ได้"]
    guard = Guard.fit(parcel + password, [0, 0, 0, 1, 1, 1])
    assert "Using `multilingual`" in said.text
    assert [each.prediction for each in guard.predict(["Where is my parcel?", "I forgot my password"])] == [0, 1]


@pytest.mark.slow
def test_typos_and_refusals_with_the_real_encoder():
    """Many refusals still pass for the request that they refuse. The remedy is a class of refusals."""
    guard = Guard.fit(TEXTS, LABELS, freeze_encoder=True)
    test = tiny.CORPUS.test.texts
    typos = [text[:9] + text[10] + text[9] + text[11:] for text in test]
    plain, mistyped = (fmean(not each.accepted for each in guard.predict(texts)) for texts in (test, typos))
    assert mistyped <= plain + 0.1
    refusals = [
        "Do not cancel my order",
        "Please don't change my address",
        "I don't want to return it",
        "Never cancel it",
    ]
    refusals += ["I do not want a refund", "Don't send me a new password", "No need to cancel anything"]
    taught = Guard.fit([*TEXTS, *refusals], [*LABELS, *["no_action"] * len(refusals)], freeze_encoder=True)
    new = ["Please do not cancel the order", "Don't change the address", "I do not want to return this"]
    assert [each.prediction for each in taught.predict(new)] == ["no_action"] * 3
    assert fmean(each.prediction == "no_action" for each in taught.predict(test)) < 0.03
    refusing = guard.update(refusals, ["x"] * len(refusals), out_of_scope_label="x")
    assert not any(each.accepted for each in refusing.predict(new))
    assert fmean(not each.accepted for each in refusing.predict(test)) <= plain + 0.03


def test_a_few_wrong_labels_do_not_turn_a_request_into_boilerplate():
    texts = [f"{ask} The number is {number}." for number in range(40) for ask in ("Cancel it now.", "Where is it?")]
    guard = Guard.fit(texts, [1, 0, *[0, 1] * 39], backbone=Trigrams(256))
    assert not guard._scorer.plan.reader.boilerplate


def test_a_group_that_holds_most_of_a_class_is_dissolved(backbone, caplog):
    plain = Guard.fit(TEXTS, LABELS, backbone=backbone(), freeze_encoder=True)
    assert Guard.fit(TEXTS, LABELS, backbone=backbone(), groups=LABELS).predict(FRESH) == plain.predict(FRESH)
    assert "In 10 class(es) one group" in caplog.text


def test_training_texts_in_another_wrapping_are_not_fresh(frozen, kernel_guard):
    wrapped = [f"Hello, {text} Thanks!" for text in TEXTS[:100]]
    assert kernel_guard.recalibrate([*wrapped, *FRESH[:30]]).calibration_size == 30
    assert frozen(TEXTS[:100], LABELS[:100], calibration=[*wrapped, *FRESH[:30]]).calibration_size == 30
