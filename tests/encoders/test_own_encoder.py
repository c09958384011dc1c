"""A new kind of encoder, defined in this one file."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_matrix
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.corpus.own import corpus_of
from lightning_ood.encoders import Encoder
from lightning_ood.errors import UserError
from tests import tiny
from tests.tiny import FRESH, LABELS, TEXTS


class Trigrams(Encoder):
    views = ("trigrams", "size")

    def __init__(self, width):
        self.width = width

    def encode(self, texts):
        hashing = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 3), n_features=self.width)
        return {"trigrams": hashing.transform(texts).toarray(), "size": [[len(text)] for text in texts]}

    def save(self, folder):
        (folder / "width.txt").write_text(str(self.width))
        return {"factor": 1}

    @classmethod
    def load(cls, folder, factor):
        return cls(factor * int((folder / "width.txt").read_text()))


class Forgetful(Trigrams):
    def encode(self, texts):
        return {"trigrams": np.ones((len(texts), 2))}


class Pickling(Trigrams):
    def save(self, folder):
        (folder / "table.bin").write_bytes(b"")
        return super().save(folder)


@pytest.fixture(scope="module", params=[True, False], ids=["style", "meaning"])
def guard(request):
    return Guard.fit(TEXTS, LABELS, backbone=Trigrams(256), store_texts=True, reject_style=request.param)


def test_it_labels_familiar_texts_and_rejects_others(guard):
    test = tiny.CORPUS.test
    verdicts = guard.predict(test.texts)
    train = corpus_of(TEXTS, LABELS, None, None, seed=0).train
    known, fresh = (Trigrams(256).encode(texts)["trigrams"] for texts in (train.texts, test.texts))
    expected = LogisticRegression(C=10).fit(known, train.labels).score(fresh, test.labels)
    found = np.mean([guard.classes.index(each.prediction) for each in verdicts] == np.array(test.labels))
    assert found > expected if guard._scorer.plan.kernel_views else found == pytest.approx(expected, abs=0.05)
    assert np.mean([each.accepted for each in verdicts]) > 0.85
    assert not any(each.accepted for each in guard.predict(["zxqv jjkw", "Wo ist der nächste Bahnhof?"]))


def test_it_is_saved_loaded_and_scored_with(guard, tmp_path, refused):
    guard.save(tmp_path / "guard")
    with pytest.raises(UserError, match=r"would import and run .*Trigrams"):
        Guard.load(tmp_path / "guard")
    loaded = Guard.load(tmp_path / "guard", allow_user_classes=True)
    assert loaded.predict([*FRESH, ""], neighbours=2) == guard.predict([*FRESH, ""], neighbours=2)

    (texts := tmp_path / "texts.txt").write_text("\n".join(FRESH), encoding="utf-8")
    options = [str(tmp_path / "guard"), "--allow_user_classes"]
    assert main(["score", *options, str(texts), f"--output={tmp_path / 'out.json'}"]) == 0
    rows = json.loads(Path(tmp_path / "out.json").read_bytes())
    assert [row["p_value"] for row in rows] == [each.p_value for each in guard.predict(FRESH)]
    assert "encoder (Trigrams) cannot be exported" in refused(["export", *options])


def test_a_detector_reads_its_views_by_name():
    detector = {"class_path": "KNN", "init_args": {"k": 1}, "view": "pre.trigrams"}
    verdicts = Guard.fit(TEXTS, backbone=Trigrams(64), detector=detector).predict(FRESH)
    train = corpus_of(TEXTS, None, None, None, seed=0).train.texts
    known, fresh = (Trigrams(64).encode(texts)["trigrams"] for texts in (train, FRESH))
    distances, _ = NearestNeighbors(n_neighbors=1).fit(known).kneighbors(fresh)
    assert [each.ood_score for each in verdicts] == pytest.approx(distances[:, 0], abs=1e-3)


def test_it_can_be_the_base_of_a_given_classifier(backbone, tmp_path):
    tiny.save_classifier(tmp_path, backbone(), ["a", "b", "c"])
    own, usual = (Guard.fit(TEXTS, classifier=tmp_path, backbone=each) for each in (Trigrams(64), None))
    assert [each.prediction for each in own.predict(FRESH)] == [each.prediction for each in usual.predict(FRESH)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"detector": "md_pre"}, "cannot use 'md_pre', which reads pre.last_cls"),
        ({"detector": {"class_path": "KNN", "view": "pre.trigram"}}, "Did you mean 'pre.trigrams'"),
        ({"backbone": Trigrams}, r"not its class. Write Trigrams\(\)"),
        ({"epochs": 2}, "Only a Hugging Face model can be fine-tuned"),
        ({"backbone": Forgetful(8)}, r"Forgetful\.encode must return a dict that has 'size'"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(UserError, match=message):
        Guard.fit(TEXTS, LABELS, **{"backbone": Trigrams(8)} | arguments)


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    class Local(Trigrams):
        pass

    for encoder, message in [(Local(8), "at the top level of a module"), (Pickling(8), r"cannot hold table\.bin")]:
        with pytest.raises(UserError, match=message):
            Guard.fit(TEXTS, backbone=encoder).save(tmp_path)
        assert not list(tmp_path.iterdir())


@dataclass
class Answering(Encoder):
    """`answer` makes what `encode` returns from the number of texts, and `settings` is what `save` returns."""

    answer: object = lambda size: {"embedding": np.arange(2 * size).reshape(size, 2)[:, ::-1] % 7}
    settings: object = None

    def encode(self, texts):
        return self.answer(len(texts))

    def save(self, folder):
        return self.settings

    @classmethod
    def load(cls, folder, words=None):
        return cls()


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda size: None, "must return a dict that has 'embedding'"),
        (lambda size: {"embedding": csr_matrix((size, 2))}, "dense array"),
        (lambda size: {"embedding": np.full((size, 2), np.nan)}, "Row 0 of the array holds NaN"),
        (lambda size: {"embedding": np.ones((1, 2))}, "it has 1 rows"),
        (lambda size: int("one"), r"Answering\.encode failed with ValueError"),
    ],
)
def test_a_faulty_encode_is_named_in_fitting_and_in_predicting(answer, message):
    with pytest.raises(UserError, match=message):
        Guard.fit(TEXTS, backbone=Answering(answer))
    guard = Guard.fit(TEXTS, backbone=(encoder := Answering()))
    encoder.answer = answer
    with pytest.raises(UserError, match=message):
        guard.predict(FRESH)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (Answering(lambda size: {"embedding": np.ones((size, 2))}), "gives other features once it is saved"),
        (Answering(settings={"width": 3}), "unexpected keyword argument 'width'"),
        (Answering(settings={"words": np.int64(3)}), "not JSON serializable"),
    ],
)
def test_an_encoder_that_would_not_come_back_is_not_saved(encoder, message, tmp_path):
    with pytest.raises(UserError, match=message):
        Guard.fit(TEXTS, backbone=encoder).save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_settings_may_have_numbers_as_keys(tmp_path):
    Guard.fit(TEXTS, backbone=Answering(settings={"words": dict(enumerate("abcdefghijkl"))})).save(tmp_path)
    assert Guard.load(tmp_path, allow_user_classes=True).calibration_size == 100


def test_a_guard_is_refused_once_its_encoders_code_gives_other_features(guard, tmp_path, monkeypatch):
    guard.save(tmp_path)
    encode = Trigrams.encode
    monkeypatch.setattr(Trigrams, "encode", lambda self, texts: encode(self, [text[::-1] for text in texts]))
    with pytest.raises(UserError, match=r"gives other scores than when it was saved.*Trigrams"):
        Guard.load(tmp_path, allow_user_classes=True)
