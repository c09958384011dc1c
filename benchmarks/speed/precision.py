"""What bfloat16 gains in encoding, and what it does to detection."""

from functools import partial

import torch

from benchmarks.speed import encoding
from benchmarks.speed.harness import ROBERTA, Bench
from lightning_ood.catalogue import get_benchmark
from lightning_ood.catalogue.sampling import stratified_sample
from lightning_ood.detectors import Mahalanobis
from lightning_ood.encoding.encoder import Encoder
from lightning_ood.encoding.placement import Placement
from lightning_ood.metrics import auroc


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
    encoder = Encoder(ROBERTA).to(bench.device)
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
