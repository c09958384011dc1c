"""What reaches wandb, read back from real offline runs."""

import json
import re
import runpy

import PIL.Image
import pytest

from tests import tiny

WATCHED = ["--trainer.logger=true", "--probe.size=60", "--report.enabled=true", "--ood.detectors=md_ft,gnome"]


@pytest.fixture(scope="module")
def runs(fit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wandb")
    fit(folder / "private", *WATCHED)
    fit(folder / "open", *WATCHED, "--seed_everything=1", "--report.upload_texts=true")
    fit(folder / "other", *WATCHED, "--model.lr=1e-3", "--report.enabled=false")
    return folder


def media(run, key):
    [path] = [row[f"{key}.path"] for row in tiny.wandb_history(run) if f"{key}.path" in row]
    [file] = run.glob(f"wandb/offline-run-*/files/{path}")
    return file


def table(run, name):
    content = json.loads(media(run, f"tables/{name}").read_text())
    return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]


@pytest.mark.slow
def test_scalars_are_on_an_epoch_axis(runs):
    history = tiny.wandb_history(runs / "private")
    for key in ("probe/sentlen", "probe/bshift_chance", "cka/last_cls", "track/new_intents/gnome/auroc"):
        assert [(row["epoch"], row[key]) for row in history if key in row] == tiny.logged(runs / "private", key) != []
    axes = {each.metric.name: each.metric.step_metric for each in tiny.wandb_records(runs / "private")}
    curves = {key for row in history for key in row if key.startswith(("track/", "probe/", "cka/", "val/"))}
    assert {axes.get(key) for key in curves} == {"epoch"}


def test_tables_pictures_and_histograms(runs):
    run = runs / "private"
    assert {(row["OOD set"], row["Detector"]): row["AUROC"] for row in table(run, "detectors")} == {
        (name, detector): row["auroc"]
        for name, rows in tiny.results(run)["ood"].items()
        for detector, row in (rows | {"the guard": tiny.results(run)["guard"]["ood"][name]}).items()
    }
    for name in ("dynamics", "tracking", "histograms", "roc", "coverage", "tsne"):
        with PIL.Image.open(media(run, f"plots/{name}")) as image:
            assert len(image.convert("L").getcolors()) > 50
    [row] = [row for row in tiny.wandb_history(run) if "scores/gnome/test.values" in row]
    assert [sum(row[f"scores/gnome/{name}.values"]) for name in ("test", "new_intents")] == [40, 20]
    assert row["scores/gnome/test.bins"] == row["scores/gnome/new_intents.bins"]


def test_texts_are_sent_only_on_request(runs):
    def sent(run):
        content = b"".join(tiny.snapshot(run / "wandb").values())
        texts = [text for split in tiny.CORPUS.splits.values() for text in split.texts]
        return [text for text in texts if text.encode() in content]

    assert sent(runs / "open")
    assert not sent(runs / "private")
    worst = table(runs / "open", "mistakes")[0]
    assert worst["Text"] == tiny.scores(runs / "open", "test")["text"][worst["Row"] - 1]
    assert table(runs / "private", "mistakes")[0].keys() == worst.keys() - {"Text"}


def test_seeds_of_one_recipe_share_a_group(runs):
    def group(name):
        return next(each.run.run_group for each in tiny.wandb_records(runs / name) if each.HasField("run"))

    assert group("private") == group("open") != group("other")
    assert group("open").startswith("quickstart-")


def test_every_panel_of_the_dashboard_finds_its_keys(runs):
    pytest.importorskip("wandb_workspaces")
    workspace = runpy.run_path(str(tiny.ROOT / "scripts/wandb_dashboard.py"))["workspace"]("someone", "project")
    assert "probe/sentlen" in workspace._to_model().model_dump_json()
    keys = {key.removesuffix(".path") for row in tiny.wandb_history(runs / "private") for key in row}
    for detector_set in (detector_set for section in workspace.sections for detector_set in section.panels):
        found = vars(detector_set)
        named = [*found.get("y", []), *found.get("media_keys", []), found.get("x"), found.get("table_name")]
        assert set(filter(None, named)) <= keys
        assert any(re.search(found.get("metric_regex") or "", key) for key in keys)
