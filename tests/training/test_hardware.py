"""How many devices a run takes, and what a user reads when one fails."""

from functools import wraps

import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.accelerators import CUDAAccelerator
from pytorch_lightning.plugins.environments import MPIEnvironment

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.encoders.devices import find_device
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.modules import Classifier
from tests import tiny

NO_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB."
SLURM = {"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NNODES": "2", "SLURM_PROCID": "0"}
SLURM |= {"SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
LOCAL = {"LOCAL_RANK": "0", "GROUP_RANK": "0"}
STOPPER = (
    "--trainer.callbacks+={class_path: EarlyStopping, init_args: {monitor: val/loss, check_on_train_epoch_end: true}}"
)


def raising(error):
    def fail(*args, **options):
        raise error

    return fail


@pytest.fixture
def four_gpus(monkeypatch):
    """Lightning counts them, as it does through the driver. Torch cannot use them."""
    if torch.cuda.is_available():
        pytest.skip("this machine has a real GPU")
    for module in ("pytorch_lightning", "lightning_fabric"):
        monkeypatch.setattr(f"{module}.accelerators.cuda.num_cuda_devices", lambda: 4)


@pytest.mark.parametrize("pairs", [False, True], ids=["fit", "paraphrase fit"])
@pytest.mark.parametrize(
    ("options", "environment", "devices", "nodes"),
    [
        ([], {}, 1, 1),
        (["--trainer.devices=2"], {}, 2, 1),
        (["--trainer.devices=auto"], {}, 4, 1),
        (["--trainer.strategy=ddp"], {}, 4, 1),
        ([], SLURM, 2, 2),
        ([], SLURM | {"SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "1", "SLURM_NNODES": "1"}, 1, 1),
        ([], SLURM | {"ENVIRONMENT": "BATCH", "SLURM_STEP_ID": "0"}, 2, 2),
        ([], SLURM | {"ENVIRONMENT": "BATCH"}, 1, 1),  # A job's script, without srun.
        ([], {"ENVIRONMENT": "BATCH", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, 1, 1),
        ([], {"TORCHELASTIC_RUN_ID": "a", "LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "6", "RANK": "0"} | LOCAL, 2, 3),
        ([], SLURM | {"SLURM_JOB_NAME": "interactive"}, 1, 1),
    ],
)
@pytest.mark.slow
def test_one_device_unless_more_are_asked_for(
    four_gpus, fit_args, pair_args, tmp_path, monkeypatch, caplog, pairs, options, environment, devices, nodes
):
    taken = []

    @wraps(Trainer.fit)  # The command takes its options from the signature.
    def stop(trainer, *args, **options):
        taken.append((type(trainer.accelerator), trainer.num_devices, trainer.num_nodes))
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "fit", stop)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    args = pair_args("fit", f"--run_dir={tmp_path}") if pairs else fit_args(tmp_path)
    assert main([*args, "--trainer.accelerator=auto", *options]) == 130
    assert taken == [(CUDAAccelerator, devices, nodes)]
    assert ("Training on 1 of 4 GPUs" in caplog.text) == (devices == 1)


def test_mpi4py_without_its_library_stops_no_run(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(MPIEnvironment, "detect", raising(RuntimeError("cannot load MPI library")))
    assert fit(tmp_path, "--trainer.max_steps=1")["steps"]["done"] == 1


@pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has a GPU")
@pytest.mark.parametrize("accelerator", ["auto", "gpu", "cuda"])
def test_a_gpu_that_torch_cannot_use_is_explained(request, fit_args, refused, tmp_path, accelerator):
    if accelerator == "auto":
        request.getfixturevalue("four_gpus")
    message = refused(fit_args(tmp_path, f"--trainer.accelerator={accelerator}"))
    with pytest.raises((AssertionError, RuntimeError)) as cause:
        torch.empty(1, device="cuda")
    assert str(cause.value).partition("\n")[0] in message
    assert f"torch {torch.__version__}" in message


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (torch.OutOfMemoryError(NO_MEMORY), "ran out of memory. Stop other programs"),
        (RuntimeError("CUDA error: out of memory"), "ran out of memory. Stop other programs"),
        (RuntimeError("CUDA error: no kernel image is available"), "The device 'cuda' is not available"),
    ],
)
def test_the_default_device_fails_with_its_name_and_the_cause(monkeypatch, error, said):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch, "empty", raising(error))
    with pytest.raises(UserError, match=said) as caught:
        find_device(None)
    assert str(error) in str(caught.value)


def test_training_that_runs_out_of_memory_names_the_setting(fit_args, refused, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(Classifier, "batch_loss", raising(torch.OutOfMemoryError(NO_MEMORY)))
    message = refused(fit_args(tmp_path))
    assert "Lower --data.batch_size" in message
    assert NO_MEMORY in message
    with pytest.raises(torch.OutOfMemoryError, match="Lower `max_length`"):
        Guard.fit(tiny.TEXTS, tiny.LABELS, backbone=backbone())


def test_early_stopping_on_a_metric_that_is_not_logged_is_refused(fit_args, refused, tmp_path):
    stopper = "--trainer.callbacks+={class_path: EarlyStopping, init_args: {monitor: val_loss}}"
    message = refused(fit_args(tmp_path, stopper))
    assert "Lightning refuses" in message
    assert "val/loss" in message


@pytest.mark.parametrize("setting", ["limit_val_batches=0", "check_val_every_n_epoch=2"])
def test_early_stopping_after_an_epoch_without_validation_is_refused(fit_args, refused, tmp_path, setting):
    assert "Early stopping conditioned on metric" in refused(fit_args(tmp_path, STOPPER, f"--trainer.{setting}"))


def test_early_stopping_is_not_blamed_for_a_failure_in_validation(fit_args, tmp_path, monkeypatch):
    monkeypatch.setattr(Classifier, "summarise", raising(RuntimeError("a fault of ours")))
    with pytest.raises(RuntimeError, match="a fault of ours"):
        main(fit_args(tmp_path, STOPPER))


def test_two_settings_for_accumulating_gradients_are_refused(fit_args, refused, tmp_path):
    schedule = "--trainer.callbacks+={class_path: GradientAccumulationScheduler, init_args: {scheduling: {0: 2}}}"
    assert "Either remove" in refused(fit_args(tmp_path, schedule, "--trainer.accumulate_grad_batches=2"))


def test_validating_every_zero_batches_is_refused(fit_args, refused, tmp_path):
    assert "limit_val_batches 0" in refused(fit_args(tmp_path, "--trainer.val_check_interval=0"))


def test_devices_that_differ_from_slurms_tasks_are_refused(fit_args, finished, refused, tmp_path, monkeypatch):
    for name, value in SLURM.items():
        monkeypatch.setenv(name, value)
    assert "ntasks-per-node" in refused(fit_args(tmp_path, "--trainer.devices=3"))
    assert "ntasks-per-node" in refused(["test", f"--run_dir={finished}", "--trainer.devices=3"])


def test_another_failure_in_training_keeps_its_traceback(fit_args, tmp_path, monkeypatch):
    monkeypatch.setattr(Classifier, "batch_loss", raising(RuntimeError("a fault of ours")))
    with pytest.raises(RuntimeError, match="a fault of ours"):
        main(fit_args(tmp_path))


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(NO_MEMORY),
        *map(RuntimeError, ["MPS backend out of memory", "CUBLAS_STATUS_ALLOC_FAILED"]),
    ],
)
def test_encoding_goes_on_with_smaller_batches(backbone, caplog, error):
    encoder, failures = HuggingFaceEncoder(backbone()), []
    expected = encoder.values(tiny.FRESH, ["logits", "avg_avg"], Placement())

    def small_card(module, args):
        if len(args[0]) * len(args[0][0]) > 150:
            failures.append(1)
            raise error

    encoder.register_forward_pre_hook(small_card)
    torch.testing.assert_close(encoder.values(tiny.FRESH, ["logits", "avg_avg"], Placement()), expected)
    assert len(failures) == 3  # From 1,024 tokens to about 128, which the later batches keep.
    assert "ran out of memory" in caplog.text


def test_a_guard_does_not_blame_the_text_for_a_full_gpu(frozen_guard, monkeypatch):
    for method in ("forward", "of_padded"):
        monkeypatch.setattr(HuggingFaceEncoder, method, raising(torch.OutOfMemoryError(NO_MEMORY)))
    with pytest.raises(UserError, match=r"(?s)Not even one text.*max_length.*Tried to allocate"):
        frozen_guard.predict(tiny.FRESH)
