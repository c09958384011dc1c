"""`Guard.discover` and `Guard.embed`."""

import random

import numpy as np
import pytest
from sklearn.preprocessing import normalize

from lightning_ood.errors import UserError
from lightning_ood.guard import discovery
from lightning_ood.wording import ngram_features
from tests.tiny import TEST, TEXTS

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
        pizza, violin, copies, *others = quick_guard.discover(iter(log))
        found = [sorted(log[row] for row in group.rows) for group in (pizza, violin, copies)]
        assert found == [sorted(PIZZA), sorted(VIOLIN[:8]), ["zzz qqq"] * 5]
        assert (pizza.size, pizza.rejected, set(pizza.keywords)) == (12, 12, {"bake", "pepperoni", "pizza"})
        assert set(violin.examples) < set(VIOLIN) and copies.examples == ["zzz qqq"]
        assert copies.nearest_class == quick_guard.predict(["zzz qqq"])[0].prediction
        assert all(log[row] in TEST and group.size > 1 for group in others for row in group.rows)


@pytest.mark.parametrize("log", [[], [None, " "], TEXTS[:5], ["zzz qqq"]])
def test_a_log_without_a_group(quick_guard, log):
    assert quick_guard.discover(log) == []


@pytest.mark.parametrize("kind", ["frozen_guard", "tuned_guard"])
def test_other_kinds_of_guard(request, kind):
    guard = request.getfixturevalue(kind)
    assert any(set(range(200, 212)) <= set(group.rows) for group in guard.discover([*TEST, *["order " * 30] * 12]))
    assert guard.embed(TEST[:3]).shape == (3, 16)


def test_embed_gives_the_unit_features_of_the_request(quick_guard):
    found = quick_guard.embed(["Hi team, where is it? Thanks!", "my order"])
    np.testing.assert_allclose(found, normalize(ngram_features(["where is it", "my order"])), atol=1e-6)
    assert found.dtype == np.float32 and quick_guard.embed([]).shape == (0, 1024)
    with pytest.raises(UserError, match=r"texts\[1\]: the text is empty"):
        quick_guard.embed(["a", None])


def test_keywords_are_whole_words_in_any_script():
    groups = [["मेरा ऑर्डर?", "ऑर्डर कहाँ"], ["the bill, 2x 😀😀", "my bill! 😀😀"], ["退款", "退款吧"]]
    assert discovery._keywords(groups) == [["ऑर्डर"], ["bill"], ["退款"]]
