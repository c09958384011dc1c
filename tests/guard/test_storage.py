"""A saved guard."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from lightning_ood import Guard
from lightning_ood.detectors import Detector
from lightning_ood.errors import UserError
from lightning_ood.files import digest
from lightning_ood.guard import storage
from lightning_ood.runs import saved as folder
from tests import tiny
from tests.tiny import FRESH, LABELS, TEXTS

OFFLINE = """
import json, pickle, socket, sys
from dataclasses import asdict
from lightning_ood import Guard

def forbidden(*args, **kwargs):
    raise SystemExit("the network or pickle was used")

socket.socket.connect = socket.getaddrinfo = pickle.load = pickle.loads = sys.modules["torch"].load = forbidden
texts = json.load(sys.stdin)
verdicts = [[asdict(each) for each in Guard.load(path).predict(texts)] for path in sys.argv[1:]]
heavy = {"pytorch_lightning", "lightning_fabric", "wandb", "datasets", "matplotlib"} & set(sys.modules)
print(json.dumps([verdicts, sorted(heavy)]))
"""


@pytest.fixture
def saved(frozen_guard, tmp_path):
    frozen_guard.save(tmp_path / "guard")
    return tmp_path / "guard"


def test_a_moved_guard_loads_offline_in_a_new_process(backbone, tmp_path):
    model = shutil.copytree(backbone(), tmp_path / "model")
    guards = {
        "frozen": Guard.fit(TEXTS, LABELS, backbone=model, freeze_encoder=True),
        "tuned": Guard.fit(TEXTS[:200], LABELS[:200], backbone=model, epochs=1),
        "style": Guard.fit(TEXTS[:200], LABELS[:200], backbone=model, epochs=1, reject_style=True),
    }
    for name, guard in guards.items():
        guard.save(tmp_path / "here" / name)
    there = (tmp_path / "here").rename(tmp_path / "over thére")
    shutil.rmtree(model)
    done = subprocess.run(
        [sys.executable, "-c", OFFLINE, *guards],
        input=json.dumps(FRESH),
        cwd=there,
        env=os.environ | {"HF_HOME": str(tmp_path / "empty")},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == [[list(map(asdict, guard.predict(FRESH))) for guard in guards.values()], []]
    files = [file for file in there.rglob("*") if file.is_file()]
    assert {file.suffix for file in files} == {".json", ".safetensors"}
    assert {file.stat().st_mode for file in files} == {(there / "frozen/guard.json").stat().st_mode}
    assert [len(list((there / name).rglob("model.safetensors"))) for name in guards] == [1, 1, 2]
    assert not [file for file in files for secret in (TEXTS[0], str(tmp_path)) if secret.encode() in file.read_bytes()]


def test_a_loaded_guard_can_be_saved_over_itself(backbone, tmp_path):
    guard = Guard.fit(TEXTS, LABELS, backbone=backbone(), freeze_encoder=True, store_texts=True)
    guard.save(tmp_path)
    (tmp_path / "NOTES.md").write_text("mine")
    loaded = Guard.load(tmp_path)
    loaded.save(tmp_path)
    expected = guard.predict(FRESH, neighbours=2)
    assert Guard.load(tmp_path).predict(FRESH, neighbours=2) == loaded.predict(FRESH, neighbours=2) == expected
    assert sorted(entry.name[:10] for entry in tmp_path.glob("[!p]*")) == ["NOTES.md", "guard.json"]
    assert len(list(tmp_path.glob("parts-*"))) == 1


def test_damage_to_any_file_is_named(saved):
    for file in [file for file in saved.rglob("*") if file.is_file()]:
        whole = file.read_bytes()
        for damaged in (whole[: len(whole) // 2], b"", None):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            with pytest.raises(UserError, match=file.name):
                Guard.load(saved)
        file.write_bytes(whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 4}, "has format 4, and this release reads up to 3. Upgrade"),
        ({"format": "one"}, "damaged"),
        ({"classes": ["a"]}, "its model has 10 classes"),
        ({"sources": {}}, "damaged"),
        ({"detector": None}, "damaged"),
        ({"parts": ".."}, "damaged"),
        ({"files": {}}, "no part of a guard"),
        (
            {
                "encoders": {
                    "pre": {"class_path": "HuggingFaceEncoder", "settings": {"max_length": 64, "tokenizer": "another"}}
                }
            },
            "does not read .* as it was saved",
        ),
        ({"encoders": {"pre": {"class_path": "Other", "settings": {}}}}, "Unknown encoder class"),
    ],
)
def test_a_manifest_that_does_not_fit(saved, change, message):
    rewrite(saved, change)
    with pytest.raises(UserError, match=message):
        Guard.load(saved)


def rewrite(path, change, signed=True):
    manifest = json.loads((path / "guard.json").read_text()) | change
    if signed:
        del manifest["digest"]
        manifest["digest"] = digest(manifest)
    (path / "guard.json").write_text(json.dumps(manifest))


def test_git_may_change_the_line_ends_of_its_json_files_either_way(saved, frozen_guard):
    def convert(old, new):
        for file in saved.rglob("*.json"):
            file.write_bytes(file.read_bytes().replace(old, new))

    [parts], expected = saved.glob("parts-*"), frozen_guard.predict(FRESH)
    convert(b"\n", b"\r\n")
    assert Guard.load(saved).predict(FRESH) == expected
    rewrite(saved, {"files": {name: folder.sha256_of(file) for name, file in folder._files(parts).items()}})
    convert(b"\r\n", b"\n")  # As if it had been saved on Windows.
    assert Guard.load(saved).predict(FRESH) == expected


def test_an_edited_setting_is_noticed(saved):
    rewrite(saved, {"max_length": {"pre": 8}}, signed=False)
    with pytest.raises(UserError, match="changed after it was saved"):
        Guard.load(saved)


def test_no_further_file_is_read(saved):
    [parts] = saved.glob("parts-*")
    (parts / "pre/.DS_Store").touch()
    Guard.load(saved)
    (parts / "pre/added_tokens.json").touch()
    with pytest.raises(UserError, match=r"added_tokens\.json is no part of a guard"):
        Guard.load(saved)
    (parts / "pre/added_tokens.json").rename(parts / "pre/adapter_model.bin")
    rewrite(saved, {"files": {name: folder.sha256_of(file) for name, file in folder._files(parts).items()}})
    with pytest.raises(UserError, match=r"adapter_model\.bin is no part of a guard"):
        Guard.load(saved)


def test_a_load_that_a_save_overtakes_gets_the_new_guard(saved, tuned_guard, monkeypatch):
    read, waiting = folder.read, [tuned_guard]

    def overtaken(path, kind):
        found = read(path, kind)
        while waiting:
            waiting.pop().save(path)
        return found

    monkeypatch.setattr(folder, "read", overtaken)
    assert Guard.load(saved).predict(FRESH) == tuned_guard.predict(FRESH)


@pytest.mark.parametrize("names", [["parts-1/data.csv"], ["guard.json", "parts-3/data.csv"], ["guard.json"]])
def test_a_folder_that_only_looks_like_a_guard_is_left_alone(frozen_guard, tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    before = tiny.snapshot(tmp_path)
    with pytest.raises(UserError, match="is no guard"):
        frozen_guard.save(tmp_path)
    assert tiny.snapshot(tmp_path) == before


@pytest.mark.parametrize("step", [(storage, "save_file"), (folder, "sha256_of"), (Path, "replace")])
@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_guard_whole(saved, frozen_guard, tuned_guard, monkeypatch, step, failure):
    def fail(*args, **kwargs):
        raise failure

    with monkeypatch.context() as patch, pytest.raises((UserError, KeyboardInterrupt), match=r"No space|^$"):
        patch.setattr(*step, fail)
        tuned_guard.save(saved)
    assert Guard.load(saved).predict(FRESH) == frozen_guard.predict(FRESH)
    tuned_guard.save(saved)
    assert Guard.load(saved).predict(FRESH) == tuned_guard.predict(FRESH)
    assert len(list(saved.iterdir())) == 2


def test_saving_destroys_nothing_else(frozen_guard, saved, tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    before = tiny.snapshot(tmp_path)
    for path in (tmp_path, tmp_path / "thesis.tex"):
        with pytest.raises(UserError, match="is no guard"):
            frozen_guard.save(path)
    with FileLock(saved / ".lock"), pytest.raises(UserError, match="Another process"):
        frozen_guard.save(saved)
    assert tiny.snapshot(tmp_path) == before


class FromTheMean(Detector):
    def learn(self, features, labels):
        self.register_buffer("mean", features.mean(0))

    def compute(self, features):
        return torch.cdist(features, self.mean[None])[:, 0]


class Forgetful(FromTheMean):
    def learn(self, features, labels):
        self.mean = features.mean(0)


def test_a_users_class_is_imported_only_with_permission(backbone, tmp_path):
    part = {"class_path": f"{__name__}.FromTheMean", "view": "pre.last_cls"}
    guard = Guard.fit(TEXTS, backbone=backbone(), detector={"fuse": ["md_pre", {"fuse": [part]}], "weights": [0, 1]})
    guard.save(tmp_path)
    with pytest.raises(UserError, match=r"would import and run .*FromTheMean.*allow_user_classes"):
        Guard.load(tmp_path)
    verdicts = Guard.load(tmp_path, allow_user_classes=True).predict(FRESH)
    assert verdicts == guard.predict(FRESH)
    assert {each.reason for each in verdicts} == {None, "unfamiliar:fromthemean+pre.last_cls"}


def test_a_detector_that_would_not_survive_saving_is_refused(backbone):
    with pytest.raises(UserError, match="register_buffer"):
        Guard.fit(TEXTS, backbone=backbone(), detector={"class_path": f"{__name__}.Forgetful", "view": "pre.last_cls"})


@pytest.mark.parametrize("classes", [2, 3])
def test_a_bart_guard_loads_whatever_the_size_of_its_heads(backbone, tmp_path, classes):
    labels = [row % classes for row in range(150)]
    guard = Guard.fit(tiny.TEXTS[:150], labels, backbone=backbone("bart"), epochs=1)
    guard.save(tmp_path / "guard")
    assert Guard.load(tmp_path / "guard").predict(tiny.FRESH[:5]) == guard.predict(tiny.FRESH[:5])
