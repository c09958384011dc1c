"""Exported MiniLM guards for CLINC, with the default detector, on a CPU: one frozen, one fine-tuned for an epoch."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from scipy.stats import betabinom

from benchmarks.speed.harness import Bench, Work, one_at_a_time
from lightning_ood import Guard
from lightning_ood.catalogue import Split, get_benchmark
from lightning_ood.cli import main
from lightning_ood.export.onnx_guard import OnnxGuard
from lightning_ood.metrics import auroc
from lightning_ood.runs import saved
from lightning_ood.texts import rows_not_seen

PEER, ALPHAS = "pipeline that only classifies", (0.01, 0.05, 0.1)
CALIBRATION, FRESH, REQUESTS = 1500, 2000, 200


def in_onnx(folder: Path) -> OnnxGuard:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return OnnxGuard(folder, sess_options=options)


def guarding(load: Callable[[Path], Any], folder: Path, texts: list[str]) -> Work:
    guard = load(folder)
    return one_at_a_time(lambda text: guard.predict([text]), texts)


def classifying(folder: Path, texts: list[str]) -> Work:
    from transformers import pipeline

    from lightning_ood.encoders.loading import quietly

    with quietly():
        return one_at_a_time(pipeline("text-classification", str(folder), device="cpu"), texts)


def exported(bench: Bench) -> None:
    for kind, training in {"frozen": {"freeze_encoder": True}, "fine-tuned": {"epochs": 1}}.items():
        _measure(bench, kind, training)


def _measure(bench: Bench, kind: str, training: dict[str, Any]) -> None:
    """Calibration and fresh texts are drawn from one pool, as the promise assumes. A guard in --work is used again."""
    corpus, folder = get_benchmark("clinc").load(), bench.folder / kind
    pool = Split(corpus.train.texts + corpus.validation.texts, corpus.train.labels + corpus.validation.labels)
    rows = np.random.default_rng(0).permutation(rows_not_seen(pool.texts, set()))
    calibration, fresh, rest = (pool.take(part.tolist()) for part in np.split(rows, [CALIBRATION, CALIBRATION + FRESH]))
    if not (folder / "guard.json").exists():
        Guard.fit(rest.texts, rest.labels, calibration=calibration.texts, reject_style=True, **training).save(folder)
    (file := bench.folder / "calibration.txt").write_text("\n".join(calibration.texts), encoding="utf-8")
    exports = {"float32": bench.folder / f"{kind}-onnx", "int8": bench.folder / f"{kind}-onnx-int8"}
    with redirect_stdout(sys.stderr):
        if main(["export", str(folder)]) or main(["export", str(folder), "--int8", "--calibration", str(file)]):
            raise SystemExit(2)

    requests, in_python = fresh.texts[:REQUESTS], partial(Guard.load, device="cpu")
    manifest, parts = saved.read(folder, "guard")
    contenders = {
        "ours": partial(guarding, in_onnx, exports["float32"], requests),
        PEER: partial(classifying, parts / manifest["sources"]["ft"], requests),
        "ours in int8": partial(guarding, in_onnx, exports["int8"], requests),
        "ours in Python": partial(guarding, in_python, folder, requests),
    }
    bench.table(title := f"One short text through the exported {kind} guard", bench.race(title, contenders), {PEER: 1})

    [ood] = corpus.ood.values()
    guards = {"Python": in_python(folder), **{name: OnnxGuard(path) for name, path in exports.items()}}
    verdicts = {name: guard.predict(fresh.texts + ood.texts) for name, guard in guards.items()}
    p_values = {name: np.array([each.p_value for each in found]) for name, found in verdicts.items()}
    ranks = round(abs(p_values["float32"] - p_values["Python"]).max() * (CALIBRATION + 1))
    bench.check(f"In float32, {FRESH + len(ood):,} p-values are within {ranks} rank(s) of Python's.", ranks <= 1)
    for alpha in ALPHAS:
        allowed = int(alpha * (CALIBRATION + 1))
        low, high = np.divide(betabinom.interval(0.99, FRESH, allowed, CALIBRATION + 1 - allowed), FRESH)
        rate = (p_values["int8"][:FRESH] <= alpha).mean()
        finding = f"At alpha {alpha:g} int8 rejects {rate:.2%} of fresh texts (99% interval: {low:.2%} to {high:.2%})."
        bench.check(finding, low <= rate <= high)
    areas = {name: auroc(*np.split(-p_values[name], [FRESH])) for name in exports}
    for name, path in exports.items():
        accuracy = np.mean([each.prediction for each in verdicts[name][:FRESH]] == np.array(fresh.labels))
        size = sum(file.stat().st_size for file in path.iterdir()) / 1e6
        print(f"- In {name} it takes {size:.0f} MB, and has an accuracy of {100 * accuracy:.2f}.")
    exact, reduced = (100 * area for area in areas.values())
    bench.check(f"AUROC is {exact:.2f} in float32, and {reduced:.2f} in int8.", exact - reduced <= 0.3)
