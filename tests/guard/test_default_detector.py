"""`auto`: its formula for each kind of guard."""

import numpy as np
import pytest

from lightning_ood import Guard
from lightning_ood.corpus.own import corpus_of
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.scoring.presets import PRESETS
from lightning_ood.scoring.specs import name_of, resolve
from tests import formulas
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
    assert {each.prediction for each in verdicts} <= set(guard.classes or [None])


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
