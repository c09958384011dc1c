"""`score`, `drift` and `recalibrate`."""

import csv
import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from lightning_ood import Guard
from lightning_ood.cli import main
from tests import tiny
from tests.tiny import FRESH, TEXTS

FIELDS = ["prediction", "confidence", "ood_score", "p_value", "accepted", "reason", "truncated"]


@pytest.fixture(autouse=True)
def _beside_a_guard(frozen_guard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frozen_guard.save("guard")
    Path("fresh.txt").write_text("\n".join(FRESH))


def printed(capsys, *args, code=0):
    capsys.readouterr()
    assert main([*map(str, args)]) == code
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_each_row_keeps_its_columns_and_gains_its_verdict(frozen_guard, capsys):
    texts = [*FRESH, "", "  ", "😀", "NA", "two\nlines", "order " * 200_000]
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["id", "Text", "reason"], *([f"{row:03}", text, "mine"] for row, text in enumerate(texts))]
        )
    verdicts = [{name: getattr(each, name) for name in FIELDS} for each in frozen_guard.predict(texts, alpha=0.2)]
    assert printed(capsys, "score", "guard", "a.csv", "--alpha", "0.2") == [
        {"id": f"{row:03}", "Text": text, "input_reason": "mine", **verdict}
        for row, (text, verdict) in enumerate(zip(texts, verdicts, strict=True))
    ]
    assert printed(capsys, "score", "guard", "a.csv", "--alpha", "0.2", "--output", "a.parquet") == []
    assert pq.read_table("a.parquet", columns=FIELDS).to_pylist() == verdicts


def test_a_broken_line_is_named_and_does_not_stop_the_others(capsys, caplog):
    Path("a.jsonl").write_text('{"text": "my order"}\n{"text": \n{"id": 3}\n{"text": "my refund"}\n')
    rows = printed(capsys, "score", "guard", "a.jsonl")
    assert [(row["p_value"] is None) and row["reason"] for row in rows] == [False, "unreadable", "empty", False]
    assert "a.jsonl, line 2: broken JSON" in caplog.text


def test_a_run_stands_for_its_guard_and_shows_neighbours(fit, capsys):
    fit("run", "--guard.store_texts=true", "--trainer.max_epochs=0")
    [row, *_] = printed(capsys, "score", "run", "fresh.txt", "--neighbours", "2")
    assert row | {"candidates": None} == {
        "text": FRESH[0],
        **asdict(Guard.load("run/guard").predict(FRESH, neighbours=2)[0]),
    }
    assert (row["prediction"], len(row["neighbours"])) == (None, 2)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["score", "guard", "fresh.txt", "--output", "./fresh.txt"], "fresh.txt"),
        (["score", "guard", "a.jsonl", "--output", "./a.jsonl"], "input"),
        (["score", "guard", "fresh.txt", "--alpha", "0.001", "--output", "a.jsonl"], "at least 999 calibration rows"),
        (["score", "guard", "fresh.txt", "--neighbours", "1"], "store_texts"),
        (["score", "guard", "empty.csv"], "empty.csv has no texts"),
        (["score", "nowhere", "fresh.txt"], "nowhere holds no guard"),
        (["drift", "guard", "header.csv"], "header.csv has no texts"),
        (["drift", "guard", "fresh.txt", "--min_effect", "5"], "min_effect is 5"),
        (["recalibrate", "guard", "fresh.txt", "--output", "guard"], "would change the guard"),
        (["recalibrate", "guard", "fresh.txt", "--output", "fresh.txt"], "is no guard"),
    ],
)
def test_mistakes_change_nothing(refused, args, message):
    Path("empty.csv").touch()
    Path("header.csv").write_text("text,label\n")
    Path("a.jsonl").write_text('{"text": "my order"}\n')
    before = tiny.snapshot(".")
    assert message in refused(args)
    assert tiny.snapshot(".") == before


def test_drift_exits_with_1_on_an_alarm(frozen_guard, capsys):
    assert printed(capsys, "drift", "guard", "fresh.txt") == [asdict(frozen_guard.drift(FRESH))]
    Path("moved.txt").write_text("\n".join([*FRESH, *("order " * (5 + row) for row in range(len(FRESH)))]))
    [found] = printed(capsys, "drift", "guard", "moved.txt", code=1)
    assert found["effect_size"] == pytest.approx(0.5, abs=0.1)


def test_recalibrate_writes_a_new_guard(frozen_guard):
    before = tiny.snapshot("guard")
    assert main(["recalibrate", "guard", "fresh.txt", "--output", "new"]) == 0
    assert Guard.load("new").predict(TEXTS) == frozen_guard.recalibrate(FRESH).predict(TEXTS)
    assert tiny.snapshot("guard") == before


def test_an_endless_pipe_into_head_ends_quietly():
    line = f"yes my order | {sys.executable} -m lightning_ood score guard - | head -1; exit ${{PIPESTATUS[1]}}"
    done = subprocess.run(["bash", "-c", line], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["text"] == "my order"


@pytest.mark.parametrize(
    ("command", "output"), [("score", "guard/guard.json"), ("score", "results.json"), ("recalibrate", "guard")]
)
def test_no_output_replaces_a_runs_files(finished, refused, tmp_path, command, output):
    run = shutil.copytree(finished, tmp_path / "run")
    (tmp_path / "fresh.txt").write_text("\n".join(tiny.FRESH))
    before = tiny.snapshot(run)
    source = run if command == "score" else finished
    assert "--output" in refused([command, source, tmp_path / "fresh.txt", "--output", run / output])
    assert tiny.snapshot(run) == before


def test_candidates_are_written_on_request(frozen_guard, capsys):
    rows = printed(capsys, "score", "guard", "fresh.txt", "--top_k", "2")
    assert [row["candidates"] for row in rows] == [
        asdict(each)["candidates"] for each in frozen_guard.predict(FRESH, top_k=2)
    ]


def test_the_summary_names_the_detector_and_counts_odd_texts(frozen_guard, tmp_path, capsys):
    frozen_guard.save(tmp_path / "guard")
    (tmp_path / "rows.csv").write_text(f'text,id\n"Urgent: it,1\nthe screen is 27",2\n{"order " * 99},3\n')
    assert (
        main(["score", *(str(tmp_path / name) for name in ("guard", "rows.csv")), f"--output={tmp_path}/out.csv"]) == 0
    )
    summary = " ".join(capsys.readouterr().err.split())
    assert frozen_guard.detector == "compass+frozen"
    assert "Scored 2 row(s) with the detector compass+frozen" in summary
    assert "1 50.00% truncated" in summary and "1 50.00% text with a line break" in summary
