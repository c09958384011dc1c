"""The predictor that applications load."""

import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import compress
from pathlib import Path
from threading import Lock
from typing import Any, NoReturn

import numpy as np

from lightning_ood.chunks import chunks_with_progress
from lightning_ood.corpus.pair_labels import pair_label
from lightning_ood.encoders.devices import FREE_THE_GPU, find_device, if_out_of_memory
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.forking import without_forks
from lightning_ood.paraphrase.deciding import BLEND, FEWEST_PAIRS, checked_share
from lightning_ood.paraphrase.formulas import ROLES, needed_by
from lightning_ood.paraphrase.judging import Judge, Judgement, Measured, joined, rule_for
from lightning_ood.paraphrase.storage import PredictorState, read_predictor, save_predictor
from lightning_ood.runs.hub import location
from lightning_ood.texts import Pair, as_column, fault_of, is_frame


class Predictor:
    """Tells whether two sentences mean the same, with the models of `lightning paraphrase fit`, in float32."""

    def __init__(self, state: PredictorState, device: str | None) -> None:
        """Call `Predictor.load` instead of this constructor."""
        self._placement = Placement(place := find_device(device))
        with if_out_of_memory(FREE_THE_GPU):
            for model in state.models.values():
                model.to(place).eval().requires_grad_(False)
        self._state = state
        self._lock = Lock()  # A tokenizer keeps its settings between calls.

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: str | None = None) -> "Predictor":
        """Open a predictor's folder, or that of a run. It needs no network, and runs no stored code."""
        return cls(read_predictor(location(path)), device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained folder. A predictor that is there is replaced, or stays whole if this fails."""
        with self._lock:
            save_predictor(self._state, Path(path).expanduser())

    @property
    def c(self) -> float:
        """The loss per token below which an unfamiliar pair counts as a paraphrase."""
        return self._state.calibration.c

    def predict(
        self, pairs: Iterable[Pair], *, method: str | None = None, c: float | None = None, share: float | None = None
    ) -> list[Judgement]:
        """Judge each `(text1, text2)`, running only the models that its score needs.

        Args:
            method: The paper's `gapx`, `gap`, `oodp`, `idp` or `classifier`, or `blend`, which adapts to the pairs that
                it is given. The default is `blend`, or `classifier` for fewer than 20 pairs unless the predictor is
                calibrated. If you gave C, here or in training, it is `gapx`.
            c: For the paper's methods, in place of the predictor's own. A higher one finds more paraphrases.
            share: The expected share of paraphrases among these pairs, from which the threshold follows.
        """
        judge = Judge(self._state, method, c, share)
        if isinstance(pairs, Sized):  # For a few pairs, it spares the passes that only the blend needs.
            judge.expect(len(pairs))
        chunks = ((None, self._measure(chunk, judge)) for chunk in chunks_with_progress(_rows(pairs), "pairs"))
        return [each for _, judgements in judge.judge(chunks) for each in judgements]

    def calibrate(
        self, pairs: Iterable[Pair], labels: Iterable[Any] | None = None, *, share: float | None = None
    ) -> "Predictor":
        """Return a predictor with the same models, and a stored rule for pairs like these, even single ones.

        Args:
            pairs: A random sample of the pairs that will be judged: at least 20, and better a few hundred.
            labels: For each, 1 for a paraphrase, 0 for another pair, or None if unknown. About 50 labels are enough.
            share: The expected share of paraphrases. By default it is that of the labels, or else it is estimated.
        """
        share, pairs = None if share is None else checked_share(share), list(_rows(pairs))
        given = [None] * len(pairs) if labels is None else list(as_column(labels, "labels"))
        if len(given) != len(pairs):
            raise UserError(f"There are {len(pairs)} pairs and {len(given)} labels. Give one for each pair, or None.")
        known = np.array([pair_label(label, f"labels[{row}]") for row, label in enumerate(given)], float)
        if len(set(known[~np.isnan(known)])) == 1:
            raise UserError("The labelled pairs have one label. Give both paraphrases (1) and other pairs (0).")
        judge = Judge(replace(self._state, rule=None), BLEND, None, share)
        parts = [self._measure(chunk, judge) for chunk in chunks_with_progress(pairs, "pairs")]
        known = known[[not fault for part in parts for fault in part.faults]]
        if len(known) < FEWEST_PAIRS:
            raise UserError(f"Only {len(known)} pair(s) can be scored. Give at least {FEWEST_PAIRS}, labelled or not.")
        rule = rule_for(
            self._state, joined([part.values for part in parts]), share, None if np.isnan(known).all() else known
        )
        other = object.__new__(type(self))
        vars(other).update(vars(self), _state=replace(self._state, rule=rule))  # It shares the lock with the models.
        return other

    def __repr__(self) -> str:
        rule = f", calibrated on {self._state.rule.pairs} pairs" if self._state.rule else ""
        return f"<Predictor: C = {self.c:.4g} ({self._state.calibration.c_from}){rule}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A predictor cannot be pickled. Write it with save(), and call load() in each process.")

    def _measure(self, given: Sequence[Any], judge: Judge) -> Measured:
        """Run the models whose values `judge` needs. The others' stay 0."""
        chunk = list(map(_checked_pair, given))
        faults = [fault_of(first) or fault_of(second) for first, second in chunk]
        pairs = [(str(a), str(b)) for (a, b), fault in zip(chunk, faults, strict=True) if not fault]
        values, cut = {role: np.zeros(len(pairs)) for role in ROLES}, np.zeros(len(pairs), dtype=bool)

        def run(role: str, rows: Any) -> None:
            if chosen := list(compress(pairs, rows)):
                values[role][rows] = self._state.models[role].values(chosen, self._placement).numpy()
                cut[rows] |= self._state.models[role].truncated(chosen)

        with without_forks(), self._lock:
            run("distribution", np.full(len(pairs), judge.uses_lambda))
            needed = needed_by(judge.method, self._state.calibration.unfamiliarity(values["distribution"]))
            for role, rows in needed.items():
                run(role, rows | (judge.method == BLEND))
        finite = np.isfinite(sum(values.values(), np.zeros(len(pairs))))
        failed = iter(~finite)
        faults = [fault or ("model_failure" if next(failed) else None) for fault in faults]
        return Measured(faults, {role: column[finite] for role, column in values.items()}, cut[finite])


def _rows(pairs: Any) -> Iterable[Any]:
    if is_frame(pairs):
        raise UserError(
            f'`pairs` takes a list, not a whole {type(pairs).__name__}: zip(frame["text1"], frame["text2"]).'
        )
    return pairs


def _checked_pair(pair: Any) -> tuple[Any, Any]:
    if isinstance(pair, str | bytes | Mapping) or not isinstance(pair, Sized) or len(pair) != 2:
        raise UserError(
            f"`pairs` takes a list with two texts for each pair, and {pair!r:.60} is not two. "
            "Write [(text1, text2)], or zip(firsts, seconds)."
        )
    first, second = pair  # type: ignore[misc]
    return first, second  # type: ignore[has-type]
