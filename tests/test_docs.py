"""The docs' examples are real, and their links lead somewhere."""

import json
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import fmean

import pandas as pd
import pytest
import yaml

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.encoders.ngrams import CharacterNgrams
from lightning_ood.guard import choosing, fitting
from lightning_ood.scoring.presets import PRESETS
from lightning_ood.scoring.specs import resolve
from lightning_ood.serving.reloading import Current
from scripts import api_reference
from tests import tiny
from tests.serving.clients import client_of
from tests.serving.test_app import expected
from tests.tiny import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """Work in an empty folder that has the package's files where a clone has them."""
    (tmp_path / "lightning_ood").symlink_to(ROOT / "lightning_ood")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])  # A command adds the current folder.


def follow(page, options):
    """Do what a tutorial says, in order: save its files, and run its commands and code.

    `options` maps the name of a `lightning` command to further options for it.
    """
    names = {}
    steps = re.findall(r"(?:as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    for file, language, code in steps:
        if file:
            Path(file).write_text(code)
        elif language == "python":
            exec(code, names)
        elif language == "bash":
            for line in code.replace("\\\n", "").splitlines():
                program, *args = shlex.split(line, comments=True)
                if program == "lightning":
                    assert main([*args, *options.get(args[0], [])]) == 0
                elif program == "curl":  # The test has put the file there.
                    assert Path(args[-1].rpartition("/")[2]).is_file()
                else:
                    subprocess.run([program, *args], check=True)


@pytest.fixture
def tiny_default(monkeypatch, backbone):
    """The default encoder is a tiny one, and is kept although it knows few words."""
    monkeypatch.setattr(fitting, "BACKBONE", backbone())
    monkeypatch.setattr(choosing, "_MOST_UNKNOWN_BY_DEFAULT", 1)


def test_the_readmes_python_runs(capsys, clone, tiny_default):
    guard, detector = blocks("README.md", "python")
    exec(guard, {})
    assert capsys.readouterr().out.split()[0] in tiny.LABELS
    exec(detector, {})
    assert float(capsys.readouterr().out) > 0.9


@pytest.mark.slow
def test_the_readmes_example_prints_what_the_readme_shows(capsys, clone):
    exec(blocks("README.md", "python")[0], {})
    assert [capsys.readouterr().out] == blocks("README.md", "text")


@pytest.mark.slow
def test_the_engineers_tutorial(capsys, clone, backbone):
    follow("docs/tutorial-guard.md", {"fit": [f"--model.backbone={backbone()}", "--trainer.logger=false"]})
    printed = capsys.readouterr().out
    assert "ask a person (empty)" in printed
    assert "Guard: detector kernel, 510 calibration texts, alpha 0.05" in printed
    scored = pd.read_csv("scored.csv")
    assert list(scored.accepted) == [each.accepted for each in Guard.load("my-guard").predict(scored.text)]


@pytest.mark.slow
def test_the_tutorial_on_traffic_prints_what_it_shows(capsys, clone, real_data):
    for path in (real_data / "open_set/hint3").glob("curekart_*.csv"):
        Path(path.name).write_bytes(path.read_bytes())
    follow("docs/tutorial-traffic.md", {"fit": ["--trainer.logger=false", "--report.enabled=false"]})
    printed, shown = capsys.readouterr().out, "".join(blocks("docs/tutorial-traffic.md", "text")).replace("...\n", "")
    without_figures = partial(re.sub, r" *[\d.]+", "")  # A close verdict can differ between processors.
    assert {*without_figures(shown).splitlines()} <= {*without_figures(printed).splitlines()}
    assert json.loads(Path("assessment.json").read_bytes())["precision"] > 0.8


def test_the_page_on_learning_reaches_its_goal(monkeypatch):
    monkeypatch.setattr(Guard, "fit", partial(Guard.fit, backbone=CharacterNgrams()))  # A tiny model labels too badly.
    sample = [*tiny.TEST, *tiny.NEW_INTENTS[9:19]] * 5
    truth = [*tiny.TRUTH, *["fallback"] * 10] * 5
    names = {"texts": tiny.TEXTS, "labels": tiny.LABELS, "logged_texts": tiny.NEW_INTENTS}
    names |= {"new_texts": tiny.NEW_INTENTS[:9], "new_labels": ["fallback"] * 9}
    names |= {"sample": sample, "sample_labels": truth}
    [code] = blocks("docs/learning.md", "python")
    exec(code, names)

    def precision(alpha):
        verdicts = zip(names["guard"].predict(sample, alpha=alpha), truth, strict=True)
        return fmean(each.prediction == label for each, label in verdicts if each.accepted)

    before, after = precision(0.05), precision(None)
    assert names["assessment"].precision == pytest.approx(before)
    assert before < 0.8 <= after < 0.9
    assert names["guard"].parent and names["assessment"].texts == len(sample)


@pytest.mark.slow
def test_the_researchers_tutorial(clone, backbone):
    small = [f"model.backbone={backbone()}", "data.caps={train: 100, validation: 30, test: 40, ood: 20}"]
    fit = [f"--{option}" for option in [*small, "trainer.max_epochs=1"]]
    sweep = [f"--set={option}" for option in [*small, "trainer.logger=false", "report.enabled=false"]]
    follow("docs/tutorial-research.md", {"fit": fit, "sweep": [*sweep, "--seeds=0"]})  # Each run starts a process.
    run = Path("runs/quickstart/seed-0")
    assert {"gnome", "knn_ft", "cosine"} <= set(tiny.results(run)["ood"]["new_intents"])
    assert any("track/new_intents/md_ft/auroc" in row for row in tiny.wandb_history(run))
    assert {tiny.results(run)["variant"] for run in Path("runs/losses").glob("*/seed-0")} == {"ce", "scl"}
    for name in ("figures/dynamics.pdf", "figures/detectors.tex", "losses.html", "tables/detectors_quickstart.tex"):
        assert Path(name).is_file()


def test_the_worked_examples_are_those_that_the_tests_run():
    detector, encoder, loss, benchmark = (
        code for code in blocks("docs/extending.md", "python") if code.startswith("class ")
    )
    assert all(code in (ROOT / "docs/examples/my_ood.py").read_text() for code in (detector, loss, benchmark))
    assert encoder in (ROOT / "docs/examples/my_encoder.py").read_text()
    assert all(part in (ROOT / "docs/examples/mine.yaml").read_text() for part in blocks("docs/extending.md", "yaml"))


def test_the_example_encoder_fits_saves_and_loads(clone, monkeypatch, refused):
    monkeypatch.syspath_prepend(ROOT / "docs/examples")
    [code] = (code for code in blocks("docs/extending.md", "python") if "import Trigrams" in code)
    names = {"texts": tiny.TEXTS, "labels": tiny.LABELS}
    exec(code, names)
    assert (names["verdict"].prediction, names["verdict"].accepted) == ("cancel_order", True)
    assert "my_encoder.Trigrams" in refused(["export", "own-guard"])
    assert "cannot be exported" in refused(["export", "own-guard", "--allow_user_classes"])


def test_the_api_reference_is_up_to_date():
    page = api_reference.PAGE.read_text(encoding="utf-8")
    assert page == api_reference.render(), "Run: python -m scripts.api_reference"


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


def test_the_request_on_the_page_on_serving_is_answered(quick_guard, tmp_path):
    quick_guard.save(tmp_path)
    [(route, header, value, body)] = re.findall(
        r"curl localhost:8000(\S+) -H '(.*?): (.*?)'.*?-d '(.*?)'", blocks("docs/serving.md", "bash")[1], re.DOTALL
    )
    client = client_of(Current(tmp_path, Guard.load))
    answer = client.post(route, content=body, headers={header: value})
    assert answer.json() == expected(quick_guard, json.loads(body)["texts"])
    documented = set(re.findall(r"`(guard_[a-z_]+)", (ROOT / "docs/serving.md").read_text()))
    assert documented == set(re.findall(r"# TYPE (guard_\w+)(?<!_created) ", client.get("/metrics").text))


def test_the_guards_page_runs(tmp_path, monkeypatch, tiny_default):
    monkeypatch.chdir(tmp_path)
    names = {"texts": tiny.TEXTS, "labels": tiny.LABELS, "todays_texts": tiny.FRESH, "fresh_texts": tiny.FRESH}
    for code in blocks("docs/guard.md", "python"):
        exec(code, names)
    assert Guard.load("my-guard-2").calibration_size == len(tiny.FRESH)
