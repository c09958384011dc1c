"""What earlier releases stored must open, whole. Never rewrite an archive: add one for each new format.

Each holds a tiny `model`, a `finished` and a `stopped` run of it on the quickstart sample, a `frozen` guard, a run on
`pairs`, and in `expected.json` what the release that wrote them answered.
"""

import json
import shutil
from pathlib import Path

import pytest

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.paraphrase import Predictor
from tests import tiny


@pytest.fixture(params=sorted(tiny.ROOT.glob("tests/stored/*.zip")), ids=lambda path: path.stem)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(request.param)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["finished", "frozen"])
def test_guards_give_the_same_verdicts(expected, name):
    for verdict, then in zip(Guard.load(name).predict(expected["texts"]), expected[name], strict=True):
        assert {key: getattr(verdict, key) for key in then} == pytest.approx(then, abs=1e-3)


def test_the_predictor_gives_the_same_scores(expected):
    predictor = Predictor.load("pairs")
    for method, scores in expected["judgements"].items():
        found = [each.score for each in predictor.predict(expected["pairs"], method=method)]
        assert found == pytest.approx(scores, abs=1e-2)


def test_runs_are_extended_tested_and_reported_on(expected):
    Path("more.txt").write_text("\n".join(expected["texts"]))
    assert main(["evaluate", "finished", "--detectors=knn_ft", "--ood=more=more.txt"]) == 0
    assert set(tiny.results("finished")["ood"]["more"]) >= {"gnome", "knn_ft"}
    assert main(["test", "--run_dir=finished"]) == main(["report", "finished", "pairs"]) == 0


def test_a_stopped_run_continues_to_the_same_weights(expected):
    assert main(["fit", "--config=stopped/config.yaml", "--ckpt_path=last"]) == 0
    assert tiny.results("stopped")["recipe"] == tiny.results("finished")["recipe"]
    assert tiny.results("stopped")["test"]["loss"] == pytest.approx(tiny.results("finished")["test"]["loss"], abs=1e-3)
