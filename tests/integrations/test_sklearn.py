from inspect import signature

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from lightning_ood import Guard
from lightning_ood.encoders import CharacterNgrams
from lightning_ood.errors import UserError
from lightning_ood.sklearn import GuardClassifier
from tests.tiny import LABELS, NEW_INTENTS, TEST, TEXTS, TRUTH


def estimator(**options):
    return GuardClassifier(backbone=CharacterNgrams(), **options)


def written(rows):
    """Each number becomes words that name the steps below it, so that close numbers share their words."""
    steps = np.arange(-8, 8, 0.25) + 0.01
    rows = np.asarray(rows)
    rows = rows - 100 * (rows > 50)  # Some checks draw around 100.
    return [
        " ".join(
            f"{chr(0x4E00 + 200 * at + 2 * step + (value > limit))}"
            for step, limit in enumerate(steps)
            for at, value in enumerate(row)
        )
        for row in rows
    ]


class OnNumbers(GuardClassifier):
    """scikit-learn's checks draw only numbers, and skip an estimator of strings. This lets them run."""

    def fit(self, X, y, groups=None):
        return super().fit(written(X), y, groups)

    def _judged(self, X):
        """Batches may differ by 1e-7 in the checks, which is below float32's precision. So each row goes alone."""
        return [
            np.concatenate(each)
            for each in zip(*(GuardClassifier._judged(self, [text]) for text in written(X)), strict=True)
        ]

    def ood_score(self, X):
        return np.concatenate([GuardClassifier.ood_score(self, [text]) for text in written(X)])

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array, tags.no_validation = False, True, True
        return tags


def test_scikit_learns_own_checks():
    if not hasattr(estimator_checks, "estimator_checks_generator"):
        pytest.skip("this scikit-learn has other checks")
    about_numbers = ("sparse", "n_features_in", "array_api")
    results = estimator_checks.check_estimator(
        OnNumbers(backbone=CharacterNgrams(), reject=False), on_fail=None, on_skip=None
    )
    results = [each for each in results if not any(word in each["check_name"] for word in about_numbers)]
    assert [(each["check_name"], each["exception"]) for each in results if each["status"] != "passed"] == []
    assert len(results) > 25
    for name in (
        "no_attributes_set_in_init",
        "parameters_default_constructible",
        "estimator_cloneable",
        "valid_tag_types",
    ):
        getattr(estimator_checks, f"check_{name}")("GuardClassifier", GuardClassifier())


def test_it_has_the_arguments_and_the_verdicts_of_a_guard(quick_guard):
    theirs = {name: each.default for name, each in signature(Guard.fit).parameters.items()}
    ours = GuardClassifier().get_params()
    assert {name for name in theirs if name not in ours or ours[name] != theirs[name]} == {"texts", "labels", "groups"}
    texts = [*TEST, *NEW_INTENTS]
    fitted, verdicts = estimator(out_of_scope_label="fallback").fit(TEXTS, LABELS), quick_guard.predict(texts)
    assert list(fitted.predict(texts)) == [each.prediction if each.accepted else "fallback" for each in verdicts]
    assert list(fitted.ood_score(texts)) == [each.ood_score for each in verdicts]
    assert fitted.ood_score(texts[:1]) == pytest.approx(verdicts[0].ood_score, abs=1e-5)
    assert list(fitted.predict_proba(texts).max(1)) == [each.confidence for each in verdicts]
    assert roc_auc_score(np.arange(len(texts)) < len(TEST), fitted.score_samples(texts)) > 0.7


@pytest.mark.parametrize("rejected", [None, -1, "a label that is longer than the others"])
@pytest.mark.parametrize("kind", [int, str])
def test_labels_keep_their_type_beside_that_of_a_rejection(kind, rejected):
    labels = [kind(5 * sorted(set(LABELS)).index(label)) for label in LABELS]  # As strings, 10 sorts before 5.
    fitted = estimator(rejected_label=rejected).fit(TEXTS[:200], labels[:200])
    known, odd, empty = fitted.predict([TEXTS[0], "zzzz qqqq", None]).tolist()
    assert (known, type(known)) == (labels[0], kind)
    assert odd == empty == ({int: -1, str: "out_of_scope"}[kind] if rejected is None else rejected)
    assert fitted.set_params(reject=False).predict(["zzzz qqqq"])[0] in labels
    assert np.allclose(fitted.predict_proba(["", TEXTS[0]]).sum(1), 1)


def test_out_of_scope_rows_are_no_class_and_count_in_the_score():
    texts, labels = [*TEXTS[:200], *NEW_INTENTS[:60]], [*LABELS[:200], *["other"] * 60]
    fitted = estimator(out_of_scope_label={"other"}).fit(texts, labels)
    assert list(fitted.classes_) == sorted(set(labels)) and "other" not in fitted.guard_.classes
    assert list(fitted.classes_[fitted.predict_proba([*TEST, ""]).argmax(1)]) == list(fitted.predict([*TEST, ""]))
    calibrated = CalibratedClassifierCV(fitted, cv=2).fit(texts, labels)
    assert set(calibrated.predict([*TEST, *NEW_INTENTS])) == set(labels)
    rejected = [not each.accepted for each in fitted.guard_.predict(NEW_INTENTS[60:])]
    assert fitted.score(NEW_INTENTS[60:], ["other"] * len(rejected)) == np.mean(rejected) > 0


@pytest.mark.parametrize(
    ("classes", "more", "rejected"),
    [
        (["a", "b", "nlu_fallback"], {}, "nlu_fallback"),
        (["a", "out_of_scope"], {"out_of_scope_label": []}, "out_of_scope_"),
        ([-1, 1], {}, -2),
    ],
)
def test_the_label_of_a_rejection_is_never_that_of_a_class(classes, more, rejected):
    labels = [classes[sorted(set(LABELS)).index(label) % len(classes)] for label in LABELS[:90]]
    fitted = estimator(**more).fit(TEXTS[:90], labels)
    assert fitted.predict(["zzzz qqqq"]).tolist() == [rejected] and rejected not in fitted.guard_.classes
    assert fitted.score([*TEXTS[:90], "zzzz qqqq"], [*labels, rejected]) == 1


def test_booleans_need_a_choice_and_without_rejecting_every_label_is_a_class():
    is_first = [label == LABELS[0] for label in LABELS[:90]]
    with pytest.raises(UserError, match="Give a rejected_label"):
        estimator().fit(TEXTS[:90], is_first)
    assert estimator(rejected_label=False).fit(TEXTS[:90], is_first).predict(["zzzz qqqq"]).tolist() == [False]
    labels = ["relevant" if each else "irrelevant" for each in is_first]
    assert estimator(reject=False).fit(TEXTS[:90], labels).score(TEXTS[:90], labels) == 1


def test_a_pipeline_takes_a_column_of_a_frame():
    frame = pd.DataFrame({"id": range(len(TEST)), "text": TEST})
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["text"])), estimator())
    on_lists = cross_val_score(estimator(), TEST, TRUTH, cv=2, error_score="raise")
    assert list(cross_val_score(pipeline, frame, TRUTH, cv=2, error_score="raise")) == list(on_lists)
    assert pipeline.fit(frame, TRUTH).score_samples(frame).shape == (len(TEST),)
    with pytest.raises(UserError, match="one column"):
        estimator().fit(frame, TRUTH)
    with pytest.raises(UserError, match="a string for each row"):
        pipeline[-1].predict([[text] for text in TEST])
    with pytest.raises(NotFittedError):
        estimator().predict(TEST)
