"""Other tools' training files, and files whose labels could be lost."""

import csv
import json
from pathlib import Path

import pandas as pd
import pytest

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.data import CustomData
from lightning_ood.errors import UserError
from lightning_ood.tables import open_table
from tests import tiny

ROWS = list(zip(tiny.TEXTS[:60], tiny.LABELS[:60], strict=True))
RASA = """\
version: "3.1"
nlu:
- synonym: credit
  examples: |
    - credit card
- intent: yes
  examples: |
    - fly to [Paris](city) from [NYC](city:New York)

    - pay by [card]{"entity": "means", "value": "credit"} [sic]
    - a [red][{"entity": "colour"}, {"entity": "wine"}] one: #1 (please)
- intent: faq/hours
  metadata: {sentiment: neutral}
  examples:
  - text: |
      when are you [open](state)?
    metadata: {by: user}
stories:
- story: greet
  steps:
  - intent: greet
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content, encoding="utf-8")
    return name


def rows_of(name):
    with open_table(name) as table:
        return [(row.number, row.text, row.values.get("label")) for row in table]


def test_each_format_gives_the_guard_of_a_csv(backbone):
    with Path("rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *ROWS])
    write("rows.train", "".join(f"__label__{label} {text}\n" for text, label in ROWS))
    write("nlu.yml", "nlu:\n" + "".join(f"- intent: {label}\n  examples: |\n    - {text}\n" for text, label in ROWS))
    for number, (text, label) in enumerate(ROWS):
        write(f"classes/{label}/{number}.txt", f"{text}\n")
    write("classes/README.md", "Not a text.")
    write(f"classes/{ROWS[0][1]}/.DS_Store", "\0\0\0")
    write(f"classes/{ROWS[0][1]}/meta.json", "{}")
    Path(f"classes/{ROWS[1][1]}").rename("elsewhere")
    Path(f"classes/{ROWS[1][1]}").symlink_to(Path("elsewhere").resolve())
    guards = set()
    for name in ("rows.csv", "rows.train", "nlu.yml", "classes"):
        quiet = ["--trainer.logger=false", "--report.enabled=false", f"--run_dir={name}.run"]
        assert main(["fit", "--config=custom", f"--data.train={name}", f"--model.backbone={backbone()}", *quiet]) == 0
        guards.add(Guard.load(f"{name}.run").fingerprint)
    assert len(guards) == 1


def test_rasas_markup_is_removed_and_all_else_is_kept():
    assert rows_of(write("nlu.yaml", RASA)) == [
        (8, "fly to Paris from NYC", "yes"),
        (10, "pay by card [sic]", "yes"),
        (11, "a red one: #1 (please)", "yes"),
        (15, "when are you open?", "faq/hours"),
    ]


def test_joined_rasa_files_are_read_and_an_intent_without_examples_is_named(caplog):
    mistyped = RASA.replace("  examples:\n", "  example:\n")
    assert len(rows_of(write("nlu.yml", f"---\n{RASA}---\n{mistyped}"))) == 7
    assert "line 35: the intent 'faq/hours' has no `examples`" in caplog.text


def test_fasttexts_labels_may_stand_anywhere():
    lines = "__label__a first  text\n\nsecond __label__b\n__label__a\t__label__b both\nx__label__c none\n"
    assert rows_of(write("rows.txt", lines)) == [
        (1, "first  text", "a"),
        (3, "second", "b"),
        (4, "both", ["a", "b"]),
        (5, "x__label__c none", ""),
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"nlu.yml": RASA.replace("- pay by", "pay by")}, "nlu.yml, line 10: not an example"),
        ({"nlu.yml": "nlu:\n- intent: a\n examples: b"}, "nlu.yml, line 3: broken YAML"),
        ({"domain.yml": "intents: [greet]"}, "has no intents"),
        ({"rows.txt": "__label__a one\n__label__a __label__b two"}, "line 2: .* one label"),
        ({"rows.txt": "__label__a one\ntwo\n__label__a three"}, "line 2: the row has no label"),
        ({"all/a/1.txt": "one", "all/b/2.txt": ""}, r"all.b.2\.txt: the text is empty"),
        ({"all/train/a/1.txt": "one", "all/test/a/2.txt": "two"}, "holds splits.*Name one.*train"),
        ({"all/news-Train/a/1": "one", "all/unsup/a/2": "two"}, "holds splits.*Name one.*Train"),
        ({"all/wrapped/a/1": "one", "all/wrapped/b/2": "two"}, "Name one.*wrapped"),
        ({"all/a.txt": "one", "all/b.txt": "two"}, "are classes, give each a folder"),
        ({"all/a/rows.csv": "text\none", "all/b/rows.csv": "text\ntwo"}, "are classes, give each a folder"),
    ],
)
def test_a_fault_is_named(files, message):
    [first, *_] = (write(*each) for each in files.items())
    with pytest.raises(UserError, match=message):
        CustomData(first.partition("/")[0]).read()


@pytest.mark.parametrize("line", ["{1}\t{0}", "{0}\t{1}", "{1},{0}", '"{0}";{1}', "{1} {0}", "- intent: {1}"])
def test_labels_that_were_read_as_text_never_give_a_guard_without_classes(line):
    write("rows.txt", "\n".join(line.format(*row) for row in ROWS))
    with pytest.raises(UserError, match=r"seems to have some, as in rows\.txt, line 1"):
        CustomData("rows.txt").read()
    if "{0}" in line:
        assert CustomData("rows.txt", label_column=None).classes == []


@pytest.mark.parametrize("start", ["", "Hi, "])
def test_plain_texts_still_give_a_guard_that_only_detects(start, caplog):
    assert CustomData(write("rows.txt", "\n".join(start + text for text in tiny.TEXTS))).classes == []
    assert "will only detect" in caplog.text


@pytest.mark.parametrize(
    ("labels", "warns"), [("a b a,b", True), ("x,y y,x z", True), ("a b ['a','b']", True), ("a c++ a,z", False)]
)
def test_a_list_of_labels_is_warned_of(labels, warns, caplog):
    pd.DataFrame({"text": tiny.TEXTS[:60], "label": labels.split() * 20}).to_csv("rows.csv", index=False)
    CustomData("rows.csv").read()
    assert ("A text has one label" in caplog.text and "rows.csv, line" in caplog.text) == warns


def test_a_later_line_that_says_text_is_a_text():
    assert [text for _, text, _ in rows_of(write("rows.txt", "one\ntwo\n\ntext\nfive\n"))] == [
        "one",
        "two",
        "text",
        "five",
    ]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
@pytest.mark.parametrize("indent", [0, 2])
def test_pandas_other_json_shapes_name_the_right_one(orient, indent):
    pd.DataFrame({"text": ["a", "b"]}).to_json("rows.json", orient=orient, indent=indent)
    with pytest.raises(UserError, match='orient="records"'), open_table("rows.json", lenient=True):
        pass
    assert rows_of(write("one.json", json.dumps({"text": "a", "tags": ["b"]}))) == [(1, "a", None)]
