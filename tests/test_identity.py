"""A change to any code that a user's class uses makes another experiment, and other changes do not."""

import importlib
import json
import sys
from pathlib import Path

import pytest

from lightning_ood.cli import main
from lightning_ood.errors import UserError
from lightning_ood.identity import describe
from lightning_ood.report.record import FinishedRun, experiments_of
from lightning_ood.runs.directory import Run
from lightning_ood.scoring.specs import resolve
from tests import tiny

FILES = {
    "mine.py": '''
"""My classes."""
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn.functional import relu as activation

import mine_tools.plugins
from lightning_ood.data import BenchmarkData
from lightning_ood.detectors import KNN
from lightning_ood.losses import CrossEntropy
from lightning_ood.modules import Classifier
from mine_tools import direct, table
from mine_tools.starred import *

SCALE = 1.01
WEIGHTS = {"a": 1}
WEIGHTS["a"] = 1.02
CALLS = []


def helper(value):  # A comment.
    from mine_tools.late import late

    return activation(value) * SCALE * WEIGHTS["a"] * late() * direct() * starred() * table.FACTORS["own"]()


def first():
    return 1.03


def second():
    return 1.03


class Mine(CrossEntropy):
    def __init__(self):
        super().__init__()
        self.given = None

    def forward(self, *args):
        CALLS.append(1)
        return helper(super().forward(*args))


def distance():
    return 2.01


class Near(KNN):
    def factor(self):
        return distance()


@dataclass
class Unrelated:
    size: float = 3.01


def rate():
    return 4.01


class Model(Classifier):
    def factor(self):
        return rate()


def order():
    return 5.01


class Data(BenchmarkData):
    def factor(self):
        return order()


if __name__ == "__main__":
    print(6.01)
''',
    "mine_tools/__init__.py": "from .deep import direct\n",
    "mine_tools/deep.py": "DEEP = 1.04\ndef direct(): return DEEP\ndef unused(): return 7.01\n",
    "mine_tools/late.py": "def late(): return 1.05\n",
    "mine_tools/starred.py": "def starred(): return 1.06\n",
    "mine_tools/table.py": "FACTORS = {}\ndef register(function): FACTORS['own'] = function\n",
    "mine_tools/plugins.py": "from .table import register\n@register\ndef plugin(): return 1.07\n",
}


def forget():
    for name in [name for name in sys.modules if name.partition(".")[0] in ("mine", "mine_tools")]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """`edit(old, new)` writes the user's files with that one change, and imports them afresh."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("mine_tools").mkdir()

    def write(old="", new=""):
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            Path(name).write_text(text.replace(old, new))
        forget()
        return importlib.import_module("mine")

    yield write
    forget()


@pytest.mark.parametrize(
    "change",
    [
        ("* SCALE *", "/ SCALE *"),
        ("relu as", "gelu as"),
        *((f"1.0{number}", "9") for number in (1, 2, 4, 5, 6, 7)),
    ],
    ids=lambda change: change[0],
)
def test_a_change_to_what_a_loss_uses_is_noticed(edit, change):
    assert describe(edit().Mine()) != describe(edit(*change).Mine())


@pytest.mark.parametrize(
    "change",
    [
        ("A comment.", "Another one."),
        ("My classes.", "Mine."),
        ("import partial", "import partial, reduce"),
        ("def factor(self)", "def other(self)"),
        *((number, "9") for number in ("1.03", "2.01", "3.01", "6.01", "7.01")),
    ],
    ids=lambda change: change[0],
)
def test_other_changes_are_not(edit, change):
    assert describe(edit().Mine()) == describe(edit(*change).Mine())


def test_running_the_code_changes_nothing(edit):
    mine = edit()
    before = describe(mine.Mine())
    mine.CALLS.append(mine.helper(mine.torch.ones(1)))
    assert describe(mine.Mine()) == before


def test_a_function_that_a_loss_holds_counts(edit):
    def holding(function, *change):
        loss = (mine := edit(*change)).Mine()
        loss.given = function(mine)
        return json.dumps(describe(loss))

    functions = [lambda mine: mine.first, lambda mine: mine.second, lambda mine: [mine.partial(mine.first)]]
    found = {holding(function, *change) for function in functions for change in [(), ("1.03", "9")]}
    found |= {holding(lambda mine: mine.torch.tanh), holding(lambda mine: mine.torch.relu)}
    assert len(found) == 8


def test_a_detectors_name_cannot_outlive_its_helper_unless_an_earlier_release_stored_it(edit):
    edit()
    known = resolve([{"name": "near", "class_path": "mine.Near", "view": "ft.last_cls"}])
    edit("2.01", "9")
    with pytest.raises(UserError, match="already stands for other settings"):
        resolve(["near"], known)
    del known["near"]["code"]
    assert resolve(["near"], known) == known


@pytest.mark.parametrize(
    ("option", "number"),
    [("--model.loss=mine.Mine", "1.04"), ("--model=mine.Model", "4.01"), ("--data=mine.Data", "5.01")],
)
def test_runs_from_before_and_after_a_change_are_not_averaged(edit, fit, option, number):
    def run(seed, *change):
        edit(*change)
        quick = ["--trainer.max_steps=1", "--ood.detectors=msp", "--ood.track_size=0", "--guard.detector=null"]
        results = fit(f"run-{seed}", option, *quick, f"--seed_everything={seed}")
        return FinishedRun(Run(Path(f"run-{seed}")), results)

    experiments, _ = experiments_of([run(0), run(1, "3.01", "9"), run(2, number, "9")])
    assert [[each.results["seed"] for each in experiment.runs] for experiment in experiments] == [[0, 1], [2]]


def test_a_stopped_run_continues_only_with_its_helpers_unless_an_earlier_release_began_it(edit, fit_args, refused):
    edit()
    command = fit_args("run", "--model.loss=mine.Mine", "--trainer.max_epochs=1", "--guard.detector=null")
    assert main(command) == 0
    Path("run/results.json").unlink()
    edit("1.04", "9")
    assert "model.loss.code was" in refused([*command, "--ckpt_path=last"])
    recipe = json.loads(Path("run/recipe.json").read_text())
    del recipe["model"]["loss"]["code"]
    Path("run/recipe.json").write_text(json.dumps(recipe))
    assert main([*command, "--ckpt_path=last"]) == main(["report", "run"]) == 0
    assert tiny.results("run")["steps"]["done"]
