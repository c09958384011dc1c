"""One entry for each data set: its classes, the paper's sizes, and the layouts that it may have on disk."""

from lightning_ood.catalogue.entries.intents import CLINC, QUICKSTART, ROSTD
from lightning_ood.catalogue.entries.sentiment import IMDB, SST2

__all__ = ["CLINC", "IMDB", "QUICKSTART", "ROSTD", "SST2"]
