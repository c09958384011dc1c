"""The CPU suite's protocol."""

from dataclasses import replace

import pytest

from lightning_ood.catalogue import get_benchmark
from lightning_ood.catalogue.entries.intents import QUICKSTART
from lightning_ood.catalogue.reduced import REDUCED, Reduced
from lightning_ood.cli import main
from lightning_ood.texts import copy_key
from tests.tiny import CORPUS


def scored(corpus):
    return {copy_key(text) for split in (corpus.test, *corpus.ood.values()) for text in split.texts}


def test_the_parts_share_their_training_and_divide_the_rest_and_hidden_classes_leave_training():
    toy = Reduced("toy", QUICKSTART, {"new": (QUICKSTART, "new_intents")}, train=200, hidden=lambda names: names[1:3])
    development, untouched = (replace(toy, development=part).load() for part in (True, False))
    assert (development.train, development.validation) == (untouched.train, untouched.validation)
    assert not scored(development) & scored(untouched)
    assert scored(development) | scored(untouched) == scored(replace(CORPUS, ood={"new": CORPUS.ood["new_intents"]}))
    assert (len(untouched.train), untouched.classes) == (200, [CORPUS.classes[0], *CORPUS.classes[3:]])
    names = {
        text: CORPUS.classes[label]
        for split in (CORPUS.train, CORPUS.validation, CORPUS.test)
        for text, label in zip(split.texts, split.labels, strict=True)
    }
    for split in (untouched.train, untouched.validation, untouched.test):
        assert [names[text] for text in split.texts] == [untouched.classes[label] for label in split.labels]
    assert {names[text] for text in untouched.ood["hidden"].texts} == set(CORPUS.classes[1:3])
    assert "reduced" in untouched.departures[-1]


@pytest.mark.slow
def test_no_text_that_judges_is_in_any_development_part(real_data, monkeypatch):
    monkeypatch.setenv("LIGHTNING_OOD_DATA", str(real_data))
    assert not {"cpu_jigsaw_dev", "cpu_20ng_dev"} & set(REDUCED)
    sides = {True: set(), False: set()}
    for name in REDUCED:
        corpus = get_benchmark(name).load()
        assert min(map(len, (corpus.test, *corpus.ood.values()))) > 400
        sides[name.endswith("_dev")] |= scored(corpus)
    assert not sides[True] & sides[False]


def test_a_sweep_shares_weights_between_the_parts_and_not_between_benchmarks(backbone, tmp_path, capsys):
    suite = tmp_path / "suite.yaml"
    suite.write_text("{configs: small, set: {data.benchmark: [cpu_clinc, cpu_clinc_half, cpu_clinc_dev]}}")
    assert main(["sweep", str(suite), "--dry_run", f"--set=model.backbone={backbone()}"]) == 0
    assert "train: 2, evaluate: 1" in capsys.readouterr().out
