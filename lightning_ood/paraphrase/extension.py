"""Testing a finished run of sentence pairs on further targets, without training."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import torch

from lightning_ood import modules
from lightning_ood.catalogue.registry import load_pairs
from lightning_ood.catalogue.targets import target_files
from lightning_ood.corpus.pairs import PairReader, overlaps
from lightning_ood.corpus.sampling import cap
from lightning_ood.corpus.splits import Pairs
from lightning_ood.encoders.devices import find_device
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.libraries import quieten_libraries
from lightning_ood.modules.base import read_checkpoint
from lightning_ood.modules.pairs import PairModule
from lightning_ood.paraphrase.formulas import Calibration, checked_c, choose_c
from lightning_ood.paraphrase.report import report_on
from lightning_ood.paraphrase.results import metrics_of, score_pairs
from lightning_ood.paraphrase.storage import read_predictor
from lightning_ood.paraphrase.training import record_target, with_blend, with_methods
from lightning_ood.report.page import rewrite_results
from lightning_ood.runs.claims import lock_run
from lightning_ood.runs.directory import Run, split_digest

Targets = Mapping[str, tuple[Pairs, list[str]]]  # Each target's pairs and departures, by name.


def reevaluate(
    runs: list[Run],
    reader: PairReader,
    entries: list[str],
    most_pairs: int | None,
    c: float | None,
    calibration_file: str | None,
    device: str | None,
) -> list[dict[str, Any]]:
    """Add the targets that `entries` name to the runs, and return each run's results.

    The returned figures use `c`, or the C that the pairs in `calibration_file` choose. The runs keep their own C.
    """
    quieten_libraries()
    c = None if c is None else checked_c(c)
    targets, sample = {}, reader.read(calibration_file, "calibration") if calibration_file else None
    for name, file in target_files(entries).items():
        listed, notes = ({name: {"test": reader.read(file, "test")}}, []) if file else load_pairs({name: ["test"]})
        pairs, capping = cap(name, listed[name]["test"], most_pairs, seed=0)
        targets[name] = pairs, notes + capping
    results = [run.read_results() for run in runs]
    for number, run in enumerate(runs):
        if targets and (len(runs) == 1 or "rca" not in results[number]):
            results[number] = _add_targets(run, targets, find_device(device))
        if sample and "calibration" in results[number]:
            _apply_c(run, results[number], chosen := _c_for(run, sample, find_device(device)), "calibration")
            print(f"To use that sample's C with {run.path}, give `paraphrase score` --c {chosen:.4f}")
        elif c is not None and "calibration" in results[number]:
            _apply_c(run, results[number], c, "given")
    return results


def _add_targets(run: Run, targets: Targets, device: torch.device) -> dict[str, Any]:
    """Score the targets that the run does not have yet, and return its results. `results.json` is replaced last."""
    with lock_run(run):
        results = run.read_results()
        if "rca" in results:
            raise UserError(f"{run.path} measures RCA* and keeps no model. Give `paraphrase rca` the other targets.")
        new = {name: each for name, each in targets.items() if results["data"].get(name) != split_digest(each[0])}
        for name in new:
            if name.lower() in map(str.lower, results["data"]):
                raise UserError(
                    f"{run.path} has other pairs under the name {name!r}, or another cap on them. Leave that target "
                    "out, or give the file another name, as in other=FILE."
                )
        if not new:
            return results
        used = {"train": run.read_split("train")}
        used |= {name: _pairs_of(run, name) for name in ("validation", "calibration") if name in results["data"]}
        for name, (pairs, notes) in new.items():
            results["departures"] += notes + overlaps(name, pairs, used)  # type: ignore[arg-type]
        if "calibration" in results:  # A run of `paraphrase fit`, which has a predictor.
            state = read_predictor(run.path)
        else:
            module = _load_module(run)
        for name, (pairs, _) in new.items():
            if "calibration" in results:
                table = with_methods(score_pairs(name, pairs, state.models, Placement(device)), state.calibration)
                table = with_blend(table, state.source) if state.source else table
                record_target(results, name, table)
            else:
                table = score_pairs(name, pairs, {module.variant: module.network}, Placement(device))
                results["transfer"][name] = metrics_of(module, table)
            run.write_scores(name, table)
            results["sizes"][name], results["data"][name] = len(pairs), split_digest(pairs)
            results["truncated"][name] = int(table["truncated"].sum())
        rewrite_results(run, results, report_on)
        return results


def _c_for(run: Run, sample: Pairs, device: torch.device) -> float:
    """Choose C for a run's predictor on a sample of labelled pairs."""
    if len(set(sample.labels)) < 2:
        raise UserError("The calibration pairs have one label. Give both paraphrases (1) and other pairs (0).")
    for name in run.read_results()["transfer"]:
        overlaps(name, _pairs_of(run, name), {"calibration": sample})
    models = read_predictor(run.path).models
    losses = score_pairs("calibration", sample, {"positive": models["positive"]}, Placement(device))["positive"]
    return choose_c(losses, sample.labels)


def _apply_c(run: Run, results: dict[str, Any], c: float, c_from: str) -> None:
    """Change `results` to what they would be with another C. Nothing is written."""
    results["calibration"] |= {"c": c, "c_from": c_from}
    results["recipe"] += f" with C from {c_from}"
    for name in list(results["transfer"]):
        record_target(results, name, with_methods(run.read_scores(name), Calibration(**results["calibration"])))


def _load_module(run: Run) -> PairModule:
    recipe, checkpoint = run.read_recipe(), read_checkpoint(run.checkpoint("best"))
    settings = {key: value for key, value in checkpoint["hyper_parameters"].items() if not key.startswith("_")}
    settings |= {"backbone": recipe["backbone"]["location"]} if "backbone" in recipe else {}
    path = recipe["model"]["class_path"]
    module: PairModule = (getattr(modules, path, None) or resolve_name(path))(**settings)
    if any(found != recipe[key] for key, found in module.origins().items()):
        raise UserError(f"{settings['backbone']} changed after {run.path} was trained. Put the model back.")
    module.load_state_dict(checkpoint["state_dict"])
    return module


def _pairs_of(run: Run, name: str) -> Pairs:
    columns = run.read_scores(name)
    return Pairs(columns["text1"], columns["label"], seconds=columns["text2"])
