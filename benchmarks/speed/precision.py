"""What bfloat16 gains in encoding, what it does to detection, and what it costs on a CPU that lacks it."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.speed import encoding
from benchmarks.speed.harness import ROBERTA, Bench, Work
from lightning_ood import Guard
from lightning_ood.catalogue import get_benchmark
from lightning_ood.corpus.sampling import stratified_sample
from lightning_ood.detectors import Mahalanobis
from lightning_ood.encoders import placement
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.placement import Placement
from lightning_ood.metrics import auroc
from lightning_ood.runs import saved


def _has_bf16(bench: Bench) -> bool:
    if bench.device.type == "cuda":
        found = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        found = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    if not found:
        print("\nThis device has no bfloat16, so that part is left out.")
    return found


def speed(bench: Bench) -> None:
    if not _has_bf16(bench):
        return
    rate = bench.rate(torch.bfloat16)
    print(f"\nIn bfloat16 this device multiplies matrices at {rate / bench.rate():.2f} times its float32 rate.")
    exact, reduced = Placement(bench.device), Placement(bench.device, "bfloat16")
    for name in ("clinc", "sst2"):
        texts = encoding.sample(name, 200 if bench.device.type == "cpu" else 3000)
        contenders = {
            "ours": partial(encoding.ours, texts, reduced),
            "padded loop in float32": partial(encoding.loop, texts, exact, sort=False),
            "sorted loop in bfloat16": partial(encoding.loop, texts, reduced, sort=True),
        }
        found = bench.race(title := f"Encoding {len(texts)} texts of {name} in bfloat16", contenders)
        bench.table(title, found, {"padded loop in float32": 4}, encoding.needed(texts) / rate)


def detection(bench: Bench) -> None:
    """`md_pre`, fitted and scored at each precision, on samples. IMDB would be too easy to show a difference."""
    if not _has_bf16(bench):
        return
    encoder = HuggingFaceEncoder(ROBERTA).to(bench.device)
    clinc, sst2 = get_benchmark("clinc").load(), get_benchmark("sst2").load()
    [out_of_scope] = clinc.ood.values()
    print()
    for title, corpus, ood, sizes in (
        ("CLINC against its out-of-scope requests", clinc, out_of_scope, (1500, 400, 400)),
        ("SST-2 against CLINC's out-of-scope requests", sst2, out_of_scope, (600, 200, 200)),
    ):
        splits = list(map(stratified_sample, (corpus.train, corpus.test, ood), sizes))
        found = []
        for precision in ("float32", "bfloat16"):
            place = Placement(bench.device, precision)
            train, *scored = (encoder.values(each.texts, ["last_cls"], place, title)["last_cls"] for each in splits)
            found.append(100 * auroc(*map(Mahalanobis().fit(train, splits[0].labels).score, scored)))
        exact, reduced = found
        bench.check(f"{title}: AUROC {exact:.2f} in float32, {reduced:.2f} in bfloat16.", abs(exact - reduced) <= 0.3)


def _torchs_own_bf16() -> Any:
    """Within it, nothing is emulated."""
    return patch.object(placement, "cpu_multiplies", return_value=True)


def _predicting(folder: Path, requests: list[list[str]], emulates: bool = True) -> Work:
    guard = Guard.load(folder, device="cpu")

    def work(requests: list[list[str]] = requests) -> list[float | None]:
        with nullcontext() if emulates else _torchs_own_bf16():
            return [verdict.p_value for texts in requests for verdict in guard.predict(texts)]

    work([requests[0][:4]])
    return work


def guard_on_a_cpu(bench: Bench) -> None:
    """A fine-tuned MiniLM guard that was calibrated with torch's own bfloat16, as on a GPU, and its float32 twin."""
    if placement.cpu_multiplies(torch.bfloat16):
        print("\nThis CPU has bfloat16, so nothing is emulated and that part is left out.")
        return
    corpus = get_benchmark("clinc").load()
    train, fresh = stratified_sample(corpus.train, 1500), encoding.sample("clinc", 2000)
    fit = partial(Guard.fit, train.texts, train.labels, calibration=fresh[:1000], device="cpu", reject_style=True)
    fit(epochs=2).save(exact := bench.folder / "float32-guard")
    manifest, parts = saved.read(exact, "guard")
    pre, ft = (str(parts / manifest["sources"][name]) for name in ("pre", "ft"))
    with _torchs_own_bf16():
        fit(backbone=pre, classifier=ft, precision="bfloat16").save(reduced := bench.folder / "bfloat16-guard")
    loads = {"50 requests of one text": [[text] for text in fresh[:50]], "About 1,000 texts": [fresh[1000:]]}
    for title, requests in loads.items():
        contenders = {
            "bfloat16, emulated": partial(_predicting, reduced, requests),
            "bfloat16, torch's own": partial(_predicting, reduced, requests, emulates=False),
            "the guard in float32": partial(_predicting, exact, requests),
        }
        bench.table(title, found := bench.race(title, contenders), {"the guard in float32": 0.5})
    ours, theirs = (torch.tensor(found[name].answer) <= 0.05 for name in list(contenders)[:2])
    finding = f"Of {len(ours)} familiar texts at alpha 0.05, emulation rejects {ours.sum()}, torch {theirs.sum()}"
    bench.check(f"{finding}; {(ours != theirs).sum()} decisions differ.", (ours != theirs).float().mean() <= 0.01)
