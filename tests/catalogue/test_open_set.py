"""The open-set tasks, on the real data."""

import pytest

from lightning_ood.catalogue.open_set import OPEN_SET

SIZES = {"sofmattress": (328, 231, 166), "curekart": (600, 452, 539)}  # As HINT3 publishes them.


@pytest.mark.parametrize("name", OPEN_SET)
def test_out_of_scope_classes_are_not_trained_on(name, real_data, monkeypatch):
    monkeypatch.setenv("LIGHTNING_OOD_DATA", str(real_data))
    task, (train, test, outside) = OPEN_SET[name], OPEN_SET[name].load()
    classes = [row.label for row in train]
    assert {row.label for row in test} <= set(classes)
    assert outside and not {row.label for row in outside} & set(classes)
    if task.known:
        assert len(set(classes)) == task.known
        assert max(map(classes.count, set(classes))) == task.shots or len(train) == 2000
        assert not {row.key for row in train} & {row.key for row in test + outside}
    if name in SIZES:
        assert (len(train), len(test), len(outside)) == SIZES[name]
