"""`fit --config custom` with the default guard."""

import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import yaml
from sklearn.metrics import roc_auc_score

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.data import CustomData
from lightning_ood.export import folder as export_folder
from lightning_ood.export.onnx_guard import OnnxGuard
from tests import tiny
from tests.corpus.test_files import ROWS, save
from tests.export.test_export import check_alike
from tests.pages import Page
from tests.tiny import FRESH, LABELS, TEXTS

OTHER = tiny.CORPUS.ood["other_style"].texts


@pytest.fixture
def custom(backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(rows, *more):
        quiet = ["--trainer.logger=false", "--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]
        start = ["fit", "--config=custom", f"--model.backbone={backbone()}", "--run_dir=run", "--probe.size=0"]
        assert main([*start, *quiet, "--report.enabled=false", f"--data.train={save('a.csv', rows)}", *more]) == 0
        return tiny.results("run"), Guard.load("run")

    return run


def test_few_rows_give_the_frozen_guard_of_guard_fit(custom, backbone, capsys):
    results, guard = custom(ROWS, f"--data.ood.other={save('b.csv', zip(OTHER), ['text'])}")
    assert guard.predict(FRESH) == Guard.fit(*zip(*ROWS, strict=True), backbone=backbone()).predict(FRESH)
    assert (results["variant"], results["guard"]["refitted_on"]) == ("frozen", 200)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"]["init_args"]["freeze_encoder"] is True
    printed = capsys.readouterr().out
    assert "\nthe guard " in printed and "learnt from all 200 rows" in printed

    test, other = tiny.scores("run", "test"), tiny.scores("run", "other")
    rest = [row for row in ROWS if row[0] not in test["text"]]
    unseen = Guard.fit(*zip(*rest, strict=True), backbone=backbone()).predict(test["text"])
    assert [each.p_value for each in unseen] == test["p_value"]
    assert results["test"]["accuracy"] == np.mean(np.array([each.prediction for each in unseen]) == test["label"])
    expected = roc_auc_score([0] * len(unseen) + [1] * len(OTHER), test["ood_score"] + other["ood_score"])
    assert results["guard"]["ood"]["other"]["auroc"] == pytest.approx(expected)
    assert main(["test", "--run_dir=run"]) == 0


def test_a_users_test_file_is_never_learnt_from_and_the_run_can_be_extended(custom):
    test = save("b.csv", zip(TEXTS[200:260], LABELS[200:260], strict=True))
    results, guard = custom(ROWS, f"--data.test={test}", f"--data.ood.first={save('c.csv', zip(OTHER), ['text'])}")
    assert guard.calibration_size == 200 and "refitted_on" not in results["guard"]
    assert [each.p_value for each in guard.predict(TEXTS[200:260])] == tiny.scores("run", "test")["p_value"]
    assert main(["evaluate", "run", "--ood", "second=c.csv"]) == 0
    assert tiny.scores("run", "second") == tiny.scores("run", "first")
    assert tiny.results("run")["guard"]["ood"]["second"] == results["guard"]["ood"]["first"]


@pytest.mark.parametrize(
    ("size", "more", "variant", "guarantee"),
    [
        (600, [], "prototype", "approximate"),
        (200, ["--trainer.max_epochs=1", "--guard.exact=true"], "prototype", "exact"),
        (200, ["--trainer.max_epochs=1", "--model.loss=scl"], "scl", "approximate"),
        (600, ["--model.freeze_encoder=true", "--data.holdout_classes=2"], "frozen", "approximate"),
    ],
)
@pytest.mark.slow
def test_the_data_decides_unless_the_user_does(custom, size, more, variant, guarantee):
    results, guard = custom(list(zip(TEXTS, LABELS, strict=True))[:size], "--report.enabled=true", *more)
    assert (results["variant"], guard.guarantee) == (variant, guarantee)
    assert main(["evaluate", "run", "--detectors=d2u", "--ood", f"other={save('c.csv', zip(OTHER), ['text'])}"]) == 0
    assert main(["test", "--run_dir=run"]) == main(["fit", "--config=run/config.yaml", "--run_dir=again"]) == 0
    assert Guard.load("again").predict(FRESH) == guard.predict(FRESH)


@pytest.mark.slow
def test_the_export_gives_the_same_verdicts_also_alone_and_in_int8(custom, monkeypatch):
    _, guard = custom([("This is for my account. " * 3 + text, label) for text, label in ROWS])
    assert main(["export", "run"]) == main(["export", "run", "--int8"]) == 0
    check_alike(exported := OnnxGuard("run/onnx"), guard)
    texts = [
        f"Hi all,\nThis is for my account. {one} {other}\nThanks" for one, other in zip(FRESH, OTHER, strict=False)
    ]
    for ours, theirs in zip(exported.predict(texts, top_k=3), guard.predict(texts, top_k=3), strict=True):
        assert list(map(asdict, ours.candidates)) == [
            pytest.approx(asdict(each), abs=1e-3) for each in theirs.candidates
        ]
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'lightning_ood', 'scipy']));"
        "from onnx_guard import OnnxGuard; print(OnnxGuard().predict(sys.argv[1:])[0].p_value)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, texts[0]], cwd="run/onnx", text=True)
    assert float(printed) == exported.predict(texts[:1])[0].p_value
    rounded, exact = (
        [each.p_value for each in OnnxGuard(f"run/{name}").predict(FRESH)] for name in ("onnx-int8", "onnx")
    )
    # Calibrating on rows that stayed in the head would give far lower p-values.
    assert np.abs(np.array(rounded) - exact).mean() < 0.02
    monkeypatch.setattr(export_folder, "_MANY_LANDMARKS", 1)
    assert main(["export", "run", "--int8"]) == 0
    errors = np.array([each.p_value for each in OnnxGuard("run/onnx-int8").predict(FRESH)]) - exact
    assert "similarities" in {output.name for output in OnnxGuard("run/onnx-int8")._session.get_outputs()}
    assert abs(errors.mean()) < 0.02 and np.corrcoef(exact, exact + errors)[0, 1] > 0.95


def test_the_order_of_the_rows_changes_nothing_even_with_fine_tuning(custom):
    first = custom(ROWS, "--trainer.max_epochs=1")[1]
    Path("run").rename("first")
    assert custom(ROWS[::-1], "--trainer.max_epochs=1")[1].predict(FRESH) == first.predict(FRESH)


def test_a_validation_file_may_repeat_training_rows(custom):
    files = {
        "validation": ROWS[:30],
        "test": zip(FRESH[:20], LABELS, strict=False),
        "calibration": zip(FRESH[20:], LABELS, strict=False),
    }
    options = [f"--data.{name}={save(f'{name}.csv', rows)}" for name, rows in files.items()]
    assert custom(ROWS, "--trainer.max_epochs=1", *options)[1].calibration_size == 80


def few(classes, each=3):
    return [(text, f"class {row % classes}") for row, text in enumerate(TEXTS[: classes * each])]


def test_three_rows_a_class_give_a_guard_and_no_test_figure(custom, backbone, capsys, refused):
    other = f"--data.ood.other={save('b.csv', zip(OTHER), ['text'])}"
    results, guard = custom(few(2), other, "--report.enabled=true")
    assert guard.predict(FRESH) == Guard.fit(*zip(*few(2), strict=True), backbone=backbone()).predict(FRESH)
    assert (results["test"], results["ood"]) == ({"accuracy": None, "macro_f1": None}, {})
    assert results["sizes"] == {"train": 6, "validation": 0, "calibration": 0, "test": 0, "other": len(OTHER)}
    assert results["guard"]["rejected"] == {"other": np.mean([not each.accepted for each in guard.predict(OTHER)])}
    printed = "".join(capsys.readouterr())
    assert all("too few rows to set test texts apart" in text for text in (printed, Page(Path("run/report.html")).text))
    assert not any(words in printed for words in ("Split ", "fewer than", "Accuracy", "Test ("))
    assert all("too few" in refused([command, "--run_dir=run"]) for command in ("test", "validate"))
    assert "too few" in refused(["evaluate", "run", "--detectors=knn_pre"])
    assert main(["evaluate", "run"]) == main(["report", "run", "--export=out"]) == 0


def test_rows_that_cannot_be_split_are_still_tested_on_a_test_file(custom):
    test = [(text, "class 0") for text in FRESH[:10]]
    more = [f"--data.test={save('b.csv', test)}", f"--data.ood.other={save('c.csv', zip(OTHER), ['text'])}"]
    results, guard = custom(few(2, each=2), *more, "--report.enabled=true")
    assert results["test"]["accuracy"] == np.mean([each.prediction == "class 0" for each in guard.predict(FRESH[:10])])
    assert Page(Path("run/report.html")).parts[0] == "detectors"


def test_two_test_texts_give_no_decimals_and_small_classes_no_warning(custom, capsys):
    results, _ = custom(few(3), f"--data.ood.other={save('b.csv', zip(OTHER), ['text'])}", "--report.enabled=true")
    assert (results["sizes"]["test"], results["guard"]["refitted_on"]) == (2, 9)
    printed = "".join(capsys.readouterr())
    assert "fitted on all 9 rows" in printed and "Split " not in printed and "fewer than" not in printed
    for text in (printed, Page(Path("run/report.html")).text):
        assert "With only 2 test texts" in text and "100.0" not in text and "In brackets" not in text


def test_rows_that_are_dropped_as_copies_are_counted(custom, capsys):
    results, _ = custom(ROWS + [(text.upper(), label) for text, label in ROWS], "--data.holdout_classes=[track_order]")
    hidden = LABELS[:200].count("track_order")
    assert results["copies"] == {
        name: results["sizes"][name] for name in ("holdout", "validation", "calibration", "test")
    }
    assert (results["copies"]["holdout"], results["guard"]["copies"]) == (hidden, 200 - hidden)
    printed = capsys.readouterr().out
    assert f"copies of other texts: {sum(results['copies'].values())} rows" in printed
    assert f"leaves out {200 - hidden} rows" in printed


OUTSIDE = [(text, "spam") for text in OTHER[:30]]
NAMED = "--data.out_of_scope_label=spam"


def fitted(rows, backbone):
    return Guard.fit(*zip(*rows, strict=True), backbone=backbone(), out_of_scope_label="spam")


def test_a_fifth_of_the_out_of_scope_rows_tests_a_guard_that_has_not_seen_them(custom, backbone):
    rows = ROWS + OUTSIDE * 2
    results, guard = custom(rows, NAMED)
    assert "spam" not in results["classes"] and guard.predict(FRESH) == fitted(rows, backbone).predict(FRESH)
    held, test = tiny.scores("run", "out_of_scope"), tiny.scores("run", "test")
    assert len(held["text"]) == results["copies"]["out_of_scope"] == 6
    rest = [row for row in rows if row[0] not in held["text"] + test["text"]]
    assert [each.p_value for each in fitted(rest, backbone).predict(held["text"])] == held["p_value"]
    assert results["departures"] == ["the guard learnt from 24 out-of-scope example(s), labelled spam"]
    reordered = CustomData(save("b.csv", rows[::-1]), out_of_scope_label="spam")
    assert reordered.corpus.ood["out_of_scope"].texts == held["text"]


def test_each_file_has_its_own_use_for_out_of_scope_rows(custom):
    inside = list(zip(TEXTS[200:320], LABELS[200:320], strict=True))
    files = {
        "validation": inside[:40] + [(text, "-1") for text in OTHER[30:35]],
        "calibration": inside[40:80] + [(text, "spam") for text in OTHER[35:40]],
        "test": inside[80:] + [(text, "spam") for text in OTHER[40:50]] + OUTSIDE[:1],
    }
    options = [f"--data.{name}={save(f'{name}.csv', rows)}" for name, rows in files.items()]
    results, guard = custom(ROWS + OUTSIDE, "--data.out_of_scope_label=[spam, -1]", "--trainer.max_epochs=1", *options)
    assert results["sizes"] == {"train": 200, "validation": 40, "calibration": 40, "test": 40, "out_of_scope": 11}
    assert guard.calibration_size == 40 and "refitted_on" not in results["guard"]
    assert results["departures"] == [
        "the guard learnt from 35 out-of-scope example(s), labelled -1, spam",
        "1 of 11 out_of_scope texts are also among those examples",
    ]
    assert main(["test", "--run_dir=run"]) == 0


@pytest.mark.parametrize("rows", [[(text, "ok") for text in TEXTS[:40]] + OUTSIDE, few(1) + OUTSIDE, few(2)])
def test_one_class_will_do_and_out_of_scope_rows_need_not_exist(custom, backbone, rows):
    _, guard = custom(rows, NAMED)
    assert guard.predict(FRESH) == fitted(rows, backbone).predict(FRESH)


def test_out_of_scope_rows_enter_the_recipe_only_when_they_are_named(custom):
    plain = CustomData(save("a.csv", ROWS)).recipe()
    assert set(plain["splits"]) == {"train", "validation", "calibration", "test"}
    one, other = (CustomData(save("b.csv", [*ROWS, row]), out_of_scope_label="spam").recipe() for row in OUTSIDE[:2])
    assert one != other and one["splits"].items() > plain["splits"].items()


def test_an_unnamed_label_and_a_conflict_are_each_mentioned_once(custom, capsys):
    custom([*ROWS, *((text, "other") for text in OTHER[:10]), (TEXTS[0], "other")])
    printed = "".join(capsys.readouterr())
    assert printed.count("'other' looks like a label") == printed.count("1 text(s) have more than one label") == 1


@pytest.mark.parametrize(
    ("rows", "more", "message"),
    [
        (ROWS, [NAMED, "--guard.reject_style=true"], "Only the default guard"),
        (ROWS, [NAMED, "--guard.detector=null"], "Only the default guard"),
        (ROWS, [NAMED, "--data.label_column=null"], "rows with another label"),
        (ROWS, [NAMED, "--data.ood.out_of_scope=a.csv"], "that name is in use"),
        (OUTSIDE, [NAMED], "Every row of a.csv"),
        (few(2), ["--guard.reject_style=true"], "too few texts"),
        (few(2), ["--trainer.max_epochs=1"], "if it is not fine-tuned"),
    ],
)
def test_what_does_not_suit_the_guard_is_refused_before_any_work(custom, backbone, refused, rows, more, message):
    start = ["fit", "--config=custom", f"--model.backbone={backbone()}", "--run_dir=run"]
    assert message in refused([*start, f"--data.train={save('a.csv', rows)}", *more])
    assert not Path("run").exists()
