"""The probing tasks and classifiers, CKA, and both during a run."""

import http.server
import json
import threading
from collections import Counter
from functools import partial
from random import Random

import numpy as np
import pytest
import torch

from lightning_ood import probing
from lightning_ood.callbacks.probing import Prober, ProbeSettings
from lightning_ood.catalogue import Split, senteval
from lightning_ood.corpus.probes import derive, sentences_of
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.metrics.functional import linear_cka
from lightning_ood.modules import Classifier
from tests import tiny
from tests.tiny import TEXTS


def examples(classes, informative, size):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(3 * size) % classes
    features = torch.randn(3 * size, 12, generator=generator) + 5 * torch.eye(12)[labels]
    if not informative:
        labels = labels[torch.randperm(len(labels), generator=generator)]
    return list(zip(features.split(size), labels.split(size), strict=True))


@pytest.mark.parametrize("classes", [2, 6])
@pytest.mark.parametrize("classifier", probing.CLASSIFIERS.values())
def test_probes_find_an_answer_only_where_there_is_one(classifier, classes, monkeypatch):
    monkeypatch.setattr(probing, "_GRID", probing._GRID[::18])
    with torch.inference_mode():
        assert classifier(*examples(classes, True, 600)) > 0.97
        assert classifier(*examples(classes, False, 600)) == pytest.approx(1 / classes, abs=0.06)


def test_the_test_labels_choose_nothing():
    train, validation, (features, labels) = examples(2, False, 200)
    right, wrong = (probing.logistic(train, validation, (features, each)) for each in (labels, 1 - labels))
    assert right + wrong == pytest.approx(1)


def test_cka_equals_its_kernel_form_and_ignores_rotation_shift_and_scale():
    x, y = np.random.default_rng(0).normal(size=(2, 30, 50))
    y = y[:, :7] + x[:, :7]

    def hsic(first, second, n=30):  # Equation 5 of Song et al. (2012).
        k, m = (each @ each.T - np.diag(np.diag(each @ each.T)) for each in (first, second))
        return np.trace(k @ m) + k.sum() * m.sum() / ((n - 1) * (n - 2)) - 2 * (k @ m).sum() / (n - 2)

    expected = hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y))
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    assert linear_cka(x, y) == pytest.approx(expected)
    assert abs(linear_cka(*torch.from_numpy(np.random.default_rng(1).normal(size=(2, 50, 384))))) < 0.1
    assert linear_cka(x, 3 * x @ torch.linalg.qr(x.T @ x + torch.eye(50)).Q + 9) == pytest.approx(1)
    assert linear_cka(x, torch.ones(30, 2)) is None


@pytest.mark.parametrize("seed", range(8))
def test_derived_tasks(seed):
    random = Random(seed)
    words, longest = ["a", "b", "c", "d", "e,", "नाम"], random.choice([5, 9, 40])
    texts = [" ".join(random.choices(words, k=random.randint(1, longest))) for _ in range(random.randint(200, 900))]
    tasks = derive(sentences_of(texts), 300)
    for task in tasks.values():
        assert 60 <= task.size <= 300
        assert len({text for split in task for text in split.texts}) == task.size
        assert all(len(set(Counter(split.labels).values())) == 1 for split in task)
    lengths = sorted(
        (len(text.split()), label)
        for split in tasks["sentlen"]
        for text, label in zip(split.texts, split.labels, strict=True)
    )
    assert [label for _, label in lengths] == sorted(label for _, label in lengths)
    assert len(dict(lengths)) == len(set(lengths))  # One length, one bin.
    for split in tasks["bshift"]:
        assert split.labels == [0, 1] * (len(split) // 2)
        for original, twin in zip(map(str.split, split.texts[::2]), map(str.split, split.texts[1::2]), strict=True):
            first, second = (at for at, word in enumerate(original) if twin[at] != word)
            assert 0 < first == second - 1
            assert (twin[first], twin[second]) == (original[second], original[first])
            assert "e," not in twin[first : second + 1]


def test_long_texts_give_their_sentences_and_unspaced_ones_no_task():
    assert sorted(sentences_of(["One two. Three!<br />Four five", "one  two.", "x " * 29])) == [
        ["Four", "five"],
        ["One", "two."],
        ["Three!"],
    ]
    assert Prober(ProbeSettings(source="derived"), None).prepare(Split([f"注文{n}" for n in range(99)]), 64) is None


def write_senteval(folder):
    folder.mkdir(parents=True)
    for name, classes in [("sentence_length.txt", "012345"), ("bigram_shift.txt", "OI")]:
        parts = ["tr"] * 240 + ["va"] * 60 + ["te"] * 60
        rows = [f'{part}\t{classes[row % len(classes)]}\t7\t"{TEXTS[row]}\n' for row, part in enumerate(parts)]
        (folder / name).write_text("".join(rows))


def prepared(**settings):
    prober = Prober(ProbeSettings(**settings), None)
    return prober.prepare(tiny.CORPUS.train, 64), prober.tasks


def test_sentevals_files_are_read_from_the_data_folder(tmp_path, monkeypatch):
    write_senteval(tmp_path / "senteval")
    monkeypatch.setenv("LIGHTNING_OOD_DATA", str(tmp_path))
    record, tasks = prepared(size="all")
    assert record["source"] == "senteval"
    assert tasks["bshift"].test == Split([f'"{text}' for text in TEXTS[300:360]], [0, 1] * 30)
    assert prepared(size=120)[0]["sizes"]["sentlen"] == {"train": 72, "validation": 18, "test": 30}
    assert prepared(source="derived")[0]["source"] == "derived"
    with (tmp_path / "senteval/bigram_shift.txt").open("a") as file:
        file.write("te\tX\ta b c\n")
    with pytest.raises(UserError, match=r"bigram_shift\.txt, row 361: a row must have"):
        prepared()


def test_they_are_downloaded_if_they_can_be_and_otherwise_derived(tmp_path, monkeypatch):
    write_senteval(tmp_path / "good")
    (tmp_path / "portal").mkdir()
    (tmp_path / "portal/sentence_length.txt").write_text("<html>Please log in</html>")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for place, cause in [("absent", "404"), ("portal", "not SentEval's file")]:
            monkeypatch.setattr(senteval, "URL", f"http://127.0.0.1:{server.server_port}/{place}")
            assert prepared()[0]["source"] == "derived"
            with pytest.raises(UserError, match=f"{cause}.*--probe.source derived"):
                prepared(source="senteval")
        monkeypatch.setattr(senteval, "URL", f"http://127.0.0.1:{server.server_port}/good")
        assert prepared()[0]["source"] == "senteval"
        server.shutdown()
    assert prepared(source="senteval")[0]["source"] == "senteval"


def test_probing_and_tracking_by_step_change_no_weight(fit, tmp_path, monkeypatch, backbone):
    monkeypatch.setattr(probing, "_GRID", probing._GRID[-1:])
    watching = ["--probe.size=60", "--probe.classifier=senteval", "--ood.track_every_n_steps=3", "--ood.track_size=40"]
    shared = ["--trainer.accumulate_grad_batches=2", "--data.batch_size=10"]
    on = fit(tmp_path / "on", *shared, *watching, "--ood.detectors=auto")
    off = fit(tmp_path / "off", *shared, "--ood.track_size=0", "--ood.detectors=auto")
    torch.testing.assert_close(tiny.weights(tmp_path / "on"), tiny.weights(tmp_path / "off"), atol=0, rtol=0)
    assert (on["recipe"], on["ood"], off["probes"]) == (off["recipe"], off["ood"], None)
    assert (on["probes"]["source"], on["probes"]["classifier"]) == ("derived", "senteval")
    for key in ["probe/sentlen", "probe/bshift", "cka/last_cls", "cka/avg_avg", "track/new_intents/auto/auroc"]:
        assert [epoch for epoch, _ in tiny.logged(tmp_path / "on", key)] == [0, 0.6, 1, 1.2, 1.8, 2]  # 5 steps an epoch
    assert {level for _, level in tiny.logged(tmp_path / "on", "probe/bshift_chance")} == {0.5}

    # The sample is the whole test split, so the last round can be worked out from the last checkpoint.
    texts, labels = (tiny.scores(tmp_path / "on", "test")[key] for key in ("text", "label"))
    tuned = Classifier.load_from_checkpoint(tmp_path / "on/checkpoints/last.ckpt")
    before, after = (
        each.values(texts, ["last_cls", "logits"], Placement())
        for each in (HuggingFaceEncoder(backbone()), tuned.network)
    )
    drift = dict(tiny.logged(tmp_path / "on", "cka/last_cls"))
    assert (drift[0], drift[2]) == pytest.approx((1, linear_cka(before["last_cls"], after["last_cls"])), abs=1e-5)
    right = np.array(tuned.classes)[after["logits"].argmax(1)] == labels
    assert dict(tiny.logged(tmp_path / "on", "track/accuracy"))[2] == pytest.approx(right.mean())


def test_any_logger_gets_the_scalars(fit, tmp_path):
    logger = {"class_path": "pytorch_lightning.loggers.CSVLogger", "init_args": {"save_dir": str(tmp_path), "name": ""}}
    fit(tmp_path / "run", f"--trainer.logger={json.dumps(logger)}", "--probe.size=60")
    for key in ("probe/sentlen", "cka/last_cls", "track/other_style/gnome/far95", "ood/new_intents/msp/auroc"):
        assert tiny.logged(tmp_path / "version_0", key) == tiny.logged(tmp_path / "run", key) != []


@pytest.mark.parametrize(
    "option", ["--probe.size=5", "--probe.source=mine", "--ood.track_every_n_steps=0", "--ood.detectors=[]"]
)
def test_wrong_settings(fit_args, refused, tmp_path, option):
    assert option[2:].partition("=")[0] in refused(fit_args(tmp_path / "run", option))
