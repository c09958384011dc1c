"""Pipes, explicit formats, lenient reading and chunks."""

import io
import itertools
import json
import os
import sys
import threading
import tracemalloc

import openpyxl
import pytest

from lightning_ood.chunks import chunks
from lightning_ood.errors import UserError
from lightning_ood.tables import ReadOptions, Row, inputs, open_table, read_texts
from tests.tables.test_reading import SAVED, TEXTS


class Trickle(io.RawIOBase):
    """A pipe that hands out one piece at a time."""

    def __init__(self, pieces):
        self.pieces, self.rest = iter(pieces), b""

    def readable(self):
        return True

    def readinto(self, buffer):
        data = self.rest or next(self.pieces, b"")
        size = min(len(buffer), len(data))
        buffer[:size], self.rest = data[:size], data[size:]
        return size


@pytest.fixture
def pipe(monkeypatch):
    def pipe(content):
        content = content.encode() if isinstance(content, str) else content
        if isinstance(content, bytes):
            content = [content[start : start + 7] for start in range(0, len(content), 7)]
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Trickle(content))))
        return "-"

    return pipe


@pytest.fixture
def lenient(tmp_path):
    def lenient(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_table(path, lenient=True) as table:
            return list(table)

    return lenient


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", SAVED)
def test_a_pipe_needs_no_format(pipe, name, encoding):
    assert read_texts(pipe(SAVED[name].encode(encoding))) == TEXTS


@pytest.mark.parametrize(
    "lines",
    [
        ["[INFO] ready", "[1] next"],
        ["[1] first", "second"],
        ["[", "a bracket"],
        ["[ ] buy milk", "[x] pay"],
        ["[{name}] is here", "hi"],
        ["{", "a brace"],
        ["{name} is here", "hi"],
        ['"Hi" she said', "Bye"],
        ['"Hi"', "Bye"],
        ["007", "1.0", "null"],
    ],
)
def test_lines_that_only_begin_like_json(pipe, lines):
    assert read_texts(pipe("\n".join(lines))) == lines


def test_a_pipe_is_json_despite_a_broken_first_line(pipe):
    with open_table(pipe('{"text": "a\n{"text": "b"}\n{"text": "c"}\n'), lenient=True) as table:
        assert [row.text for row in table] == [None, "b", "c"]


def test_a_quoted_header_is_not_a_json_string(pipe):
    assert read_texts(pipe('"text"\n"a\\n"\n')) == ["a\\n"]


def test_the_format_overrides_suffix_and_content(pipe, tmp_path):
    for name in ["app.log", "app", "app.parquet"]:
        (tmp_path / name).write_text("a, b\nc\n")
        assert read_texts(tmp_path / name, ReadOptions(format="TXT")) == ["a, b", "c"]
    with pytest.raises(UserError, match=r"app\.log from its suffix\. Name it with --format"):
        read_texts(tmp_path / "app.log")
    with pytest.raises(UserError, match="Unknown format 'jsonlines'"):
        read_texts(tmp_path / "app.log", ReadOptions(format="jsonlines"))
    assert read_texts(pipe('{"text": "a"}\n'), ReadOptions(format="txt")) == ['{"text": "a"}']


@pytest.mark.parametrize(
    ("content", "format", "message"),
    [
        (b"", None, "standard input has no texts"),
        (b"PAR1\x15\0\x15", None, "Cannot read Parquet from a pipe"),
        (b"PK\x03\x04\x14\0", None, "Cannot read an Excel workbook from a pipe"),
        (b"text\n", "parquet", "Cannot read Parquet from a pipe"),
        (b'{\n  "text": "a"\n}\n', None, "line 1: an object that runs over several lines"),
        (b"[ ]\n", None, "standard input has no texts"),
        (b'[{"text": "a"\n"n": 1}]', None, "standard input, line 2: broken JSON"),
        (b"body,n\na,1\n", "csv", "Choose from: body, n."),
    ],
)
def test_pipes_that_are_refused(pipe, content, format, message):
    with pytest.raises(UserError, match=message):
        read_texts(pipe(content), ReadOptions(format=format))


@pytest.mark.parametrize("encoding", [None, "utf-8"])
def test_a_line_that_never_ends(pipe, monkeypatch, encoding):
    monkeypatch.setattr(inputs, "MAX_PIPED_LINE", 1000)
    with pytest.raises(UserError, match="line 1: too long for a pipe"):
        read_texts(pipe(itertools.repeat(b"y" * 999)), ReadOptions(encoding=encoding))


@pytest.mark.parametrize(
    ("head", "line"),
    [
        ("", "%s\n"),
        ("text,n\n", "%s,1\n"),
        ("text\tn\n", "%s\t1\n"),
        ("", '{"text": "%s"}\n'),
    ],
)
def test_an_endless_pipe_streams(pipe, monkeypatch, head, line):
    monkeypatch.setattr(inputs, "SAMPLE_BYTES", 10_000)
    monkeypatch.setattr(inputs, "HEAD_CHARACTERS", 10_000)
    lines = (line % f"{number} {'word ' * 400}" for number in itertools.count())
    source = pipe(piece.encode() for piece in itertools.chain(filter(None, [head]), lines))
    tracemalloc.start()
    try:
        with open_table(source) as table:
            assert [int(row.text.split()[0]) for row in itertools.islice(table, 1500)] == list(range(1500))
        assert tracemalloc.get_traced_memory()[1] < 1_500_000
    finally:
        tracemalloc.stop()


def test_a_json_list_that_never_ends(pipe, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_PIPED_LINE", 1000)
    with pytest.raises(UserError, match=r"standard input must be read whole, .* Send CSV or JSON Lines"):
        read_texts(pipe(itertools.chain([b"[\n"], itertools.repeat(b'{"text": "some words"},\n' * 100))))


def test_standard_input_stays_open(pipe):
    assert read_texts(pipe("a\nb\n")) == ["a", "b"]
    assert not sys.stdin.closed


def test_a_terminal_is_not_read_past_its_end_of_input(pipe, monkeypatch):
    monkeypatch.setattr(Trickle, "isatty", lambda self: True)
    assert read_texts(pipe([b"a\n", b"b\n", b"", b"typed later\n"])) == ["a", "b"]


def test_the_head_of_a_pipe_may_end_inside_a_cell(pipe, monkeypatch):
    for size in range(8, 40):
        monkeypatch.setattr(inputs, "HEAD_CHARACTERS", size)
        assert read_texts(pipe('n\ttext\n1\tplain\n2\t"two\nlines"\n3\tend\n')) == ["plain", "two\nlines", "end"]


def test_doubtful_quotes_after_the_head_do_not_join_rows(pipe, monkeypatch):
    monkeypatch.setattr(inputs, "HEAD_CHARACTERS", 20)
    with pytest.raises(UserError, match="line 12: a quote opens here and closes on a later line"):
        read_texts(pipe("text\tn\n" + "plain\t1\n" * 10 + '"open\t1\nshut"\t2\n'))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_named_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "63")
    threading.Thread(target=path.write_bytes, args=[SAVED["semicolons.csv"].encode()], daemon=True).start()
    assert read_texts(path) == TEXTS


@pytest.mark.parametrize(
    ("line", "values", "cause"),
    [
        ('{"Text": "cut', {"Text": '{"Text": "cut'}, "broken JSON"),
        ("[1, 2]", {"Text": "[1, 2]"}, "neither an object nor a string"),
        ('{"Text": "a", "Text": "b"}', {"Text": "a", "Text (2)": "b"}, "the key 'Text' occurs twice"),
        ('{"Text": ["a"]}', {"Text": ["a"]}, "'Text' holds a list"),
        ('{"Text": "\\ud83d"}', {"Text": "\ud83d"}, "the text is not valid Unicode"),
    ],
    ids=ascii,
)
@pytest.mark.parametrize("place", range(3))
def test_a_bad_json_line_stops_no_other(lenient, line, values, cause, place):
    lines = ['{"Text": "x"}', '{"Text": "y"}']
    lines.insert(place, line)
    rows = lenient("a.jsonl", "\n".join(lines))
    bad = rows.pop(place)
    assert [(row.text, row.fault) for row in rows] == [("x", None), ("y", None)]
    assert bad.text is None
    assert values.items() <= bad.values.items()
    assert f"a.jsonl, line {place + 1}: {cause}" in bad.fault


def test_a_bad_csv_row_stops_no_other(lenient):
    rows = lenient("a.csv", 'n,text\n1,well, yes\n\n2,"Hi" she said\n3,fine\n')
    assert [(row.number, row.text, row.values) for row in rows] == [
        (2, None, {"n": "1", "text": "well", "column 3": " yes"}),
        (4, None, {"n": None, "text": '2,"Hi" she said'}),
        (5, "fine", {"n": "3", "text": "fine"}),
    ]
    assert "a.csv, line 2: 3 cells, but the header names 2" in rows[0].fault
    assert "a.csv, line 4: a quote opens a cell" in rows[1].fault


def test_a_bad_workbook_cell_stops_no_other(lenient):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for text in ["text", "#N/A", "=B1", "fine"]:
        book.active.append([text])
    book.save(saved)
    rows = lenient("a.xlsx", saved.getvalue())
    assert [(row.text, row.values["text"]) for row in rows] == [(None, "#N/A"), (None, "=B1"), ("fine", "fine")]
    assert "row 3: the text is an error or a formula" in rows[1].fault


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,n\n"open,1\nnext,2\n', "line 2: a quote opens"),
        ("a.csv", 'text,n\n"open,1\n', "line 2: a quote opens"),
        ("a.json", '["a",\n"b" "c"]', "line 2: broken JSON"),
        ("a.json", '[\n{\n"text":\n"a"},\n{\n"text"\n\n', "line 6: broken JSON .Expecting ':' delimiter: column 7"),
        ("a.json", '["a",\n"b"]\n\n["c"]', "line 4: broken JSON .Extra data"),
        # Python 3.13 points at the comma.
        ("a.json", '["a",\n]', "line 2: broken JSON .Expecting value|line 1: broken JSON .Illegal trailing comma"),
        ("a.txt", "", "has no texts"),
    ],
)
def test_faults_that_hide_where_rows_end(lenient, name, content, message):
    with pytest.raises(UserError, match=message):
        lenient(name, content)


def test_blank_lines_are_rows_only_among_plain_lines(lenient):
    assert [row.text for row in lenient("a.txt", "\na\n\n \nb\n\n")] == ["", "a", "", " ", "b", ""]
    assert [row.text for row in lenient("a.txt", "text\na\n\nb\n")] == ["a", "b"]
    assert [row.text for row in lenient("a.jsonl", '"a"\n\n"b"\n')] == ["a", "b"]
    assert lenient("a.csv", "text,n\n") == lenient("a.json", "[]") == []


def test_chunks_are_bounded_in_rows_and_characters():
    def sizes(*cells):
        rows = [Row(number, "a", {"text": "a", "other": cell}) for number, cell in enumerate(cells)]
        found = list(chunks(rows))
        assert [row for chunk in found for row in chunk] == rows
        return list(map(len, found))

    big = "x" * 1_500_000
    assert sizes() == []
    assert sizes(*range(1100)) == [512, 512, 76]
    assert sizes(big, {"nested": [big]}, big.encode(), big * 3, 1) == [2, 1, 1, 1]


def test_chunks_hand_over_what_was_read_before_a_failure(pipe):
    content = "text,n\n" + "fine,1\n" * 600 + '"open,1\n'
    sizes = []
    with pytest.raises(UserError, match="line 602"), open_table(pipe(content), lenient=True) as table:
        for chunk in chunks(table):
            sizes.append(len(chunk))
    assert sizes == [512, 88]


def test_a_json_list_that_is_longer_than_the_head(pipe, monkeypatch):
    monkeypatch.setattr(inputs, "HEAD_CHARACTERS", 100)
    assert read_texts(pipe(json.dumps([{"text": text} for text in TEXTS * 9], indent=1))) == TEXTS * 9
