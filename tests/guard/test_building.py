"""A guard is built from encoders and labelled features, and keeps what it takes to be built again."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lightning_ood import Guard
from lightning_ood.corpus.own import corpus_of
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.guard.building import build_guard
from lightning_ood.scoring.views import View
from lightning_ood.texts import copy_key
from tests.tiny import FRESH, LABELS, TEXTS


def rebuilt(guard, monkeypatch, **changes):
    scorer, _, data = guard._state
    with monkeypatch.context() as patch:
        patch.setattr(HuggingFaceEncoder, "values", None)  # Nothing may be encoded.
        return Guard(build_guard(scorer.plan, scorer.encoders, replace(data, **changes), scorer.placement))


def saved_and_loaded(guard, folder):
    guard.save(folder)
    return Guard.load(folder)


@pytest.mark.parametrize("kind", ["frozen_guard", "tuned_guard"])
@pytest.mark.slow
def test_a_saved_guard_is_built_again_without_its_texts(kind, request, tmp_path, monkeypatch):
    guard = request.getfixturevalue(kind)
    assert rebuilt(saved_and_loaded(guard, tmp_path), monkeypatch).predict(FRESH) == guard.predict(FRESH)
    assert not any(TEXTS[0].encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.slow
def test_so_is_the_guard_of_a_run(finished, monkeypatch):
    guard = Guard.load(finished)
    assert rebuilt(guard, monkeypatch).predict(FRESH) == guard.predict(FRESH)


def test_it_keeps_each_row_with_its_label_and_key(frozen_guard, backbone, tmp_path):
    splits = saved_and_loaded(frozen_guard, tmp_path)._state.data.splits
    corpus = corpus_of(TEXTS, LABELS, None, None, seed=0)
    for name in ("train", "validation", "calibration"):
        split, kept = corpus.splits[name], splits[name]
        assert kept.keys.tolist() == list(map(copy_key, split.texts))
        assert (None if kept.labels is None else kept.labels.tolist()) == split.labels
        expected = HuggingFaceEncoder(backbone()).encode(split.texts)["last_avg"]
        torch.testing.assert_close(kept.features[View("pre", "last_avg")], expected)


def test_other_labels_give_another_head(frozen_guard, monkeypatch):
    splits, classes = frozen_guard._state.data.splits, frozen_guard.classes
    shifted = {
        name: replace(splits[name], labels=(splits[name].labels + 1) % len(classes)) for name in ("train", "validation")
    }
    before, after = (
        frozen_guard.predict(FRESH),
        rebuilt(frozen_guard, monkeypatch, splits=splits | shifted).predict(FRESH),
    )
    expected = [classes[(classes.index(each.prediction) + 1) % len(classes)] for each in before]
    assert np.mean([each.prediction == label for each, label in zip(after, expected, strict=True)]) > 0.95


def test_a_recalibrated_guard_is_built_again_with_its_new_calibration(backbone, tmp_path, monkeypatch):
    first = Guard.fit(TEXTS, LABELS, backbone=backbone(), freeze_encoder=True, store_texts=True)
    guard = saved_and_loaded(first.recalibrate([*FRESH[:25], "", *FRESH[25:50]]), tmp_path)
    again = rebuilt(guard, monkeypatch)
    assert again.calibration_size == 50
    assert again.predict(FRESH[50:], neighbours=2) == guard.predict(FRESH[50:], neighbours=2)


def test_a_text_is_tokenised_once(frozen_guard, monkeypatch):
    [encoder], seen = set(frozen_guard._scorer.encoders.values()), []
    tokenise = type(encoder.tokenizer).__call__
    monkeypatch.setattr(
        type(encoder.tokenizer),
        "__call__",
        lambda self, texts, **more: seen.extend(texts) or tokenise(self, texts, **more),
    )
    frozen_guard.predict(FRESH)
    assert seen == FRESH
