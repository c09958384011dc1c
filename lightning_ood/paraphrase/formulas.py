"""From the four models' values to scores, which are above 0 for a paraphrase."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

Numbers = NDArray[np.float64]

# Their values are L₊, L₋, D and the logit of p.
ROLES = ("positive", "negative", "distribution", "classifier")
METHODS = ("idp", "oodp", "gap", "gapx", "classifier")
SWITCH = 0.9
_M = 1000


def scores_of(values: Mapping[str, Numbers], unfamiliarity: Numbers, c: float) -> dict[str, Numbers]:
    """Each method's scores, from the values by role, λ and C."""
    positive, negative, logits = values["positive"], values["negative"], values["classifier"]
    gap = (1 - unfamiliarity) * negative + unfamiliarity * c - positive
    return {
        "idp": negative - positive,
        "oodp": c - positive,
        "gap": gap,
        "gapx": np.where(unfamiliarity < SWITCH, _M * (expit(logits) - 0.5), gap),
        "classifier": logits,
    }


def needed_by(method: str, unfamiliarity: Numbers) -> dict[str, NDArray[np.bool_]]:
    """For each model but the distribution model, the pairs whose score depends on it."""
    classified = (unfamiliarity < SWITCH) if method == "gapx" else np.full(len(unfamiliarity), method == "classifier")
    fades = (unfamiliarity == 1) if method in ("gap", "gapx") else np.full(len(unfamiliarity), method == "oodp")
    return {"classifier": classified, "positive": ~classified, "negative": ~classified & ~fades}
