"""`scripts/gpu_check`, as on a cluster that has neither wandb nor `datasets`."""

import os
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu_check import command
from tests.tiny import ROOT

pytestmark = pytest.mark.slow


def check(folder, *args, without=()):
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({without!r}))\n")
    line = [sys.executable, ROOT / "scripts/gpu_check", *args]
    environment = os.environ | {"PYTHONPATH": str(folder), "HF_HOME": str(folder / "no-models")}
    return subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)


def test_every_step_runs_on_a_cpu(tmp_path):
    done = check(tmp_path, "--device=cpu", without=["wandb", "datasets", "pooch", "openpyxl", "onnx"])
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "gpu_check.md").read_text()
    assert "**Passed**" in report
    assert report.count("- skipped") == 1
    rows = [line.split(" | ") for line in report.splitlines() if "float" in line and line.startswith("|")]
    assert [(row[2], "training" in row[0]) for row in rows] == 2 * [
        (precision, trains) for precision in ("float32", "bfloat16") for trains in (True, False, False)
    ]
    for *_, ours, plain, ratio, _, _ in rows:
        assert float(ratio) == pytest.approx(float(plain) / float(ours), rel=0.02, abs=0.01)


def test_without_the_commands_parser_it_runs_what_it_can_and_names_the_rest(tmp_path):
    done = check(tmp_path, "--device=cpu", without=["jsonargparse", "platformdirs", "wandb", "datasets"])
    assert done.returncode == 0, done.stdout + done.stderr
    assert "`test_bf16_training_learns`: the commands need jsonargparse" in done.stdout
    assert "training steps" in done.stdout


def test_a_failing_test_is_named_and_fails_the_check(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser):\n    parser.addoption('--device')\n")
    (tmp_path / "tests/test_gpu.py").write_text("def test_good(): pass\ndef test_bad(): raise OSError('no kernel')\n")
    monkeypatch.setattr(command, "ROOT", tmp_path)
    monkeypatch.setattr(command, "_speed", lambda *_: iter(["still timed"]))
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--device=cpu", f"--output={tmp_path / 'report.md'}"])
    monkeypatch.setattr(os, "environ", dict(os.environ))  # So that what the check sets is undone.
    assert command.main() == 1
    report = (tmp_path / "report.md").read_text()
    assert all(part in report for part in ("`test_bad`: OSError: no kernel", "1 passed", "still timed", "**Failed"))


def test_a_missing_package_is_named(tmp_path):
    done = check(tmp_path, without=["sklearn"])
    assert done.returncode == 2
    assert "pip install 'scikit-learn'" in done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_it_does_not_pass(tmp_path):
    done = check(tmp_path)
    assert done.returncode == 2
    assert "The device 'cuda' is not available" in done.stderr
