"""The exported guard against the Python guard."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
import torch
from scipy.stats import betabinom
from tokenizers import Tokenizer

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.detectors import KNN, Detector
from lightning_ood.export import folder as export_folder
from lightning_ood.export import graph
from lightning_ood.export.onnx_guard import OnnxGuard
from lightning_ood.runs.directory import Run
from tests import tiny

pytestmark = pytest.mark.slow

ODD = [
    "",
    " ",
    None,
    float("nan"),
    7,
    "\ud800",
    "注文 📦",
    "my <pad> order",
    "where is it " * 200,
    "a " * 62,
    "a " * 63,
    "x" * 70_000,
    "a",
]
TEXTS = [*tiny.FRESH, *tiny.CORPUS.ood["other_style"].texts[:20], *ODD, "a " * 5_000_001]


class Length(Detector):
    def compute(self, features):
        return features.abs().sum(1)


class InNumpy(Detector):
    def compute(self, features):
        return torch.from_numpy(np.median(features.numpy(), axis=1))


def export(*args):
    assert main(["export", *map(str, args)]) == 0


def check_alike(exported, guard):
    """Within one calibration rank, and the same in all else."""
    for ours, theirs in zip(exported.predict(TEXTS, 0.2), guard.predict(TEXTS, 0.2), strict=True):
        ours, theirs = asdict(ours), asdict(theirs)
        assert theirs.pop("neighbours") is None
        assert ours["p_value"] == pytest.approx(theirs["p_value"], abs=1.001 / (guard.calibration_size + 1))
        if ours["p_value"] != theirs["p_value"]:
            ours |= {key: theirs[key] for key in ("p_value", "accepted", "reason")}
        near = {key: pytest.approx(value, rel=1e-3, abs=1e-3) for key, value in theirs.items() if type(value) is float}
        assert ours == theirs | near


@pytest.fixture(scope="module")
def run(finished, tmp_path_factory):
    path = shutil.copytree(finished, tmp_path_factory.mktemp("export") / "run")
    export(path)
    return path


def test_verdicts_are_the_python_guards(run):
    exported = OnnxGuard(run / "onnx")
    check_alike(exported, Guard.load(run))
    assert exported.predict([]) == []
    for texts, alpha in (
        ("one text", 0.05),
        (["a"], 1e-4),
        (["a"], 1),
        (["a"], "0.1"),
        (None, 0.1),
        (["a"], float("nan")),
    ):
        with pytest.raises(ValueError, match=r"`texts`|alpha"):
            exported.predict(texts, alpha)


@pytest.mark.parametrize("library", tiny.FRAMES)
def test_a_column_is_a_list_and_a_frame_is_refused(library, run):
    exported, texts = OnnxGuard(run / "onnx"), [*tiny.FRESH[:3], None]
    frame = tiny.FRAMES[library]({"text": texts})
    assert exported.predict(frame["text"]) == exported.predict(texts)
    with pytest.raises(ValueError, match="one column, not a whole"):
        exported.predict(frame)


def test_an_export_keeps_out_of_scope_examples_and_a_tuned_threshold(kernel_guard, tmp_path):
    guard = kernel_guard.update(tiny.NEW_INTENTS[:30], ["x"] * 30, out_of_scope_label="x")
    verdicts = guard.predict(tiny.TEST)
    labels = [each.prediction if each.p_value > 0.3 else "x" for each in verdicts]
    (guard := guard.tune(tiny.TEST, labels, 0.99, confidence=None)).save(tmp_path / "guard")
    export(tmp_path / "guard")
    check_alike(exported := OnnxGuard(tmp_path / "guard-onnx"), guard)
    assert exported.predict(tiny.TEST) == exported.predict(tiny.TEST, guard.alpha) and guard.alpha > 0.25


def test_the_folder_runs_alone_and_tells_nothing_of_where_it_was_made(run, tmp_path):
    moved = shutil.copytree(run / "onnx", tmp_path / "moved")
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'lightning_ood', 'onnx', 'scipy']));"
        "from onnx_guard import OnnxGuard; print(OnnxGuard().predict(sys.argv[1:])[0].p_value)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, TEXTS[0]], cwd=moved, text=True)
    assert float(printed) == OnnxGuard(run / "onnx").predict(TEXTS[:1])[0].p_value
    assert not any(part in (moved / "guard.onnx").read_bytes() for part in (b"site-packages", b"lightning_ood/"))


@pytest.mark.parametrize("name", ["guard.onnx", "guard.onnx.data", "tokenizer.json", "export.json"])
def test_a_missing_file_is_named(run, tmp_path, name):
    (shutil.copytree(run / "onnx", tmp_path / "copy") / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        OnnxGuard(tmp_path / "copy")


def test_a_tokenizer_that_reads_differently_is_refused(run, tmp_path):
    rules = shutil.copytree(run / "onnx", tmp_path / "copy") / "tokenizer.json"
    rules.write_text(rules.read_text().replace('"Whitespace"', '"WhitespaceSplit"'))
    with pytest.raises(ValueError, match="Install tokenizers=="):
        OnnxGuard(tmp_path / "copy")


def test_the_graph_alone_gives_p_values_from_the_tokenizers_own_batches(run):
    onnx.checker.check_model(run / "onnx" / "guard.onnx")
    texts = [*tiny.FRESH[:30], "where is it " * 200]
    batch = Tokenizer.from_file(str(run / "onnx" / "tokenizer.json")).encode_batch(texts)
    inputs = {"input_ids": [each.ids for each in batch], "attention_mask": [each.attention_mask for each in batch]}
    p_values, scores = onnxruntime.InferenceSession(run / "onnx" / "guard.onnx").run(["p_value", "ood_score"], inputs)
    guard = Guard.load(run)
    np.testing.assert_allclose(scores, [each.ood_score for each in guard.predict(texts)], atol=1e-3)
    known = guard._calibration.scores
    assert p_values.tolist() == [(1 + (known >= score).sum()) / (len(known) + 1) for score in scores]


def test_int8_is_calibrated_on_its_own_scores_whatever_the_batch(run, capsys):
    export(run, "--int8")
    exported, size = OnnxGuard(run / "onnx-int8"), Guard.load(run).calibration_size
    nodes = [node.op_type for node in onnx.load(run / "onnx-int8" / "guard.onnx").graph.node]
    assert nodes.count("MatMulIntegerToFloat") == 2 * 3 * 4 + 2  # Blocks and the classifier, and no detector.
    assert float(re.search(r"rank correlation of (\d\.\d+)", capsys.readouterr().err)[1]) > 0.99
    assert (exported.manifest["precision"], exported.manifest["guarantee"]) == ("int8", "exact")
    verdicts = exported.predict(Run(run).read_split("calibration").texts)
    ranks = np.sort([each.p_value * (size + 1) for each in verdicts])
    np.testing.assert_allclose(ranks, np.arange(size) + 2, atol=1.001)  # Each text meets itself among them.

    fresh = exported.predict(tiny.CORPUS.test.texts, alpha=0.2)
    low, high = betabinom.interval(0.99, len(fresh), int(0.2 * (size + 1)), size + 1 - int(0.2 * (size + 1)))
    assert low <= sum(not each.accepted for each in fresh) <= high
    together = np.array([each.ood_score for each in fresh[:100]])
    alone = [exported.predict([text])[0].ood_score for text in tiny.FRESH]
    exact = [each.ood_score for each in Guard.load(run).predict(tiny.FRESH)]
    assert np.median(abs(together - alone)) < 1e-4 < np.median(abs(together - exact)) < 0.1


def test_every_detector_with_a_given_classifier_that_has_another_tokenizer(backbone, tmp_path):
    tiny.save_classifier(tmp_path / "given", backbone("distilbert"), tiny.CORPUS.classes)
    rules = tmp_path / "given" / "tokenizer.json"
    rules.write_text(rules.read_text().replace('"order"', '"ordure"'))
    kth = {"class_path": "KNN", "view": "ft.first_last_avg", "init_args": {"distance": "kth"}}
    weighted = {"fuse": ["msp", "scaling", "energy", "d2u"], "weights": [1, 2, 3, 4]}
    mean = {"class_path": "MeanValue", "view": "ft.logits"}
    parts = ["lof", "gnome+max", "md_concatenate", "md_average", "five_views", "compass", "length", kth, weighted, mean]
    guard = Guard.fit(tiny.TEXTS, backbone=backbone(), classifier=tmp_path / "given", detector={"fuse": parts})
    guard.save(tmp_path / "guard")
    export(tmp_path / "guard")
    assert (tmp_path / "guard-onnx" / "pre_tokenizer.json").is_file()
    check_alike(OnnxGuard(tmp_path / "guard-onnx"), guard)


def test_a_bf16_guard_with_a_users_detector_and_no_labels_is_calibrated_again(backbone, run, tmp_path, refused):
    detector = {"class_path": "tests.export.test_export.Length", "view": "pre.last_avg"}
    Guard.fit(tiny.TEXTS, backbone=backbone("bert"), detector=detector, precision="bfloat16").save(tmp_path / "guard")
    args = ["export", tmp_path / "guard", "--output", shutil.copytree(run / "onnx", tmp_path / "earlier")]
    assert "--allow_user_classes" in refused(args)
    assert "calibrated in bfloat16" in refused([*args, "--allow_user_classes"])
    (tmp_path / "fresh.txt").write_text("\n".join(fresh := tiny.CORPUS.test.texts[100:]))
    export(*args[1:], "--allow_user_classes", "--calibration", tmp_path / "fresh.txt")
    exact = Guard.fit(tiny.TEXTS, backbone=backbone("bert"), detector=detector, calibration=fresh)
    check_alike(OnnxGuard(tmp_path / "earlier"), exact)


def test_a_detector_that_cannot_be_exported_is_refused_by_name(backbone, run, tmp_path, refused):
    detector = {"fuse": ["md_pre", {"class_path": "tests.export.test_export.InNumpy", "view": "pre.last_avg"}]}
    Guard.fit(tiny.TEXTS, backbone=backbone(), detector=detector).save(tmp_path / "guard")
    shutil.copytree(run / "onnx", tmp_path / "guard-onnx")
    before = tiny.snapshot(tmp_path)
    message = refused(["export", tmp_path / "guard", "--allow_user_classes"])
    assert message.startswith("The detector innumpy+pre.last_avg (InNumpy) cannot be exported")
    assert tiny.snapshot(tmp_path) == before


def test_the_graph_finds_the_neighbours_of_collapsed_classes_too(tmp_path):
    random = np.random.default_rng(0)
    spreads = np.array([1e-4, 0.3])[np.arange(1100) % 2, None]
    rows = (np.eye(64)[np.arange(1100) % 2] + spreads * random.normal(size=(1100, 64)) / 8).astype(np.float32)
    detector = KNN().fit(rows[100:])
    model = graph._traced(detector, {"rows": torch.from_numpy(rows[:2])}, ({0: "texts"},), ["score"])
    session = onnxruntime.InferenceSession(onnx_ir.to_proto(model).SerializeToString())
    for queries in (rows[:100], rows[1:100:2]):
        np.testing.assert_allclose(session.run(None, {"rows": queries})[0], detector.score(queries), rtol=1e-9)


def test_a_runs_texts_do_not_calibrate_another_guard_in_its_place(run, tmp_path, refused):
    guard = Guard.load(copy := shutil.copytree(run, tmp_path / "run"))
    guard.recalibrate(tiny.CORPUS.test.texts[-guard.calibration_size :]).save(copy / "guard")
    assert "--calibration FILE" in refused(["export", copy, "--int8"])


def test_a_graph_that_gives_other_scores_is_refused(run, frozen_guard):
    with pytest.raises(ValueError, match="its graph's ood_score"):
        export_folder._compare(frozen_guard._scorer, run / "onnx", frozen_guard._calibration)


def test_nothing_but_an_earlier_export_is_written_over(run, tmp_path, refused):
    (shutil.copytree(run / "onnx", tmp_path / "mine") / "app.py").touch()
    for output in (tmp_path / "mine", tmp_path / "mine" / "app.py", tmp_path, run):
        assert "left alone" in refused(["export", run, "--output", output])
    assert "own files" in refused(["export", run, "--output", run / "guard" / "onnx"])
    assert "is an export" in refused(["export", tmp_path / "mine"])
    assert json.loads((run / "onnx" / "export.json").read_text())["format"] == 2


@pytest.mark.parametrize("name", ["Dockerfile", "requirements.txt", "serving/app.py", "serving/mine.py"])
def test_an_export_that_was_edited_is_kept_unless_that_is_overruled(run, tmp_path, refused, monkeypatch, name):
    monkeypatch.setattr(export_folder, "write", lambda guard, *_: guard.calibration)  # Tracing takes long.
    copy = shutil.copytree(run / "onnx", tmp_path / "copy")
    (copy / name).write_text("# Mine.")
    assert f"{copy / name} was edited or added" in refused(["export", run, "--output", copy])
    assert (copy / name).read_text() == "# Mine."
    export(run, "--output", copy, "--overwrite")
    assert not (copy / name).exists()


def test_the_pages_example_runs(run):
    [code] = re.findall(r"```python\n(.*?)```", (tiny.ROOT / "docs/export.md").read_text(), re.DOTALL)
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=run / "onnx", text=True)
    assert printed.split()[0] == Guard.load(run).predict(["where is my card?"])[0].prediction
