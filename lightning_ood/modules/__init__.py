"""LightningModules."""

from lightning_ood.modules.classifier import Classifier
from lightning_ood.modules.language_model import LanguageModel

__all__ = ["Classifier", "LanguageModel"]
