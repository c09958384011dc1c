"""What needs a CUDA GPU: `scripts/test -m gpu`."""

import os
import subprocess
import sys

import pytest
import torch

from lightning_ood import Guard
from lightning_ood.encoding import attention
from lightning_ood.encoding.encoder import Encoder
from lightning_ood.encoding.placement import Placement
from lightning_ood.encoding.pooling import POOLINGS
from tests import tiny
from tests.spies import SPY, spied

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")]

GPU = ["--trainer.accelerator=gpu", "--trainer.devices=1"]


def test_float32_agrees_with_the_cpu(fit, backbone, tmp_path, monkeypatch):
    settings = [SPY, "--model.lr=1e-4", "--trainer.max_epochs=1"]
    for name, device in {"cpu": [], "gpu": GPU}.items():
        monkeypatch.setenv("LIGHTNING_OOD_CACHE", str(tmp_path / f"{name}-cache"))
        results = fit(tmp_path / name, *settings, *device, model=backbone(dropout=0.0), overlays=["scl"])
    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    torch.testing.assert_close(spied(gpu)["gradients"], spied(cpu)["gradients"], atol=1e-4, rtol=1e-3)
    for name in results["detectors"]:
        assert tiny.scores(gpu, "test")[name] == pytest.approx(tiny.scores(cpu, "test")[name], rel=1e-2, abs=1e-2)


def test_bf16_training_learns(fit, tmp_path):
    results = fit(tmp_path, *GPU, "--trainer.precision=bf16-mixed", "--trainer.max_epochs=8")
    losses = [loss for _, loss in tiny.logged(tmp_path, "train/loss")]
    assert sum(losses[-7:]) < 0.95 * sum(losses[:7])
    assert results["precision"] == "bfloat16"
    scores = torch.tensor(tiny.scores(tmp_path, "test")["md_ft"], dtype=torch.float64)
    assert (scores != scores.float().double()).all()


def test_a_guard_from_a_gpu_loads_where_there_is_none(backbone, tmp_path):
    guard = Guard.fit(tiny.TEXTS, tiny.LABELS, backbone=backbone(), epochs=1, device="cuda")
    guard.save(tmp_path / "guard")
    code = (
        "import sys; from lightning_ood import Guard;"
        "print(*(each.ood_score for each in Guard.load(sys.argv[1]).predict(sys.argv[2:])))"
    )
    line = [sys.executable, "-c", code, tmp_path / "guard", *tiny.FRESH]
    printed = subprocess.check_output(line, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    expected = [each.ood_score for each in guard.predict(tiny.FRESH)]
    assert list(map(float, printed.split())) == pytest.approx(expected, rel=1e-2, abs=1e-2)


def test_a_stopped_run_continues_with_the_gpus_random_state(fit, tmp_path, monkeypatch):
    settings = [*GPU, SPY, "--checkpoint_minutes=0"]
    fit(tmp_path / "whole", *settings)
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setenv("SPY_STOPS_AT", "3")
        fit(tmp_path / "stopped", *settings)
    fit(tmp_path / "stopped", *settings, "--ckpt_path=last")
    losses = [tiny.logged(tmp_path / name, "train/loss") for name in ("stopped", "whole")]
    torch.testing.assert_close(*losses, atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_variable_length_attention_agrees_with_the_cpu(backbone, monkeypatch, precision):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the kernel needs Ampere or later")
    calls, kernel = [], attention.varlen_attn
    monkeypatch.setattr(attention, "varlen_attn", lambda *args, **options: calls.append(1) or kernel(*args, **options))
    encoder = Encoder(backbone())
    found = encoder.values(tiny.FRESH, POOLINGS, Placement(torch.device("cuda"), precision))
    assert calls
    torch.testing.assert_close(found, encoder.values(tiny.FRESH, POOLINGS, Placement()), atol=0.1, rtol=0)


@pytest.mark.parametrize("detector", ["knn_pre", "wknn_pre+last_avg"])
def test_neighbours_are_searched_on_the_models_device(backbone, detector):
    guards = [Guard.fit(tiny.TEXTS, backbone=backbone(), detector=detector, device=name) for name in ("cuda", "cpu")]
    assert [guard._scorer.panel.detectors[0].bank.device.type for guard in guards] == ["cuda", "cpu"]
    found, expected = ([each.ood_score for each in guard.predict(tiny.FRESH)] for guard in guards)
    assert found == pytest.approx(expected, abs=1e-4)
