"""LightningModules, for texts and for sentence pairs."""

from lightning_ood.modules.classifier import Classifier
from lightning_ood.modules.language_model import LanguageModel
from lightning_ood.modules.pairs import BagOfWords, BiLSTM, Generator, PairClassifier

__all__ = ["BagOfWords", "BiLSTM", "Classifier", "Generator", "LanguageModel", "PairClassifier"]
