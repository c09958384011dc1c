"""Counts on the real data. These tests are skipped where it is absent."""

import hashlib
from collections import Counter

import pytest

from lightning_ood.catalogue import get_benchmark, loading
from lightning_ood.catalogue.entries import news, toxicity
from lightning_ood.catalogue.loading import Need, data_folders
from lightning_ood.catalogue.registry import CATALOGUE

FIVE = {"trec": 500, "multi30k": 1014, "wmt16": 2000, "rte": 3000, "snli": 2000}


@pytest.fixture(autouse=True)
def on_real_data(real_data, monkeypatch):
    monkeypatch.setenv("LIGHTNING_OOD_DATA", str(real_data))
    monkeypatch.setattr(loading, "fetch", lambda download, path: pytest.skip(f"{real_data} has no {path.name}"))


def require(*needs):
    for need in needs:
        location = need.locate()
        if location is None or location.missing:
            pytest.skip(f"{need.data_set.name} is not on disk")
        if location.layout.unpacked:
            pytest.skip(f"the counts are not those of {location.layout.title}")


@pytest.mark.parametrize(
    ("name", "classes", "sizes", "ood", "departing"),
    [
        ("sst2", 2, (6920, 872, 1821), {"imdb": 25000}, ["imdb"]),
        ("imdb", 2, (23000, 2000, 25000), {"sst2": 1821}, ["imdb"]),
        ("rostd", 12, (30521, 4181, 8621), {"rostd_ood": 3090}, []),
        ("clinc", 150, (15000, 3000, 4500), {"clinc_ood": 1000}, []),
        ("news_category", 5, (3126, 450, 900), {"news_category_ood": 1800}, ["news_category"] * 2),
        ("cross_task_sst2", 2, (6920, 872, 1821), {"20newsgroups": 7532} | FIVE, ["wmt16", "snli"]),
        ("cross_task_20ng", 20, (10182, 1132, 7532), {"sst2": 1821} | FIVE, ["wmt16", "snli"]),
    ],
)
def test_benchmark(name, classes, sizes, ood, departing):
    require(*get_benchmark(name).needs)
    corpus = get_benchmark(name).load()
    assert len(corpus.classes) == classes
    assert (len(corpus.train), len(corpus.validation), len(corpus.test)) == sizes
    assert set(corpus.train.labels) == set(corpus.test.labels) == set(range(classes))
    assert {name: len(split) for name, split in corpus.ood.items()} == ood
    assert all(split.labels is None for split in corpus.ood.values())
    assert [phrase.split()[0] for phrase in corpus.departures] == departing


@pytest.mark.parametrize(
    ("data_set", "sizes", "per_test_class"),
    [(toxicity.JIGSAW, [2130, 237, 12180], 6090), (news.AGNEWS, [9429, 1000, 7600], 1900)],
    ids=["jigsaw", "agnews"],
)
def test_data_set_whose_ood_side_is_absent(data_set, sizes, per_test_class):
    need = Need(data_set, ["train", "validation", "test"])
    require(need)
    rows = loading.read_rows(need, need.locate())
    assert [len(split) for split in rows.values()] == sizes
    counts = Counter(loading.labelled(rows["test"], data_set.classes).labels)
    assert counts == dict.fromkeys(range(len(data_set.classes)), per_test_class)


def test_classes_are_those_listed_beside_the_data(real_data):
    for name in ("agnews", "news_category", "cross_task_20ng"):
        data_set = get_benchmark(name).data_set
        listed = real_data / data_set.name / "classes.txt"
        if not listed.is_file():
            pytest.skip(f"{listed} is absent")
        assert listed.read_text().strip().split("\n") == data_set.classes


def test_news_category_in_the_upstream_format(real_data, tmp_path, monkeypatch):
    head = real_data / "news_category" / "News_Category_Dataset_v3.head.json"
    if not head.is_file():
        pytest.skip(f"{head} is absent")
    (tmp_path / "news_category").mkdir()
    (tmp_path / "news_category" / "News_Category_Dataset_v3.json").write_bytes(head.read_bytes())
    monkeypatch.setenv("LIGHTNING_OOD_DATA", str(tmp_path))
    corpus = get_benchmark("news_category").load()
    assert len(corpus.test) + len(corpus.ood["news_category_ood"]) == 400
    assert (corpus.train.labels + corpus.validation.labels + corpus.test.labels).count(3) == 6


def test_every_checksum_is_that_of_the_real_file():
    needs = [need for entry in CATALOGUE.values() for need in entry.needs]
    locations = [need._location(layout, data_folders()) for need in needs for layout in need.layouts]
    found = {
        (at.paths[file.name], file.download.sha256)
        for at in locations
        for file in at.layout.files(at.layout.parts)
        if file.download and file.download.sha256 and file.name in at.paths and file not in at.missing
    }
    # Copies of HINT3's test files may have had their users' addresses and phone numbers taken out.
    found = {(path, pinned) for path, pinned in found if not path.match("hint3/*_test.csv")}
    if not found:
        pytest.skip("none of the files that can be downloaded is on disk")
    assert [path for path, pinned in found if hashlib.sha256(path.read_bytes()).hexdigest() != pinned] == []
