"""Headings that all tables share, and users' text made fit to show."""

import unicodedata
from collections.abc import Mapping
from typing import Any

METRICS = {"auroc": "AUROC", "far95": "FAR95", "frr95": "FRR95", "aupr_in": "AUPR-in", "aupr_out": "AUPR-out"}
LEGEND = (
    "Figures are percentages. Lower is better for FAR95 and FRR95, and higher for the others.",
    "FAR95: OOD texts accepted when 95% of in-distribution texts are.",
    "FRR95: in-distribution texts rejected when 95% of OOD texts are.",
)
NO_OOD = "No OOD set was scored. To measure detection, use --data.holdout_classes or `evaluate --ood NAME=FILE`."


def shown(text: str, width: int = 60) -> str:
    r"""A user's text on one short line, with nothing that a terminal or an XML parser would act on.

    >>> print(shown("a\x1b[0m\n b"), shown("abcdef", 4))
    a\x1b[0m b abc…
    """
    line = " ".join(text.split())
    line = line if len(line) <= width else f"{line[: width - 1]}…"
    return "".join(ascii(sign)[1:-1] if _acts(sign) else sign for sign in line)


def _acts(sign: str) -> bool:
    reorders = unicodedata.bidirectional(sign) in ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")
    return reorders or unicodedata.category(sign) in ("Cc", "Cs") or sign in "\ufffe\uffff"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def model_of(results: Mapping[str, Any]) -> str:
    given = results.get("classifier")
    return f"{given} with {results['backbone']}" if given not in (None, results["backbone"]) else results["backbone"]
