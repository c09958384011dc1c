"""Adding to finished runs, and combining them."""

import json
import shutil
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from lightning_ood.cli import main
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.language import CausalModel
from lightning_ood.runs.directory import Run
from lightning_ood.scoring.specs import resolve
from tests import tiny


@pytest.fixture(autouse=True)
def run(finished, tmp_path, monkeypatch):
    """A copy of the finished run, as `run` in the current folder."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(finished, Path("run"))


@pytest.fixture(scope="module")
def language_model(fit, backbone, tmp_path_factory):
    path = tmp_path_factory.mktemp("lm")
    fit(path, overlays=["gpt2"], model=backbone("gpt2"))
    return path


def evaluate(*args):
    assert main(["evaluate", *map(str, args), "--device=cpu"]) == 0


def write_texts(path, texts):
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


@pytest.mark.slow
def test_added_detectors_equal_those_of_a_run_that_had_them_and_earlier_results_stay(run, finished, fit):
    added = ["lof", "gnome+avg_avg", "mc_dropout+passes2"]
    evaluate(run, "--detectors", *added)
    before, after, fresh = (
        tiny.results(finished),
        tiny.results(run),
        fit("fresh", f"--ood.detectors=[{', '.join(added)}]"),
    )
    for name, rows in before["ood"].items():
        assert after["ood"][name] == rows | fresh["ood"][name]
        assert tiny.scores(run, name) == tiny.scores(finished, name) | tiny.scores("fresh", name)
    assert all(after[key] == before[key] for key in before.keys() - {"ood", "detectors", "features"})
    assert (run / "metrics.csv").read_bytes() == (finished / "metrics.csv").read_bytes()


def test_stored_features_need_no_model(run, monkeypatch):
    shutil.rmtree(run / "checkpoints")
    monkeypatch.setattr(HuggingFaceEncoder, "__init__", None)
    evaluate(run, "--detectors", "knn_pre", "knn_ft", "d2u", "gnome")
    assert list(tiny.results(run)["ood"]["new_intents"])[-3:] == ["knn_pre", "knn_ft", "d2u"]


def test_an_added_file_is_scored_by_every_detector_and_only_it_is_encoded(run, refused, monkeypatch):
    table, seen, values = tiny.scores(run, "other_style"), set(), HuggingFaceEncoder.values
    monkeypatch.setattr(
        HuggingFaceEncoder, "values", lambda self, texts, *rest: seen.update(texts) or values(self, texts, *rest)
    )
    write_texts("letters.jsonl", table["text"])
    guard = tiny.snapshot(run / "guard")
    evaluate(run, "--ood", "letters=letters.jsonl")
    results = tiny.results(run)
    assert tiny.snapshot(run / "guard") == guard
    assert results["guard"]["rejected"]["letters"] == results["guard"]["rejected"]["other_style"]
    assert seen == set(table["text"])
    assert tiny.scores(run, "letters") == table
    assert (results["ood"]["letters"], results["sizes"]["letters"]) == (results["ood"]["other_style"], 20)

    evaluate(run, "--ood", "letters=letters.jsonl", "--detectors", "knn_ft")
    assert "knn_ft" in tiny.results(run)["ood"]["letters"]
    write_texts("letters.jsonl", ["other texts"])
    assert "in use" in refused(["evaluate", run, "--ood", "letters=letters.jsonl"])


def test_what_an_interrupted_call_left_behind_is_not_trusted(run, monkeypatch):
    write_texts("first.jsonl", tiny.scores(run, "new_intents")["text"])
    write_texts("second.jsonl", tiny.scores(run, "other_style")["text"])
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(Run, "write_results", None)
        evaluate(run, "--ood", "more=first.jsonl")
    evaluate(run, "--ood", "more=second.jsonl")
    assert tiny.scores(run, "more") == tiny.scores(run, "other_style")


def test_one_name_cannot_have_two_settings(run, refused):
    spec = "- {name: mine, class_path: Mahalanobis, view: ft.last_cls, init_args: {shrinkage: %s}}"
    Path("mine.yaml").write_text(spec % "1e-3")
    evaluate(run, "--detectors", "mine.yaml")
    evaluate(run, "--detectors", "mine.yaml", "mine")
    before = tiny.snapshot(run)
    Path("mine.yaml").write_text(spec % "0.5")
    assert "shrinkage was 0.001 and is now 0.5" in refused(["evaluate", run, "--detectors", "knn_ft", "mine.yaml"])
    assert tiny.snapshot(run) == before


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent"], "holds no run"),
        (["run", "--detectors", "ppl"], "--lm_run"),
        (["run", "--detectors", "absent.yaml"], "no file absent.yaml"),
        (["run", "--ood", "file.csv"], "NAME=FILE"),
        (["run", "--ood", "a=absent.csv"], "absent.csv"),
        (["run", "--lm_run", "run"], "holds no language model"),
        (["run", "--detectors", "lof", "--device", "cuda:99"], "--device cpu"),
        (["run", "--ensemble", "--run_dir", "out"], "at least two"),
        (["run", "run", "--ensemble", "--run_dir", "out"], "one model"),
    ],
)
def test_mistakes_change_nothing(refused, args, message):
    before = tiny.snapshot(".")
    assert message in refused(["evaluate", *args])
    assert tiny.snapshot(".") == before


def test_damaged_newer_and_unfinished_runs(run, refused):
    (run / "checkpoints/best.ckpt").write_bytes(b"cut")
    assert "best.ckpt" in refused(["evaluate", run, "--detectors", "mc_dropout+passes2"])
    (run / "results.json").write_text(json.dumps(tiny.results(run) | {"format": 99}))
    assert "Upgrade" in refused(["evaluate", run])
    (run / "results.json").unlink()
    assert "has not finished" in refused(["evaluate", run])


def test_an_untrained_run_has_only_pretrained_views_from_its_own_backbone(fit, refused, backbone):
    copy = shutil.copytree(backbone(), "model")
    fit("frozen", "--trainer.max_epochs=0", model=copy)
    assert "trained classifier" in refused(["evaluate", "frozen", "--detectors", "md_ft"])
    evaluate("frozen", "--detectors", "md_pre+last_avg", "auto")
    assert tiny.results("frozen")["detectors"]["auto"] == resolve(["compass+frozen"])["compass+frozen"]
    shutil.copytree(backbone(seed=1), copy, dirs_exist_ok=True)
    assert "The weights of" in refused(["evaluate", "frozen", "--detectors", "md_pre+first_last_avg"])
    shutil.copytree(backbone(), copy, dirs_exist_ok=True)
    rules = Path(copy, "tokenizer.json")
    rules.write_text(rules.read_text().replace('"order"', '"ordure"'))
    assert "The tokenizer of" in refused(["evaluate", "frozen", "--detectors", "md_pre+first_last_avg"])


@pytest.mark.slow
def test_a_language_model_learns_and_supplies_ppl(run, language_model, refused, fit, backbone, monkeypatch):
    (_, first), (_, second) = tiny.logged(language_model, "val/loss")
    assert second < first
    with monkeypatch.context() as patch:
        patch.setattr(CausalModel, "forward", None)  # Its own run has scored these texts already.
        evaluate(run, "--lm_run", language_model)
    assert tiny.results(run)["ood"]["other_style"]["ppl"] == tiny.results(language_model)["ood"]["other_style"]["ppl"]

    write_texts("letters.jsonl", tiny.scores(run, "other_style")["text"][:5])
    assert "--lm_run" in refused(["evaluate", run, "--ood", "letters=letters.jsonl"])
    evaluate(run, "--ood", "letters=letters.jsonl", "--lm_run", language_model)
    assert tiny.scores(run, "letters")["ppl"] == pytest.approx(tiny.scores(run, "other_style")["ppl"][:5], abs=1e-5)

    fit("other", "--seed_everything=1", overlays=["gpt2"], model=backbone("gpt2"))
    assert "another language model" in refused(["evaluate", run, "--lm_run", "other"])


@pytest.mark.slow
def test_a_language_model_must_not_have_seen_other_texts(run, fit, refused, backbone):
    for name, size in [("more", 120), ("fewer", 40)]:
        fit(name, f"--data.caps.train={size}", "--trainer.max_epochs=1", overlays=["gpt2"], model=backbone("gpt2"))
    assert "outside the training split" in refused(["evaluate", run, "--lm_run", "more"])
    evaluate(run, "--lm_run", "fewer")
    assert "language model: train capped at 40 of 600 texts" in tiny.results(run)["departures"]


def test_a_run_still_opens_when_a_detector_has_gained_a_setting(run, capsys):
    results = tiny.results(run)
    del results["detectors"]["md_pre"]["init_args"]["shrinkage"], results["detectors"]["gnome"]["weights"]
    Run(run).write_results(results)
    write_texts("more.jsonl", tiny.scores(run, "new_intents")["text"])
    evaluate(run, "--ood", "more=more.jsonl", "--detectors", "md_pre,gnome")
    new, other = (results["ood"][name]["msp"] for name in ("new_intents", "other_style"))
    row = [f"{100 * fmean([new[key], other[key], new[key]]):.0f}" for key in new]
    assert ["msp", *row] in map(str.split, capsys.readouterr().out.partition("mean of the 3 sets")[2].splitlines())


@pytest.mark.slow
def test_an_ensemble_adds_scores_and_averages_probabilities(run, fit, refused):
    fit("second", "--seed_everything=1")
    members, before = [run, Path("second")], tiny.snapshot(run)
    evaluate(*members, "--ensemble", "--run_dir", "out")
    results = tiny.results("out")
    assert (results["variant"], results["departures"]) == ("ensemble2", tiny.results(run)["departures"])
    for name in ("msp", "md_ft"):
        inside, outside = (
            np.sum([tiny.scores(each, split)[name] for each in members], 0) for split in ("test", "new_intents")
        )
        assert tiny.scores("out", "test")[name] == pytest.approx(inside)
        assert results["ood"]["new_intents"][name]["auroc"] == pytest.approx(
            roc_auc_score([0] * 40 + [1] * 20, [*inside, *outside])
        )
    probabilities = sum(softmax(load_file(Run(each).features("test", "ft.logits"))["values"], 1) for each in members)
    assert results["test"]["accuracy"] == np.mean(probabilities.argmax(1) == Run(run).read_split("test").labels)

    assert "already holds" in refused(["evaluate", *members, "--ensemble", "--run_dir", run])
    assert "has no scores of 'lof'" in refused(
        ["evaluate", *members, "--ensemble", "--run_dir", "more", "--detectors", "lof"]
    )
    assert "is an ensemble" in refused(["evaluate", "out", "--detectors", "lof"])
    fit("twin", "--ood.detectors=msp,md_ft")  # Another recipe, but the same weights.
    assert "one model" in refused(["evaluate", run, "twin", "--ensemble", "--run_dir", "more"])
    fit("resampled", "--data.sample_seed=1")  # The same sizes, but other texts.
    assert "differ in their data (train" in refused(["evaluate", run, "resampled", "--ensemble", "--run_dir", "more"])
    assert tiny.snapshot(run) == before


def test_the_documented_detector_loss_and_benchmark_work_from_the_current_folder(fit, refused, monkeypatch):
    shutil.copytree(tiny.ROOT / "docs/examples", ".", dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", [*sys.path])
    results = fit("mine", overlays=["mine.yaml"])
    assert (results["benchmark"], results["variant"], len(results["classes"])) == ("hidden_intents", "smoothed", 6)
    assert list(results["ood"]["hidden"]) == ["gnome", "cosine", "cosine_and_md"]
    train, test = (load_file(Run(Path("mine")).features(split, "ft.last_avg"))["values"] for split in ("train", "test"))
    labels = np.array(Run(Path("mine")).read_split("train").labels)
    expected = cdist(test, [train[labels == label].mean(0) for label in range(6)], "cosine").min(1) - 1
    assert tiny.scores("mine", "test")["cosine"] == pytest.approx(expected, abs=1e-6)
    evaluate("run", "--detectors", "mine.yaml")

    source = Path("my_ood.py")
    source.write_text(
        source.read_text().replace(".amax(1)", ".mean(dim=1)").replace("=self.smoothing", "=self.smoothing / 2")
    )
    del sys.modules["my_ood"]
    assert "source was" in refused(["evaluate", "mine", "--detectors", "mine.yaml"])
    changed = fit("changed", "--ood.detectors=[gnome]", overlays=["mine.yaml"])
    assert Run(Path("changed")).read_recipe()["model"]["loss"] != Run(Path("mine")).read_recipe()["model"]["loss"]
    assert changed["recipe"] != results["recipe"]
