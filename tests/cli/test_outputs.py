"""An output replaces only an earlier version of itself."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.encoders.ngrams import CharacterNgrams
from tests import tiny
from tests.guard.test_assessment import TRAFFIC, TRAFFIC_LABELS

NEW_GUARDS = ["update {} traffic.csv", "recalibrate {} traffic.csv", "assess {} traffic.csv --precision=0.5"]


@pytest.fixture(autouse=True)
def _beside_a_guard(quick_guard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quick_guard.save("guard")
    pd.DataFrame({"text": TRAFFIC, "label": TRAFFIC_LABELS}).to_csv("traffic.csv")


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("score guard traffic.csv --output week.csv", "week.csv"),
        ("assess guard traffic.csv --report week.html", "week.json"),
        ("assess guard traffic.csv", "assessment.html"),
        ("discover guard traffic.csv --output week.csv", "week.html"),
    ],
)
def test_a_file_is_replaced_only_if_the_command_wrote_it_and_nobody_changed_it(refused, line, file):
    Path(file).write_text("my own work")
    before = tiny.snapshot(".")
    assert f"{file} may be an input or someone's work" in refused(line.split())
    assert tiny.snapshot(".") == before
    assert main([*line.split(), "--overwrite"]) == 0
    first = Path(file).read_bytes()
    if line.startswith("discover"):
        Path("week.csv").unlink()
    assert main([*line.split(), "--alpha=0.3"]) == 0
    assert Path(file).read_bytes() not in (first, b"my own work")
    Path(file).write_bytes(edited := Path(file).read_bytes() + b" ")
    assert "--overwrite" in refused(line.split()) and Path(file).read_bytes() == edited


def test_another_commands_output_is_not_replaced_and_a_failure_claims_nothing(refused):
    assert main(["score", "guard", "traffic.csv", "--output=week.json"]) == 0
    assert "week.json may be" in refused(["assess", "guard", "traffic.csv", "--report=week.html"])
    Path("mine.csv").write_text("my own work")
    assert "top_k" in refused(["score", "guard", "traffic.csv", "--output=mine.csv", "--top_k=-1", "--overwrite"])
    assert "mine.csv may be" in refused(["score", "guard", "traffic.csv", "--output=mine.csv"])
    Path("empty.csv").touch()  # As `mktemp` leaves it.
    assert main(["score", "guard", "traffic.csv", "--output=empty.csv"]) == 0


@pytest.mark.parametrize("line", NEW_GUARDS)
def test_an_unrelated_guard_is_not_replaced(quick_guard, refused, line):
    Guard.fit(tiny.TEXTS[:50], tiny.LABELS[:50], backbone=CharacterNgrams()).save("other")
    args, before = [*line.format("guard").split(), "--output=other"], tiny.snapshot(".")
    assert "other holds a guard that is not known to be related" in refused(args) and tiny.snapshot(".") == before
    assert main([*args, "--overwrite"]) == 0 and Guard.load("other").parent == quick_guard.fingerprint


@pytest.mark.parametrize("line", NEW_GUARDS[:2])
def test_a_served_guard_is_replaced_by_any_relative(quick_guard, line):
    shutil.copytree("guard", "served")
    distant = quick_guard.update(["one"], ["fallback"]).update(["two"], ["fallback"]).update(["three"], ["fallback"])
    distant.save("distant")
    for source in ("distant", "guard", "guard"):
        assert main([*line.format(source).split(), "--output=served"]) == 0
        assert Guard.load("served").parent == Guard.load(source).fingerprint


def test_a_report_keeps_a_table_that_was_edited(finished, refused):
    args = ["report", str(shutil.copytree(finished, "run")), "--export=tables"]
    Path("run/report.html").write_text("the run's own page, from an earlier release")
    assert main(args) == 0
    table = next(Path("tables").glob("*.tex"))
    table.write_text("edited for the paper")
    assert f"{table} may be" in refused(args) and table.read_text() == "edited for the paper"
