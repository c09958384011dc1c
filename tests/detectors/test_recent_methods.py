"""The detectors since GNOME, against pytorch-ood where it has them, and against their formulas in NumPy and SciPy."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from scipy.optimize import minimize_scalar
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from scipy.stats import entropy
from sklearn.preprocessing import normalize

from lightning_ood import detectors
from lightning_ood.detectors import ADB, FDBD, GEN, SCALE, Entropy, FLatS, KLMatching, MaxLogit, NNGuide, ReAct, ViM
from lightning_ood.errors import UserError
from lightning_ood.scoring.specs import build, resolve
from tests.detectors.test_contract import TESTED_APART

random = np.random.default_rng(0)
LABELS = np.arange(200) % 5
TRAIN = random.normal(0.5, 1, (200, 24)) + 2 * np.eye(24)[LABELS]
TEST, GENERAL = random.normal(0.5, 1.3, (2, 60, 24))
W, B = random.normal(0, 0.3, (5, 24)), random.normal(0, 0.3, 5)
HEAD = torch.nn.Linear(24, 5)
HEAD.load_state_dict({"weight": torch.tensor(W), "bias": torch.tensor(B)})


def logits(rows):
    return rows @ W.T + B


def ours(detector):
    read = logits if detector.usual_view == "ft.logits" else np.asarray
    return detector.fit(read(TRAIN), LABELS, head=HEAD, background=GENERAL).score(read(TEST)).numpy()


def test_against_pytorch_ood(monkeypatch):
    if not find_spec("pytorch_ood"):
        pytest.skip("pytorch-ood is not installed")
    monkeypatch.setitem(sys.modules, "pytorch_ood", module_from_spec(find_spec("pytorch_ood")))  # It wants torchvision.
    peer = import_module("pytorch_ood.detector")
    train, test, labels = torch.tensor(TRAIN).float(), torch.tensor(TEST).float(), torch.tensor(LABELS)
    maps, on_maps = test[..., None, None], torch.nn.Sequential(torch.nn.Flatten(), HEAD)
    unit = torch.nn.functional.normalize
    with torch.no_grad():
        theirs = {
            "max_logit": peer.MaxLogit.score(HEAD(test)),
            "entropy": peer.Entropy.score(HEAD(test)),
            "gen": 5 * peer.GEN.score(HEAD(test)),  # It takes the mean where the paper takes the sum.
            "kl_matching": peer.KLMatching(None).fit_logits(HEAD(train)).predict_logits(HEAD(test)),
            "vim": peer.ViM(None, 16, HEAD.weight, HEAD.bias).fit_features(train, labels).predict_features(test),
            "react": peer.ReAct(None, HEAD).fit_feature_maps(train, labels).predict_feature_maps(test),
            "scale": peer.SCALE(None, on_maps, percentile=0.85).predict_feature_maps(maps),
            "fdbd": peer.fDBD(None, HEAD).fit_features(train).predict_features(test),
            "nnguide": peer.NNGuide(None, HEAD).fit_features(train, labels).predict_features(test),
            # It halves the distance, and does not divide the scatter by the number of rows.
            "mahalanobis++": 400
            * peer.Mahalanobis(None).fit_features(unit(train), labels).predict_features(unit(test)),
        }
    for name, spec in resolve(theirs).items():
        assert ours(build(spec)) == pytest.approx(theirs[name].numpy(), rel=1e-3, abs=1e-4), name


def vim():
    moved, origin = TRAIN + np.linalg.lstsq(W, B, rcond=None)[0], -np.linalg.lstsq(W, B, rcond=None)[0]
    outside = np.linalg.svd(moved)[2][10:].T
    alpha = logits(TRAIN).max(1).sum() / np.linalg.norm(moved @ outside, axis=1).sum()
    return alpha * np.linalg.norm((TEST - origin) @ outside, axis=1) - logsumexp(logits(TEST), 1)


def fdbd():
    def score(row):
        top = logits(row).argmax()
        gaps = [
            abs((W[top] - W[c]) @ row + B[top] - B[c]) / np.linalg.norm(W[top] - W[c]) for c in range(5) if c != top
        ]
        return -np.mean(gaps) / np.linalg.norm(row - TRAIN.mean(0))

    return list(map(score, TEST))


def kl_matching():
    seen = softmax(logits(TRAIN), 1)
    templates = [seen[seen.argmax(1) == label].mean(0) for label in set(seen.argmax(1))]
    return [min(entropy(row, each) for each in templates) for row in softmax(logits(TEST), 1)]


def nearest(bank):
    return np.sort(cdist(normalize(TEST), normalize(bank)))[:, 2]


P = np.sort(softmax(logits(TEST), 1))[:, -3:]
GUIDES = np.sort(normalize(TEST) @ normalize(TRAIN).T * logsumexp(logits(TRAIN), 1))[:, -4:].mean(1)
FACTORS = np.exp(TEST.sum(1) / np.sort(TEST)[:, -6:].sum(1))[:, None]
FORMULAS = [
    (MaxLogit, {}, lambda: -logits(TEST).max(1)),
    (Entropy, {}, lambda: entropy(softmax(logits(TEST), 1), axis=1)),
    (GEN, {"gamma": 0.5, "top": 3}, lambda: np.sqrt(P * (1 - P)).sum(1)),
    (KLMatching, {}, kl_matching),
    (ViM, {"dimensions": 10}, vim),
    (ReAct, {"percentile": 0.8}, lambda: -logsumexp(logits(TEST.clip(max=np.percentile(TRAIN, 80))), 1)),
    (SCALE, {"percentile": 0.75}, lambda: -logsumexp(logits(TEST * FACTORS), 1)),
    (FDBD, {}, fdbd),
    (NNGuide, {"k": 4}, lambda: -GUIDES * logsumexp(logits(TEST), 1)),
    (FLatS, {"k": 3, "weight": 0.3}, lambda: nearest(TRAIN) - 0.3 * nearest(GENERAL)),
]


@pytest.mark.parametrize(("kind", "settings", "formula"), FORMULAS, ids=[each[0].__name__ for each in FORMULAS])
def test_the_formula_in_any_batch_and_after_loading(kind, settings, formula, monkeypatch):
    fitted = kind(**settings)
    assert ours(fitted) == pytest.approx(formula(), rel=1e-5, abs=1e-6)
    (fresh := kind(**settings)).load_state_dict(load(save(fitted.state_dict())))
    monkeypatch.setattr(detectors.base, "CHUNK_ROWS", 7)
    rows = logits(TEST) if kind.usual_view == "ft.logits" else TEST
    assert fresh.score(rows).numpy() == pytest.approx(formula(), rel=1e-5, abs=1e-6)
    assert fresh.score(np.concatenate([0 * rows, -abs(rows), 1e4 * rows])).isfinite().all()
    assert TESTED_APART - {each[0].__name__ for each in FORMULAS} == {"LikelihoodRatio"}


def test_adbs_radii_minimise_the_papers_loss():
    train, labels = TRAIN[:195], LABELS[:195]  # An odd number of rows a class gives the loss one minimum.
    means = np.stack([train[labels == label].mean(0) for label in range(5)])
    distances = [cdist(train[labels == label], means)[:, label] for label in range(5)]
    radii = [minimize_scalar(lambda radius, own=own: abs(own - radius).mean(), bounds=(0, 20)).x for own in distances]
    assert ADB().fit(train, labels).score(TEST).numpy() == pytest.approx((cdist(TEST, means) - radii).min(1), abs=1e-4)


def test_a_missing_or_wrong_need_is_named():
    with pytest.raises(UserError, match=r"ViM needs the head.*head=\.\.\."):
        ViM().fit(TRAIN)
    with pytest.raises(UserError, match="FLatS needs the background"):
        FLatS().fit(TRAIN)
    with pytest.raises(UserError, match="these very features"):
        ReAct().fit(TRAIN[:, :9], head=(W, None))
    with pytest.raises(UserError, match=r"must be ft\.penultimate"):
        resolve([{"name": "mine", "class_path": "ViM", "view": "ft.last_cls"}])


def test_a_users_earlier_detector_keeps_a_name_that_is_now_ours():
    assert resolve([{"name": "entropy", "class_path": "KNN", "view": "ft.last_cls"}])["entropy"]["class_path"] == "KNN"
