"""`paraphrase fit`, `evaluate` and `rca`, and the plain `fit` of each model, with tiny backbones."""

import os
import shutil
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score

from lightning_ood.cli import main
from lightning_ood.cli.configs import shipped_configs
from lightning_ood.data import PairData
from lightning_ood.modules.pairs import PairModule
from lightning_ood.paraphrase import Predictor, rca
from lightning_ood.paraphrase.formulas import METHODS, ROLES, calibrate, choose_c
from lightning_ood.runs.directory import Run
from tests import tiny
from tests.pages import Page

SAMPLE = PairData("questions").corpus
SMALL = tiny.FEW_PAIRS


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def command(pair_args):
    return pair_args


@pytest.mark.parametrize("name", [name for name in shipped_configs() if name.startswith(("pairs-", "paraphrase-"))])
def test_every_shipped_config_loads(name, capsys):
    first = ["--config=paraphrase-qqp"] * (name == "paraphrase-cpu")
    with pytest.raises(SystemExit, match="0"):
        main(["fit", *first, f"--config={name}", "--print_config"])
    printed, written = yaml.safe_load(capsys.readouterr().out), yaml.safe_load(shipped_configs()[name].read_text())
    assert all(written[key].items() <= printed[key].items() for key in ("data", "trainer"))


def test_the_figures_are_scikit_learns(run):
    results = tiny.results(run)
    assert list(results["transfer"]) == ["questions", "statements"]
    for target, methods in results["transfer"].items():
        table = tiny.scores(run, target)
        assert tuple(methods) == (*METHODS, "blend")
        for method, metrics in methods.items():
            labels, scores = table["label"], np.array(table[method])
            expected = accuracy_score(labels, scores > 0), f1_score(labels, scores > 0, average="macro")
            assert (metrics["accuracy"], metrics["macro_f1"]) == pytest.approx(expected)
            assert metrics["auroc"] == pytest.approx(roc_auc_score(labels, scores))
        assert results["truncated"][target] == sum(table["truncated"]) > 0
    positive = tiny.results(run / "models/positive")["transfer"]["statements"]["positive"]
    assert positive["auroc"] == results["transfer"]["statements"]["oodp"]["auroc"]


def test_each_model_is_the_plain_fit_of_its_config_and_learns_from_its_own_rows(run, monkeypatch):
    seen, step = [], PairModule.training_step

    def watched(self, batch, number):
        seen.extend(batch["labels"].tolist())
        return step(self, batch, number)

    monkeypatch.setattr(PairModule, "training_step", watched)
    for role, labels in zip(ROLES, [{1: 21}, {0: 21}, {0: 21, 1: 21}, {0: 21, 1: 21}], strict=True):
        seen.clear()
        config = f"--config={run}/models/{role}/config.yaml"
        assert main(["fit", config, f"--run_dir={role}", "--track.size=0", *SMALL]) == 0
        assert Counter(seen) == labels
        assert tiny.results(role)["recipe"] == tiny.results(run / "models" / role)["recipe"]
        torch.testing.assert_close(tiny.weights(role), tiny.weights(run / "models" / role, "best"), atol=0, rtol=0)
    assert main(["test", "--run_dir=classifier"]) == 0


def test_c_and_the_weibull_come_from_no_target(run, command):
    assert main(command("fit", "--run_dir=other", "--data.targets=[]", "--data.caps.test=6")) == 0
    assert tiny.results("other")["calibration"] == tiny.results(run)["calibration"]
    held = {key: np.array(values) for key, values in tiny.scores(run, "validation").items()}
    expected = calibrate(held["distribution"], choose_c(held["positive"], held["label"].tolist()), "validation")
    assert tiny.results(run)["calibration"] == asdict(expected)


def test_a_sample_chooses_c_for_a_finished_run(run, capsys, refused):
    held, before = pd.DataFrame(tiny.scores(run, "validation"))[:12], tiny.snapshot(run)
    held[["text1", "text2", "label"]].to_csv("sample.csv")
    assert main(["paraphrase", "evaluate", str(run), "--calibration=sample.csv"]) == 0
    printed = float(capsys.readouterr().out.partition("--c ")[2].split()[0])
    assert printed == pytest.approx(choose_c(held["positive"].to_numpy(), held["label"].tolist()), abs=1e-3)
    assert tiny.snapshot(run) == before
    pd.DataFrame(tiny.scores(run, "statements")).to_csv("sample.csv")
    assert "chosen on test data" in refused(["paraphrase", "evaluate", run, "--calibration=sample.csv"])


def test_test_pairs_never_choose_c(run, command, refused):
    pd.DataFrame(tiny.scores(run, "validation")).to_csv("both.csv")
    pd.DataFrame(tiny.scores(run, "statements")).to_csv("train.csv")
    files = ["--data.train=train.csv", "--data.validation=both.csv", "--data.test=both.csv"]
    assert "none that is also a test pair" in refused(command("fit", *files))


def test_a_word_model_sends_none_of_its_words_to_wandb(tmp_path):
    options = ["--data.benchmark=questions", *SMALL, "--trainer.logger=true", "--trainer.max_epochs=1"]
    # In full, since wandb's own process may have started in another working folder.
    assert main(["fit", "--config=pairs-bow", *options, f"--run_dir={tmp_path / 'run'}"]) == 0
    sent = b"".join(tiny.snapshot("run/wandb").values())
    assert b"variant" in sent
    assert b"vocabulary" not in sent


def test_a_given_c_and_one_from_a_sample(command, capsys):
    quick = ["--trainer.max_epochs=0", "--data.targets=[]"]
    assert main(command("fit", "--run_dir=given", "--c=2.5", *quick)) == 0
    assert "C = 2.5, as given" in capsys.readouterr().out
    assert Predictor.load("given").c == 2.5
    sample = SAMPLE.targets["statements"].take([SAMPLE.targets["statements"].labels.index(label) for label in (0, 1)])
    pd.DataFrame({"text1": sample.texts, "text2": sample.seconds, "label": sample.labels}).to_csv("sample.csv")
    assert main(command("fit", "--run_dir=chosen", "--data.calibration=sample.csv", *quick)) == 0
    losses = tiny.scores("chosen", "calibration")["positive"]
    assert Predictor.load("chosen").c in (pytest.approx(np.mean(losses)), pytest.approx(max(losses) + 0.5))
    assert tiny.results("chosen")["calibration"]["c_from"] == "calibration"


def test_a_stopped_run_is_taken_up_and_finished_models_are_skipped(run, command, refused, monkeypatch, capsys):
    trained, start = [], PairModule.on_train_start

    def watched(self):
        trained.append(self.variant)
        if len(trained) == 3:
            raise InterruptedError
        start(self)

    monkeypatch.setattr(PairModule, "on_train_start", watched)
    with pytest.raises(InterruptedError):
        main(command("fit"))
    folder = "runs/paraphrase-quickstart/seed-0"
    advice = refused(["paraphrase", "evaluate", folder]).partition("Continue it: lightning ")[2]
    assert Run(Path(folder)).model("distribution").resume_command == f"lightning {advice.strip()}"
    assert "generator.lr was 0.003 and is now 0.1" in refused(
        command("fit", f"--run_dir={folder}", "--generator.lr=0.1")
    )
    assert main(advice.split()) == main(command("fit")) == 0
    assert trained == ["positive", "negative", "distribution", "distribution", "classifier"]
    assert "had finished already" in capsys.readouterr().out
    assert tiny.results(folder) == tiny.results(run)


@pytest.mark.slow
def test_two_processes_equal_one(command):
    ddp = ["--trainer.devices=2", "--trainer.strategy=ddp"]
    settings = ["--data.batch_size=20", "--generator.lr=1e-4", "--classifier.lr=1e-4", "--generator.both_orders=true"]
    done = tiny.command(command("fit", *settings, *ddp, dropout=0.0))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Score a file") == 1
    assert main(command("fit", "--run_dir=one", *settings, dropout=0.0)) == 0
    one, two = (tiny.scores(path, "statements") for path in ("one", "runs/paraphrase-quickstart/seed-0"))
    for role in ROLES:
        assert two[role] == pytest.approx(one[role], abs=1e-3)


def test_evaluate_computes_only_what_is_missing(run, passes, capsys, refused):
    shutil.copytree(run, "run", ignore=shutil.ignore_patterns("models", "wandb"))
    table = pd.DataFrame(tiny.scores(run, "statements"))
    table[["text1", "text2", "label"]].to_csv("mine.csv")
    for _ in range(2):
        assert main(["paraphrase", "evaluate", "run", "--targets", "mine.csv"]) == 0
        assert passes == {"Conditional": 96, "Joint": 24, "CrossEncoder": 24}
    results = tiny.results("run")
    assert results["transfer"]["mine"] == results["transfer"]["statements"]
    cell = " / ".join(
        f"{100 * results['transfer']['mine']['gap'][key]:.1f}" for key in ("macro_f1", "accuracy", "auroc")
    )
    assert any(line.split()[1:2] == ["gap"] and line.endswith(cell) for line in capsys.readouterr().out.splitlines())
    assert main(["paraphrase", "evaluate", "run", "--c=99"]) == 0
    assert "oodp         33.3 / 50.0 /" in capsys.readouterr().out  # Every pair is then a paraphrase.
    assert tiny.results("run") == results
    assert "other pairs under the name 'statements'" in refused(
        ["paraphrase", "evaluate", "run", "--targets=statements"]
    )


def test_commands_for_the_other_task_point_to_the_right_one(run, finished, refused, tmp_path):
    (tmp_path / "new.csv").write_text("text,text1,text2\na,b,c\n")
    assert "paraphrase evaluate" in refused(["evaluate", run])
    assert "paraphrase score" in refused(["score", run, "new.csv"])
    assert "lightning evaluate" in refused(["paraphrase", "evaluate", finished])
    assert "paraphrase fit" in refused(["paraphrase", "score", finished, "new.csv"])


@pytest.mark.slow
def test_tracking_wandb_and_the_report(run, finished):
    positive = run / "models/positive"
    for key, epochs in {"track/statements/positive/auroc": [0, 1], "val/loss": [1]}.items():
        logged = [(row["epoch"], row[key]) for row in tiny.wandb_history(positive) if key in row]
        assert logged == tiny.logged(positive, key)
        assert [epoch for epoch, _ in logged] == epochs
    final = tiny.results(positive)["transfer"]["statements"]["positive"]["auroc"]
    assert tiny.logged(positive, "track/statements/positive/auroc")[1] == (1, final)  # The sample is the whole target.
    keys = {key for row in tiny.wandb_history(run) for key in row}
    assert {"transfer/statements/gapx/macro_f1", "plots/unfamiliarity.path", "tables/transfer.path"} <= keys
    assert {"unfamiliarity λ", "statements", "distribution"} <= Page(run / "report.html").picture_texts
    assert main(["report", str(run), str(finished), "--export=out"]) == 0
    rows = pd.read_csv("out/transfer.csv").set_index(["Metric", "Predictor"])
    assert rows.loc[("AUROC", "idp"), "to statements"] == pytest.approx(
        tiny.results(run)["transfer"]["statements"]["idp"]["auroc"]
    )
    assert os.path.exists("out/detectors.csv")  # noqa: PTH110


@pytest.mark.parametrize("name", ["bow", "bilstm", "bert", "bart"])
@pytest.mark.slow
def test_each_baseline_learns_its_training_pairs(name, backbone):
    train = SAMPLE.train.take(range(40))
    pd.DataFrame({"text1": train.texts, "text2": train.seconds, "label": train.labels}).to_csv("seen.csv")
    model = [f"--model.backbone={backbone(name, 0.0)}"] if name in ("bert", "bart") else []
    data = ["--data.train=seen.csv", "--data.validation=held.csv", "--data.test=test.csv"]
    pd.DataFrame({"text1": ["e", "f"], "text2": ["g", "h"], "label": [0, 1]}).to_csv("test.csv")
    pd.DataFrame({"text1": ["a", "b"], "text2": ["c", "d"], "label": [0, 1]}).to_csv("held.csv")
    training = ["--model.lr=5e-3", "--trainer.max_epochs=25", "--trainer.check_val_every_n_epoch=25", "--track.size=0"]
    assert (
        main(["fit", f"--config=pairs-{name}", "--config=cpu", "--run_dir=run", *model, *data, *training, *SMALL]) == 0
    )
    assert main(["paraphrase", "evaluate", "run", "--targets=seen.csv"]) == 0
    results = tiny.results("run")
    assert results["transfer"]["seen"][results["variant"]]["auroc"] > 0.9
    assert "40 pair(s) of seen are also train pairs" in results["departures"]


def test_rca_is_the_difference_of_two_accuracies_and_takes_up_a_stopped_run(command, monkeypatch, capsys, refused):
    learnt, fit, accuracy = [], rca._fit, rca._accuracy
    outcomes = iter([0.8, 0.5, InterruptedError, 0.7, 0.6, 0.5, 0.8])

    def watched(job, module, pairs, seed):
        learnt.append(pairs)
        return fit(job, module, pairs, seed)

    def given(job, pairs, seed):
        if (outcome := next(outcomes)) is InterruptedError:
            raise outcome
        assert 0 <= accuracy(job, pairs, seed) <= 1
        return outcome

    def labels(module, pairs, placement):
        return [len(text) % 2 for text in pairs.texts]

    monkeypatch.setattr(rca, "_fit", watched)
    monkeypatch.setattr(rca, "_labels", labels)
    monkeypatch.setattr(rca, "_accuracy", given)
    with pytest.raises(InterruptedError):
        main(command("rca", "--rca.repeats=2", "--run_dir=run"))
    assert main(refused(["paraphrase", "evaluate", "run"]).partition("Continue it: lightning ")[2].split()) == 0
    found = tiny.results("run")["rca"]
    assert found["targets"] == pytest.approx({"statements": 0.3})
    assert (found["same_source"]["mean"], found["same_source"]["deviation"]) == pytest.approx((-0.1, 0.08**0.5))
    assert "30.00" in capsys.readouterr().out
    first, source, target, *repeats = (set(each.pairs) for each in learnt)
    assert all(each.labels == labels(None, each, None) for each in learnt[1:])
    assert list(map(len, learnt)) == [32] + [10] * 6
    assert source <= set(SAMPLE.train.pairs) and target <= set(SAMPLE.targets["statements"].pairs)
    assert not first & source.union(*repeats) and not repeats[0] & repeats[1]
    assert main(["report", "run"]) == 0


def test_rca_needs_no_labels_of_a_target_and_counts_what_is_cut(command, capsys):
    target = SAMPLE.targets["statements"]
    pd.DataFrame({"text1": target.texts, "text2": target.seconds}).to_csv("mine.csv")
    options = ["--rca.repeats=2", "--data.targets=mine.csv", "--classifier.max_length=8", "--run_dir=run"]
    assert main(command("rca", *options)) == 0
    assert tiny.results("run")["truncated"]["mine"] == 10
    assert "mine 10" in capsys.readouterr().out
