"""Keeps the libraries that we use from reporting to their makers. A variable that the user has set wins."""

import os
import sys

SWITCHES = {
    "ORT_DISABLE_TELEMETRY": "1",  # onnxruntime sends events, with a lasting device id. `onnx_guard.py` sets it too.
    "HF_HUB_DISABLE_TELEMETRY": "1",  # Hugging Face's libraries describe the environment and each transfer.
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # datasets reports each load, even of a local file.
    "DISABLE_SAFETENSORS_CONVERSION": "1",  # transformers sends a .bin model's name and the token to a converter.
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# These modules read their variable as they are imported, into a constant of the same name.
_CONSTANTS = {"HF_HUB_DISABLE_TELEMETRY": "huggingface_hub.constants", "HF_UPDATE_DOWNLOAD_COUNTS": "datasets.config"}


def turn_off() -> None:
    """It holds for this process and for those that it starts."""
    for name, value in SWITCHES.items():
        if name in os.environ:
            continue
        os.environ[name] = value
        if name in _CONSTANTS and (imported := sys.modules.get(_CONSTANTS[name])):
            setattr(imported, name, value == "1")
