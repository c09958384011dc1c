"""`auto`: its formula for each kind of guard, and what becomes of runs and configs from before it."""

from pathlib import Path

import numpy as np
import pytest
import yaml

from lightning_ood import Guard
from lightning_ood.callbacks import tracking
from lightning_ood.cli import main
from lightning_ood.encoding.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.experiments.guarding import corpus_of
from lightning_ood.scoring.presets import PRESETS
from lightning_ood.scoring.specs import as_begun, name_of, resolve
from tests import formulas
from tests.spies import SPY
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
    assert guard._scorer.part_names == list(DOCUMENTED["unlabelled_guard"])


def test_a_run_begun_under_the_earlier_auto_goes_on_with_it(fit, fit_args, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = [SPY, "--checkpoint_minutes=0", "--ood.detectors=auto"]
    run = Path("runs/quickstart/seed-0")
    with monkeypatch.context() as earlier:
        earlier.setattr(tracking, "auto", lambda *args, **kwargs: {"auto": PRESETS["five_views"]})
        whole = fit("whole", *options)
        earlier.setenv("SPY_STOPS_AT", "9")
        with pytest.raises(InterruptedError):
            fit(run, *options)
    assert whole["detectors"]["auto"] == resolve(["five_views"])["five_views"]
    assert fit(run, *options, "--ckpt_path=last") == whole
    assert (run / "metrics.csv").read_text() == Path("whole/metrics.csv").read_text()
    assert Guard.load(run).predict(FRESH) == Guard.load("whole").predict(FRESH)

    settings = dict(arg.removeprefix("--").split("=", 1) for arg in fit_args(None, *options)[2:])
    Path("suite.yaml").write_text(yaml.safe_dump({"configs": "quickstart", "run_dir": "runs", "set": settings}))
    capsys.readouterr()
    assert main(["sweep", "suite.yaml", "--dry_run", "--seeds", "0", "1"]) == 0
    assert "another recipe" not in capsys.readouterr().out
    assert (
        fit(run.with_name("seed-1"), *options, "--seed_everything=1", "--ckpt_path=last")["recipe"] == whole["recipe"]
    )
    assert fit(run.with_name("seed-2"), *options)["detectors"]["auto"] == resolve(["compass"])["compass"]


@pytest.mark.parametrize(
    ("now", "then"), [("compass", "five_views"), ("compass+frozen", "two_views"), ("compass+unlabelled", "two_views")]
)
def test_only_auto_may_have_changed_since_a_run_began(now, then):
    entries = ["auto", now, {"name": "ratio_ft+avg_avg", "fuse": ["auto", "msp"]}]
    today, stored, other = (resolve(entries, {"auto": PRESETS[name]}) for name in (now, then, "gnome"))
    assert as_begun(today, stored) == stored != today
    assert as_begun(today, other) == as_begun(today, stored | resolve(["msp"])) == today


def test_a_users_detector_keeps_a_name_that_was_free():
    mine = {"name": "compass", "class_path": "KNN", "view": "ft.last_cls"}
    specs = resolve([mine, mine | {"name": "ratio_ft+avg_avg"}, "auto"], {"auto": PRESETS["compass"]})
    assert specs["compass"] == specs["ratio_ft+avg_avg"] == resolve(["knn_ft"])["knn_ft"]
    assert specs["auto"] == resolve(["compass"])["compass"]
    own = resolve([{"name": "my_nn", **PRESETS["nn_pre+last_avg"]}])
    assert [name_of(own["my_nn"], known) for known in (own, {})] == ["my_nn", "nn_pre+last_avg"]
    with pytest.raises(UserError, match="already stands for other settings"):
        resolve(["compass", mine])
