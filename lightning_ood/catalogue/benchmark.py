"""What a benchmark is: anything that can load a corpus."""

from abc import ABC, abstractmethod

from lightning_ood.corpus.splits import Corpus


class Benchmark(ABC):
    """Subclass this, and name the subclass in `data.benchmark.class_path`, to train on data of your own.

    Attributes:
        name: What `results.json` calls the benchmark: by default the name of the class.
        metric: What the paper selects checkpoints by.
        published: Whether the GNOME paper reports on it, so that settings other than the paper's are departures.
    """

    name: str
    published: bool = False
    metric: str = "accuracy"

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    @abstractmethod
    def load(self) -> Corpus:
        """Read the data, fetching it first if need be."""
