"""What a user of Lightning expects: `predict`, a DataModule from lists, class paths, and a way on to a guard."""

import json

import pytest
import torch
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader

from lightning_ood import Guard
from lightning_ood.callbacks import OODTracker
from lightning_ood.cli import main
from lightning_ood.data import ListData, PairData
from lightning_ood.detectors import ViM
from lightning_ood.errors import UserError
from lightning_ood.modules import BagOfWords, BiLSTM, Classifier, Generator, LanguageModel, PairClassifier
from tests import tiny
from tests.test_docs import blocks

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_checkpointing": False, "logger": False}


def column(batches, name):
    return torch.cat([batch[name] for batch in batches])


@pytest.fixture
def data():
    ood = {"new": tiny.NEW_INTENTS[:20]}
    return ListData(tiny.TEXTS[:150], tiny.LABELS[:150], test=(tiny.TEST[:37], tiny.TRUTH[:37]), ood=ood)


def test_predict_gives_a_row_for_each_text_from_any_usual_loader(data, backbone):
    module, texts = Classifier(data.classes, backbone()), tiny.TEST[:37]
    expected = module.eval()(texts)["logits"].detach()
    batches = Trainer(**QUIET).predict(module, datamodule=data)
    assert [row for batch in batches for row in batch["rows"]] == list(range(37))
    assert [each for batch in batches for each in batch["prediction"]] == [
        data.classes[at] for at in expected.argmax(1)
    ]
    torch.testing.assert_close(column(batches, "logits"), expected)
    for rows in (texts, [(text, 0) for text in texts], [{"text": text, "id": 1} for text in texts]):
        torch.testing.assert_close(column(Trainer(**QUIET).predict(module, DataLoader(rows, 2)), "logits"), expected)
    for loader in (DataLoader([{"sentence": "a"}]), DataLoader([("text", "label")] * 4, 4, collate_fn=list)):
        with pytest.raises(UserError, match="list of texts"):
            Trainer(**QUIET).predict(module, loader)


def test_the_datas_classes_are_matched_with_the_modules_by_name(data, backbone):
    module = Classifier([*reversed(data.classes), "further"], backbone())
    [tested] = Trainer(**QUIET).test(module, datamodule=data, verbose=False)
    names = [each for batch in Trainer(**QUIET).predict(module, datamodule=data) for each in batch["prediction"]]
    assert tested["test/accuracy"] == pytest.approx(sum(map(str.__eq__, names, tiny.TRUTH)) / 37)
    assert [data.classes[label] for label in data.corpus.test.labels] == tiny.TRUTH[
        :37
    ] and data.classes == module.classes
    with pytest.raises(UserError, match="11 classes, and the model 2"):
        Trainer(**QUIET).test(Classifier(["a", "b"], backbone()), datamodule=data)


def test_every_other_module_predicts_too(data, backbone):
    model = LanguageModel(backbone("gpt2", dropout=0.0))
    totals, counts = model.network(model.tokenize(tiny.TEST[:37]))
    torch.testing.assert_close(column(Trainer(**QUIET).predict(model, datamodule=data), "loss"), totals / counts)
    pairs = PairData("questions", caps={"targets": 21}, batch_size=8)
    modules = [PairClassifier(backbone()), BagOfWords(pairs.vocabulary), BiLSTM(pairs.vocabulary)]
    for module, name in [*((each, "logits") for each in modules), (Generator(backbone=backbone("bart")), "loss")]:
        found = column(Trainer(**QUIET).predict(module, datamodule=pairs), name)
        plain = column(Trainer(**QUIET).predict(module, DataLoader(pairs.split("test").pairs, 2)), name)
        assert found.shape == (21,)
        torch.testing.assert_close(plain, found, atol=1e-4, rtol=1e-4)


def test_the_command_writes_the_checkpoints_answers(finished, tmp_path, capsys):
    stored = tiny.scores(finished, "test")
    capsys.readouterr()
    assert main(["predict", f"--run_dir={finished}"]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [(row["text"], row["prediction"]) for row in rows] == list(
        zip(stored["text"], stored["prediction"], strict=True)
    )
    (tmp_path / "in.json").write_text(json.dumps([{"text": text, "id": 7} for text in stored["text"][:3]]))
    assert (
        main(["predict", f"--run_dir={finished}", f"--input={tmp_path}/in.json", f"--output={tmp_path}/in.json"]) == 2
    )
    assert (
        main(["predict", f"--run_dir={finished}", f"--input={tmp_path}/in.json", f"--output={tmp_path}/out.json"]) == 0
    )
    written = json.loads((tmp_path / "out.json").read_text())
    assert [row["confidence"] for row in written] == pytest.approx(stored["confidence"][:3], abs=1e-5)
    assert written[0]["id"] == 7


@pytest.mark.parametrize("options", [{}, {"loss": "prototype"}, {"lora": {}}, {"freeze_encoder": True}], ids=str)
def test_a_trained_module_becomes_a_guard_with_its_labels(options, data, backbone, tmp_path):
    module = Classifier(data.classes, backbone(), lr=3e-3, **options)
    trainer = Trainer(max_epochs=int(module.fine_tunes), callbacks=[OODTracker([ViM()], track_size=16)], **QUIET)
    if module.fine_tunes:
        with pytest.raises(UserError, match="not been trained"):
            Guard.from_module(module, data)
    trainer.fit(module, datamodule=data)
    assert ("track/new/vim/auroc" in trainer.callback_metrics) == module.fine_tunes
    logits = module.eval()(tiny.FRESH)["logits"]
    guard = Guard.from_module(module, data, detector="fdbd" if module.fine_tunes else "auto")
    with torch.no_grad():
        for weights in module.parameters():
            weights.zero_()
    guard.save(tmp_path)
    verdicts = Guard.load(tmp_path).predict(tiny.FRESH)
    assert [each.confidence for each in verdicts] == pytest.approx(logits.softmax(1).amax(1).tolist(), abs=1e-3)
    assert guard.guarantee == "exact"


def test_lists_are_checked():
    with pytest.raises(UserError, match=r"test labels\[1\]"):
        ListData(tiny.TEXTS, tiny.LABELS, test=(["a", "b"], ["track_order", None]))
    with pytest.raises(UserError, match="takes a pair"):
        ListData(tiny.TEXTS, tiny.LABELS, validation=["a", "b"])


@pytest.mark.parametrize(
    "option", ["callbacks+=lightning.pytorch.callbacks.ModelSummary", "logger=lightning.pytorch.loggers.CSVLogger"]
)
def test_a_class_path_of_the_other_lightning_gets_the_right_hint(option, fit_args, refused, tmp_path):
    assert "write\npytorch_lightning for lightning.pytorch" in refused(fit_args(tmp_path, f"--trainer.{option}"))


def test_the_page_on_own_models_runs(backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [code] = (code for code in blocks("docs/own-model.md", "python") if "ListData" in code)
    names = {"texts": tiny.TEXTS[:150], "labels": tiny.LABELS[:150], "unfamiliar": tiny.NEW_INTENTS}
    exec(code.replace('"fast"', repr(backbone())), names)
    assert names["guard"].classes == sorted(set(tiny.LABELS))
