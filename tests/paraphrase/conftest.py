from collections import Counter

import pytest

from lightning_ood.cli import main
from lightning_ood.encoders.pairs import PairModel


@pytest.fixture(scope="session")
def run(pair_args, tmp_path_factory):
    """A finished `paraphrase fit`, which tests must copy before they change it."""
    path = tmp_path_factory.mktemp("gapx") / "run"
    assert main(pair_args("fit", f"--run_dir={path}", "--report.enabled=true", "--trainer.logger=true")) == 0
    return path


@pytest.fixture
def passes(monkeypatch):
    """Counts the rows that models of each class are given."""
    counts, values = Counter(), PairModel.values

    def counted(self, pairs, *args):
        counts[type(self).__name__] += len(pairs)
        return values(self, pairs, *args)

    monkeypatch.setattr(PairModel, "values", counted)
    return counts
