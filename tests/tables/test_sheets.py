"""What people do in a spreadsheet to `discover`'s sheet and to the output of `score`, before `update` reads it."""

import openpyxl
import pandas as pd
import pytest

from lightning_ood.errors import UserError
from lightning_ood.guard.discovery import Discovery, Doubtful, Group
from lightning_ood.guard.sheet import labelled_rows, writing_sheet
from lightning_ood.tables import annotating, open_table

TOPICS = [
    ["bake a pizza", "=SUM(pizza)", "@chef more cheese", "'tis pizza time", "'=quoted pizza"],
    ["tune my violin", "- violin strings", "play vivaldi"],
    ["zzz", "zzz qqq"],
]
WANTED = dict.fromkeys(TOPICS[0], "food") | dict.fromkeys(TOPICS[1], "music") | {"play vivaldi": "play"}
HELPERS = ["keywords", "nearest_class", "other_examples"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def labelled_sheet(name="groups.csv"):
    """Return the sheet as a spreadsheet shows it, with two of its groups labelled, and one text on its own."""
    texts = [text for topic in TOPICS for text in topic]
    groups = [Group([], topic[:3], ["a word"] * (len(topic) > 3), "known", len(topic), 0) for topic in TOPICS]
    members = [[texts.index(text) for text in topic] for topic in TOPICS]
    pd.DataFrame({"text": texts}).to_csv("log.csv", index=False)
    with open_table("log.csv") as log, writing_sheet(name, log) as fill:
        fill(Discovery(groups, members, [Doubtful(text, [], None, False) for text in texts], None, 0))
    sheet = {"csv": pd.read_csv, "xlsx": pd.read_excel, "json": pd.read_json}[name.partition(".")[2]](name)
    sheet["label"] = ["food", "music", None, *("play" if text == "play vivaldi" else None for text in texts)]
    return sheet


def read(frame, name="edited.csv"):
    if name.endswith("jsonl"):
        frame.to_json(name, orient="records", lines=True)
    elif name.endswith("csv"):
        frame.to_csv(name, index=False)
    else:
        with pd.ExcelWriter(name, engine="openpyxl") as book:
            frame.to_excel(book, index=False)
            for cell in (cell for row in book.sheets["Sheet1"] for cell in row if cell.data_type == "f"):
                cell.data_type = "s"
    return labels_in(name)


def labels_in(name):
    with open_table(name) as table:
        return {row.text: row.label for row in labelled_rows(table, "label")}


@pytest.mark.parametrize("written", ["groups.csv", "groups.xlsx", "groups.json"])
@pytest.mark.parametrize("saved", ["edited.csv", "edited.xlsx", "edited.jsonl"])
def test_a_sheet_gives_its_texts_as_they_were_in_any_format(written, saved):
    assert read(labelled_sheet(written), saved) == WANTED


EDITS = {
    "no helpers": lambda sheet: sheet.drop(columns=HELPERS),
    "no size": lambda sheet: sheet.drop(columns="size"),
    "one helper": lambda sheet: sheet.drop(columns=["size", "keywords", "other_examples"]),
    "renamed": lambda sheet: sheet.drop(columns=HELPERS).rename(columns={"group": "Gruppe", "size": "Anzahl"}),
    "moved and added": lambda sheet: sheet.iloc[:, ::-1].assign(id=range(len(sheet)), by="me"),
    "a size cleared": lambda sheet: sheet.assign(size=sheet["size"].where(sheet["group"] != 2)),
    "sizes filled down": lambda sheet: sheet.assign(size=sheet.groupby("group")["size"].transform("first")),
    "a group deleted": lambda sheet: sheet[sheet["group"] != 3].drop(columns=HELPERS),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("order", [None, "text", "label"])
def test_edited_columns_and_sorted_rows_lose_no_label(edit, order):
    sheet = EDITS[edit](labelled_sheet())
    assert read(sheet.sort_values(order, ascending=False) if order else sheet) == WANTED


@pytest.mark.parametrize("columns", [["group", "label", "text"], ["group", "keywords", "label", "text"]])
def test_without_sizes_only_the_first_order_shows_the_groups_rows(columns):
    sheet = labelled_sheet()[columns]
    assert read(sheet) == WANTED
    with pytest.raises(UserError, match="Put back the columns `group` and `size`"):
        read(sheet.sort_values("text"))


@pytest.mark.parametrize("kept", [[], ["size"], ["size", *HELPERS]])
def test_a_sheet_without_its_group_numbers_is_refused(kept):
    with pytest.raises(UserError, match="no longer shows which texts"):
        read(labelled_sheet()[["label", "text", *kept]])


def test_two_sheets_in_one_file_are_refused():
    with pytest.raises(UserError, match="line 15: line 2 has the same group number"):
        read(pd.concat([labelled_sheet()] * 2))


@pytest.mark.parametrize("gone", [[], HELPERS])
def test_a_sheet_filtered_to_its_labelled_rows_is_refused(gone):
    with pytest.raises(UserError, match=r"2 row\(s\): .*texts are missing(?s:.*)line 2; edited.csv, line 3"):
        read(labelled_sheet().drop(columns=gone).dropna(subset="label"))


@pytest.mark.parametrize(
    "more",
    [
        {"group": [1, 1, 2, 2], "size": [40, 42, 40, 38]},
        {"group": ["a", "a", "b", "b"], "size": ["XL", None, None, None]},
        {"year": [2024] * 4},
        {"group": [1] * 4, "p_value": [0.1] * 4},
    ],
)
def test_an_ordinary_file_is_not_taken_for_a_sheet(more):
    frame = pd.DataFrame({"text": ["hi", "shoes", "hi", "socks"], "label": ["greet", "buy", None, None], **more})
    assert read(frame) == {"hi": "greet", "shoes": "buy"}


@pytest.mark.parametrize("saved", ["edited.csv", "edited.xlsx"])
def test_scored_rows_lose_their_protective_apostrophes(saved):
    texts = ["=1+1", "@shop hello", "+49 170 1", "'tis", "-1.5"]
    pd.DataFrame({"text": texts}).to_json("in.json", orient="records")
    with open_table("in.json") as table, annotating(table, "scored.csv", {"prediction": str}) as write:
        write(list(table), [{"prediction": "@team"}] * len(texts))
    scored = pd.read_csv("scored.csv").rename(columns={"prediction": "label"})
    assert read(scored, saved) == dict.fromkeys(texts, "@team")


def test_a_merged_label_holds_for_each_of_its_rows():
    book = openpyxl.Workbook()
    for row in [("text", "label"), ("a", "x"), ("b",), ("c",), ("d",), ("e", "y")]:
        book.active.append(row)
    book.active.merge_cells("B2:B4")
    book.save("merged.xlsx")
    assert labels_in("merged.xlsx") == {"a": "x", "b": "x", "c": "x", "e": "y"}


def test_rows_that_were_sorted_above_the_header_are_not_skipped_as_a_title():
    with open("sorted.csv", "w") as file:  # noqa: PTH123
        file.write("cancel,stop it,\nlabel,text,note\nrefund,my money,\n")
    with pytest.raises(UserError, match="put a header with 'text' in the first row"):
        labels_in("sorted.csv")


@pytest.mark.parametrize("saved", ["edited.csv", "edited.xlsx"])
def test_all_faulty_rows_are_counted_and_a_failed_lookup_is_no_class(saved):
    frame = pd.DataFrame({"text": ["a", None, "c", None, "e"], "label": ["x", "x", "#N/A", "y", "#REF!"]})
    with pytest.raises(UserError, match=r"(?s)4 faults.*2 row\(s\): the text is empty.* 3; .* 5.*2 row.*formula"):
        read(frame, saved)


def test_a_line_that_a_full_disk_cut_short_is_named_with_its_remedy():
    with open("log.jsonl", "w") as file:  # noqa: PTH123
        file.write('{"text": "a", "label": "x"}\n{"text": "b", "accepted": f{"text": "c"}\n')
    with pytest.raises(UserError, match=r"log.jsonl, line 2: broken JSON.*Correct this line or delete it"):
        labels_in("log.jsonl")
