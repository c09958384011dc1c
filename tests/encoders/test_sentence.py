"""A sentence-transformers model's own files are followed."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel, AutoTokenizer

from lightning_ood import Guard
from lightning_ood.encoders.sentence import SentenceEncoder
from lightning_ood.errors import UserError
from tests.tiny import FRESH, LABELS, MINILM, TEXTS

POOLED = {"cls": lambda states: states[0], "max": lambda states: states.amax(0), "mean": lambda states: states.mean(0)}


def publish(base, folder, pooling, modes):
    """Write a model with a prompt, a length of 12, that pooling, a dense layer and normalising."""
    shutil.copytree(base, folder)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    dense = {"in_features": 16 * len(modes), "out_features": 5, "bias": True}
    files = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()
        ],
        "1_Pooling/config.json": pooling,
        "2_Dense/config.json": dense | {"activation_function": "torch.nn.modules.activation.Tanh"},
        "sentence_bert_config.json": {"max_seq_length": 12},
        "config_sentence_transformers.json": {"prompts": {"a": "my order ", "b": "no"}, "default_prompt_name": "a"},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    layer = torch.nn.Linear(16 * len(modes), 5)
    save_file(layer.state_dict(prefix="linear."), folder / "2_Dense/model.safetensors")
    return layer


@pytest.mark.parametrize(
    ("kind", "pooling", "modes"),
    [
        ("bert", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, ["cls"]),
        ("roberta", {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, ["max", "mean"]),
        ("mpnet", {"pooling_mode": "max"}, ["max"]),
    ],
)
@torch.no_grad()
def test_prompt_length_pooling_and_layers(backbone, tmp_path, kind, pooling, modes):
    layer = publish(backbone(kind), tmp_path / "model", pooling, modes)
    model, tokenizer = AutoModel.from_pretrained(backbone(kind)), AutoTokenizer.from_pretrained(backbone(kind))
    expected, middle = [], []
    for text in FRESH[:20]:
        ids = torch.tensor([tokenizer(f"my order {text}", truncation=True, max_length=12)["input_ids"]])
        states = model(ids, output_hidden_states=True).hidden_states
        expected.append(layer(torch.cat([POOLED[mode](states[-1][0]) for mode in modes])).tanh())
        middle.append(states[2][0].mean(0))
    encoder = SentenceEncoder(str(tmp_path / "model"))
    (tmp_path / "saved").mkdir()
    for each in (encoder, SentenceEncoder.load(tmp_path / "saved", **encoder.save(tmp_path / "saved"))):
        found = each.encode(FRESH[:20])
        torch.testing.assert_close(found["sentence"], torch.nn.functional.normalize(torch.stack(expected)))
        torch.testing.assert_close(found["middle_avg"], torch.stack(middle))


@pytest.mark.parametrize("missing", [False, True])
def test_a_pooling_that_is_not_supported_is_named(backbone, tmp_path, caplog, missing):
    publish(backbone(), tmp_path / "model", {"pooling_mode_lasttoken": True}, ["last"])
    if missing:
        shutil.rmtree(tmp_path / "model/1_Pooling")
    assert SentenceEncoder(str(tmp_path / "model")).encode(FRESH[:1])["sentence"].shape == (1, 16)
    assert "Pooling module that is not supported" in caplog.text


def test_a_revision_reaches_the_hub_client(monkeypatch, backbone):
    def refuse(name, revision, **options):
        raise OSError(f"asked for {name} at {revision}")

    monkeypatch.setattr(AutoConfig, "from_pretrained", refuse)
    with pytest.raises(UserError, match=f"asked for {MINILM} at v2"):
        Guard.fit(TEXTS, LABELS, backbone="fast", revision="v2")
    with pytest.raises(UserError, match="`revision` goes with the name"):
        Guard.fit(TEXTS, LABELS, backbone=backbone(), revision="v2")


@pytest.mark.slow
def test_minilm_is_read_as_its_files_say():
    encoder = SentenceEncoder("fast@main")
    assert (encoder.max_length, encoder.recipe["poolings"]) == (256, ["last_avg"])
    assert encoder.encode(FRESH[:3])["sentence"].norm(dim=1).tolist() == pytest.approx([1] * 3)


def test_a_model_that_asks_for_lower_case_gets_it(backbone, tmp_path):
    publish(backbone(), model := tmp_path / "model", {"pooling_mode": "mean"}, ["mean"])
    rules = json.loads((model / "tokenizer.json").read_text())
    (model / "tokenizer.json").write_text(json.dumps(rules | {"normalizer": None}))
    assert len({*map(tuple, SentenceEncoder(str(model)).tokenize(["MY ORDER", "my order"]))}) == 2
    (model / "sentence_bert_config.json").write_text(json.dumps({"do_lower_case": True}))
    (saved := tmp_path / "saved").mkdir()
    encoder = SentenceEncoder.load(saved, **SentenceEncoder(str(model)).save(saved))
    upper, lower = encoder.tokenize(["MY ORDER", "my order"])
    assert upper == lower == encoder.standalone_tokenizer().encode(f"{encoder.prompt}MY ORDER").ids
