"""Testing a finished run of sentence pairs on further targets, without training."""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any

import torch

from lightning_ood import modules
from lightning_ood.corpus.splits import Pairs
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.modules.base import read_checkpoint
from lightning_ood.paraphrase import storage
from lightning_ood.paraphrase.calibration import Calibration, choose_c
from lightning_ood.paraphrase.callbacks import scored, summary
from lightning_ood.paraphrase.corpus import overlaps
from lightning_ood.paraphrase.fitting import record_target, with_methods
from lightning_ood.paraphrase.modules import PairModule
from lightning_ood.paraphrase.report import report_on
from lightning_ood.report.page import write_own_report
from lightning_ood.runs import saved
from lightning_ood.runs.claims import lock_run
from lightning_ood.runs.directory import Run, split_digest

Targets = Mapping[str, tuple[Pairs, list[str]]]  # with their departures


def add_targets(run: Run, targets: Targets, device: torch.device) -> dict[str, Any]:
    """Score those that the run does not have yet, and return its results, which are replaced last."""
    with lock_run(run):
        results = run.read_results()
        if "rca" in results:
            raise UserError(f"{run.path} measures RCA* and keeps no model. Give `paraphrase rca` the other targets.")
        new = {name: each for name, each in targets.items() if results["data"].get(name) != split_digest(each[0])}
        for name in new:
            if name.lower() in map(str.lower, results["data"]):
                raise UserError(
                    f"{run.path} has other pairs under the name {name!r}, or another cap on them. Leave that target "
                    "out, or name a file otherwise, as in other=FILE."
                )
        if not new:
            return results
        used = {"train": run.read_split("train")}
        used |= {name: _pairs_of(run, name) for name in ("validation", "calibration") if name in results["data"]}
        for name, (pairs, notes) in new.items():
            results["departures"] += notes + overlaps(name, pairs, used)  # type: ignore[arg-type]
        score = (_with_predictor if "calibration" in results else _with_module)(run, results, Placement(device))
        for name, (pairs, _) in new.items():
            run.write_scores(name, table := score(name, pairs))
            results["sizes"][name], results["data"][name] = len(pairs), split_digest(pairs)
            results["truncated"][name] = int(table["truncated"].sum())
        if run.report.is_file():
            write_own_report(run, results, report_on)
        run.write_results(results)
        return results


def c_for(run: Run, sample: Pairs, device: torch.device) -> float:
    """The C that labelled pairs choose for a run's predictor."""
    if len(set(sample.labels)) < 2:
        raise UserError("The calibration pairs have one label. Give both paraphrases (1) and other pairs (0).")
    for name in run.read_results()["transfer"]:
        overlaps(name, _pairs_of(run, name), {"calibration": sample})
    models, _ = storage.read(saved.find(run.path, storage.KIND))
    losses = scored("calibration", sample, {"positive": models["positive"]}, Placement(device))["positive"]
    return choose_c(losses, sample.labels)


def with_c(run: Run, results: dict[str, Any], c: float, c_from: str) -> dict[str, Any]:
    """`results` as they would be with another C. Nothing is written."""
    if "calibration" in results:
        results["calibration"] |= {"c": c, "c_from": c_from}
        results["recipe"] += f" with C from {c_from}"
        for name in list(results["transfer"]):
            record_target(results, name, with_methods(run.read_scores(name), Calibration(**results["calibration"])))
    return results


Scorer = Callable[[str, Pairs], dict[str, Any]]


def _with_predictor(run: Run, results: dict[str, Any], placement: Placement) -> Scorer:
    models, calibration = storage.read(saved.find(run.path, storage.KIND))

    def score(name: str, pairs: Pairs) -> dict[str, Any]:
        table = with_methods(scored(name, pairs, models, placement), calibration)
        record_target(results, name, table)
        return table

    return score


def _with_module(run: Run, results: dict[str, Any], placement: Placement) -> Scorer:
    recipe, checkpoint = run.read_recipe(), read_checkpoint(run.checkpoint("best"))
    settings = {key: value for key, value in checkpoint["hyper_parameters"].items() if not key.startswith("_")}
    settings |= {"backbone": recipe["backbone"]["location"]} if "backbone" in recipe else {}
    path = recipe["model"]["class_path"]
    module: PairModule = (getattr(modules, path, None) or resolve_name(path))(**settings)
    if any(found != recipe[key] for key, found in module.origins().items()):
        raise UserError(f"{settings['backbone']} changed after {run.path} was trained. Put the model back.")
    module.load_state_dict(checkpoint["state_dict"])

    def score(name: str, pairs: Pairs) -> dict[str, Any]:
        table = scored(name, pairs, {module.variant: module.network}, placement)
        results["transfer"][name] = summary(module, table)
        return table

    return score


def _pairs_of(run: Run, name: str) -> Pairs:
    columns = run.read_scores(name)
    return Pairs(columns["text1"], columns["label"], seconds=columns["text2"])
