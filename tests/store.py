"""Stores what a release writes, for `test_stored.py`.

In a checkout of that commit: `python -m tests.store release-COMMIT.zip`.

The archive has a tiny `model`; a `finished` run, with a `compass` guard and its export; the same run `stopped`
within an epoch; a guard in `bfloat16`; and in `expected.json` what the release answered. Dropout is off, so that the
continued weights do not depend on the processor's random numbers.

`python -m tests.store guard-format-N.zip` stores only the `default` guard of `Guard.fit`, with its export.
`predictor-format-N.zip` gets a calibrated `predictor`, with the models of the one in `format-1.zip`.
`pairs-COMMIT.zip` gets two runs on pairs that stopped within an epoch, and the results of the same runs unstopped.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import torch

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.export.onnx_guard import OnnxGuard
from lightning_ood.modules import Classifier, PairClassifier
from lightning_ood.paraphrase import Predictor
from tests import tiny

FIT = [
    "fit",
    "--config=quickstart",
    "--model.backbone=model",
    "--model.lr=1e-3",
    "--data.caps={train: 60, validation: 20, calibration: 30, test: 20, ood: 10}",
    "--trainer.max_epochs=2",
    "--trainer.accelerator=cpu",
    "--trainer.logger=false",
    "--probe.size=0",
    "--report.enabled=false",
    "--guard.detector=compass",
    "--checkpoint_minutes=0",
]
TEXTS = [*tiny.FRESH[:10], *tiny.CORPUS.ood["other_style"].texts[:5], ""]


def stop_at_step_6(module, *args):
    if module.global_step == 6:
        raise InterruptedError


def write():
    tiny.save_model("model", "roberta", dropout=0.0, seed=0)
    assert main([*FIT, "--run_dir=finished"]) == main(["export", "finished"]) == 0
    with patch.object(Classifier, "on_train_batch_start", stop_at_step_6), suppress(InterruptedError):
        main([*FIT, "--run_dir=stopped"])
    Guard.fit(tiny.TEXTS, tiny.LABELS, backbone="model", freeze_encoder=True, precision="bfloat16").save("bfloat16")
    guards = {name: Guard.load(name) for name in ("finished", "bfloat16")} | {"export": OnnxGuard("finished/onnx")}
    verdicts = {name: list(map(asdict, guard.predict(TEXTS))) for name, guard in guards.items()}
    Path("expected.json").write_text(json.dumps({"texts": TEXTS, **verdicts}))
    shutil.rmtree("finished/features")
    forget_this_folder()


def forget_this_folder():
    for path in Path().glob("**/recipe.json"):
        path.write_text(without_this_folder(path.read_text()))
    for path in Path().glob("**/checkpoints/last.ckpt"):
        checkpoint = torch.load(path, weights_only=True)
        torch.save(checkpoint | {"callbacks": without_this_folder(checkpoint["callbacks"])}, path)


def write_default_guard():
    tiny.save_model("model", "roberta", dropout=0.0, seed=0)
    Guard.fit(tiny.TEXTS, tiny.LABELS, backbone="model", freeze_encoder=True).save("default")
    assert main(["export", "default", "--output=export"]) == 0
    shutil.rmtree("model")
    texts = [*TEXTS, f"Hello! {TEXTS[0]} Best regards, the customer"]
    guards = {"default": Guard.load("default"), "export": OnnxGuard("export")}
    verdicts = {name: list(map(asdict, guard.predict(texts))) for name, guard in guards.items()}
    Path("expected.json").write_text(json.dumps({"texts": texts, **verdicts}))


def write_predictor():
    shutil.unpack_archive(tiny.ROOT / "tests/stored/format-1.zip", "old")
    pairs = list(zip(tiny.FRESH[:30], tiny.FRESH[30:60], strict=True))
    predictor = Predictor.load("old/pairs").calibrate(pairs, [0, 1, None] * 10)
    predictor.save("predictor")
    judged = {method: list(map(asdict, predictor.predict(pairs, method=method))) for method in ("blend", "gapx")}
    shutil.rmtree("old")
    Path("expected.json").write_text(json.dumps({"pairs": pairs, "judgements": judged}))


def write_pair_runs():
    for kind in ("roberta", "bart"):
        tiny.save_model(kind, kind, dropout=0.0, seed=0)
    commands = {
        "single": "fit --config=pairs-roberta --data.benchmark=questions --model.backbone=roberta --model.lr=1e-3",
        "gapx": "paraphrase fit --config=quickstart --generator.backbone=bart --classifier.backbone=roberta",
    }
    short = [*tiny.FEW_PAIRS, "--trainer.max_epochs=2", "--data.batch_size=10", "--checkpoint_minutes=0"]
    expected = {}
    for name, command in commands.items():
        assert main([*command.split(), *short, "--run_dir=unstopped"]) == 0
        expected[name] = {key: tiny.results("unstopped")[key] for key in ("recipe", "test")}
        shutil.rmtree("unstopped")
        with patch.object(PairClassifier, "on_train_batch_start", stop_at_step_6), suppress(InterruptedError):
            main([*command.split(), *short, f"--run_dir={name}"])
    Path("expected.json").write_text(json.dumps(expected))
    forget_this_folder()


def without_this_folder(value):
    """So that the archive opens anywhere, and says nothing of where it was made."""
    if isinstance(value, dict):
        return {without_this_folder(key): without_this_folder(each) for key, each in value.items()}
    return value.replace(f"{Path.cwd()}{os.sep}", "") if isinstance(value, str) else value


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        writers = {"guard": write_default_guard, "predictor": write_predictor, "pairs": write_pair_runs}
        writers.get(archive.name.partition("-")[0], write)()
        shutil.make_archive(str(archive.with_suffix("")), "zip")
