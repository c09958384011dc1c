"""Adding detectors or OOD sets to a finished run, without training."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from lightning_ood.catalogue.open_intent import OPEN
from lightning_ood.corpus.splits import Split, check_ood_name
from lightning_ood.encoders.adapters import LoRA
from lightning_ood.encoders.cache import CachedEncoder, read_features
from lightning_ood.encoders.devices import find_device
from lightning_ood.encoders.huggingface import DropoutPasses, HuggingFaceEncoder
from lightning_ood.encoders.language import CausalModel
from lightning_ood.encoders.passes import FeatureSource
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.guard import storage
from lightning_ood.guard.audit import GuardColumns, metrics_by_set
from lightning_ood.heads import CosineHead, LinearHead
from lightning_ood.libraries import quieten_libraries
from lightning_ood.modules import Classifier, LanguageModel
from lightning_ood.modules.base import read_checkpoint
from lightning_ood.report import single
from lightning_ood.report.page import rewrite_results
from lightning_ood.report.text import accuracy_with_ood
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
from lightning_ood.scoring.open_intent import open_intent_figures
from lightning_ood.scoring.presets import auto
from lightning_ood.scoring.specs import Spec, resolve, views_of
from lightning_ood.scoring.supplies import ModelSupplies
from lightning_ood.scoring.views import HEAD_SCORE, LOGITS, Features, View, encode


class RunSources(Mapping[str, FeatureSource]):
    """A finished run's feature sources by name. Each model is loaded on first use, from the run's own files."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.results = run.read_results()
        if "members" in self.results:
            raise UserError(f"{run.path} is an ensemble and has no model. Add to its members, then combine them again.")
        self.is_language_model = self.results["variant"] == LanguageModel.variant

    def __iter__(self) -> Iterator[str]:
        if not self.results["epoch"] and self.results["variant"] not in ("frozen", "given"):
            return iter(["pre"])
        return iter((LanguageModel if self.is_language_model else Classifier).source_names)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, name: str) -> FeatureSource:
        if name == "pre":
            return self._pretrained
        if name == "base_lm":
            return self._model("backbone")
        if name == "mc" and isinstance(self._trained, HuggingFaceEncoder):
            return DropoutPasses(self._trained)
        return self._trained

    @cached_property
    def _pretrained(self) -> CachedEncoder:
        encoder = self._model("backbone")
        assert isinstance(encoder, HuggingFaceEncoder)
        return CachedEncoder(encoder)

    @cached_property
    def _trained(self) -> HuggingFaceEncoder | CausalModel:
        state = read_checkpoint(self.run.checkpoint("best"))["state_dict"]
        network = self._model("classifier" if self.results["variant"] == "given" else "backbone")
        if lora := self.run.read_recipe()["model"].get("lora"):
            network.adapt(LoRA(**lora))  # type: ignore[operator]
        prefix = "network."
        if (head := state.get(f"{prefix}linear.weight")) is not None:
            network.linear = (CosineHead if self.results["variant"].startswith("prototype") else LinearHead).empty(
                *reversed(head.shape)
            )
        network.load_state_dict({key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)})
        return network

    @property
    def auto(self) -> dict[str, Spec]:
        return auto(bool(self.results["epoch"]) or self.results["variant"] == "given", len(self.results["classes"]))

    def _model(self, key: str) -> HuggingFaceEncoder | CausalModel:
        """Load the run's `backbone` or given `classifier`, and check that it has not changed since."""
        recipe = self.run.read_recipe()
        location, length = recipe[key]["location"], recipe["model"]["max_length"]
        head = None if key == "classifier" else len(self.results["classes"]) if self.results["epoch"] else 2
        remedy = f"Put the model back, or set {key}.location in {self.run.path / 'recipe.json'} to where it is now."
        try:
            network: HuggingFaceEncoder | CausalModel
            if self.is_language_model:
                network = CausalModel(location, length)
            else:
                network = HuggingFaceEncoder(location, head, length, dtype=recipe["model"].get("dtype"))
        except UserError as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"{self.run.path} needs its {key}. {cause}\n{remedy}") from error
        for part, found in network.content.items():
            if found != recipe[key][part]:
                raise UserError(f"The {part} of {location} changed after {self.run.path} was trained. {remedy}")
        return network


def extend(
    run: Run,
    detectors: Sequence[str | Mapping[str, Any]],
    ood: Mapping[str, Split],
    lm_run: Run | None,
    device_name: str | None,
) -> dict[str, Any]:
    """Score every detector on every OOD set, old and new, and return the run's results.

    Only missing features are encoded, and figures that the run has already stay as they are. `results.json` is
    replaced last and lists what is valid, so whatever an interrupted call has left behind is never read.
    """
    quieten_libraries()
    device = find_device(device_name)
    run.read_results()  # Refuses a misspelt folder before the lock would create it.
    with lock_run(run):
        own = RunSources(run)
        results, known = own.results, own.results["detectors"]
        if not results["sizes"]["validation"] or not results["sizes"]["test"]:
            raise UserError(f"{run.path} had too few rows to hold any out. Fit again with more, or use `assess`.")
        providers = dict.fromkeys(own, own)
        if lm_run:
            providers |= dict.fromkeys(LanguageModel.source_names, _adopt_language_model(run, results, lm_run))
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
        if has_open_class := "open_intent" in results:
            views["validation"] |= views["test"]
            views |= {name: views[name] | {LOGITS} for name in ("test", OPEN)}
        guard = _guard_of(run, results, set(providers), device) if new_sets else None
        views |= {name: views[name] | guard.views() for name in new_sets} if guard else {}
        features = {name: _stored_features(run, results, name, views[name]) for name in splits}
        lm_losses = {name: _stored_lm_losses(providers.get("lm"), split, views[name]) for name, split in splits.items()}
        missing = {name: views[name] - {*features[name], *lm_losses[name]} for name in splits}
        needed = {view.source for views in missing.values() for view in views}
        _check_supplied(needed - set(providers), specs, run)
        sources = {name: providers[name][name] for name in needed}
        placement = Placement(device, results["precision"])
        for name, split in splits.items():
            encoded = encode(split.texts, missing[name], sources, placement, f"Encoding {name}")
            encoded |= {view: values for view, values in lm_losses[name].items() if view not in features[name]}
            features[name] |= encoded
            stored = store_features(run, name, encoded)
            results["features"][name] = sorted({*results["features"].get(name, []), *stored})

        scores = score_splits(detector_set, splits, features, device, ModelSupplies(own, placement))
        if has_open_class:
            found = open_intent_figures(detector_set, splits["test"], features, scores)
            results["open_intent"] = found | results["open_intent"]
        for name, columns in scores.items():
            if name in new_sets:
                split = new_sets[name]
                run.write_split(name, split)
                table = score_table(split, results["classes"], probabilities_of(features[name]), columns)
                if guard:
                    table |= guard.columns(split.texts, features[name])
                    results["guard"]["rejected"][name] = float((table["p_value"] <= results["guard"]["alpha"]).mean())
                run.write_scores(name, table)
                results["sizes"][name], results["data"][name] = len(split), split_digest(split)
            elif added := {detector: values.numpy() for detector, values in columns.items() if detector not in known}:
                run.write_scores(name, run.read_scores(name) | added)
        for name, rows in measure(scores).items():
            for detector, row in rows.items():
                results["ood"].setdefault(name, {}).setdefault(detector, row)
        results["detectors"] = known | specs
        if report := results.get("guard"):
            report["ood"] = metrics_by_set({name: run.read_scores(name) for name in report["rejected"]})
            report["accepted_accuracy_with_ood"] = accuracy_with_ood(results)
        rewrite_results(run, results, single.report_on)
        return results


def _new_sets(results: Mapping[str, Any], ood: Mapping[str, Split]) -> dict[str, Split]:
    """Return the OOD sets that the run does not have yet. A name that it has must come with the same texts."""
    new: dict[str, Split] = {}
    for name, split in ood.items():
        if results["data"].get(name) != split_digest(split):
            check_ood_name(name, [*results["data"], *new])
            new[name] = split
    return new


def _guard_of(run: Run, results: Mapping[str, Any], sources: set[str], device: torch.device) -> GuardColumns | None:
    """Read the run's guard, if it is still there. Its classes are trusted."""
    if not results.get("guard") or not run.guard.is_dir():
        return None
    detector_set, calibration = storage.read_detector(run.guard)
    if HEAD_SCORE in detector_set.views("test"):
        (state := storage.read(run.guard, allow_user_classes=True)).scorer.serve_on(device)
        return GuardColumns.of(state)
    guard = GuardColumns(detector_set, calibration)
    return guard if {view.source for view in guard.views()} <= sources else None


def _stored_features(run: Run, results: Mapping[str, Any], split: str, views: set[View]) -> Features:
    listed = [view for view in views if str(view) in results["features"].get(split, [])]
    return {view: values for view in listed if (values := read_features(run.features(split, view))) is not None}


def _stored_lm_losses(language_model: RunSources | None, split: Split, views: set[View]) -> Features:
    """Return the losses that the language model's own run has stored for the same texts, if any."""
    if language_model is None:
        return {}
    losses = {view for view in views if view.source in LanguageModel.source_names}
    names = {content: name for name, content in language_model.results["data"].items()}
    return _stored_features(language_model.run, language_model.results, names.get(split_digest(split), ""), losses)


def _check_supplied(lacking: set[str], specs: Mapping[str, Spec], run: Run) -> None:
    for name, spec in specs.items():
        for view in views_of(spec):
            if view.source in lacking:
                needed = (
                    "a run of --config gpt2 as --lm_run" if view.source.endswith("lm") else "a trained classifier's run"
                )
                raise UserError(f"The detector {name!r} reads {view}, which {run.path} cannot supply. Give {needed}.")


def _adopt_language_model(run: Run, results: dict[str, Any], lm_run: Run) -> RunSources:
    """Record which language model gives a run's `lm` views, and refuse to swap it for another."""
    sources = RunSources(lm_run)
    lm_results = sources.results
    if "lm" not in set(sources):
        raise UserError(
            f"{lm_run.path} holds no language model. Train one: fit --config {results['benchmark']} --config gpt2."
        )
    identity = {key: lm_results[key] for key in ("backbone", "recipe", "seed")}
    recorded = (
        {key: results[key] for key in identity} if results["variant"] == lm_results["variant"] else results.get("lm")
    )
    if recorded is not None and recorded != identity:
        raise UserError(
            f"The detector name 'ppl' already stands for another language model in this run ({recorded['backbone']}, "
            f"seed {recorded['seed']}, recipe {recorded['recipe']}). Give that one as --lm_run."
        )
    same_texts = lm_results["data"]["train"] == results["data"]["train"]
    if not same_texts and not set(lm_run.read_split("train").texts) <= set(run.read_split("train").texts):
        raise UserError(
            f"{lm_run.path} was trained on texts outside the training split of {run.path}, which could be its test or "
            "OOD texts. Train the language model on the same benchmark, with the same cap on train or a lower one."
        )
    if recorded is None:
        notes = [note for note in lm_results["departures"] if note not in results["departures"]]
        notes += [] if same_texts else ["trained on a part of the training split"]
        results["departures"] += [f"language model: {note}" for note in notes]
        results["lm"] = identity
    return sources
