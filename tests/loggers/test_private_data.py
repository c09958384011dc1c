"""A word that is planted in a user's data must be in no file of the wandb run."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest
import wandb
from matplotlib.text import Text

from lightning_ood.cli import main
from lightning_ood.data import PairData
from lightning_ood.loggers import wandb_media
from tests import tiny

WORD = "zorblatt"
OWN_LOGGER = "--trainer.logger={class_path: pytorch_lightning.loggers.WandbLogger, init_args: {save_dir: own}}"


@pytest.fixture(autouse=True)
def _in_a_repository(tmp_path, monkeypatch):
    """The data file has changed since the last commit, and the user's wandb saves code."""
    monkeypatch.chdir(tmp_path)
    Path("data.csv").write_text("text\n")
    for command in ("init -q", "add data.csv", "-c user.name=a -c user.email=a@example.org commit -qm data"):
        subprocess.run(["git", *command.split()], check=True)
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    wandb.teardown()  # It reads the environment and the folder once.
    yield
    wandb.teardown()


@pytest.fixture
def command(monkeypatch):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["lightning", *map(str, args)])
        return main()

    return run


@pytest.fixture
def drawn(monkeypatch):
    """The labels of the pictures that wandb gets, which a search of their files would miss."""
    labels, rendered = [], wandb_media.rendered

    def reading(figure, form):
        labels.extend(each.get_text() for each in figure.findobj(Text))
        return rendered(figure, form)

    monkeypatch.setattr(wandb_media, "rendered", reading)
    return labels


def write_data(header, rows):
    with Path("data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def write_messages(with_out_of_scope=False):
    rows = zip(tiny.TEXTS[:200], tiny.LABELS, strict=False)
    rows = [[f"{WORD} {text}", f"{WORD}_{label}", f"{WORD}{len(text) % 3}", WORD + text] for text, label in rows]
    copies = [[rows[0][0], label, *rows[0][2:]] for label in sorted({row[1] for row in rows})[:2] * 2]
    outside = [[f"{WORD} {text}", f"out_of_scope/{WORD}", f"{WORD}0", WORD + text] for text in tiny.NEW_INTENTS[:20]]
    write_data(["text", "label", f"{WORD}_shop", "customer"], rows + copies + outside * with_out_of_scope)


def files_with_the_word(folder, runs=1):
    files = tiny.snapshot(folder)
    assert sum(path.suffix == ".wandb" and path.parent.name != "latest-run" for path in files) == runs
    return [path for path, content in files.items() if "wandb" in path.parts and WORD.encode() in content]


def custom(backbone, *more):
    quick = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false", f"--model.backbone={backbone()}"]
    return ["fit", "--config=custom", "--data.train=data.csv", "--run_dir=run", *quick, *more]


def test_texts_classes_and_columns_stay_out_of_a_custom_run(command, backbone, drawn, capsys):
    write_messages(with_out_of_scope=True)
    columns = [f"--data.report_column={WORD}_shop", "--data.group_column=customer"]
    hidden = f"--data.holdout_classes={WORD}_{tiny.CORPUS.classes[-1]}"
    assert command(*custom(backbone, *columns, hidden, "--model.freeze_encoder=true", "--ood.detectors=md_pre")) == 0
    assert WORD in capsys.readouterr().out
    assert not files_with_the_word("run")
    [table] = Path("run/wandb").glob("offline-run-*/files/media/table/tables/guard_*")
    assert all(stand_in in table.read_text() for stand_in in ('"class ', '"value 1"'))
    assert "test: class 0" in drawn and not [label for label in drawn if WORD in label]
    page = Path("run/report.html").read_text()
    assert all(each in page for each in (f"{WORD}0", f"{WORD}_shop", f"{WORD}_{tiny.CORPUS.classes[0]}"))


def test_a_logger_of_the_users_own_gets_no_rows_from_fit_or_predict(command, backbone, capsys):
    write_messages()
    options = ["--model.freeze_encoder=true", "--report.enabled=false", OWN_LOGGER]
    assert command(*custom(backbone, *options)) == 0
    assert not files_with_the_word("own")
    capsys.readouterr()
    assert command("predict", "--run_dir=run", "--input=data.csv") == 0
    assert WORD in capsys.readouterr().out
    wandb.finish()
    assert not files_with_the_word("own", runs=2)


def test_what_a_research_run_prints_before_an_error_stays_out(command, fit_args, monkeypatch):
    def failing(self, batch):
        print(WORD, file=sys.stderr)
        raise ValueError(WORD)

    monkeypatch.setattr("lightning_ood.modules.Classifier.batch_loss", failing)
    with pytest.raises(ValueError, match=WORD):
        command(*fit_args("run", "--trainer.logger=true"))
    assert not files_with_the_word("run")


@pytest.mark.filterwarnings("ignore:(?s).*Unable to serialize")
@pytest.mark.parametrize("asked", [False, True])
def test_a_logger_with_settings_gets_the_console_only_if_asked(asked, command, fit_args, monkeypatch):
    if asked:
        monkeypatch.setenv("WANDB_CONSOLE", "wrap")
    monkeypatch.setattr("lightning_ood.modules.Classifier.on_fit_start", lambda self: print(WORD))
    settings = "--trainer.logger.dict_kwargs={settings: {quiet: true}}"
    assert command(*fit_args("run", OWN_LOGGER, settings, "--trainer.max_epochs=0")) == 0
    assert bool(files_with_the_word("own")) == asked


@pytest.mark.slow
def test_pairs_stay_out_of_all_five_runs(command, pair_args):
    train = PairData("questions").corpus.train
    rows = [[f"{WORD} {a}", f"{WORD} {b}", label] for (a, b), label in zip(train.pairs, train.labels, strict=True)]
    write_data(["text1", "text2", "label"], [*rows[:120], [*rows[0][:2], 1 - rows[0][2]]])
    options = ["--data.train=data.csv", "--run_dir=run", "--trainer.logger=true", "--report.enabled=true"]
    assert command(*pair_args("fit", *options, "--data.targets=[]")) == 0
    assert not files_with_the_word("run", runs=5)
