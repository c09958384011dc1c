"""Probabilities and decisions, on simulated values whose true probabilities are known."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lightning_ood.errors import UserError
from lightning_ood.paraphrase import judging
from lightning_ood.paraphrase.deciding import Rule, Source
from lightning_ood.paraphrase.formulas import ROLES, calibrate
from lightning_ood.paraphrase.judging import Judge, Measured
from lightning_ood.paraphrase.storage import PredictorState


def drawn(size, share=0.5, seed=0, far=False, classifier=1.0):
    """The classifier's logit is normal around ±1, so its true log-odds are twice that at even shares."""
    random = np.random.default_rng(seed)
    labels = random.permutation(np.arange(size) < share * size).astype(float)
    noise, side = random.normal(size=(4, size)), 2 * labels - 1
    positive = 2 + 3 * far - 0.6 * side + noise[0]
    columns = {"positive": positive, "negative": positive + 0.2 * noise[1], "distribution": 3 + 3 * far + noise[2]}
    return columns | {"classifier": classifier * side + noise[3] - 2 * far, "label": labels}


SOURCE = Source(drawn(2000, seed=99))
STATE = PredictorState({}, calibrate(SOURCE.columns["distribution"], 2.0, "validation"), SOURCE)


def f1(target, answers):
    return f1_score(target["label"], answers, average="macro")


def best_f1(target, scores):
    return max(f1(target, scores > cut) for cut in np.quantile(scores, np.linspace(0.02, 0.98, 49)))


def judged(target, method=None, share=None, waiting=np.inf, size=500, state=STATE):
    def chunks():
        for start in range(0, len(target["label"]), size):
            read.append(start)
            values = {role: target[role][start : start + size] for role in ROLES}
            yield len(read), Measured([None] * len(values["positive"]), values, np.zeros(len(values["positive"]), bool))

    read, found = [], []
    for number, judgements in Judge(state, method, None, share).judge(chunks(), waiting):
        assert len(read) <= max(number, waiting / size)
        found += judgements
    return {name: np.array([getattr(each, name) for each in found]) for name in ("score", "prediction", "probability")}


def test_a_methods_probability_is_scikit_learns_line_and_the_score_stays():
    target = drawn(300)
    line = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8)).fit(
        SOURCE.columns["classifier"][:, None], SOURCE.labels
    )
    found = judged(target, "classifier")
    assert found["probability"] == pytest.approx(line.predict_proba(target["classifier"][:, None])[:, 1], abs=1e-4)
    for share in (None, 0.3):
        assert list(judged(target, "gapx", share)["score"]) == list(STATE.calibration.columns(target)["gapx"])
    of_gapx = judged(target := drawn(4000), "gapx")["probability"]
    for part in np.array_split(of_gapx.argsort(), 4):
        assert of_gapx[part].mean() == pytest.approx(target["label"][part].mean(), abs=0.04)


@pytest.mark.parametrize("share", [0.2, 0.5, 0.8])
def test_at_home_the_blend_finds_the_share_and_the_true_probabilities(share):
    rule = SOURCE.rule_for(target := drawn(3000, share))
    truth = expit(2 * target["classifier"] - 1.2 * (target["positive"] - 2) + np.log(share / (1 - share)))
    assert (rule.shift, rule.share) == (0, pytest.approx(share, abs=0.03))
    assert np.abs(expit(rule.log_odds(target)) - truth).mean() < 0.02


@pytest.mark.parametrize("method", [None, "classifier", "oodp"])
@pytest.mark.parametrize("share", [0.2, 0.5, 0.8])
def test_far_away_the_share_gives_nearly_the_best_threshold(method, share):
    found = judged(target := drawn(3000, share, far=True), method, share)
    assert found["probability"].mean() == pytest.approx(share)
    assert f1(target, found["prediction"]) > best_f1(target, found["score"]) - 0.02
    assert f1(target, found["prediction"]) > f1(target, judged(target, "gapx")["prediction"]) + 0.1


def test_the_default_decides_other_data_far_better_than_gapx():
    target = drawn(1000, far=True)
    found = judged(target)
    assert list(found["score"]) == list(judged(target, "blend")["score"])
    assert f1(target, found["prediction"]) > f1(target, judged(target, "gapx")["prediction"]) + 0.3


@pytest.mark.parametrize("size", [1, 19])
def test_the_default_for_a_few_pairs_is_not_misled_by_high_losses(size, caplog):
    """As on PIT, the classifier is still right where every loss is higher than on the source."""
    target = drawn(size, share=1, far=True) | {"classifier": np.full(size, 0.5)}
    assert judged(target)["prediction"].all()
    assert "too few" not in caplog.text
    assert judged(target, "blend")["prediction"].mean() < 0.2


def test_the_default_uses_what_the_predictor_has_and_what_the_user_gave():
    target = drawn(100, far=True)
    own_c = replace(STATE, calibration=replace(STATE.calibration, c_from="calibration"))
    for state, method in [(replace(STATE, source=None), "classifier"), (own_c, "gapx")]:
        assert list(judged(target, state=state)["score"]) == list(judged(target, method, state=state)["score"])
    assert Judge(STATE, None, 3.0, None).method == "gapx"


def test_labels_teach_it_to_distrust_a_branch():
    target, gains = drawn(2000, far=True, classifier=-1), []
    for seed in range(5):
        sample = drawn(200, seed=seed + 1, far=True, classifier=-1)
        labels = np.where(np.arange(200) < 50, sample["label"], np.nan)
        rule = Rule(**json.loads(json.dumps(asdict(SOURCE.rule_for(sample, labels=labels)))))
        assert rule.weights[0] < 0 < rule.weights[2]
        gains.append(f1(target, rule.scores(target) > 0))
    assert np.mean(gains) > 0.8 and f1(target, SOURCE.rule_for(target, 0.5).scores(target) > 0) < 0.5


def test_a_file_is_decided_whole_whatever_its_order_and_a_pipe_as_it_comes(monkeypatch):
    target = drawn(4000, 0.3, far=True)
    whole, order = judged(target, share=0.3)["prediction"], target["label"].argsort()
    assert list(judged({name: own[order] for name, own in target.items()}, share=0.3)["prediction"]) == list(
        whole[order]
    )
    monkeypatch.setattr(judging, "_REMEMBERED", 1500)
    assert np.mean(judged(target, share=0.3, waiting=1000)["prediction"] == whole) > 0.97


def test_a_pipes_rule_follows_pairs_that_drift(monkeypatch):
    monkeypatch.setattr(judging, "_REMEMBERED", 1000)
    near, far = drawn(1000, 0.3), drawn(2000, 0.3, far=True)
    found = judged({name: np.r_[near[name], far[name]] for name in near}, share=0.3, waiting=1000)
    assert found["probability"][-1000:].mean() == pytest.approx(0.3, abs=0.04)


def test_a_share_keeps_what_labels_taught(caplog):
    sample, target = drawn(200, seed=1, far=True, classifier=-1), drawn(2000, 0.2, far=True, classifier=-1)
    rule = SOURCE.rule_for(sample, 0.4, sample["label"])
    assert expit(rule.log_odds(sample)).mean() == pytest.approx(0.4)
    found = judged(target, share=0.2, state=(state := replace(STATE, rule=rule)))
    assert found["probability"].mean() == pytest.approx(0.2) and f1(target, found["prediction"]) > 0.75
    one = {name: column[:1] for name, column in target.items()}
    assert judged(one, share=0.4, state=state)["probability"] == pytest.approx(expit(rule.log_odds(one)))
    assert not caplog.text


def test_rows_before_a_reading_error_are_answered():
    def chunks():
        yield 1, Measured([None] * 50, drawn(50), np.zeros(50, bool))
        raise UserError("cut short")

    answers = Judge(STATE, None, None, 0.5).judge(chunks())
    assert len(next(answers)[1]) == 50
    with pytest.raises(UserError, match="cut short"):
        next(answers)


def test_a_shift_of_the_whole_and_a_stored_guess_are_warned_of(caplog):
    target = drawn(500)
    target["distribution"] += 0.8  # Only a third of its single pairs look unfamiliar.
    rule = SOURCE.rule_for(target)
    assert "assumed" in rule.summary
    for method, state in [("gapx", STATE), (None, STATE), (None, replace(STATE, rule=rule))]:
        caplog.clear()
        judged(target, method, state=state)
        assert "are guesses" in caplog.text


@pytest.mark.parametrize(
    ("far", "options", "warns"),
    [(True, {}, True), (True, {"method": "gapx"}, True), (True, {"share": 0.5}, False), (False, {}, False)],
)
def test_it_says_when_it_is_guessing(far, options, warns, caplog):
    judged(drawn(100, far=far), **options)
    assert ("are guesses" in caplog.text and "--share" in caplog.text) == warns


def test_a_few_pairs_are_not_forced_into_the_share(caplog):
    sure = {role: np.array([value] * 2) for role, value in zip(ROLES, (0.0, 0.0, 3.0, 4.0), strict=True)}
    assert list(judged(sure | {"label": [1, 1]}, share=0.2)["prediction"]) == [1, 1]
    assert "too few to adapt to" in caplog.text


@pytest.mark.parametrize("share", [0, 1, 30, float("nan"), "0.3"])
def test_a_share_must_be_one(share):
    with pytest.raises(UserError, match="between 0 and 1"):
        Judge(STATE, None, None, share)
