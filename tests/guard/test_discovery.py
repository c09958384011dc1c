"""`Guard.discover` and `Guard.embed`."""

import random
from itertools import product

import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist
from sklearn.preprocessing import normalize

from lightning_ood.errors import UserError
from lightning_ood.guard import discovery
from lightning_ood.wording import ngram_features
from tests.plain import mean_states
from tests.tiny import LABELS, TEST, TEXTS

ENDINGS = [
    "now",
    "today",
    "soon",
    "again",
    "tonight",
    "tomorrow",
    "quickly",
    "first",
    "later",
    "please",
    "here",
    "online",
]
PIZZA, VIOLIN = (
    [f"{start} {end}" for end in ENDINGS] for start in ("bake pepperoni pizza", "vivaldi violin pizzicato arpeggio")
)
LOG = [*TEST, *PIZZA, *VIOLIN[:8], "", None, *["zzz qqq"] * 5, "xylophone", *TEXTS[:20]]


@pytest.mark.parametrize("most_clustered", [6000, 40])
def test_topics_come_largest_first_whatever_the_order(quick_guard, monkeypatch, most_clustered):
    monkeypatch.setattr(discovery, "_MOST_CLUSTERED", most_clustered)
    for log in (LOG, random.Random(0).sample(LOG, len(LOG))):
        pizza, violin, copies = quick_guard.discover(iter(log))
        found = [sorted(log[row] for row in group.rows) for group in (pizza, violin, copies)]
        assert found == [sorted(PIZZA), sorted(VIOLIN[:8]), ["zzz qqq"] * 5]
        assert (pizza.size, pizza.rejected, set(pizza.keywords)) == (12, 12, {"bake", "pepperoni", "pizza"})
        assert set(violin.examples) < set(VIOLIN) and copies.examples == ["zzz qqq"]
        assert copies.nearest_class == quick_guard.predict(["zzz qqq"])[0].prediction


def test_groups_are_scipys_clusters_of_the_doubted_texts(quick_guard):
    words = [("tune", "polish", "photograph"), ("a violin", "a harpsichord", "an ox"), ("now", "in Kyoto", "quietly")]
    texts = [*TEST, *map(" ".join, product(*words))]
    verdicts = quick_guard.predict(texts)
    doubted = np.flatnonzero([each.p_value <= 0.15 or each.confidence < 0.5 for each in verdicts])

    known, labels = quick_guard.embed(TEXTS), np.array(LABELS)
    within_classes = [pdist(known[labels == label], "cosine").mean() for label in set(LABELS)]
    between_any = pdist(known, "cosine").mean()
    width = np.clip(np.median(within_classes), 0.3 * between_any, 0.6 * between_any)
    tree = linkage(quick_guard.embed(texts)[doubted], "average", "cosine")
    clusters = fcluster(tree, width, "distance")
    expected = [doubted[clusters == number].tolist() for number in set(clusters)]
    assert sum(len(rows) > 1 for rows in expected) > 1

    groups = quick_guard.discover(texts * 2)  # With its copy, a text that is like no other is a group too.
    found = [sorted(row for row in group.rows if row < len(texts)) for group in groups]
    assert sorted(found) == sorted(expected)
    rejected = [2 * sum(not verdicts[row].accepted for row in rows) for rows in found]
    assert [group.rejected for group in groups] == rejected
    assert 0 < sum(rejected) < sum(group.size for group in groups)


@pytest.mark.parametrize("log", [[], [None, " "], TEXTS[:5], ["zzz qqq"]])
def test_a_log_without_a_group(quick_guard, log):
    assert quick_guard.discover(log) == []


@pytest.mark.parametrize("kind", ["frozen_guard", "tuned_guard"])
def test_other_kinds_of_guard(request, backbone, kind):
    guard = request.getfixturevalue(kind)
    assert any(set(range(200, 212)) <= set(group.rows) for group in guard.discover([*TEST, *["order " * 30] * 12]))
    np.testing.assert_allclose(guard.embed(TEST[:3]), normalize(mean_states(backbone(), TEST[:3])), atol=1e-5)


def test_embed_gives_the_unit_features_of_the_request(quick_guard):
    found = quick_guard.embed(["Hi team, where is it? Thanks!", "my order"])
    np.testing.assert_allclose(found, normalize(ngram_features(["where is it", "my order"])), atol=1e-6)
    assert found.dtype == np.float32 and quick_guard.embed([]).shape == (0, 1024)
    with pytest.raises(UserError, match=r"texts\[1\]: the text is empty"):
        quick_guard.embed(["a", None])


def test_keywords_are_whole_words_in_any_script():
    groups = [["मेरा ऑर्डर?", "ऑर्डर कहाँ"], ["the bill, 2x 😀😀", "my bill! 😀😀"], ["退款", "退款吧"]]
    assert discovery._keywords(groups) == [["ऑर्डर"], ["bill"], ["退款"]]
