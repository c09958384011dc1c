"""Whole runs with tiny models."""

import shutil

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.loggers import CSVLogger
from sklearn.covariance import ShrunkCovariance
from sklearn.metrics import roc_auc_score
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from lightning_ood import Guard
from lightning_ood.callbacks import OODTracker, tracking
from lightning_ood.cli import main
from lightning_ood.data import BenchmarkData
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.files import digest
from lightning_ood.identity import describe
from lightning_ood.losses import Margin
from lightning_ood.modules import Classifier
from lightning_ood.optim import Recall
from lightning_ood.runs.directory import Run
from lightning_ood.scoring import supplies
from lightning_ood.scoring.presets import PRESETS
from lightning_ood.training.run import ReplacingCheckpointIO
from tests import tiny
from tests.spies import SPY, spied

DETECTORS = ["msp", "energy", "md_pre", "md_ft", "gnome"]
METRICS = ["auroc", "far95", "frr95", "aupr_in", "aupr_out"]


def test_the_run_directory(finished, backbone):
    results = tiny.results(finished)
    header = {"format": 1, "benchmark": "quickstart", "backbone": backbone(), "seed": 0, "variant": "ce"}
    assert header.items() <= results.items()
    assert results["sizes"] == {
        "train": 100,
        "validation": 30,
        "calibration": 100,
        "test": 40,
        "new_intents": 20,
        "other_style": 20,
    }
    assert "new_intents capped at 20 of 150 texts" in results["departures"]
    assert {name: list(row) for name, row in results["ood"]["new_intents"].items()} == dict.fromkeys(DETECTORS, METRICS)
    files = [path for path in finished.rglob("*") if path.is_file()]
    assert max(path.stat().st_mtime_ns for path in files) == (finished / "results.json").stat().st_mtime_ns
    assert [epoch for epoch, _ in tiny.logged(finished, "track/other_style/gnome/far95")] == [0, 1, 2]
    assert [epoch for epoch, _ in tiny.logged(finished, "val/accuracy")] == [1, 2]
    assert [epoch for epoch, _ in tiny.logged(finished, "train/loss")] == [1] * 7 + [2] * 7
    assert tiny.logged(finished, "test/accuracy") == [(results["epoch"], results["test"]["accuracy"])]
    assert tiny.logged(finished, "ood/new_intents/msp/auroc")[0][1] == results["ood"]["new_intents"]["msp"]["auroc"]


def test_results_are_those_of_the_best_checkpoint_by_plain_transformers_and_scikit_learn(finished, backbone):
    run, results, tokenizer = Run(finished), tiny.results(finished), AutoTokenizer.from_pretrained(backbone())
    tuned = AutoModelForSequenceClassification.from_pretrained(backbone(), num_labels=10)
    tuned.load_state_dict(
        {key.removeprefix("network.model."): value for key, value in tiny.weights(finished, "best").items()}
    )
    splits = {name: run.read_split(name) for name in ("train", "validation", "test", "other_style")}
    inputs = {
        name: tokenizer(split.texts, padding=True, truncation=True, max_length=64, return_tensors="pt")
        for name, split in splits.items()
    }
    labels, gnome = np.array(splits["train"].labels), dict.fromkeys(splits, 0)
    for encoder in (AutoModel.from_pretrained(backbone()), tuned.base_model):
        features = {
            name: encoder(**batch).last_hidden_state[:, 0].double().detach().numpy() for name, batch in inputs.items()
        }
        means = np.array([features["train"][labels == label].mean(0) for label in range(10)])
        covariance = ShrunkCovariance().fit(features["train"] - means[labels])
        distance = {
            name: np.min([covariance.mahalanobis(rows - mean) for mean in means], 0) for name, rows in features.items()
        }
        for name in splits:
            gnome[name] += (distance[name] - distance["validation"].mean()) / distance["validation"].std() / 2

    np.testing.assert_allclose(tiny.scores(finished, "test")["gnome"], gnome["test"], atol=1e-3)
    expected = roc_auc_score([0] * 40 + [1] * 20, np.r_[gnome["test"], gnome["other_style"]])
    assert results["ood"]["other_style"]["gnome"]["auroc"] == pytest.approx(expected)
    predictions = tuned(**inputs["test"]).logits.argmax(1).numpy()
    assert results["test"]["accuracy"] == np.mean(predictions == splits["test"].labels)
    assert tiny.scores(finished, "test")["prediction"] == [results["classes"][label] for label in predictions]


def test_the_earliest_best_epoch_is_evaluated_and_the_last_is_kept(fit, tmp_path, monkeypatch):
    accuracies = [0, 0.1, 0.5, 0.5, 0.2]  # by epoch
    monkeypatch.setattr(Classifier, "summarise", lambda self, *_: {"accuracy": accuracies[self.epochs_done]})
    results = fit(tmp_path, "--trainer.max_epochs=4", "--ood.track_size=1000")
    assert results["epoch"] == 2
    assert torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["epoch"] == 3
    tracked = dict(tiny.logged(tmp_path, "track/new_intents/energy/aupr_in"))
    assert results["ood"]["new_intents"]["energy"]["aupr_in"] == tracked[2] != tracked[4]


def test_weights_from_within_an_epoch_have_a_fractional_one(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(Classifier, "summarise", lambda self, *_: {"accuracy": -abs(self.epochs_done - 0.4)})
    results = fit(tmp_path, "--data.batch_size=20", "--trainer.max_steps=3", "--trainer.val_check_interval=1")
    assert [epoch for epoch, _ in tiny.logged(tmp_path, "val/accuracy")] == [0.2, 0.4, 0.6]
    assert results["epoch"] == 0.4


@pytest.mark.slow
def test_dropout_is_on_in_every_step_and_tracking_changes_no_weight(fit, tmp_path):
    fit(tmp_path / "on", SPY, "--ood.detectors=[gnome, mc_dropout+passes2]")
    fit(tmp_path / "off", "--ood.track_size=0")
    assert spied(tmp_path / "on")["dropout_on"] == [True] * 14
    assert not tiny.logged(tmp_path / "off", "track/new_intents/gnome/auroc")
    torch.testing.assert_close(tiny.weights(tmp_path / "on"), tiny.weights(tmp_path / "off"), atol=0, rtol=0)


def test_the_tracked_sample_is_stratified_and_cheaper_than_an_epoch_unless_told_otherwise(backbone):
    module = Classifier(tiny.CORPUS.classes, backbone())

    def tokens(split):
        return sum(map(len, module.network.tokenize(split.texts)))

    sample = OODTracker().sample(tiny.CORPUS, module)
    assert sum(map(tokens, sample.values())) < 1.5 * tokens(tiny.CORPUS.train)
    assert np.ptp(np.bincount(sample["train"].labels)) <= 1
    chosen = OODTracker(track_size=120, track_train_size=590).sample(tiny.CORPUS, module)
    assert [len(chosen[name]) for name in ("train", "validation", "test", "new_intents")] == [590, 100, 120, 120]


def test_no_epochs_means_pretrained_views_only_and_a_second_run_encodes_nothing(fit, tmp_path, monkeypatch, capsys):
    first = fit(tmp_path / "first", "--trainer.max_epochs=0")
    assert first["test"] == {"accuracy": None, "macro_f1": None}
    assert list(first["ood"]["new_intents"]) == ["md_pre"]
    row = [f"{100 * value:.0f}" for value in first["ood"]["new_intents"]["md_pre"].values()]
    assert ["md_pre", *row] in map(str.split, capsys.readouterr().out.splitlines())
    monkeypatch.setattr(HuggingFaceEncoder, "forward", None)
    assert fit(tmp_path / "second", "--trainer.max_epochs=0", "--seed_everything=5")["ood"] == first["ood"]


def test_every_named_detector_completes_a_run(fit, tmp_path, monkeypatch):
    for module in (tracking, supplies):
        monkeypatch.setattr(module, "background_texts", lambda: tiny.TEST)
    names = [name for name in PRESETS if not name.startswith(("ppl", "likelihood_ratio"))]  # A language model's.
    results = fit(tmp_path, f"--ood.detectors=[{', '.join(names)}]", "--trainer.max_epochs=1")
    assert list(results["ood"]["other_style"]) == names
    assert len({tuple(tiny.scores(tmp_path, "test")[name]) for name in names}) == len(names)


@pytest.mark.parametrize("variant", ["scl", "margin", "recadam", "head_lr_x10", "lp_ft"])
@pytest.mark.slow
def test_each_variant_trains_differently(fit, finished, tmp_path, variant):
    gentle = ["--model.recadam.strength=100", "--model.recadam.midpoint=5"] if variant == "recadam" else []
    results = fit(tmp_path, *gentle, overlays=[variant])
    assert results["variant"] == variant
    assert results["recipe"] != tiny.results(finished)["recipe"]
    assert tiny.logged(tmp_path, "train/loss")[-1] != tiny.logged(finished, "train/loss")[-1]


def moved(run_dir):
    """The largest change of an encoder weight, and of a head weight."""
    seen = spied(run_dir)
    change = {name: float((seen["end"][name] - start).abs().max()) for name, start in seen["start"].items()}
    return [max(value for name, value in change.items() if (".classifier." in name) == head) for head in (False, True)]


def test_the_head_learns_ten_times_as_fast_and_berts_pooler_is_not_head(fit, backbone, tmp_path):
    fit(tmp_path, SPY, "--trainer.max_steps=1", overlays=["head_lr_x10"], model=backbone("bert"))
    assert moved(tmp_path) == pytest.approx([3e-3, 3e-2], rel=0.01)  # Adam's first step is its rate.


@pytest.mark.slow
def test_recadam_holds_the_encoder_in_a_short_run_and_says_so(fit, tmp_path):
    with pytest.warns(UserWarning, match="until step 1000, and this run has only 14 steps"):
        fit(tmp_path, SPY, "--model.lr=1e-4", "--model.recadam={}")
    encoder, head = moved(tmp_path)
    assert encoder == 0 < head


@pytest.mark.parametrize("kind", ["bert", "roberta"])
@pytest.mark.slow
def test_the_first_stage_of_lp_ft_trains_the_head_alone(fit, backbone, tmp_path, kind):
    for name, overlays in [("plain", []), ("lp_ft", ["lp_ft"])]:
        fit(tmp_path / name, SPY, "--trainer.max_epochs=1", overlays=overlays, model=backbone(kind))
    plain, probed = spied(tmp_path / "plain")["start"], spied(tmp_path / "lp_ft")["start"]
    assert {name for name in plain if not torch.equal(plain[name], probed[name])} == {
        name for name in plain if ".classifier." in name
    }
    assert moved(tmp_path / "lp_ft")[0] > 0


@pytest.mark.parametrize(
    ("kind", "precision"),
    [("distilbert", "bf16-mixed"), ("roberta", "bf16-mixed"), ("bert", "bf16-true"), ("roberta", "64")],
)
@pytest.mark.slow
def test_other_precisions_finish(fit, backbone, tmp_path, kind, precision):
    results = fit(tmp_path, f"--trainer.precision={precision}", "--trainer.max_epochs=1", model=backbone(kind))
    assert results["precision"] == ("bfloat16" if "bf16" in precision else "float32")
    assert list(results["ood"]["new_intents"]) == DETECTORS
    scored = tiny.scores(tmp_path, "test")  # The saved guard computes as the run did when it calibrated.
    served = [each.ood_score for each in Guard.load(tmp_path).predict(scored["text"])]
    assert served == pytest.approx(scored["ood_score"], abs=1e-4)


@pytest.mark.parametrize(("algorithm", "norm"), [("norm", 2), ("value", float("inf"))])
@pytest.mark.slow
def test_bf16_has_the_fused_optimiser_and_clips(fit, tmp_path, algorithm, norm):
    clipping = ["--trainer.gradient_clip_val=1e-3", f"--trainer.gradient_clip_algorithm={algorithm}"]
    fit(tmp_path, "--trainer.precision=bf16-mixed", "--trainer.max_steps=1", "--ood.track_size=0", *clipping)
    [adam] = torch.load(tmp_path / "checkpoints" / "last.ckpt", weights_only=True)["optimizer_states"]
    assert all(group["fused"] for group in adam["param_groups"])
    gradient = torch.cat([state["exp_avg"].flatten() for state in adam["state"].values()]) / (1 - 0.9)
    assert gradient.norm(norm).item() == pytest.approx(1e-3, rel=1e-3)


def test_compiling_is_no_part_of_the_recipe(backbone):
    plain, compiled = (Classifier(["a", "b"], backbone(), compile=choice) for choice in (False, True))
    assert compiled.network.model.base_model.encoder.layer[0]._compiled_call_impl
    assert compiled.recipe() == plain.recipe()


@pytest.mark.parametrize(
    ("option", "departure"),
    [
        ("--trainer.limit_val_batches=0", "no validation chose the final weights"),
        ("--trainer.max_steps=9", "the last 2 of 9 steps came after the last validation, and are not used"),
        ("--trainer.max_time=00:00:00:00", "training stopped before its first step"),
    ],
)
def test_less_training_than_it_seems_is_a_departure(fit, finished, tmp_path, option, departure):
    results = fit(tmp_path, option)
    assert results["departures"][-1] == departure
    assert results["recipe"] != tiny.results(finished)["recipe"]
    assert list(results["detectors"]) == (DETECTORS if results["epoch"] else ["md_pre"])
    assert (tmp_path / "checkpoints/best.ckpt").is_file() == bool(results["epoch"])


def test_an_early_stop_is_a_departure(fit, tmp_path):
    stopper = "{class_path: EarlyStopping, init_args: {monitor: val/loss, stopping_threshold: 100}}"
    assert fit(tmp_path, f"--trainer.callbacks+={stopper}")["departures"][-1] == "training stopped after 7 of 14 steps"


def test_the_recipe_of_stored_runs_keeps_its_form(finished):
    """A new key would change the hash of every recipe, so it may appear only when it is not at its default."""
    recipe = Run(finished).read_recipe()
    assert recipe["model"] | {"backbone": ""} == {
        "class_path": "Classifier", "backbone": "", "lr": 0.003, "max_length": 64, "classes": 10,
        "select_by": "accuracy",
        "loss": {"class_path": "CrossEntropy", "settings": {}}, "head_lr_scale": 1, "head_epochs": 0, "recadam": None,
        "freeze_encoder": False, "classifier": None,
    }  # fmt: skip
    assert digest([recipe[key] for key in ("data", "trainer", "ood")]) == "1f6098ffb02bc7e7bb43172e"


def test_settings_held_in_submodules_and_tensors_are_described():
    def holding(**settings):
        loss = Margin()
        loss.inner = torch.nn.CrossEntropyLoss(**settings)
        return digest(describe(loss))

    cases = [{}, {"label_smoothing": 0.5}, {"weight": torch.ones(2)}, {"weight": torch.zeros(2)}]
    assert len({holding(**settings) for settings in cases * 2}) == len(cases)


@pytest.mark.slow
def test_a_run_that_was_moved_continues_from_its_own_config_and_keeps_its_best_epoch(
    fit, tmp_path, monkeypatch, caplog
):
    accuracies = [0, 0.9, 0.2]  # by epoch
    monkeypatch.setattr(Classifier, "summarise", lambda self, *_: {"accuracy": accuracies[self.epochs_done]})
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setenv("SPY_STOPS_AT", "8")
        fit(tmp_path / "here", SPY)
    assert f"lightning fit --config {tmp_path}/here/config.yaml --ckpt_path last" in caplog.text
    there = (tmp_path / "here").rename(tmp_path / "there")
    assert main(["fit", "--config", str(there / "config.yaml"), "--ckpt_path", "last"]) == 0
    assert tiny.results(there)["epoch"] == 1


def test_a_failed_save_leaves_the_earlier_checkpoint(tmp_path):
    ReplacingCheckpointIO().save_checkpoint({"epoch": 1}, tmp_path / "last.ckpt")
    before = tiny.snapshot(tmp_path)
    with pytest.raises(TypeError, match="pickle"):
        ReplacingCheckpointIO().save_checkpoint({"epoch": (step for step in [2])}, tmp_path / "last.ckpt")
    assert tiny.snapshot(tmp_path) == before


def test_a_trial_leaves_nothing_behind(fit_args, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(fit_args(None, "--trainer.fast_dev_run=true")) == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_recipe_ignores_seeds_paths_and_logging(fit, finished, backbone, tmp_path):
    copy, recipe = shutil.copytree(backbone(), tmp_path / "copy"), tiny.results(finished)["recipe"]
    same = ["--seed_everything=3", "--ood.track_size=0", "--trainer.log_every_n_steps=5"]
    assert fit(tmp_path / "same", *same, model=copy)["recipe"] == recipe
    changes = [
        "--model.lr=1e-3",
        "--data.sample_seed=1",
        "--trainer.limit_train_batches=2",
        f"--model.backbone={backbone(seed=1)}",
    ]
    others = {fit(tmp_path / str(number), change, *same)["recipe"] for number, change in enumerate(changes)}
    assert len(others | {recipe}) == len(changes) + 1


def test_the_saved_config_repeats_the_run(finished, tmp_path):
    assert main(["fit", "--config", str(finished / "config.yaml"), "--run_dir", str(tmp_path)]) == 0
    assert tiny.results(tmp_path) == tiny.results(finished)


@pytest.mark.parametrize("stop", [3, 10, 17])
@pytest.mark.slow
def test_a_stopped_run_continues_with_the_batches_that_it_has_not_seen(
    fit, fit_args, refused, backbone, tmp_path, monkeypatch, stop
):
    """Its checkpoint is the last epoch's, none at all, or one from the middle of an epoch."""
    still, run = backbone(dropout=0.0), tmp_path / "stopped"
    periodic = {"dirpath": str(run / "steps"), "every_n_train_steps": stop, "filename": "mid"}
    options = [SPY, "--trainer.max_epochs=3"]
    whole = fit(tmp_path / "whole", *options, model=still)
    if stop == 17:
        options.append(f"--trainer.callbacks+={{class_path: ModelCheckpoint, init_args: {periodic}}}")
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setenv("SPY_STOPS_AT", str(stop))
        fit(run, *options, model=still)
    assert "--ckpt_path last" in refused(fit_args(run, *options, model=still))
    assert "model.lr was 0.003 and is now 0.1" in refused(
        fit_args(run, *options, "--model.lr=0.1", "--ckpt_path=last", model=still)
    )

    resumed = fit(run, *options, f"--ckpt_path={run / 'steps/mid.ckpt' if stop == 17 else 'last'}", model=still)
    assert spied(run)["rows"] == spied(tmp_path / "whole")["rows"][{3: 0, 10: 7, 17: 17}[stop] :]
    assert resumed == whole
    for key in ("train/loss", "val/loss", "track/new_intents/gnome/auroc"):
        assert tiny.logged(run, key) == tiny.logged(tmp_path / "whole", key)


def test_validate_and_test_read_a_run_and_change_nothing(finished, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    before, results = tiny.snapshot(finished), tiny.results(finished)
    validation = dict(tiny.logged(finished, "val/loss"))
    for args, expected in [
        (["test", "--run_dir", finished], results["test"]["loss"]),
        (["test", "--config", finished / "config.yaml", "--ckpt_path", "best"], results["test"]["loss"]),
        (["validate", "--ckpt_path", finished / "checkpoints/last.ckpt"], validation[2]),
    ]:
        assert main([*map(str, args), "--trainer.enable_progress_bar=true"]) == 0
        assert str(expected)[:6] in capsys.readouterr().out
    assert tiny.snapshot(finished) == before
    assert not list(tmp_path.iterdir())


def test_the_parts_work_with_a_plain_trainer_and_checkpoints_load(finished, backbone, tmp_path):
    data = BenchmarkData("quickstart", caps={"train": 32, "validation": 20})
    module = Classifier(data.classes, backbone(), loss=Margin(weight=1), recadam=Recall(midpoint=1))
    trainer = Trainer(max_epochs=1, callbacks=[OODTracker(["md_ft"])], logger=CSVLogger(tmp_path), accelerator="cpu")
    trainer.fit(module, data)
    assert len(tiny.logged(trainer.log_dir, "track/new_intents/md_ft/auroc")) == 2
    assert (
        Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, weights_only=True).classes
        == data.classes
    )
    loaded, table = (
        Classifier.load_from_checkpoint(finished / "checkpoints/best.ckpt").eval(),
        tiny.scores(finished, "test"),
    )
    assert [loaded.classes[label] for label in loaded(table["text"])["logits"].argmax(1)] == table["prediction"]
    assert loaded("where is my parcel")["logits"].shape == (1, 10)
