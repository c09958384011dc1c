"""Files and folders are replaced whole or not at all."""

from pathlib import Path

import pytest

from lightning_ood.files import clear_temporaries, replacing


def fill(folder, name):
    with replacing(folder) as new:
        new.mkdir()
        (new / name).touch()


def test_a_folder_is_replaced_as_a_whole(tmp_path):
    fill(tmp_path / "out", "first")
    fill(tmp_path / "out", "second")
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "second"]


def test_the_earlier_folder_comes_back_if_the_new_one_cannot_take_its_place(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("refused")

    fill(tmp_path / "out", "first")
    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(OSError, match="refused"):
        fill(tmp_path / "out", "second")
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "first"]


def test_only_the_named_leftovers_are_cleared(tmp_path):
    mine, other = (tmp_path / f".{name}.{'a' * 32}.tmp" for name in ("mine", "other"))
    (mine / "inner").mkdir(parents=True)
    other.touch()
    clear_temporaries(tmp_path, "mine")
    assert list(tmp_path.iterdir()) == [other]
