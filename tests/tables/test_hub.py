import re

import datasets
import pyarrow as pa
import pytest

from lightning_ood.errors import UserError
from lightning_ood.tables import ReadOptions
from lightning_ood.tables.hub import open_source, splits_of

LOAD = datasets.load_dataset


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Stands in for the Hub: its data sets by name and configuration. Only folders reach the library."""
    known = {}

    def load(name, config):
        if (tmp_path / name).is_dir():
            return LOAD(name, config, cache_dir=str(tmp_path / "cache"))
        if (name, config) not in known:
            raise ConnectionError(f"Couldn't reach {name!r} on the Hub")
        return known[name, config]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return known


def splits(*names):
    return datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": [f"from {name}"]}) for name in names})


def texts(source, wanted=("train",)):
    with open_source(source, ReadOptions(), wanted) as table:
        return [row.text for row in table]


def test_files(tmp_path):
    for name in ["a.csv", "a#1:2.csv"]:
        (tmp_path / name).write_text("text\nNA\n")
        assert (texts(name), splits_of(name)) == (["NA"], [])


@pytest.mark.parametrize("name", ["tikets.csv", "a/b.XLSX", "a.xls", "./a", "~/a", "a/b/c", "data/a", "my a", "text"])
def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path, name):
    (tmp_path / "data").mkdir()
    assert splits_of(name) == []
    with pytest.raises(UserError, match=r"There is no file \S+( a)?\. Check the path"):
        texts(name)


def test_a_name_that_is_neither_file_nor_data_set():
    with pytest.raises(UserError, match=r"There is no file or folder tikets in .*Couldn't reach.*Check the spelling"):
        texts("tikets")


def test_names_on_the_hub(hub):
    hub["org/intents.v2", None], hub["org/intents.v2", "plus"] = splits("train"), splits("test", "dev")
    assert texts("org/intents.v2") == ["from train"]
    assert texts("org/intents.v2:plus#dev") == ["from dev"]
    assert splits_of("org/intents.v2:plus") == ["test", "dev"]
    assert splits_of("org/intents.v2:plus#dev") == []


def test_choosing_a_split():
    splits("train", "dev", "test").save_to_disk("saved#1")
    assert splits_of("saved#1") == ["train", "dev", "test"]
    assert texts("saved#1", ["validation", "test", "dev"]) == ["from test"]
    assert texts("saved#1#dev") == ["from dev"]
    for source, message in [
        ("saved#1", "has the splits train, dev, test. Name the one to use as saved#1#SPLIT"),
        ("saved#1#tset", "Did you mean 'test'?"),
        ("saved#1:plus#dev", "has no configurations"),
    ]:
        with pytest.raises(UserError, match=re.escape(message)):
            texts(source, ["calibration"])


def test_labels_get_their_names_and_images_stay_undecoded():
    label = datasets.ClassLabel(names=["refund", "card"])
    features = {"Text": datasets.Value("string"), "label": label, "tags": datasets.Sequence(label)}
    image = {"bytes": b"no picture", "path": None}
    columns = {"Text": ["a", "b", "c"], "label": [1, -1, None], "tags": [[0, 1], [], None], "image": [image] * 3}
    schema = datasets.Features(features | {"image": datasets.Image()}).arrow_schema
    datasets.Dataset(pa.table(columns, schema)).save_to_disk("one")
    assert splits_of("one") == ["train"]
    with open_source("one", ReadOptions(), ["test"]) as table:
        assert table.where(2) == "one#train, row 2"
        assert [list(row.values.values()) for row in table] == [
            ["a", "card", ["refund", "card"], image],
            ["b", None, [], image],
            ["c", None, None, image],
        ]


def test_a_repository_folder(tmp_path):
    (folder := tmp_path / "repo").mkdir()
    for name in ["small", "plus"]:
        splits(name)[name].to_parquet(folder / f"{name}.parquet")
    (folder / "README.md").write_text(
        "---\nconfigs:\n- config_name: small\n  data_files: small.parquet\n"
        "- config_name: plus\n  data_files:\n  - split: test\n    path: plus.parquet\n---\n"
    )
    assert (texts("repo:plus"), splits_of("repo:plus")) == (["from plus"], ["test"])
    for source in ["repo", "repo:large"]:
        with pytest.raises(UserError, match=r"'small', 'plus'.*Name one as repo:CONFIG"):
            texts(source)


def test_a_folder_that_is_no_data_set(tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=r"empty is a folder, but cannot be read .* Name a file in it"):
        texts("empty")
