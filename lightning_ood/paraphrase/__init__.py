"""GAPX (Zhou et al., 2022), which tells whether two sentences mean the same: its formulas, runs and predictor."""

from typing import TYPE_CHECKING

from lightning_ood.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_ood.paraphrase.judging import Judgement
    from lightning_ood.paraphrase.predictor import Predictor

__all__ = ["Judgement", "Predictor"]
# A sweep needs only the formulas, and torch is slow to import.
__getattr__ = lazy_names(__name__, dict.fromkeys(__all__, "lightning_ood.paraphrase.predictor"))
