"""Runs a guard that `lightning export` wrote. It needs onnxruntime and tokenizers, and not lightning_ood.

Every export has a copy of this file. `OnnxGuard(FOLDER).predict(texts)` answers as `Guard.predict` does.
"""

from __future__ import annotations

import json
import math
import os
import runpy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or onnxruntime reports to Microsoft, from its import on.

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

if os.environ["ORT_DISABLE_TELEMETRY"] == "1":
    onnxruntime.disable_telemetry_events()  # For a program that has imported onnxruntime before this file.

FORMAT, _WORDING = 2, 1  # The latest that this file reads. The second is `wording.VERSION`.
MANIFEST, GRAPH, WEIGHTS = "export.json", "guard.onnx", "guard.onnx.data"
SAMPLE = "Isn't  Café 42 open? 注文"
OUTPUTS = (
    "p_value",
    "ood_score",
    "reason",
    "prediction",
    "confidence",
    "probabilities",
)  # The last three with classes.
NGRAMS = "ngrams"  # An input of a guard that has a `reader`.

_CHUNK_TEXTS, _BATCH_TOKENS = 512, 256
_MOST_THREADS = 8  # By default. A container often sees far more cores than it may use.


if __name__.startswith("lightning_ood."):
    from lightning_ood import wording
elif (_beside := Path(__file__).with_name("wording.py")).is_file():
    wording = SimpleNamespace(**runpy.run_path(str(_beside)))  # type: ignore[assignment]


@dataclass(frozen=True)
class Candidate:
    label: Any
    probability: float


@dataclass(frozen=True)
class Verdict:
    """The answer for one text. A value that does not exist is None."""

    prediction: Any = None
    confidence: float | None = None
    ood_score: float | None = None
    p_value: float | None = None
    accepted: bool = False
    reason: str | None = None
    truncated: bool = False
    candidates: list[Candidate] | None = None


class _Reader:
    """One of the export's tokenizers, through the few calls that tokenizers has both before and since its version 1."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        rules = json.loads((folder / settings["file"]).read_bytes()) | {"padding": None}
        self._length, self._side = rules["truncation"]["max_length"], rules["truncation"]["direction"]
        self._kept = self._tokenizer(rules, self._length)
        self._one_more = self._tokenizer(rules, self._length + 1)
        self._prompt = settings.get("prompt", "")
        self._ids_of_no_text = self._kept.encode(self._prompt).ids
        if self._kept.encode(self._prompt + SAMPLE).ids != settings["sample"]:
            raise ValueError(
                f"This version of tokenizers reads {settings['file']} in another way. Install {settings['made_with']}."
            )

    @staticmethod
    def _tokenizer(rules: dict[str, Any], length: int) -> Any:
        made = Tokenizer.from_str(json.dumps(rules | {"truncation": rules["truncation"] | {"max_length": length}}))
        return made.compile() if hasattr(made, "compile") else made

    def read(self, text: str) -> tuple[list[int], bool]:
        """The ids, or none if there is nothing to read; and whether the text was cut."""
        limit = self.settings["max_characters"]
        part = self._prompt + (text[:limit] if self._side == "Right" else text[-limit:])
        ids = self._kept.encode(part).ids
        cut = len(text) > limit or len(ids) == self._length < len(self._one_more.encode(part).ids)
        return [] if ids == self._ids_of_no_text else ids, cut

    def inputs(self, rows: Sequence[list[int]]) -> dict[str, np.ndarray]:
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, self.settings["pad_id"], dtype=np.int64)
        ids[mask] = np.concatenate(rows)
        return dict(zip(self.settings["inputs"], (ids, mask.astype(np.int64)), strict=True))


class OnnxGuard:
    """Threads can share it.

    Args:
        folder: The export: by default the folder of this file.
        threads: The cores to compute on: by default all, up to 8.
        session: Arguments of `onnxruntime.InferenceSession`, such as `sess_options`. They overrule `threads`.
    """

    def __init__(
        self, folder: str | os.PathLike[str] = Path(__file__).parent, *, threads: int | None = None, **session: Any
    ) -> None:
        folder = Path(folder).expanduser()
        self.manifest = json.loads((folder / MANIFEST).read_bytes())
        if self.manifest["format"] > FORMAT or self.manifest.get("wording", 1) > _WORDING:
            raise ValueError(f"{folder} is from a later release. Use the onnx_guard.py that lies in it.")
        for name in (GRAPH, WEIGHTS):
            if not (folder / name).is_file():
                raise FileNotFoundError(f"{folder / name} is missing. Copy the whole folder of the export.")
        self._readers = [_Reader(folder, settings) for settings in self.manifest["tokenizers"]]
        reader = self.manifest.get("reader")
        self._wording = reader and reader | {"boilerplate": set(reader["boilerplate"])}
        self._clearly_familiar = self.manifest.get("clearly_familiar")
        has_settings = bool(session)  # With the caller's own settings there is one session, just as they say.
        session.setdefault("providers", ["CPUExecutionProvider"])
        self._threads = 1 if has_settings else threads or min(_usable_cores(), _MOST_THREADS)
        opened = partial(onnxruntime.InferenceSession, str(folder / GRAPH), **session)
        # One batch runs on all cores. Several are quicker side by side, each on one core, in a session of its own.
        self._session = opened() if has_settings else opened(_on_cores(self._threads))
        self._narrow_session = opened(_on_cores(1)) if self._threads > 1 else self._session

    def predict(
        self, texts: Iterable[str | None], alpha: float | Real | None = None, *, top_k: int = 0
    ) -> list[Verdict]:
        """Return a verdict for each text, in order.

        Args:
            alpha: The share of familiar texts that may be rejected: by default the guard's own.
            top_k: How many of the likeliest labels to add, as `candidates`.
        """
        if any(hasattr(type(texts), name) for name in ("columns", "column_names", "schema")):
            raise ValueError(f'`texts` takes a list or one column, not a whole {type(texts).__name__}: frame["NAME"].')
        if (
            isinstance(texts, (str, bytes, Mapping))
            or not isinstance(texts, Iterable)
            or getattr(texts, "ndim", 1) != 1
        ):
            raise ValueError("`texts` takes a list or one column of texts. For a single one, write [text].")
        size = self.manifest["calibration_size"]
        if not isinstance(top_k, Integral) or top_k < 0:
            raise ValueError(f"top_k is {top_k!r}. Give a whole number, such as 3.")
        if top_k and (not self.manifest["classes"] or self.manifest["format"] < 2):
            raise ValueError("This export has no probabilities. Leave out top_k, or export a guard with classes again.")
        if alpha is None:
            alpha = self.manifest.get("alpha", max(0.05, 1 / (size + 1)))
        if not isinstance(alpha, Real) or not 1 / (size + 1) <= float(alpha) < 1:
            raise ValueError(
                f"alpha is {alpha!r}. With {size} calibration texts, give a share from 1/{size + 1} to below 1."
            )
        given = texts.to_pylist() if hasattr(texts, "to_pylist") else list(texts)
        chunks = (given[start : start + _CHUNK_TEXTS] for start in range(0, len(given), _CHUNK_TEXTS))
        return [verdict for chunk in chunks for verdict in self._predict(chunk, float(alpha), int(top_k))]

    def _predict(self, texts: list[Any], alpha: float, top_k: int) -> list[Verdict]:
        """A text's verdict is that of its most familiar reading. Its sentences count if the whole leaves doubt."""
        faults, scored, verdicts = list(map(self._fault, texts)), dict[str, Verdict](), []
        read = [
            ([], [], False) if fault else self._readings(str(text)) for text, fault in zip(texts, faults, strict=True)
        ]

        def score(readings: list[list[str]]) -> None:
            if new := [*dict.fromkeys(text for own in readings for text in own if text not in scored)]:
                scored.update(zip(new, self._score(new, alpha, top_k), strict=True))

        def unfamiliarity(reading: str) -> float:
            return math.inf if (value := scored[reading].ood_score) is None else value

        score([whole for whole, _, _ in read])
        counted = [
            whole + sentences if sentences and self._clearly_familiar < min(map(unfamiliarity, whole)) <= 0 else whole
            for whole, sentences, _ in read
        ]
        score(counted)
        for fault, readings, (_, _, cut) in zip(faults, counted, read, strict=True):
            best = scored[min(readings, key=unfamiliarity)] if readings else Verdict(reason=fault)
            cut = best.ood_score is not None and (cut or any(scored[text].truncated for text in readings))
            verdicts.append(replace(best, truncated=True) if cut else best)
        return verdicts

    def _readings(self, text: str) -> tuple[list[str], list[str], bool]:
        return wording.read(text, **self._wording) if self._wording else ([text], [], False)

    def _score(self, texts: list[str], alpha: float, top_k: int) -> list[Verdict]:
        verdicts = [Verdict(reason="empty")] * len(texts)
        ids, cut = {}, {}
        for row, text in enumerate(texts):
            tokens, cuts = zip(*(reader.read(text) for reader in self._readers), strict=True)
            if all(tokens):
                ids[row], cut[row] = tokens, any(cuts)
        names = OUTPUTS[: (6 if top_k else 5) if self.manifest["classes"] else 3]
        batches = list(_batches({row: max(map(len, tokens)) for row, tokens in ids.items()}))
        inputs = [self._inputs([texts[row] for row in rows], [ids[row] for row in rows]) for rows in batches]
        for rows, columns in zip(batches, self._run(inputs, list(names)), strict=True):
            for row, values in zip(rows, zip(*(column.tolist() for column in columns), strict=True), strict=True):
                verdicts[row] = self._verdict(dict(zip(names, values, strict=True)), alpha, top_k, cut[row])
        return verdicts

    def _features(self, text: str, names: Sequence[str]) -> list[np.ndarray]:
        """Return those outputs for one reading, or none if it is empty. `lightning export` calibrates with them."""
        tokens = tuple(reader.read(text)[0] for reader in self._readers)
        return self._run([self._inputs([text], [tokens])], list(names))[0] if all(tokens) else []

    def _fault(self, text: Any) -> str | None:
        if not isinstance(text, str):
            is_nan = isinstance(text, float) and math.isnan(text)
            missing = text is None or is_nan or type(text).__name__ in ("NAType", "NaTType")
            return "empty" if missing else "not_text"
        if not text or text.isspace():
            return "empty"
        if len(text) > self.manifest["too_long"]:
            return "too_long"
        try:
            text.encode()
        except UnicodeError:
            return "not_text"
        return None

    def _run(self, batches: list[dict[str, np.ndarray]], names: list[str]) -> list[list[np.ndarray]]:
        if self._threads > 1 and len(batches) >= min(self._threads, 3):
            # New threads have the caller's priority. Python refuses them once the main thread has ended.
            with suppress(RuntimeError), ThreadPoolExecutor(self._threads) as pool:
                return list(pool.map(partial(self._narrow_session.run, names), batches))
        return [self._session.run(names, inputs) for inputs in batches]

    def _inputs(self, texts: list[str], batch: list[tuple[list[int], ...]]) -> dict[str, np.ndarray]:
        inputs = {NGRAMS: wording.ngram_features(texts)} if self._wording else {}
        for reader, rows in zip(self._readers, zip(*batch, strict=True), strict=True):
            inputs |= reader.inputs(rows)
        return inputs

    def _verdict(self, values: dict[str, Any], alpha: float, top_k: int, truncated: bool) -> Verdict:
        probabilities = values.pop("probabilities", None)
        if not all(map(math.isfinite, values.values())):
            return Verdict(reason="model_failure")
        if probabilities:
            ranked = sorted(zip(self.manifest["classes"], probabilities, strict=True), key=lambda each: -each[1])
            values["candidates"] = [Candidate(*each) for each in ranked[:top_k]]
        accepted = bool(values["p_value"] > alpha)
        values["reason"] = None if accepted else self.manifest["reasons"][values["reason"]]
        if "prediction" in values:
            values["prediction"] = self.manifest["classes"][values["prediction"]]
        return Verdict(**values, accepted=accepted, truncated=truncated)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _on_cores(count: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = count
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle threads leave the cores to others.
    return options


def _batches(lengths: dict[int, int]) -> Iterator[list[int]]:
    """Rows of like length, so that little of the work is padding."""
    rows = sorted(lengths, key=lambda row: -lengths[row])
    while rows:
        size = max(1, _BATCH_TOKENS // lengths[rows[0]])
        yield rows[:size]
        rows = rows[size:]
