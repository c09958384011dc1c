"""`sweep`: suites, plans, real runs on this machine, and what is sent to a stand-in for SLURM."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lightning_ood.cli import main
from lightning_ood.cli.configs import find_config, read_yaml, shipped_suites
from lightning_ood.experiments.sweeps import jobs, local
from lightning_ood.experiments.sweeps.suite import Changes, experiments_of
from lightning_ood.runs.directory import Run
from tests import tiny

ODD = "a b'c\"$(touch hacked)`touch hacked`;%j"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def suite(fit_args):
    """Writes a suite of quick runs."""

    def write(path="suite.yaml", **keys):
        settings = dict(arg.removeprefix("--").split("=", 1) for arg in fit_args(None)[2:])
        Path(path).write_text(yaml.safe_dump({"configs": "quickstart", **keys, "set": settings | keys.get("set", {})}))
        return str(path)

    return write


def unfolded(text):
    return experiments_of(yaml.safe_load(text), Path("suite.yaml"), Changes([], [], {}))


def states(output):
    return {line.split()[0]: line.split()[1] for line in output.splitlines() if "/seed" in line.partition(" ")[0]}


def test_a_grid_is_the_product_of_its_lists():
    found = unfolded("{configs: [a, b], overlays: [[], c, [c, d]], seeds: [3, 1], set: {model.lr: [1, 2], x.y: z}}")
    assert [each.name for each in found] == [
        f"{config}{overlays}+lr={lr}" for config in "ab" for overlays in ("", "+c", "+c+d") for lr in (1, 2)
    ]
    assert found[-1].arguments == ["--config=b", "--config=c", "--config=d", "--model.lr=2", "--x.y=z"]
    assert {each.seeds for each in found} == {(3, 1)}


def test_entries_share_defaults_merge_where_alike_and_are_named_apart_where_not():
    found = unfolded("{configs: a, runs: [{seeds: [0, 1]}, {seeds: [1, 2]}, {set: {data.train: ../x.csv}}]}")
    assert [each.seeds for each in found] == [(0, 1, 2), (0,)]
    assert found[1].name.startswith("a+train=x.csv_")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is no grid"),
        ("{config: sst2}", "Did you mean 'configs'"),
        ("{seeds: [0]}", "has no `configs`"),
        ("{runs: [{configs: sst2}, {configs: sst2, seeds: five}]}", "entry 2 of `runs`: `seeds` takes"),
        ("{configs: [sst3]}", "Did you mean 'sst2'"),
        ("{configs: [scl]}", "is an overlay"),
        ("{configs: [3]}", "take names or files"),
        ("{configs: sst2, set: {seed_everything: [0, 1]}}", "Use `seeds`"),
        ("{configs: sst2, set: {model.lr: []}}", "no value to try"),
        ("{configs: sst2, set: {model.rate: 1}}", "rate"),
        ("{configs: sst2, set: {ood.detectors: gnoem}}", "Did you mean 'gnome'"),
        ("{configs: sst2, set: {data.benchmark: clink}}", "Did you mean 'clinc'"),
        ("{configs: [a/x.yaml, b/x.yaml]}", "two different experiments"),
    ],
)
def test_a_faulty_suite_is_refused_before_anything_runs(refused, text, message):
    Path("suite.yaml").write_text(text)
    assert message in refused(["sweep", "suite.yaml"])
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", shipped_suites())
def test_shipped_suites_name_real_configs_and_their_seeds(name):
    path = shipped_suites()[name]
    found = experiments_of(read_yaml(path), path, Changes([], [], {}))
    assert all(find_config(config).is_file() for each in found for config in each.configs)
    assert {each.seeds for each in found} == {"cpu": {(0, 1, 2), (0,)}, "cpu-dev": {(0,)}, "open-intent": {(0,)}}.get(
        name, {(0, 1, 2, 3, 4)}
    )
    assert f"`{name}`" in "".join(page.read_text() for page in tiny.ROOT.glob("docs/*.md"))


def test_a_dry_run_lists_jobs_twins_and_missing_data_and_writes_nothing(backbone, capsys):
    runs = [{"configs": ["sst2", "cross_task_sst2", "twitter"]}, {"configs": "sst2", "overlays": ["mc_dropout", "scl"]}]
    runs.append({"configs": "custom", "set": {"data.train": "absent.csv"}})
    Path("suite.yaml").write_text(yaml.safe_dump({"runs": runs}))
    assert main(["sweep", "suite.yaml", "--dry_run", f"--set=model.backbone={backbone()}", "--config=cpu"]) == 1
    output = capsys.readouterr().out
    assert [state for name, state in states(output).items() if "cross" not in name] == [
        *("train", "refused", "evaluate", "train", "refused")
    ]
    assert "twitter needs a manual download" in output
    assert "no file absent.csv" in output
    assert "Data to download" in output
    assert not Path("runs").exists()


@pytest.fixture(scope="module")
def swept(suite, tmp_path_factory):
    """Two seeds at once on one empty cache, their ensemble, a twin, and a run that fails, whose twin must go on."""
    folder = tmp_path_factory.mktemp("swept")
    runs = [
        {"set": {"data.caps.nowhere": 5}, "seeds": 1},
        {"seeds": [0, 1], "ensembles": 2},
        {"overlays": "mc_dropout"},
    ]
    args = ["sweep", suite(folder / "suite.yaml", runs=runs), f"--run_dir={folder / 'runs'}", "--jobs=2"]
    return folder / "runs", args, tiny.command(args, env=tiny.own_cache(folder / "cache"))


@pytest.mark.slow
def test_a_sweep_carries_on_past_a_failure_and_trains_each_model_once(swept, finished):
    root, _, done = swept
    assert done.returncode == 1
    assert list(states(done.stdout).values()) == ["failed", *["finished"] * 4], done.stdout + done.stderr
    assert "'nowhere'" in done.stdout
    assert tiny.results(root / "quickstart/seed-0") == tiny.results(finished)
    pretrained = [tiny.scores(root / f"quickstart/seed-{seed}", "test")["md_pre"] for seed in (0, 1)]
    assert pretrained[0] == pretrained[1]
    assert (root / "quickstart+mc_dropout/seed-0/checkpoints/best.ckpt").samefile(
        root / "quickstart/seed-0/checkpoints/best.ckpt"
    )
    assert len(tiny.results(root / "quickstart+ensemble2/seeds-0-1")["members"]) == 2
    assert "nowhere=5/seed-1 is left out" in (root / "report.html").read_text()


@pytest.fixture
def again(swept, suite):
    """The finished runs in a folder of the test's own, and a command for the plain ones."""
    shutil.copytree(swept[0], "runs/suite", symlinks=True)
    return ["sweep", suite(seeds=[0, 1], ensembles=2)]


@pytest.mark.slow
def test_finished_runs_are_skipped_and_a_broken_one_is_continued(again, capsys, caplog):
    broken = Run(Path("runs/suite/quickstart/seed-1"))
    before, untouched = tiny.results(broken.path), tiny.snapshot("runs/suite/quickstart/seed-0")
    (broken.path / "results.json").unlink()
    assert main([*again, "--report_only"]) == 1
    assert main([*again, "--dry_run"]) == 0
    assert list(states(capsys.readouterr().out).values()) == ["finished", "continue", "finished"]
    assert main(again) == 0
    assert caplog.text.count("Starting") == 1
    assert (tiny.results(broken.path), tiny.snapshot("runs/suite/quickstart/seed-0")) == (before, untouched)
    assert main([*again, "--drop_checkpoints"]) == 0
    assert not list(Path("runs/suite/quickstart").rglob("*.ckpt"))


def test_runs_of_another_recipe_are_neither_skipped_nor_touched(again, capsys):
    before = tiny.snapshot("runs")
    assert main([*again, "--set=model.lr=0.1", "--drop_checkpoints"]) == 1
    assert "model.lr was 0.003 and is now 0.1" in capsys.readouterr().out
    assert main([*again, "--set=model.lr=0.1", "--seeds=7"]) == 1
    for only in ("--dry_run", "--report_only"):
        capsys.readouterr()
        assert main([*again, "--set=model.lr=0.1", only]) == 1
        assert set(states(capsys.readouterr().out).values()) == {"refused"}
    assert tiny.snapshot("runs") == before


def test_a_report_is_written_on_a_machine_without_the_model(again, caplog):
    assert main([*again, "--set=model.backbone=./moved", "--report_only"]) == 0
    assert "was not checked" in caplog.text


def test_another_suite_takes_the_weights_that_are_there(again, suite, capsys):
    assert main(["sweep", suite(overlays="all_detectors", seeds=[1, 2]), "--dry_run"]) == 0
    output = capsys.readouterr().out
    assert list(states(output).values()) == ["evaluate", "train"]
    assert "with the weights of runs/suite/quickstart/seed-1" in output
    recipe = Run(Path("runs/suite/quickstart/seed-1")).read_recipe()
    recipe["data"]["splits"]["train"] = "other texts under the same name"
    Run(Path("runs/suite/quickstart/seed-1")).write_recipe(recipe)
    assert main(["sweep", "suite.yaml", "--dry_run"]) == 0
    assert list(states(capsys.readouterr().out).values()) == ["train", "train"]


def test_recipes_are_checked_inside_an_allocation_too(again, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert main([*again, "--dry_run"]) == 0
    assert set(states(capsys.readouterr().out).values()) == {"finished"}


def test_the_table_gives_the_latest_attempts_own_error():
    job = jobs.Job("name", Run(Path("run")), Path("log"), [])
    attempts = ["error: old", "10%\rerror: the cause\nadvice\nsrun: error: node1: task 0: Exited with exit code 2\n"]
    job.log.write_text("".join(f"{jobs.ATTEMPT}fit\n{text}\n" for text in attempts))
    assert job.outcome() == ("failed", "the cause (see log)")
    job.log.write_text("Traceback:\n[rank0]: torch.OutOfMemoryError: CUDA out of memory\nsrun: error: task 0: Exited\n")
    assert job.outcome() == ("failed", "OutOfMemoryError: CUDA out of memory (see log)")
    job.log.write_text("Epoch 0: 10%\nslurmstepd: error: *** STEP 4.0 CANCELLED ***\n")
    assert job.outcome()[0] == "unfinished"


def test_the_disk_space_is_near_what_a_run_takes(finished):
    from lightning_ood.experiments.sweeps.planning import disk_bytes

    checkpoints, rest = disk_bytes(read_yaml(finished / "config.yaml"))
    taken = sum(path.stat().st_size for path in finished.glob("checkpoints/*"))
    assert 0.6 * taken < checkpoints < taken  # Tiny tensors have large headers.
    assert 0.3 < rest / (sum(map(len, tiny.snapshot(finished).values())) - taken) < 3


def test_each_gpu_serves_one_job_at_a_time(monkeypatch):
    code = (
        "import os, pathlib, sys, time; run = pathlib.Path(sys.argv[1]); gpus = os.environ['CUDA_VISIBLE_DEVICES'];"
        "[os.mkdir(gpu) for gpu in gpus.split(',')]; time.sleep(0.3); [os.rmdir(gpu) for gpu in gpus.split(',')];"
        "run.mkdir(); (run / 'results.json').write_text(gpus)"
    )
    monkeypatch.setattr(jobs, "PROGRAM", (sys.executable, "-c", code))
    monkeypatch.setattr(local.torch.cuda, "device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    wanted = dict(zip("abcde", [1, 2, 3, 1, 1], strict=True))
    found = [jobs.Job(name, Run(Path(name)), Path("log"), [name], gpus=count) for name, count in wanted.items()]
    local.run_here(found, None, False)
    given = [Path(name, "results.json").read_text() for name in wanted]
    assert given[:3] == ["4", "6,7", "4,6,7"]
    assert {*given[3:]} <= {"4", "6", "7"}


def test_prepare_fetches_and_runs_nothing(suite, monkeypatch, capsys):
    from lightning_ood.callbacks import probing

    asked = []
    monkeypatch.setattr(probing, "_senteval", lambda *args: asked.append(args[0]) or {})
    assert main(["sweep", suite(set={"probe.size": 60, "probe.source": "auto"}), "--prepare"]) == 0
    assert asked == ["auto"]
    assert main(["sweep", suite(), "--prepare", "--set=model.backbone=./absent"]) == 1
    assert "absent" in capsys.readouterr().out
    assert not Path("runs").exists()


def test_gapx_and_its_baselines_are_planned(backbone, capsys):
    models = {"generator.backbone": backbone("bart"), "classifier.backbone": backbone()}
    runs = [{"configs": "paraphrase-quickstart", "set": models}]
    runs.append({"configs": "pairs-bow", "set": {"data.benchmark": "questions"}})
    Path("suite.yaml").write_text(yaml.safe_dump({"runs": runs}))
    assert main(["sweep", "suite.yaml", "--prepare", "--config=cpu"]) == 0
    assert list(states(capsys.readouterr().out).values()) == ["train", "train"]


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Stand-ins that record their arguments. Returns the calls of one of them."""
    (folder := tmp_path / "bin").mkdir()
    for name in ("sbatch", "squeue", "scancel", "srun"):
        (folder / name).write_text(
            f"#!{sys.executable}\nimport json, os, sys\n"
            "with open(__file__ + '.calls', 'a+') as file:\n"
            "    print(json.dumps(sys.argv[1:]), file=file); file.seek(0); count = len(file.readlines())\n"
            f"if os.environ.get('FAILS') == f'{name} {{count}}': sys.exit('invalid partition')\n"
            f"print({{'sbatch': f'10{{count}};cluster', 'squeue': os.environ.get('QUEUED', '')}}.get({name!r}, ''))\n"
        )
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return lambda name: list(map(json.loads, (folder / f"{name}.calls").read_text().splitlines()))


def test_slurm_gets_arrays_in_order_and_users_values_stay_text(suite, slurm):
    runs = [{"seeds": [0, 1], "ensembles": 2}, {"overlays": "mc_dropout"}]
    args = ["sweep", suite(runs=runs), f"--run_dir={ODD}", f"--set=trainer.default_root_dir={ODD}", "--slurm"]
    args += [f"--partition={ODD}", "--account=lab", "--time=1:00:00", "--nodes=2", "--gpus=4", "--jobs=3"]
    assert main([*args, "--sbatch=--qos=low", "--drop_checkpoints", "--cpu_partition=small"]) == 0
    train, twin, ensemble, report = calls = slurm("sbatch")
    assert {"--array=0-1%3", "--nodes=2", "--ntasks-per-node=4", "--gres=gpu:4", "--signal=USR1@120"} <= set(train)
    assert f"--partition={ODD}" in twin and "--partition=small" in set(ensemble) & set(report)
    assert all({"--account=lab", "--time=1:00:00", "--qos=low"} <= set(call) for call in calls)
    assert [call[-2] for call in calls[1:]] == [f"--dependency=afterany:10{number}" for number in (1, 2, 3)]
    assert not any(arg.startswith(("--gres", "--signal")) for arg in [*ensemble, *report])
    assert any(arg.endswith(";%%j/logs/slurm-%A_%a.log") for arg in train)

    saved = [Path(ODD, "quickstart/seed-0/checkpoints", name) for name in ("best.ckpt", "last.ckpt")]
    saved[0].parent.mkdir(parents=True)
    for path in [*saved, Path(ODD, "quickstart/seed-0/results.json")]:
        path.touch()
    environment = os.environ | {"SLURM_ARRAY_TASK_ID": "0"}
    assert [subprocess.call(["bash", call[-1]], env=environment) for call in calls[:3]] == [0, 1, 1]  # by results.json
    first, second, third = slurm("srun")
    assert {f"--trainer.default_root_dir={ODD}", f"--run_dir={ODD}/quickstart/seed-0", "--ckpt_path=last"} <= set(first)
    assert first[-2:] == ["--trainer.devices=4", "--trainer.num_nodes=2"]
    assert f"--weights_from={ODD}/quickstart/seed-0" in second
    assert "--ensemble" in third
    assert [path.exists() for path in saved] == [True, False]
    assert not Path("hacked").exists()
    if shutil.which("shellcheck"):
        subprocess.run(["shellcheck", "--exclude=SC2016", *(call[-1] for call in calls)], check=True)


def test_a_refused_step_withdraws_the_others_and_a_queued_sweep_is_not_sent_twice(suite, slurm, refused, monkeypatch):
    monkeypatch.setenv("FAILS", "sbatch 2")
    assert "invalid partition" in refused(["sweep", suite(), "--slurm"])
    assert slurm("scancel") == [["101"]]
    monkeypatch.setenv("QUEUED", "55")
    assert "scancel 55" in refused(["sweep", suite(), "--slurm"])
    assert len(slurm("sbatch")) == 2
