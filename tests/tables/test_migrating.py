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
from lightning_ood.tables import ReadOptions, open_table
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
    with_an_empty_one = RASA.replace("stories:", "- intent: later\n  examples: |\nstories:")
    assert len(rows_of(write("nlu.yml", f"---\n{RASA}---\n{with_an_empty_one}"))) == 8
    assert "line 41: the intent 'later' has no `examples`" in caplog.text


@pytest.mark.parametrize("folder", ["bot/data", "bot"])
def test_a_rasa_folder_gives_the_intents_of_all_its_nlu_files(folder):
    intent = "nlu:\n- intent: {0}\n  examples: |\n    - {0} one\n    - {0} two\n".format
    write("bot/data/nlu.yml", "\ufeff" + intent("a"))
    write("bot/data/more/nlu/b.YAML", "version: '3.1'\n" + intent("b"))
    write("bot/data/stories.yml", "stories:\n- story: s\n  steps:\n  - intent: c\n")
    write("bot/data/rules.yml", "rules: []\n")
    write("bot/data/lookups/cities.yml", "nlu:\n- lookup: city\n  examples: |\n    - Paris\n")
    write("bot/data/.ipynb_checkpoints/nlu.yml", intent("hidden"))
    write("bot/config.yml", "language: en\n")
    write("bot/tests/test_nlu.yml", intent("tested"))
    with open_table(folder) as table:
        rows = [(table.where(row.number), row.text, row.values["label"]) for row in table]
    assert [row[1:] for row in rows] == [("b one", "b"), ("b two", "b"), ("a one", "a"), ("a two", "a")]
    assert rows[3][0] == f"{Path('bot/data/nlu.yml')}, line 5"
    assert CustomData(folder).classes == ["a", "b"]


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
        ({"nlu.yml": RASA.replace("  examples:\n", "  example:\n")}, "line 12: not an intent with its examples"),
        ({"nlu.yml": RASA.replace("- intent: yes", "- intnet: yes")}, "line 6: not an intent with its examples"),
        ({"data/a.yml": RASA, "data/b.yml": "nlu:\n- intent: a\n examples: b"}, "b.yml, line 3: broken YAML"),
        ({"data/a.yml": RASA, "data/old.md": "## intent:greet\n- hi"}, "old.md has intents in an older format"),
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


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_table_whose_texts_have_another_name_is_not_read_as_whole_lines(delimiter):
    write("rows.txt", "Ticket ID,message\n1,where is it\n2,cancel it\n".replace(",", delimiter))
    with pytest.raises(UserError, match=r"Choose from: Ticket ID, message.*--text_column.*--format txt"):
        rows_of("rows.txt")
    with open_table("rows.txt", ReadOptions(format="txt")) as table:
        assert len(list(table)) == 3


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
