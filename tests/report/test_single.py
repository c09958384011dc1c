"""The report on one run."""

import os
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_ood.cli import main
from lightning_ood.metrics import bootstrap
from lightning_ood.metrics.functional import OOD_METRICS
from lightning_ood.report import score_plots, single
from lightning_ood.report.document import Table
from lightning_ood.report.export import _GLYPHS, latex
from tests import tiny
from tests.pages import Page, rows
from tests.tiny import LABELS, TEXTS

REPORT = "--report.enabled=true"
ODD = ["<script>alert(1)</script>", "$x$", "_a_b", "=1+1", "5% & #1 {~^\\} | [x]"]


@pytest.fixture(scope="module")
def odd(backbone, tmp_path_factory):
    """A run whose texts, labels and files are full of markup."""
    folder = tmp_path_factory.mktemp("odd") / "<script>$x$_1"
    folder.mkdir()
    names = dict(zip(sorted(set(LABELS)), ODD * 2, strict=True))
    texts = [f"{ODD[row % 5]} {text}" for row, text in enumerate(TEXTS)]
    pd.DataFrame({"text": texts, "label": map(names.get, LABELS)}).to_csv(folder / "<b>$x$_.csv", index=False)
    options = [f"--data.train={folder}/<b>$x$_.csv", "--data.holdout_classes=['=1+1']", "--trainer.max_epochs=1"]
    options += [f"--model.backbone={backbone()}", "--trainer.logger=false", f"--run_dir={folder}/run"]
    assert main(["fit", "--config=custom", *options]) == 0
    assert main(["report", f"{folder}/run", f"--output={folder}/again.html", f"--export={folder}/out"]) == 0
    return folder


@pytest.mark.slow
def test_fit_writes_the_report_that_the_command_writes(odd):
    assert (odd / "run/report.html").read_bytes() == (odd / "again.html").read_bytes()
    page = Page(odd / "again.html")
    pictures = ["dynamics", "tracking", "histograms", "roc", "coverage", "tsne"]
    assert page.parts == ["detectors", *pictures, "guard", "mistakes", "missed"]
    results = tiny.results(odd / "run")
    best = max(row["auroc"] for row in [*results["ood"]["holdout"].values(), results["guard"]["ood"]["holdout"]])
    test = pd.DataFrame(tiny.scores(odd / "run", "test"))
    assert f"right on {sum(test.label == test.prediction)} of {len(test)} test texts" in page.text
    assert f"has AUROC {100 * best:.0f} against holdout" in page.text
    assert "SentLen probe (derived)" in page.picture_texts
    assert all((odd / f"out/{name}.pdf").read_bytes().startswith(b"%PDF") for name in pictures)


def test_the_tables_hold_the_runs_figures_and_departures(odd):
    results = tiny.results(odd / "run")
    expected = {"the guard": results["guard"]["ood"]["holdout"]} | results["ood"]["holdout"]
    assert [row["Detector"] for row in rows(odd / "out/detectors.csv")] == list(expected)
    for row in rows(odd / "out/detectors.csv"):
        assert float(row["FAR95"]) == expected[row["Detector"]]["far95"]
        assert float(row["AUROC low"]) < float(row["AUROC"]) < float(row["AUROC high"])
        assert row["Departures"] == "; ".join(results["departures"]) != ""
    assert all("Departures: hidden from" in (odd / f"out/detectors.{form}").read_text() for form in ("md", "tex"))
    test = pd.DataFrame(tiny.scores(odd / "run", "test"))
    worst = test[test.label != test.prediction].nlargest(15, "confidence")
    assert [int(row["Row"]) - 1 for row in rows(odd / "out/mistakes.csv")] == list(worst.index)


def test_markup_stays_text(odd):
    page = Page(odd / "again.html")
    assert not {"script", "b"} & {tag for tag, _ in page.tags}
    assert all(text in page.text for text in ODD)
    assert {f"test: {name}" for name in ODD if name != "=1+1"} <= page.picture_texts
    places = [value for _, attrs in page.tags for key, value in attrs.items() if key in ("src", "href")]
    assert all(place.startswith(("data:", "#")) for place in places)
    latex, markdown = ((odd / f"out/guard.{form}").read_text() for form in ("tex", "md"))
    assert all(text in latex for text in [r"\textless{}script\textgreater{}", r"\$x\$", r"\_a\_b", r"5\% \& \#1 \{"])
    assert all(text in markdown for text in [r"\<script\>", r"\$x\$", r"\_a\_b", r"\| \[x\]"])
    texts = [row["Text"] for name in ("mistakes", "missed") for row in rows(odd / f"out/{name}.csv")]
    assert {text[:2] for text in texts if "=1+1" in text} == {"'="}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_latex_compiles(odd, tmp_path):
    body = "".join(path.read_text() + "\\newpage\n" for path in odd.glob("out/*.tex"))
    body += latex(Table("signs", "Signs", [{"Text": f"{_GLYPHS} ≥ 😀 注文"}]))
    (tmp_path / "all.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}")
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "all"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout.decode(errors="replace")[-2000:]


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_it_opens_in_a_browser_with_nothing_on_the_console(odd, tmp_path):
    """The page's policy turns any request into a console error, as the second page shows."""

    def console(page):
        flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
        flags += " disable-sync enable-logging=stderr dump-dom" + " no-sandbox" * (os.geteuid() == 0)
        line = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}", page.as_uri()]
        done = subprocess.run(line, capture_output=True, text=True, timeout=300)
        assert "The most confident mistakes" in done.stdout
        return [line for line in done.stderr.splitlines() if "CONSOLE" in line]

    assert console(odd / "again.html") == []
    (tmp_path / "asks.html").write_text((odd / "again.html").read_text().replace("<h1>", '<img src="a.png"><h1>'))
    assert console(tmp_path / "asks.html")


@pytest.mark.parametrize("sizes", [(1, 1), (20, 7), (41, 100)])
def test_a_resample_by_counts_equals_one_by_copies(sizes):
    generator = torch.Generator().manual_seed(0)
    scores = [torch.randint(12, (size,), generator=generator).double() + side for side, size in enumerate(sizes)]
    draws = [torch.randint(size, (30, size), generator=generator) for size in sizes]
    counts = [torch.stack([row.bincount(minlength=len(row)) for row in rows]).int() for rows in draws]
    expected = [
        [OOD_METRICS[name](scores[0][inside], scores[1][outside]) for name in ("auroc", "far95", "frr95")]
        for inside, outside in zip(*draws, strict=True)
    ]
    np.testing.assert_allclose(bootstrap._Ranking(*scores).metrics(*counts), expected)


def test_the_interval_is_scipys():
    from scipy import stats

    inside, outside = np.random.default_rng(0).normal(size=(2, 150)) + np.array([[0], [1]])

    def auroc(inside, outside, axis):
        return stats.mannwhitneyu(outside, inside, axis=axis).statistic / 150**2

    expected = stats.bootstrap(
        (inside, outside), auroc, n_resamples=3000, method="percentile", random_state=0
    ).confidence_interval
    found = bootstrap.intervals({"a": torch.from_numpy(inside)}, {"a": torch.from_numpy(outside)})
    assert found["a"]["auroc"] == pytest.approx(tuple(expected), abs=0.008)


def test_the_threshold_drawn_is_that_of_far95():
    inside, outside = np.random.default_rng(0).normal(size=(2, 53))
    assert (outside <= score_plots.threshold(inside)).mean() == OOD_METRICS["far95"](inside, outside)


@pytest.mark.parametrize(
    ("options", "overlays", "parts"),
    [
        (["--trainer.max_epochs=0"], [], "detectors histograms roc tsne guard missed"),
        (
            ["--ood.detectors=msp", "--guard.detector=null", "--ood.track_size=0"],
            [],
            "detectors histograms roc coverage mistakes missed",
        ),
        ([], ["gpt2"], "detectors dynamics tracking histograms roc missed"),
    ],
)
def test_other_kinds_of_run(fit, backbone, tmp_path, options, overlays, parts):
    fit(tmp_path, REPORT, *options, overlays=overlays, model=backbone(*overlays))
    assert Page(tmp_path / "report.html").parts == parts.split()


@pytest.mark.parametrize("labels", [None, ["only"], ["a", "b"]])
def test_a_few_rows_and_no_ood_set(backbone, tmp_path, labels):
    columns = {"text": TEXTS[:12]} | ({"label": labels * (12 // len(labels))} if labels else {})
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
    options = [f"--data.train={tmp_path}/a.csv", f"--model.backbone={backbone()}", f"--run_dir={tmp_path}/run"]
    assert main(["fit", "--config=custom", *options, "--trainer.logger=false", "--trainer.max_epochs=1"]) == 0
    assert "the guard rejects" in Page(tmp_path / "run/report.html").text


def test_evaluate_brings_the_report_up_to_date(odd, tmp_path):
    run = shutil.copytree(odd / "run", tmp_path / "run")
    shutil.rmtree(run / "features")
    assert main(["evaluate", str(run), "--detectors", "knn_pre"]) == 0
    assert "knn_pre" in Page(run / "report.html").picture_texts


def test_a_failing_report_costs_the_run_nothing(fit, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(single, "report_on", None)
    assert fit(tmp_path, REPORT)["ood"]
    assert "The report was not written" in capsys.readouterr().err


def test_mistakes(finished, refused, tmp_path):
    assert "holds no run" in refused(["report", tmp_path / "nothing"])
    assert "name an .html file" in refused(["report", finished, "--output", finished / "results.json"])
    assert "Cannot write to" in refused(["report", finished, "--output", finished / "results.json/report.html"])
