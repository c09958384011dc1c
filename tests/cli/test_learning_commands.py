"""`assess`, `discover` and `update`."""

import csv
import json
from pathlib import Path

import openpyxl
import pytest

from lightning_ood import Guard
from lightning_ood.cli import main
from tests import pages
from tests.guard.test_assessment import TRAFFIC, TRAFFIC_LABELS
from tests.guard.test_discovery import ENDINGS, VIOLIN
from tests.tiny import CORPUS, TEST, TRUTH

MARKUP = '<script>alert("$x$")</script>'
FORMULAS = [f"=HYPERLINK({MARKUP}) {end}" for end in ENDINGS]


def write(name, header, rows):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


@pytest.fixture(autouse=True)
def _beside_a_guard(quick_guard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quick_guard.save("guard")
    write("traffic.csv", ["text", "label"], zip(TRAFFIC, TRAFFIC_LABELS, strict=True))


def test_assess_prints_and_writes_the_figures_and_saves_a_tuned_guard(quick_guard, capsys):
    assert main(["assess", "guard", "traffic.csv", "--precision", "0.6", "--output", "tuned"]) == 0
    found, written = quick_guard.assess(TRAFFIC, TRAFFIC_LABELS), json.loads(Path("assessment.json").read_bytes())
    assert (written["precision"], written["by_class"]) == (found.precision, found.by_class)
    assert f"Precision    {found.precision:6.1%}" in capsys.readouterr().out
    alpha = quick_guard.tune(TRAFFIC, TRAFFIC_LABELS, 0.6).alpha
    assert Guard.load("tuned").alpha == written["threshold"]["alpha"] == alpha
    page = pages.Page(Path("assessment.html"))
    assert page.parts == ["figures", "curve", "matrix", "classes", "confused", "mistakes"]
    assert {*CORPUS.classes, "(rejected)", "goal: 60%"} <= page.picture_texts
    assert main(["score", "tuned", "traffic.csv", "--output", "scored.csv"]) == 0
    assert all((row["accepted"] == "true") == (float(row["p_value"]) > alpha) for row in pages.rows(Path("scored.csv")))


def test_a_goal_that_cannot_be_shown_leaves_the_figures_and_no_guard(refused):
    assert "too few" in refused(["assess", "guard", "traffic.csv", "--precision=0.8", "--output=tuned"])
    assert Path("assessment.json").is_file() and not Path("tuned").exists()


def test_a_comparison_gates_a_release_and_users_text_stays_text(quick_guard):
    worse = quick_guard.update([f"{text} x" for text in TEST[:60]], [MARKUP] * 60)
    worse.save("worse")
    assert main(["assess", "worse", "traffic.csv", "--against", "guard", "--report", "out/page.html"]) == 1
    handled = [
        [
            (v.prediction if v.accepted else "fallback") == label
            for v, label in zip(each.predict(TRAFFIC), TRAFFIC_LABELS, strict=True)
        ]
        for each in (worse, quick_guard)
    ]
    against, page = json.loads(Path("out/page.json").read_bytes())["against"], pages.Page(Path("out/page.html"))
    for name, pair in [("broken", (False, True)), ("mended", (True, False))]:
        assert [row["row"] for row in against[name]] == [
            at for at, own in enumerate(zip(*handled, strict=True)) if own == pair
        ]
    assert MARKUP in page.text and "script" not in dict(page.tags) and any("$x$" in each for each in page.picture_texts)
    assert "It FAILS, because it breaks more" in page.text
    assert main(["assess", "worse", "traffic.csv", "--against=guard", "--precision=0.3", "--output=tuned"]) == 1
    assert not Path("tuned").exists() and main(["assess", "guard", "traffic.csv", "--against", "worse"]) == 0
    assert main(["assess", "guard", "traffic.csv", "--against", "worse", "--max_broken", "0"]) == 1


@pytest.mark.parametrize("sheet", ["groups.csv", "groups.xlsx"])
def test_groups_are_labelled_in_a_sheet_that_update_reads(sheet, capsys, refused):
    write("log.csv", ["text"], [[text] for text in [*TEST, *FORMULAS, *VIOLIN[:8]]])
    assert main(["discover", "guard", "log.csv", "--output", sheet]) == 0
    page = pages.Page(Path("groups.html"))
    assert page.parts == ["map", "groups"] and MARKUP in page.text and "script" not in dict(page.tags)
    assert "may hold someone's labels" in refused(["discover", "guard", "log.csv", "--output", sheet])
    assert "no row has a label" in refused(["update", "guard", sheet, "--output", "new"])

    def label(group, size, text):
        return {("1", True): "fallback", ("2", True): "music"}.get(
            (str(group), bool(size)), TRUTH[0] if text == VIOLIN[7] else None
        )

    if sheet.endswith("csv"):
        rows = pages.rows(Path(sheet))
        assert not any(cell.startswith("=") for row in rows for cell in row.values())
        write(
            sheet,
            rows[0],
            [(row | {"label": label(row["group"], row["size"], row["text"])}).values() for row in reversed(rows)],
        )
    else:
        book = openpyxl.load_workbook(sheet)
        for group, own, size, _, _, text, _ in book.active.iter_rows(min_row=2):
            assert text.data_type == "s"
            own.value = label(group.value, size.value, text.value)
        book.save(sheet)
    assert main(["update", "guard", sheet, "--output", "new"]) == 0
    assert "Learnt 20 text(s)" in capsys.readouterr().out
    new = Guard.load("new")
    expected = ["fallback"] * 12 + ["music"] * 7 + TRUTH[:1]
    assert new.fingerprint == Guard.load("guard").update(FORMULAS + VIOLIN[:8], expected).fingerprint
    assert new.assess(FORMULAS + VIOLIN[:8], expected).trained_accuracy == 1


def test_a_file_that_holds_two_sheets_is_refused(refused):
    header, rows = (
        ["group", "label", "size", "keywords", "nearest_class", "text"],
        [[1, "a", 2, "", "", "x"], [1, "", "", "", "", "x"]],
    )
    write("two.csv", header, rows * 2)
    assert "line 4: line 2 has the same group number" in refused(["update", "guard", "two.csv", "--output=new"])


def test_update_can_be_told_that_a_reserved_label_is_a_class():
    write("stock.csv", ["text", "label"], [[text, "oos"] for text in VIOLIN[:3]])
    for name, options in {"rejecting": [], "learning": ["--out_of_scope_label=[]"]}.items():
        assert main(["update", "guard", "stock.csv", f"--output={name}", *options]) == 0
    assert ["oos" in Guard.load(name).classes for name in ("rejecting", "learning")] == [False, True]


def test_update_skips_rows_without_a_label_and_needs_no_file_to_remove_a_class(caplog):
    write("some.csv", ["text", "intent"], [[TEST[0], TRUTH[0]], [TEST[1], ""], ["a joke", "chat"]])
    assert (
        main(["update", "guard", "some.csv", "--label_column=intent", "--out_of_scope_label=chat", "--output=a"]) == 0
    )
    assert "1 row(s) of some.csv have no label" in caplog.text
    assert main(["update", "a", "--remove_classes", CORPUS.classes[0], "--output", "b"]) == 0
    assert Guard.load("b").classes == CORPUS.classes[1:]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("assess guard traffic.csv --output tuned", "needs --precision"),
        ("assess guard traffic.csv --max_broken 0.1", "goes with --against"),
        ("assess guard traffic.csv --report a.json", "End its name in .html"),
        ("assess guard traffic.csv --report traffic.csv/a.html", "no folder"),
        ("assess guard traffic.csv --label_column intent", "--label_column"),
        ("assess guard traffic.csv --against nothing", "holds no guard"),
        ("update guard traffic.csv --output guard", "would change the guard that is read"),
        ("assess guard traffic.csv --against guard --against other", "is given twice"),
        ("update guard --output new", "nothing to learn"),
        ("discover guard traffic.csv --output groups.pdf", "Cannot tell what format"),
    ],
)
def test_mistakes_are_refused(refused, line, message):
    assert message in refused(line.split())
