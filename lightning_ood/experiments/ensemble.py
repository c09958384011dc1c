"""Combining separately trained runs by adding their scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_ood.encoders.cache import read_features
from lightning_ood.errors import UserError
from lightning_ood.files import digest
from lightning_ood.metrics.functional import classification_metrics
from lightning_ood.report import single
from lightning_ood.report.page import write_own_report
from lightning_ood.runs.claims import differences, lock_new_run, lock_run
from lightning_ood.runs.directory import Run
from lightning_ood.scoring.evaluation import is_scored, measure, score_table
from lightning_ood.scoring.views import LOGITS

DEFAULT_DETECTORS = ("msp", "md_ft")


def combine(runs: Sequence[Run], detectors: Sequence[str], out: Path) -> dict[str, Any]:
    """Write a run that sums its members' scores, unnormalised, and averages their class probabilities.

    Nothing is encoded, and the members are only read.
    """
    members = [run.read_results() for run in runs]
    _check(runs, members, detectors)
    first = members[0]
    splits = {name: runs[0].read_split(name) for name in first["data"] if is_scored(name)}
    probabilities = {name: torch.stack([_probabilities(run, name) for run in runs]).mean(0) for name in splits}
    scores = {}
    for name in splits:
        tables = [run.read_scores(name) for run in runs]
        scores[name] = {
            key: torch.tensor([table[key] for table in tables], dtype=torch.float64).sum(0) for key in detectors
        }

    variants = {member["variant"] for member in members}
    variant = variants.pop() if len(variants) == 1 else "mixed"
    departures = list(dict.fromkeys(note for member in members for note in member["departures"]))
    recipes = [run.read_recipe() for run in runs]
    if any(recipe[key] != recipes[0][key] for recipe in recipes for key in ("model", "trainer")):
        departures.append("the members were trained with different settings")
    results = {
        "benchmark": first["benchmark"],
        "backbone": " + ".join(dict.fromkeys(member["backbone"] for member in members)),
        "seed": None,
        "variant": f"{variant}+ensemble{len(runs)}".removeprefix("ce+"),
        "recipe": digest([sorted(member["recipe"] for member in members), sorted(detectors)]),
        "departures": departures,
        "sizes": first["sizes"],
        "test": classification_metrics(probabilities["test"].argmax(1), torch.tensor(splits["test"].labels)),
        "ood": measure(scores),
        "classes": first["classes"],
        "detectors": {name: first["detectors"][name] for name in detectors},
        "data": first["data"],
        "members": [{key: member[key] for key in ("recipe", "seed")} for member in members],
    }
    begun = out / ".combining"  # Marks an interrupted ensemble, which may be overwritten.
    with lock_run(Run(out)) if begun.exists() and not Run(out).finished else lock_new_run(out) as run:
        begun.touch()
        for name, split in splits.items():
            run.write_scores(name, score_table(split, first["classes"], probabilities[name], scores[name]))
        if any(member.report.is_file() for member in runs):
            write_own_report(run, results, single.report_on)
        run.write_results(results)
        begun.unlink()
    return results


def _probabilities(run: Run, split: str) -> torch.Tensor:
    path = run.features(split, LOGITS)
    if (logits := read_features(path)) is None:
        raise UserError(f"Cannot read {path}. Restore the file from a copy, or leave that run out.")
    return logits.double().softmax(1)


def _check(runs: Sequence[Run], members: Sequence[dict[str, Any]], detectors: Sequence[str]) -> None:
    """Refuse runs that are not distinct classifiers with the same data and the same detectors."""
    if len(runs) < 2:
        raise UserError("An ensemble needs at least two runs. Train more with other values of --seed_everything.")
    first = members[0]
    seen: dict[str, Path] = {}
    for run, member in zip(runs, members, strict=True):
        if member["test"]["accuracy"] is None or "members" in member:
            raise UserError(f"{run.path} is no trained classifier, which every member of an ensemble must be.")
        data = member["data"]
        differing = [name for name in first["data"] | data if first["data"].get(name) != data.get(name)]
        if differing or member["classes"] != first["classes"]:
            raise UserError(
                f"{runs[0].path} and {run.path} differ in their data ({', '.join(differing) or 'classes'}). "
                "Combine runs of one benchmark, with the same caps and OOD sets."
            )
        model = digest(run.read_scores("test").get("confidence"))
        if model in seen:
            raise UserError(
                f"{seen[model]} and {run.path} give the same outputs, so they are one model. Leave one out."
            )
        seen[model] = run.path
        for name in detectors:
            if name not in member["detectors"]:
                raise UserError(
                    f"{run.path} has no scores of {name!r}. Add them: evaluate {run.path} --detectors {name}"
                )
            if changes := differences(first["detectors"][name], member["detectors"][name]):
                raise UserError(
                    f"{name!r} has other settings in {run.path} than in {runs[0].path}: {'; '.join(changes)}."
                )
