"""Fits one method on one task, and scores its test texts: `python methods.py METHOD BACKBONE TASK.json OUT.json`.

It imports only what that method needs, so that a peer can run in an environment of its own.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

Answers = list[tuple[str, float, float | None]]  # The label, a score that is higher for unfamiliar text, a p-value.
Predict = Callable[[list[str]], Answers]


def guard(texts: list[str], labels: list[str], backbone: str, **options: Any) -> Predict:
    from lightning_ood import Guard

    fitted = Guard.fit(texts, labels, backbone=backbone, device="cpu", **options)
    return lambda new: [(each.prediction, each.ood_score, each.p_value) for each in fitted.predict(new, alpha=0.5)]


def _by_top_value(classes: Any, values: Any) -> Answers:
    return [(str(classes[row.argmax()]), -float(row.max()), None) for row in np.asarray(values)]


def _embedder(backbone: str) -> Callable[[list[str]], np.ndarray]:
    from sentence_transformers import SentenceTransformer

    return partial(SentenceTransformer(backbone, device="cpu").encode, normalize_embeddings=True)


def regression(texts: list[str], labels: list[str], backbone: str) -> Predict:
    from sklearn.linear_model import LogisticRegression

    embed = _embedder(backbone)
    model = LogisticRegression(C=20, max_iter=1000).fit(embed(texts), labels)
    return lambda new: _by_top_value(model.classes_, model.predict_proba(embed(new)))


def nearest_neighbour(texts: list[str], labels: list[str], backbone: str) -> Predict:
    embed = _embedder(backbone)
    known = embed(texts)
    return lambda new: _by_top_value(labels, embed(new) @ known.T)


def setfit(texts: list[str], labels: list[str], backbone: str) -> Predict:
    """Reduced: its default of one epoch over all pairs of rows would take days on a CPU."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    classes, model = sorted(set(labels)), SetFitModel.from_pretrained(backbone, device="cpu")
    rows = Dataset.from_dict({"text": texts, "label": list(map(classes.index, labels))})
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(folder, max_steps=200, num_iterations=20, save_strategy="no", report_to="none")
        Trainer(model=model, args=settings, train_dataset=rows).train()
    return lambda new: _by_top_value(classes, model.predict_proba(new))


def semantic_router(texts: list[str], labels: list[str], backbone: str) -> Predict:
    from semantic_router import IndexedRouter, Route
    from semantic_router.encoders import HuggingFaceEncoder

    rows = list(zip(texts, labels, strict=True))
    routes = [Route(name=name, utterances=[text for text, label in rows if label == name]) for name in set(labels)]
    router = IndexedRouter(encoder=HuggingFaceEncoder(name=backbone, device="cpu"), routes=routes)
    return lambda new: [(each.name, -each.confidence, None) for each in (router(text, threshold=-1) for text in new)]


def adaptive_classifier(texts: list[str], labels: list[str], backbone: str) -> Predict:
    from adaptive_classifier import AdaptiveClassifier

    model = AdaptiveClassifier(backbone, device="cpu", use_onnx=False)
    model.add_examples(texts, labels)
    return lambda new: [(model.predict(text, k=1)[0][0], float(model.ood_score(text)), None) for text in new]


def autointent(texts: list[str], labels: list[str], backbone: str) -> Predict:
    from autointent import Dataset, Pipeline
    from autointent.configs import LoggingConfig, SentenceTransformerEmbeddingConfig

    classes, pipeline = sorted(set(labels)), Pipeline.from_preset("classic-light")
    rows = [{"utterance": text, "label": classes.index(label)} for text, label in zip(texts, labels, strict=True)]
    pipeline.set_config(SentenceTransformerEmbeddingConfig(model_name=backbone, device="cpu"))
    pipeline.set_config(LoggingConfig(project_dir=os.environ["LIGHTNING_OOD_CACHE"]))
    pipeline.fit(Dataset.from_dict({"train": rows}), refit_after=True)
    return lambda new: _by_top_value(classes, [each.score for each in pipeline.predict_with_metadata(new).utterances])


METHODS: dict[str, tuple[Callable[..., Predict], str]] = {  # With the module that is imported before the clock starts.
    "default": (guard, "lightning_ood.guard"),
    "frozen": (partial(guard, freeze_encoder=True), "lightning_ood.guard"),
    "release": (guard, "lightning_ood.guard"),  # Run with the Python of a checkout of that release.
    "regression": (regression, "sentence_transformers"),
    "nearest_neighbour": (nearest_neighbour, "sentence_transformers"),
    **{fit.__name__: (fit, fit.__name__) for fit in (setfit, semantic_router, adaptive_classifier, autointent)},
}


def main(method: str, backbone: str, *files: str) -> None:
    """`files` are pairs of a task and its output."""
    fit, module = METHODS[method]
    __import__(module)
    for source, output in zip(files[::2], files[1::2], strict=True):
        task, start = json.loads(Path(source).read_bytes()), time.process_time()
        predict = fit(task["texts"], task["labels"], backbone)
        seconds = time.process_time() - start
        Path(output).write_text(json.dumps({"seconds": seconds, "answers": predict(task["test"] + task["outside"])}))
        print(f"{method} on {Path(source).stem}: fitted in {seconds:.0f} CPU seconds", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
