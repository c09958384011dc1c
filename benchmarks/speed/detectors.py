"""Fitting and scoring: against peers on RoBERTa-base's features of CLINC, and at scale on seeded Gaussian classes."""

import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.lib.format import open_memmap

from benchmarks.speed.harness import ROBERTA, Bench, Work
from lightning_ood.catalogue import get_benchmark
from lightning_ood.detectors import KNN, LOF, Mahalanobis
from lightning_ood.encoders.placement import Placement

WIDTH, CLASSES, TRAIN, QUERIES = 768, 150, 15_000, 5_500  # CLINC's sizes.
SKLEARN, TORCH_OOD = "scikit-learn", "pytorch-ood"


def rows(count: int, seed: int) -> np.ndarray:
    centres = np.random.default_rng(0).standard_normal((CLASSES, WIDTH), np.float32)
    labels = np.arange(count) % CLASSES
    return centres[labels] + np.random.default_rng(seed).standard_normal((count, WIDTH), np.float32)


def clinc(device: torch.device) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The training features, their labels, and the queries. They come from the cache if they are there."""
    from lightning_ood.encoders.cache import CachedEncoder
    from lightning_ood.encoders.huggingface import HuggingFaceEncoder
    from lightning_ood.encoders.pooling import POOLINGS

    corpus, encoder = get_benchmark("clinc").load(), CachedEncoder(HuggingFaceEncoder(ROBERTA))
    train, *queries = (
        encoder.values(split.texts, POOLINGS, Placement(device), "Encoding CLINC")["last_cls"].numpy()
        for split in (corpus.train, corpus.test, *corpus.ood.values())
    )
    return train, np.array(corpus.train.labels), np.concatenate(queries)


def contender(
    way: Callable[..., Any], train: np.ndarray, labels: np.ndarray, queries: np.ndarray, device: torch.device
) -> Work:
    way(train[::10], labels[::10], queries[:10], device)
    return lambda: np.asarray(way(train, labels, queries, device))


def ours(cls: type, train: np.ndarray, labels: np.ndarray, queries: np.ndarray, device: torch.device) -> Any:
    place = "cpu" if cls is Mahalanobis else device  # As in a run.
    return cls().fit(torch.from_numpy(train).to(place), labels).score(queries)


def sklearn_mahalanobis(train: np.ndarray, labels: np.ndarray, queries: np.ndarray, device: torch.device) -> Any:
    from sklearn.covariance import ShrunkCovariance

    means = np.stack([train[labels == label].mean(0) for label in range(CLASSES)])
    shared = ShrunkCovariance(assume_centered=True, shrinkage=0.1).fit(train - means[labels])
    # Its own `mahalanobis` goes a row at a time, and would take minutes more.
    return np.min([(((centred := queries - mean) @ shared.precision_) * centred).sum(1) for mean in means], axis=0)


def torch_ood_mahalanobis(train: np.ndarray, labels: np.ndarray, queries: np.ndarray, device: torch.device) -> Any:
    # Without the package's own start, which imports image data sets and with them torchvision.
    sys.modules.setdefault("pytorch_ood", module_from_spec(find_spec("pytorch_ood")))
    from pytorch_ood.detector import Mahalanobis

    train, labels, queries = (torch.from_numpy(values).to(device) for values in (train, labels, queries))
    return Mahalanobis(None).fit_features(train, labels).predict_features(queries).cpu()


def sklearn_knn(train: np.ndarray, labels: np.ndarray, queries: np.ndarray, device: torch.device) -> Any:
    from sklearn.neighbors import NearestNeighbors
    from sklearn.preprocessing import normalize

    return NearestNeighbors(n_neighbors=10, n_jobs=-1).fit(normalize(train)).kneighbors(normalize(queries))[0].mean(1)


def sklearn_lof(train: np.ndarray, labels: np.ndarray, queries: np.ndarray, device: torch.device) -> Any:
    from sklearn.neighbors import LocalOutlierFactor

    return -LocalOutlierFactor(novelty=True, n_jobs=-1).fit(train).score_samples(queries)


def against_peers(bench: Bench) -> None:
    given = (*clinc(bench.device), bench.device)
    for cls, peers, target in (
        (Mahalanobis, {SKLEARN: sklearn_mahalanobis, TORCH_OOD: torch_ood_mahalanobis}, 10),
        (KNN, {SKLEARN: sklearn_knn}, 1),
        (LOF, {SKLEARN: sklearn_lof}, 1),
    ):
        ways = {"ours": partial(ours, cls), **peers}
        found = bench.race(cls.__name__, {name: partial(contender, way, *given) for name, way in ways.items()})
        bench.table(f"{cls.__name__} on CLINC", found, dict.fromkeys(peers, target))
        largest = abs(found["ours"].answer / found[SKLEARN].answer - 1).max()
        bench.check(f"Scores differ from scikit-learn's by at most {largest:.0e} of their value.", largest <= 1e-4)


def on_file(cls: type, path: Path, count: int, scored: int) -> Work:
    mapped = np.load(path, mmap_mode="r")[:count]
    cls().fit(mapped[:900]).score(mapped[:10])

    def work() -> float:
        """The most MB that the process held apart from files, looked at every 10 ms."""
        peak = 0
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit(lambda: cls().fit(mapped, np.arange(count) % CLASSES).score(mapped[:scored]))
            while not wait([job], 0.01).done:
                memory = psutil.Process().memory_info()
                peak = max(peak, memory.rss - getattr(memory, "shared", 0))
        assert len(job.result()) == scored
        return peak / 1e6

    return work


def at_scale(bench: Bench) -> None:
    """On the CPU, from a memory-mapped file of 4.6 GB."""
    small, large = 150_000, 1_500_000
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        file = open_memmap(path := Path(folder, "features.npy"), "w+", np.float32, (large, WIDTH))
        for start in range(0, large, TRAIN):
            file[start : start + TRAIN] = rows(TRAIN, start + 1)
        file.flush()
        cases = {
            f"Mahalanobis on {small:,} rows, scoring all": (Mahalanobis, small, small),
            f"Mahalanobis on {large:,} rows, scoring all": (Mahalanobis, large, large),
            f"KNN on {small:,} rows, scoring {QUERIES:,}": (KNN, small, QUERIES),
        }
        ways = {name: partial(on_file, cls, path, *sizes) for name, (cls, *sizes) in cases.items()}
        found = bench.race("At scale", ways, rounds=1)
    print()
    for name, each in found.items():
        bench.check(
            f"{name}: {each.seconds[0]:.1f} s, and {each.answer:.0f} MB beside mapped files.", each.answer < 2000
        )
    few, many, _ = (each.seconds[0] for each in found.values())
    bench.check(f"Ten times the rows take Mahalanobis {many / few:.1f} times as long.", many / few <= 12)
