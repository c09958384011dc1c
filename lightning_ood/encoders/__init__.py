"""Encoders turn texts into features. `base.py` has the interface, and `huggingface.py` the usual kind.

To add a kind, see "An encoder" in `docs/extending.md`.
"""

from lightning_ood.encoders.base import Encoder
from lightning_ood.lazy import lazy_names

# A saved guard names its kind of encoder by one of these names, so none of them may change.
__all__ = ["CharacterNgrams", "Encoder", "HuggingFaceEncoder", "LoRA", "SentenceEncoder"]
__getattr__ = lazy_names(
    __name__,
    {
        "CharacterNgrams": "lightning_ood.encoders.ngrams",
        "HuggingFaceEncoder": "lightning_ood.encoders.huggingface",
        "LoRA": "lightning_ood.encoders.adapters",
        "SentenceEncoder": "lightning_ood.encoders.sentence",
    },
)
