"""What would go wrong without the uses of Lightning's internals in `libraries.py`."""

import pytest

from lightning_ood.cli import main
from lightning_ood.modules import Classifier


def test_a_checkpoints_settings_do_not_override_the_command_line(finished, monkeypatch):
    lengths = []
    monkeypatch.setattr(Classifier, "on_test_start", lambda self: lengths.append(self.network.max_length))
    assert main(["test", f"--run_dir={finished}", "--model.max_length=9"]) == 0
    assert lengths == [9]


@pytest.mark.slow
def test_a_logger_that_is_made_offline_does_not_log_in(fit, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr("wandb.login", lambda prompt, verify: pytest.fail("It tried to log in."))
    logger = f"{{class_path: WandbLogger, init_args: {{offline: true, save_dir: {tmp_path}}}}}"
    fit(tmp_path / "run", f"--trainer.logger={logger}", "--trainer.max_epochs=0")
    assert list(tmp_path.rglob("offline-run-*"))
