"""Several CPU processes must do what one does."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from lightning_ood.cli import main
from lightning_ood.data.base import FILLER
from tests import tiny
from tests.spies import SPY, spied

pytestmark = pytest.mark.slow

# The last training and validation batches leave a rank empty, and so does the one OOD text.
UNEVEN = "--data.caps={train: 33, validation: 17, test: 41, new_intents: 21, other_style: 1}"
SHORT = [SPY, UNEVEN, "--model.lr=1e-4", "--trainer.max_epochs=1"]
OVERLAYS = {"ce": [], "scl": ["scl"], "margin": ["margin"], "lp_ft": ["lp_ft"], "gpt2": ["gpt2"]}
CASES = [*OVERLAYS, "generator"]


@pytest.fixture(scope="module")
def arguments(fit_args, backbone):
    def of(case, run_dir, *more):
        if case == "generator":
            pairs = [
                "--config=pairs-positive",
                f"--model.backbone={backbone('bart', 0.0)}",
                "--model.max_length=14",
            ]
            pairs += ["--data.benchmark=questions", "--data.caps={train: 66, validation: 34, targets: 21}"]
            quiet = [arg for arg in fit_args(run_dir) if arg.startswith(("--trainer", "--report", "--run_dir"))]
            return ["fit", *pairs, *quiet, SPY, "--trainer.max_epochs=1", *more]
        model = backbone("gpt2" if case == "gpt2" else "roberta", dropout=0.0)
        probes = ["--probe.size=60"] * (case == "ce")
        return fit_args(run_dir, *SHORT, *probes, *more, model=model, overlays=OVERLAYS[case])

    return of


def in_ranks(count, commands, folder, **environment):
    devices = [f"--trainer.devices={count}", "--trainer.strategy=ddp"]
    (file := folder / "commands.json").write_text(json.dumps([[*args, *devices] for args in commands]))
    environment = tiny.own_cache(folder / "cache") | environment
    line = [sys.executable, "-m", "tests.ranks", str(file)]
    return subprocess.run(line, capture_output=True, text=True, timeout=900, env=environment)


@pytest.fixture(scope="module")
def alone(arguments, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    assert not any(main(arguments(case, folder / case)) for case in CASES)
    return folder


@pytest.fixture(scope="module", params=[2, 3])
def shared(request, arguments, tmp_path_factory):
    folder, count = tmp_path_factory.mktemp("ranks"), request.param
    commands = [arguments(case, folder / case) for case in CASES]
    commands.append(arguments("scl", folder / "bf16", "--trainer.precision=bf16-mixed"))
    commands.append(arguments("scl", folder / "slow", "--trainer.callbacks+=tests.spies.SlowWriter"))
    done = in_ranks(count, commands, folder)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Written to") == len(commands)
    assert "Threads at the end" in done.stdout
    assert "gloo" not in done.stdout  # Such a thread can abort a process that has done its work.
    return folder, count


def check_alike(many, count, one):
    ranks = [spied(many, rank) for rank in range(count)]
    steps = zip(*(seen["rows"] for seen in ranks), strict=True)
    dealt = [sorted(row for rows in step for row in rows if row != FILLER) for step in steps]
    assert dealt == [sorted(rows) for rows in spied(one)["rows"]]
    assert ranks[-1]["rows"][-1] == [FILLER]
    for seen in ranks:
        torch.testing.assert_close(seen["gradients"], spied(one)["gradients"], atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(seen["end"], ranks[0]["end"], atol=0, rtol=0)
    found, expected = tiny.results(many), tiny.results(one)
    assert (found["sizes"], found["recipe"]) == (expected["sizes"], expected["recipe"])
    assert aurocs(found) == pytest.approx(aurocs(expected), abs=5e-4)


def aurocs(results):
    sets = results["ood"] | results.get("transfer", {})
    return {(name, method): row["auroc"] for name, rows in sets.items() for method, row in rows.items()}


@pytest.mark.parametrize("case", CASES)
def test_batches_gradients_weights_and_figures_are_those_of_one_process(shared, alone, case):
    many, one = shared[0] / case, alone / case
    check_alike(many, shared[1], one)
    results = tiny.results(one)
    for split in ("test", *results["ood"]) if results["ood"] else ():
        for name in results["detectors"]:
            assert tiny.scores(many, split)[name] == pytest.approx(tiny.scores(one, split)[name], rel=1e-3, abs=1e-3)
    assert tiny.results(many).get("probes") == results.get("probes")
    assert len(tiny.logged(many, "probe/bshift")) == (2 if case == "ce" else 0)
    tracked = [f"track/new_intents/{name}/auroc" for name in results.get("detectors", [])]
    for key in ("train/loss", "val/loss", *tracked, "probe/bshift", "cka/last_cls"):
        torch.testing.assert_close(tiny.logged(many, key), tiny.logged(one, key), atol=1e-4, rtol=0)


def test_mixed_precision_keeps_the_ranks_together_and_the_scores_in_float64(shared, alone):
    run = shared[0] / "bf16"
    torch.testing.assert_close(spied(run, 0)["end"], spied(run, 1)["end"], atol=0, rtol=0)
    assert tiny.results(run)["precision"] == "bfloat16"
    exact, reduced = (tiny.logged(each, "train/loss") for each in (alone / "scl", run))
    assert exact != reduced
    torch.testing.assert_close(reduced, exact, rtol=0.05, atol=0)
    scores = torch.tensor(tiny.scores(run, "test")["md_ft"], dtype=torch.float64)
    assert (scores != scores.float().double()).all()


def test_a_slow_rank_0_times_nobody_out(shared):
    assert tiny.results(shared[0] / "slow")["ood"] == tiny.results(shared[0] / "scl")["ood"]


def test_a_signal_to_one_rank_stops_all_and_they_continue_exactly(fit_args, tmp_path):
    whole, stopped = (fit_args(tmp_path / name, SPY, "--ckpt_path=last") for name in ("whole", "stopped"))
    assert in_ranks(2, [stopped], tmp_path, SPY_SIGNALS_AT="9 SIGTERM").returncode != 0
    done = in_ranks(2, [stopped, whole], tmp_path)
    assert done.returncode == 0, done.stderr
    assert spied(tmp_path / "stopped")["rows"] == spied(tmp_path / "whole")["rows"][10:]
    torch.testing.assert_close(tiny.weights(tmp_path / "stopped"), tiny.weights(tmp_path / "whole"), atol=0, rtol=0)


def test_roberta_larges_four_processes_on_two_nodes(fit_args, backbone, alone, tmp_path):
    """Its config, with a tiny stand-in on CPUs. Each node starts its own second process, and they meet on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    args = fit_args(tmp_path, *SHORT, model=backbone(dropout=0.0), overlays=["roberta_large"])
    line = [sys.executable, "-m", "lightning_ood", *args, "--trainer.devices=2", "--trainer.num_nodes=2"]
    nodes = [subprocess.Popen(line, env=os.environ | meeting | {"NODE_RANK": node}) for node in "01"]
    try:
        assert [node.wait(900) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    check_alike(tmp_path, 4, alone / "ce")
