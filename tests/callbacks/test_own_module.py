"""The tracker and the probes on a module that knows nothing of this package."""

import csv
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import pytorch_lightning
import torch
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader

from lightning_ood.callbacks import OODTracker, ProbeTracker
from lightning_ood.detectors import KNN, MSP, FLatS, Fusion, Mahalanobis, ViM
from lightning_ood.errors import UserError
from tests import tiny

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "logger": False}
_draw = torch.Generator().manual_seed(0)
SIZES = {"train": 90, "validation": 31, "test": 41, "far": 23, "background": 20}
LABELS = {name: torch.arange(size) % 3 for name, size in SIZES.items()}
ROWS = {
    name: torch.randn(size, 6, generator=_draw) + (name != "far") * 2 * torch.eye(6)[LABELS[name]]
    for name, size in SIZES.items()
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def new_module(pl=pytorch_lightning):
    class Mine(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.BatchNorm1d(5), torch.nn.Dropout(0.2))
            self.unused, self.head = torch.nn.Linear(5, 3), torch.nn.Linear(5, 3)

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.head(self.body(batch["x"])), batch["y"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.2)

    torch.manual_seed(0)
    return Mine()


def extract(module, batch):
    features = module.body(batch.pop("x"))
    return {"features": features, "logits": module.head(features), "labels": batch["y"]}


def loaders():
    def loader(name):
        rows = [{"x": x, "y": y} for x, y in zip(ROWS[name], LABELS[name], strict=True)]
        return DataLoader(rows, 8, shuffle=True, drop_last=True, generator=torch.Generator().manual_seed(1))

    return {name: loader(name) for name in SIZES if name != "far"} | {"ood": {"far": loader("far")}}


def train(detectors, pl=pytorch_lightning, epochs=2, more=(), ckpt_path=None, extract=extract):
    given, module = loaders(), new_module(pl)
    trackers = [OODTracker(*[detectors] * bool(detectors), extract=extract, **given)] if extract else []
    trainer = pl.Trainer(max_epochs=epochs, callbacks=[*trackers, *more], **QUIET)
    trainer.fit(module, given["train"], ckpt_path=ckpt_path)
    return trainer, module


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
@torch.no_grad()
def test_the_figures_are_those_worked_out_by_hand_and_training_is_unchanged(package):
    pl = pytest.importorskip(package)
    with torch.enable_grad():
        trainer, module = train(["gnome", "vim", "flats", KNN(k=3), ("mine", MSP(2.0))], pl)
        untracked = train([], pl, extract=None)[1]
    assert all(map(torch.equal, module.state_dict().values(), untracked.state_dict().values()))
    pre, ft = ({name: each.eval().body(rows) for name, rows in ROWS.items()} for each in (new_module(), module))

    def scores(detector, features, **needs):
        detector = deepcopy(detector).fit(features["train"], LABELS["train"], **needs)
        return {name: detector.score(rows) for name, rows in features.items()}

    parts = [scores(Mahalanobis(), each) for each in (pre, ft)]
    both = {name: torch.stack([part[name] for part in parts], 1) for name in ROWS}
    expected = {
        "gnome": {name: Fusion().fit(both["validation"]).score(rows) for name, rows in both.items()},
        "vim": scores(ViM(), ft, head=module.head),
        "flats": scores(FLatS(), ft, background=ft["background"]),
        "knn": scores(KNN(k=3), ft),
        "mine": scores(MSP(2.0), {name: module.head(rows) for name, rows in ft.items()}),
    }
    for name, found in expected.items():
        auroc = roc_auc_score([0] * 41 + [1] * 23, torch.cat([found["test"], found["far"]]))
        assert float(trainer.callback_metrics[f"track/far/{name}/auroc"]) == pytest.approx(auroc, abs=1e-6), name
    right = module.head(ft["test"]).argmax(1) == LABELS["test"]
    assert trainer.callback_metrics["track/accuracy"] == right.float().mean()


def test_a_checkpoint_can_follow_a_figure_and_keeps_the_pretrained_view(caplog, monkeypatch):
    best = pytorch_lightning.callbacks.ModelCheckpoint("saved", monitor="track/far/md_pre/auroc", mode="max")
    first, _ = train(["md_pre"], epochs=1, more=[best])
    assert best.best_model_score == first.callback_metrics["track/far/md_pre/auroc"]
    assert "too favourable" in caplog.text
    continued, _ = train(["md_pre", "vim"], ckpt_path=best.best_model_path)
    assert continued.current_epoch == 2
    assert continued.callback_metrics["track/far/md_pre/auroc"] == best.best_model_score
    assert "md_pre is not tracked" not in caplog.text
    monkeypatch.setitem(ROWS, "far", ROWS["far"] + 1)
    other, _ = train(["md_pre", "md_ft"], ckpt_path=best.best_model_path)
    assert {key.split("/")[2] for key in other.callback_metrics if "far" in key} == {"md_ft"}
    assert "md_pre is not tracked" in caplog.text


def test_a_monitor_reads_the_figure_of_the_weights_that_it_sees():
    class Watching(pytorch_lightning.callbacks.Checkpoint):
        monitor = "cka/features"

        def on_validation_end(self, trainer, module):
            seen.append(float(trainer.callback_metrics[self.monitor]))

    seen, given, module = [], loaders(), new_module()
    type(module).validation_step = lambda self, batch: None
    callbacks = [OODTracker(["md_ft"], extract=extract, **given), Watching()]
    trainer = pytorch_lightning.Trainer(
        max_epochs=1, val_check_interval=5, num_sanity_val_steps=0, callbacks=callbacks, **QUIET
    )
    trainer.fit(module, given["train"], given["validation"])
    assert 1 > seen[0] != seen[1]


def test_a_loader_that_training_uses_is_not_used_up():
    given = loaders()
    rows = given["train"].dataset
    given["train"] = DataLoader(rows, 10, sampler=range(80), num_workers=1, persistent_workers=True)
    tracker = OODTracker(["md_ft"], track_train_size=40, extract=extract, **given)
    (trainer := pytorch_lightning.Trainer(max_epochs=1, callbacks=[tracker], **QUIET)).fit(new_module(), given["train"])
    assert trainer.global_step == 8
    assert len(tracker.state_dict()["features"]["train"]["features"]) == 40


def test_one_logit_a_column_of_labels_and_named_labels():
    def binary(module, batch):
        return {"features": batch["x"], "logits": batch["x"][:, 0] - 1, "labels": (batch["y"] == 0).float()[:, None]}

    def named(module, batch):
        return {"features": batch["x"], "labels": [f"class {label}" for label in batch["y"]]}

    fused = [("mine", Mahalanobis()), {"name": "both", "fuse": ["mine"]}]
    one, other = (
        train(names, epochs=1, extract=each)[0].callback_metrics for names, each in [(["msp"], binary), (fused, named)]
    )
    assert one["track/accuracy"] == ((ROWS["test"][:, 0] > 1) == (LABELS["test"] == 0)).float().mean()
    detector = Mahalanobis().fit(ROWS["train"], LABELS["train"])
    auroc = roc_auc_score([0] * 41 + [1] * 23, detector.score(torch.cat([ROWS["test"], ROWS["far"]])))
    assert float(other["track/far/both/auroc"]) == pytest.approx(auroc)


def test_logits_and_labels_are_optional():
    def features(module, batch):
        return {"features": module.body(batch["x"]).numpy()}

    logged = train(None, epochs=1, extract=features)[0].callback_metrics
    assert {key.split("/")[2] for key in logged if "far" in key} == {"md_pre", "md_ft", "gnome"}
    with pytest.raises(UserError, match="'msp' needs 'logits'"):
        train(["msp"], extract=features)


def test_mistakes_are_named():
    for function, message in [
        (lambda module, batch: batch["x"], "must return a dict"),
        (lambda module, batch: {"features": batch["x"][:, None]}, "Pool the tokens"),
        (lambda module, batch: {"features": batch["x"][:, :5], "logits": batch["x"][:, :3]}, r"no nn\.Linear"),
    ]:
        with pytest.raises(UserError, match=message):
            train(["vim"], extract=function)
    with pytest.raises(UserError, match="loader `validation`"):
        OODTracker(["gnome"], extract=extract, **loaders() | {"validation": None})
    with pytest.raises(UserError, match="extract=function"):
        train([], extract=None, more=[OODTracker()])


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
def test_probes_need_only_a_function_of_texts(package):
    def length(module, texts):
        assert not module.training
        return [[len(text.split()), len(text.split()) ** 2] for text in texts]

    pl = pytest.importorskip(package)
    logged = train([], pl, 1, [ProbeTracker(length, tiny.TEXTS, size=240)], extract=None)[0].callback_metrics
    assert logged["probe/sentlen"] > 2 * logged["probe/sentlen_chance"]
    assert logged["probe/bshift"] < 0.7


@pytest.mark.slow
def test_the_example_logs_each_epoch_and_two_processes_give_the_figures_of_one():
    pytest.importorskip("lightning")
    script = (tiny.ROOT / "docs/examples/own_module.py").read_text()
    assert len(script.splitlines()) < 40 and script in (tiny.ROOT / "docs/own-model.md").read_text()
    exec(script.replace("import lightning.pytorch as pl", "import pytorch_lightning as pl"), {})
    # Each of two processes takes half of a batch, in the same order.
    shared = script.replace("max_epochs=3", 'max_epochs=3, accelerator="cpu", devices=2, use_distributed_sampler=False')
    halves = "DataLoader(data['train'].dataset, 10, sampler=range(trainer.global_rank, 600, 2)))"
    Path("two.py").write_text(shared.replace('Mine(), data["train"])', f"Mine(), {halves}"))
    subprocess.run([sys.executable, "two.py"], check=True, capture_output=True, timeout=300)
    one, two = (
        list(csv.DictReader(Path(f"logs/lightning_logs/version_{n}/metrics.csv").read_text().splitlines()))
        for n in (0, 1)
    )
    assert [row["epoch"] for row in one] == ["0", "1", "2", "3"]
    for ours, theirs in zip(one, two, strict=True):
        assert {key: float(value) for key, value in theirs.items()} == pytest.approx(
            {key: float(value) for key, value in ours.items()}, abs=1e-3
        )
