"""Prometheus metrics."""

import math
import threading
from collections import Counter as Tally
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric

from .batching import Batcher, Texts
from .reloading import Current, Served

RECENT_TEXTS = 1000
_DRIFT_LEVEL, _LEAST_DRIFT = 0.05, 0.05  # The defaults of `lightning drift`.
_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30)


def drift_of(p_values: Sequence[float], calibration_size: int) -> tuple[float, float]:
    """Return the effect size and the p-value of `Guard.drift`. A text's p-value tells its rank in the calibration."""
    m, n = len(p_values), calibration_size
    ranks = np.rint((1 - np.array(p_values)) * (n + 1)).astype(int)
    effect = max(0.0, float((np.arange(1, n + 1) / n - np.bincount(ranks, minlength=n).cumsum()[:n] / m).max()))
    return effect, math.exp(-2 * effect**2 * m * n / (m + n))


class Metrics:
    def __init__(self, current: Current) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("guard_requests", "Requests to /predict.", ["status"], registry=registry)
        self.seconds = Histogram(
            "guard_request_seconds", "The time of answered requests.", buckets=_SECONDS, registry=registry
        )
        self._verdicts = Counter(
            "guard_verdicts", "Texts, by `accepted` or the reason for rejecting.", ["outcome"], registry=registry
        )
        self._batches = Histogram(
            "guard_batch_texts", "Texts in a batch.", buckets=(1, 2, 4, 8, 16, 32, 64), registry=registry
        )
        self._current, self._lock = current, threading.Lock()
        self._recent, self._recent_of = OrderedDict[int, float](), current.served.fingerprint
        self.batcher: Batcher | None = None
        ProcessCollector(registry=registry)
        registry.register(self)

    def count(self, served: Served, texts: Texts, verdicts: list[dict[str, Any]]) -> None:
        self._batches.observe(len(texts))
        for outcome, count in Tally(each["reason"] or "accepted" for each in verdicts).items():
            self._verdicts.labels(outcome).inc(count)
        with self._lock:
            self._forget_an_earlier_guard()
            for text, verdict in zip(texts, verdicts, strict=True) if served is self._current.served else ():
                if text and verdict["p_value"] is not None:  # Copies count once, as they do in calibration.
                    self._recent[key := hash(" ".join(text[:1000].casefold().split()))] = verdict["p_value"]
                    self._recent.move_to_end(key)
                    if len(self._recent) > RECENT_TEXTS:
                        self._recent.popitem(last=False)

    def _forget_an_earlier_guard(self) -> None:
        if self._recent_of != (fingerprint := self._current.served.fingerprint):
            self._recent, self._recent_of = OrderedDict(), fingerprint

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            self._forget_an_earlier_guard()
            served, p_values = self._current.served, list(self._recent.values())
        effect, p_value = drift_of(p_values, served.manifest["calibration_size"]) if p_values else (0.0, 1.0)
        lanes = [self.batcher.small, self.batcher.large] if self.batcher else []
        for name, meaning, value in [
            ("drift_texts", "The recent different texts that drift is measured on.", len(p_values)),
            ("drift_effect_size", "About the least share of them that has moved.", effect),
            ("drift_p_value", "The chance of that effect if nothing has moved.", p_value),
            (
                "drift_alarm",
                "1 if they are less familiar than the calibration texts.",
                p_value <= _DRIFT_LEVEL and effect >= _LEAST_DRIFT,
            ),
            (
                "waiting_tokens",
                "The estimated tokens that wait for an answer.",
                sum(lane.waiting_tokens for lane in lanes),
            ),
        ]:
            yield GaugeMetricFamily(f"guard_{name}", meaning, float(value))
        yield CounterMetricFamily("guard_reloads", "New guards that were taken.", self._current.reloads)
        yield CounterMetricFamily(
            "guard_reload_failures", "New guards that could not be loaded.", self._current.failures
        )
        yield InfoMetricFamily("guard", "The guard that answers.", {"fingerprint": served.fingerprint})
