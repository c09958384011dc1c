import json
import re

import datasets
import pyarrow as pa
import pytest
from huggingface_hub import HfFileSystem, constants

from lightning_ood.errors import UserError
from lightning_ood.tables import ReadOptions
from lightning_ood.tables.hub import Source, open_source
from tests.integrations import hub as models_hub


class DataSetHandler(models_hub.Handler):
    """Answers for a data set as the stand-in does for a model. `gated` data sets refuse everyone their files."""

    def route(self):
        self.server.repositories.setdefault("asked", []).append(self.path)
        self.path = self.path.replace("/api/datasets/", "/api/models/").removeprefix("/datasets")
        name = "/".join(self.path.removeprefix("/api/models").partition("?")[0].split("/")[1:3])
        if getattr(repository := self.server.repositories.get(name), "gated", False):
            if self.path.endswith(name):
                return self.answer({"id": name, "sha": repository.branches["main"], "gated": "manual"})
            return self.answer({}, 403, X_Error_Code="GatedRepo")
        try:
            return super().route()
        except KeyError:
            return self.answer({}, 404, X_Error_Code="EntryNotFound")

    do_GET = do_HEAD = do_POST = route


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """The stand-in Hub's repositories by name. Under `asked` are the paths of all requests."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(models_hub, "Handler", DataSetHandler)
    with models_hub.stand_in(tmp_path / "hub") as repositories:
        settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_DATASETS_CACHE": tmp_path / "cache", "HF_HUB_OFFLINE": False}
        settings |= {"HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}
        for name, value in settings.items():
            monkeypatch.setattr(datasets.config, name, value)
        yield repositories
    HfFileSystem.clear_instance_cache()


def repository(*split_names, private=False):
    files = {f"{name}.jsonl": json.dumps({"text": f"from {name}"}).encode() for name in split_names}
    return models_hub.new_repository(private, files | {"README.md": b"---\nlicense: mit\n---\n"})


def splits_of(source):
    return Source(source).splits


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


@pytest.mark.parametrize("name", ["data/tickets", "tickets", "data/tickets:plus#train"])
def test_a_missing_path_never_gives_a_strangers_data_set(hub, name):
    hub["data/tickets"] = repository("train")
    with pytest.raises(UserError, match=rf"There is no file .* write hf://datasets/{name}\.$"):
        texts(name)
    assert "asked" not in hub


def test_names_on_the_hub(hub, tmp_path):
    hub["org/intents.v2"] = repository("train", "test")
    assert texts("hf://datasets/org/intents.v2") == ["from train"]
    assert splits_of("hf://org/intents.v2") == ["train", "test"]
    assert splits_of("hf://org/intents.v2#test") == []
    (tmp_path / "org/intents.v2").mkdir(parents=True)
    (tmp_path / "org/intents.v2/test.csv").write_text("text\nfrom a folder\n")
    assert texts("hf://datasets/org/intents.v2:default#test") == ["from test"]
    for name, message in [("org/other", "Check the spelling"), ("a/b/c.csv", "names no data set"), ("csv", "owner")]:
        with pytest.raises(UserError, match=message):
            texts(f"hf://datasets/{name}")


@pytest.mark.parametrize("change", ["token revoked", "deleted", "emptied", "access withdrawn"])
def test_an_earlier_download_is_not_used_once_the_hub_refuses_it(hub, monkeypatch, change):
    mine = hub["org/mine"] = repository("train", private=True)
    assert texts("hf://datasets/org/mine") == ["from train"]
    if change == "token revoked":
        monkeypatch.setenv("HF_TOKEN", "revoked")
    elif change == "deleted":
        del hub["org/mine"]
    elif change == "emptied":
        mine.commits["1" * 40], mine.branches["main"] = {".gitattributes": b""}, "1" * 40
    else:
        mine.gated = True
    with pytest.raises(UserError, match=r"hf://datasets/org/mine cannot be read .*hf auth login"):
        texts("hf://datasets/org/mine")


def test_offline_an_earlier_download_is_used_and_named(hub, monkeypatch, caplog):
    hub["org/mine"] = repository("train")
    assert texts("hf://org/mine") == ["from train"]
    assert "earlier download" not in caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert texts("hf://org/mine") == ["from train"]
    assert "an earlier download of org/mine is used" in caplog.text


def test_a_folder_of_csv_files_is_read_as_the_files_are(tmp_path):
    (tmp_path / "set").mkdir()
    for name, content in {"train-1": "text\n007\n", "train-2": "Text;n\nNA;1\n", "test": "text\n1.0\n"}.items():
        (tmp_path / f"set/{name}.csv").write_text(content)
    assert (texts("set"), texts("set#test")) == (["007", "NA"], ["1.0"])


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
