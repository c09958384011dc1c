"""What a command leaves behind, and exits with, when it is stopped."""

import os
import signal
import subprocess
import sys
import time

import pytest

from lightning_ood.cli import main
from lightning_ood.files import replacing_output
from lightning_ood.modules import Classifier

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")

WRITING = """
import sys, time
from pathlib import Path
from lightning_ood.files import replacing_output

with replacing_output(Path(sys.argv[1])) as new:
    new.mkdir()
    (new / "texts").write_text("private")
    print(flush=True)
    time.sleep(60)
"""


def test_the_next_writer_removes_what_a_killed_one_left_and_spares_a_live_one(tmp_path):
    def write():
        with replacing_output(tmp_path / "other[1].csv") as new:
            new.write_text("rows")
        return [path.name for path in tmp_path.rglob("*")]

    with subprocess.Popen([sys.executable, "-c", WRITING, tmp_path / "export"], stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        assert "texts" in write()
        writer.kill()
    (tmp_path / f".other[1].csv.{'0' * 32}.tmp").write_text("An earlier release took no lock.")
    assert write() == ["other[1].csv"]


@pytest.mark.slow
def test_score_leaves_nothing_after_sigterm(quick_guard, tmp_path):
    quick_guard.save(tmp_path / "guard")
    line = [sys.executable, "-m", "lightning_ood", "score", "guard", "-", "--output=out.jsonl"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, cwd=tmp_path) as scoring:
        scoring.stdin.write((b"where is my order " * 50 + b"\n") * 1300)
        while not list(tmp_path.glob(".out*.tmp")):
            assert scoring.poll() is None
            time.sleep(0.05)
        scoring.terminate()
        assert scoring.wait(60) == 143
    assert [path.name for path in tmp_path.iterdir()] == ["guard"]


def test_ctrl_c_in_training_exits_with_130(fit_args, tmp_path, monkeypatch):
    monkeypatch.setattr(Classifier, "batch_loss", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    handler = signal.getsignal(signal.SIGINT)
    try:
        assert main(fit_args(tmp_path, "--ood.track_size=0")) == 130
    finally:
        signal.signal(signal.SIGINT, handler)  # Lightning ignores it from then on.
