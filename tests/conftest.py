import os
import sys
from pathlib import Path

import pytest

from lightning_ood import Guard
from lightning_ood.catalogue import senteval
from lightning_ood.encoders import layouts
from lightning_ood.encoders.ngrams import CharacterNgrams
from tests import tiny

_REAL_DATA = Path(os.environ.get("LIGHTNING_OOD_DATA") or Path(__file__).parents[2] / "shared" / "data")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cuda", "cpu"], default="cuda", help="where tests/test_gpu.py runs")
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked as slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def _apart_from_the_user(tmp_path_factory):
    """No test reads the user's data, cache or wandb account, or reports to wandb."""
    from huggingface_hub.constants import HF_HOME

    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "LIGHTNING_OOD_", "XDG_"))]:
            patch.delenv(name)
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("HOME", str(home))
        patch.setenv("LIGHTNING_OOD_CACHE", str(home / "cache"))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
        patch.setattr(senteval, "URL", "nowhere")
        patch.setenv("OMP_NUM_THREADS", "1")  # For subprocesses, whose models are tiny.
        yield


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LIGHTNING_OOD_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def _own_example_module(monkeypatch):
    """Several tests import their own copy of the docs' example, from a folder that a command adds to the path."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    sys.modules.pop("my_ood", None)


@pytest.fixture
def as_on_a_gpu(request, monkeypatch):
    """Pads batches on the CPU, as an accelerator would. An indirect parameter of False leaves them packed."""
    if getattr(request, "param", True):
        monkeypatch.setattr(layouts, "suits_packing", lambda device: False)


@pytest.fixture
def real_data():
    if not (_REAL_DATA / "sst2").is_dir():
        pytest.skip("the benchmark data is absent: set LIGHTNING_OOD_DATA to a folder that holds it")
    return _REAL_DATA


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """`backbone("bert")` is the folder of a tiny random model of that architecture."""
    root = tmp_path_factory.mktemp("models")

    def folder(kind="roberta", dropout=0.1, seed=0):
        path = root / f"{kind}-{dropout}-{seed}"
        if not path.exists():
            tiny.save_model(path, kind, dropout, seed)
        return str(path)

    return folder


@pytest.fixture(scope="session")
def fit_args(backbone):
    """Arguments of a quick run on a part of the quickstart sample. Later arguments override them."""

    def arguments(run_dir, *more, overlays=(), model=None):
        return [
            "fit",
            *(f"--config={name}" for name in ("quickstart", *overlays)),
            f"--model.backbone={model or backbone()}",
            "--model.lr=3e-3",
            "--data.caps={train: 100, validation: 30, test: 40, ood: 20}",
            "--trainer.max_epochs=2",
            "--trainer.accelerator=cpu",
            "--trainer.logger=false",
            "--trainer.enable_progress_bar=false",
            "--trainer.log_every_n_steps=1",
            "--probe.size=0",
            "--report.enabled=false",
            *([f"--run_dir={run_dir}"] if run_dir else []),
            *map(str, more),
        ]

    return arguments


@pytest.fixture(scope="session")
def pair_args(backbone):
    """Arguments of a quick `paraphrase NAME` on a part of the shipped pairs."""

    def arguments(name, *more, dropout=0.1):
        models = {"generator": backbone("bart", dropout), "classifier": backbone("roberta", dropout)}
        options = [f"--{key}.{option}" for key, path in models.items() for option in (f"backbone={path}", "lr=3e-3")]
        short = ["--generator.max_length=14", "--classifier.max_length=28"]
        return ["paraphrase", name, "--config=quickstart", *options, *short, *tiny.FEW_PAIRS, *map(str, more)]

    return arguments


@pytest.fixture(scope="session")
def fit(fit_args):
    """Runs `fit` in this process, and returns the results."""
    from lightning_ood.cli import main

    def run(run_dir, *more, **options):
        assert main(fit_args(run_dir, *more, **options)) == 0
        return tiny.results(run_dir)

    return run


@pytest.fixture(scope="session")
def finished(fit, tmp_path_factory):
    """A finished run, which tests must copy before they change it."""
    path = tmp_path_factory.mktemp("runs") / "finished"
    fit(path)
    return path


@pytest.fixture(scope="session")
def frozen_guard(backbone):
    return Guard.fit(tiny.TEXTS, tiny.LABELS, backbone=backbone(), freeze_encoder=True, reject_style=True)


@pytest.fixture(scope="session")
def tuned_guard(backbone):
    return Guard.fit(tiny.TEXTS, tiny.LABELS, backbone=backbone(), epochs=2, reject_style=True)


@pytest.fixture(scope="session")
def kernel_guard(backbone):
    return Guard.fit(tiny.TEXTS, tiny.LABELS, backbone=backbone(), freeze_encoder=True)


@pytest.fixture
def refused(capsys):
    """Runs a command that must end with exit code 2, and returns its message."""
    from lightning_ood.cli import main

    def run(args):
        capsys.readouterr()
        assert main([str(arg) for arg in args]) == 2
        return capsys.readouterr().err.partition("error: ")[2]

    return run


@pytest.fixture(scope="session")
def quick_guard():
    """A default guard on character n-grams, which labels the shipped sample well and encodes at once."""
    return Guard.fit(tiny.TEXTS, tiny.LABELS, backbone=CharacterNgrams(), out_of_scope_label="fallback")
