"""What a prediction with the default detector costs beside one with GNOME, on the same two encoders."""

from functools import partial
from pathlib import Path

from benchmarks.speed.harness import Bench, Work
from benchmarks.speed.serving import guarding
from lightning_ood import Guard
from lightning_ood.catalogue import get_benchmark
from lightning_ood.runs import saved

AIM = 1.3
BATCH, REQUESTS = 1000, 100


def in_bulk(folder: Path, texts: list[str]) -> Work:
    guard = Guard.load(folder, device="cpu")
    guard.predict(texts[:20])
    return lambda: len(guard.predict(texts))


def against_gnome(bench: Bench) -> None:
    """Short texts and a small encoder leave the detector a large share of the time. It grows with the training rows."""
    corpus, folders = get_benchmark("clinc").load(), {name: bench.folder / name for name in ("auto", "gnome")}
    fit = partial(Guard.fit, corpus.train.texts, corpus.train.labels, reject_style=True)
    if not (folders["auto"] / "guard.json").exists():
        fit(epochs=1).save(folders["auto"])
    if not (folders["gnome"] / "guard.json").exists():
        manifest, parts = saved.read(folders["auto"], "guard")
        encoders = {name: str(parts / manifest["sources"][name]) for name in ("pre", "ft")}
        fit(backbone=encoders["pre"], classifier=encoders["ft"], detector="gnome").save(folders["gnome"])
    texts = [*corpus.test.texts, *corpus.ood["clinc_ood"].texts]
    ways = {
        f"{BATCH:,} short texts": partial(in_bulk, texts=texts[:BATCH]),
        "One short text": partial(guarding, partial(Guard.load, device="cpu"), texts=texts[:REQUESTS]),
    }
    for title, way in ways.items():
        outcomes = bench.race(title, {name: partial(way, folder) for name, folder in folders.items()})
        bench.table(title, outcomes, {"gnome": 1 / AIM})
