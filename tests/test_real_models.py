"""A real pre-trained encoder."""

from lightning_ood.cli import main
from tests import tiny


def test_the_quickstart_learns_and_detects_new_intents(tmp_path):
    """The shipped recipe, less its tracking, which changes no result."""
    assert (
        main(["fit", "--config=quickstart", f"--run_dir={tmp_path}", "--ood.track_size=0", "--trainer.logger=false"])
        == 0
    )
    results = tiny.results(tmp_path)
    assert results["test"]["accuracy"] > 0.8
    assert results["ood"]["new_intents"]["gnome"]["auroc"] > 0.7
