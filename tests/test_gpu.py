"""What `scripts/gpu_check` runs on a CUDA GPU. With `--device cpu`, a CPU that pads its batches stands in for it."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.encoders import layouts
from lightning_ood.encoders.devices import OutOfMemory
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.pooling import POOLINGS
from lightning_ood.paraphrase import Predictor
from tests import tiny
from tests.spies import SPY, spied

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    name = request.config.getoption("--device")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA GPU")
    if name == "cpu":
        monkeypatch.setattr(layouts, "suits_packing", lambda device: False)
    return name


@pytest.fixture
def there(device):
    """The option that puts a command on the device."""
    pytest.importorskip("jsonargparse", reason="the commands need jsonargparse[signatures]")
    return f"--trainer.accelerator={device}"


@pytest.fixture
def real_gpu(device):
    if device != "cuda":
        pytest.skip("only a real GPU can show this")


@contextmanager
def packing():
    """For what a test computes on the CPU to compare with."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layouts, "suits_packing", lambda device: device.type == "cpu")
        yield


def need_bf16(device):
    if device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this card has no bfloat16")


def with_weights_of(run, model):
    """Give a plain transformers model, on the CPU, the run's best weights. They must differ from those it had."""
    stored = tiny.weights(run, "best")
    trained = {name: stored[f"network.model.{name}"].cpu() for name in model.state_dict()}
    start = model.get_input_embeddings().weight.clone()
    model.load_state_dict(trained)
    assert not torch.equal(model.get_input_embeddings().weight, start)
    return model.eval().requires_grad_(False)


def plain_energies(run, backbone, texts):
    model = AutoModelForSequenceClassification.from_pretrained(backbone, num_labels=len(tiny.CORPUS.classes))
    model, tokenizer = with_weights_of(run, model), AutoTokenizer.from_pretrained(backbone)
    rows = tokenizer(texts, truncation=True, max_length=64).input_ids
    return [-model(torch.tensor([row])).logits.logsumexp(1).item() for row in rows]


def plain_log_perplexities(run, backbone, texts):
    model = with_weights_of(run, AutoModelForCausalLM.from_pretrained(backbone))
    tokenizer = AutoTokenizer.from_pretrained(backbone)
    rows = [torch.tensor([[*row, tokenizer.eos_token_id]]) for row in tokenizer(texts).input_ids]
    return [model(row, labels=row).loss.item() for row in rows]


def test_float32_agrees_with_the_cpu(fit, backbone, tmp_path, monkeypatch, there):
    def run(name, *more):
        monkeypatch.setenv("LIGHTNING_OOD_CACHE", str(tmp_path / f"{name}-cache"))
        settings = [SPY, "--model.lr=1e-4", "--trainer.max_epochs=1", *more]
        return fit(tmp_path / name, *settings, model=backbone(dropout=0.0), overlays=["scl"])

    results = run("gpu", there)
    with packing():
        run("cpu")
    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    torch.testing.assert_close(spied(gpu)["gradients"], spied(cpu)["gradients"], atol=1e-4, rtol=1e-3)
    for name in results["detectors"]:
        assert tiny.scores(gpu, "test")[name] == pytest.approx(tiny.scores(cpu, "test")[name], rel=1e-2, abs=1e-2)


def test_bf16_training_learns(fit, tmp_path, device, there):
    need_bf16(device)
    results = fit(tmp_path, there, "--trainer.precision=bf16-mixed", "--trainer.max_epochs=8")
    losses = [loss for _, loss in tiny.logged(tmp_path, "train/loss")]
    assert sum(losses[-7:]) < 0.95 * sum(losses[:7])
    assert results["precision"] == "bfloat16"
    scores = torch.tensor(tiny.scores(tmp_path, "test")["md_ft"], dtype=torch.float64)
    assert (scores != scores.float().double()).all()


@pytest.mark.parametrize(
    ("kind", "overlays"),
    [
        ("gpt2", ["gpt2"]),
        ("mpnet", ["mc_dropout"]),
        ("distilbert", ["margin"]),
        ("modernbert", ["knncl"]),
        ("llama", []),
        ("bert", ["lp_ft", "recadam", "mc_dropout"]),
    ],
)
def test_other_models_and_methods_score_as_plain_transformers_does(fit, backbone, tmp_path, there, kind, overlays):
    settings = [there, "--trainer.max_epochs=1", "--model.lr=1e-4", "--probe.size=60"]
    if "recadam" in overlays:
        settings.append("--model.recadam.midpoint=3")  # By default it would hold the encoder still for all 7 steps.
    results = fit(tmp_path, *settings, model=backbone(kind), overlays=overlays)
    assert results["steps"]["done"] == results["steps"]["planned"] > 0
    familiar, new = (tiny.scores(tmp_path, split) for split in ("test", "new_intents"))
    detector, plain = ("ppl", plain_log_perplexities) if kind == "gpt2" else ("energy", plain_energies)
    expected = plain(tmp_path, backbone(kind), familiar["text"] + new["text"])
    assert familiar[detector] + new[detector] == pytest.approx(expected, abs=5e-3)
    is_new = [False] * len(familiar["text"]) + [True] * len(new["text"])
    for name in results["detectors"]:
        expected = roc_auc_score(is_new, familiar[name] + new[name])
        assert results["ood"]["new_intents"][name]["auroc"] == pytest.approx(expected)


def test_adapters_on_16_bit_weights_and_a_detector_that_reads_the_head(fit, backbone, tmp_path, there):
    pytest.importorskip("peft")
    options = ["--trainer.max_epochs=1", "--model.dtype=bfloat16", "--trainer.precision=bf16-mixed"]
    results = fit(tmp_path, there, *options, "--ood.detectors=gnome,vim", model=backbone("llama"), overlays=["lora"])
    assert results["steps"]["done"] > 0 and set(results["ood"]["new_intents"]) == {"gnome", "vim"}


def test_gapx_trains_and_its_predictor_agrees_with_the_cpu(pair_args, tmp_path, device, there):
    assert main(pair_args("fit", f"--run_dir={tmp_path}", there, "--trainer.max_epochs=1")) == 0
    pairs = list(zip(tiny.FRESH[:20], tiny.FRESH[20:40], strict=True))
    predictors = [Predictor.load(tmp_path, device=name) for name in (device, "cpu")]
    for method in ("idp", "classifier"):
        found, expected = ([each.score for each in one.predict(pairs, method=method)] for one in predictors)
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-2)


def test_a_guard_from_a_gpu_loads_where_there_is_none(backbone, tmp_path, device):
    guard = Guard.fit(tiny.TEXTS, tiny.LABELS, backbone=backbone(), epochs=1, device=device)
    guard.save(tmp_path / "guard")
    code = (
        "import sys; from lightning_ood import Guard;"
        "print(*(each.ood_score for each in Guard.load(sys.argv[1]).predict(sys.argv[2:])))"
    )
    line = [sys.executable, "-c", code, tmp_path / "guard", *tiny.FRESH]
    printed = subprocess.check_output(line, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    expected = [each.ood_score for each in guard.predict(tiny.FRESH)]
    assert list(map(float, printed.split())) == pytest.approx(expected, rel=1e-2, abs=1e-2)


def test_a_stopped_run_continues_with_the_gpus_random_state(fit, tmp_path, monkeypatch, there):
    settings = [there, SPY, "--checkpoint_minutes=0"]
    fit(tmp_path / "whole", *settings)
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setenv("SPY_STOPS_AT", "3")
        fit(tmp_path / "stopped", *settings)
    fit(tmp_path / "stopped", *settings, "--ckpt_path=last")
    losses = [tiny.logged(tmp_path / name, "train/loss") for name in ("stopped", "whole")]
    torch.testing.assert_close(*losses, atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_features_in_16_bits_agree_with_the_cpu(backbone, device, precision):
    if precision == "bfloat16":
        need_bf16(device)
    encoder = HuggingFaceEncoder(backbone())
    found = encoder.values(tiny.FRESH, POOLINGS, Placement(torch.device(device), precision))
    with packing():
        torch.testing.assert_close(found, encoder.values(tiny.FRESH, POOLINGS, Placement()), atol=0.1, rtol=0)


@pytest.mark.parametrize("detector", ["knn_pre", "wknn_pre+last_avg"])
def test_neighbours_are_searched_on_the_models_device(backbone, device, detector):
    guard = Guard.fit(tiny.TEXTS, backbone=backbone(), detector=detector, device=device)
    assert guard._scorer.detector_set.detectors[0].bank.device.type == device
    found = [each.ood_score for each in guard.predict(tiny.FRESH)]
    with packing():
        here = Guard.fit(tiny.TEXTS, backbone=backbone(), detector=detector, device="cpu")
        assert here._scorer.detector_set.detectors[0].bank.device.type == "cpu"
        assert found == pytest.approx([each.ood_score for each in here.predict(tiny.FRESH)], abs=1e-4)


def test_encoding_outlives_a_real_lack_of_memory(backbone, real_gpu):
    encoder, placement = HuggingFaceEncoder(backbone()).cuda(), Placement(torch.device("cuda", 0))
    expected = encoder.values(tiny.FRESH, ["last_cls"], placement)
    most = 8

    def overreach(module, args):
        if len(args[0]) > most:
            torch.empty(2**50, device="cuda")

    encoder.register_forward_pre_hook(overreach)
    torch.testing.assert_close(encoder.values(tiny.FRESH, ["last_cls"], placement), expected, atol=1e-4, rtol=0)
    most = 0
    with pytest.raises(OutOfMemory, match="max_length"):
        encoder.values(tiny.FRESH, ["last_cls"], placement)
