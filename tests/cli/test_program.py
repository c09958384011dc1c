"""Mistakes, configs and the ways to start the program."""

import inspect
import json
import os
import shutil
import socket
import subprocess
import sys
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
import yaml

from lightning_ood import Guard
from lightning_ood.catalogue import Corpus, Split, get_benchmark
from lightning_ood.cli import main
from lightning_ood.cli.configs import shipped_configs
from lightning_ood.data import BenchmarkData
from lightning_ood.data.text import CorpusData
from lightning_ood.experiments import ood_training
from lightning_ood.guard import fitting
from lightning_ood.runs.claims import lock_run
from lightning_ood.runs.directory import Run
from tests import tiny

CONFIGS = {
    name: yaml.safe_load(path.read_text())
    for name, path in shipped_configs().items()
    if not name.startswith(("pairs-", "paraphrase-"))  # Those are in test_paraphrase_commands.py.
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def closed_port():
    with socket.socket() as held:  # Bound, so that nothing else takes it, but not listening.
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def read_only_wandb():
    """A stand-in for wandb's server that knows the key, and refuses to make a run."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            writes = b"upsertBucket" in self.rfile.read(int(self.headers.get("Content-Length", 0)))
            viewer = {"id": "1", "entity": "team", "username": "reader", "flags": "{}", "teams": {"edges": []}}
            refusal = {"errors": [{"message": "permission denied", "extensions": {"code": "PERMISSION_ERROR"}}]}
            body = json.dumps(
                refusal if writes else {"data": {"viewer": viewer, "serverInfo": {"features": []}}}
            ).encode()
            self.send_response(403 if writes else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def printed_config(capsys, *names):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", *(f"--config={name}" for name in names), "--print_config"])
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize("name", CONFIGS)
def test_every_shipped_config_loads(capsys, name):
    config = printed_config(capsys, *([] if "seed_everything" in CONFIGS[name] else ["clinc"]), name)
    if name == "custom":
        assert config["data"]["class_path"].endswith(".CustomData")
    else:
        benchmark = get_benchmark(config["data"]["init_args"]["benchmark"])
        own = {"small": "cpu_sst2_dev", "open_intent": "open_banking77_50"}.get(name, name)
        assert benchmark.name == (own if "seed_everything" in CONFIGS[name] else "clinc")
    for section in ("model", "data"):
        for key, value in CONFIGS[name].get(section, {}).get("init_args", {}).items():
            found = config[section]["init_args"][key]  # A group of settings is printed with its other defaults.
            assert (value.items() <= found.items()) if isinstance(value, dict) else found == value
    assert CONFIGS[name].get("trainer", {}).items() <= config["trainer"].items()


def test_sst2_is_the_papers_recipe_from_any_folder(capsys):
    config = printed_config(capsys, "configs/sst2.yaml")
    recipe = {"backbone": "FacebookAI/roberta-base", "lr": 2e-5, "max_length": 512, "loss": "ce"}
    assert recipe.items() <= config["model"]["init_args"].items()
    assert config["data"]["init_args"]["batch_size"] == 16
    assert (config["trainer"]["max_epochs"], config["trainer"]["gradient_clip_val"]) == (5, 1)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--config=sst", "Did you mean 'sst2'"),
        ("--config=elsewhere/sst2.yaml", "There is no file"),
        ("--model.learning_rate=1", "learning_rate"),
        ("--trainer.max_epoch=1", "max_epoch"),
        ("--model.loss=hinge", "margin"),
        ("--data.benchmark=sst", "Did you mean 'sst2'"),
        ("--data.benchmark=twitter", "train.tsv"),
        ("--data.caps={imdb: 5}", "Choose from: train"),
        ("--data.batch_size=0", "at least 1"),
        ("--ood.detectors=[gnom]", "Did you mean 'gnome'"),
        ("--ood.detectors=[ppl]", "--lm_run"),
        ("--model.backbone=./no/such/folder", "there is no such folder"),
        ("--trainer.accelerator=tpu", "torch_xla"),
        ("--trainer.max_epochs=-5", "max_epochs"),
        ("--trainer.val_check_interval=100", "val_check_interval"),
        ("--trainer.overfit_batches=2", "--data.caps.train"),
        ("--seed_everything=-1", "not in bounds"),
        ("--model.recadam={}", "overshoots"),
        ("--ckpt_path=absent.ckpt", "--ckpt_path last"),
    ],
)
def test_a_mistake_gets_its_remedy_and_does_not_take_the_folder(fit_args, refused, option, message):
    printed = refused(fit_args("run", option))
    assert message in printed
    assert "NoneType" not in printed
    assert not Run(Path("run")).existing_entries()


def test_a_faulty_config_file_is_named(refused):
    Path("typo.yaml").write_text("trainer:\n  max_epoch: 3\n")
    assert "max_epoch" in refused(["fit", "-c", "quickstart", "-c", "typo.yaml"])
    Path("broken.yaml").write_text("trainer: [\n")
    assert "broken.yaml" in refused(["fit", "--config", "broken.yaml"])
    assert "overlay" in refused(["fit", "--config", "cpu"])
    assert "overlay" in refused(["fit", "--config", "gpt2"])
    assert "Did you mean 'fit'" in refused(["fitt"])
    assert "--run_dir" in refused(["test", "--config", "quickstart"])


def test_a_config_needs_no_class_paths_and_options_merge(backbone, capsys):
    Path("plain.yaml").write_text("model: {lr: 1e-3}\ndata: {benchmark: rostd}\n")
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "fit",
                "-c",
                "plain.yaml",
                "-c",
                "cpu",
                "-c",
                "scl",
                "--model.loss.weight=1",
                "--data.caps.train=9",
                "--print_config",
            ]
        )
    config = yaml.safe_load(capsys.readouterr().out)
    assert config["model"]["init_args"]["lr"] == 1e-3
    assert config["model"]["init_args"]["loss"]["init_args"] == {"weight": 1, "temperature": 0.3}
    assert config["data"]["init_args"]["caps"] == {"train": 9, "validation": 1000, "test": 2000, "ood": 500}


def test_a_failed_download(fit_args, refused, closed_port, monkeypatch):
    monkeypatch.setenv("https_proxy", closed_port)
    monkeypatch.setenv("no_proxy", "")
    message = refused(fit_args("run", "--data.benchmark=clinc"))
    assert "Could not download" in message
    assert "save it as" in message


@pytest.mark.slow
def test_a_limit_of_one_batch_stays_a_whole_number_whatever_was_imported_first():
    code = "import typing; typing.Optional[typing.Union[float, int]]; from lightning_ood.cli import main;"
    args = ["fit", "--config=sst2", "--trainer.limit_val_batches=1", "--trainer.val_check_interval=1.0"]
    printed = subprocess.check_output([sys.executable, "-c", f"{code} main({[*args, '--print_config']})"], text=True)
    assert "limit_val_batches: 1\n" in printed
    assert "val_check_interval: 1.0\n" in printed


@pytest.mark.slow
def test_output_that_windows_redirects_keeps_every_character():
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert "λ" in tiny.command(["paraphrase", "fit", "--help"], env=environment, encoding="utf-8").stdout
    assert "'注文'" in tiny.command(["注文"], env=environment, encoding="utf-8").stderr


@pytest.mark.slow
def test_compiling_without_a_compiler_is_refused_with_the_reason(fit_args, tmp_path):
    environment = os.environ | {"CXX": str(tmp_path / "g++"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    done = tiny.command(fit_args("run", "--model.compile=true"), env=environment)
    assert done.returncode == 2
    assert "No working C++ compiler" in done.stderr
    assert "leave out --model.compile" in done.stderr


@pytest.mark.slow
def test_an_unknown_model_ends_the_process_with_2_and_no_traceback():
    done = tiny.command(
        ["fit", "-c", "sst2", "--model.backbone=nobody/nothing"], env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    assert done.returncode == 2
    assert "Cannot load the model 'nobody/nothing'" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_folder_that_holds_something_is_left_as_it_is(fit_args, refused, finished):
    shutil.copytree(finished, "run")
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("mine")
    before = tiny.snapshot(".")
    assert "Choose another --run_dir" in refused(fit_args("run"))
    assert main(fit_args("run", "--ckpt_path=last")) == 0
    assert "model.lr was 0.003" in refused(fit_args("run", "--ckpt_path=last", "--model.lr=0.1"))
    assert "already holds config.yaml" in refused(fit_args("mine"))
    assert "recipe.json" in refused(fit_args("mine", "--ckpt_path=last"))
    assert "Cannot write a run" in refused(fit_args("mine/config.yaml"))
    with lock_run(Run(Path("busy"))):
        assert "Another process" in refused(fit_args("busy"))
    assert tiny.snapshot(".") == before


def test_a_second_run_of_a_config_goes_beside_the_first(fit_args):
    assert main(fit_args(None, "--trainer.max_epochs=0", "--seed_everything=4")) == 0
    before = tiny.snapshot("runs/quickstart/seed-4")
    assert main(fit_args(None, "--trainer.max_epochs=1", "--seed_everything=4")) == 0
    assert tiny.snapshot("runs/quickstart/seed-4") == before
    assert tiny.results("runs/quickstart/seed-4-2")["epoch"] == 1


@pytest.fixture
def small_sst2(monkeypatch):
    splits = {name: tiny.CORPUS.splits[name].take(range(16)) for name in ("train", "validation", "test")}
    corpus = Corpus(classes=tiny.CORPUS.classes, ood={"imdb": Split(tiny.CORPUS.train.texts)}, **splits)
    monkeypatch.setattr(type(BenchmarkData("sst2").benchmark), "load", lambda _: corpus)


@pytest.mark.slow
def test_departures_from_the_paper_are_recorded_and_printed(small_sst2, backbone, capsys):
    options = [
        f"--model.backbone={backbone()}",
        "--trainer.logger=false",
        "--trainer.accelerator=cpu",
        "--data.batch_size=8",
    ]
    assert main(["fit", "-c", "sst2", "-c", "cpu", "-c", "scl", "--model.select_by=macro_f1", *options]) == 0
    departures = tiny.results("runs/sst2+cpu+scl/seed-0")["departures"]
    assert set(departures) == {
        "imdb capped at 500 of 600 texts",
        "max_epochs is 1 (the paper: 5)",
        f"backbone is {backbone()} (the paper: roberta-base)",
        "max_length is 64 (the paper: 512)",
        "batch_size is 8 (the paper: 16)",
        "select_by is macro_f1 (the paper: accuracy)",
    }
    assert "\n- ".join(departures) in capsys.readouterr().out


@pytest.mark.parametrize(("rate", "warned"), [(1e3, True), (1e11, False)])
@pytest.mark.slow
def test_a_run_of_hours_says_so_before_it_starts(small_sst2, backbone, monkeypatch, caplog, rate, warned):
    monkeypatch.setattr(ood_training, "cpu_rate", lambda: rate)
    assert (
        main(
            [
                "fit",
                "-c",
                "sst2",
                f"--model.backbone={backbone()}",
                "--trainer.logger=false",
                "--trainer.accelerator=cpu",
            ]
        )
        == 0
    )
    early = caplog.text.partition("`Trainer.fit` stopped")[0]
    assert ("will take hours" in early and "--config cpu" in early) == warned


@pytest.mark.parametrize(
    ("key", "server", "cause"),
    [
        (None, "closed_port", "no API key"),
        ("0" * 40, "closed_port", "out of reach"),
        ("0" * 40, "read_only_wandb", "could not start online"),
    ],
    ids=["no key", "no server", "no write access"],
)
@pytest.mark.slow
def test_wandb_goes_offline_in_one_line_and_gets_every_epoch(fit_args, request, key, server, cause):
    # An earlier test may have started wandb's service in this process, and in another folder.
    environment = {name: value for name, value in os.environ.items() if name not in ("WANDB_MODE", "WANDB_SERVICE")}
    environment |= {"WANDB_BASE_URL": request.getfixturevalue(server)} | ({"WANDB_API_KEY": key} if key else {})
    done = tiny.command(fit_args("run", "--trainer.logger=null", "--trainer.limit_train_batches=1"), env=environment)
    assert done.returncode == 0, done.stderr
    [line] = [line for line in done.stderr.splitlines() if "wandb" in line]
    assert line.startswith("wandb is offline")
    assert cause in line
    assert "Warning" not in done.stderr
    history = tiny.wandb_history("run")
    assert len(tiny.logged("run", "train/loss")) == 2  # The limit is 1 batch, and not 1.0 for all of them.
    tracked = [
        f"track/{name}/{detector}/auroc"
        for name in tiny.CORPUS.ood
        for detector in ("msp", "energy", "md_pre", "md_ft", "gnome")
    ]
    for name in [*tracked, "train/loss", "val/accuracy", "test/accuracy", "ood/new_intents/gnome/far95"]:
        found = [(row["epoch"], row[name]) for row in history if name in row]
        assert found == tiny.logged("run", name)
        assert name not in tracked or [epoch for epoch, _ in found] == [0, 1, 2]


def test_the_wheel_runs_alone_with_its_configs_and_sample(fit_args):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=tiny.ROOT, check=True
    )
    [wheel] = Path().glob("*.whl")
    zipfile.ZipFile(wheel).extractall("site")
    [entry_points] = Path("site").glob("*.dist-info/entry_points.txt")
    assert "lightning = lightning_ood.cli:main\nlightning-ood = lightning_ood.cli:main" in entry_points.read_text()
    code = (
        "import json, sys; from lightning_ood.cli import main, shipped_configs; from lightning_ood.catalogue import *;"
        "main(['--help']); main(['datasets']);"
        "size = len(get_benchmark('quickstart').load().train);"
        "print(json.dumps([size, 'torch' in sys.modules, [str(path) for path in shipped_configs().values()]]))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": "site"}, text=True)
    expected = [str(Path.cwd() / "site/lightning_ood/configs" / f"{name}.yaml") for name in shipped_configs()]
    assert json.loads(output.splitlines()[-1]) == [600, False, expected]


@pytest.mark.parametrize(
    ("command", "line"), [("fit", "\n  --model.lr 2e-5\n"), ("test", "lightning test --run_dir RUN")]
)
def test_help_starts_with_what_users_need(capsys, command, line):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert line in capsys.readouterr().out[:1000]


@pytest.mark.parametrize("line", ["data.benchmark: clinc", "data: {init_args: {benchmark: clinc}}"])
def test_a_config_need_not_name_the_data_class(line, tmp_path, capsys):
    (tmp_path / "short.yaml").write_text(line)
    with pytest.raises(SystemExit, match="0"):
        main(["fit", f"--config={tmp_path / 'short.yaml'}", "--print_config"])
    assert "benchmark: clinc" in capsys.readouterr().out


@pytest.mark.parametrize("option", [["-csst2"], ["-c", "sst2"], ["-c=sst2"], ["--config", "sst2"]], ids=" ".join)
def test_a_shipped_config_is_found_however_the_option_is_spelt(option, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", *option, "--print_config"])
    assert "benchmark: sst2" in capsys.readouterr().out


def test_settings_without_data_are_refused(refused):
    message = refused(["fit", "--model.lr=1e-3"])
    assert "required: benchmark" in message
    assert "--config custom" in message


def test_the_custom_config_has_the_defaults_of_guard_fit():
    config = yaml.safe_load((tiny.ROOT / "configs/custom.yaml").read_text())
    defaults = {name: each.default for name, each in inspect.signature(Guard.fit).parameters.items()}
    defaults["backbone"] = fitting.BACKBONE
    shared = {key: value for key, value in (config["model"]["init_args"] | config["guard"]).items() if key in defaults}
    assert {"backbone", "lr", "max_length", "detector"} <= set(shared)
    assert shared == {key: defaults[key] for key in shared}
    assert config["data"]["init_args"]["batch_size"] == CorpusData(None).batch_size
