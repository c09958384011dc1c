"""The report on many runs, from invented results whose means are easy to work out."""

import json
import shutil

import pytest

from lightning_ood.catalogue.registry import BENCHMARKS
from lightning_ood.cli import main
from lightning_ood.experiments.reporting import write_report
from lightning_ood.files import digest
from lightning_ood.report import published
from lightning_ood.report.dynamics import across_seeds
from lightning_ood.report.record import FinishedRun
from lightning_ood.runs.directory import Run
from tests import tiny
from tests.pages import Page, rows


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def invent(tmp_path):
    def run(benchmark, seed, far95, lr=2e-5, variant="ce", name=None, detectors=None, **changes):
        recipe = {"model": {"lr": lr, "loss": variant}, "trainer": {}, "data": {"benchmark": benchmark}, "ood": {}}
        detectors, sets = detectors or {"md_ft": {}}, list(BENCHMARKS[benchmark].ood)
        run = Run(tmp_path / "runs" / (name or f"{benchmark}-{variant}-{lr}-{seed}"))
        run.write_recipe(recipe)
        metrics = {"auroc": 1 - far95, "far95": far95, "frr95": 0.5}
        results = {"benchmark": benchmark, "backbone": "FacebookAI/roberta-base", "seed": seed, "variant": variant}
        results |= {"recipe": digest(recipe), "departures": [], "test": {"accuracy": 0.9, "macro_f1": 0.8}}
        results |= {"ood": {each: dict.fromkeys(detectors, metrics) for each in sets}, "detectors": detectors}
        results["sizes"] = dict.fromkeys(["test", *sets], 1000)
        run.write_results(results | {"data": dict.fromkeys(sets, "same")} | changes)
        return run

    return run


@pytest.fixture
def table(tmp_path):
    def read(name, *keys):
        if not (tmp_path / "out").exists():
            assert main(["report", "runs", "--export", "out"]) == 0

        def cell(text):
            try:
                return pytest.approx(float(text))
            except ValueError:
                return text

        return [tuple(cell(row.get(key, "")) for key in keys) for row in rows(tmp_path / "out" / f"{name}.csv")]

    return read


def test_only_seeds_of_one_recipe_are_averaged_and_each_once(invent, table, tmp_path, capsys):
    for seed, far95 in enumerate([0.1, 0.2, 0.3]):
        invent("sst2", seed, far95)
    invent("sst2", 0, 0.9, name="z-again")
    invent("sst2", 0, 0.7, lr=3e-5, departures=["lr is 3e-05"])
    invent("sst2", 0, 0.6, variant="scl")
    (invent("sst2", 9, 0.0).path / "results.json").unlink()
    assert table("detectors_sst2", "Seeds", "FAR95", "FAR95 deviation", "Published FAR95", "Departures") == [
        (3, 0.2, 0.1, 0.9128, ""),
        (1, 0.7, "", 0.9128, "lr is 3e-05"),
        (1, 0.6, "", published.Method("roberta-base", "md_ft+scl").figure("sst2", "far95"), ""),
    ]
    assert table("experiments", "Differs by", "Published accuracy")[:2] == [
        ("model.lr = 2e-05", 0.9396),
        ("model.lr = 3e-05", 0.9396),
    ]
    for text in (capsys.readouterr().out, Page(tmp_path / "report.html").text):
        assert "z-again is left out: it has the recipe and seed of" in text
        assert "-9 is left out: it has not finished" in text
    assert "20.00 ± 10.00" in (tmp_path / "out/detectors_sst2.md").read_text()
    assert r"20.00 $\pm$ 10.00" in (tmp_path / "out/detectors_sst2.tex").read_text()


def test_what_evaluate_added_is_averaged_only_where_it_is_the_same(invent, table):
    invent("clinc", 0, 0.1, detectors={"md_ft": {}, "mine": {"k": 1}})
    invent("clinc", 1, 0.2, detectors={"md_ft": {}, "mine": {"k": 2}})
    invent("clinc", 2, 0.6)
    expected = [("md_ft", 3, 0.3), ("mine", 1, 0.1), ("mine", 1, 0.2)]
    assert table("detectors_clinc", "Detector", "Seeds", "FAR95") == expected


def test_suites(invent, table, tmp_path):
    for name, far95 in zip(published.SUITES["nss"], [0.1, 0.2, 0.3, 0.4], strict=True):
        for seed in range(3):
            invent(name, seed, far95 + 0.02 * (seed - 1))
    invent("clinc", 0, 0.5)
    invent("rostd", 0, 0.1, lr=1e-3)
    invent("cross_task_sst2", 0, 0.05)
    found = table("suites", "Suite", "Benchmarks", "Seeds", "FAR95", "FAR95 deviation", "Published FAR95")
    theirs = published.Method("roberta-base", "md_ft")
    five = sum(theirs.figure(name, "far95") for name in [*published.SUITES["nss"], "clinc"]) / 5
    assert found == [
        ("NSS", "4 of 4", 3, 0.25, 0.01, theirs.figure("nss", "far95")),
        ("SS", "incomplete, 1 of 4", 1, 0.1, "", theirs.figure("rostd", "far95")),
        ("SS", "incomplete, 1 of 4", 1, 0.5, "", 0.1226),
        ("NSS and SS", "incomplete, 5 of 8", "1–3", 0.3, "", five),
        ("cross-task", "incomplete, 1 of 2", 1, 0.05, "", theirs.figure("cross_task_sst2", "far95")),
    ]
    assert {"md_ft (seeds: 1–3)", "published, for roberta-base"} <= Page(tmp_path / "report.html").picture_texts
    assert (tmp_path / "out/trade_off.pdf").is_file()


def test_the_published_means_are_those_of_the_published_cells():
    """Within the paper's own slips, of which the largest is 0.13."""
    checked = 0
    for backbone, name, suite, metric in published._figures():
        method = published.Method(backbone, name)
        cells = [method.figure(benchmark, metric) for benchmark in published.SUITES.get(suite, [])]
        if cells and None not in cells:
            assert method.figure(suite, metric) == pytest.approx(sum(cells) / len(cells), abs=0.0014)
            checked += 1
    assert checked > 35


@pytest.mark.slow
def test_real_runs_and_their_ensemble(fit, finished, table, tmp_path):
    first = shutil.copytree(finished, tmp_path / "runs/<script>$x$_0")
    second = fit(tmp_path / "runs/b", "--seed_everything=1", "--report.enabled=true")
    assert main(["evaluate", str(first), "runs/b", "--ensemble", "--run_dir=runs/both"]) == 0
    assert "histograms" in Page(tmp_path / "runs/both/report.html").parts
    mean = sum(each["ood"]["new_intents"]["msp"]["auroc"] for each in (tiny.results(first), second)) / 2
    guards_row, first_detector, *_ = table("detectors_quickstart", "Detector", "Seeds", "AUROC")
    assert guards_row[:2] == ("the guard", 2) and first_detector == ("msp", 2, mean)
    page = Page(tmp_path / "report.html")
    assert page.parts == ["experiments", "detectors_quickstart", "dynamics", "runs"]
    assert "runs/<script>$x$_0" in page.text


def test_a_damaged_run_is_named(invent, refused):
    invent("sst2", 0, 0.1)
    (invent("sst2", 1, 0.1, name="bad").path / "results.json").write_text(json.dumps({"format": 2}))
    assert "bad/results.json has format 2" in refused(["report", "runs"])


def test_ensembles_that_share_a_member_count_once(invent, table, capsys):
    for name, seeds in {"a": (0, 1), "b": (1, 2), "c": (2, 3)}.items():
        invent("sst2", None, 0.1, name=name, members=[{"recipe": "one", "seed": seed} for seed in seeds])
    assert table("runs", "Folder") == [("runs/a",), ("runs/c",)]
    assert "runs/b is left out: it shares a member with runs/a" in capsys.readouterr().out


def test_curves_are_averaged_over_the_seeds_that_tracked_alike(invent):
    runs = [invent("sst2", seed, 0.1) for seed in range(4)]
    for run, (size, accuracy) in zip(runs[1:], [(16, 0.1), (40, 0.6), (40, 0.8)], strict=True):
        run.metrics.write_text(f"epoch,track/texts,track/accuracy,track/imdb/md_ft/auroc\n1,{size},{accuracy},0.5\n")
    [picture] = across_seeds({"sst2": [FinishedRun(run, run.read_results()) for run in runs]})
    [axes] = picture.figure.axes
    assert axes.get_title() == "sst2, 2 seeds"
    assert [line.get_ydata()[0] for line in axes.lines] == pytest.approx([70, 50])


def test_a_run_that_differs_only_in_its_guard_adds_that_guard_and_no_seed(finished, fit, tmp_path):
    other = fit(tmp_path / "other", "--guard.detector=knn_pre", f"--weights_from={finished}")
    report = write_report([Run(finished), Run(tmp_path / "other")], tmp_path / "report.html", None)
    [table] = (part for part in report.parts if part.name == "detectors_quickstart")
    rows = {row["Detector"]: row for row in table.rows if row["OOD set"] == "new_intents"}
    assert not report.omissions and {row["Seeds"] for row in rows.values()} == {1}
    assert rows["the guard: knn_pre"]["AUROC"].value == other["guard"]["ood"]["new_intents"]["auroc"]
    assert "the guard: auto (compass)" in rows
