"""`fit --config custom`, with a guard that has a detector. `guard/test_of_run.py` has the default guard."""

import csv
import json
import shutil

import datasets
import pandas as pd
import pytest

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.cli.inspection import settings_of
from lightning_ood.data import CustomData
from lightning_ood.errors import UserError
from lightning_ood.report.text import guard_lines
from tests import tiny
from tests.tiny import FRESH, LABELS, TEXTS

ROWS = list(zip(TEXTS[:200], LABELS[:200], strict=True))
FROZEN = "--model.freeze_encoder=true"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, rows, header=("text", "label")):
    with open(name, "w", newline="", encoding="utf-8") as file:  # noqa: PTH123
        csv.writer(file).writerows([header, *rows])
    return name


@pytest.fixture
def args(backbone):
    quiet = ["--trainer.logger=false", "--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]
    quiet += ["--report.enabled=false", "--guard.reject_style=true"]
    start = ["fit", "--config=custom", f"--model.backbone={backbone()}", "--run_dir=run", "--trainer.max_epochs=1"]
    return lambda train, *more: [*start, *quiet, f"--data.train={train}", *more]


@pytest.fixture
def custom(args):
    def run(*given):
        assert main(args(*given)) == 0
        return tiny.results("run"), Guard.load("run")

    return run


@pytest.mark.parametrize("mode", [[], [FROZEN], ["--trainer.precision=bf16-mixed"]])
def test_with_no_ood_file_a_run_writes_a_guard_that_agrees_with_it(custom, mode):
    results, guard = custom(save("a.csv", ROWS), *mode)
    assert results["sizes"] == {"train": 90, "validation": 30, "calibration": 50, "test": 30}
    assert (results["ood"], guard.guarantee, guard.classes) == ({}, "exact", sorted(set(LABELS)))
    table = tiny.scores("run", "test")
    verdicts = guard.predict(table["text"])
    assert [each.prediction for each in verdicts] == table["prediction"]
    assert [each.ood_score for each in verdicts] == pytest.approx(table["auto"], abs=1e-3)
    assert [each.p_value for each in verdicts] == table["p_value"]
    assert results["guard"]["rejected"] == {"test": sum(not each.accepted for each in verdicts) / 30}
    assert results["guard"]["interval"] == list(guard.false_alarm_interval())
    assert results["guard"]["stands_for"] == ("compass+frozen" if FROZEN in mode else "compass")


@pytest.mark.parametrize(
    ("size", "alpha", "rejected", "said"),
    [
        (38, 0.05, 0.05, ["With under 39"]),  # The second-highest score has the p-value 2 / 39, which is above alpha.
        (39, 0.05, 0.10, []),
        (198, 0.01, 0.11, ["With under 199", "The test share"]),
    ],
)
def test_the_report_explains_a_small_calibration_split_and_a_high_test_share(size, alpha, rejected, said):
    report = {"detector": "auto", "guarantee": "exact", "interval": [0, 0.1], "accepted_accuracy": None, "by": {}}
    report |= {"calibration_size": size, "alpha": alpha, "rejected": {"test": rejected}}
    lines = guard_lines({"guard": report, "sizes": {"test": 100}, "test": {"accuracy": None}})
    assert [" ".join(line.split()[:3]) for line in lines if line.startswith(("With ", "The "))] == said


def test_a_benchmark_without_a_calibration_split_gives_an_approximate_guard(backbone, fit, tmp_path):
    shutil.copy(tiny.ROOT / "docs/examples/my_ood.py", tmp_path)
    fit("run", "--data.benchmark=my_ood.HiddenIntents", "--guard.detector=gnome")
    guard = Guard.load("run")
    assert (guard.guarantee, guard.calibration_size) == ("approximate", 30)


def test_every_format_gives_the_same_corpus():
    rows = [*ROWS, ("NA", "007"), ("1.0", "007"), ("two\nlines; Größe €", "NA")]
    frame = pd.DataFrame(rows, columns=[" Text", "LABEL"])
    frame.to_csv("a.csv", index=False, sep=";", encoding="cp1252")
    frame.to_csv("a.txt", index=False, sep="\t", encoding="utf-16")
    frame.to_json("a.json", orient="records")
    frame.to_json("a.jsonl", orient="records", lines=True)
    frame.to_parquet("a.parquet")
    frame.to_excel("a.xlsx", index=False, startrow=2)
    datasets.Dataset.from_pandas(frame).class_encode_column("LABEL").save_to_disk("set")
    expected = CustomData(save("clean.csv", rows)).corpus
    assert {"007", "NA"} < set(expected.classes)
    for source in ("a.csv", "a.txt", "a.json", "a.jsonl", "a.parquet", "a.xlsx", "set"):
        assert CustomData(source).corpus == expected


def test_several_files_give_the_corpus_of_one(tmp_path):
    pd.DataFrame(ROWS[120:], columns=["Text", "Label"]).to_excel("b.xlsx", index=False)
    others = [save(f"o{half}.csv", zip(FRESH[half::2]), ["text"]) for half in (0, 1)]
    several = CustomData([save("a.csv", ROWS[:120]), tmp_path / "b.xlsx", "a.csv"], ood={"other": others}).corpus
    one = CustomData(save("c.csv", ROWS), ood={"other": save("o.csv", zip(FRESH[::2] + FRESH[1::2]), ["text"])}).corpus
    assert several == one


@pytest.mark.parametrize("order", [1, -1])
def test_a_training_file_without_labels_does_not_hide_those_of_another(order):
    with pytest.raises(UserError, match=r"b\.csv.*label_column"):
        CustomData([save("a.csv", ROWS), save("b.csv", zip(FRESH), ["text"])][::order]).read()


@pytest.mark.parametrize(
    ("given", "key", "expected"),
    [
        ("", "train", ["x.csv", "y.csv"]),
        ("--data.train a.csv", "train", "a.csv"),
        ("--data.train [old].csv", "train", "[old].csv"),
        ("--data.train a.csv --data.train=007 --data.init_args.train b,c.csv", "train", ["a.csv", "007", "b,c.csv"]),
        ("--data.train a.csv b.csv --data.train [c.csv,d.csv]", "train", ["a.csv", "b.csv", "c.csv", "d.csv"]),
        ("--data.test a.csv --data.test hf://b/c:d#e", "test", ["a.csv", "hf://b/c:d#e"]),
        ("--data.validation a.csv --data.validation null --data.validation b.csv", "validation", "b.csv"),
        ("--data.ood.x a.csv --data.ood.y b.csv --data.ood.x c.csv", "ood", {"x": ["a.csv", "c.csv"], "y": "b.csv"}),
    ],
)
def test_repeated_options_add_up_and_replace_the_configs_files(tmp_path, given, key, expected):
    (tmp_path / "mine.yaml").write_text("data: {init_args: {train: [x.csv, y.csv]}}")
    assert settings_of(["--config=custom", "--config=mine.yaml", *given.split()])["data"]["init_args"][key] == expected


def test_a_run_on_two_files_learns_both_and_its_config_repeats_it(custom, tmp_path):
    first, second = ([row for row in ROWS if (row[1] < "i") == early] for early in (True, False))
    _, guard = custom(save("a.csv", first), f"--data.train={save('b.csv', second)}", FROZEN)
    assert first and second and guard.classes == sorted(set(LABELS))
    assert main(["fit", "--config=run/config.yaml", "--run_dir=again"]) == 0
    assert Guard.load("again").fingerprint == guard.fingerprint


def test_a_file_that_cannot_be_read_beside_another_is_not_dropped(refused, tmp_path):
    (tmp_path / "twice.yaml").write_text("data:\n  train: a.csv\n  train: b.csv\n")
    assert "line 3: `train` is set twice" in refused(["fit", "--config=custom", "--config=twice.yaml"])
    assert "takes one value" in refused(["fit", "--config=custom", "--data.ood={a: a.csv}", "--data.ood={b: b.csv}"])


def test_the_faulty_rows_of_all_files_are_counted_at_once():
    first = save("a.csv", [*((" ", "a") for _ in range(7)), ("hi", ""), *ROWS])
    second = save("b.csv", [("ho", ""), ("one", "two", "three"), *ROWS])
    with pytest.raises(UserError) as refusal:
        CustomData([first, second], test=save("c.csv", [("hu", " ")])).read()
    total, empty, empty_at, unlabelled, unlabelled_at, wide, wide_at = map(str.strip, str(refusal.value).splitlines())
    assert total == "The data has 11 faults."
    assert empty.startswith("7 row(s): the text is empty") and empty_at.endswith("line 5; a.csv, line 6; ...")
    assert unlabelled.startswith("3 row(s): the row has no label")
    assert unlabelled_at == "a.csv, line 9; b.csv, line 2; c.csv, line 2"
    assert wide.startswith("1 row(s): 3 cells") and wide_at == "b.csv, line 3"


@pytest.mark.parametrize(
    ("content", "refused"),
    [
        ('text,label\n"Urgent: help,a\nrefund me,b\nit is 27",c\n', True),
        ('label;text\na;"Urgent: help\nb;it is 27"\nb;more\n', True),
        ('text,label\n"Hi,\nwhere is it",a\n"Thanks,John\nSent from my phone",b\n"1,000\n2,000\nor so",b\n', False),
    ],
)
def test_stray_quotes_do_not_join_labelled_rows(tmp_path, content, refused):
    (tmp_path / "a.csv").write_text(content)
    if refused:
        with pytest.raises(UserError, match=r"a\.csv, line 2: a quote opens here"):
            CustomData("a.csv").read()
    else:
        assert CustomData("a.csv").classes == ["a", "b"]


def test_the_faulty_rows_of_lists_are_counted_at_once():
    with pytest.raises(UserError, match=r"(?s)4 faults.*texts\[1\]; texts\[2\]; calibration\[0\].*labels\[3\]"):
        Guard.fit(["a", "", None, "d"], ["x", "y", "x", None], calibration=[" "])


def test_a_data_set_brings_its_labelled_splits():
    def part(rows, known=True):
        columns = {"text": TEXTS[rows], "label": [row % 2 if known else -1 for row in range(600)][rows]}
        return datasets.Dataset.from_dict(columns).cast_column("label", datasets.ClassLabel(names=["no", "yes"]))

    parts = {"train": part(slice(100)), "dev": part(slice(100, 120)), "test": part(slice(120, 150), known=False)}
    datasets.DatasetDict(parts).save_to_disk("set")
    corpus = CustomData("set").corpus
    assert (corpus.classes, corpus.validation.texts) == (["no", "yes"], TEXTS[100:120])
    assert sorted(corpus.train.texts + corpus.calibration.texts + corpus.test.texts) == sorted(TEXTS[:100])


def test_numbers_and_words_as_labels(custom):
    with open("a.jsonl", "w") as file:  # noqa: PTH123
        file.writelines(
            json.dumps({"text": text, "label": ["refund", 3, 7][row % 3]}) + "\n" for row, text in enumerate(TEXTS)
        )
    results, guard = custom("a.jsonl", FROZEN, "--data.test=" + save("b.csv", [(FRESH[0], "3"), (FRESH[1], "refund")]))
    assert (guard.classes, results["classes"]) == ([3, 7, "refund"], ["3", "7", "refund"])


@pytest.mark.parametrize("hidden", ["return_item,track_order", "[return_item, track_order]", "2"])
def test_hidden_classes_leave_every_split(custom, hidden):
    test = list(zip(TEXTS[200:300], LABELS[200:300], strict=True))
    calibration = list(zip(TEXTS[300:400], LABELS[300:400], strict=True))
    files = [f"--data.test={save('b.csv', test)}", f"--data.calibration={save('c.csv', calibration)}"]
    results, guard = custom(save("a.csv", ROWS), FROZEN, f"--data.holdout_classes={hidden}", *files)
    gone = set(LABELS) - set(guard.classes)
    assert len(gone) == 2
    assert hidden == "2" or gone == {"return_item", "track_order"}
    expected = {text for text, label in ROWS + test + calibration if label in gone}
    assert set(tiny.scores("run", "holdout")["text"]) == expected
    assert sum(results["sizes"].values()) == 400
    assert set(results["ood"]["holdout"]) > {"auto"}


def test_the_report_shows_a_group_that_is_always_refused(custom, capsys):
    strange = [("order " * (5 + row), LABELS[row], "\x1b[2Jxx") for row in range(12)]
    test = save("b.csv", [*((text, LABELS[0], "en") for text in FRESH), *strange], ("text", "label", "Language"))
    results, guard = custom(save("a.csv", ROWS), FROZEN, f"--data.test={test}", "--data.report_column=language")
    rejected = sum(not each.accepted for each in guard.predict(FRESH))
    assert results["guard"]["by"]["column"] == {
        "\x1b[2Jxx": {"texts": 12, "rejected": 1.0, "high": True},
        "en": {"texts": len(FRESH), "rejected": rejected / len(FRESH), "high": False},
    }
    for groups in results["guard"]["by"].values():
        assert sum(group["texts"] * group["rejected"] for group in groups.values()) == pytest.approx(rejected + 12)
    printed = capsys.readouterr().out
    assert "test by language" in printed
    assert "12      100%  more than chance explains" in printed
    assert "\x1b" not in printed


def test_plain_lines_give_a_guard_that_only_detects(custom, refused, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    (tmp_path / "b.txt").write_text("\n".join(FRESH))
    results, guard = custom("a.txt", "--data.ood.other=b.txt")
    assert (results["test"]["accuracy"], results["variant"], guard.classes) == (None, "unlabelled", None)
    assert list(results["ood"]["other"]) == ["auto", "md_pre"]
    assert results["guard"]["rejected"]["other"] == sum(not each.accepted for each in guard.predict(FRESH)) / len(FRESH)


@pytest.mark.parametrize("mode", ["frozen", "given", "given without labels"])
def test_runs_without_fine_tuning_can_be_extended_and_tested(custom, backbone, capsys, mode):
    tiny.save_classifier("model", backbone(), [*sorted(set(LABELS), reverse=True), "other"])
    options = [FROZEN] if mode == "frozen" else ["--model.classifier=model"]
    options += ["--label_column=null"] * mode.endswith("labels")
    results, guard = custom(save("a.csv", ROWS), *options, f"--data.ood.first={save('b.csv', zip(FRESH), ['text'])}")
    assert guard.guarantee == ("exact" if mode == "frozen" else "unverified")
    assert main(["evaluate", "run", "--ood", "second=b.csv"]) == 0
    assert tiny.scores("run", "second") == tiny.scores("run", "first")
    if mode.endswith("labels"):
        assert results["test"]["accuracy"] is None
        assert main(["test", "--run_dir=run"]) == 2
    else:
        table = tiny.scores("run", "test")
        assert table["label"] == [dict(ROWS)[text] for text in table["text"]]
        assert main(["test", "--run_dir=run"]) == 0
        assert f"{results['test']['loss']:.6f}"[:5] in capsys.readouterr().out.rpartition("test/loss")[2]


@pytest.mark.parametrize(
    ("rows", "classes", "said"),
    [
        (list(zip(TEXTS, "abc" * 10, strict=False)), 3, "An alpha of 0.05 needs 19 calibration texts"),
        ([(text, "one") for text in TEXTS[:100]], 1, "There is one class"),
        (ROWS[:100], 10, "detector auto (compass), 25 calibration texts"),
        ([*ROWS, (FRESH[0], "rare")], 11, "rare (1)"),
        ([*ROWS, *[(FRESH[0], LABELS[0])] * 50], 10, "Split a.csv into"),
    ],
)
@pytest.mark.slow
def test_awkward_data_gives_a_guard(custom, capsys, rows, classes, said):
    results, guard = custom(save("a.csv", rows))
    assert len(guard.classes) == classes
    assert said in "".join(capsys.readouterr())
    assert guard.predict(FRESH[:1], alpha=results["guard"]["alpha"])[0].prediction in guard.classes


@pytest.mark.parametrize(
    ("rows", "more", "message"),
    [
        ([], [], "a.csv has no texts"),
        ([ROWS[0]] * 50, [], "a.csv: too few texts"),
        ([*ROWS[:2], (" ", "a"), *ROWS], [], "a.csv, line 4: the text is empty"),
        ([*ROWS[:2], ("hi", ""), *ROWS], [], "a.csv, line 4: the row has no label"),
        (ROWS, ["--data.test=b.csv"], "b.csv, line 3: no training row has the label 'new'"),
        (ROWS, ["--data.label_column=intent"], "Unknown column 'intent'"),
        (ROWS, ["--data.group_column=customer"], "Unknown column 'customer'"),
        (ROWS, ["--data.report_column=language"], "Unknown column 'language'"),
        (ROWS, ["--data.holdout_classes=retrun_item"], "Did you mean 'return_item'"),
        (ROWS, ["--data.holdout_classes=10"], "there are 10 classes"),
        (ROWS, ["--data.ood.test=b.csv"], "cannot name an OOD set"),
        (ROWS, ["--data.calibration=a.csv"], "Every calibration text"),
        (ROWS, ["--encoding", "klingon"], "no encoding 'klingon'"),
        (ROWS, ["--data.train=null"], "Name your training data"),
        (ROWS, ["--guard.detector=ppl"], "A guard cannot use 'ppl'"),
        (ROWS, ["--guard.alpha=5"], "between 0 and 1"),
        (ROWS, [FROZEN, "--model.loss=scl"], "scl changes fine-tuning"),
    ],
)
def test_mistakes_are_named_before_any_work(args, refused, tmp_path, rows, more, message):
    save("b.csv", [(FRESH[0], LABELS[0]), (FRESH[1], "new")])
    assert message in refused(args(save("a.csv", rows), *more))
    assert not (tmp_path / "run").exists()


def test_given_splits_that_repeat_training_texts_are_kept_and_named():
    corpus = CustomData(save("a.csv", ROWS), test=save("b.csv", [*ROWS[:3], (FRESH[0], LABELS[0])])).corpus
    assert (len(corpus.test), corpus.departures) == (4, ["3 of 4 test texts are also in train"])


def test_a_table_without_a_label_column_is_not_silently_unlabelled():
    with pytest.raises(UserError, match=r"Choose from: text, intent.*label_column"):
        CustomData(save("a.csv", ROWS, ("text", "intent"))).corpus  # noqa: B018


def test_a_run_can_go_without_a_guard(args, refused):
    assert main(args(save("a.csv", ROWS), "--guard.detector=null")) == 0
    assert "has no guard" in refused(["score", "run", "a.csv"])


@pytest.mark.slow
def test_two_processes_fit_the_guard_of_one(args, custom):
    ddp = ["--run_dir=two", "--trainer.devices=2", "--trainer.strategy=ddp"]
    done = tiny.command(args(save("a.csv", ROWS), FROZEN, *ddp), env=tiny.own_cache("cache"))
    assert done.returncode == 0, done.stderr
    alone, shared = custom("a.csv", FROZEN)[1].predict(FRESH), Guard.load("two").predict(FRESH)
    assert [each.ood_score for each in shared] == pytest.approx([each.ood_score for each in alone], abs=1e-3)
    assert [each.confidence for each in shared] == pytest.approx([each.confidence for each in alone], abs=0.01)


@pytest.mark.parametrize(("thread", "guarantee"), [(0, "approximate"), (1000, "exact")])
def test_given_calibration_texts_from_the_training_groups(custom, thread, guarantee):
    train = save("a.csv", [(*row, number) for number, row in enumerate(ROWS)], ("text", "label", "thread"))
    held = save("b.csv", [(text, thread + number) for number, text in enumerate(FRESH)], ("text", "thread"))
    assert custom(train, FROZEN, f"--data.calibration={held}", "--data.group_column=thread")[1].guarantee == guarantee
