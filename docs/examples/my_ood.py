"""A detector, a loss and a benchmark from outside the package."""

import torch
from torch.nn.functional import cross_entropy, normalize

from lightning_ood.catalogue import Benchmark, Corpus, Split, get_benchmark
from lightning_ood.detectors import Detector
from lightning_ood.losses import Loss


class Cosine(Detector):
    """Minus the cosine similarity to the nearest class mean."""

    def learn(self, features, labels):
        means = torch.stack([features[labels == label].mean(0) for label in labels.unique()])
        self.register_buffer("means", normalize(means))

    def compute(self, features):
        return -(normalize(features) @ self.means.T).amax(1)


class Smoothed(Loss):
    """Cross-entropy with label smoothing."""

    name = "smoothed"

    def __init__(self, smoothing: float = 0.1):
        super().__init__()
        self.smoothing = smoothing

    def forward(self, logits, features, labels):
        return cross_entropy(logits, labels, label_smoothing=self.smoothing)


class HiddenIntents(Benchmark):
    """The quickstart sample with only its first classes known. The others' test texts are OOD."""

    name = "hidden_intents"

    def __init__(self, known: int = 5):
        self.known = known

    def load(self):
        full = get_benchmark("quickstart").load()

        def part(split, known=True):
            return split.take([row for row, label in enumerate(split.labels) if (label < self.known) == known])

        return Corpus(
            classes=full.classes[: self.known],
            train=part(full.train),
            validation=part(full.validation),
            test=part(full.test),
            ood={"hidden": Split(part(full.test, known=False).texts)},
            departures=full.departures,
        )
