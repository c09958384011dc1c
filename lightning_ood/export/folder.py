"""The folder of an export. `docs/export.md` describes it."""

import json
import logging
import shutil
import warnings
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from scipy.stats import spearmanr

from lightning_ood import __version__, serving, wording
from lightning_ood.catalogue import get_benchmark
from lightning_ood.encoders.base import ExportableEncoder
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.export import editing, onnx_guard, quantising
from lightning_ood.export.destination import hashes_of
from lightning_ood.export.graph import FEATURES, input_names, readers, refusing, scoring_graph
from lightning_ood.export.onnx_guard import FORMAT, GRAPH, MANIFEST, SAMPLE, WEIGHTS, OnnxGuard, Verdict
from lightning_ood.files import sha256_of
from lightning_ood.guard.building import GuardState, deciding_rows, kernel_fit
from lightning_ood.guard.calibration import Calibration, Guarantee
from lightning_ood.guard.data import LabelledFeatures, keys_of
from lightning_ood.guard.scorer import Scorer
from lightning_ood.kernel import MAX_LANDMARKS, KernelHead, unit_rows
from lightning_ood.progress import progress
from lightning_ood.serving.reloading import fingerprint_of
from lightning_ood.texts import MAX_CHARACTERS, copy_key

# A traced graph can get stuck on the shape that it was traced with. So these differ in length, and one is too long.
_TRIALS = ["Hi", "Isn't  Café 42 open?", "Where is the order that I placed on Monday?", "Is it 注文, or not? " * 200]
_COMPARED = 300
_MANY_LANDMARKS = 500

log = logging.getLogger(__name__)


def write(
    guard: GuardState, folder: Path, int8: bool, texts: Sequence[str] | None, guarantee: Guarantee
) -> Calibration:
    """Write `guard` into an empty folder, and return the calibration that its graph holds.

    If `texts` are given, the exported graph scores them for a new calibration, which has `guarantee`. Otherwise the
    export keeps the guard's own calibration.
    """
    scorer, calibration = replace(guard.scorer, placement=Placement()), guard.calibration
    _write_programs(folder)
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "version": __version__,
        "precision": "int8" if int8 else "float32",
        "guard": guard.fingerprint,
        "wording": wording.VERSION,
        "detector": scorer.plan.detector,
        "classes": scorer.plan.classes,
        "reasons": scorer.reasons,
        "too_long": MAX_CHARACTERS,
        "reader": scorer.plan.reader and scorer.plan.reader.settings(),
        "clearly_familiar": float(scorer.head.clearly_familiar) if isinstance(scorer.head, KernelHead) else None,
        "programs": hashes_of(folder),
        "tokenizers": [_write_tokenizer(encoder, prefix, folder) for prefix, encoder in readers(scorer).items()],
    }

    def store(model: ir.Model, calibration: Calibration) -> None:
        editing.calibrate(model, calibration.scores)
        ir.save(model, folder / GRAPH, external_data=WEIGHTS)  # One file could hold 2 GB at most.
        described = manifest | {"calibration_size": len(calibration), "guarantee": calibration.guarantee}
        described["alpha"] = calibration.checked(None)
        names = [GRAPH, WEIGHTS, *(each["file"] for each in manifest["tokenizers"])]
        described["files"] = {name: sha256_of(folder / name) for name in names}
        described["fingerprint"] = fingerprint_of(described)
        (folder / MANIFEST).write_text(json.dumps(described, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

    log.info("Tracing the guard, which takes about a minute.")
    model = scoring_graph(scorer)
    editing.add_p_values(model)
    store(model, calibration)
    _compare(scorer, folder, calibration)
    if int8:
        with refusing("This guard in int8", "Leave out --int8."):
            quantising.in_int8(model, _sample_inputs(OnnxGuard(folder)), _landmarks_to_round(scorer))
        store(model, calibration)
    if texts is not None:
        verdicts = _verdicts(OnnxGuard(folder), texts)
        scores = [each.ood_score for each in verdicts if each.ood_score is not None]
        if scorer.plan.kernel_views and torch.isin(keys_of(texts), guard.data.splits["train"].keys).any():
            scores = _left_out_scores(guard, OnnxGuard(folder), texts, int8)
        calibration = calibration.with_scores(scores, guarantee)
        if not len(calibration):
            raise UserError("The exported graph can score none of the calibration texts. Serve it with Guard.load.")
        store(model, calibration)
        if int8:
            _report_agreement(scorer, texts[:_COMPARED], verdicts[:_COMPARED])
    return calibration


def _write_programs(folder: Path) -> None:
    """Copy what runs and serves the export. A copy takes the folder's permissions, and not the package's."""
    server = Path(serving.__file__).parent
    (folder / server.name).mkdir()
    for file in [Path(onnx_guard.__file__), Path(wording.__file__), *Path(__file__).with_name("deployment").iterdir()]:
        if file.is_file():
            shutil.copyfile(file, folder / file.name)
    for file in filter(Path.is_file, server.iterdir()):
        shutil.copyfile(file, folder / server.name / file.name)


def _write_tokenizer(encoder: ExportableEncoder, prefix: str, folder: Path) -> dict[str, Any]:
    """Write the tokenizer with the guard's truncation and padding, so that any programming language can use it."""
    tokenizer = encoder.standalone_tokenizer()
    (folder / (name := f"{prefix}tokenizer.json")).write_text(tokenizer.to_str(), encoding="utf-8")
    return {
        "file": name,
        "inputs": input_names(prefix),
        "pad_id": (tokenizer.padding or {})["pad_id"],
        "max_characters": encoder.max_characters,
        "prompt": encoder.prompt,
        "sample": encoder.tokenize([SAMPLE])[0],
        "made_with": f"tokenizers=={version('tokenizers')}",
    }


def _landmarks_to_round(scorer: Scorer) -> np.ndarray | None:
    """A few landmarks take little time, and are better left exact."""
    if isinstance(scorer.head, KernelHead) and len(scorer.head.landmarks) >= _MANY_LANDMARKS:
        return scorer.head.landmarks.numpy()
    return None


def _sample_inputs(exported: OnnxGuard) -> dict[str, np.ndarray]:
    """Fixed texts of the shipped sample, so that the calibration texts have no part in how the graph rounds."""
    texts = [text[:200] for split in get_benchmark("quickstart").load().ood.values() for text in split.texts[::10]]
    return exported._inputs(
        texts, [tuple(reader.read(text)[0] or [0] for reader in exported._readers) for text in texts]
    )


def _compare(scorer: Scorer, folder: Path, calibration: Calibration) -> None:
    expected = list(scorer.score(_TRIALS))
    with refusing("This guard", "Serve it with Guard.load."):
        exported = OnnxGuard(folder)
        found = [*exported.predict(_TRIALS[:-1], alpha=0.5), *exported.predict(_TRIALS[-1:], alpha=0.5)]
        for field, scale in (("ood_score", calibration.scores.std()), ("confidence", 1)):
            ours, theirs = (np.array([getattr(each, field) for each in side], float) for side in (found, expected))
            if not np.allclose(ours, theirs, rtol=1e-3, atol=1e-2 * scale, equal_nan=True):
                raise ValueError(f"on trial texts its graph's {field} is {ours}, where the guard's is {theirs}")


def _left_out_scores(guard: GuardState, exported: OnnxGuard, texts: Sequence[str], int8: bool) -> list[float]:
    """Score the guard's own rows from the graph's features, each as if the head had been fitted without it."""
    plan, own = guard.scorer.plan, guard.data.splits.get("calibration", guard.data.splits["validation"])
    assert own.groups is not None
    if len(guard.data.splits["train"]) > MAX_LANDMARKS:
        raise UserError("The guard has learnt some of its calibration texts. Give fresh ones with --calibration FILE.")
    fit, group_of = kernel_fit(plan, guard.data), dict(zip(own.keys.tolist(), own.groups.tolist(), strict=True))
    names = [*FEATURES, quantising.SIMILARITIES] if int8 and _landmarks_to_round(guard.scorer) is not None else FEATURES
    found = [
        (key, exported._features(reading, names), reading, reading not in readings.whole)
        for key, readings in zip(map(copy_key, texts), map(guard.scorer.readings, texts), strict=True)
        for reading in readings.all
    ]
    keys, features, spelt, is_sentence = zip(*(each for each in found if each[1]), strict=True)
    meaning, structure, *similarities = (torch.from_numpy(np.concatenate(each)) for each in zip(*features, strict=True))
    rows = unit_rows([meaning, structure, torch.from_numpy(wording.ngram_features(spelt))], fit.head.centre)
    _, scores = fit.left_out(rows, torch.tensor([group_of[key] for key in keys]), *similarities)
    assert isinstance(guard.scorer.head, KernelHead)
    described = LabelledFeatures({}, torch.tensor(keys), is_sentence=torch.tensor(is_sentence))
    return scores[deciding_rows(scores, described, guard.scorer.head)].tolist()


def _verdicts(exported: OnnxGuard, texts: Sequence[str]) -> list[Verdict]:
    verdicts: list[Verdict] = []
    with progress("Calibrating", "texts", len(texts)) as bar:
        for start in range(0, len(texts), 256):
            verdicts += exported.predict(texts[start : start + 256], alpha=0.5)
            bar.update(len(verdicts) - start)
    return verdicts


def _report_agreement(scorer: Scorer, texts: Sequence[str], found: Sequence[Verdict]) -> None:
    """Calibration keeps the false-alarm rate of any scores, even of useless ones, so it says nothing about quality."""
    expected = list(scorer.score(texts))
    scores = [np.array([each.ood_score for each in side], float) for side in (found, expected)]
    with warnings.catch_warnings(action="ignore"):  # It is NaN for a single text.
        alike = spearmanr(*scores, nan_policy="omit").statistic
    changed = sum(ours.prediction != theirs.prediction for ours, theirs in zip(found, expected, strict=True))
    labels = f", and {changed} of their labels change" if scorer.plan.classes else ""
    advice = " That is a poor match, so prefer the float32 export." if alike < 0.95 else ""
    log.info(
        "On %d calibration texts, the scores in int8 and in float32 have a rank correlation of %.3f%s.%s",
        *(len(texts), alike, labels, advice),
    )
