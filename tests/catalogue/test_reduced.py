"""The CPU suite's protocol."""

import pytest

from lightning_ood.catalogue import get_benchmark, loading
from lightning_ood.catalogue.dataset import DataSet, Layout, Part
from lightning_ood.catalogue.entries.intents import QUICKSTART
from lightning_ood.catalogue.readers import Csv
from lightning_ood.catalogue.reduced import REDUCED, Development, Reduced
from lightning_ood.catalogue.registry import CATALOGUE
from lightning_ood.cli import main
from lightning_ood.texts import copy_key
from tests.tiny import CORPUS, LABELS, TEXTS


def keys(*splits):
    return {copy_key(text) for split in splits for text in split.texts}


@pytest.mark.parametrize("kind", [Reduced, Development])
def test_hidden_classes_leave_training_and_become_an_ood_set(kind):
    toy = kind("toy", QUICKSTART, {"new": (QUICKSTART, "new_intents")}, train=200, hidden=lambda names: names[1:3])
    corpus = toy.load()
    assert (len(corpus.train), corpus.classes) == (200, [CORPUS.classes[0], *CORPUS.classes[3:]])
    names = {
        text: CORPUS.classes[label]
        for split in (CORPUS.train, CORPUS.validation, CORPUS.test)
        for text, label in zip(split.texts, split.labels, strict=True)
    }
    for split in (corpus.train, corpus.validation, corpus.test):
        assert [names[text] for text in split.texts] == [corpus.classes[label] for label in split.labels]
    assert {names[text] for text in corpus.ood["hidden"].texts} == set(CORPUS.classes[1:3])
    assert set() < keys(corpus.ood["new"]) <= keys(CORPUS.ood["new_intents"])
    assert "reduced" in corpus.departures[-1]


def test_a_development_benchmark_has_no_copy_of_a_test_text(tmp_path):
    rows = [f'"{text}",{label}' for text, label in zip(TEXTS, LABELS, strict=True) if '"' not in text]
    files = {"train": rows[:300] * 2, "validation": rows[250:400], "spare": rows[400:500]}
    files |= {"test": [row.upper() for row in rows[::5]], "ood": rows[1::5]}
    for name, lines in files.items():
        (tmp_path / f"{name}.csv").write_text("\n".join(["text,label", *lines]), encoding="utf-8")
    layout = Layout("CSV", {name: Part(f"{name}.csv", Csv()) for name in files}, unpacked=tmp_path)
    data_set = DataSet(name="toy", layouts=[layout])
    corpus = Development("toy_dev", data_set, {"other": (data_set, "spare")}).load()
    tested = {copy_key(row.rpartition(",")[0][1:-1]) for row in files["test"] + files["ood"]}
    assert min(map(len, corpus.splits.values())) > 30
    assert not keys(*corpus.splits.values()) & tested
    assert not keys(corpus.test) & keys(corpus.train, corpus.validation)


@pytest.mark.slow
def test_no_text_of_a_development_benchmark_is_tested_on_by_any_other(real_data, monkeypatch):
    monkeypatch.setenv("LIGHTNING_OOD_DATA", str(real_data))
    development = [name for name in REDUCED if name.endswith("_dev")]
    assert not {"cpu_jigsaw_dev", "cpu_20ng_dev"} & set(development)
    others = [need for name, entry in CATALOGUE.items() if name not in development for need in entry.needs]
    data_sets, tested = {need.data_set.name: need.data_set for need in others}, set()
    for name, split in {(need.data_set.name, split) for need in others for split in need.splits}:
        need = loading.Need(data_sets[name], [split])
        if split not in ("train", "validation") and (location := need.locate()) and not location.missing:
            rows = loading.read_rows(need, location)[split]
            tested |= {copy_key(text) for row in rows for text in (row.text, row.second) if text}
    for name in REDUCED:
        corpus = get_benchmark(name).load()
        assert min(map(len, (corpus.test, *corpus.ood.values()))) > 400
        if name in development:
            shared = keys(*corpus.splits.values()) & tested
            assert not shared, f"{name} has test texts. Their keys for tested_elsewhere.txt: {sorted(shared)}"


def test_a_sweep_shares_no_weights_between_benchmarks_of_one_data_set(backbone, tmp_path, capsys):
    suite = tmp_path / "suite.yaml"
    suite.write_text("{configs: small, set: {data.benchmark: [cpu_clinc, cpu_clinc_half, cpu_clinc_dev]}}")
    assert main(["sweep", str(suite), "--dry_run", f"--set=model.backbone={backbone()}"]) == 0
    assert "train: 3" in capsys.readouterr().out
