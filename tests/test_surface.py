"""A program written against a release keeps working: no public name, argument, flag or config key goes away."""

import json

import pytest

from tests.surface import surface
from tests.tiny import ROOT


def breaks(released, now):
    found = [f"{name} is gone" for part in released for name in released[part].keys() - now[part].keys()]
    for name, old in released["python"].items():
        if old and name in now["python"]:
            new = now["python"][name] or {"positions": [], "keywords": [], "required": []}
            if new["positions"][: len(old["positions"])] != old["positions"]:
                found.append(f"{name} has other positional arguments")
            found += [f"{name} lacks {each}" for each in old["keywords"] if each not in new["keywords"]]
            found += [f"{name} requires {each}" for each in new["required"] if each not in old["required"]]
    for name, old in released["lists"].items():
        found += [f"{name} lacks {each}" for each in old if each not in now["lists"].get(name, old)]
    return found


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/stored/*.json")), ids=lambda path: path.stem)
def test_what_was_released_is_still_there(path):
    assert breaks(json.loads(path.read_text()), surface()) == []


def test_each_kind_of_break_is_found_and_additions_are_none():
    def having(positions, required, flags, **more):
        fit = {"positions": positions, "keywords": positions, "required": required}
        return {"python": {"fit": fit, **more}, "lists": {"score": flags}}

    released = having(["texts", "labels"], ["texts"], ["--alpha"], classes=None)
    assert breaks(released, having(["texts", "labels", "seed"], [], ["--alpha", "--top_k"], classes=None)) == []
    assert breaks(released, having(["rows", "labels"], ["labels"], [])) == [
        "classes is gone",
        "fit has other positional arguments",
        "fit lacks texts",
        "fit requires labels",
        "score lacks --alpha",
    ]
