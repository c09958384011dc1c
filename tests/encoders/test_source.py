"""A backbone is the model that was named: not a stale copy, not a stranger's, and not a part of it."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, snapshot_download
from huggingface_hub.hf_api import api
from sentence_transformers.sentence_transformer.modules import Pooling

from lightning_ood import Guard
from lightning_ood.encoders import HuggingFaceEncoder, SentenceEncoder
from lightning_ood.errors import UserError
from tests.encoders.test_sentence import publish
from tests.integrations import hub as stand_in_hub
from tests.tiny import LABELS, MINILM, TEXTS

NAME = "org/model"


def files_of(folder):
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {".gitattributes": b""} | {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def hub(backbone, tmp_path, monkeypatch):
    """A Hub with one private model. It lists the requests, and answers those that end in a key of `failures` so."""
    state, route = SimpleNamespace(requests=[], failures={}), stand_in_hub.Handler.route

    def answer(handler):
        state.requests.append(handler.path)
        for ending, status in state.failures.items():
            if handler.path.endswith(ending):
                return handler.answer({}, status) if status else None  # None drops the connection.
        try:
            return route(handler)
        except KeyError:  # As a mirror answers for a missing file.
            return handler.answer({}, 404)

    for method in ("do_GET", "do_HEAD"):
        monkeypatch.setattr(stand_in_hub.Handler, method, answer)
    with stand_in_hub.stand_in(tmp_path / "cache") as state.repositories:
        # The libraries keep clients that remember the first address.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setattr(api, "endpoint", constants.ENDPOINT)
        state.repositories[NAME] = stand_in_hub.new_repository(True, files_of(backbone()))
        yield state


@pytest.fixture
def hub_with_pooling(hub, backbone, tmp_path):
    """Its model has an embedding of 5 columns, where the mean has 16."""
    model = publish(backbone(), tmp_path / "model", Pooling(16, "cls"), truncate_dim=5)
    hub.repositories[NAME] = stand_in_hub.new_repository(True, files_of(model))
    return hub


def width(name=NAME):
    return SentenceEncoder(name).encode(["my order"])["sentence"].shape[1]


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_is_not_answered_from_the_cache(hub, monkeypatch, status):
    weights = HuggingFaceEncoder(NAME).content
    hub.failures[""] = status
    with pytest.raises(UserError, match=rf"(?s)HTTP {status}.*HF_HUB_OFFLINE=1"):
        HuggingFaceEncoder(NAME)
    go_offline(monkeypatch)
    assert HuggingFaceEncoder(NAME).content == weights


def test_a_branch_that_moved_is_followed_and_a_commit_stays(hub, backbone, monkeypatch):
    old, new = HuggingFaceEncoder(NAME).content, HuggingFaceEncoder(backbone(seed=1)).content
    repository = hub.repositories[NAME]
    first, repository.branches["main"] = repository.branches["main"], "1" * 40
    repository.commits["1" * 40] = files_of(backbone(seed=1))
    for _ in ("online", "offline"):
        assert [HuggingFaceEncoder(name).content for name in (NAME, f"{NAME}@{first}")] == [new, old]
        go_offline(monkeypatch)


@pytest.mark.parametrize("status", [None, 429, 503])
def test_the_cache_serves_while_the_hub_is_out_of_reach(hub_with_pooling, status):
    assert width() == 5
    hub_with_pooling.failures[""] = status
    assert width() == 5


def test_a_plain_model_works_offline_after_one_use_or_a_whole_download(hub, monkeypatch):
    hub.repositories["org/other"] = hub.repositories[NAME]
    assert width() == 16
    snapshot_download("org/other")
    go_offline(monkeypatch)
    hub.requests.clear()
    assert [width(), width("org/other"), hub.requests] == [16, 16, []]


def test_a_cache_that_lacks_the_pooling_is_refused_offline(hub_with_pooling, monkeypatch):
    HuggingFaceEncoder(NAME)  # As transformers does, it fetches only the weights and the tokenizer.
    go_offline(monkeypatch)
    with pytest.raises(UserError, match=r"does not say how the model pools.*hf download"):
        width()


@pytest.mark.parametrize("name", ["modules.json", "config_sentence_transformers.json"])
def test_a_file_that_fails_to_download_is_not_taken_for_absent(hub_with_pooling, name):
    hub_with_pooling.failures[name] = 403
    with pytest.raises(UserError, match="Cannot load the model"):
        width()


def test_a_folder_is_never_named_to_the_hub(hub_with_pooling, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree("model", "org/mine")
    assert width("org/mine") == 5
    for missing in (f"./{NAME}", Path(NAME), Path("fast")):
        with pytest.raises(UserError, match="no such folder"):
            HuggingFaceEncoder(missing)
    assert not hub_with_pooling.requests


@pytest.mark.parametrize("argument", ["backbone", "classifier"])
def test_a_guard_takes_a_path_for_a_folder(hub, tmp_path, monkeypatch, argument):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="no such folder"):
        Guard.fit(TEXTS, LABELS, freeze_encoder=True, **{argument: Path(NAME)})
    assert not hub.requests


def test_a_revision_reaches_the_hub(hub, backbone):
    with pytest.raises(UserError, match="Cannot load the model 'fast@v2'"):
        Guard.fit(TEXTS, LABELS, backbone="fast", revision="v2")
    assert f"/{MINILM}/resolve/v2/config.json" in hub.requests
    with pytest.raises(UserError, match="`revision` goes with the name"):
        Guard.fit(TEXTS, LABELS, backbone=backbone(), revision="v2")
