"""What earlier releases stored must open, whole. Never rewrite an archive: add one for each new format.

Each `format-N.zip` holds a tiny `model`, a `finished` and a `stopped` run of it on the quickstart sample, a `frozen`
guard, a run on `pairs`, and in `expected.json` what the release that wrote them answered. `store.py` makes and
describes each other archive.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.errors import UserError
from lightning_ood.export.onnx_guard import OnnxGuard
from lightning_ood.modules import Generator
from lightning_ood.paraphrase import Predictor
from tests import tiny


@pytest.fixture(params=sorted(tiny.ROOT.glob("tests/stored/format-*.zip")), ids=lambda path: path.stem)
def expected(request, tmp_path, monkeypatch):
    return unpacked(request.param, tmp_path, monkeypatch)


@pytest.fixture(params=sorted(tiny.ROOT.glob("tests/stored/release-*.zip")), ids=lambda path: path.stem)
def released(request, tmp_path, monkeypatch):
    return unpacked(request.param, tmp_path, monkeypatch)


def unpacked(archive, folder, monkeypatch):
    monkeypatch.chdir(folder)
    shutil.unpack_archive(archive)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["finished", "frozen"])
def test_guards_give_the_same_verdicts(expected, name):
    for verdict, then in zip(Guard.load(name).predict(expected["texts"]), expected[name], strict=True):
        assert {key: getattr(verdict, key) for key in then} == pytest.approx(then, abs=1e-3)


def test_a_guard_in_format_1_can_be_assessed_and_tuned_but_not_updated(expected, refused):
    guard = Guard.load("frozen")
    guard.tune(tiny.TEST, [each.prediction for each in guard.predict(tiny.TEST)], 0.9).save("tuned")
    assert Guard.load("tuned").parent == guard.fingerprint
    for name in ("frozen", "tuned"):
        assert "Fit it once more" in refused(["update", name, f"--remove_classes={guard.classes[0]}", "--output=new"])


def test_the_predictor_gives_the_same_scores(expected):
    predictor = Predictor.load("pairs")
    for method, scores in expected["judgements"].items():
        found = [each.score for each in predictor.predict(expected["pairs"], method=method)]
        assert found == pytest.approx(scores, abs=1e-2)


def test_a_predictor_in_format_1_takes_a_share_and_in_its_run_has_probabilities(expected):
    pairs = list(zip(tiny.FRESH[:30], tiny.FRESH[30:60], strict=True))
    assert all(0 < each.probability < 1 for each in Predictor.load("pairs").predict(pairs, method="blend"))
    alone = Predictor.load(shutil.copytree("pairs/predictor", "alone"))
    judged = alone.calibrate(pairs, share=0.3).predict(pairs)
    assert (sum(each.prediction for each in judged), {each.probability for each in judged}) == (9, {None})
    with pytest.raises(UserError, match="Name its run"):
        alone.predict(pairs, method="blend")
    Path("results.json").write_text("[1]")  # Another program's file, where a run would have its own.
    assert Predictor.load("alone").predict(pairs[:1])[0].score is not None


@pytest.mark.parametrize("archive", sorted(tiny.ROOT.glob("tests/stored/predictor-*.zip")), ids=lambda path: path.stem)
def test_a_calibrated_predictor_gives_the_same_judgements(archive, tmp_path, monkeypatch):
    stored = unpacked(archive, tmp_path, monkeypatch)
    for method, judgements in stored["judgements"].items():
        found = Predictor.load("predictor").predict(stored["pairs"], method=method)
        for key in ("score", "probability"):
            assert [getattr(each, key) for each in found] == pytest.approx([each[key] for each in judgements], abs=1e-2)


@pytest.mark.parametrize("archive", sorted(tiny.ROOT.glob("tests/stored/pairs-*.zip")), ids=lambda path: path.stem)
def test_stopped_runs_on_pairs_continue_to_the_results_that_the_release_got(archive, tmp_path, monkeypatch):
    stored = unpacked(archive, tmp_path, monkeypatch)
    for name, then in stored.items():
        assert main(["fit", f"--config={name}/config.yaml", "--ckpt_path=last"]) == 0
        assert tiny.results(name)["recipe"] == then["recipe"]
        assert tiny.results(name)["test"] == pytest.approx(then["test"], abs=1e-3)
    assert Generator.load_from_checkpoint("gapx/models/positive/checkpoints/best.ckpt").variant == "positive"


def test_runs_are_extended_tested_and_reported_on(expected):
    Path("more.txt").write_text("\n".join(expected["texts"]))
    assert main(["evaluate", "finished", "--detectors=knn_ft", "--ood=more=more.txt"]) == 0
    assert set(tiny.results("finished")["ood"]["more"]) >= {"gnome", "knn_ft"}
    assert main(["test", "--run_dir=finished"]) == main(["report", "finished", "pairs"]) == 0


def test_a_stopped_run_continues_to_the_same_weights(expected):
    assert main(["fit", "--config=stopped/config.yaml", "--ckpt_path=last"]) == 0
    assert tiny.results("stopped")["recipe"] == tiny.results("finished")["recipe"]
    assert tiny.results("stopped")["test"]["loss"] == pytest.approx(tiny.results("finished")["test"]["loss"], abs=1e-3)


@pytest.mark.parametrize(("name", "load"), [("finished", Guard.load), ("export", lambda _: OnnxGuard("finished/onnx"))])
def test_a_compass_guard_and_its_export_give_the_same_verdicts(released, name, load):
    for verdict, then in zip(load(name).predict(released["texts"]), released[name], strict=True):
        assert {key: asdict(verdict)[key] for key in then} == pytest.approx(then, abs=1e-3)


@pytest.mark.parametrize("archive", sorted(tiny.ROOT.glob("tests/stored/guard-*.zip")), ids=lambda path: path.stem)
@pytest.mark.parametrize(("name", "load"), [("default", Guard.load), ("export", OnnxGuard)])
def test_a_default_guard_and_its_export_give_the_same_verdicts(archive, name, load, tmp_path, monkeypatch):
    stored = unpacked(archive, tmp_path, monkeypatch)
    for verdict, then in zip(load(name).predict(stored["texts"]), stored[name], strict=True):
        for key in ("prediction", "accepted", "confidence", "ood_score", "p_value"):
            assert getattr(verdict, key) == pytest.approx(then[key], abs=1e-3)


def test_a_bfloat16_guard_decides_as_it_did(released):
    """Its scores depend on how the processor rounds."""
    found = Guard.load("bfloat16").predict(released["texts"])
    for verdict, then in zip(found, released["bfloat16"], strict=True):
        assert (verdict.prediction, verdict.accepted) == (then["prediction"], then["accepted"])
        assert verdict.ood_score == pytest.approx(then["ood_score"], abs=0.1)


def test_a_run_that_stopped_within_an_epoch_ends_with_the_weights_that_the_release_got(released):
    before = tiny.weights("stopped")
    assert main(["fit", "--config=stopped/config.yaml", "--ckpt_path=last"]) == 0
    for name in ("last", "best"):
        torch.testing.assert_close(tiny.weights("stopped", name), tiny.weights("finished", name), atol=1e-4, rtol=0)
    assert max((weights - before[key]).abs().max() for key, weights in tiny.weights("stopped").items()) > 1e-3


def test_a_run_that_stopped_after_its_last_step_keeps_its_step_counts(released):
    before = tiny.results("finished")
    Path("finished/results.json").unlink()
    assert main(["fit", "--config=finished/config.yaml", "--ckpt_path=last"]) == 0
    assert [tiny.results("finished")[key] for key in ("steps", "departures")] == [before["steps"], before["departures"]]
