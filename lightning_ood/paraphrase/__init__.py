"""GAPX (Zhou et al., 2022): a saved predictor that tells whether two sentences mean the same."""

from lightning_ood.paraphrase.predictor import Judgement, Predictor

__all__ = ["Judgement", "Predictor"]
