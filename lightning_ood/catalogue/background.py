"""General texts, for a detector that sets a text's distance to the training texts against that to any text."""

from lightning_ood.catalogue.entries.pairs import PAWS
from lightning_ood.catalogue.loading import Need, read_all

BACKGROUND = Need(PAWS, ["validation"])  # No benchmark of single texts uses it.


def background_texts() -> list[str]:
    """Return nearly 2,000 sentences of Wikipedia: the different first sentences of PAWS's validation pairs."""
    rows = read_all([BACKGROUND], "The detector FLatS")[0][PAWS.name]["validation"]
    return list(dict.fromkeys(row.text for row in rows))
