import csv
import datetime
import io
import json
import random
import subprocess
import sys
import tracemalloc
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_ood.errors import UserError
from lightning_ood.tables import ReadOptions, Row, delimited, inputs, open_table, read_texts

TEXTS = ["Où est ma carte, s'il vous plaît ?", 'He said "no"; twice', "two\nlines", "NA", "007", "1.0", "Größe: 5 €"]
ROWS = [["text", "label"], *([text, "a"] for text in TEXTS)]


def delimit(rows, delimiter=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return out.getvalue()


@pytest.fixture
def save(tmp_path):
    def save(name, content, encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return save


@pytest.fixture
def workbook(tmp_path):
    def workbook(hidden=(), **sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            sheet.sheet_state = "hidden" if name in hidden else "visible"
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return workbook


def rows_of(path, **options):
    with open_table(path, ReadOptions(**options)) as table:
        return list(table)


def refusal(path, **options):
    with pytest.raises(UserError) as caught:
        read_texts(path, ReadOptions(**options))
    assert path.name in str(caught.value)
    return str(caught.value)


SAVED = {
    "clean.csv": delimit(ROWS),
    "UPPER.CSV": delimit(ROWS),
    "semicolons.csv": delimit(ROWS, ";"),
    "pipes.csv": delimit(ROWS, "|"),
    "tabs.csv": delimit(ROWS, "\t"),
    "tabs.tsv": delimit(ROWS, "\t"),
    "export.txt": delimit(ROWS, "\t"),
    "commas.txt": delimit(ROWS),
    "all-quoted.tsv": delimit(ROWS, "\t", quoting=csv.QUOTE_ALL),
    "sep.csv": "sep=:\n" + delimit(ROWS, ":"),
    "crlf.csv": delimit(ROWS).replace("\n", "\r\n"),
    "cr.csv": delimit(ROWS).replace("\n", "\r"),
    "title.csv": "Tickets, March;\n" + delimit(ROWS, ";"),
    "wide-title.csv": "Tickets, March\n\n" + delimit(ROWS),
    "blank-rows.csv": "\n" + delimit([*ROWS[:3], [], ["", ""], [" "], *ROWS[3:], []]),
    "header.csv": delimit([[" Text ", "LABEL"], *ROWS[1:]]),
    "padded.csv": delimit(["", *row, "", ""] for row in ROWS),
    "joined.csv": delimit(ROWS[:3]) + "\ufeff" + delimit([ROWS[0], *ROWS[3:]]),
    "one-column.csv": delimit(row[:1] for row in ROWS),
    "one-column.txt": delimit((row[:1] for row in ROWS), "\t"),
    "strings.json": json.dumps(TEXTS),
    "objects.json": json.dumps([{"Text": text} for text in TEXTS], indent=1, ensure_ascii=False),
    "lines.json": "\n".join(json.dumps({"text": text}) for text in TEXTS),
    "lines.jsonl": "\n\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS),
    "strings.ndjson": "\n".join(map(json.dumps, TEXTS)),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(save, name, encoding):
    content = SAVED[name].replace("\ufeff", "") if encoding == "cp1252" else SAVED[name]
    assert read_texts(save(name, content, encoding)) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", 'text\nwell, yes; no\n"a, b"\na 5" disk\n', ["well, yes; no", "a, b", 'a 5" disk']),
        ("a.csv", 'label, text\na, "well, yes"\nb, no\n', ["well, yes", "no"]),
        ("a.csv", '"Ticket\nnumber",text\n1,hi\n', ["hi"]),
        ("a.csv", "text,channel\nhi,text\ntext,mail\n", ["hi", "text"]),
        ("a.tsv", 'text\tn\n"Hi" she said\t1\n"Bye"\t2\n', ['"Hi" she said', '"Bye"']),
        ("a.tsv", 'text\tn\n"Bye"\t1\na 5" disk\t2\n', ['"Bye"', 'a 5" disk']),
        ("a.tsv", 'n\ttext\n1\t"open\n2\tnext\n', ['"open', "next"]),
        ("a.tsv", 'text\tn\n"well, yes"\t1\n"say ""hi"""\t2\n', ["well, yes", 'say "hi"']),
        ("a.txt", 'well, yes\n\n"open\n007\r\nx\u2028y', ["well, yes", '"open', "007", "x\u2028y"]),
        ("a.txt", "Call, text, or write\nany time\n", ["Call, text, or write", "any time"]),
        ("a.txt", "call\ntext\nwrite\n", ["call", "text", "write"]),
        ("a.txt", 'Text\n"Hi" she said\n', ['"Hi" she said']),
        ("a.txt", "😊😊\n", ["😊😊"]),
        ("a.txt", "text\nГде карта?\n我的卡在哪里\nأين بطاقتي\n", ["Где карта?", "我的卡在哪里", "أين بطاقتي"]),
        ("a.jsonl", '{"text": 7}\n{"text": null}\n{}\n{"text": 1.0}\n', ["7", "1.0"]),
    ],
)
def test_delimiters_and_quotes_inside_texts(save, name, content, texts):
    assert read_texts(save(name, content)) == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"a\nb",x\nwell, yes,x\n', "line 4: 3 cells, but the header names 2"),
        ("a.csv", "text,label\nwell, yes,\n", "line 2: 3 cells"),
        ("a.csv", "text,label,,\nwell, yes,x,\n", "line 2: 4 cells"),
        ("a.csv", 'text,label\nhi,x\n"open,x\nnext,x\n', "line 3: a quote opens a cell but is not closed"),
        ("a.csv", 'text,label\n"open,x\n"next",x\n', "line 2: a quote opens"),
        ("a.csv", 'text\n"open\nnext\n', "line 2: a quote opens"),
        ("a.tsv", 'text\tn\n"say ""hi"""\t1\n"open\t2\n', "line 3: a quote opens"),
        ("a.tsv", 'text\tn\n"open\t1\nshut"\t2\n', "line 2: a quote opens here and closes on a later line"),
        ("a.csv", "text,label,label\na,b,c\n", "more than one column is named 'label'"),
        ("a.csv", "text,Text\na,b\n", "could mean the column 'text' or 'Text'"),
        ("a.csv", "Tickets\nbody;label\nhi;x\nyo;y\n", "Choose from: body, label. Name the one"),
        ("a.csv", "body,channel\nhi,text\nyo,mail\n", "Choose from: body, channel."),
        ("a.csv", "label,text\nx,hi\n\ny, \n", "line 4: the row has no text in 'text'"),
        ("a.csv", "```csv\ntext\nhi\n```\n", "line 1: a Markdown fence"),
        ("a.csv", "text,label\n", "has no texts"),
        ("a.csv", "\n \n", "has no texts"),
        ("a.txt", "\ufeff", "has no texts"),
        ("a.json", "[]", "has no texts"),
        ("a.xlsx", "", "has no texts"),
        ("a.json", '[\n"a",\n"b"\n"c"]', "line 4: broken JSON"),
        ("a.json", "[" * 100_000, "nesting too deep"),
        ("a.json", '["a", 3]', "row 2: neither an object nor a string"),
        ("a.json", '{"data": ["a"]}', "Choose from: data."),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3: broken JSON"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: the key 'text' occurs twice"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "line 2: the row has no text"),
        ("a.jsonl", '{"text": ["a"]}', "line 1: 'text' holds a list or an object"),
        ("a.jsonl", '{"text": "cut \\ud83d"}', "line 1: the text is not valid Unicode"),
        ("a.parquet", "text\nhi\n", "is damaged or is not Parquet"),
        ("a.xlsx", "text\nhi\n", "is not an Excel workbook"),
        ("a.txt", b"PK\x03\x04\x14\0\0\0\x08\0", "is damaged"),
        ("a.xls", "text\nhi\n", "Name it with --format (txt is one text per line), or save the file as one of: .csv,"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_refusals_name_the_place_and_cause(save, name, content, message):
    assert message in refusal(save(name, content))


def test_missing_file_and_folder(tmp_path):
    assert "There is no file" in refusal(tmp_path / "a.csv")
    assert "is a folder" in refusal(tmp_path)


def test_rows_and_columns(save, caplog):
    path = save("a.csv", 'Tickets\n,Label ,Body\n0,007,"a\nb"\n\n1,x,\n2,y\n')
    with open_table(path, ReadOptions(text_column="body")) as table:
        assert table.column(" LABEL") == "Label "
        with pytest.raises(UserError, match=r"Unknown column 'id'\. Choose from: Label , Body"):
            table.column("id")
        assert list(table) == [
            Row(3, "a\nb", {"column 1": "0", "Label ": "007", "Body": "a\nb"}),
            Row(6, "", {"column 1": "1", "Label ": "x", "Body": ""}),
            Row(7, None, {"column 1": "2", "Label ": "y", "Body": None}),
        ]
    assert "the header is in row 2" in caplog.text


def test_empty_texts_are_rows(save):
    assert [(row.number, row.text) for row in rows_of(save("a.csv", 'text\n""\n\n \n'))] == [(2, ""), (4, " ")]
    assert rows_of(save("a.jsonl", '{"text": ""}\n\n{"id": 7}\n')) == [
        Row(1, "", {"text": "", "id": None}),
        Row(3, None, {"text": None, "id": 7}),
    ]


def test_errors_of_the_caller_pass_through(workbook):
    with pytest.raises(BrokenPipeError), open_table(workbook(A=ROWS)) as table:
        next(iter(table))
        raise BrokenPipeError


@pytest.mark.parametrize(("encoding", "mark"), [("utf-8", ""), ("utf-16-le", "\ufeff"), ("utf-16-be", "\ufeff")])
def test_large_files_are_not_sampled_inside_a_character(save, encoding, mark):
    # 上 and 😊 hold the byte of a line feed in UTF-16.
    texts = ["Größe 上海 😊 où ça " * 10] * 6000
    path = save("a.txt", mark + "\n".join(texts), encoding)
    assert path.stat().st_size > inputs.SAMPLE_BYTES
    assert read_texts(path) == texts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_the_sample_may_end_anywhere(save, monkeypatch, encoding):
    texts = ["Größe 上海 😊 où ça"] * 20
    path = save("a.txt", ("" if encoding == "utf-8" else "\ufeff") + "\n".join(texts), encoding)
    for size in range(4, 90):
        monkeypatch.setattr(inputs, "SAMPLE_BYTES", size)
        assert read_texts(path) == texts


def test_a_change_of_encoding_after_the_sample(save, monkeypatch):
    monkeypatch.setattr(inputs, "SAMPLE_BYTES", 100)
    content = "text\n" + "plain words\n" * 2000 + "café\n"
    assert read_texts(save("a.csv", content))[-1] == "café"
    path = save("a.csv", content, "cp1252")
    assert "line 2002: not utf_8 text. Name its encoding with --encoding" in refusal(path)
    assert read_texts(path, ReadOptions(encoding="cp1252"))[-1] == "café"


def test_windows_1252_is_announced(save, caplog):
    read_texts(save("a.csv", delimit(ROWS)))
    assert not caplog.text
    read_texts(save("a.csv", delimit(ROWS), "cp1252"))
    assert "a.csv is read as Windows-1252" in caplog.text


@pytest.mark.parametrize("word", ["café", "cafe"])
def test_utf_8_among_markup_is_read_as_utf_8(save, caplog, word):
    plain = "you can please book a trip for what is my card number today"
    texts = [f"{plain} {word} <script>alert({row})</script> $x$ 50% a|b & c_{row}" for row in range(300)]
    assert read_texts(save("a.txt", "\n".join(texts))) == texts
    assert not caplog.text


def test_other_encodings_are_asked_for(save):
    path = save("a.csv", "text\n私のカードはどこですか。\n", "shift_jis")
    assert "--encoding" in refusal(path)
    assert "no encoding 'klingon'" in refusal(path, encoding="klingon")
    assert read_texts(path, ReadOptions(encoding="shift_jis")) == ["私のカードはどこですか。"]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.txt"])
def test_a_megabyte_cell(save, name):
    text = "où, ça " * 150_000
    assert read_texts(save(name, delimit([["text", "n"], [text, 1]], "," if name == "a.csv" else "\t"))) == [text]


def test_the_cell_limit(save):
    path = save("a.csv", 'text,n\n"' + ("x" * 999 + "\n") * (delimited.MAX_CELL // 1000 + 1))
    assert "line 2: a cell has over 16,777,216 characters, or a quote" in refusal(path, encoding="utf-8")


def assert_3000_rows_stream(path):
    tracemalloc.start()
    try:
        with open_table(path, ReadOptions(encoding="utf-8")) as table:
            assert sum(1 for _ in table) == 3000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "head", "line"),
    [("a.csv", "text,n\n", "%s,1\n"), ("a.tsv", "text\tn\n", "%s\t1\n"), ("a.jsonl", "", '{"text": "%s"}\n')],
)
def test_text_formats_stream(save, name, head, line):
    path = save(name, head + line % ("word " * 400) * 3000)
    assert_3000_rows_stream(path)


def test_parquet(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"Text": TEXTS * 100}), path, row_group_size=300)
    assert read_texts(path) == TEXTS * 100
    pq.write_table(pa.table({"text": ["café".encode(), None], "id": [7, 8]}), path)
    assert rows_of(path) == [
        Row(1, "café", {"text": b"caf\xc3\xa9", "id": 7}),
        Row(2, None, {"text": None, "id": 8}),
    ]
    assert "row 2: the row has no text" in refusal(path)
    path.write_bytes(b"PAR1" + b"\xff" * 40 + path.read_bytes()[44:])
    assert "is damaged" in refusal(path)


def test_workbook_cells(workbook):
    assert read_texts(workbook(A=ROWS)) == TEXTS
    day = datetime.datetime(2024, 3, 1)
    path = workbook(A=[["Tickets"], [], [None, "Text", "n"], [None, 7, 1.5], [], [None, day], [None, "a_x000D_\nb"]])
    assert rows_of(path) == [
        Row(4, "7", {"Text": 7, "n": 1.5}),
        Row(6, "2024-03-01", {"Text": day, "n": None}),
        Row(7, "a\nb", {"Text": "a\nb", "n": None}),
    ]


@pytest.mark.parametrize("cell", ["=B2&C2", "#NAME?"])
def test_workbook_texts_that_failed_to_calculate(workbook, cell):
    assert "sheet 'A', row 3: the text is an error or a formula" in refusal(workbook(A=[["text"], ["hi"], [cell]]))


def test_choosing_a_sheet(workbook):
    sheets = {"Notes": [["Read me"]], "March": [["text"], ["a"]], "April": [["text"], ["b"]]}
    path = workbook(**sheets)
    assert "the sheets 'March', 'April' each have a column 'text'. Choose one with --sheet." in refusal(path)
    assert read_texts(path, ReadOptions(sheet="april")) == ["b"]
    assert "Choose from: Notes, March, April." in refusal(path, sheet="May")
    assert "Choose from: Read me." in refusal(path, sheet="Notes")
    assert read_texts(workbook(hidden=["March"], **sheets)) == ["b"]


def test_a_workbook_that_understates_its_size(workbook, tmp_path):
    with zipfile.ZipFile(workbook(A=ROWS)) as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
        assert b'ref="A1:B8"' in old.read("xl/worksheets/sheet1.xml")
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'ref="A1:B8"', b'ref="A1:A2"'))
    assert read_texts(tmp_path / "b.xlsx") == TEXTS


@pytest.mark.parametrize("seed", range(4))
def test_round_trip(save, seed):
    rng = random.Random(seed)
    pieces = [*",;|\"'\n\t \\", '""', "NA", "007", "text", "café", "Größe", "上海", "😊", "где", "some words "]
    for _ in range(60):
        texts = ["".join(rng.choices(pieces, k=rng.randint(0, 6))) + rng.choice(["x", '"', "x "]) for _ in range(12)]
        columns = rng.sample(["label", "id"], rng.randint(0, 2))
        columns.insert(rng.randint(0, len(columns)), "text")
        objects = [{name: text if name == "text" else "7" for name in columns} for text in texts]
        rows = [columns, *(values.values() for values in objects)]
        name, content = rng.choice(
            [
                ("a.csv", delimit(rows, rng.choice(",;\t|"), quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))),
                ("a.tsv", delimit(rows, "\t")),
                ("a.json", json.dumps(objects, ensure_ascii=False)),
                ("a.jsonl", "\n".join(json.dumps(values, ensure_ascii=False) for values in objects)),
            ]
        )
        content = content.replace("\n", rng.choice(["\n", "\r\n"]))
        path = save(name, content, rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        assert [row.values for row in rows_of(path)] == objects


def test_importing_is_light():
    heavy = {"torch", "pytorch_lightning", "wandb", "datasets", "pandas", "pyarrow", "openpyxl"}
    code = f"import sys, lightning_ood.tables; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
