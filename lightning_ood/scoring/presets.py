"""The detectors that have a name, written just as a user would write them in YAML.

Never change what a name means: stored results use it.
"""

from collections.abc import Sequence
from typing import Any


def _md(view: str | list[str], **options: Any) -> dict[str, Any]:
    return {"class_path": "Mahalanobis", "view": view, **options}


_GNOME = {"fuse": ["md_pre", "md_ft"]}
_BOTH = ["pre.last_cls", "ft.last_cls"]
_OTHER_POOLINGS = ("last_avg", "first_last_avg", "avg_avg")

# The rows of the GNOME paper's tables. Reports print its figures beside these names, so no config may redefine one.
PAPER_PRESETS: dict[str, dict[str, Any]] = {
    "msp": {"class_path": "MSP", "view": "ft.logits"},
    "scaling": {"class_path": "MSP", "init_args": {"temperature": 1000}, "view": "ft.logits"},
    "energy": {"class_path": "Energy", "view": "ft.logits"},
    "d2u": {"class_path": "D2U", "view": "ft.logits"},
    "lof": {"class_path": "LOF", "view": "ft.last_cls"},
    "md_pre": _md("pre.last_cls"),
    "md_ft": _md("ft.last_cls"),
    "knn_pre": {"class_path": "KNN", "view": "pre.last_cls"},
    "knn_ft": {"class_path": "KNN", "view": "ft.last_cls"},
    "ppl": {"class_path": "MeanValue", "view": "lm.loss"},
    **{f"mc_dropout+passes{count}": {"class_path": "MCDropout", "view": f"mc.passes{count}"} for count in (2, 5)},
    "gnome": _GNOME,
    "gnome+max": _GNOME | {"aggregate": "max"},
    "gnome+no_norm": _GNOME | {"normalise": "none"},
    "gnome+no_norm+max": _GNOME | {"normalise": "none", "aggregate": "max"},
    "gnome+min_max": _GNOME | {"normalise": "min_max"},
    "gnome+knn": {"fuse": ["knn_pre", "knn_ft"]},
    "md_concatenate": _md(_BOTH, combine="concatenate"),
    "md_average": _md(_BOTH, combine="average"),
    **{f"md_pre+{pooling}": _md(f"pre.{pooling}") for pooling in _OTHER_POOLINGS},
    **{f"gnome+{pooling}": {"fuse": [f"md_pre+{pooling}", "md_ft"]} for pooling in _OTHER_POOLINGS},
}

_PARTS: dict[str, dict[str, Any]] = {
    **{
        f"md_{source}+unit_avg_avg": _md(f"{source}.avg_avg", init_args={"unit_length": True})
        for source in ("pre", "ft")
    },
    "knn_pre+last_avg": {"class_path": "KNN", "view": "pre.last_avg"},
    "ratio_pre+avg_avg": {"class_path": "MahalanobisRatio", "view": "pre.avg_avg"},
    "ratio_pre+last_avg": {"class_path": "MahalanobisRatio", "view": "pre.last_avg"},
    "ratio_ft+avg_avg": {"class_path": "MahalanobisRatio", "view": "ft.avg_avg"},
    "wknn_pre+last_avg": {"class_path": "WhitenedKNN", "view": "pre.last_avg"},
    "wknn_ft+last_avg": {"class_path": "WhitenedKNN", "view": "ft.last_avg"},
    "nn_pre+last_avg": {"class_path": "KNN", "init_args": {"k": 1}, "view": "pre.last_avg"},
    **{
        f"rmd_pre+unit_{pooling}": {
            "class_path": "RelativeMahalanobis",
            "init_args": {"unit_length": True},
            "view": f"pre.{pooling}",
        }
        for pooling in ("last_cls", "avg_avg")
    },
}


def _mean(*names: str) -> dict[str, Any]:
    """The parts are written out, since a config may give their names to detectors of its own."""
    return {"fuse": [(PAPER_PRESETS | _PARTS)[name] for name in names]}


def _weighted(weights: dict[str, int]) -> dict[str, Any]:
    return _mean(*weights) | {"weights": list(weights.values())}


_ON_LOGITS = {"max_logit": "MaxLogit", "entropy": "Entropy", "kl_matching": "KLMatching", "gen": "GEN"}
_WITH_HEAD = {"vim": "ViM", "react": "ReAct", "scale": "SCALE", "fdbd": "FDBD", "nnguide": "NNGuide"}
_BEYOND_GNOME: dict[str, dict[str, Any]] = {
    **{name: {"class_path": kind, "view": "ft.logits"} for name, kind in _ON_LOGITS.items()},
    **{name: {"class_path": kind, "view": "ft.penultimate"} for name, kind in _WITH_HEAD.items()},
    "mahalanobis++": _md("ft.last_cls", init_args={"unit_length": True, "shrinkage": 0}),
    "flats": {"class_path": "FLatS", "view": "ft.last_cls"},
    "adb": {"class_path": "ADB", "view": "ft.last_avg"},
    "likelihood_ratio": {"class_path": "LikelihoodRatio", "view": ["lm.total_loss", "base_lm.total_loss"]},
    "likelihood_ratio+per_token": {"class_path": "LikelihoodRatio", "view": ["lm.loss", "base_lm.loss"]},
}

PRESETS = {
    **PAPER_PRESETS,
    **_PARTS,
    **_BEYOND_GNOME,
    "length": _md("pre.log_length"),
    "two_views": _mean("md_pre+unit_avg_avg", "knn_pre+last_avg"),
    "five_views": _mean("md_pre", "md_pre+unit_avg_avg", "md_ft+unit_avg_avg", "knn_ft", "knn_pre+last_avg"),
    "compass": _weighted(
        {
            "wknn_ft+last_avg": 4,
            "ratio_ft+avg_avg": 3,
            "ratio_pre+avg_avg": 3,
            "nn_pre+last_avg": 3,
            "rmd_pre+unit_last_cls": 1,
        }
    ),
    "compass+frozen": _weighted(
        {"wknn_pre+last_avg": 1, "ratio_pre+last_avg": 1, "ratio_pre+avg_avg": 1, "rmd_pre+unit_avg_avg": 1}
    ),
    "compass+unlabelled": _weighted({"nn_pre+last_avg": 2, "md_pre+unit_avg_avg": 1}),
}
AUTO_CHOICES = ("compass", "compass+frozen", "compass+unlabelled")


def auto(fine_tuned: bool, classes: int, views: Sequence[str] = ()) -> dict[str, dict[str, Any]]:
    """Return what `auto` stands for in this release. A later release may differ: runs and guards store the settings.

    `views` are those of the pre-trained encoder. If it lacks a part's view, that part reads the main view instead.
    """
    preset = PRESETS["compass" if fine_tuned else "compass+frozen" if classes > 1 else "compass+unlabelled"]

    def adapted(part: dict[str, Any]) -> dict[str, Any]:
        source, _, output = part["view"].partition(".")
        return part | {"view": f"pre.{views[0]}"} if views and source == "pre" and output not in views else part

    return {"auto": preset | {"fuse": list(map(adapted, preset["fuse"]))}}
