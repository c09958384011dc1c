"""Class names as further training texts, where they mean something."""

import re
from collections.abc import Sequence

from torch import Tensor, zeros
from torch.nn.functional import normalize

_SAMPLE = 500  # How many names are tried.
_GENERIC = {"class", "label", "intent", "category", "cat", "topic", "cluster", "type", "group"}


def names_as_texts(classes: Sequence[str]) -> dict[int, str]:
    """Return each name as words, by the position of its class. A name that is only a code is left out.

    >>> names_as_texts(["CANCEL_ORDER", "cardArrival", "LABEL_2", "7", "b", "退款"])
    {0: 'cancel order', 1: 'card arrival', 5: '退款'}
    """
    texts = {}
    for position, name in enumerate(classes):
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_./:|+-]+", " ", name[:200]).lower().split()
        if any(word not in _GENERIC and re.search(r"[^\W\d]{3}|[^\x00-\x7f]", word) for word in words):
            texts[position] = " ".join(words)
    return texts


def names_fit_classes(names: Tensor, positions: Tensor, features: Tensor, labels: Tensor) -> bool:
    """Return whether the names' embeddings lie nearer to their own classes than to most others.

    That is not so for arbitrary words, such as team names, which would only make their like look familiar.
    """
    means = normalize(zeros(int(labels.max()) + 1, features.shape[1]).index_add_(0, labels, normalize(features)))
    step = len(names) // _SAMPLE + 1
    cosines, positions = normalize(names[::step]) @ means.T, positions[::step]
    farther = (cosines < cosines.gather(1, positions[:, None])).sum(1) / (len(means) - 1)
    return bool(farther.mean() >= 0.7)
