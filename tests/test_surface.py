"""A program that follows the last release's docs keeps working: no name, argument or flag that they show goes away."""

import json
import re

from tests.surface import code_in_the_docs, documented, python_names, surface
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


def test_what_was_released_is_still_there():
    released = json.loads((ROOT / "tests/stored/surface.json").read_text())
    assert breaks(released, surface()) == []


def test_the_api_reference_has_every_name_that_the_docs_import():
    examples = [path.read_text(encoding="utf-8") for path in ROOT.glob("docs/examples/*.py")]
    imports = re.findall(r"from (lightning_ood[\w.]*) import ([\w, ]+)", "\n".join([code_in_the_docs(), *examples]))
    imported = {f"{module}.{name.strip()}" for module, names in imports for name in names.split(",")}
    assert "lightning_ood.Guard" in imported
    assert imported - python_names().keys() == set()


def test_a_flag_that_the_docs_lack_is_not_pinned():
    found = {"python": {}, "lists": {"fit": ["--data.caps", "--run", "--run_dir", "--verbose"], "configs": ["sst2"]}}
    pinned = documented(found, "lightning fit --run_dir here\ncaps: {train: 9}")
    assert pinned["lists"] == {"fit": ["--data.caps", "--run_dir"], "configs": ["sst2"]}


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
