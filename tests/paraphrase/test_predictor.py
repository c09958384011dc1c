"""A finished run's predictor, in Python and through `paraphrase score` and `calibrate`."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lightning_ood.cli import main
from lightning_ood.data import PairData
from lightning_ood.errors import UserError
from lightning_ood.paraphrase import Judgement, Predictor
from lightning_ood.paraphrase.formulas import METHODS
from tests import tiny

SAMPLE = PairData("questions").corpus


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pairs_of(table):
    return list(zip(table["text1"], table["text2"], strict=True))


@pytest.mark.parametrize("method", METHODS)
def test_the_predictor_gives_the_runs_scores_with_no_needless_pass(run, passes, method):
    table = {key: [*own, *tiny.scores(run, "statements")[key]] for key, own in tiny.scores(run, "validation").items()}
    judged = Predictor.load(run).predict(pairs_of(table), method=method)
    assert [each.score for each in judged] == pytest.approx(table[method], abs=1e-3)
    assert [each.prediction for each in judged] == [int(score > 0) for score in table[method]]
    size, far, sure = (sum(value >= limit for value in table["unfamiliarity"]) for limit in (0, 0.9, 1))
    assert 0 < far < size
    expected = {
        "idp": {"Conditional": 4 * size},
        "oodp": {"Conditional": 2 * size},
        "gap": {"Joint": size, "Conditional": 4 * size - 2 * sure},
        "gapx": {"Joint": size, "CrossEncoder": size - far, "Conditional": 4 * far - 2 * sure},
        "classifier": {"CrossEncoder": size},
    }
    assert passes == expected[method]
    if method == "gapx":
        assert [each.unfamiliarity for each in judged] == pytest.approx(table["unfamiliarity"], abs=1e-4)
        assert [each.branch for each in judged] == ["gap" if v >= 0.9 else "classifier" for v in table["unfamiliarity"]]


def test_the_default_is_the_blend_and_for_a_few_pairs_the_classifier(run, passes, capsys):
    table, predictor = tiny.scores(run, "statements"), Predictor.load(run)
    pairs = pairs_of(table)
    [single] = predictor.predict(pairs[:1])
    assert passes == {"Joint": 1, "CrossEncoder": 1}
    expected = table["classifier"][0], table["unfamiliarity"][0]
    assert (single.score, single.unfamiliarity) == pytest.approx(expected, abs=1e-3)
    for size, method in [(19, "classifier"), (len(pairs), "blend")]:
        pd.DataFrame(pairs[:size], columns=["text1", "text2"]).to_csv("new.csv", index=False)
        assert main(["paraphrase", "score", str(run), "new.csv"]) == 0
        printed = capsys.readouterr()
        assert method in printed.err.partition("Scored")[2].splitlines()[0]
        from_file = [json.loads(line)["score"] for line in printed.out.splitlines()]
        from_python = [each.score for each in predictor.predict(iter(pairs[:size]))]
        assert from_file + from_python == pytest.approx(2 * table[method][:size], abs=1e-3)


def test_a_saved_predictor_loads_offline_in_a_new_process(run, tmp_path):
    predictor, pairs = Predictor.load(run), SAMPLE.test.pairs[:20]
    predictor.save("here")
    (tmp_path / "here").rename("there")
    code = (
        "import dataclasses, json, socket, sys; socket.socket.connect = None\n"
        "from lightning_ood.paraphrase import Predictor\n"
        "judged = Predictor.load('there').predict(json.load(sys.stdin))\n"
        "print(json.dumps([list(map(dataclasses.asdict, judged)), list(sys.modules)]))"
    )
    environment = os.environ | {"HF_HOME": str(tmp_path / "empty")}
    output = subprocess.check_output([sys.executable, "-c", code], input=json.dumps(pairs).encode(), env=environment)
    judged, imported = json.loads(output)
    assert judged == list(map(asdict, predictor.predict(pairs)))
    assert not {"pytorch_lightning", "wandb", "matplotlib"} & set(imported)
    [weights] = tmp_path.glob("there/parts-*/negative/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match="cut short"):
        Predictor.load("there")


def test_odd_pairs_from_python(run):
    predictor = Predictor.load(run)
    good, *others = predictor.predict(
        [("my order", "the order"), ("", "a"), ("a", None), (7, "a"), ("a " * 10**6, "a")]
    )
    assert predictor.predict(zip(["my order"], ["the order"], strict=True))[0].score == pytest.approx(
        good.score, abs=1e-3
    )
    assert others[:3] == [Judgement(reason=reason) for reason in ("empty", "empty", "not_text")]
    assert (good.truncated, others[3].truncated, others[3].reason) == (False, True, None)
    [shifted], [own] = (predictor.predict([("a", "b")], method="oodp", c=c) for c in (predictor.c + 1, None))
    assert shifted.score - own.score == pytest.approx(1)
    for pairs in (("ab", "cd"), [("a", "b", "c")]):
        with pytest.raises(UserError, match="two texts for each pair"):
            predictor.predict(pairs)


def test_score_writes_a_row_for_each_row(run, capsys, refused, tmp_path):
    rows = [["my order", "=the order"], ["a", ""], ["order " * 99, "007"]]
    pd.DataFrame(rows, columns=["Q1", "text2"]).assign(score=[1, 2, 3]).to_csv("new.csv", sep=";", index=False)
    assert "--text1_column" in refused(["paraphrase", "score", run, "new.csv"])
    assert main(["paraphrase", "score", str(run), "new.csv", "--text1_column=q1"]) == 0
    out, err = capsys.readouterr()
    expected = zip(rows, "123", Predictor.load(run).predict(rows), strict=True)
    assert list(map(json.loads, out.splitlines())) == [
        {"Q1": a, "text2": b, "input_score": number, **asdict(each)} for (a, b), number, each in expected
    ]
    assert all(f"1   33.33%  {name}" in err for name in ("empty", "truncated"))
    (tmp_path / "odd.jsonl").write_text('{"text1": "a", "text2": ["b"]}\n{"text1": "a", "text2": 7}\n')
    assert main(["paraphrase", "score", str(run), "odd.jsonl", "--output=out.parquet"]) == 0
    assert pd.read_parquet("out.parquet").reason.fillna("").tolist() == ["unreadable", ""]
    assert "own files" in refused(["paraphrase", "score", run, "odd.jsonl", f"--output={run}/results.json"])


def test_a_file_of_pairs_is_always_a_table(run, refused):
    Path("none.txt").write_text("text1,text2\n")
    assert main(["paraphrase", "score", str(run), "none.txt"]) == 0
    Path("other.txt").write_text("question1,question2\na,b\n")
    assert "question2" in refused(["paraphrase", "score", run, "other.txt"])
    assert all("paraphrase score" in refused(["score", path, "other.txt"]) for path in (run, run / "predictor"))


def test_the_python_on_the_docs_page_runs(run, capsys):
    shutil.copytree(run / "predictor", "runs/paraphrase-custom/seed-0/predictor")
    exec((tiny.ROOT / "docs/paraphrase.md").read_text().split("```python")[1].partition("```")[0], {})
    prediction, score, _, branch = capsys.readouterr().out.split()
    assert (int(prediction), branch) == (float(score) > 0, "classifier")


def test_a_share_in_a_file_in_python_and_in_a_stored_rule(run, capsys, passes):
    table = tiny.scores(run, "statements")
    pairs, predictor = pairs_of(table), Predictor.load(run)
    assert [each.score for each in predictor.predict(pairs, method="blend")] == pytest.approx(table["blend"], abs=1e-3)
    pd.DataFrame([*pairs, ("", "empty")], columns=["text1", "text2"]).to_csv("new.csv", index=False)
    capsys.readouterr()
    assert main(["paraphrase", "score", str(run), "new.csv", "--share=0.25"]) == 0
    printed = capsys.readouterr()
    *rows, empty = map(json.loads, printed.out.splitlines())
    expected = predictor.predict(pairs, share=0.25)
    assert [row["probability"] for row in rows] == pytest.approx([each.probability for each in expected], abs=1e-4)
    assert np.mean([row["probability"] for row in rows]) == pytest.approx(0.25)
    assert (empty["reason"], empty["probability"]) == ("empty", None) and "25% (given)" in printed.err

    assert main(["paraphrase", "calibrate", str(run), "new.csv", "--share=0.25", "--output=stored"]) == 0
    stored = Predictor.load("stored")
    passes.clear()
    assert [stored.predict([pair])[0].score for pair in pairs] == pytest.approx(
        [each.score for each in expected], abs=1e-3
    )
    assert "Joint" not in passes
    assert [each.score for each in stored.predict(pairs, method="gapx")] == pytest.approx(table["gapx"], abs=1e-3)
    assert predictor.predict([], share=0.3) == [] and predictor.predict([("", "")], method="blend")[0].reason == "empty"


def test_calibrating_on_partly_labelled_pairs(run, refused, capsys):
    frame = pd.DataFrame(tiny.scores(run, "statements"))[["text1", "text2", "label"]]
    frame.assign(label=frame.label.where(frame.index % 3 > 0)).to_csv("sample.csv")
    command = ["paraphrase", "calibrate", str(run), "sample.csv", "--output=stored"]
    assert main(command) == 0
    assert "From 24 pairs and 16 labels" in capsys.readouterr().out
    direct = Predictor.load(run).calibrate(pairs_of(frame), pd.read_csv("sample.csv").label)
    assert Predictor.load("stored").predict(pairs_of(frame)) == direct.predict(pairs_of(frame))
    flipped = direct.calibrate([("", ""), *pairs_of(frame)], [1, *(1 - pd.read_csv("sample.csv").label)])
    assert flipped._state.rule.pairs == 24 and flipped._state.rule.weights != direct._state.rule.weights
    frame.rename(columns={"label": "is_duplicate"}).to_csv("sample.csv")
    assert main(command) == 0 and "--label_column" in capsys.readouterr().out
    for rows, cause in [
        (frame.assign(label=1), "one label"),
        (frame.assign(label="maybe"), "line 2"),
        (frame[:9].drop(columns="label"), "at least 20"),
    ]:
        rows.to_csv("sample.csv")
        assert cause in refused(command)


def test_the_commands_replace_only_their_own_earlier_outputs(run, refused):
    pd.DataFrame(tiny.scores(run, "statements"))[["text1", "text2", "label"]].to_csv("sample.csv")
    Path("mine.csv").write_text("my own work")
    assert "mine.csv may be" in refused(["paraphrase", "score", run, "sample.csv", "--output=mine.csv"])
    other = Predictor.load(run)
    for model in other._state.models.values():
        for weights in model.parameters():
            weights.data += 1
    other.save("other")
    command = ["paraphrase", "calibrate", str(run), "sample.csv", "--output=other"]
    assert "holds a predictor that is not known to be related" in refused(command)
    assert main([*command, "--overwrite"]) == 0 and main(command) == 0
