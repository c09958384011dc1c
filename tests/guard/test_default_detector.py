"""`auto`: its formula for each kind of guard."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lightning_ood import Guard
from lightning_ood.corpus.own import corpus_of
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.scoring.presets import PRESETS
from lightning_ood.scoring.specs import name_of, resolve
from tests import formulas
from tests.plain import mean_states
from tests.tiny import FRESH, LABELS, TEXTS

DOCUMENTED = {
    "tuned_guard": {
        "wknn_ft+last_avg": 4,
        "ratio_ft+avg_avg": 3,
        "ratio_pre+avg_avg": 3,
        "nn_pre+last_avg": 3,
        "rmd_pre+unit_last_cls": 1,
    },
    "frozen_guard": {
        "wknn_pre+last_avg": 1,
        "ratio_pre+last_avg": 1,
        "ratio_pre+avg_avg": 1,
        "rmd_pre+unit_avg_avg": 1,
    },
    "unlabelled_guard": {"nn_pre+last_avg": 2, "md_pre+unit_avg_avg": 1},
}


@pytest.fixture
def unlabelled_guard(backbone):
    return Guard.fit(TEXTS, backbone=backbone())


@pytest.mark.parametrize("kind", DOCUMENTED)
def test_scores_p_values_and_reasons_follow_the_documented_recipe(kind, request):
    guard, weights = request.getfixturevalue(kind), DOCUMENTED[kind]
    corpus = corpus_of(TEXTS, None if kind == "unlabelled_guard" else LABELS, None, None, seed=0)
    labels = corpus.train.labels or [0] * len(corpus.train)

    def term(name):
        formula, source = name.partition("+")[0].split("_")
        pooling = name.partition("+")[2].removeprefix("unit_")
        train, *others = (
            guard._scorer.encoders[source].values(texts, [pooling], Placement())[pooling].numpy()
            for texts in (corpus.train.texts, corpus.validation.texts, [*corpus.calibration.texts, *FRESH])
        )
        usual, scores = (getattr(formulas, formula)(train, labels, rows) for rows in others)
        return weights[name] * (scores - usual.mean()) / usual.std() / sum(weights.values())

    held, new = np.split(np.stack(list(map(term, weights)), 1), [len(corpus.calibration)])
    verdicts = guard.predict(FRESH, alpha=0.3)
    assert [each.ood_score for each in verdicts] == pytest.approx(new.sum(1), abs=1e-3)
    p_values = [(1 + sum(held.sum(1) >= score)) / (len(held) + 1) for score in new.sum(1)]
    assert [each.p_value for each in verdicts] == p_values
    names = [f"unfamiliar:{name}" for name in weights]
    reasons = [None if p_value > 0.3 else names[part] for p_value, part in zip(p_values, new.argmax(1), strict=True)]
    assert [each.reason for each in verdicts] == reasons
    assert len(set(reasons)) > 2
    assert all(each.accepted is (each.reason is None) for each in verdicts)


def check_labels(guard, probabilities, tolerance):
    """Each prediction is the likeliest class, or as likely within the tolerance, and has that class's probability."""
    verdicts = guard.predict(FRESH)
    chosen = [row[guard.classes.index(each.prediction)] for each, row in zip(verdicts, probabilities, strict=True)]
    assert chosen == pytest.approx(probabilities.max(1), abs=tolerance)
    assert [each.confidence for each in verdicts] == pytest.approx(chosen, abs=tolerance)
    assert len({each.prediction for each in verdicts}) > 1


def test_a_fine_tuned_guards_labels_are_those_of_its_saved_classifier(tuned_guard, tmp_path):
    tuned_guard.save(tmp_path)
    [folder] = tmp_path.glob("parts-*/ft")
    tokens = AutoTokenizer.from_pretrained(folder)(FRESH, padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = AutoModelForSequenceClassification.from_pretrained(folder)(**tokens).logits
    check_labels(tuned_guard, logits.softmax(1).numpy(), tolerance=1e-4)


def test_a_frozen_guards_labels_are_those_of_a_logistic_regression(frozen_guard, backbone):
    corpus = corpus_of(TEXTS, LABELS, None, None, seed=0)
    train, validation = (mean_states(backbone(), split.texts) for split in (corpus.train, corpus.validation))
    width = train.shape[1]  # The penalties are for rows of length one, and standardised rows have the length √width.
    models = [
        make_pipeline(StandardScaler(), LogisticRegression(C=inverse_penalty / width)).fit(train, corpus.train.labels)
        for inverse_penalty in (1, 10, 100, 1000)
    ]
    best = min(models, key=lambda model: log_loss(corpus.validation.labels, model.predict_proba(validation)))
    check_labels(frozen_guard, best.predict_proba(mean_states(backbone(), FRESH)), tolerance=5e-3)


def test_a_guard_without_labels_predicts_none(unlabelled_guard):
    assert {(each.prediction, each.confidence) for each in unlabelled_guard.predict(FRESH)} == {(None, None)}


def test_one_class_gets_the_recipe_that_needs_no_classes(backbone):
    guard = Guard.fit(TEXTS, ["all"] * len(TEXTS), backbone=backbone())
    assert guard._scorer.plan.part_names == list(DOCUMENTED["unlabelled_guard"])


def test_a_users_detector_keeps_a_name_that_was_free():
    mine = {"name": "compass", "class_path": "KNN", "view": "ft.last_cls"}
    specs = resolve([mine, mine | {"name": "ratio_ft+avg_avg"}, "auto"], {"auto": PRESETS["compass"]})
    assert specs["compass"] == specs["ratio_ft+avg_avg"] == resolve(["knn_ft"])["knn_ft"]
    assert specs["auto"] == resolve(["compass"])["compass"]
    own = resolve([{"name": "my_nn", **PRESETS["nn_pre+last_avg"]}])
    assert [name_of(own["my_nn"], known) for known in (own, {})] == ["my_nn", "nn_pre+last_avg"]
    with pytest.raises(UserError, match="already stands for other settings"):
        resolve(["compass", mine])
