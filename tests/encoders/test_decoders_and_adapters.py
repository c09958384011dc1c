import json
import pickle
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.encoders import HuggingFaceEncoder, LoRA
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.modules import Classifier
from tests import tiny

KINDS = ["gpt2", "llama", "bert", "roberta", "modernbert", "deberta-v2", "mpnet"]
TEXTS = [*tiny.FRESH[:6], "order </s>", ""]


def values(encoder, *outputs, texts=TEXTS):
    return encoder.values(texts, outputs, Placement())


@pytest.mark.parametrize("kind", tiny.DECODERS)
def test_a_decoder_is_read_at_its_last_token_as_if_alone(kind, backbone, tmp_path):
    encoder = HuggingFaceEncoder(backbone(kind), 3)
    encoder.model.save_pretrained(tmp_path)
    theirs = AutoModelForSequenceClassification.from_pretrained(tmp_path, pad_token_id=None)
    found = values(encoder, "logits", "last_cls", "last_avg")
    for row, tokens in enumerate(encoder.tokenize(TEXTS)):
        output = theirs(torch.tensor([tokens]), output_hidden_states=True)
        states = output.hidden_states[-1][0]
        for name, expected in {"logits": output.logits[0], "last_cls": states[-1], "last_avg": states.mean(0)}.items():
            torch.testing.assert_close(found[name][row], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [*KINDS, "distilbert", "bart"])
def test_the_last_layer_turns_the_penultimate_view_into_the_logits(kind, backbone):
    encoder = HuggingFaceEncoder(backbone(kind), 3)
    for _ in range(2):
        found, (weight, bias) = values(encoder, "penultimate", texts=TEXTS[:6]), encoder.last_layer()
        torch.testing.assert_close(
            found["penultimate"] @ weight.T + bias, values(encoder, "logits", texts=TEXTS[:6])["logits"]
        )
        encoder.serve_on(torch.device("cpu"))


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
def test_adapters_alone_learn_and_without_them_it_is_the_base_model(kind, dtype, backbone, tmp_path):
    pytest.importorskip("peft")
    module = Classifier(["a", "b"], backbone(kind), lora=LoRA(rank=2), dtype=dtype)
    network, base = module.network, HuggingFaceEncoder(backbone(kind), dtype=dtype)
    pre = module.pretrained.encoder
    module(TEXTS[:6])["logits"].square().sum().backward()
    trained = {name: weights for name, weights in module.named_parameters() if weights.requires_grad}
    assert all(weights.grad is not None and weights.dtype == torch.float32 for weights in trained.values())
    assert all(("lora_" in name) == each.requires_grad for name, each in network.model.base_model.named_parameters())
    torch.optim.Adam(trained.values(), 0.1).step()

    expected, adapted = values(base, "avg_avg")["avg_avg"], values(network, "avg_avg", "logits")
    assert not torch.allclose(adapted["avg_avg"], expected, atol=1e-2)
    assert all(torch.equal(values(each, "avg_avg")["avg_avg"], expected) for each in (pre, network.unadapted()))
    assert {id(each) for each in pre.parameters()} < {id(each) for each in network.parameters()}
    torch.testing.assert_close(values(HuggingFaceEncoder.load(tmp_path, **network.save(tmp_path)), *adapted), adapted)
    if not dtype:
        torch.testing.assert_close(values(network.unadapted(merged=True), *adapted), adapted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("kind", "more"), [("llama", ["--model.dtype=bfloat16"]), ("roberta", [])])
def test_a_run_with_adapters_stores_one_model_and_can_be_extended(kind, more, fit, backbone, tmp_path):
    pytest.importorskip("peft")
    options = ["--trainer.max_epochs=1", "--guard.detector=gnome", *more]
    results = fit(tmp_path, *options, overlays=["lora"], model=backbone(kind))
    assert results["variant"] == "lora" and len(list((tmp_path / "guard").rglob("model.safetensors"))) == 1
    stored, guard = tiny.scores(tmp_path, "test"), pickle.loads(pickle.dumps(Guard.load(tmp_path)))
    scores = [each.ood_score for each in guard.predict(stored["text"])]
    assert scores == pytest.approx(stored["gnome"], abs=0.1 if more else 1e-3)
    Path(added := tmp_path / "more.json").write_text(json.dumps(stored["text"]))
    assert main(["evaluate", str(tmp_path), "--detectors=vim", f"--ood=same={added}"]) == 0
    assert tiny.scores(tmp_path, "same")["md_ft"] == pytest.approx(stored["md_ft"], rel=1e-4)
    if not more:
        again = Classifier.load_from_checkpoint(tmp_path / "checkpoints/best.ckpt", weights_only=True).eval()
        assert [results["classes"][at] for at in again(stored["text"])["logits"].argmax(1)] == stored["prediction"]


@pytest.mark.slow
def test_adapters_in_the_default_guard_and_in_an_export(fit, backbone, tmp_path):
    pytest.importorskip("peft")
    fit(tmp_path / "run", "--trainer.max_epochs=1", overlays=["lora"], model=backbone("bert"))
    assert main(["export", str(tmp_path / "run")]) == 0  # It compares its scores with the guard's.
    own = ["--config=custom", "--config=lora", f"--data.train={tiny.ROOT}/lightning_ood/catalogue/quickstart/test.csv"]
    quiet = ["--trainer.logger=false", "--report.enabled=false", "--trainer.max_epochs=1", "--probe.size=0"]
    assert main(["fit", *own, *quiet, f"--model.backbone={backbone()}", f"--run_dir={tmp_path / 'own'}"]) == 0
    assert tiny.results(tmp_path / "own")["guard"]["fine_tuned"] and Guard.load(tmp_path / "own").detector == "kernel"


def test_mistakes_are_named(backbone):
    pytest.importorskip("peft")
    with pytest.raises(UserError, match=r"no linear layer 'q_proj'.*query"):
        Classifier(["a", "b"], backbone(), lora=LoRA(layers=["q_proj"]))
    with pytest.raises(UserError, match=r"goes with model\.lora"):
        Classifier(["a", "b"], backbone(), dtype="bfloat16")
