"""The predictor that applications load, and its files. Later releases must read the format in `docs/paraphrase.md`."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import asdict, dataclass
from itertools import compress
from pathlib import Path
from threading import Lock
from typing import Any, NoReturn

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from lightning_ood.chunks import chunks_with_progress
from lightning_ood.encoders.devices import FREE_THE_GPU, find_device, if_out_of_memory
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError, unknown
from lightning_ood.forking import without_forks
from lightning_ood.paraphrase.formulas import METHODS, ROLES, SWITCH, Calibration, checked_c, needed_by, scores_of
from lightning_ood.paraphrase.models import Conditional, CrossEncoder, Joint, PretrainedPairModel
from lightning_ood.runs import saved
from lightning_ood.runs.hub import location
from lightning_ood.tables import Row, Table
from lightning_ood.tables.output import annotate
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
    """Tells whether two sentences mean the same, with the models of `lightning paraphrase fit`, in float32."""

    def __init__(self, models: Mapping[str, PretrainedPairModel], calibration: Calibration, device: str | None) -> None:
        """Call `Predictor.load` instead of this constructor."""
        self._placement = Placement(place := find_device(device))
        with if_out_of_memory(FREE_THE_GPU):
            self._models = {role: models[role].to(place).eval().requires_grad_(False) for role in ROLES}
        self._calibration = calibration
        self._lock = Lock()  # A tokenizer keeps its settings between calls.

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: str | None = None) -> "Predictor":
        """Open a predictor's folder, or that of a run. It needs no network, and runs no stored code."""
        return cls(*read_predictor(location(path)), device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained folder. A predictor that is there is replaced, or stays whole if this fails."""
        with self._lock:
            save_predictor(self._models, self._calibration, Path(path).expanduser())

    @property
    def c(self) -> float:
        """The loss per token below which an unfamiliar pair counts as a paraphrase."""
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
            with without_forks(), self._lock:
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

        uses_lambda = method in ("gap", "gapx")
        run("distribution", np.full(len(pairs), uses_lambda))
        unfamiliarity = self._calibration.unfamiliarity(values["distribution"])
        for role, rows in needed_by(method, unfamiliarity).items():
            run(role, rows)
        scores = scores_of(values, unfamiliarity, c)[method]
        judgements = []
        for row, (score, weight) in enumerate(zip(scores.tolist(), unfamiliarity.tolist(), strict=True)):
            branch = method if method != "gapx" else "classifier" if weight < SWITCH else "gap"
            details: dict[str, Any] = {"unfamiliarity": weight if uses_lambda else None, "truncated": bool(cut[row])}
            if np.isfinite([score, values["distribution"][row]]).all():
                judgements.append(Judgement(score=score, prediction=int(score > 0), branch=branch, **details))
            else:
                judgements.append(Judgement(reason="model_failure"))
        return judgements


def _checked_pair(pair: Any) -> tuple[Any, Any]:
    if isinstance(pair, str | bytes | Mapping) or not isinstance(pair, Sized) or len(pair) != 2:
        raise UserError(
            f"`pairs` takes a list with two texts for each pair, and {pair!r:.60} is not two. "
            "Write [(text1, text2)], or zip(firsts, seconds)."
        )
    first, second = pair  # type: ignore[misc]
    return first, second  # type: ignore[has-type]


_HEAD = "head.safetensors"
_CLASSES: dict[str, Any] = {
    "positive": Conditional,
    "negative": Conditional,
    "distribution": Joint,
    "classifier": CrossEncoder,
}

Models = Mapping[str, PretrainedPairModel]


def save_predictor(models: Models, calibration: Calibration, folder: Path) -> None:
    def fill(parts: Path) -> dict[str, Any]:
        for role, model in models.items():
            model.save_pretrained(parts / role)
        save_file(_head(models).state_dict(), parts / _HEAD)
        return {
            "calibration": asdict(calibration),
            "max_length": {role: model.max_length for role, model in models.items()},
            "tokenizers": {role: model.content["tokenizer"] for role, model in models.items()},
        }

    saved.write(folder, "predictor", fill)


def read_predictor(path: str | os.PathLike[str]) -> tuple[Models, Calibration]:
    def build(manifest: dict[str, Any], parts: Path) -> tuple[Models, Calibration]:
        models = {}
        for role, kind in _CLASSES.items():
            folder = (parts / role).resolve(strict=True)  # Anything but a folder would be looked for on the Hub.
            with torch.random.fork_rng(devices=[]):  # Loading draws weights for a new head.
                models[role] = kind(str(folder), manifest["max_length"][role], use_safetensors=True)
            models[role].check_as_saved(folder, manifest["tokenizers"][role], unused="pooler")
        _head(models).load_state_dict(load_file(parts / _HEAD))
        return models, Calibration(**manifest["calibration"])

    return saved.load(saved.find(path, "predictor"), "predictor", build)


def _head(models: Models) -> torch.nn.Module:
    return models["classifier"].get_submodule("head")


_FIELDS = {"score": float, "prediction": int, "unfamiliarity": float, "branch": str, "truncated": bool, "reason": str}


def score_table(predictor: Predictor, table: Table, second: str, output: str | None, **options: Any) -> Counter[str]:
    """Write each row with its judgement. Count the `rows`, those `truncated`, and each branch and reason."""

    def answer(rows: list[Row]) -> list[Judgement]:
        pairs: list[Any] = [(row.text, None if row.fault else table.text_in(row, second)[0]) for row in rows]
        judged = zip(rows, predictor.predict(pairs, **options), strict=True)
        return [Judgement(reason="unreadable") if row.fault else each for row, each in judged]

    predictor.predict([], **options)  # Refuses the settings before anything is written.
    checked = (row._replace(fault=row.fault or table.text_in(row, second)[1]) for row in table)
    counts: Counter[str] = Counter()
    for each in annotate(table, checked, output, _FIELDS, answer):
        counts.update({"rows": 1, "truncated": each.truncated, each.reason or each.branch: 1})
    return counts
