"""LightningModules."""

from lightning_ood.modules.classifier import Classifier
from lightning_ood.modules.generator import Generator
from lightning_ood.modules.language_model import LanguageModel
from lightning_ood.modules.pair_classifiers import BagOfWords, BiLSTM, PairClassifier

__all__ = ["BagOfWords", "BiLSTM", "Classifier", "Generator", "LanguageModel", "PairClassifier"]
