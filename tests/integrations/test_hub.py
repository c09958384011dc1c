import json
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.errors import UserError
from lightning_ood.serving import command
from tests import tiny
from tests.integrations.hub import new_repository, stand_in


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with stand_in(tmp_path / "hub-cache") as repositories:
        yield repositories


def files_of(repository):
    return repository.commits[repository.branches["main"]]


def test_a_guard_comes_back_with_its_verdicts_and_each_revision_stays(hub, kernel_guard):
    first = kernel_guard.push_to_hub("org/guard")
    newer = kernel_guard.update(tiny.NEW_INTENTS[:5], ["new"] * 5)
    newer.push_to_hub("org/guard", branch="try/new")
    assert Guard.load("hf://org/guard").predict(tiny.FRESH) == kernel_guard.predict(tiny.FRESH)
    assert Guard.load("org/guard", revision="try/new").fingerprint == newer.fingerprint
    newer.push_to_hub("org/guard")
    assert [Guard.load(name).fingerprint for name in (first, "hf://org/guard")] == [newer.parent, newer.fingerprint]
    assert Guard.load(first.removeprefix("hf://")).fingerprint == newer.parent
    assert hub["org/guard"].private
    assert len({name.partition("/")[0] for name in files_of(hub["org/guard"]) if "/" in name}) == 1
    assert ".lock" not in files_of(hub["org/guard"])


def test_the_card_has_classes_figures_and_limits_and_no_text(hub, quick_guard):
    guard = quick_guard.update(tiny.NEW_INTENTS[:5], ["<b>`x`\n# y"] * 5)
    assessment = guard.assess(tiny.TEST, tiny.TRUTH)
    guard.push_to_hub("org/guard", assessment=assessment)
    card = ModelCard(files_of(hub["org/guard"])["README.md"].decode())
    assert card.data.pipeline_tag == "text-classification"
    assert all(f"- `{label}`" in card.text for label in tiny.LABELS)
    assert "- `` <b>`x` # y ``" in card.text
    assert f"| {assessment.precision:.1%} |" in card.text and "## Limits" in card.text
    assert not any(text in card.text for text in [*tiny.TEXTS, *tiny.TEST])


def test_nothing_goes_to_a_public_repository_or_over_a_model_unasked(hub, quick_guard):
    hub |= {"org/open": new_repository(False), "org/model": new_repository(True, {"config.json": b"{}"})}
    for name, cause in {"org/open": "is public", "org/model": "other than a guard", "guard": "ORG/NAME"}.items():
        with pytest.raises(UserError, match=cause):
            quick_guard.push_to_hub(name)
    assert [len(each.commits) for each in hub.values()] == [1, 1]
    quick_guard.push_to_hub("org/open", private=False)
    with pytest.raises(UserError, match="holds no guard"):
        Guard.load("hf://org/model")


def test_what_cannot_be_found_is_explained_and_a_download_works_offline(hub, quick_guard, monkeypatch):
    quick_guard.push_to_hub("org/guard")
    for name in ("hf://org/gaurd", "hf://org/guard@v9"):
        with pytest.raises(UserError, match=f"Hub gave no guard named .*{name}"):
            Guard.load(name)
    with pytest.raises(UserError, match="`revision` goes with"):
        Guard.load(".", revision="main")
    for path in ("./org/guard", Path("org/guard"), "org/guard.json"):
        with pytest.raises(UserError, match=r"has no guard\.json"):
            Guard.load(path)
    Guard.load("hf://org/guard")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Guard.load("hf://org/guard").fingerprint == quick_guard.fingerprint
    Path("org").mkdir()
    assert Guard.load("hf://org/guard").fingerprint == quick_guard.fingerprint
    with pytest.raises(UserError, match=r"has no guard\.json"):
        Guard.load("org/guard@main")


def test_a_folder_that_is_missing_is_never_sought_on_the_hub(hub, quick_guard, refused):
    quick_guard.push_to_hub("guards/support", private=False)
    with pytest.raises(UserError, match=r"no such folder in .* write hf://guards/support\."):
        Guard.load("guards/support")
    assert "no such folder" in refused(["score", "guards/support", "-"])
    assert "write hf://guards/support@main." in refused(["score", "guards/support@main", "-"])
    assert not Path("hub-cache").exists()


@pytest.mark.parametrize("pinned", [False, True])
def test_a_revoked_token_does_not_give_the_cached_guard(hub, quick_guard, monkeypatch, caplog, pinned):
    version = quick_guard.push_to_hub("org/guard")
    Guard.load(name := version if pinned else "hf://org/guard")
    monkeypatch.setenv("HF_TOKEN", "revoked")
    with pytest.raises(UserError, match="Hub gave no guard"):
        Guard.load(name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Guard.load(name).fingerprint == quick_guard.fingerprint
    assert f"Using {version.removeprefix('hf://')} from the cache" in caplog.text


@pytest.mark.parametrize("private", [True, False])
@pytest.mark.parametrize("reject_style", [False, True])
def test_stored_texts_are_uploaded_only_on_request(hub, backbone, private, reject_style):
    texts = [f"{text} zqxjplanted" for text in tiny.TEXTS[:100]]
    settings = {"freeze_encoder": True, "store_texts": True, "reject_style": reject_style}
    guard = Guard.fit(texts, tiny.LABELS[:100], backbone=backbone(), **settings)
    assessment = guard.assess([f"{text} zqxjplanted" for text in tiny.TEST], tiny.TRUTH)
    plain = Guard.load(guard.push_to_hub("org/plain", private=private, assessment=assessment))
    for content in files_of(hub["org/plain"]).values():
        assert b"zqxjplanted" not in content and backbone().encode() not in content
    assert plain.predict(tiny.FRESH) == guard.predict(tiny.FRESH)
    whole = Guard.load(guard.push_to_hub("org/whole", private=private, with_texts=True))
    assert whole.predict(texts[:1], neighbours=1)[0].neighbours[0].text.endswith("zqxjplanted")


@pytest.mark.slow
def test_every_command_takes_a_name_on_the_hub(hub, kernel_guard, capsys, monkeypatch):
    name = kernel_guard.push_to_hub("org/guard")
    rows = [{"text": text, "label": label} for text, label in zip(tiny.TEST, tiny.TRUTH, strict=True)]
    Path("rows.json").write_text(json.dumps(rows))
    assert main(["score", name, "rows.json"]) == 0
    scored = [json.loads(line)["p_value"] for line in capsys.readouterr().out.splitlines()]
    assert scored == [each.p_value for each in kernel_guard.predict(tiny.TEST)]
    further = {"assess": "--against=hf://org/guard", "discover": "--output=groups.csv", "drift": "--alpha=1e-9"}
    for each, option in (further | {"update": "--output=v2", "recalibrate": "--output=v3"}).items():
        assert main([each, name, "rows.json", option]) == 0
    assert main(["export", name]) == 0
    assert Path("guard-onnx/guard.onnx").is_file()
    served = []
    monkeypatch.setattr(command, "run", lambda folder, load, options: served.append(load(folder).fingerprint))
    assert main(["serve", name]) == 0
    assert served == [kernel_guard.fingerprint]
