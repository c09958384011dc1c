"""Expands a user's entry for a detector into a *spec*: its full settings, as plain data to store and compare.

A spec is either a detector on views, `{class_path, init_args, view, combine}`, or a fusion of other specs,
`{fuse, aggregate, normalise, weights}`.
"""

import inspect
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from lightning_ood import detectors
from lightning_ood.corpus.splits import check_name
from lightning_ood.detectors import Detector, Fusion
from lightning_ood.errors import UserError, unknown
from lightning_ood.identity import as_recorded, describe_class, find_class, is_plain
from lightning_ood.runs.claims import differences
from lightning_ood.scoring.presets import AUTO_CHOICES, PAPER_PRESETS, PRESETS
from lightning_ood.scoring.views import View

Spec = dict[str, Any]

# Names that no detector may have: the other columns of a table of scores, the fields of a verdict, and `auto`.
_RESERVED = (
    "text",
    "label",
    "prediction",
    "confidence",
    "ood_score",
    "p_value",
    "accepted",
    "reason",
    "truncated",
    "neighbours",
    "auto",
)


def resolve(
    entries: Iterable[str | Mapping[str, Any]], known: Mapping[str, Spec] | None = None, views: Collection[View] = ()
) -> dict[str, Spec]:
    """Return the full spec of each entry, by name. An entry is a name, or a spec with a `name`.

    Entries may refer to presets, to `known` detectors and to earlier entries. An entry's own settings replace a
    preset of its name, but never one of the paper's, a `known` detector or an earlier entry.
    They may read the views of a Hugging Face model, and those in `views`.
    """
    known = known or {}
    scope: dict[str, Spec] = {**PRESETS, **known}
    resolved: dict[str, Spec] = {}
    for entry in entries:
        if isinstance(entry, Mapping):
            name = entry.get("name")
            if name is None:
                raise UserError(f"The detector {dict(entry)} needs a `name`.")
            check_name("a detector", name, _RESERVED)
            written: object = {key: value for key, value in entry.items() if key != "name"}
        else:
            name = written = entry
        try:
            spec = _complete(written, scope)
            for view in views_of(spec):
                view.check_known(views)
        except UserError as error:
            raise (
                error if written is name and name not in scope else UserError(f"Detector {name!r}: {error}")
            ) from None
        taken = name in PAPER_PRESETS or name in known or name in resolved
        earlier = _as_stored(_complete(name, scope), scope[name]) if taken else spec
        if changes := differences(earlier, spec):
            raise UserError(
                f"The detector name {name!r} already stands for other settings: {'; '.join(changes)}. "
                "Give the new settings a name of their own."
            )
        scope[name] = resolved[name] = as_recorded(spec, scope[name]) if taken else spec
    return resolved


def _as_stored(completed: Spec, stored: Spec) -> Spec:
    """Copy the source-code hashes of `stored` into `completed`, so that a change to a user's class is noticed."""
    if "fuse" in completed:
        parts = zip(completed["fuse"], stored["fuse"], strict=True)
        return completed | {"fuse": [_as_stored(new, old) if isinstance(old, dict) else new for new, old in parts]}
    return completed | ({key: stored[key] for key in ("source", "code") if key in stored})


def auto_named(spec: Spec) -> str | None:
    """Return the name of the preset with these settings, if it is one that `auto` can stand for.

    >>> [auto_named(each) for each in resolve(["compass", "gnome"]).values()]
    ['compass', None]
    """
    return next((name for name, meaning in resolve(AUTO_CHOICES).items() if meaning == spec), None)


def on_pretrained_views(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Return the detectors that read only the pre-trained encoder, and so need no training."""
    return {name: spec for name, spec in specs.items() if all(view.source == "pre" for view in views_of(spec))}


def name_of(part: Spec, known: Mapping[str, Spec]) -> str:
    """Return the name that `part` has as a preset or among `known`, or else one made of its class and views.

    >>> name_of(resolve(["gnome"])["gnome"]["fuse"][1], {})
    'md_ft'
    """
    named = resolve(PRESETS) | dict(known)
    made = "+".join([part["class_path"].rpartition(".")[2].lower(), *part["view"]])
    return next((name for name in [*PAPER_PRESETS, *known, *PRESETS] if named[name] == part), made)


def build(spec: Spec) -> Detector:
    """Return the unfitted detector of a spec. For a fusion, that is the detector that reads the parts' scores."""
    if "fuse" in spec:
        return Fusion(**{key: value for key, value in spec.items() if key != "fuse"})
    return find_class(spec["class_path"], detectors, Detector)(**spec["init_args"])


def views_of(spec: Spec) -> list[View]:
    if "fuse" in spec:
        return [view for part in spec["fuse"] for view in views_of(part)]
    return [View.parse(name) for name in spec["view"]]


def _complete(written: object, scope: Mapping[str, Spec]) -> Spec:
    if isinstance(written, str):
        if written not in scope:
            raise unknown("detector", written, scope)
        if "instance" in (written := scope[written]):
            return written
    if not isinstance(written, Mapping) or not ("fuse" in written or {"class_path", "view"} <= set(written)):
        raise UserError(f"{written!r} is no detector. Give a name, or `class_path` and `view`, or `fuse`.")
    spec = _fusion(written, scope) if "fuse" in written else _reading(written)
    try:
        detector = build(spec)
    except TypeError as error:
        raise UserError(f"A setting has the wrong type ({error}) in {dict(written)}.") from error
    if not hasattr(detector, "width"):
        raise UserError(f"{type(detector).__name__}.__init__ must call super().__init__() first.")
    if isinstance(detector, Fusion) and "fuse" in spec:
        detector.check_parts(len(spec["fuse"]))
    if "head" in detector.needs and spec["view"] != ["ft.penultimate"]:
        raise UserError(f"{type(detector).__name__} reads the head, so its view must be ft.penultimate.")
    if "view" in spec and any((view.source == "mc") != (detector.input_dimensions == 3) for view in views_of(spec)):
        raise UserError("MCDropout reads views such as mc.passes5, and the other detectors cannot.")
    return dict(json.loads(json.dumps(spec)))


def _fusion(written: Mapping[str, Any], scope: Mapping[str, Spec]) -> Spec:
    parts = written["fuse"]
    if not isinstance(parts, list) or not parts:
        raise UserError("`fuse` takes a list of detectors, such as [md_pre, md_ft].")
    options = {key: value for key, value in written.items() if key != "fuse"}
    return {"fuse": [_complete(part, scope) for part in parts], **_with_defaults(Fusion, options)}


def _reading(written: Mapping[str, Any]) -> Spec:
    for key in written.keys() - {"class_path", "init_args", "view", "combine", "source", "code"}:
        raise unknown("key", key, ["name", "class_path", "init_args", "view", "combine"])
    cls = find_class(written["class_path"], detectors, Detector)
    names = written["view"] if isinstance(written["view"], list) and written["view"] else [written["view"]]
    views = [View.parse(name) for name in names]
    combine = written.get("combine", "concatenate")
    if combine not in ("concatenate", "average"):
        raise unknown("way to combine views", combine, ["concatenate", "average"])
    if (
        combine == "average"
        and len({view.output in ("logits", "loss", "log_length") and view.output for view in views}) > 1
    ):
        raise UserError(f"The views {', '.join(names)} differ in width and cannot be averaged. Concatenate them.")
    arguments = _with_defaults(cls, written.get("init_args") or {})
    return describe_class(cls) | {"init_args": arguments, "view": names, "combine": combine}


def _with_defaults(cls: type, given: Mapping[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(cls)
    try:
        signature.bind(**given)
    except TypeError as error:
        raise UserError(f"{cls.__name__} {error}. It takes: {', '.join(signature.parameters) or 'nothing'}.") from error
    defaults = {name: argument.default for name, argument in signature.parameters.items() if is_plain(argument.default)}
    arguments = defaults | dict(given)
    if not is_plain(arguments):
        raise UserError(f"The settings of {cls.__name__} must be numbers, strings, lists or mappings.")
    return arguments
