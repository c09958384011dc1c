"""No library reports to its maker. Stand-ins take onnxruntime's place, so that a failing test sends nothing either."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.tiny import ROOT

OFF = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
}
ONNXRUNTIME = """
import os
print("at import:", os.environ.get("ORT_DISABLE_TELEMETRY"))
def disable_telemetry_events():
    print("events off")
"""


def printed_by(program, folder, **variables):
    unset = {*OFF, "DO_NOT_TRACK", "DISABLE_TELEMETRY"}
    environment = {name: value for name, value in os.environ.items() if name not in unset} | variables
    return subprocess.check_output([sys.executable, "-c", program], cwd=folder, env=environment, text=True).splitlines()


@pytest.mark.parametrize("own", [{}, {"WANDB_ERROR_REPORTING": "true", "ORT_DISABLE_TELEMETRY": "0"}])
def test_importing_the_package_turns_off_what_the_user_has_not_set(tmp_path, own):
    [printed] = printed_by("import json, os, lightning_ood; print(json.dumps(dict(os.environ)))", tmp_path, **own)
    assert {name: json.loads(printed).get(name) for name in OFF} == OFF | own


@pytest.mark.slow
def test_hugging_faces_libraries_report_nothing_though_they_were_imported_first(tmp_path):
    program = """
import datasets.load, huggingface_hub.utils
import lightning_ood

datasets.load.get_session = lambda: print("a load was reported")
datasets.config.HF_HUB_OFFLINE = False
datasets.load.increase_load_count("csv")
print("torch" in huggingface_hub.utils.build_hf_headers(token=False)["user-agent"])
"""
    assert printed_by(program, tmp_path, HF_HUB_OFFLINE="1") == ["False"]


@pytest.mark.parametrize(
    ("program", "own", "expected"),
    [
        ("import onnx_guard", {}, ["at import: 1", "events off"]),
        ("import serve", {}, ["at import: 1", "events off"]),
        ("import onnxruntime, onnx_guard", {}, ["at import: None", "events off"]),
        ("import onnx_guard", {"ORT_DISABLE_TELEMETRY": "0"}, ["at import: 0"]),
    ],
)
def test_an_export_turns_off_onnxruntimes_telemetry_by_itself(tmp_path, program, own, expected):
    for file in ("export/onnx_guard.py", "export/deployment/serve.py"):
        shutil.copy(ROOT / "lightning_ood" / file, tmp_path)
    shutil.copytree(ROOT / "lightning_ood/serving", tmp_path / "serving")
    (tmp_path / "onnxruntime.py").write_text(ONNXRUNTIME)
    assert printed_by(program, tmp_path, **own) == expected
