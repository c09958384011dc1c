"""What Lightning prints depends on the order of its imports, so this needs a fresh process."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys
from pytorch_lightning.utilities import rank_zero_info
from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.modules import Classifier
from tests import tiny

Classifier.on_fit_start = lambda self: rank_zero_info("You are using a CUDA device ('H100') that has Tensor Cores.")
Guard.fit(tiny.TEXTS[:100], tiny.LABELS[:100], backbone=sys.argv[1], epochs=1)
print("THE COMMAND", flush=True)
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.slow
def test_guard_fit_hides_lightnings_lines_and_a_command_its_advertisements(backbone, fit_args, tmp_path):
    line = [sys.executable, "-c", PROGRAM, backbone(), *fit_args(tmp_path, "--trainer.max_epochs=0")]
    done = subprocess.run(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8")
    printed = done.stdout
    assert done.returncode == 0, printed
    from_python, from_command = printed.split("THE COMMAND")
    assert not [words for words in ("Tip:", "TPU", "Tensor Cores") if words in printed]
    assert "GPU available" not in from_python and "max_epochs" not in from_python
    assert "GPU available" in from_command
