"""The object that applications load."""

import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from threading import Lock
from typing import Any, NoReturn

import numpy as np

from lightning_ood.chunks import chunks_with_progress
from lightning_ood.encoders.devices import FREE_THE_GPU, find_device, if_out_of_memory
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError, unknown
from lightning_ood.paraphrase import storage
from lightning_ood.paraphrase.calibration import Calibration, checked_c
from lightning_ood.paraphrase.formulas import METHODS, ROLES, SWITCH, needed_by, scores_of
from lightning_ood.paraphrase.models import PretrainedPairModel
from lightning_ood.runs import saved
from lightning_ood.texts import Pair, fault_of


@dataclass(frozen=True, kw_only=True)
class Judgement:
    """A predictor's answer for one pair. A value that does not exist is None.

    Attributes:
        score: Higher for a paraphrase. It is no probability, and each branch has a scale of its own.
        prediction: 1 for a paraphrase, which is a score above 0, and otherwise 0.
        unfamiliarity: λ, from 0 to 1: the share of the source's pairs that are at least as familiar. Only `gap` and
            `gapx` compute it.
        branch: What gave the score: for `gapx`, `classifier` or `gap`, and otherwise the method.
        truncated: Whether a model read only a part of the pair.
        reason: Why the pair could not be scored: `empty`, `not_text`, `too_long`, `model_failure`, and in a file
            `unreadable`.
    """

    score: float | None = None
    prediction: int | None = None
    unfamiliarity: float | None = None
    branch: str | None = None
    truncated: bool = False
    reason: str | None = None


class Predictor:
    """The four models that `lightning paraphrase fit` trains, with λ and C. It computes in float32."""

    def __init__(self, models: Mapping[str, PretrainedPairModel], calibration: Calibration, device: str | None) -> None:
        """Use `load`."""
        self._placement = Placement(place := find_device(device))
        with if_out_of_memory(FREE_THE_GPU):
            self._models = {role: models[role].to(place).eval().requires_grad_(False) for role in ROLES}
        self._calibration = calibration
        self._lock = Lock()  # A tokenizer keeps its settings between calls.

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: str | None = None) -> "Predictor":
        """Open a predictor's folder, or that of a run. It needs no network, and runs no stored code."""
        return cls(*storage.read(saved.find(path, storage.KIND)), device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained folder. A predictor that is there is replaced, or stays whole if this fails."""
        with self._lock:
            storage.save(self._models, self._calibration, Path(path).expanduser())

    @property
    def c(self) -> float:
        """The loss a token below which an unfamiliar pair counts as a paraphrase."""
        return self._calibration.c

    def predict(self, pairs: Iterable[Pair], *, method: str = "gapx", c: float | None = None) -> list[Judgement]:
        """Judge each `(text1, text2)`, running only the models that its score needs.

        Args:
            method: `gapx`, `gap`, `oodp`, `idp` or `classifier`.
            c: In place of the predictor's own. A higher one finds more paraphrases among unfamiliar pairs.
        """
        if method not in METHODS:
            raise unknown("method", method, METHODS)
        c = self.c if c is None else checked_c(c)
        judgements = []
        for given in chunks_with_progress(pairs, "pairs"):
            chunk = list(map(_checked_pair, given))
            faults = [fault_of(first) or fault_of(second) for first, second in chunk]
            valid = [(str(a), str(b)) for (a, b), fault in zip(chunk, faults, strict=True) if not fault]
            with self._lock:
                judged = iter(self._judge(valid, method, c))
            judgements += [Judgement(reason=fault) if fault else next(judged) for fault in faults]
        return judgements

    def __repr__(self) -> str:
        return f"<Predictor: C = {self.c:.4g} ({self._calibration.c_from})>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A predictor cannot be pickled. Write it with save(), and call load() in each process.")

    def _judge(self, pairs: Sequence[Pair], method: str, c: float) -> list[Judgement]:
        values = {role: np.zeros(len(pairs)) for role in ROLES}
        cut = np.zeros(len(pairs), dtype=bool)

        def run(role: str, rows: Any) -> None:
            if chosen := list(compress(pairs, rows)):
                values[role][rows] = self._models[role].values(chosen, self._placement).numpy()
                cut[rows] |= self._models[role].truncated(chosen)

        weighs = method in ("gap", "gapx")
        run("distribution", np.full(len(pairs), weighs))
        unfamiliarity = self._calibration.unfamiliarity(values["distribution"])
        for role, rows in needed_by(method, unfamiliarity).items():
            run(role, rows)
        scores = scores_of(values, unfamiliarity, c)[method]
        return [
            Judgement(
                score=score,
                prediction=int(score > 0),
                unfamiliarity=weight if weighs else None,
                branch=method if method != "gapx" else "classifier" if weight < SWITCH else "gap",
                truncated=is_cut,
            )
            if np.isfinite([score, loss]).all()
            else Judgement(reason="model_failure")
            for score, weight, loss, is_cut in zip(
                scores.tolist(), unfamiliarity.tolist(), values["distribution"], cut.tolist(), strict=True
            )
        ]


def _checked_pair(pair: Any) -> tuple[Any, Any]:
    if isinstance(pair, str | bytes | Mapping) or not isinstance(pair, Sized) or len(pair) != 2:
        raise UserError(
            f"`pairs` takes a list with two texts for each pair, and {pair!r:.60} is not two. "
            "Write [(text1, text2)], or zip(firsts, seconds)."
        )
    first, second = pair  # type: ignore[misc]
    return first, second  # type: ignore[has-type]
