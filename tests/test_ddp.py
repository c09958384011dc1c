"""Two CPU processes must do what one does."""

import pytest
import torch

from lightning_ood.data.sampler import FILLER
from tests import tiny
from tests.spies import SPY, spied

# The last training and validation batches leave a rank empty, and so does the one OOD text.
UNEVEN = "--data.caps={train: 33, validation: 17, test: 41, new_intents: 21, other_style: 1}"


@pytest.mark.parametrize(("kind", "overlays"), [("roberta", ["scl", "lp_ft"]), ("gpt2", ["gpt2"])])
def test_two_processes_equal_one(fit, fit_args, backbone, tmp_path, kind, overlays):
    options = {"model": backbone(kind, dropout=0.0), "overlays": overlays}
    settings = [SPY, UNEVEN, "--model.lr=1e-4", "--trainer.max_epochs=1", "--probe.size=60"]
    one, two = tmp_path / "one", tmp_path / "two"
    done = tiny.command(fit_args(two, *settings, "--trainer.devices=2", "--trainer.strategy=ddp", **options))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Written to") == 1
    alone, shared = fit(one, *settings, **options), tiny.results(two)

    ranks = [spied(two, rank) for rank in (0, 1)]
    dealt = [
        sorted(set(first + second) - {FILLER}) for first, second in zip(*(seen["rows"] for seen in ranks), strict=True)
    ]
    assert dealt == [sorted(rows) for rows in spied(one)["rows"]]
    assert ranks[1]["rows"][-1] == [FILLER]
    torch.testing.assert_close(ranks[1]["gradients"], spied(one)["gradients"], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(ranks[0]["end"], ranks[1]["end"], atol=0, rtol=0)

    assert (shared["sizes"], shared["recipe"]) == (alone["sizes"], alone["recipe"])
    for split in ("test", "new_intents", "other_style"):
        for name in alone["detectors"]:
            assert tiny.scores(two, split)[name] == pytest.approx(tiny.scores(one, split)[name], rel=1e-3, abs=1e-3)
    assert shared["probes"] == alone["probes"]
    assert len(tiny.logged(two, "probe/bshift")) == (2 if kind == "roberta" else 0)
    for key in ("train/loss", "val/loss", f"track/new_intents/{name}/auroc", "probe/bshift", "cka/last_cls"):
        torch.testing.assert_close(tiny.logged(two, key), tiny.logged(one, key), atol=1e-4, rtol=0)
