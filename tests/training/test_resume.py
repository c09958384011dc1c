"""A run that is stopped and continued must end as if it had never stopped. Dropout is on in all of them."""

import errno
import os
import signal
from pathlib import Path

import pytest
import torch
from pytorch_lightning.trainer.connectors.signal_connector import _SignalConnector

from lightning_ood.callbacks import OODTracker, checkpoints
from lightning_ood.callbacks.results import OODResultsWriter
from lightning_ood.cli import main
from lightning_ood.loggers import wandb_runs
from lightning_ood.modules import Classifier
from tests import tiny
from tests.spies import SPY, spied

EACH_STEP = [SPY, "--checkpoint_minutes=0", "--guard.detector=null", "--ood.detectors=msp,md_ft"]
EARLY_STOPPING = "{class_path: EarlyStopping, init_args: {monitor: val/loss, min_delta: 9, patience: 1}}"


def check_same(run, whole):
    torch.testing.assert_close(tiny.weights(run), tiny.weights(whole), atol=0, rtol=0)
    torch.testing.assert_close(tiny.weights(run, "best"), tiny.weights(whole, "best"), atol=0, rtol=0)
    assert tiny.results(run) == tiny.results(whole)
    assert (run / "metrics.csv").read_text() == (whole / "metrics.csv").read_text()


@pytest.fixture
def stop(fit, monkeypatch):
    def at(step, run, *options):
        with monkeypatch.context() as patch, pytest.raises(InterruptedError):
            patch.setenv("SPY_STOPS_AT", str(step))
            fit(run, *options, "--ckpt_path=last")

    return at


@pytest.mark.parametrize(
    ("settings", "steps", "again"),
    [
        (["--ood.track_every_n_steps=3"], [0, 1, 3, 6, 7, 8, 13], 1),
        (["--trainer.accumulate_grad_batches=2", "--trainer.log_every_n_steps=3"], [1, 3, 4, 6], 3),
        (["--trainer.val_check_interval=3", "--trainer.max_steps=12"], [2, 3, 4, 10], 3),
        (["--model.recadam={midpoint: 5, strength: 10}", "--model.head_epochs=2"], [4, 9], 5),
    ],
)
@pytest.mark.slow
def test_stopped_again_and_again(fit, stop, tmp_path, settings, steps, again):
    """An epoch has 7 batches. `again` are left for the last attempt."""
    run, whole = tmp_path / "stopped", tmp_path / "whole"
    fit(whole, *EACH_STEP, *settings)
    for step in steps:
        stop(step, run, *EACH_STEP, *settings)
    fit(run, *EACH_STEP, *settings, "--ckpt_path=last")
    assert spied(run)["rows"] == spied(whole)["rows"][-again:]
    check_same(run, whole)


@pytest.mark.parametrize("settings", [[], ["--trainer.max_epochs=4", f"--trainer.callbacks+={EARLY_STOPPING}"]])
@pytest.mark.slow
def test_a_run_that_is_killed_after_training_only_evaluates(fit, tmp_path, monkeypatch, settings):
    run, whole = tmp_path / "stopped", tmp_path / "whole"
    fit(whole, SPY, *settings)
    fit(run, SPY, *settings)
    (run / "results.json").unlink()
    (run / "spy-0.pt").unlink()
    fit(run, SPY, *settings, "--ckpt_path=last")
    assert not (run / "spy-0.pt").exists()
    check_same(run, whole)


@pytest.mark.parametrize(
    ("first", "stopped_at", "second", "best_step", "keeps_earlier"),
    [
        ([0.1, 0.5, 0.6, 0.9], 13, [0.2, 0.3], 6, True),  # The best from before last.ckpt comes back.
        ([0.1, 0.5, 0.6, 0.9], 13, [0.7, 0.3], 10, True),
        ([0.1, 0.5, 0.6, 0.9], 13, [0.2, 0.3], 13, False),  # A stored run may lack that earlier one.
        ([0.9], 5, [0.1, 0.2, 0.4, 0.3], 10, True),  # There is no last.ckpt yet.
    ],
)
@pytest.mark.slow
def test_the_best_checkpoint_is_never_from_abandoned_steps(
    fit, stop, tmp_path, monkeypatch, first, stopped_at, second, best_step, keeps_earlier
):
    """Validation follows steps 3, 6, 10 and 13, and last.ckpt is written after step 7.

    The accuracies are scripted, so that steps come out otherwise when they are taken again, as they do on a GPU.
    """
    settings = [SPY, "--trainer.val_check_interval=3", "--ood.track_size=0", "--guard.detector=null"]
    accuracies = [*first, *second, 0.0]  # The last is for the test split.
    monkeypatch.setattr(Classifier, "summarise", lambda *_: {"accuracy": accuracies.pop(0), "loss": 1.0})
    stop(stopped_at, tmp_path, *settings)
    if not keeps_earlier:
        (tmp_path / "checkpoints/best-before.ckpt").unlink()
    fit(tmp_path, *settings, "--ckpt_path=last")
    assert torch.load(tmp_path / "checkpoints/best.ckpt", weights_only=True)["global_step"] == best_step
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]


@pytest.mark.slow
def test_what_a_kill_leaves_half_done_is_put_right(fit, stop, tmp_path):
    run, whole = tmp_path / "stopped", tmp_path / "whole"
    fit(whole, *EACH_STEP)
    stop(12, run, *EACH_STEP)
    *rows, last = (run / "metrics.csv").read_text().splitlines(keepends=True)
    assert last.startswith("2,11,")
    (run / "metrics.csv").write_text("".join([*rows, "2,1"]))
    (partial := run / f"checkpoints/.last.ckpt.{'a' * 32}.tmp").write_text("half")
    fit(run, *EACH_STEP, "--ckpt_path=last")
    assert not partial.exists()
    check_same(run, whole)


@pytest.mark.slow
def test_sigterm_saves_after_the_step_and_reports_no_success(fit, finished, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setenv("SPY_SIGNALS_AT", "2 SIGTERM")
        fit(tmp_path, SPY)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    fit(tmp_path, SPY, "--ckpt_path=last")
    assert len(spied(tmp_path)["rows"]) == 14 - 3
    torch.testing.assert_close(tiny.weights(tmp_path), tiny.weights(finished), atol=0, rtol=0)


def test_a_signal_in_the_round_before_training_never_meets_lightnings_handler(fit, tmp_path, monkeypatch):
    """Under DDP that one starts a broadcast, which the other ranks never join."""
    monkeypatch.setattr(OODTracker, "measure", lambda *_: signal.raise_signal(signal.SIGTERM) or {})
    monkeypatch.setattr(_SignalConnector, "_sigterm_notifier_fn", lambda *_: pytest.fail("Lightning's handler ran"))
    with pytest.raises(SystemExit, match="143"):
        fit(tmp_path)
    assert torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["global_step"] == 1


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.slow
def test_slurms_warning_requeues_the_job_after_a_checkpoint(fit, tmp_path, monkeypatch, training):
    run, stub = tmp_path / "run", tmp_path / "scontrol"
    stub.write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/asked\ncp {run}/checkpoints/last.ckpt {tmp_path}\n')
    stub.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name, value in {"JOB_ID": "77", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    if training:
        monkeypatch.setenv("SPY_SIGNALS_AT", "2 SIGUSR1")
        monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "77")
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    else:
        monkeypatch.setattr(OODResultsWriter, "shortfalls", lambda *_: signal.raise_signal(signal.SIGUSR1) or [])
    try:
        fit(run, SPY)
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert (tmp_path / "asked").read_text() == ("requeue 77_3\n" if training else "requeue 77\n")
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["global_step"] == (3 if training else 14)
    assert not list(run.glob("hpc_ckpt*"))


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(fit, fit_args, refused, stop, finished, tmp_path, monkeypatch):
    stop(8, tmp_path, SPY)
    before, save = tiny.snapshot(tmp_path / "checkpoints"), torch.save

    class Filling:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, content):
            if self.file.tell() > 5000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return self.file.write(content)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.torch, "save", lambda content, file: save(content, Filling(file)))
        assert "No space left on device" in refused(fit_args(tmp_path, SPY, "--ckpt_path=last"))
    assert tiny.snapshot(tmp_path / "checkpoints") == before
    fit(tmp_path, SPY, "--ckpt_path=last")
    torch.testing.assert_close(tiny.weights(tmp_path), tiny.weights(finished), atol=0, rtol=0)


@pytest.mark.slow
def test_wandb_has_one_unbroken_offline_run(fit, stop, tmp_path, caplog):
    run, whole, options = tmp_path / "stopped", tmp_path / "whole", [SPY, "--trainer.logger=true"]
    fit(whole, *options)
    stop(10, run, *options)
    fit(run, *options, "--ckpt_path=last")

    def history(folder):
        return [{key: row[key] for key in row if not key.startswith("_")} for row in tiny.wandb_history(folder)]

    assert history(run) == history(whole)
    axes = {each.metric.name: each.metric.step_metric for each in tiny.wandb_records(run)}
    assert axes["track/accuracy"] == axes["val/loss"] == "epoch"
    assert len(list(run.glob("wandb-stopped/*/*.wandb"))) == 1
    assert f"wandb sync {run}/wandb/latest-run" in caplog.text


@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
def test_only_an_online_run_is_resumed_under_its_id(tmp_path, first, second):
    earlier, later = {}, {}
    assert not wandb_runs._identify(earlier, tmp_path, tmp_path, first, continued=False)
    resumed = wandb_runs._identify(later, tmp_path, tmp_path, second, continued=True)
    assert resumed == (earlier == later) == (first and second)
    assert not wandb_runs._identify({}, tmp_path, tmp_path, second, continued=False)


@pytest.mark.slow
def test_a_run_that_takes_anothers_weights_ends_as_if_it_had_trained(fit, fit_args, refused, finished, tmp_path):
    other = ["--ood.detectors=knn_ft,mc_dropout+passes2", "--data.caps.ood=10"]
    trained = fit(tmp_path / "trained", *other)
    assert fit(tmp_path / "taken", *other, f"--weights_from={finished}") == trained
    assert tiny.logged(tmp_path / "taken", "val/loss") == tiny.logged(tmp_path / "trained", "val/loss")
    assert [path.name for path in (tmp_path / "taken/checkpoints").iterdir()] == ["best.ckpt"]
    assert main(["test", f"--run_dir={tmp_path / 'taken'}"]) == 0
    for change, named in [("--seed_everything=1", "seed was 0"), ("--data.caps.train=50", "data.train was")]:
        assert named in refused(fit_args(tmp_path / "other", change, f"--weights_from={finished}"))
    assert "holds no run" in refused(fit_args(tmp_path / "other", f"--weights_from={Path('absent')}"))
