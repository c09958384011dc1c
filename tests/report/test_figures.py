"""The figures that a run prints, and those on its page, mean what they say."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from lightning_ood.cli import main
from lightning_ood.report import glossary, many, score_plots, single
from lightning_ood.report.document import Report, Share, Table
from lightning_ood.report.page import write_page
from lightning_ood.report.record import FinishedRun
from lightning_ood.report.text import accepted_sentences, results_table
from lightning_ood.runs.directory import Run
from lightning_ood.scoring.presets import PRESETS
from lightning_ood.scoring.specs import resolve
from tests import tiny
from tests.pages import Page

SETS = ("test", "new_intents", "other_style")


def scores_of(run):
    """All scored texts. An OOD text has no label, so its prediction is never right."""
    table = pd.concat([pd.DataFrame(tiny.scores(run, name)).assign(set=name) for name in SETS])
    return table.assign(right=table.label == table.prediction)


def accepted_in(run):
    table = scores_of(run)
    return table[table.p_value > tiny.results(run)["guard"]["alpha"]]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(tiny.ROOT / "tests/stored/release-6c97888.zip", folder)
    return folder / "finished"


def test_accepted_ood_texts_count_as_wrong():
    """Of 10 test texts 8 are accepted, and 6 of those are right. 3 of 4 and 1 of 20 OOD texts are accepted too."""
    guard = {"rejected": {"test": 0.2, "near": 0.25, "far": 0.95}, "accepted_accuracy": 0.75}
    results = {"guard": guard, "sizes": {"test": 10, "near": 4, "far": 20}, "test": {"accuracy": 0.7}}
    figure, caveat = accepted_sentences(results)
    assert figure == "Accuracy on the accepted: 6 of 12 texts (50%). They include 4 OOD texts, counted as wrong."
    assert "mix of test and OOD texts" in caveat
    guard |= {"rejected": {"test": 1.0, "near": 0.25}, "accepted_accuracy": None}
    assert "0 of 3 texts (0%)" in accepted_sentences(results)[0]
    guard["rejected"]["near"] = 1.0
    assert accepted_sentences(results) == []


def test_the_results_keep_the_figure_on_test_texts_beside_the_one_on_all(finished):
    accepted, guard = accepted_in(finished), tiny.results(finished)["guard"]
    assert guard["accepted_accuracy"] == pytest.approx(accepted[accepted.set == "test"].right.mean())
    assert guard["accepted_accuracy_with_ood"] == pytest.approx(accepted.right.mean())
    assert guard["accepted_accuracy_with_ood"] < guard["accepted_accuracy"]


def test_a_released_run_gets_the_corrected_figures(released, tmp_path):
    assert main(["report", str(released), f"--output={tmp_path}/a.html"]) == 0
    page, accepted, table = Page(tmp_path / "a.html"), accepted_in(released), scores_of(released)
    for text in (page.text, results_table(tiny.results(released))):
        assert f"Accuracy on the accepted: {accepted.right.sum()} of {len(accepted)} texts" in text
    assert f"{20 - sum(accepted.set != 'test')} of 20 OOD texts" in page.text
    assert "a mean FAR95 of" in page.text and "of the OOD texts through" not in page.text

    table = table[table.set != "other_style"]
    expected = roc_auc_score(table.set != "test", table.ood_score)
    record = FinishedRun(Run(released), tiny.results(released))
    assert record.ood["new_intents"]["the guard"]["auroc"] == pytest.approx(expected)
    names = re.findall(r"<dt>(.*?)</dt>", (tmp_path / "a.html").read_text())
    assert names == ["the guard", *record.detectors]


def test_the_coverage_plot_counts_ood_texts_as_wrong(finished):
    record, table = FinishedRun(Run(finished), tiny.results(finished)), scores_of(finished)
    picture = score_plots._coverage(record, {"md_pre": record.scores("md_pre")})
    for line, scores in zip(picture.figure.axes[0].lines, (-table.confidence, table.md_pre), strict=True):
        expected = [(np.mean(scores <= limit), table.right[scores <= limit].mean()) for limit in np.unique(scores)]
        expected = [point for point in expected if point[0] >= 0.05]
        np.testing.assert_allclose(line.get_xydata(), 100 * np.array(expected))
    assert "mix of test and OOD texts" in picture.caption


def test_the_guards_detector_has_one_row(finished):
    results = tiny.results(finished)
    assert results_table(results).count("\nthe guard ") == 2
    other = FinishedRun(Run(finished), results | {"seed": 1})
    [table] = (
        part
        for part in many.report_on([FinishedRun(Run(finished), results), other]).parts
        if "Detectors on" in part.title
    )
    assert (table.rows[0]["Detector"], table.rows[0]["Seeds"]) == ("the guard", 2)
    assert table.rows[0]["AUROC"].value == results["guard"]["ood"]["new_intents"]["auroc"]

    results["guard"] |= {"detector": "gnome", "stands_for": None}
    assert "\nthe guard " not in results_table(results) and "`gnome` is the guard's own" in results_table(results)
    [table] = single._detectors(FinishedRun(Run(finished), results))
    assert table.terms["gnome"] == "The mean of 2 scores: md_pre and md_ft. The guard uses it."


def test_the_best_row_of_each_block_is_bold_and_terms_stay_text(tmp_path):
    figures = [("a", 0.5), ("a", 0.9), ("b", 0.7), ("b", 0.6), ("alone", 1.0), ("level", 1.0), ("level", 1.0)]
    rows = [{"OOD set": name, "Detector": "x", "AUROC": Share(value)} for name, value in figures]
    table = Table("detectors", "Detectors", rows, best_by="AUROC", terms={"<b>": "<script>"})
    write_page(Report("Title", "", [table]), tmp_path / "a.html")
    page = Page(tmp_path / "a.html")
    _, *looks = (attrs.get("class", "") for tag, attrs in page.tags if tag == "tr")
    assert looks == ["first", "best", "first best", "", "first", "first", ""]
    assert "<b><script>" in page.text


@pytest.mark.parametrize("of_runs", [True, False])
def test_a_page_that_is_not_about_runs_does_not_say_so(tmp_path, of_runs):
    write_page(Report("Title", "", [], of_runs=of_runs), tmp_path / "a.html")
    text = Page(tmp_path / "a.html").text
    assert ("OOD report" in text, "--export" in text) == (of_runs, of_runs)


def test_every_preset_is_explained_in_words():
    terms = glossary.terms([{"detectors": resolve(PRESETS), "variant": "ce"}], PRESETS)
    assert list(terms) == list(PRESETS)
    assert not any(re.search(r"lightning_ood|\b(pre|ft|lm|mc)\.\w", meaning) for meaning in terms.values())
