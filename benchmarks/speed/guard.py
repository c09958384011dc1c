"""The default guard on 2,000 BANKING77 rows, in Python and exported, against merely embedding the text."""

import csv
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import onnxruntime
import torch

from benchmarks.speed.harness import Bench, Work, in_batches, one_at_a_time
from lightning_ood import Guard
from lightning_ood.catalogue.entries.open_set import BANKING77
from lightning_ood.catalogue.open_set import OpenSetTask
from lightning_ood.cli import main
from lightning_ood.encoders.loading import quietly
from lightning_ood.encoders.source import NAMED_ENCODERS
from lightning_ood.export.onnx_guard import OnnxGuard
from lightning_ood.metrics import oscr

TASK = OpenSetTask("speed", BANKING77, known=60)
MODEL, REQUESTS = NAMED_ENCODERS["fast"], 200
PEER, BARE = "sentence-transformers, embedding only", "onnxruntime in int8, encoder only"

Answer = Callable[[list[str]], Any]


def prepared(bench: Bench) -> Path:
    """Return the run, with both exports. One that is in --work is used again."""
    if not ((run := bench.folder / "banking77") / "onnx-int8").is_dir():
        with (data := bench.folder / "banking77.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *((row.text, row.label) for row in TASK.load().train)])
        fit = ["fit", "--config=custom", f"--data.train={data}", "--trainer.logger=false", "--report.enabled=false"]
        with redirect_stdout(sys.stderr):
            for command in (
                [*fit, f"--run_dir={run}", "--ckpt_path=last"],
                ["export", str(run)],
                ["export", str(run), "--int8"],
            ):
                if main(command):
                    raise SystemExit(2)
    return run


def in_python(run: Path) -> Answer:
    return Guard.load(run, device="cpu").predict


def exported(folder: Path) -> Answer:
    return OnnxGuard(folder, threads=torch.get_num_threads()).predict


def embedding() -> Answer:
    from sentence_transformers import SentenceTransformer

    with quietly():
        return SentenceTransformer(MODEL, device="cpu").encode


def bare_in_torch() -> Answer:
    from transformers import AutoModel, AutoTokenizer

    with quietly():
        model, tokenizer = AutoModel.from_pretrained(MODEL).eval(), AutoTokenizer.from_pretrained(MODEL)
    return torch.inference_mode()(lambda texts: model(**tokenizer(texts, padding=True, return_tensors="pt")))


def write_bare_int8(path: Path) -> None:
    """The usual recipe: trace the model, and apply onnxruntime's dynamic quantisation."""
    from onnxruntime.quantization import quantize_dynamic
    from transformers import AutoModel

    ids, axes, names = torch.ones(2, 7, dtype=torch.long), {0: "texts", 1: "tokens"}, ["input_ids", "attention_mask"]
    model, plain = AutoModel.from_pretrained(MODEL, add_pooling_layer=False).eval(), path.with_name("bare.onnx")
    inputs = dict(zip(names, (ids, ids.clone()), strict=True))
    program = torch.onnx.export(
        model, kwargs=inputs, dynamic_shapes=dict.fromkeys(names, axes), dynamo=True, verbose=False
    )
    for node in program.model.graph:  # The quantiser's own inference of shapes disagrees with these.
        for value in node.outputs:
            value.shape = value.shape if value.is_graph_output() else None
    program.save(plain)
    quantize_dynamic(plain, path, per_channel=True, reduce_range=True)


def bare_in_int8(path: Path) -> Answer:
    """It tokenises, and runs batches of 32 texts of like length, as sentence-transformers does."""
    from transformers import AutoTokenizer

    options, tokenizer = onnxruntime.SessionOptions(), AutoTokenizer.from_pretrained(MODEL).backend_tokenizer
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    tokenizer.enable_padding()

    def encode(texts: list[str]) -> None:
        for batch in in_batches(sorted(texts, key=len), 32):
            rows = tokenizer.encode_batch(batch)
            ids, mask = np.array([row.ids for row in rows]), np.array([row.attention_mask for row in rows])
            session.run(None, {"input_ids": ids, "attention_mask": mask})

    return encode


def singly(load: Callable[[], Answer], texts: list[str]) -> Work:
    answer = load()
    return one_at_a_time(lambda text: answer([text]), texts[:REQUESTS])


def at_once(load: Callable[[], Answer], texts: list[str]) -> Work:
    answer = load()
    answer(texts[:50])
    return lambda: answer(texts) is None


def against_embedding(bench: Bench) -> None:
    run, (_, test, outside) = prepared(bench), TASK.load()
    if not (bare := bench.folder / "bare-int8.onnx").is_file():
        write_bare_int8(bare)
    texts = [row.text for row in test]
    forms = {
        "our export in int8": partial(exported, run / "onnx-int8"),
        "our export in float32": partial(exported, run / "onnx"),
        "our guard in Python": partial(in_python, run),
        PEER: embedding,
        BARE: partial(bare_in_int8, bare),
    }
    for title, work, fastest, python in [("One text", singly, 3, 1), (f"{len(texts):,} texts", at_once, 2.3, 1.2)]:
        outcomes = bench.race(title, {name: partial(work, load, texts) for name, load in forms.items()})
        bench.table(title, outcomes, {PEER: fastest, BARE: 1 / 1.3})
        bench.table(
            f"{title}, in Python", {name: outcomes[name] for name in ("our guard in Python", PEER)}, {PEER: python}
        )

    figures = {}
    for name in ("onnx", "onnx-int8"):
        inside, others = (exported(run / name)([row.text for row in rows]) for rows in (test, outside))
        right = [each.prediction == row.label for each, row in zip(inside, test, strict=True)]
        area = 100 * oscr([each.ood_score for each in inside], [each.ood_score for each in others], right)
        figures[name] = area, 100 * fmean(not each.accepted for each in inside)
    (exact, usual), (area, rejected) = figures.values()
    bench.check(f"OSCR is {exact:.2f} in float32, and {area:.2f} in int8.", exact - area <= 0.5)
    bench.check(
        f"At alpha 0.05 it rejects {usual:.1f}% of fresh texts in float32, and {rejected:.1f}% in int8.",
        rejected <= 6,
    )


def starting(bench: Bench) -> None:
    """Each is a new process that loads its model and answers once."""
    run = str(prepared(bench))
    programs = {
        "a guard": f"from lightning_ood import Guard; Guard.load({run!r}, device='cpu').predict(['hi'])",
        "torch and the bare encoder": (
            f"import torch, transformers as t; m = t.AutoModel.from_pretrained({MODEL!r}, local_files_only=True); "
            f"m(**t.AutoTokenizer.from_pretrained({MODEL!r}, local_files_only=True)('hi', return_tensors='pt'))"
        ),
    }
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(bench.rounds):
        for name, program in programs.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", program], check=True, stderr=subprocess.DEVNULL)
            seconds[name].append(time.perf_counter() - start)
    ours, theirs = map(median, seconds.values())
    bench.check(
        f"Loading a guard takes {ours:.2f} s, and torch with the bare encoder {theirs:.2f} s.", ours <= 1.5 * theirs
    )
