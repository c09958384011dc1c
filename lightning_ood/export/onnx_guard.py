"""Runs a guard that `lightning export` wrote. It needs onnxruntime and tokenizers, and not lightning_ood.

Every export has a copy of this file. `OnnxGuard(FOLDER).predict(texts)` answers as `Guard.predict` does.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

FORMAT = 1
MANIFEST, GRAPH = "export.json", "guard.onnx"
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
        self._tokenizers = [Tokenizer.from_file(str(folder / each["file"])) for each in self.manifest["tokenizers"]]
        for tokenizer in self._tokenizers:
            tokenizer.no_padding()  # Texts are sorted by length first.
        session.setdefault("providers", ["CPUExecutionProvider"])
        self._session = onnxruntime.InferenceSession(str(folder / GRAPH), **session)

    def predict(self, texts: Iterable[str | None], alpha: float = 0.05) -> list[Verdict]:
        """A verdict for each text, in order. `alpha` is the share of familiar texts that may be rejected."""
        if isinstance(texts, (str, bytes, Mapping)) or getattr(texts, "ndim", 1) != 1:
            raise ValueError("`texts` takes a list or one column of texts. For a single one, write [text].")
        size = self.manifest["calibration_size"]
        if not 1 / (size + 1) <= alpha < 1:
            raise ValueError(
                f"alpha is {alpha!r}. With {size} calibration texts, give a share from 1/{size + 1} to below 1."
            )
        given = texts.to_pylist() if hasattr(texts, "to_pylist") else list(texts)
        chunks = (given[start : start + _CHUNK_TEXTS] for start in range(0, len(given), _CHUNK_TEXTS))
        return [verdict for chunk in chunks for verdict in self._predict(chunk, alpha)]

    def _predict(self, texts: list[Any], alpha: float) -> list[Verdict]:
        verdicts = [Verdict(reason=self._fault(text)) for text in texts]
        ids, cut = {}, {}
        for row, text in enumerate(texts):
            if not verdicts[row].reason:
                tokens, cut[row] = self._tokenize(str(text))
                if tokens:
                    ids[row] = tokens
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

    def _tokenize(self, text: str) -> tuple[list[list[int]], bool]:
        """The ids for each tokenizer, or none if one finds nothing to read; and whether the text was cut."""
        ids, cut = [], False
        for tokenizer, settings in zip(self._tokenizers, self.manifest["tokenizers"], strict=True):
            limit = settings["max_characters"]
            encoded = tokenizer.encode(text[:limit] if settings["cut_at"] == "right" else text[-limit:])
            if len(encoded) <= tokenizer.num_special_tokens_to_add(False):
                return [], False
            ids.append(encoded.ids)
            cut = cut or bool(encoded.overflowing) or len(text) > limit
        return ids, cut

    def _run(self, batch: list[list[list[int]]]) -> list[dict[str, Any]]:
        inputs: dict[str, np.ndarray] = {}
        for settings, rows in zip(self.manifest["tokenizers"], zip(*batch, strict=True), strict=True):
            lengths = np.array([len(row) for row in rows])
            mask = np.arange(lengths.max()) < lengths[:, None]
            ids = np.full(mask.shape, settings["pad_id"], dtype=np.int64)
            ids[mask] = np.concatenate(rows)
            inputs.update(zip(settings["inputs"], (ids, mask.astype(np.int64)), strict=True))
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
