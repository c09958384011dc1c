"""LightningModules. Those for sentence pairs are defined in `paraphrase`, and have their public names here."""

from lightning_ood.lazy import lazy_names
from lightning_ood.modules.classifier import Classifier
from lightning_ood.modules.language_model import LanguageModel

_FOR_PAIRS = ["BagOfWords", "BiLSTM", "Generator", "PairClassifier"]
__all__ = ["Classifier", "LanguageModel", *_FOR_PAIRS]
__getattr__ = lazy_names(__name__, dict.fromkeys(_FOR_PAIRS, "lightning_ood.paraphrase.modules"))
