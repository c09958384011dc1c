"""The model card that goes to the Hub with a guard."""

import re
from collections import Counter

from lightning_ood import __version__
from lightning_ood.guard.assessment import Assessment
from lightning_ood.guard.building import GuardState
from lightning_ood.guard.calibration import CAVEATS

_MOST_CLASSES = 300
_ASSESSED = {
    "accuracy": "texts that are accepted with their label, or are out of scope and rejected",
    "precision": "accepted texts whose label is right",
    "coverage": "texts that are accepted",
    "false_alarms": "in-scope texts that are rejected",
    "far95": "out-of-scope texts that are accepted where 95% of the in-scope ones are",
}
_CARD = """\
---
library_name: lightning_ood
pipeline_tag: text-classification
tags: [out-of-distribution-detection, intent-classification]
---

# {name}

This is a guard: it {does}. It was made with `lightning_ood` {version}, and its fingerprint is `{fingerprint}`.

```python
from lightning_ood import Guard

guard = Guard.load("hf://{name}")
[verdict] = guard.predict(["a text"])
print(verdict.prediction, verdict.accepted)
```

## Classes

{classes}

## Figures

{figures}

## Limits

- The false-alarm rate holds for texts from the same source as the calibration texts. For other traffic, recalibrate.
- It cannot promise how many out-of-scope texts it catches. Those that are close to a class often get through, and so
  do negated requests. It is no defence against an attacker.
- It holds {holds}. Someone who has these files can test whether a text was in the training data, and may recover
  its content.
"""


def model_card(state: GuardState, name: str, assessment: Assessment | None) -> str:
    plan, rejects = state.scorer.plan, "rejects those that are unlike its training texts"
    return _CARD.format(
        name=name,
        does=f"labels texts, and {rejects}" if plan.classes else f"reads texts, and {rejects}",
        version=__version__,
        fingerprint=state.fingerprint,
        classes=_classes(state),
        figures="\n".join(_own_figures(state) + _assessed_figures(assessment)),
        holds="**the training texts themselves**" if state.scorer.training_texts else "its training texts' features",
    )


def _classes(state: GuardState) -> str:
    plan = state.scorer.plan
    if not plan.classes:
        return "It has none, and only detects."
    lines = [f"- {_literal(label)}" for label in plan.classes[:_MOST_CLASSES]]
    if rest := len(plan.classes) - len(lines):
        lines.append(f"- and {rest:,} more, which `guard.classes` lists")
    if plan.out_of_scope:
        lines += ["", f"Rows labelled {' or '.join(map(_literal, plan.out_of_scope))} count as out of scope."]
    return "\n".join(lines)


def _own_figures(state: GuardState) -> list[str]:
    calibration = state.calibration
    alpha, caveat = calibration.checked(None), CAVEATS[calibration.guarantee]
    low, high = calibration.interval(alpha)
    lines = [
        f"- Its detector is {_literal(state.scorer.plan.title)}, and it has {len(calibration):,} calibration texts.",
        f"- At its own alpha of {alpha:.3g}, it rejects {low:.1%} to {high:.1%} of familiar texts (95% interval).",
        f"- That promise is {calibration.guarantee}{caveat and f': {caveat}'}.",
    ]
    if left_out := state.data.left_out:
        right = Counter(left_out.right.values())
        lines.append(
            f"- It labels {right[True]:,} of {right.total():,} of its own rows rightly when it leaves them out."
        )
    return lines


def _assessed_figures(found: Assessment | None) -> list[str]:
    if found is None:
        return ["", "No figures on separate texts were given. Measure it on your own with `guard.assess`."]
    about = f"On {found.texts:,} separate texts, of which {found.out_of_scope:,} are out of scope"
    lines = [
        "",
        f"{about}, at an alpha of {found.alpha:.3g}:",
        "",
        "| Figure | Is the share of | Value |",
        "|---|---|---|",
    ]
    shares = ((key, meaning, getattr(found, key)) for key, meaning in _ASSESSED.items())
    return lines + [f"| {key} | {meaning} | {share:.1%} |" for key, meaning, share in shares if share is not None]


def _literal(label: object) -> str:
    """Return a user's label as Markdown code, in which no markup takes effect.

    >>> _literal("<b>"), _literal("a`b")
    ('`<b>`', '`` a`b ``')
    """
    text = " ".join(str(label).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
