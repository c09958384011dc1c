"""The names that the user docs show, in plain values.

At a release, replace the pinned ones with its own: `python -m tests.surface >tests/stored/surface.json`.
"""

import json
import re
from argparse import ArgumentParser
from contextlib import suppress
from dataclasses import fields, is_dataclass
from inspect import Parameter, isfunction, signature
from pkgutil import resolve_name
from unittest.mock import patch

from lightning_ood import data
from lightning_ood.catalogue.registry import BENCHMARKS
from lightning_ood.cli import main
from lightning_ood.cli.configs import shipped_configs, shipped_suites
from lightning_ood.export.onnx_guard import OnnxGuard
from lightning_ood.scoring.presets import PRESETS
from scripts.api_reference import INTERNAL_ARGUMENTS, INTERNAL_CONSTRUCTORS, PUBLIC
from tests.tiny import ROOT

# What the guides show beside the API reference. Programs import `OnnxGuard` from an export's folder.
IN_THE_GUIDES = {
    "onnx_guard.OnnxGuard": OnnxGuard.__init__,
    "onnx_guard.OnnxGuard.predict": OnnxGuard.predict,
    "lightning_ood.data.BenchmarkData.classes": data.BenchmarkData.classes,
    "lightning_ood.data.CustomData.classes": data.CustomData.classes,
    "lightning_ood.data.ListData.classes": data.ListData.classes,
    "lightning_ood.data.PairData.vocabulary": data.PairData.vocabulary,
}
COMMANDS = [
    *["fit", "score", "drift", "recalibrate", "export", "validate", "test", "evaluate", "report", "sweep", "datasets"],
    *["assess", "discover", "update", "serve", "predict"],
    "fit --config=pairs-roberta",
    *(f"paraphrase {name}" for name in ("fit", "evaluate", "score", "calibrate", "rca")),
]


def arguments(function):
    """Later releases may add to the end of `positions`, add to `keywords`, and take from `required`."""
    given = [each for each in signature(function).parameters.values() if each.name not in INTERNAL_ARGUMENTS]
    named = [each for each in given if each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
    return {
        "positions": [each.name for each in named if each.kind != Parameter.KEYWORD_ONLY],
        "keywords": [each.name for each in named],
        "required": [each.name for each in named if each.default is Parameter.empty],
    }


def constructor_of(cls):
    """None where the API reference shows no constructor."""
    is_ours = getattr(cls.__init__, "__module__", "").startswith("lightning_ood")
    return cls.__init__ if is_ours and cls.__name__ not in INTERNAL_CONSTRUCTORS else None


def python_names():
    """Each name, with its arguments if it can be called."""
    found = dict(IN_THE_GUIDES)
    for module, entries in PUBLIC.items():
        for name, *members in map(str.split, entries):
            path = f"{module}.{name}"
            value = resolve_name(f"{module}:{name}")
            found[path] = value if isfunction(value) else constructor_of(value)
            found |= {f"{path}.{member}": getattr(value, member) for member in members}
            if is_dataclass(value):
                found |= {f"{path}.{each.name}": None for each in fields(value) if each.name not in INTERNAL_ARGUMENTS}
    return {name: arguments(value) if callable(value) else None for name, value in found.items()}


def options(command):
    """A command's own flags, which for `fit` are also its config keys. Not the Trainer's, nor the parser's."""
    flags = []

    def note(parser, file=None):
        flags.extend(flag for action in parser._actions for flag in action.option_strings)

    with patch.object(ArgumentParser, "print_help", note), suppress(SystemExit):
        main([*command.split(), "--help"])
    return sorted(flag for flag in flags if not re.search(r"^--trainer|^--print_(shtab|completion)|:", flag))


def surface():
    """All that the package has today, whether or not the docs show it."""
    lists = {f"lightning {command}": options(command) for command in COMMANDS}
    shipped = {
        "configs": shipped_configs(),
        "suites": shipped_suites(),
        "benchmarks": BENCHMARKS,
        "detectors": PRESETS,
    }
    return {"python": python_names(), "lists": lists | {kind: sorted(names) for kind, names in shipped.items()}}


def code_in_the_docs():
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    return "\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))


def documented(found, code):
    """Leave out the flags that `code` lacks. For `--data.caps`, the config key `caps` will do.

    The shipped names all stay, since the docs show many by a pattern, such as `gnome+P`.
    """
    words = {word.lstrip("-") for word in re.findall(r"[\w+-]+", code)}

    def is_shown(name):
        return not name.startswith("-") or name.lstrip("-").rpartition(".")[2] in words

    return found | {"lists": {kind: list(filter(is_shown, names)) for kind, names in found["lists"].items()}}


if __name__ == "__main__":
    pinned = documented(surface(), code_in_the_docs())
    parts = (",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in part.items()) for part in pinned.values())
    print('{{"python": {{\n{}\n}}, "lists": {{\n{}\n}}}}'.format(*parts))
