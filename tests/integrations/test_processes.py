import io
import os
import pickle
import subprocess
import sys

import joblib
import pytest

from tests import tiny

FORKING = """
import os, signal, sys, threading, time, torch
from tqdm import tqdm
from lightning_ood import Guard
from tests.tiny import FRESH

torch.set_num_threads(2)
for folder in sys.argv[1:]:
    guard, stop = Guard.load(folder), threading.Event()
    expected = [each.prediction for each in guard.predict(FRESH)]
    torch.ones(1 << 20).exp()  # Starts OpenMP's threads, as a larger model would.

    def predict():
        while not stop.is_set():
            guard.predict(iter(FRESH))
            with tqdm.get_lock():  # As while a bar is drawn.
                time.sleep(0.05)

    (thread := threading.Thread(target=predict)).start()
    for _ in range(4):
        if not (child := os.fork()):
            signal.alarm(30)
            torch.ones(1 << 20).exp()
            os._exit([each.prediction for each in guard.predict(iter(FRESH))] != expected)
        print(os.waitpid(child, 0)[1])
    stop.set()
    thread.join()
"""


@pytest.mark.parametrize("kind", ["quick_guard", "kernel_guard", "frozen_guard", "tuned_guard"])
def test_a_pickled_guard_is_the_same_guard(kind, request, tmp_path):
    guard = request.getfixturevalue(kind)
    joblib.dump(guard, stream := io.BytesIO())
    stream.seek(0)
    again = pickle.loads(pickled := pickle.dumps(joblib.load(stream)))
    assert again is not guard and again.predict(tiny.FRESH) == guard.predict(tiny.FRESH)
    assert b"lightning_ood.guard\x94" in pickled[:60]
    again.recalibrate(tiny.FRESH).save(tmp_path)
    assert {path.suffix for path in tmp_path.rglob("*.*")} <= {".json", ".safetensors"}


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_child_that_is_forked_while_a_thread_predicts_can_predict(kernel_guard, quick_guard, tmp_path):
    folders = [tmp_path / "kernel", tmp_path / "locking"]
    for guard, folder in zip((kernel_guard, quick_guard), folders, strict=True):
        guard.save(folder)
    assert subprocess.check_output([sys.executable, "-c", FORKING, *folders], timeout=120).split() == [b"0"] * 8
