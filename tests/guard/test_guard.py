"""Fitting a guard from Python, and its verdicts."""

import copy
import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors
from transformers import AutoTokenizer, pipeline

from lightning_ood import Guard, Verdict
from lightning_ood.corpus.own import corpus_of
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.heads import LinearHead
from lightning_ood.texts import MAX_CHARACTERS
from tests import tiny
from tests.tiny import FRESH, LABELS, TEXTS


def features(folder, texts, pooling):
    return HuggingFaceEncoder(folder).values(texts, [pooling], Placement())[pooling].double().numpy()


def test_one_bad_row_never_stops_the_others(frozen_guard):
    odd = ["", " \n\t", None, float("nan"), pd.NA, 7, ["a"], b"a", "half \ud83d", "a" * (MAX_CHARACTERS + 1)]
    *refused, emoji, huge, plain = frozen_guard.predict([*odd, "😀🎉", "my order " * 120_000, FRESH[0]])
    assert refused == [Verdict(reason=reason) for reason in ["empty"] * 5 + ["not_text"] * 4 + ["too_long"]]
    assert [each.truncated for each in (emoji, huge, plain)] == [False, True, False]
    assert huge.ood_score == pytest.approx(frozen_guard.predict(["my order " * 31])[0].ood_score, abs=1e-4)
    assert not frozen_guard.predict(["my order " * 31])[0].truncated  # Exactly the 64 tokens that it reads.
    assert plain.p_value == frozen_guard.predict(FRESH[:1])[0].p_value
    assert 0 < emoji.p_value <= 1
    json.dumps([asdict(each) for each in (*refused, emoji, huge, plain)], allow_nan=False)
    assert frozen_guard.predict([]) == []


def test_a_text_that_makes_the_model_fail_is_rejected_alone(frozen_guard, tmp_path):
    frozen_guard.save(tmp_path)
    guard = Guard.load(tmp_path)
    encoder = guard._scorer.encoders["pre"]
    encoder.model.get_input_embeddings().weight.data[encoder.tokenizer.convert_tokens_to_ids("refund")] = float("nan")
    failed, other = guard.predict(["my refund", "my order"])
    assert (failed, other.p_value) == (Verdict(reason="model_failure"), frozen_guard.predict(["my order"])[0].p_value)


@pytest.mark.parametrize("texts", ["one text", {"text": "a"}, pd.DataFrame({"text": ["a"]}), None])
def test_what_is_no_list_of_texts_is_refused(frozen_guard, texts):
    with pytest.raises(UserError, match="takes a list"):
        frozen_guard.predict(texts)


def test_threads_get_the_serial_results(tuned_guard):
    batches = [[*FRESH[start : start + 7], "order " * 50 * start] for start in range(40)]
    serial = [tuned_guard.predict(batch) for batch in batches]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(tuned_guard.predict, batches * 3)) == serial * 3


def test_a_frozen_encoder_runs_once(backbone, monkeypatch):
    seen, forward = [], HuggingFaceEncoder.forward
    monkeypatch.setattr(
        HuggingFaceEncoder, "forward", lambda self, rows, *rest: seen.extend(rows) or forward(self, rows, *rest)
    )
    guard = Guard.fit(TEXTS, LABELS, backbone=backbone(), freeze_encoder=True, detector="five_views", store_texts=True)
    assert 0.95 * len(TEXTS) < len(seen) <= len(TEXTS)
    seen.clear()
    served = HuggingFaceEncoder.of_padded
    monkeypatch.setattr(
        HuggingFaceEncoder, "of_padded", lambda self, ids, *rest: seen.extend(ids) or served(self, ids, *rest)
    )
    guard.predict(FRESH[:1], neighbours=1)
    assert len(seen) == 1


def test_fitting_is_seeded_and_leaves_the_process_alone(tuned_guard, backbone, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    states = torch.get_rng_state().tolist(), random.getstate()
    with torch.no_grad():
        again, other = (
            Guard.fit(TEXTS, LABELS, backbone=backbone(), epochs=2, seed=seed, reject_style=True) for seed in (0, 1)
        )
    assert again.predict(FRESH) == tuned_guard.predict(FRESH) != other.predict(FRESH)
    assert (torch.get_rng_state().tolist(), random.getstate()) == states
    assert not list(tmp_path.iterdir())
    assert not capfd.readouterr().out


def test_calibration_texts_shape_nothing_but_the_p_values(backbone):
    first, second = (
        Guard.fit(TEXTS[:200], LABELS[:200], backbone=backbone(), epochs=1, calibration=texts)
        for texts in (FRESH[:30], [*FRESH[30:70], FRESH[30].upper(), *TEXTS[:200]])
    )
    assert (first.calibration_size, second.calibration_size) == (30, 40)
    one, two = first.predict(FRESH[70:]), second.predict(FRESH[70:])
    assert [(each.ood_score, each.confidence) for each in one] == [(each.ood_score, each.confidence) for each in two]
    assert [each.p_value for each in one] != [each.p_value for each in two]


def test_recalibrating_changes_only_the_p_values_of_a_new_guard(frozen_guard):
    before, train = frozen_guard.predict(FRESH[50:]), corpus_of(TEXTS, LABELS, None, None, seed=0).train.texts
    guard = frozen_guard.recalibrate([*FRESH[:50], *FRESH[:5], "", None, *train])
    held = np.array([each.ood_score for each in frozen_guard.predict(FRESH[:50])])
    after = guard.predict(FRESH[50:])
    assert [each.ood_score for each in after] == [each.ood_score for each in before]
    assert [each.p_value for each in after] == [(1 + sum(held >= each.ood_score)) / 51 for each in after]
    assert frozen_guard.predict(FRESH[50:]) == before
    with pytest.raises(UserError, match="nothing to calibrate on"):
        frozen_guard.recalibrate(train)


def test_neighbours_are_opt_in(frozen_guard, backbone):
    with pytest.raises(UserError, match="store_texts"):
        frozen_guard.predict(FRESH, neighbours=1)
    guard = Guard.fit(TEXTS, LABELS, backbone=backbone(), freeze_encoder=True, store_texts=True, reject_style=True)
    train = corpus_of(TEXTS, LABELS, None, None, seed=0).train.texts
    search = NearestNeighbors(n_neighbors=3, metric="cosine").fit(features(backbone(), train, "last_avg"))
    [distances], [rows] = search.kneighbors(features(backbone(), FRESH[:1], "last_avg"))
    [verdict] = guard.predict(FRESH[:1], neighbours=3)
    expected = [(train[row], LABELS[TEXTS.index(train[row])]) for row in rows]
    assert [(each.text, each.label) for each in verdict.neighbours] == expected
    assert [each.similarity for each in verdict.neighbours] == pytest.approx(1 - distances, abs=1e-5)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["refund", 3, 7], [3, 7, "refund"]),
        (["007", "7", "1.0"], ["007", "1.0", "7"]),
        (np.array([10, -1, 2]), [-1, 10, 2]),
        ([True, False, True], [False, True]),
        ([" a", "a ", "b"], ["a", "b"]),
        (["only"] * 3, ["only"]),
    ],
)
def test_labels_come_back_as_written(backbone, tmp_path, labels, classes):
    texts = [f"{word} " * 8 + text for text, word in zip(TEXTS, ["refund", "order", "address"] * 40, strict=False)]
    Guard.fit(texts, list(labels) * 40, backbone=backbone(), freeze_encoder=True).save(tmp_path)
    guard = Guard.load(tmp_path)
    assert json.dumps(guard.classes) == json.dumps(classes)
    expected = [label.strip() if isinstance(label, str) else label for label in labels]
    assert [each.prediction for each in guard.predict(texts[:3])] == expected


def test_without_labels_it_only_detects(backbone):
    guard = Guard.fit(pd.Series(TEXTS, index=range(7, 7 + len(TEXTS))), backbone=backbone(), detector="gnome")
    [verdict] = guard.predict(FRESH[:1])
    assert (guard.classes, verdict.prediction, verdict.confidence) == (None, None, None)
    assert 0 < verdict.p_value <= 1


def test_three_intents_of_ten_rows_and_a_class_of_one(backbone, caplog):
    guard = Guard.fit(TEXTS[:31], [*"abc" * 10, "rare"], backbone=backbone(), epochs=1, reject_style=True)
    assert guard.classes == ["a", "b", "c", "rare"]
    assert "rare (1)" in caplog.text
    assert "alpha must be at least 0.13" in caplog.text
    with pytest.raises(UserError, match="needs at least 19 calibration rows, and this guard has 7"):
        guard.predict(FRESH, alpha=0.05)
    assert guard.predict(FRESH) == guard.predict(FRESH, alpha=0.13)
    assert {each.accepted for each in guard.predict(FRESH, alpha=0.13)} == {True, False}


def test_related_calibration_texts_make_the_promise_approximate(backbone):
    guard = Guard.fit(TEXTS, backbone=backbone(), groups=[row // 3 for row in range(len(TEXTS))])
    assert (guard.guarantee, guard.recalibrate(FRESH).guarantee) == ("approximate", "exact")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": []}, "`texts` is empty"),
        ({"texts": ["a", " "]}, r"texts\[1\]: the text is empty"),
        ({"texts": ["the same"] * 50}, "1 different text"),
        ({"labels": LABELS[1:]}, "600 texts and 599 labels"),
        ({"labels": [*LABELS[1:], None]}, r"labels\[599\]: the row has no label"),
        ({"labels": [["a", "b"], *LABELS[1:]]}, r"labels\[0\]: .* cannot be a label"),
        ({"detector": "msp"}, "only detects"),
        ({"detector": "gnom"}, "Did you mean 'gnome'"),
        ({"labels": LABELS, "detector": "mc_dropout+passes2"}, "cannot use"),
        ({"labels": LABELS, "epochs": 0}, "freeze_encoder"),
        ({"calibration": TEXTS[:50]}, "Every calibration text"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_mistakes(backbone, arguments, message):
    with pytest.raises(UserError, match=message):
        Guard.fit(**{"texts": TEXTS, "backbone": backbone()} | arguments)


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert"])
def test_a_given_classifier_keeps_its_predictions(backbone, tmp_path, kind):
    tiny.save_classifier(tmp_path / "model", backbone(kind), ["NO", "MAYBE", "YES"])
    expected = pipeline("text-classification", str(tmp_path / "model"), device="cpu")(FRESH)
    assert len({each["label"] for each in expected}) > 1
    unverified = Guard.fit(TEXTS, [0, 2] * 300, classifier=tmp_path / "model", backbone=backbone(kind))
    verified = Guard.fit(TEXTS, classifier=tmp_path / "model", calibration=FRESH)
    for name, guard in {"unverified": unverified, "exact": verified}.items():
        guard.save(tmp_path / name)
        loaded = Guard.load(tmp_path / name)
        assert (loaded.guarantee, loaded.classes) == (name, ["NO", "MAYBE", "YES"])
        verdicts = loaded.predict(FRESH)
        assert [each.prediction for each in verdicts] == [each["label"] for each in expected]
        assert [each.confidence for each in verdicts] == pytest.approx([each["score"] for each in expected], abs=1e-5)
    assert [len(list((tmp_path / name).rglob("model.safetensors"))) for name in ("unverified", "exact")] == [2, 1]


def test_what_is_no_classifier_of_these_labels_is_refused(backbone, tmp_path):
    with pytest.raises(UserError, match="no trained classification head"):
        Guard.fit(TEXTS, classifier=backbone())
    tiny.save_classifier(tmp_path / "many", backbone(), ["a", "b"], problem_type="multi_label_classification")
    with pytest.raises(UserError, match="does not choose one class"):
        Guard.fit(TEXTS, classifier=tmp_path / "many")
    tiny.save_classifier(tmp_path / "two", backbone(), ["a", "b"])
    with pytest.raises(UserError, match=r"does not fit the classifier.*Choose from: a, b"):
        Guard.fit(TEXTS, LABELS, classifier=tmp_path / "two")


@pytest.mark.parametrize("present", [[0, 1, 2, 3], [1, 3]])
def test_the_linear_head_is_a_logistic_regression(present):
    draw = np.random.default_rng(0)
    labels = np.array(present * 100)
    rows = (np.eye(6)[labels] + draw.normal(size=(len(labels), 6))) * [1, 10, 100, 1, 1, 1] + 50
    data = torch.tensor(rows).float(), torch.tensor(labels)
    linear = LinearHead(6, 4).fit(data, data)  # Its own rows choose the weakest penalty.
    standard = (rows - rows.mean(0)) / rows.std(0)
    expected = LogisticRegression(C=1e6).fit(standard, labels).predict_proba(standard)
    assert linear(data[0]).softmax(1)[:, present].detach().numpy() == pytest.approx(expected, abs=0.01)


def test_copies_count_once_in_drift(frozen_guard):
    odd = min(zip((each.p_value for each in frozen_guard.predict(FRESH)), FRESH, strict=True))[1]
    plain, repeated = frozen_guard.drift(FRESH), frozen_guard.drift([*FRESH, *[odd.upper()] * 300, "", ""])
    assert repeated == replace(plain, copies=300, unscored=2)


@pytest.mark.parametrize("option", ["exact", "reject_style"])
def test_many_classes_of_one_text_make_the_guarantee_approximate(backbone, option):
    def guarantee(alone):
        labels = [f"rare {row}" if row < alone else label for row, label in enumerate(LABELS)]
        return Guard.fit(TEXTS, labels, backbone=backbone(), freeze_encoder=True, **{option: True}).guarantee

    assert [guarantee(6), guarantee(7)] == ["exact", "approximate"]  # 1% of 600


def test_the_same_texts_do_not_lift_a_doubt(backbone):
    guard = Guard.fit(TEXTS, backbone=backbone(), groups=[row // 3 for row in range(len(TEXTS))])
    assert guard.guarantee == "approximate"
    with pytest.raises(UserError, match="Give fresh texts"):
        guard.recalibrate(TEXTS)
    assert guard.recalibrate(FRESH).guarantee == "exact"


def test_a_text_that_the_model_cannot_batch_stops_no_other(backbone):
    guard, texts = Guard.fit(TEXTS[:100], backbone=backbone("bart")), [*FRESH[:4], "price <s>20</s> 10"]
    alone = [guard.predict([text])[0].ood_score for text in texts]
    assert [each.ood_score for each in guard.predict(texts)] == pytest.approx(alone, rel=1e-3)


def test_an_endless_word_is_read_only_in_part(frozen_guard):
    verdicts = frozen_guard.predict(["a" * 65_536, "a" * 1_000_000])
    assert [each.truncated for each in verdicts] == [False, True]
    [encoder] = set(frozen_guard._scorer.encoders.values())
    assert len(encoder._kept_part("a" * 1_000_000)) == 65_536


def test_a_given_classifier_reads_as_far_as_its_tokenizer_says(backbone, tmp_path):
    tiny.save_classifier(tmp_path, backbone(), ["a", "b", "c"])
    AutoTokenizer.from_pretrained(tmp_path, model_max_length=8).save_pretrained(tmp_path)
    expected = pipeline("text-classification", str(tmp_path), device="cpu")(FRESH, truncation=True)
    verdicts = Guard.fit(TEXTS, classifier=tmp_path).predict(FRESH)
    assert [each.prediction for each in verdicts] == [each["label"] for each in expected]


def test_unreadable_training_texts_make_no_unknown_script_familiar(backbone, caplog):
    emoji = [*"👍🙏😊🙂👌🎉😀🔥💯✅🚚📦"]
    guard = Guard.fit([*TEXTS, *emoji], backbone=backbone())
    assert "The tokenizer knows no part of" in caplog.text
    assert not any(each.accepted for each in guard.predict(["🦄", "ሰላም"]))
    with pytest.raises(UserError, match="any training text of the class 'thanks'"):
        Guard.fit(
            [*TEXTS, *emoji], LABELS + ["thanks"] * 12, backbone=backbone(), freeze_encoder=True, reject_style=True
        )


def test_a_copy_is_the_same_object(frozen_guard):
    assert copy.deepcopy(frozen_guard) is copy.copy(frozen_guard) is frozen_guard
