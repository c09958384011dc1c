"""Each reason why a model does not load has a remedy of its own."""

import errno
import shutil

import pytest
import torch
from safetensors.torch import load_file

from lightning_ood.encoders import HuggingFaceEncoder
from lightning_ood.errors import UserError


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "config.json", "tokenizer.json"])
def test_a_file_that_is_cut_short(name, backbone, tmp_path):
    folder = shutil.copytree(backbone(), tmp_path / "model")
    if name.endswith(".bin"):
        torch.save(load_file(folder / "model.safetensors"), folder / name)
        (folder / "model.safetensors").unlink()
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(UserError, match=r"cut short\. Copy or save the folder again"):
        HuggingFaceEncoder(str(folder))


@pytest.mark.parametrize("path", ["./modle", "/no/such/model", "models/modle", "a/b/c"])
def test_a_mistyped_path(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"no such folder.*\nCheck the path"):
        HuggingFaceEncoder(path)


@pytest.mark.parametrize("code", [errno.EACCES, errno.EROFS])
def test_a_read_only_cache(code, monkeypatch):
    def refuse(*args, **options):  # Permissions would not stop a test that runs as root.
        raise OSError(code, "Cannot write", "cache/models--org--name")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", refuse)
    with pytest.raises(UserError, match=r"read-only or full\. Set HF_HOME"):
        HuggingFaceEncoder("org/name")
