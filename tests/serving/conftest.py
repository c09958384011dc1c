from pathlib import Path

import pytest

from lightning_ood import Guard
from lightning_ood.serving.reloading import Current
from tests.serving.clients import client_of


@pytest.fixture
def current(quick_guard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quick_guard.save("guard")
    return Current(Path("guard"), Guard.load)


@pytest.fixture
def client(current):
    return client_of(current)
