"""Sentence pairs: the publishers' files, and users' own."""

import json

import pandas as pd
import pytest

from lightning_ood.catalogue.entries import pairs as entries
from lightning_ood.catalogue.loading import Need
from lightning_ood.catalogue.registry import load_pairs
from lightning_ood.data import PairData
from lightning_ood.errors import UserError

SAMPLE = PairData("questions").corpus
FRAME = pd.DataFrame({"text1": SAMPLE.train.texts, "text2": SAMPLE.train.seconds, "label": SAMPLE.train.labels})
WMT = "wmt17-metrics-task-package/"
WMT_TEXTS = WMT + "input/wmt17-metrics-task-no-hybrids/wmt17-submitted-data/txt/"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """The rows of each split of a data set whose files have these contents."""

    def read(name, files, splits=("train", "validation", "test")):
        for path, content in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(content)
        monkeypatch.setenv("LIGHTNING_OOD_DATA", str(tmp_path))
        found = load_pairs({name: splits})[0][name]
        return [list(zip(each.texts, each.seconds, each.labels, strict=True)) for each in found.values()]

    return read


def test_the_real_files_have_the_counts_of_their_readme(real_data, monkeypatch):
    monkeypatch.setenv("LIGHTNING_OOD_DATA", str(real_data))
    counts = {
        "qqp": {"train": (10000, 5000), "validation": (2000, 1000), "test": (2000, 1000)},
        "paws": {"train": (8000, 3539), "validation": (2000, 970), "test": (2000, 889)},
        "pit": {"validation": (350, 175), "test": (1896, 948)},
        "wmt17": {"test": (3793, 1841)},
    }
    found, _ = load_pairs({name: list(splits) for name, splits in counts.items()})
    assert {name: {key: (len(each), sum(each.labels)) for key, each in found[name].items()} for name in found} == counts
    # Without a training split, the publishers' own files are read. They must give the rows of the converted ones.
    for name, splits in {"qqp": ["validation", "test"], "pit": ["validation", "test"], "paws": ["test"]}.items():
        assert Need(getattr(entries, name.upper()), splits).locate().layout.title != "JSON lines"
        for split, pairs in load_pairs({name: splits})[0][name].items():
            rows = list(map(json.loads, (real_data / f"pairs/{name}/{split}.jsonl").read_bytes().splitlines()))
            assert (pairs.pairs, pairs.labels) == ([(r["text1"], r["text2"]) for r in rows], [r["label"] for r in rows])


def test_qqp_keeps_its_first_row_and_its_quotes(load):
    rows = '1\t"a\tb"\t7\n' + "0\tc\td\t8\n" * 11000
    splits = load("qqp", {f"qqp/{name}.tsv": rows for name in ("train", "dev", "test")})
    assert [(len(split), split[0]) for split in splits] == [(size, ('"a', 'b"', 1)) for size in (10000, 2000, 2000)]


def test_paws_in_each_form(load, tmp_path):
    def tsv(text):
        return f"id\tsentence1\tsentence2\tlabel\n1\t{text}\tb\t1\n"

    (tmp_path / "paws").mkdir()
    pd.DataFrame({"id": [1], "sentence1": ["hub"], "sentence2": ["b"], "label": [1]}).to_parquet("paws/train.parquet")
    for names, expected in [
        ("dev test", "hub dev test"),
        ("train", "train dev test"),
        ("dev_2k test_2k", "train dev_2k test_2k"),
    ]:
        splits = load("paws", {f"paws/{name}.tsv": tsv(name) for name in names.split()})
        assert splits == [[(text, "b", 1)] for text in expected.split()]


def test_pit_drops_unclear_votes_balances_and_swaps_its_splits(load):
    def data(name, labels):
        return "".join(f"1\ttopic\t{name}\t{label}\t{label}\tt\tt\n" for label in labels)

    votes = [f"({yes}, {5 - yes})" for yes in range(6)]
    files = {"pit/train.data": data("train", [*votes, *votes[:2]]), "pit/dev.data": data("dev", votes)}
    train, validation, test = load("pit", files | {"pit/test.data": data("test", range(6))})
    assert sorted(label for *_, label in train) == [0, 0, 1, 1]
    assert validation == [("test", "0", 0), ("test", "1", 0), ("test", "4", 1), ("test", "5", 1)]
    assert test == [("dev", "(0, 5)", 0), ("dev", "(1, 4)", 0), ("dev", "(4, 1)", 1), ("dev", "(5, 0)", 1)]
    with pytest.raises(UserError, match=r"test\.data, row 1: the label '7'"):
        load("pit", {"pit/test.data": data("test", [7])})


def test_wmt17_joins_ratings_of_all_languages_to_their_texts(load):
    ratings = ["cs-en x a.1 2 0.3", "en-ru x a.1 1 1", "cs-en x a.1+b.2 1 1", "zh-en x old-name.5 1 0"]
    files = {WMT + "manual-evaluation/DA-seglevel.csv": "\n".join(["LP DATA SYSTEM SID HUMAN", *ratings])}
    with pytest.raises(UserError, match=r"newstest2017-csen-ref\.en: it is missing"):
        load("wmt17", files, ["test"])
    files = {
        WMT_TEXTS + f"references/newstest2017-{source}en-ref.en": f"{source}1\n{source}2\n" for source in ("cs", "zh")
    }
    for pair, system in {"cs-en": "a.1", "zh-en": "new-name.5"}.items():
        files[WMT_TEXTS + f"system-outputs/newstest2017/{pair}/newstest2017.{system}.{pair}"] = "one\ntwo\n"
    assert load("wmt17", files, ["test"]) == [[("cs2", "two", 1), ("zh1", "one", 0)]]


def test_missing_data_says_how_to_get_it_or_do_without(load):
    with pytest.raises(UserError, match=r"(?s)statmt\.org.*targets without it"):
        load("wmt17", {}, ["test"])
    with pytest.raises(UserError, match="only test pairs"):
        load("wmt17", {})


def test_own_pairs_are_split_with_copies_together():
    turned = FRAME.rename(columns={"text1": "text2", "text2": "text1"})
    pd.concat([FRAME, turned]).to_csv("pairs.csv", index=False)
    corpus = PairData(train="pairs.csv").corpus
    train, validation, test = ({frozenset(pair) for pair in each.pairs} for each in corpus.splits.values())
    assert (len(train), len(validation), len(test), len(train | validation | test)) == (300, 40, 60, 400)
    assert sum(corpus.validation.labels) == 20


@pytest.mark.parametrize("form", ["semicolons", "xlsx", "jsonl", "parquet"])
def test_files_as_people_save_them(form):
    FRAME.to_csv("clean.csv", index=False)
    saved = FRAME.rename(columns={"text1": "Text1 ", "text2": "TEXT2"})
    saved["label"] = saved["label"].map(
        {"semicolons": ["No", "Yes"], "parquet": [0.0, 1.0]}.get(form, [False, True]).__getitem__
    )
    name = "saved.csv" if form == "semicolons" else f"saved.{form}"
    {
        "semicolons": lambda: saved.to_csv(name, sep=";", encoding="utf-16", index=False),
        "xlsx": lambda: saved.to_excel(name, index=False),
        "jsonl": lambda: saved.to_json(name, orient="records", lines=True),
        "parquet": lambda: saved.to_parquet(name),
    }[form]()
    assert PairData(train=name).corpus == PairData(train="clean.csv").corpus


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame[frame.label == 1], r"pairs\.csv: the \d+ pairs of the train split lack the label 0"),
        (lambda frame: frame.assign(text2=frame.text2.mask(frame.index == 3, " ")), "line 5, column 'text2': .* empty"),
        (lambda frame: frame.assign(label=frame.label.mask(frame.index == 1, 2)), "line 3: the label is '2'"),
        (lambda frame: frame.rename(columns={"text1": "a"}), "--text1_column"),
        (lambda frame: frame.rename(columns={"text2": "b"}), "--text2_column"),
        (lambda frame: frame.drop(columns="label"), "--label_column"),
        (lambda frame: frame[:3], "too few"),
    ],
)
def test_faulty_pairs(change, message):
    change(FRAME).to_csv("pairs.csv", index=False)
    with pytest.raises(UserError, match=message):
        PairData(train="pairs.csv").corpus  # noqa: B018


def test_pairs_that_two_splits_share():
    for name, rows in {"train": FRAME[:200], "validation": FRAME[190:300], "test": FRAME[297:]}.items():
        rows.to_csv(f"{name}.csv", index=False)
    files = {name: f"{name}.csv" for name in ("train", "validation", "test")}
    corpus = PairData(**files).corpus
    assert corpus.train.texts == FRAME.text1[:190].tolist()
    assert [note.split()[0] for note in corpus.departures] == ["3", "10"]
    assert corpus.validation.texts == FRAME.text1[190:297].tolist()
    with pytest.raises(UserError, match="C would be chosen on test data"):
        PairData(**files, calibration="test.csv").corpus  # noqa: B018


def test_your_own_training_pairs_lose_those_that_are_tested_on():
    for name, rows in {"train": FRAME[:200], "validation": FRAME[200:300], "test": FRAME[180:200]}.items():
        rows.to_csv(f"{name}.csv", index=False)
    corpus = PairData(train="train.csv", validation="validation.csv", test="test.csv").corpus
    assert corpus.train.texts == FRAME.text1[:180].tolist()
    assert corpus.departures == ["20 training pair(s) left out, since they are also test pairs"]
    assert len(PairData("questions", targets="mine=test.csv").corpus.train) == len(FRAME)


def test_caps_and_targets():
    FRAME[:30].to_csv("mine.csv", index=False)
    corpus = PairData("questions", targets="statements,mine.csv", caps={"train": 50, "targets": 20, "test": 10}).corpus
    sizes = {"train": 50, "validation": 100, "questions": 10, "statements": 20, "mine": 20}
    assert {name: len(split) for name, split in corpus.splits.items()} == sizes
    with pytest.raises(UserError, match="Did you mean 'paws'"):
        PairData("questions", targets="paw").corpus  # noqa: B018
