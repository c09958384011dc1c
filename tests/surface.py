"""The public surface of the package, as `docs/extending.md` lists it, in plain values.

At a release, pin it in a checkout of that commit: `python -m tests.surface >tests/stored/release-COMMIT.json`.
"""

import json
import re
from argparse import ArgumentParser
from contextlib import suppress
from dataclasses import fields, is_dataclass
from importlib import import_module
from inspect import Parameter, signature
from pkgutil import resolve_name
from unittest.mock import patch

from lightning_ood import detectors, metrics
from lightning_ood.catalogue.registry import BENCHMARKS
from lightning_ood.cli import main
from lightning_ood.cli.configs import shipped_configs, shipped_suites
from lightning_ood.scoring.presets import PRESETS

# Each name, with the methods and attributes that are public beside its constructor and its dataclass fields.
NAMES = {
    "Guard": "fit load save predict drift recalibrate false_alarm_interval classes calibration_size guarantee "
    "embed assess tune update discover alpha fingerprint parent detector push_to_hub from_module",
    "sklearn.GuardClassifier": "fit predict predict_proba ood_score score_samples",
    "paraphrase.Predictor": "load save predict calibrate c",
    "export.onnx_guard.OnnxGuard": "predict",
    "catalogue.Benchmark": "load",
    "losses.Loss": "forward name",
    "modules.Classifier": "forward predict_step",
    "data.BenchmarkData": "classes",
    "data.CustomData": "classes",
    "data.ListData": "classes",
    "encoders.LoRA": "",
    "data.PairData": "vocabulary",
    **{f"detectors.{name}": "fit score learn compute" for name in detectors.__all__},
    **{f"metrics.{name}": "update compute" if name[0].isupper() else "" for name in metrics.__all__},
    **dict.fromkeys(
        ["Verdict", "guard.Guard", "guard.Verdict", "guard.Drift", "guard.Neighbour", "guard.Candidate"], ""
    ),
    **dict.fromkeys(["guard.Assessment", "guard.Finding", "guard.Group"], ""),
    **dict.fromkeys(["paraphrase.Judgement", "export.onnx_guard.Verdict", "errors.UserError", "optim.Recall"], ""),
    **{f"catalogue.{name}": "" for name in ("Corpus", "Split", "get_benchmark")},
    **{f"losses.{name}": "" for name in ("CrossEntropy", "SupervisedContrastive", "Margin", "KNNContrastive")},
    **{f"callbacks.{name}": "" for name in ("OODTracker", "ProbeTracker", "TransferTracker")},
    **{f"modules.{name}": "" for name in ("LanguageModel", "Generator", "PairClassifier", "BagOfWords", "BiLSTM")},
}
WITHOUT_CONSTRUCTOR = {"Guard", "guard.Guard", "paraphrase.Predictor", "errors.UserError", "losses.Loss"}
WITHOUT_CONSTRUCTOR |= {"losses.CrossEntropy", "catalogue.Benchmark"}
INTERNAL_FIELDS = {"origin", "tags"}
COMMANDS = [
    *["fit", "score", "drift", "recalibrate", "export", "validate", "test", "evaluate", "report", "sweep", "datasets"],
    *["assess", "discover", "update", "serve", "predict"],
    "fit --config=pairs-roberta",
    *(f"paraphrase {name}" for name in ("fit", "evaluate", "score", "calibrate", "rca")),
]


def arguments(function):
    """Later releases may add to the end of `positions`, add to `keywords`, and take from `required`."""
    given = [each for each in signature(function).parameters.values() if each.name not in {"self", *INTERNAL_FIELDS}]
    named = [each for each in given if each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
    return {
        "positions": [each.name for each in named if each.kind != Parameter.KEYWORD_ONLY],
        "keywords": [each.name for each in named],
        "required": [each.name for each in named if each.default is Parameter.empty],
    }


def python_names():
    found = {}
    for name, members in NAMES.items():
        module, _, last = f"lightning_ood.{name}".rpartition(".")
        value = getattr(import_module(module), last)
        function = value.__init__ if isinstance(value, type) else value
        found[name] = None if name in WITHOUT_CONSTRUCTOR else arguments(function)
        for member in members.split():
            attribute = resolve_name(f"{module}:{last}.{member}")
            found[f"{name}.{member}"] = arguments(attribute) if callable(attribute) else None
        for field in fields(value) if is_dataclass(value) else ():
            found |= {} if field.name in INTERNAL_FIELDS else {f"{name}.{field.name}": None}
    return found


def options(command):
    """A command's own flags, which for `fit` are also its config keys. Not the Trainer's, nor the parser's."""
    flags = []

    def note(parser, file=None):
        flags.extend(flag for action in parser._actions for flag in action.option_strings)

    with patch.object(ArgumentParser, "print_help", note), suppress(SystemExit):
        main([*command.split(), "--help"])
    return sorted(flag for flag in flags if not re.search(r"^--trainer|^--print_(shtab|completion)|:", flag))


def surface():
    lists = {f"lightning {command}": options(command) for command in COMMANDS}
    shipped = {
        "configs": shipped_configs(),
        "suites": shipped_suites(),
        "benchmarks": BENCHMARKS,
        "detectors": PRESETS,
    }
    return {"python": python_names(), "lists": lists | {kind: sorted(names) for kind, names in shipped.items()}}


if __name__ == "__main__":
    parts = (",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in part.items()) for part in surface().values())
    print('{{"python": {{\n{}\n}}, "lists": {{\n{}\n}}}}'.format(*parts))
