"""`docs/integrations.md`, as a user would run it."""

import subprocess
import sys
from pathlib import Path
from textwrap import indent

import pytest

from tests import tiny
from tests.test_docs import blocks

pytestmark = pytest.mark.slow

BEFORE = """
from benchmarks.workers import start_local_ray
from tests.integrations.hub import stand_in
from tests.tiny import LABELS, TEXTS

texts, labels, requirement = TEXTS[:300], LABELS[:300], "lightning-ood"
start_local_ray()
with stand_in("hub-cache"):
"""
SEES_A_GPU_THAT_FAILS = "import torch as t; t.accelerator.current_accelerator = lambda **_: 'cuda:99'"  # In a worker.
AFTER = """
ray.shutdown()
verdicts = search.best_estimator_.guard_.predict(texts)
for found in (scored, dataset, rows.set_index("text").loc[texts], answers):
    assert list(found["prediction"]) == [each.prediction for each in verdicts]
    assert list(found["accepted"]) == [each.accepted for each in verdicts]
assert guard.predict(texts) == verdicts
assert min(search.cv_results_["mean_test_score"]) > 0.1  # Chance. A failed fit would give NaN.
"""


@pytest.fixture(autouse=True)
def _on_this_machine_alone(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")


def test_the_examples_give_the_verdicts_of_one_process(backbone):
    for library in ("ray", "mlflow"):
        pytest.importorskip(library)
    page = "".join(blocks("docs/integrations.md", "python"))
    page = page.replace("GuardClassifier(", f"GuardClassifier(backbone={backbone()!r}, ")
    page = page.replace("torch.set_num_threads(1)", f"torch.set_num_threads(1); {SEES_A_GPU_THAT_FAILS}")
    Path("page.py").write_text(BEFORE + indent(page, "    ") + AFTER)
    done = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_run_logs_to_tensorboard_and_mlflow(fit):
    client = pytest.importorskip("mlflow").MlflowClient("sqlite:///mlflow.db")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    Path("loggers.yaml").write_text(*blocks("docs/integrations.md", "yaml"))
    results = fit("run", "--config=loggers.yaml", "--ood.detectors=gnome+max")
    final = results["ood"]["new_intents"]["gnome+max"]["auroc"]
    tracked = [value for _, value in tiny.logged("run", "track/new_intents/gnome+max/auroc")]

    board = events.EventAccumulator("tensorboard/lightning_logs/version_0").Reload()
    assert [each.value for each in board.Scalars("track/new_intents/gnome+max/auroc")] == pytest.approx(tracked)
    assert board.Scalars("ood/new_intents/gnome+max/auroc")[0].value == pytest.approx(final)
    [run] = client.search_runs([client.get_experiment_by_name("lightning_logs").experiment_id])
    assert (run.info.status, run.data.metrics["ood/new_intents/gnome_max/auroc"]) == ("FINISHED", final)
    assert [
        each.value for each in client.get_metric_history(run.info.run_id, "track/new_intents/gnome_max/auroc")
    ] == tracked
