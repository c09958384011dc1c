"""The detectors since GNOME in whole runs, and the open intent protocol."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_ood.cli import main
from lightning_ood.data import BenchmarkData
from lightning_ood.detectors import FLatS, ReAct
from lightning_ood.encoders.cache import read_features
from lightning_ood.experiments.reporting import write_report
from lightning_ood.runs.directory import Run
from lightning_ood.scoring import supplies
from lightning_ood.scoring.views import View
from tests import tiny


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def features(run, split, view):
    return read_features(Run(Path(run)).features(split, View.parse(view)))


def test_a_finished_run_supplies_the_head_and_the_background(finished, monkeypatch):
    shutil.copytree(finished, "run")
    monkeypatch.setattr(supplies, "background_texts", lambda: tiny.scores("run", "other_style")["text"])
    assert main(["evaluate", "run", "--detectors=react,flats"]) == 0
    head = [tiny.weights("run", "best")[f"network.model.classifier.out_proj.{name}"] for name in ("weight", "bias")]
    needs = {"head": head, "background": features("run", "other_style", "ft.last_cls")}
    for name, detector in {"react": ReAct(), "flats": FLatS()}.items():
        train, test = (features("run", split, detector.usual_view) for split in ("train", "test"))
        assert tiny.scores("run", "test")[name] == pytest.approx(detector.fit(train, **needs).score(test), abs=1e-5)


@torch.no_grad()
def test_the_likelihood_ratio_is_that_of_transformers_own_losses(fit, finished, backbone):
    with torch.enable_grad():
        fit("lm", "--trainer.max_epochs=1", "--ood.track_size=0", overlays=["gpt2"], model=backbone("gpt2"))
    shutil.copytree(finished, "run")
    assert main(["evaluate", "run", "--lm_run=lm", "--detectors=likelihood_ratio,likelihood_ratio+per_token"]) == 0
    base, tuned = (AutoModelForCausalLM.from_pretrained(backbone("gpt2")) for _ in range(2))
    tuned.load_state_dict({key.removeprefix("network.model."): value for key, value in tiny.weights("lm").items()})
    stored, tokenizer = tiny.scores("run", "new_intents"), AutoTokenizer.from_pretrained(backbone("gpt2"))
    for row, text in enumerate(stored["text"][:5]):
        ids = torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]])
        gap = float(tuned(ids, labels=ids).loss - base(ids, labels=ids).loss)
        assert stored["likelihood_ratio+per_token"][row] == pytest.approx(gap, abs=1e-4)
        assert stored["likelihood_ratio"][row] == pytest.approx(gap * (ids.shape[1] - 1), abs=1e-3)


@pytest.mark.parametrize(
    ("name", "classes", "tested"),
    [("open_banking77_25", 19, 3080), ("open_banking77_50", 38, 3080), ("open_clinc_75", 112, 5700)],
)
def test_the_protocol_scores_the_whole_test_file(name, classes, tested, real_data, monkeypatch):
    monkeypatch.setenv("LIGHTNING_OOD_DATA", str(real_data))
    first, second = (BenchmarkData(name, sample_seed=draw).corpus for draw in (0, 1))
    assert (len(first.classes), len(first.test) + len(first.ood["open"])) == (classes, tested)
    assert first.classes != second.classes and len(set(first.train.texts) & set(first.validation.texts)) < 5


def test_the_protocols_figures_are_scikit_learns_and_draws_are_averaged(backbone, monkeypatch, tmp_path, capsys):
    (folder := tmp_path / "data/open_set/banking77").mkdir(parents=True)
    for split, (texts, labels) in {"train": (tiny.TEXTS, tiny.LABELS), "test": (tiny.TEST, tiny.TRUTH)}.items():
        tiny.FRAMES["pandas"]({"text": texts, "category": labels}).to_csv(folder / f"{split}.csv", index=False)
    monkeypatch.setenv("LIGHTNING_OOD_DATA", str(tmp_path / "data"))
    monkeypatch.setattr("lightning_ood.catalogue.open_intent._VALIDATION_ROWS", 200)
    quiet = ["--trainer.logger=false", "--trainer.max_epochs=1", "--report.enabled=false", "--ood.detectors=msp"]
    for draw in "01":
        options = [f"--model.backbone={backbone()}", f"--data.sample_seed={draw}", f"--run_dir={draw}"]
        assert main(["fit", "--config=open_intent", *quiet, *options]) == 0
    assert main(["evaluate", "0", "1", "--detectors=max_logit"]) == 0
    assert "Open intents: F1" in capsys.readouterr().out

    test, outside, results = tiny.scores("0", "test"), tiny.scores("0", "open"), tiny.results("0")
    familiar = -features("0", "validation", "ft.logits").amax(1).numpy()
    rejected = [
        (1 + (familiar >= each).sum()) / (1 + len(familiar)) <= 0.2 for each in test["max_logit"] + outside["max_logit"]
    ]
    truth = test["label"] + ["open"] * len(outside["text"])
    answers = np.where(rejected, "open", test["prediction"] + outside["prediction"])
    f1 = f1_score(truth, answers, labels=[*results["classes"], "open"], average=None)
    expected = {"f1_open": f1[-1], "f1_known": f1[:-1].mean(), "accuracy": accuracy_score(truth, answers)}
    assert results["open_intent"]["max_logit"]["0.2"] == pytest.approx(expected)

    report = write_report([Run(Path(draw)) for draw in "01"], Path("report.html"), None)
    [table] = (part for part in report.parts if part.name == "open_banking77_50")
    rows = {(row["Detector"], row.get("α")): row for row in table.rows}
    mean = np.mean([tiny.results(draw)["open_intent"]["msp"]["0.1"]["accuracy"] for draw in "01"])
    assert (rows["msp", "0.1"]["Runs"], rows["msp", "0.1"]["Accuracy"].value) == (2, pytest.approx(mean))
    assert rows["KNNCL", None]["F1 open"].percent == "84.28"
