"""Pre-trained features, computed once for all runs."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lightning_ood.encoders.huggingface import PENULTIMATE, HuggingFaceEncoder
from lightning_ood.encoders.passes import Values
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.pooling import HEAD_POOLING
from lightning_ood.files import cache_dir, digest, replacing
from lightning_ood.identity import code_digest
from lightning_ood.tensors import product_precision

FORMAT = 1

log = logging.getLogger(__name__)


def write_features(path: Path, values: Tensor) -> None:
    with replacing(path) as temporary:
        save_file({"values": values.contiguous()}, temporary, metadata={"format": str(FORMAT)})


def read_features(path: Path) -> Tensor | None:
    """Return the features, memory-mapped, or None if they are absent or damaged. They can be computed again."""
    try:
        return load_file(path)["values"]
    except (OSError, SafetensorError, KeyError):
        return None


class CachedEncoder:
    """Wraps an encoder that is never trained. Its features are kept on disk, under a hash of all that affects them."""

    def __init__(self, encoder: HuggingFaceEncoder) -> None:
        self.encoder = encoder
        self._announced = False

    def values(self, texts: Sequence[str], outputs: Collection[str], placement: Placement, label: str = "") -> Values:
        cached = {HEAD_POOLING if name in ("logits", PENULTIMATE) else name for name in outputs}
        values = self._pooled(texts, cached, placement, label)
        if PENULTIMATE in outputs:  # That of a frozen model's linear head.
            values[PENULTIMATE] = values[HEAD_POOLING]
        if "logits" in outputs:
            with torch.no_grad():
                values["logits"] = self.encoder.linear_logits(values)
        return values

    def _pooled(self, texts: Sequence[str], outputs: Collection[str], placement: Placement, label: str) -> Values:
        precision = [placement.precision, product_precision(placement.device), str(self.encoder.model.dtype)]
        own_code = code_digest(type(self.encoder)).values()  # Of a user's subclass.
        key = digest([FORMAT, self.encoder.fingerprint, self.encoder.max_length, precision, list(texts), *own_code])
        paths = {name: cache_dir() / "features" / f"{key}.{name}.safetensors" for name in outputs}
        found = {name: values for name, path in paths.items() if (values := read_features(path)) is not None}
        # All processes must join the same pass, even if only one of them missed the cache.
        missing = sorted(set().union(*placement.gather(set(outputs) - set(found))))
        if not missing:
            if not self._announced and placement.rank == 0:
                log.info("Reading pre-trained features from the cache in %s", cache_dir())
            self._announced = True
            return found
        found |= self.encoder.values(texts, missing, placement, label)
        if placement.rank == 0:
            try:
                for name in missing:
                    write_features(paths[name], found[name])
            except (OSError, SafetensorError) as error:
                log.warning("Features were not cached (%s). Set LIGHTNING_OOD_CACHE to a writable folder.", error)
        return found
