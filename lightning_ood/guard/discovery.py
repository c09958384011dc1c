"""Finding the topics among the texts of a log that a guard rejects or doubts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_ood.chunks import chunks_with_progress
from lightning_ood.corpus.sampling import shuffled
from lightning_ood.corpus.splits import Label
from lightning_ood.guard.building import GuardState
from lightning_ood.guard.embedding import joined
from lightning_ood.guard.scorer import Extras
from lightning_ood.scoring.views import Features
from lightning_ood.texts import copy_key, fault_of

DOUBTFUL_P_VALUE, DOUBTFUL_CONFIDENCE = 0.15, 0.5
_MOST_CLUSTERED = 6000  # Clustering takes memory with the square of this. Further texts join the groups that it finds.
_WIDTH_LIMITS = 0.3, 0.6  # Of a group's width, as a share of the mean distance between any two texts.
_EXAMPLES, _KEYWORDS, _TEXTS_FOR_KEYWORDS = 3, 5, 200
# Up to two Chinese or Japanese characters, or else a run of anything but spaces, digits, punctuation and emoji.
_WORD = r"[\u3040-\u30ff\u4e00-\u9fff]{1,2}|[^\0-@\[-`{-¿،؟।\u2000-\u9fff\uff00-\U0010ffff]{2,30}"
_NOT_STOP_WORDS = {"amount", "back", "bill", "call", "find", "interest", "move", "name", "show", "system", "top"}


@dataclass(frozen=True)
class Group:
    """Texts of a log that ask for much the same thing.

    Attributes:
        rows: Their positions in the log, the most typical first. Copies are included.
        examples: The most typical texts.
        keywords: The words that set them apart from the other groups.
        nearest_class: The label that the guard most often predicts for them, or None if it only detects.
        size: The number of rows.
        rejected: How many of them the guard rejects. It accepts the others, with some doubt.
    """

    rows: list[int] = field(repr=False)
    examples: list[str]
    keywords: list[str]
    nearest_class: Label | None
    size: int
    rejected: int


class Doubtful(NamedTuple):
    """One text that was rejected or is doubted, with the `rows` of all its copies."""

    text: str
    rows: list[int]
    prediction: Label | None
    accepted: bool


class Discovery(NamedTuple):
    """The `groups`, largest first, found among the `rows` of a log.

    Attributes:
        members: For each group, the positions in `doubtful` of its texts, the most typical first.
        vectors: One for each of `doubtful`.
    """

    groups: list[Group]
    members: list[list[int]]
    doubtful: list[Doubtful]
    vectors: Tensor
    rows: int


def discover(state: GuardState, texts: Iterable[Any], alpha: float) -> Discovery:
    doubtful, vectors, rows = _doubtful_texts(state, texts, alpha)
    if not doubtful:
        return Discovery([], [], [], vectors, rows)
    clusters = _clusters(state, vectors, [copy_key(each.text) for each in doubtful])
    sizes = [sum(len(doubtful[at].rows) for at in own) for own in clusters]
    members = [
        _typical_first(clusters[at], vectors, doubtful)
        for at in np.argsort(-np.array(sizes), kind="stable")
        if sizes[at] > 1
    ]
    keywords = _keywords([[doubtful[at].text for at in own[:_TEXTS_FOR_KEYWORDS]] for own in members])
    groups = [_group([doubtful[at] for at in own], words) for own, words in zip(members, keywords, strict=True)]
    return Discovery(groups, members, doubtful, vectors, rows)


def _doubtful_texts(state: GuardState, texts: Iterable[Any], alpha: float) -> tuple[list[Doubtful], Tensor, int]:
    """Score each different text once. Only the doubtful ones are kept, with their vectors in 16 bits."""
    scorer, view = state.scorer, state.scorer.embedding_view
    doubtful, vectors, count = list[Doubtful](), list[Tensor](), 0
    rows_of: dict[int, list[int] | None] = {}  # None for a text that is not doubtful.
    features: dict[str, Tensor] = {}

    def collect(readings: Sequence[str], found: Features) -> None:
        features.update(zip(readings, found[view], strict=True))

    for chunk in chunks_with_progress(texts, "texts"):
        new = {}
        for row, text in enumerate(chunk, count):
            if not fault_of(text):
                if (key := copy_key(text)) not in rows_of and not state.knows(text):
                    new[key], rows_of[key] = str(text), []
                if (rows := rows_of.setdefault(key, None)) is not None:
                    rows.append(row)
        count, kept = count + len(chunk), []
        features.clear()
        for (key, text), verdict in zip(new.items(), scorer.score(new.values(), Extras(collect=collect)), strict=True):
            p_value = 1.0 if verdict.ood_score is None else float(state.calibration.p_values(verdict.ood_score))
            unsure = p_value <= max(alpha, DOUBTFUL_P_VALUE) or (verdict.confidence or 1) < DOUBTFUL_CONFIDENCE
            if unsure and (parts := [features[part] for part in scorer.readings(text).whole if part in features]):
                doubtful.append(Doubtful(text, rows_of[key] or [], verdict.prediction, p_value > alpha))
                kept.append(torch.stack(parts))
            else:
                rows_of[key] = None
        if kept:
            vectors.append(joined(kept).half())
    return doubtful, torch.cat(vectors) if vectors else torch.empty(0), count


def _clusters(state: GuardState, vectors: Tensor, keys: list[int]) -> list[list[int]]:
    """Average linkage on a sample. Each further text joins the cluster that it is nearest to on average, if near."""
    from sklearn.cluster import AgglomerativeClustering

    if len(vectors) == 1:
        return [[0]]
    order = torch.tensor(keys).argsort()  # By hash, so that the order of the log changes nothing.
    sample, labels = vectors[order[:_MOST_CLUSTERED]].float(), torch.empty(len(vectors), dtype=torch.long)
    width = _group_width(state, sample)
    clustering = AgglomerativeClustering(None, metric="precomputed", linkage="average", distance_threshold=width)
    own = torch.from_numpy(clustering.fit_predict((1 - sample @ sample.T).clamp_min(0).numpy())).long()
    labels[order[:_MOST_CLUSTERED]] = own
    means = torch.zeros(int(own.max()) + 1, sample.shape[1]).index_add_(0, own, sample) / own.bincount()[:, None]
    for part in order[_MOST_CLUSTERED:].split(1024):
        cosines, nearest = (vectors[part].float() @ means.T).max(1)
        labels[part] = nearest.where(1 - cosines < width, len(means) + part)  # Or else a cluster of its own.
    clusters = defaultdict(list)
    for row, label in zip(order.tolist(), labels[order].tolist(), strict=True):
        clusters[label].append(row)
    return list(clusters.values())


def _group_width(state: GuardState, sample: Tensor) -> float:
    """A group may be as wide as the guard's median class, measured as the mean cosine distance between two texts."""
    known = state.data.splits.get("validation")
    features = known.features.get(state.scorer.embedding_view) if known else None
    if not known or features is None or known.labels is None or len(known.labels.unique()) < 2:
        return max(1e-3, float(np.mean(_WIDTH_LIMITS)) * _mean_distance(sample))
    features = normalize(features.float())
    widths = [_mean_distance(own) for label in known.labels.unique() if len(own := features[known.labels == label]) > 1]
    low, high = (share * _mean_distance(features) for share in _WIDTH_LIMITS)
    return max(1e-3, float(np.clip(np.median(widths or [high]), low, high)))


def _mean_distance(unit_rows: Tensor) -> float:
    count = len(unit_rows)
    return 1 - (float(unit_rows.sum(0).square().sum()) - count) / (count * (count - 1))


def _typical_first(cluster: list[int], vectors: Tensor, doubtful: list[Doubtful]) -> list[int]:
    if len(cluster) == 1:
        return cluster
    own, copies = vectors[cluster].float(), torch.tensor([float(len(doubtful[at].rows)) for at in cluster])
    return [cluster[at] for at in (own @ (copies @ own)).argsort(descending=True, stable=True)]


def _keywords(groups: list[list[str]]) -> list[list[str]]:
    """Rank a group's words by how many of its texts have them, times how rare they are in the other groups."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer

    words_of = CountVectorizer(
        stop_words=list(ENGLISH_STOP_WORDS - _NOT_STOP_WORDS), token_pattern=_WORD
    ).build_analyzer()
    counts = [Counter(word for text in own for word in dict.fromkeys(words_of(text[:1000]))) for own in groups]
    spread = Counter(word for own in counts for word in own)
    return [
        sorted(
            (word for word, count in own.items() if count >= min(2, len(texts))),
            key=lambda word: -own[word] * np.log(1 + len(groups) / spread[word]),
        )[:_KEYWORDS]
        for own, texts in zip(counts, groups, strict=True)
    ]


def _group(members: list[Doubtful], keywords: list[str]) -> Group:
    rows = [row for each in members for row in each.rows]
    [(nearest, _)] = Counter(each.prediction for each in members for _ in each.rows).most_common(1)
    rejected = sum(len(each.rows) for each in members if not each.accepted)
    return Group(rows, [each.text for each in members[:_EXAMPLES]], keywords, nearest, len(rows), rejected)


def known_vectors(state: GuardState, most: int) -> Tensor | None:
    """Return the vectors of a sample of the guard's training texts, if it keeps them."""
    train = state.data.splits.get("train")
    if not train or (features := train.features.get(state.scorer.embedding_view)) is None:
        return None
    rows = [row for row in range(len(train)) if train.labels is None or train.labels[row] >= 0]
    return normalize(features[shuffled(rows)[:most]].float())
