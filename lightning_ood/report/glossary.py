"""What the detectors' names mean. The words come from a detector's settings, so they also suit a user's own names."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning_ood.report.text import GUARD, detector_of, guard_row, has_kernel_guard
from lightning_ood.scoring.specs import Spec, auto_named

_KERNEL = "It rejects a text that is far from the training texts, or that no class fits, in meaning and in spelling."
_COMPASS = "a weighted mean of several distances from the training texts and their classes"
_CLASSES = {
    "MSP": "how low the probability of the likeliest class is (maximum softmax probability)",
    "Energy": "how low all the classes' logits are (their negative log-sum-exp)",
    "D2U": "how close the class probabilities are to being all equal (distance to uniform)",
    "MCDropout": "how low the probability of the likeliest class is, over several passes with dropout on",
    "Mahalanobis": "the Mahalanobis distance to the nearest class mean",
    "RelativeMahalanobis": "the Mahalanobis distance to the nearest class mean, less that to all training texts",
    "MahalanobisRatio": "the Mahalanobis distance to the nearest class mean, relative to that to the classes' middle",
    "KNN": "the distance to the nearest training texts",
    "WhitenedKNN": "the angle to the nearest training texts, with the directions that tell classes apart stretched",
    "LOF": "how much sparser the training texts lie around a text than around its neighbours (local outlier factor)",
    "MeanValue": "the mean value",
    "MaxLogit": "how low the largest logit is",
    "Entropy": "the entropy of the class probabilities",
    "GEN": "a generalised entropy of the class probabilities, which stresses the small ones",
    "KLMatching": "how far the class probabilities are from those that are typical of any class",
    "ViM": "the energy, plus how far the features lie outside the training texts' main directions",
    "ReAct": "the energy, after the largest features are cut",
    "SCALE": "the energy, after the features are rescaled by how evenly they are spread",
    "FDBD": "how close the text is to the classifier's decision boundaries",
    "NNGuide": "the energy, weighted by the similarity to the nearest confident training texts",
    "FLatS": "the distance to the nearest training text, less half that to the nearest sentence of Wikipedia",
    "ADB": "how far the text lies outside the nearest class's ball",
    "LikelihoodRatio": "how much likelier the text is to a language model before its fine-tuning than after",
}
_POOLINGS = {
    "last_cls": "first token, or a decoder's last",
    "penultimate": "input of the last layer",
    "last_avg": "mean of the tokens",
    "first_last_avg": "mean of the tokens in the first and last layer",
    "avg_avg": "mean of the tokens in all layers",
}
_OTHER_VIEWS = {"pre.log_length": "the text's length", "lm.loss": "a language model's loss (log perplexity)"}


def terms(runs: Iterable[Mapping[str, Any]], names: Iterable[object]) -> dict[str, str]:
    """Explain each of the `names` that the runs' results have. If runs differ in a name's meaning, all are given."""
    meanings: dict[str, list[str]] = {str(name): [] for name in names}
    for results in runs:
        specs = results["detectors"]
        encoders = {"pre": "pre-trained", "ft": "frozen" if results["variant"] == "frozen" else "fine-tuned"}
        known = [name for name, spec in specs.items() if "fuse" in spec or "class_path" in spec]
        found = {name: _sentence(_meaning(specs[name], specs, encoders)) for name in known}
        if guard := results.get("guard"):
            name = guard_row(results)
            found[name] = _of_guard(results, guard) if name == GUARD else f"{found[name]} The guard uses it."
            found[f"{GUARD}: {detector_of(guard)}"] = _of_guard(results, guard)
        for name in meanings.keys() & found.keys():
            meanings[name].append(found[name])
    return {name: " In other runs: ".join(dict.fromkeys(each)) for name, each in meanings.items() if each}


def _sentence(phrase: str) -> str:
    return f"{phrase[0].upper()}{phrase[1:]}."


def _of_guard(results: Mapping[str, Any], guard: Mapping[str, Any]) -> str:
    start = f"The run's guard, whose detector is {detector_of(guard)}"
    if has_kernel_guard(results):
        return f"{start}. {_KERNEL}"
    is_compass = (guard.get("stands_for") or guard["detector"]).startswith("compass")
    return f"{start}: {_COMPASS}." if is_compass else f"{start}."


def _meaning(spec: Spec, named: Mapping[str, Spec], encoders: Mapping[str, str]) -> str:
    if "fuse" in spec:
        if preset := auto_named(spec):
            return f"the detector {preset}: {_COMPASS}"
        names = [next((name for name, other in named.items() if other == part), None) for part in spec["fuse"]]
        parts = [name or _meaning(part, named, encoders) for name, part in zip(names, spec["fuse"], strict=True)]
        how = "highest" if spec.get("aggregate") == "max" else "weighted mean" if spec.get("weights") else "mean"
        return f"the {how} of {len(parts)} scores: {(' and ' if all(names) else '; ').join(parts)}"
    path = spec["class_path"]
    is_ours = path.startswith("lightning_ood.") or "." not in path
    score = (is_ours and _CLASSES.get(path.rpartition(".")[2])) or f"the score of the class {path}"
    views = [_view(view, encoders) for view in spec["view"] if not view.startswith(("ft.logits", "mc."))]
    views = [] if path == "LikelihoodRatio" else views
    return f"{score}, on {' and '.join(views)}" if views else score


def _view(view: str, encoders: Mapping[str, str]) -> str:
    source, _, output = view.partition(".")
    if source in encoders and output in _POOLINGS:
        return f"the {encoders[source]} encoder's features ({_POOLINGS[output]})"
    return _OTHER_VIEWS.get(view, view)
