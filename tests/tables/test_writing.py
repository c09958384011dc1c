import csv
import datetime
import io
import json
import os
import subprocess
import sys
import tracemalloc
import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_ood.chunks import chunks
from lightning_ood.errors import UserError
from lightning_ood.tables import annotating, open_table, parquet, read_texts, workbook
from tests.tables.test_reading import ROWS, TEXTS, delimit

SUFFIXES = [".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx"]
FIELDS = {"prediction": str, "rank": int, "p_value": float, "accepted": bool, "nearest": list}
VERDICT = {"prediction": 3, "rank": 1, "p_value": 0.25, "accepted": True, "nearest": [{"text": "où"}]}


def annotate(source, output, fields=None, verdict=None):
    with open_table(source, lenient=True) as table, annotating(table, output, fields or {}) as write:
        for chunk in chunks(table):
            write(chunk, [verdict or {}] * len(chunk))
    return output


def load(path):
    """The rows of an output, as another program reads them."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(path).active.values
        return [dict(zip(header, row, strict=True)) for row in rows]
    if path.suffix in (".csv", ".tsv"):
        stream = io.StringIO(path.read_bytes().decode("utf-8-sig"), newline="")
        return list(csv.DictReader(stream, delimiter="," if path.suffix == ".csv" else "\t"))
    text = path.read_text("utf-8")
    return json.loads(
        text if path.suffix == ".json" else f"[{','.join(text.splitlines())}]", parse_constant=pytest.fail
    )


@pytest.fixture
def source(tmp_path):
    def source(content="text\nhi\n", name="in.csv"):
        if isinstance(content, list):
            content, name = "\n".join(map(json.dumps, content)), "in.jsonl"
        if isinstance(content, pa.Table):
            pq.write_table(content, tmp_path / "in.parquet")
            return tmp_path / "in.parquet"
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    return source


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_columns_come_first_and_then_the_fields(source, tmp_path, suffix):
    output = annotate(source(delimit(ROWS)), tmp_path / "new" / f"out{suffix}", FIELDS, VERDICT)
    nearest = '[{"text": "où"}]'
    verdict = {
        ".csv": ["3", "1", "0.25", "true", nearest],
        ".tsv": ["3", "1", "0.25", "true", nearest],
        ".parquet": ["3", 1, 0.25, True, nearest],
        ".xlsx": [3, 1, 0.25, True, nearest],
    }.get(suffix, VERDICT.values())
    rows = load(output)
    assert [list(row) for row in rows] == [["text", "label", *FIELDS]] * len(TEXTS)
    assert [list(row.values()) for row in rows] == [[text, "a", *verdict] for text in TEXTS]
    assert read_texts(output) == TEXTS
    assert list(output.parent.iterdir()) == [output]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_no_rows_and_no_values(source, tmp_path, suffix):
    output = tmp_path / f"out{suffix}"
    assert load(annotate(source("text,n\n"), output, FIELDS)) == []
    [row] = load(annotate(source(), output, FIELDS, dict.fromkeys(FIELDS)))
    assert row == {"text": "hi"} | dict.fromkeys(FIELDS, "" if suffix in (".csv", ".tsv") else None)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_late_keys_and_clashing_names(source, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("lightning_ood.tables.json_files.COLUMN_ROWS", 1)
    first = {"Reason": "a", "input_reason": "b", "text": "c"}
    late = {"text": "d", "late": "e", "input_input_reason": "f", "reason": "g"}
    rows = load(annotate(source([first, late]), tmp_path / f"out{suffix}", {"reason": str}, {"reason": "ours"}))
    assert [[item for item in row.items() if item[1]] for row in rows] == [
        [("input_input_Reason", "a"), ("input_reason", "b"), ("text", "c"), ("reason", "ours")],
        [
            ("text", "d"),
            ("late", "e"),
            ("input_input_input_reason", "f"),
            ("input_input_input_input_reason", "g"),
            ("reason", "ours"),
        ],
    ]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_faulty_rows_are_written(source, tmp_path, suffix):
    path = source('{"text": "a\\u2028b"}\n{"text": "cut\n{"text": "\\ud83d"}\n', "in.jsonl")
    half = "\ud83d" if "json" in suffix else "\\ud83d"
    assert [row["text"] for row in load(annotate(path, tmp_path / f"out{suffix}"))] == [
        "a\u2028b",
        '{"text": "cut',
        half,
    ]


def test_values_that_json_lacks(source, tmp_path):
    values = {
        "text": ("café".encode(), "café"),
        "raw": (b"\xff\0", "base64:/wA="),
        "nan": (float("nan"), None),
        "nested": ([float("inf"), 1.5], [None, 1.5]),
        "day": (datetime.date(2024, 3, 1), "2024-03-01"),
        "moment": (datetime.datetime(2024, 3, 1, 9, tzinfo=datetime.UTC), "2024-03-01T09:00:00+00:00"),
        "span": (datetime.timedelta(minutes=2), 120),
        "price": (Decimal("-1.10"), "-1.10"),
    }
    path = source(pa.table({name: [value] for name, (value, _) in values.items()}))
    assert load(annotate(path, tmp_path / "out.jsonl")) == [{name: value for name, (_, value) in values.items()}]
    [row] = load(annotate(path, tmp_path / "out.xlsx"))
    assert (row["day"], row["moment"], row["price"]) == (datetime.datetime(2024, 3, 1), values["moment"][1], -1.1)


def test_parquet_keeps_its_types(source, tmp_path):
    table = pa.table(
        {
            "text": pa.array(["a", None], pa.large_string()),
            "rank": pa.array([None, 2**64 - 1], pa.uint64()),
            "small": pa.array([0.1, None], pa.float32()),
            "half": pa.array(np.array([0.5, 0], np.float16), mask=np.array([False, True])),
            "moment": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "Europe/Paris")),
            "span": pa.array([1, None], pa.duration("ns")),
            "price": pa.array([Decimal("1.10"), None], pa.decimal128(9, 2)),
            "kind": pa.array(["x", None]).dictionary_encode(),
            "tags": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int8())),
            "nested": [{"a": [b"\xff"]}, None],
            "id": pa.array([uuid.uuid4().bytes, None], pa.binary(16)).cast(pa.uuid()),
            "nothing": [None, None],
        }
    )
    path = source(table)
    written = pq.read_table(annotate(path, tmp_path / "out.parquet", {"rank": int}, {"rank": 1}))
    names = [name.replace("rank", "input_rank") for name in table.column_names]
    assert written.drop_columns("rank").equals(pq.read_table(path).rename_columns(names))


def test_parquet_types_fit_the_later_rows_too(source, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "GROUP_ROWS", 1)
    columns = {
        "text": (["a", 7], ["a", "7"]),
        "late": ([None, 2**60 + 1], [None, 2**60 + 1]),
        "numbers": ([1, 1.5], [1.0, 1.5]),
        "inexact": ([2**60 + 1, 1.5], [str(2**60 + 1), "1.5"]),
        "huge": ([1, 2**70], ["1", str(2**70)]),
        "mixed": ([True, {"a": 1}], ["true", '{"a": 1}']),
    }
    path = source([{name: given[row] for name, (given, _) in columns.items()} for row in range(2)])
    written = pq.read_table(annotate(path, tmp_path / "out.parquet")).to_pydict()
    assert written == {name: kept for name, (_, kept) in columns.items()}


FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1+1", "\t1", "-1e3+A1"]


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_no_formulas_in_delimited_files(source, tmp_path, suffix):
    numbers = ["-1.5", "+3", "-1,5", "-1e-3", "a=b", "où"]
    path = source(delimit([["text", "=B1"], *([cell, cell] for cell in FORMULAS + numbers)]))
    output = annotate(path, tmp_path / f"out{suffix}", {"label": str, "score": float}, {"label": "=C1", "score": -1.5})
    cells = [f"'{cell}" for cell in FORMULAS] + numbers
    assert load(output) == [{"text": cell, "'=B1": cell, "label": "'=C1", "score": "-1.5"} for cell in cells]
    assert output.read_bytes().startswith(b"\xef\xbb\xbftext")


def test_no_formulas_in_workbooks(source, tmp_path):
    texts = [*FORMULAS, "#N/A", "007", "1.0", "1234567890123456"]
    path = source(delimit([["text", "=B1"], *([cell, cell] for cell in [*texts, "-1.5", "12"])]))
    output = annotate(path, tmp_path / "out.xlsx", {"label": str}, {"label": "=C1"})
    assert [tuple(row.values()) for row in load(output)] == [
        *((text, text, "=C1") for text in texts),
        ("-1.5", -1.5, "=C1"),
        ("12", 12, "=C1"),
    ]
    assert {cell.data_type for row in openpyxl.load_workbook(output).active for cell in row} == {"s", "n"}


def test_text_that_looks_like_excels_escapes(source, tmp_path):
    assert read_texts(annotate(source(["a_x000D_b_x005F_"]), tmp_path / "out.xlsx")) == ["a_x000D_b_x005F_"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["x" * 32_767, "x" * 32_768], "line 2: 'text' is longer than the 32,767 characters"),
        (["😊" * 20_000], "line 1: 'text' is longer than"),
        (["a", "bell\a"], r"line 2: 'text' has the control character '\\x07'"),
        ([{"text": "a", "b\0": 1}], "the column name .* has the control character"),
        (["a", "b", "c"], "line 3: a workbook holds only 2 rows"),
        ([{"text": "a"} | dict.fromkeys(map(str, range(16_384)))], "over 16,384 columns"),
    ],
    ids=["long", "emoji", "control", "header", "rows", "columns"],
)
def test_the_limits_of_a_workbook(source, tmp_path, monkeypatch, rows, message):
    monkeypatch.setattr(workbook, "MAX_ROWS", 3)
    with pytest.raises(UserError, match=message + r".*such as \.jsonl"):
        annotate(source(rows), tmp_path / "out.xlsx")
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_places_that_are_refused_before_any_work(source, tmp_path, monkeypatch):
    path = source()
    (tmp_path / "soft.csv").symlink_to(path)
    (tmp_path / "hard.csv").hardlink_to(path)
    (tmp_path / "folder.csv").mkdir()
    refusals = {
        "in.csv": "it is the input file",
        "soft.csv": "it is the input file",
        "hard.csv": "it is the input file",
        "folder.csv": "is a folder",
        "new/": "is a folder",
        "out.txt": r"End it in: .*\.jsonl",
        "in.csv/out.csv": "Cannot write to .* Not a directory",
    }
    for name, message in refusals.items():
        with path.open() as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            for given in [path, "-"]:
                with open_table(given) as table, pytest.raises(UserError, match=message):
                    annotating(table, f"{tmp_path}/{name}", {}).__enter__()
    with path.open("a") as stdout, pytest.raises(UserError, match="standard output: it is the input file"):
        monkeypatch.setattr(sys, "stdout", stdout)
        annotate(path, None)
    assert path.read_text() == "text\nhi\n"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failure_leaves_the_earlier_output_whole(source, tmp_path, suffix):
    output = source("earlier", f"out{suffix}")
    with pytest.raises(OSError, match="the caller's"), open_table(source()) as table:  # noqa: SIM117
        with annotating(table, output, {}) as write:
            write(list(table), [{}])
            raise OSError("the caller's")
    assert output.read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 2


def test_replacing_keeps_links_and_permissions(source, tmp_path):
    private = source("earlier", "private.jsonl")
    private.chmod(0o600)
    (link := tmp_path / "link.jsonl").symlink_to(private)
    annotate(source(), link)
    assert link.is_symlink()
    assert (load(private), private.stat().st_mode & 0o777) == ([{"text": "hi"}], 0o600)


def test_a_pipe_is_written_to_and_not_replaced(source, tmp_path):
    os.mkfifo(pipe := tmp_path / "out")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        annotate(source(), pipe)
        assert reader.read() == '{"text": "hi"}\n'
    assert pipe.is_fifo()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_full_disk(source, tmp_path, monkeypatch, suffix):
    class Full(io.FileIO):
        def write(self, data):
            raise OSError(28, "No space left on device")

    path, output, real = source("text\n" + "some words\n" * 2000), source("earlier", f"out{suffix}"), Path.open
    monkeypatch.setattr(
        Path,
        "open",
        lambda self, mode="r", **more: io.BufferedWriter(Full(self, "w")) if mode == "wb" else real(self, mode, **more),
    )
    with pytest.raises(UserError, match=rf"Cannot write to .*out\{suffix}: No space left on device"):
        annotate(path, output)
    assert output.read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 2


def test_standard_output_is_flushed_utf8_and_may_break(source):
    code = (
        "import os, sys\n"
        "from lightning_ood.tables import annotating, open_table\n"
        "with open_table(sys.argv[1]) as table, annotating(table, '-', {'n': int}) as write:\n"
        "    write(rows := list(table), [{'n': 1}])\n"
        "    sys.stdin.read()\n"
        "    try: write(rows, [{'n': 2}])\n"
        "    except BrokenPipeError: os._exit(7)\n"
    )
    command, env = [sys.executable, "-c", code, source("text\n我的卡\n")], os.environ | {"PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as process:
        assert process.stdout.readline().decode() == '{"text": "我的卡", "n": 1}\n'
        process.stdout.close()
    assert process.returncode == 7


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet", ".xlsx"])
def test_writers_stream(source, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("lightning_ood.chunks.MAX_CHARACTERS", 100_000)
    monkeypatch.setattr(parquet, "GROUP_CHARACTERS", 100_000)
    monkeypatch.setattr("lightning_ood.tables.inputs.SAMPLE_BYTES", 100_000)
    annotate(source(), tmp_path / f"imports{suffix}")
    path = source("text,n\n" + "".join(f"{'word ' * 4000}{number},1\n" for number in range(500)))
    tracemalloc.start()
    try:
        annotate(path, tmp_path / f"out{suffix}")
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
