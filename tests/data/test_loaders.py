from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from lightning_ood.catalogue import Split
from lightning_ood.corpus.sampling import capped, stratified_sample
from lightning_ood.corpus.splits import checked_corpus
from lightning_ood.data.base import FILLER, GlobalBatchSampler
from lightning_ood.errors import UserError
from tests.tiny import CORPUS


def batches(size, batch_size, rank=0, world_size=1, seed=0, epoch=0):
    sampler = GlobalBatchSampler(size, batch_size, rank, world_size, seed)
    sampler.set_epoch(epoch)
    assert len(list(sampler)) == len(sampler)
    return list(sampler)


@pytest.mark.parametrize("seed", range(30))
def test_ranks_share_the_batches_of_one_process(seed):
    random = Random(seed)
    size, batch_size, world_size = random.randint(1, 50), random.randint(1, 9), random.randint(1, 5)
    alone = batches(size, batch_size)
    assert sorted(row for batch in alone for row in batch) == list(range(size))
    assert all(len(batch) == batch_size for batch in alone[:-1])
    shared = [batches(size, batch_size, rank, world_size) for rank in range(world_size)]
    for whole, *shares in zip(alone, *shared, strict=True):
        assert sorted(row for share in shares for row in share if row != FILLER) == sorted(whole)
        assert min(map(len, shares)) >= max(1, len(whole) // world_size)


def test_every_seed_and_epoch_has_an_order_of_its_own():
    assert len({str(batches(40, 8, seed=seed, epoch=epoch)) for seed in range(3) for epoch in range(3)}) == 9


def test_consumed_batches_are_skipped_in_their_epoch_only():
    sampler = GlobalBatchSampler(40, 8, rank=1, world_size=2, seed=0)
    sampler.skip(epoch=1, batches=3)
    early = iter(sampler)
    sampler.set_epoch(1)
    assert list(early) == batches(40, 8, 1, 2, epoch=1)[3:]
    sampler.set_epoch(2)
    assert list(sampler) == batches(40, 8, 1, 2, epoch=2)


def test_a_sample_keeps_shares_and_rare_classes():
    split = Split([str(row) for row in range(1001)], [0] * 800 + [1] * 200 + [2])
    sample = stratified_sample(split, 51)
    assert Counter(sample.labels) == {0: 40, 1: 10, 2: 1}
    assert sample == split.take(sorted(map(int, sample.texts)))
    assert set(sample.texts) < set(stratified_sample(split, 200).texts)
    assert sample == stratified_sample(split, 51) != stratified_sample(split, 51, seed=1)


def test_caps_are_departures_only_where_they_cut():
    corpus = capped(CORPUS, {"train": 50, "test": 9999, "ood": 30, "other_style": None}, seed=0)
    sizes = {name: len(split) for name, split in corpus.splits.items()}
    assert sizes == {
        "train": 50,
        "validation": 100,
        "calibration": 100,
        "test": 200,
        "new_intents": 30,
        "other_style": 100,
    }
    assert corpus.departures[1:] == ["train capped at 50 of 600 texts", "new_intents capped at 30 of 150 texts"]


@pytest.mark.parametrize(("caps", "message"), [({"trian": 5}, "Did you mean 'train'"), ({"train": 0}, "at least 1")])
def test_bad_caps(caps, message):
    with pytest.raises(UserError, match=message):
        capped(CORPUS, caps, seed=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"classes": []}, "has labels but no `classes`"),
        ({"classes": ["a", "a"]}, "a name of its own"),
        ({"test": Split(["a", None], [0, 1])}, "split test, row 1: the text is None"),
        ({"test": Split(["a"], [10])}, "split test, row 0: the label 10"),
        ({"train": Split(["a"])}, "needs a label"),
        ({"validation": Split([], [])}, "at least one text"),
        ({"ood": {"Test": Split(["a"])}}, "in use"),
        ({"ood": {"../up": Split(["a"])}}, "cannot name"),
    ],
)
def test_a_users_faulty_data_is_named(change, message):
    with pytest.raises(UserError, match=message):
        checked_corpus(replace(CORPUS, **change), "Mine")


def test_numpy_values_become_built_in_ones():
    corpus = checked_corpus(replace(CORPUS, classes=np.arange(10), test=Split(np.array(["a"]), np.array([3]))), "Mine")
    assert [type(values[0]) for values in (corpus.classes, corpus.test.texts, corpus.test.labels)] == [str, str, int]
