"""One vector for each text, from the encoder that a guard holds anyway."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from lightning_ood.chunks import chunks_with_progress
from lightning_ood.corpus.examples import checked_text
from lightning_ood.guard.scorer import Scorer


def embed(scorer: Scorer, texts: Iterable[str]) -> NDArray[np.float32]:
    """Return a row of length one for each text."""
    view, parts = scorer.embedding_view, []
    checked = [checked_text(text, f"texts[{row}]") for row, text in enumerate(texts)]
    for chunk in chunks_with_progress(checked or ["a"], "texts"):  # Without texts, one is encoded to learn the width.
        wholes = [scorer.readings(text).whole for text in chunk]
        features = scorer.features([part for whole in wholes for part in whole], [view])[view]
        parts.append(joined(features.split(list(map(len, wholes)))))
    return torch.cat(parts)[: len(checked)].numpy()


def joined(parts: Sequence[Tensor]) -> Tensor:
    """A long text is read in parts. Its vector is the mean direction of theirs."""
    return normalize(torch.stack([normalize(rows.float()).sum(0) for rows in parts]))
