"""The package's Dockerfile, as far as it can be checked without building it."""

import re
import tomllib

from tests.tiny import ROOT


def test_the_packages_image_can_serve_export_and_train_with_lora():
    [extras] = re.findall(r"pip install --constraint constraints.txt '\.\[(.*)\]'", (ROOT / "Dockerfile").read_text())
    assert set(extras.split(",")) == {"export", "lora", "serve"}
    offered = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    needed = {re.split("[<>=;]", each)[0] for extra in extras.split(",") for each in offered[extra]}
    pinned = re.findall(r"^(.*)==", (ROOT / "constraints.txt").read_text().replace("_", "-"), re.MULTILINE)
    assert needed <= set(pinned)
