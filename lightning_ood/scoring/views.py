"""Names for the features that detectors read."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_ood.encoders.passes import FeatureSource
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.pooling import POOLINGS
from lightning_ood.errors import UserError, unknown
from lightning_ood.tensors import all_finite


class View(NamedTuple):
    """One output of one source, written `pre.last_cls`.

    The sources are the `pre`-trained encoder, the fine-tuned one (`ft`), that one with dropout on (`mc`), and a
    language model after fine-tuning (`lm`) and before (`base_lm`).
    """

    source: str
    output: str

    def __str__(self) -> str:
        return f"{self.source}.{self.output}"

    @classmethod
    def parse(cls, name: object) -> "View":
        if not isinstance(name, str) or "." not in name:
            raise unknown("view", name, _VIEWS)
        return cls(*name.split(".", 1))

    def check_known(self, others: Collection["View"]) -> None:
        """Raise unless a Hugging Face model gives this view, or it is among `others`."""
        known = dict.fromkeys([*_VIEWS, *map(str, others)])
        if str(self) not in known and not re.fullmatch(r"mc\.passes[1-9][0-9]*", str(self)):
            raise unknown("view", str(self), known)


_VIEWS = [f"{source}.{pooling}" for source in ("pre", "ft") for pooling in POOLINGS]
_VIEWS += ["pre.log_length", "ft.logits", "ft.penultimate", "mc.passes5"]
_VIEWS += [f"{source}.{loss}" for source in ("lm", "base_lm") for loss in ("loss", "total_loss")]
LOGITS = View("ft", "logits")
HEAD_SCORE = View("head", "score")  # From a guard's kernel head.
LM_LOSS = View("lm", "loss")

Features = dict[View, Tensor]


def encode(
    texts: Sequence[str],
    views: Iterable[View],
    sources: Mapping[str, FeatureSource],
    placement: Placement,
    label: str = "",
    finite: bool = True,
) -> Features:
    """Return all `views` of `texts`. Each source runs once, even if it goes by several names.

    With `finite`, NaN or infinity is an error.
    """
    passes: dict[FeatureSource, list[View]] = defaultdict(list)
    for view in sorted(views):
        passes[sources[view.source]].append(view)
    features: Features = {}
    for source, wanted in passes.items():
        title = label and f"{label} ({wanted[-1].source})"
        values = source.values(texts, list(dict.fromkeys(view.output for view in wanted)), placement, title)
        if finite and not all(map(all_finite, values.values())):
            raise UserError(f"{title}: the model gives NaN or infinity. Lower --model.lr, or use float32.")
        features |= {view: values[view.output] for view in wanted}
    return features
