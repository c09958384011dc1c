"""Runs a guard that `lightning export` wrote. It needs onnxruntime and tokenizers, and not lightning_ood.

Every export has a copy of this file. `OnnxGuard(FOLDER).predict(texts)` answers as `Guard.predict` does.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

FORMAT = 1
MANIFEST, GRAPH, WEIGHTS = "export.json", "guard.onnx", "guard.onnx.data"
SAMPLE = "Isn't  Café 42 open? 注文"
OUTPUTS = ("p_value", "ood_score", "reason", "prediction", "confidence")  # The last two only with classes.

_CHUNK_TEXTS, _BATCH_TOKENS = 512, 1024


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


class _Reader:
    """One of the export's tokenizers, through the few calls that tokenizers has both before and since its version 1."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        rules = json.loads((folder / settings["file"]).read_bytes()) | {"padding": None}
        self._length, self._side = rules["truncation"]["max_length"], rules["truncation"]["direction"]
        self._kept = self._tokenizer(rules, self._length)
        self._one_more = self._tokenizer(rules, self._length + 1)
        self._special = len(self._kept.encode("").ids)
        if self._kept.encode(SAMPLE).ids != settings["sample"]:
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
        part = text[:limit] if self._side == "Right" else text[-limit:]
        ids = self._kept.encode(part).ids
        cut = len(text) > limit or len(ids) == self._length < len(self._one_more.encode(part).ids)
        return ids if len(ids) > self._special else [], cut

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
        session: Arguments of `onnxruntime.InferenceSession`, such as `sess_options`.
    """

    def __init__(self, folder: str | os.PathLike[str] = Path(__file__).parent, **session: Any) -> None:
        folder = Path(folder).expanduser()
        self.manifest = json.loads((folder / MANIFEST).read_bytes())
        if self.manifest["format"] > FORMAT:
            raise ValueError(f"{folder} is from a later release. Use the onnx_guard.py that lies in it.")
        for name in (GRAPH, WEIGHTS):
            if not (folder / name).is_file():
                raise FileNotFoundError(f"{folder / name} is missing. Copy the whole folder of the export.")
        self._readers = [_Reader(folder, settings) for settings in self.manifest["tokenizers"]]
        session.setdefault("providers", ["CPUExecutionProvider"])
        self._session = onnxruntime.InferenceSession(str(folder / GRAPH), **session)

    def predict(self, texts: Iterable[str | None], alpha: float | Real = 0.05) -> list[Verdict]:
        """A verdict for each text, in order. `alpha` is the share of familiar texts that may be rejected."""
        if (
            isinstance(texts, (str, bytes, Mapping))
            or not isinstance(texts, Iterable)
            or getattr(texts, "ndim", 1) != 1
        ):
            raise ValueError("`texts` takes a list or one column of texts. For a single one, write [text].")
        size = self.manifest["calibration_size"]
        if not isinstance(alpha, Real) or not 1 / (size + 1) <= float(alpha) < 1:
            raise ValueError(
                f"alpha is {alpha!r}. With {size} calibration texts, give a share from 1/{size + 1} to below 1."
            )
        given = texts.to_pylist() if hasattr(texts, "to_pylist") else list(texts)
        chunks = (given[start : start + _CHUNK_TEXTS] for start in range(0, len(given), _CHUNK_TEXTS))
        return [verdict for chunk in chunks for verdict in self._predict(chunk, float(alpha))]

    def _predict(self, texts: list[Any], alpha: float) -> list[Verdict]:
        verdicts = [Verdict(reason=self._fault(text)) for text in texts]
        ids, cut = {}, {}
        for row, text in enumerate(texts):
            if not verdicts[row].reason:
                tokens, cuts = zip(*(reader.read(str(text)) for reader in self._readers), strict=True)
                if all(tokens):
                    ids[row], cut[row] = tokens, any(cuts)
                else:
                    verdicts[row] = Verdict(reason="empty")
        for rows in _batches({row: max(map(len, tokens)) for row, tokens in ids.items()}):
            for row, values in zip(rows, self._run([ids[row] for row in rows]), strict=True):
                verdicts[row] = self._verdict(values, alpha, cut[row])
        return verdicts

    def _fault(self, text: Any) -> str | None:
        if not isinstance(text, str):
            missing = text is None or (isinstance(text, float) and math.isnan(text)) or type(text).__name__ == "NAType"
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

    def _run(self, batch: list[tuple[list[int], ...]]) -> list[dict[str, Any]]:
        inputs: dict[str, np.ndarray] = {}
        for reader, rows in zip(self._readers, zip(*batch, strict=True), strict=True):
            inputs |= reader.inputs(rows)
        names = OUTPUTS if self.manifest["classes"] else OUTPUTS[:-2]
        columns = [column.tolist() for column in self._session.run(list(names), inputs)]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

    def _verdict(self, values: dict[str, Any], alpha: float, truncated: bool) -> Verdict:
        if not all(map(math.isfinite, values.values())):
            return Verdict(reason="model_failure")
        accepted = bool(values["p_value"] > alpha)
        values["reason"] = None if accepted else self.manifest["reasons"][values["reason"]]
        if "prediction" in values:
            values["prediction"] = self.manifest["classes"][values["prediction"]]
        return Verdict(**values, accepted=accepted, truncated=truncated)


def _batches(lengths: dict[int, int]) -> Iterator[list[int]]:
    """Rows of like length, so that little of the work is padding."""
    rows = sorted(lengths, key=lambda row: -lengths[row])
    while rows:
        size = max(1, _BATCH_TOKENS // lengths[rows[0]])
        yield rows[:size]
        rows = rows[size:]
