"""Write docs/api.md from the docstrings of the public names: python -m scripts.api_reference"""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning_ood import detectors, metrics

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

# For each module, its public names. After a class's name come its public methods and properties.
PUBLIC = {
    "lightning_ood": [
        "Guard fit from_module load save push_to_hub predict embed assess tune update discover drift recalibrate "
        "false_alarm_interval classes detector alpha calibration_size guarantee fingerprint parent",
        "Verdict",
    ],
    "lightning_ood.guard": ["Assessment", "Candidate", "Drift", "Finding", "Group", "Neighbour"],
    "lightning_ood.sklearn": ["GuardClassifier fit predict predict_proba ood_score score_samples"],
    "lightning_ood.encoders": ["Encoder encode save load", "LoRA"],
    "lightning_ood.detectors": ["Detector fit score learn compute", *sorted(set(detectors.__all__) - {"Detector"})],
    "lightning_ood.metrics": [
        *filter(str.islower, metrics.__all__),
        *(f"{name} update compute" if name == "AUROC" else name for name in metrics.__all__ if not name.islower()),
    ],
    "lightning_ood.losses": ["Loss forward name", "CrossEntropy", "SupervisedContrastive", "Margin", "KNNContrastive"],
    "lightning_ood.optim": ["Recall"],
    "lightning_ood.catalogue": ["Benchmark load", "Corpus", "Split", "get_benchmark"],
    "lightning_ood.modules": [
        "Classifier forward predict_step",
        "LanguageModel",
        "Generator",
        "PairClassifier",
        "BagOfWords",
        "BiLSTM",
    ],
    "lightning_ood.data": ["BenchmarkData", "CustomData", "ListData", "PairData"],
    "lightning_ood.callbacks": ["OODTracker", "ProbeTracker", "TransferTracker"],
    "lightning_ood.paraphrase": ["Predictor load save predict calibrate c", "Judgement"],
    "lightning_ood.errors": ["UserError"],
}
INTERNAL_CONSTRUCTORS = {"Guard", "Predictor"}
INTERNAL_ARGUMENTS = {"self", "origin", "tags"}

INTRODUCTION = """\
# API reference

These are the package's [public names](extending.md#the-public-interface), by module. The page is generated from their
docstrings. To change it, edit a docstring and run `python -m scripts.api_reference`."""


def signature(name: str, function: Any) -> str:
    """Return a code block with the call's arguments and defaults, one to a line if they are many."""
    given = inspect.signature(function).parameters.values()
    public = [each.replace(annotation=each.empty) for each in given if each.name not in INTERNAL_ARGUMENTS]
    call = f"{name}{inspect.Signature(public)}"
    if len(call) > 100:
        lines = list(map(str, public))
        keywords = [place for place, each in enumerate(public) if each.kind == each.KEYWORD_ONLY]
        if keywords:
            lines.insert(keywords[0], "*")
        call = "".join([f"{name}(\n", *(f"    {line},\n" for line in lines), ")"])
    return f"```text\n{call}\n```"


def paragraphs(documented: Any) -> Iterator[str]:
    """Turn a Google-style docstring into Markdown."""
    for paragraph in filter(None, inspect.cleandoc(documented.__doc__ or "").split("\n\n")):
        title, _, body = paragraph.partition("\n")
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif title in ("Args:", "Attributes:"):
            yield "Arguments:" if title == "Args:" else title
            entries = re.findall(r"^ {4}(\S[^:]*): (.*(?:\n {8}.*)*)", body, re.MULTILINE)
            yield "\n".join(
                f"- `{name}`: {text.replace(' ' * 8, '  ')}" for name, text in entries if name not in INTERNAL_ARGUMENTS
            )
        else:
            yield paragraph


def section(name: str, value: Any, members: list[str]) -> Iterator[str]:
    yield f"### `{name}`"
    if inspect.isfunction(value):
        yield signature(name, value)
    elif name not in INTERNAL_CONSTRUCTORS and getattr(value.__init__, "__module__", "").startswith("lightning_ood"):
        yield signature(name, value.__init__)
    yield from paragraphs(value)
    for member in members:
        yield f"#### `{name}.{member}`"
        attribute = getattr(value, member)
        if callable(attribute):
            yield signature(f"{name}.{member}", attribute)
        yield from paragraphs(attribute)


def render() -> str:
    parts = [INTRODUCTION]
    for module, entries in PUBLIC.items():
        parts.append(f"## `{module}`")
        for name, *members in map(str.split, entries):
            parts.extend(section(name, getattr(import_module(module), name), members))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
