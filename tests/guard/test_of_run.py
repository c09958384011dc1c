"""`fit --config custom` with the default guard."""

import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import yaml
from sklearn.metrics import roc_auc_score

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.export.onnx_guard import OnnxGuard
from tests import tiny
from tests.corpus.test_files import ROWS, save
from tests.export.test_export import check_alike
from tests.tiny import FRESH, LABELS, TEXTS

OTHER = tiny.CORPUS.ood["other_style"].texts


@pytest.fixture
def custom(backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(rows, *more):
        quiet = ["--trainer.logger=false", "--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]
        start = ["fit", "--config=custom", f"--model.backbone={backbone()}", "--run_dir=run", "--probe.size=0"]
        assert main([*start, *quiet, "--report.enabled=false", f"--data.train={save('a.csv', rows)}", *more]) == 0
        return tiny.results("run"), Guard.load("run")

    return run


def test_few_rows_give_the_frozen_guard_of_guard_fit(custom, backbone, capsys):
    results, guard = custom(ROWS, f"--data.ood.other={save('b.csv', zip(OTHER), ['text'])}")
    assert guard.predict(FRESH) == Guard.fit(*zip(*ROWS, strict=True), backbone=backbone()).predict(FRESH)
    assert (results["variant"], results["guard"]["refitted_on"]) == ("frozen", 200)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"]["init_args"]["freeze_encoder"] is True
    printed = capsys.readouterr().out
    assert "\nthe guard " in printed and "learnt from all 200 rows" in printed

    test, other = tiny.scores("run", "test"), tiny.scores("run", "other")
    rest = [row for row in ROWS if row[0] not in test["text"]]
    unseen = Guard.fit(*zip(*rest, strict=True), backbone=backbone()).predict(test["text"])
    assert [each.p_value for each in unseen] == test["p_value"]
    assert results["test"]["accuracy"] == np.mean(np.array([each.prediction for each in unseen]) == test["label"])
    expected = roc_auc_score([0] * len(unseen) + [1] * len(OTHER), test["ood_score"] + other["ood_score"])
    assert results["guard"]["ood"]["other"]["auroc"] == pytest.approx(expected)
    assert main(["test", "--run_dir=run"]) == 0


def test_a_users_test_file_is_never_learnt_from_and_the_run_can_be_extended(custom):
    test = save("b.csv", zip(TEXTS[200:260], LABELS[200:260], strict=True))
    results, guard = custom(ROWS, f"--data.test={test}", f"--data.ood.first={save('c.csv', zip(OTHER), ['text'])}")
    assert guard.calibration_size == 200 and "refitted_on" not in results["guard"]
    assert [each.p_value for each in guard.predict(TEXTS[200:260])] == tiny.scores("run", "test")["p_value"]
    assert main(["evaluate", "run", "--ood", "second=c.csv"]) == 0
    assert tiny.scores("run", "second") == tiny.scores("run", "first")
    assert tiny.results("run")["guard"]["ood"]["second"] == results["guard"]["ood"]["first"]


@pytest.mark.parametrize(
    ("size", "more", "variant", "guarantee"),
    [
        (600, [], "prototype", "approximate"),
        (200, ["--trainer.max_epochs=1", "--guard.exact=true"], "prototype", "exact"),
        (200, ["--trainer.max_epochs=1", "--model.loss=scl"], "scl", "approximate"),
        (600, ["--model.freeze_encoder=true", "--data.holdout_classes=2"], "frozen", "approximate"),
    ],
)
@pytest.mark.slow
def test_the_data_decides_unless_the_user_does(custom, size, more, variant, guarantee):
    results, guard = custom(list(zip(TEXTS, LABELS, strict=True))[:size], "--report.enabled=true", *more)
    assert (results["variant"], guard.guarantee) == (variant, guarantee)
    assert main(["evaluate", "run", "--detectors=d2u", "--ood", f"other={save('c.csv', zip(OTHER), ['text'])}"]) == 0
    assert main(["test", "--run_dir=run"]) == main(["fit", "--config=run/config.yaml", "--run_dir=again"]) == 0
    assert Guard.load("again").predict(FRESH) == guard.predict(FRESH)


@pytest.mark.slow
def test_the_export_gives_the_same_verdicts_also_alone_and_in_int8(custom):
    _, guard = custom([("This is for my account. " * 3 + text, label) for text, label in ROWS])
    assert main(["export", "run"]) == main(["export", "run", "--int8"]) == 0
    check_alike(exported := OnnxGuard("run/onnx"), guard)
    texts = [
        f"Hi all,\nThis is for my account. {one} {other}\nThanks" for one, other in zip(FRESH, OTHER, strict=False)
    ]
    for ours, theirs in zip(exported.predict(texts, top_k=3), guard.predict(texts, top_k=3), strict=True):
        assert list(map(asdict, ours.candidates)) == [
            pytest.approx(asdict(each), abs=1e-3) for each in theirs.candidates
        ]
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'lightning_ood', 'scipy']));"
        "from onnx_guard import OnnxGuard; print(OnnxGuard().predict(sys.argv[1:])[0].p_value)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, texts[0]], cwd="run/onnx", text=True)
    assert float(printed) == exported.predict(texts[:1])[0].p_value
    rounded, exact = (
        [each.p_value for each in OnnxGuard(f"run/{name}").predict(FRESH)] for name in ("onnx-int8", "onnx")
    )
    # Calibrating on rows that stayed in the head would give far lower p-values.
    assert np.abs(np.array(rounded) - exact).mean() < 0.02


def test_the_order_of_the_rows_changes_nothing_even_with_fine_tuning(custom):
    first = custom(ROWS, "--trainer.max_epochs=1")[1]
    Path("run").rename("first")
    assert custom(ROWS[::-1], "--trainer.max_epochs=1")[1].predict(FRESH) == first.predict(FRESH)


def test_a_validation_file_may_repeat_training_rows(custom):
    files = {
        "validation": ROWS[:30],
        "test": zip(FRESH[:20], LABELS, strict=False),
        "calibration": zip(FRESH[20:], LABELS, strict=False),
    }
    options = [f"--data.{name}={save(f'{name}.csv', rows)}" for name, rows in files.items()]
    assert custom(ROWS, "--trainer.max_epochs=1", *options)[1].calibration_size == 80
