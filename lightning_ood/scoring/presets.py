"""The detectors that have a name, written just as a user would write them in YAML."""

from typing import Any


def _md(view: str | list[str], **options: Any) -> dict[str, Any]:
    return {"class_path": "Mahalanobis", "view": view, **options}


_GNOME = {"fuse": ["md_pre", "md_ft"]}
_BOTH = ["pre.last_cls", "ft.last_cls"]
_OTHER_POOLINGS = ("last_avg", "first_last_avg", "avg_avg")

# Most names are rows of the GNOME paper's tables. A name keeps its meaning for good: results are filed under it.
PRESETS: dict[str, dict[str, Any]] = {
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
    **{
        f"md_{source}+unit_avg_avg": _md(f"{source}.avg_avg", init_args={"unit_length": True})
        for source in ("pre", "ft")
    },
    "knn_pre+last_avg": {"class_path": "KNN", "view": "pre.last_avg"},
    "length": _md("pre.log_length"),
    "two_views": {"fuse": ["md_pre+unit_avg_avg", "knn_pre+last_avg"]},
    "five_views": {"fuse": ["md_pre", "md_pre+unit_avg_avg", "md_ft+unit_avg_avg", "knn_ft", "knn_pre+last_avg"]},
}


def auto(fine_tuned: bool) -> dict[str, dict[str, Any]]:
    """What `auto` stands for in this release. Runs and guards store the settings, so a later one may choose better."""
    return {"auto": PRESETS["five_views" if fine_tuned else "two_views"]}
