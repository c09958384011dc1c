"""A sentence-transformers model gives the library's own embedding, or is refused."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Dropout,
    LayerNorm,
    Normalize,
    Pooling,
    Transformer,
    WeightedLayerPooling,
)
from torch import nn
from transformers import AutoModel, AutoTokenizer

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.encoders import HuggingFaceEncoder
from lightning_ood.encoders.base import EMPTY
from lightning_ood.encoders.cache import CachedEncoder
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.sentence import SentenceEncoder
from lightning_ood.errors import UserError
from lightning_ood.export.onnx_guard import OnnxGuard
from tests.tiny import FRESH, LABELS, MINILM, TEXTS

CPU = torch.device("cpu")
SAMPLE = [*FRESH[:12], "order", " ".join(FRESH[:3])]
PROMPT = {"prompts": {"a": "my order ", "b": "no"}, "default_prompt_name": "a"}
MODES = ("lasttoken", "mean", "cls", "weightedmean", "max", "mean_sqrt_len_tokens")


def publish(base, folder, *modules, length=None, **settings):
    """Have the library save a model of `base` and `modules`, whose weights are made random."""
    for weights in nn.ModuleList(modules).parameters():
        nn.init.normal_(weights, std=0.3)
    transformer = Transformer(base, max_seq_length=length)
    transformer.tokenizer.pad_token = "<pad>"
    model = SentenceTransformer(modules=[transformer, *modules], device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return str(folder)


def publish_everything(base, folder):
    layers = [Dense(96, 8, activation_function=nn.PReLU(), use_residual=True), Dropout(), LayerNorm(8), Normalize()]
    pooling = Pooling(16, MODES, include_prompt=False)
    return publish(base, folder, pooling, *layers, length=14, truncate_dim=6, **PROMPT)


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def assert_as_the_library(encoder, model, texts=SAMPLE):
    library = SentenceTransformer(model, device="cpu", local_files_only=True)
    expected = library.encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(encoder.encode(texts)["sentence"], expected, atol=1e-5, rtol=1e-4)


def saved_and_loaded(encoder, folder):
    folder.mkdir()
    return SentenceEncoder.load(folder, **json.loads(json.dumps(encoder.save(folder))))


FEATURES = {
    "length": lambda: ([Pooling(16)], {"length": 8}),
    "residual": lambda: ([Pooling(16), Dense(16, 16, use_residual=True)], {}),
    "truncate_dim": lambda: ([Pooling(16), Normalize()], {"truncate_dim": 5}),
    "last token": lambda: ([Pooling(16, "lasttoken")], {}),
    "prompt not pooled": lambda: ([Pooling(16, include_prompt=False)], PROMPT),
    "prompt pooled": lambda: ([Pooling(16, MODES)], PROMPT),
    "layers": lambda: ([Pooling(16), Dense(16, 4, bias=False, activation_function=nn.SiLU()), LayerNorm(4)], {}),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_of_the_files(backbone, tmp_path, feature):
    modules, settings = FEATURES[feature]()
    model = publish(backbone("bert"), tmp_path, *modules, **settings)
    assert_as_the_library(SentenceEncoder(model), model)


@pytest.mark.parametrize(
    ("kind", "as_on_a_gpu"),
    [("roberta", False), ("bert", True), ("mpnet", False), ("modernbert", False), ("llama", False), ("gpt2", False)],
    indirect=["as_on_a_gpu"],
)
def test_all_features_at_once_when_fitting_and_when_serving(backbone, tmp_path, kind, as_on_a_gpu):
    model = publish_everything(backbone(kind), tmp_path / "model")
    encoder = SentenceEncoder(model)
    served = saved_and_loaded(encoder, tmp_path / "saved")
    served.serve_on(CPU)
    for each in (encoder, served):
        assert_as_the_library(each, model)
        assert each.encode([""])["sentence"].isfinite().all()


@torch.no_grad()
def test_the_middle_view_reads_the_same_tokens(backbone, tmp_path):
    encoder = SentenceEncoder(publish_everything(backbone(), tmp_path))
    model, tokenizer = AutoModel.from_pretrained(backbone()), AutoTokenizer.from_pretrained(backbone())
    for text, found in zip(SAMPLE, encoder.encode(SAMPLE)["middle_avg"], strict=True):
        ids = torch.tensor([tokenizer(f"my order {text}", truncation=True, max_length=14)["input_ids"]])
        torch.testing.assert_close(found, model(ids, output_hidden_states=True).hidden_states[2][0].mean(0))


def test_files_of_older_versions(backbone, tmp_path):
    """They have a flag for each pooling, the length and the case beside the tokenizer, and pickled weights."""
    model = shutil.copytree(backbone(), tmp_path / "model")
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    flags = {f"pooling_mode_{mode}": True for mode in ("lasttoken", "weightedmean_tokens", "cls_token")}
    dense = {"in_features": 48, "out_features": 5, "bias": True}
    files = {
        "modules.json": [
            {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 16, **flags},
        "2_Dense/config.json": dense | {"activation_function": "torch.nn.modules.activation.Tanh"},
        "sentence_roberta_config.json": {"max_seq_length": 12, "do_lower_case": True},
    }
    for name, content in files.items():
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(json.dumps(content))
    torch.save(nn.Linear(48, 5).state_dict(prefix="linear."), model / "2_Dense/pytorch_model.bin")
    edit(model / "tokenizer.json", normalizer=None)
    encoder = saved_and_loaded(SentenceEncoder(str(model)), tmp_path / "saved")
    assert_as_the_library(encoder, str(model), [*SAMPLE, "MY ORDER"])
    upper, lower = encoder.tokenize(["MY ORDER", "my order"])
    assert upper == lower == encoder.standalone_tokenizer().encode("MY ORDER").ids


def test_a_text_that_joins_the_prompts_last_token_is_not_empty(backbone, tmp_path):
    model = publish(backbone(), tmp_path, Pooling(16), prompts={"a": "my"}, default_prompt_name="a")
    found = SentenceEncoder(model).values(["order", " ", ""], [EMPTY], Placement(CPU))
    assert found[EMPTY].flatten().tolist() == [0, 1, 1]
    with pytest.raises(UserError, match="leaves no room for text"):
        SentenceEncoder(model, max_length=3)


def name_own_code(folder):
    (folder / "own.py").write_text("raise SystemExit('It ran.')")
    first, second, third = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([first, second, third | {"type": "own.Dense"}]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (name_own_code, r"has own\.Dense as its module 2"),
        (lambda folder: edit(folder / "2_Dense/config.json", activation_function="own.GELU"), r"activation own\.GELU"),
        (lambda folder: edit(folder / "2_Dense/config.json", module_output_name="other"), "a further step or setting"),
        (
            lambda folder: edit(folder / "sentence_bert_config.json", processing_kwargs={"text": {"max_length": 40}}),
            "a further step or setting",
        ),
        (lambda folder: edit(folder / "1_Pooling/config.json", pooling_mode="median"), "Cannot load.*median"),
        (lambda folder: shutil.rmtree(folder / "1_Pooling"), "cannot read its modules"),
        (lambda folder: (folder / "2_Dense/model.safetensors").unlink(), "Cannot load the model"),
    ],
)
def test_what_cannot_be_followed_is_refused(backbone, tmp_path, change, message):
    model = publish(backbone("bert"), tmp_path, Pooling(16), Dense(16, 16))
    change(tmp_path)
    with pytest.raises(UserError, match=message):
        SentenceEncoder(model)


def test_a_module_before_the_pooling_is_refused(backbone, tmp_path):
    model = publish(backbone(), tmp_path, WeightedLayerPooling(16, 3, 1), Pooling(16))
    with pytest.raises(UserError, match="WeightedLayerPooling as its module 1"):
        Guard.fit(TEXTS, LABELS, backbone=model)


@pytest.mark.parametrize(("kind", "first"), [("bert", 0), ("gpt2", -1)])
@torch.no_grad()
def test_a_recipe_in_the_earlier_form_computes_what_it_did(backbone, tmp_path, kind, first):
    settings = HuggingFaceEncoder(backbone(kind)).save(tmp_path)
    dense = {"kind": "Dense", "activation": "Tanh", "in_features": 48, "out_features": 5, "bias": True}
    recipe = {"poolings": ["last_cls", "last_max", "last_avg"], "layers": [dense, {"kind": "Normalize"}]}
    layer = nn.Linear(48, 5)
    save_file(layer.state_dict(prefix="0.0."), tmp_path / "layers.safetensors")
    encoder = SentenceEncoder.load(tmp_path, **settings, recipe=recipe | {"prompt": "my ", "lower_case": False})
    model, tokenizer = AutoModel.from_pretrained(backbone(kind)), AutoTokenizer.from_pretrained(backbone(kind))
    for text, found in zip(SAMPLE, encoder.encode(SAMPLE)["sentence"], strict=True):
        [states] = model(torch.tensor([tokenizer(f"my {text}")["input_ids"]])).last_hidden_state
        expected = layer(torch.cat([states[first], states.amax(0), states.mean(0)])).tanh()
        torch.testing.assert_close(found, expected / expected.norm())


def test_cached_features_are_those_of_the_same_recipe_and_weights(backbone, tmp_path):
    whole, cut = (
        SentenceEncoder(publish(backbone("bert"), tmp_path / str(size), Pooling(16), truncate_dim=size))
        for size in (None, 5)
    )
    whole.serve_on(CPU)
    tuned = whole.with_weights_of(HuggingFaceEncoder(backbone("bert", seed=1)))
    found = [
        CachedEncoder(each).values(SAMPLE, ["sentence"], Placement(CPU))["sentence"] for each in (whole, cut, tuned)
    ]
    torch.testing.assert_close(found[1], found[0][:, :5])
    torch.testing.assert_close(found[2], SentenceEncoder(backbone("bert", seed=1)).encode(SAMPLE)["sentence"])


class Doubled(SentenceEncoder):
    def values(self, *args):
        return {name: 2 * rows for name, rows in super().values(*args).items()}


def test_a_subclass_has_cached_features_of_its_own(backbone):
    plain, doubled = (
        CachedEncoder(kind(backbone())).values(SAMPLE, ["sentence"], Placement(CPU))["sentence"]
        for kind in (SentenceEncoder, Doubled)
    )
    torch.testing.assert_close(doubled, 2 * plain)


@pytest.mark.slow
def test_a_saved_guard_and_its_export_need_no_library(backbone, tmp_path, monkeypatch):
    model = publish_everything(backbone(), tmp_path / "model")
    guard = Guard.fit(TEXTS, LABELS, backbone=model, freeze_encoder=True)
    guard.save(tmp_path / "guard")
    shutil.rmtree(model)
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert main(["export", str(tmp_path / "guard"), f"--output={tmp_path / 'export'}"]) == 0
    found, expected = (
        [each.ood_score for each in one.predict(SAMPLE)] for one in (OnnxGuard(tmp_path / "export"), guard)
    )
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_minilm_gives_the_librarys_embedding():
    encoder = SentenceEncoder("fast@main")
    assert encoder.max_length == 256
    assert_as_the_library(encoder, MINILM)
