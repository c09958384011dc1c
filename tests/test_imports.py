"""What gets imported, and in which order. `lint-imports` checks the layers."""

import ast
import graphlib
import subprocess
import sys

from tests import tiny

PROGRAM = """
import sys
from lightning_ood import Guard

texts = [f"{word} number {number}" for number in range(50) for word in ("order", "refund")]
Guard.fit(texts, ["order", "refund"] * 50, backbone=sys.argv[1], freeze_encoder=True).save(sys.argv[2])
print(Guard.load(sys.argv[2]).predict(["refund number 7"])[0].prediction)
print(*{name.partition(".")[0] for name in sys.modules})
"""


def test_a_frozen_guard_needs_no_training_stack(backbone, tmp_path):
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, backbone(), str(tmp_path)], text=True)
    prediction, *imported = output.split()
    assert prediction == "refund"
    assert "transformers" in imported
    assert not {"pytorch_lightning", "lightning", "lightning_fabric", "wandb", "datasets", "matplotlib"} & set(imported)


def test_no_module_imports_itself_by_way_of_others():
    """Imports inside functions count too."""
    files = {
        ".".join(path.relative_to(tiny.ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (tiny.ROOT / "lightning_ood").rglob("*.py")
    }
    imports = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module in files and name != "lightning_ood":
                inner = [f"{node.module}.{alias.name}" for alias in node.names]
                imports[name] |= {module if module in files else node.module for module in inner}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(files) > 100
