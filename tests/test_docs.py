"""The docs' examples are real, and their links lead somewhere."""

import re
import runpy
import shlex
import subprocess
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest
import yaml
from fastapi.testclient import TestClient

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.guard import fitting
from lightning_ood.scoring.presets import PRESETS
from lightning_ood.scoring.specs import resolve
from tests import tiny
from tests.tiny import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_python_runs(capsys, tmp_path, monkeypatch, backbone):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fitting, "BACKBONE", backbone())
    guard, detector = blocks("README.md", "python")
    exec(guard, {"texts": tiny.TEXTS, "labels": tiny.LABELS})
    assert capsys.readouterr().out.split()[0] in tiny.LABELS
    exec(detector, {})
    assert float(capsys.readouterr().out) > 0.9


def test_the_worked_examples_are_those_that_the_tests_run():
    classes = [code for code in blocks("docs/extending.md", "python") if code.startswith("class ")]
    assert len(classes) == 3
    assert all(code in (ROOT / "docs/examples/my_ood.py").read_text() for code in classes)
    assert all(part in (ROOT / "docs/examples/mine.yaml").read_text() for part in blocks("docs/extending.md", "yaml"))


def test_the_detectors_on_their_page_exist():
    [config] = blocks("docs/detectors.md", "yaml")
    assert list(resolve(yaml.safe_load(config)["ood"]["detectors"])) == ["gnome", "md_unshrunk", "mostly_pre"]
    page = (ROOT / "docs/detectors.md").read_text()
    assert all(f"`{name}`" in page or f"`{re.sub(r'[a-z_]+_avg$', 'P', name)}`" in page for name in PRESETS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.is_file()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]


def test_from_a_csv_to_a_web_endpoint(tmp_path, monkeypatch, backbone):
    """The page's commands and code as written, except that a tiny model stands in for the default."""
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"text": tiny.TEXTS, "label": tiny.LABELS}).to_csv("tickets.csv", index=False)
    script = "".join(blocks("docs/serving.md", "bash")[:2])
    for program, *args in (shlex.split(line, comments=True) for line in script.splitlines()):
        quick = [f"--model.backbone={backbone()}", "--trainer.logger=false"] * (args[0] == "fit")
        assert (main([*args, *quick]) if program == "lightning" else subprocess.call([program, *args])) == 0
    [code] = blocks("docs/serving.md", "python")
    Path("app.py").write_text(code)
    client = TestClient(runpy.run_path("app.py")["app"])
    texts = [*tiny.FRESH[:20], "", "order " * 30]
    answer = client.post("/classify", json={"texts": texts}).json()
    assert answer == list(map(asdict, Guard.load("my-guard").predict(texts)))
    assert [each["reason"].partition(":")[0] for each in answer[-2:]] == ["empty", "unfamiliar"]
    assert "calibration rows" in client.post("/classify", json={"texts": texts, "alpha": 1e-4}).json()["detail"]
    assert client.post("/classify", json={"texts": ["a"] * 257}).status_code == 422


def test_the_guards_page_runs(tmp_path, monkeypatch, backbone):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fitting, "BACKBONE", backbone())
    names = {"texts": tiny.TEXTS, "labels": tiny.LABELS, "todays_texts": tiny.FRESH, "fresh_texts": tiny.FRESH}
    for code in blocks("docs/guard.md", "python"):
        exec(code, names)
    assert Guard.load("my-guard-2").calibration_size == len(tiny.FRESH)
