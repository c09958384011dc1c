"""Adding detectors or OOD sets to a finished run, without training."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lightning_ood.corpus.splits import Split, check_ood_name
from lightning_ood.encoders.cache import read_features
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.experiments.sources import RunSources
from lightning_ood.guard.audit import guard_columns
from lightning_ood.guard.calibration import Calibration
from lightning_ood.guard.storage import read_detector
from lightning_ood.report import single
from lightning_ood.report.page import write_own_report
from lightning_ood.runs.claims import lock_run
from lightning_ood.runs.directory import Run, split_digest
from lightning_ood.scoring.detector_set import DetectorSet
from lightning_ood.scoring.evaluation import (
    measure,
    needs_predictions,
    probabilities_of,
    score_splits,
    score_table,
    store_features,
)
from lightning_ood.scoring.specs import Spec, resolve, views_of
from lightning_ood.scoring.views import LM_LOSS, LOGITS, Features, View, encode


def extend(
    run: Run,
    detectors: Sequence[str | Mapping[str, Any]],
    ood: Mapping[str, Split],
    lm_run: Run | None,
    device: torch.device,
) -> dict[str, Any]:
    """Have every detector scored on every OOD set, old and new, and return the results.

    Only missing features are encoded, and figures that the run has already stay as they are. `results.json` is
    replaced last and lists what is valid, so whatever an interrupted call has left behind is never read.
    """
    run.read_results()  # Before the lock creates a folder that was only misspelt.
    with lock_run(run):
        own = RunSources(run)
        results, known = own.results, own.results["detectors"]
        providers = dict.fromkeys(own, own)
        if lm_run:
            providers["lm"] = _adopt_language_model(run, results, lm_run)
            detectors = [*detectors, "ppl"]
        new_sets = _new_sets(results, ood)
        specs = resolve([*(known if new_sets else []), *detectors], own.auto | known)
        specs = {name: spec for name, spec in specs.items() if new_sets or name not in known}
        if not specs and not new_sets:
            return results

        detector_set = DetectorSet(specs)
        splits = {name: run.read_split(name) for name in results["data"]} | new_sets
        views = {name: detector_set.views(name) for name in splits}
        for name in ("train", *new_sets):
            views[name] |= {LOGITS} if "ft" in providers and needs_predictions(name, splits[name]) else set()
        guard = _guard_of(run, results, set(providers)) if new_sets else None
        views |= {name: views[name] | guard[0].views(name) for name in new_sets} if guard else {}
        features = {name: _stored(run, results, name, views[name]) for name in splits}
        lent = {name: _lent(providers.get("lm"), split, views[name]) for name, split in splits.items()}
        missing = {name: views[name] - {*features[name], *lent[name]} for name in splits}
        needed = {view.source for views in missing.values() for view in views}
        _check_supplied(needed - set(providers), specs, run)
        sources = {name: providers[name][name] for name in needed}
        placement = Placement(device, results["precision"])
        for name, split in splits.items():
            encoded = encode(split.texts, missing[name], sources, placement, f"Encoding {name}")
            encoded |= {view: values for view, values in lent[name].items() if view not in features[name]}
            features[name] |= encoded
            results["features"][name] = sorted(
                {*results["features"].get(name, []), *store_features(run, name, encoded)}
            )

        scores = score_splits(detector_set, splits, features, device)
        for name, columns in scores.items():
            if name in new_sets:
                split = new_sets[name]
                run.write_split(name, split)
                table = score_table(split, results["classes"], probabilities_of(features[name]), columns)
                if guard:
                    table |= guard_columns(*guard, features[name])
                    results["guard"]["rejected"][name] = float((table["p_value"] <= results["guard"]["alpha"]).mean())
                run.write_scores(name, table)
                results["sizes"][name], results["data"][name] = len(split), split_digest(split)
            elif added := {detector: values.numpy() for detector, values in columns.items() if detector not in known}:
                run.write_scores(name, run.read_scores(name) | added)
        for name, rows in measure(scores).items():
            for detector, row in rows.items():
                results["ood"].setdefault(name, {}).setdefault(detector, row)
        results["detectors"] = known | specs
        if run.report.is_file():
            write_own_report(run, results, single.report_on)
        run.write_results(results)
        return results


def _new_sets(results: Mapping[str, Any], ood: Mapping[str, Split]) -> dict[str, Split]:
    """Those that the run does not have yet. A name that it has must come with the same texts."""
    new: dict[str, Split] = {}
    for name, split in ood.items():
        if results["data"].get(name) != split_digest(split):
            check_ood_name(name, [*results["data"], *new])
            new[name] = split
    return new


def _guard_of(run: Run, results: Mapping[str, Any], sources: set[str]) -> tuple[DetectorSet, Calibration] | None:
    """The run's guard, to be read only, unless it was taken away. Its classes are trusted like the run's others."""
    if not results.get("guard") or not run.guard.is_dir():
        return None
    detector_set, calibration = read_detector(run.guard)
    return (detector_set, calibration) if {view.source for view in detector_set.views("test")} <= sources else None


def _stored(run: Run, results: Mapping[str, Any], split: str, views: set[View]) -> Features:
    listed = [view for view in views if str(view) in results["features"].get(split, [])]
    return {view: values for view in listed if (values := read_features(run.features(split, view))) is not None}


def _lent(language_model: RunSources | None, split: Split, views: set[View]) -> Features:
    """The losses that the language model's own run has for the same texts."""
    if language_model is None or LM_LOSS not in views:
        return {}
    names = {content: name for name, content in language_model.results["data"].items()}
    return _stored(language_model.run, language_model.results, names.get(split_digest(split), ""), {LM_LOSS})


def _check_supplied(lacking: set[str], specs: Mapping[str, Spec], run: Run) -> None:
    for name, spec in specs.items():
        for view in views_of(spec):
            if view.source in lacking:
                remedy = (
                    "Give a run of --config gpt2 as --lm_run"
                    if view.source == "lm"
                    else "Use a trained classifier's run"
                )
                raise UserError(f"The detector {name!r} reads {view}, which {run.path} cannot supply. {remedy}.")


def _adopt_language_model(run: Run, results: dict[str, Any], lm_run: Run) -> RunSources:
    """Record which language model stands behind a run's `lm` views. It cannot be swapped for another."""
    sources = RunSources(lm_run)
    theirs = sources.results
    if "lm" not in set(sources):
        raise UserError(
            f"{lm_run.path} holds no language model. Train one: fit --config {results['benchmark']} --config gpt2."
        )
    identity = {key: theirs[key] for key in ("backbone", "recipe", "seed")}
    held = {key: results[key] for key in identity} if results["variant"] == theirs["variant"] else results.get("lm")
    if held is not None and held != identity:
        raise UserError(
            f"The detector name 'ppl' already stands for another language model in this run ({held['backbone']}, "
            f"seed {held['seed']}, recipe {held['recipe']}). Give that one as --lm_run."
        )
    same_texts = theirs["data"]["train"] == results["data"]["train"]
    if not same_texts and not set(lm_run.read_split("train").texts) <= set(run.read_split("train").texts):
        raise UserError(
            f"{lm_run.path} was trained on texts outside the training split of {run.path}, which could be its test or "
            "OOD texts. Train the language model on the same benchmark, with the same cap on train or a lower one."
        )
    if held is None:
        notes = [note for note in theirs["departures"] if note not in results["departures"]]
        notes += [] if same_texts else ["trained on a part of the training split"]
        results["departures"] += [f"language model: {note}" for note in notes]
        results["lm"] = identity
    return sources
