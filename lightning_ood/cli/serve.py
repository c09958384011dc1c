"""`lightning serve`."""

import os
from argparse import Namespace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning_ood.cli.options import DEVICE_HELP, new_parser
from lightning_ood.errors import UserError
from lightning_ood.runs import saved
from lightning_ood.runs.hub import HubName, location
from lightning_ood.serving import command
from lightning_ood.serving.reloading import CannotServe

# On a CPU, torch keeps oneDNN's kernels for the last 1,024 shapes in two caches. Nearly every batch has a new shape.
# With under 128 in the first, single short texts get slower.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "16"}


def serve(args: list[str]) -> int:
    parser = new_parser("serve", "Serve a guard over HTTP. It takes a new guard whenever its folder changes.")
    parser.add_argument(
        "run",
        type=location,
        metavar="RUN",
        help="a finished run, the folder of a guard or an export, or hf://ORG/NAME[@REVISION]",
    )
    parser.add_argument("--device", help=f"{DEVICE_HELP}; an export runs on the CPU")
    parser.add_argument("--allow_user_classes", action="store_true", help="import classes that the guard names")
    command.add_options(parser)
    options = parser.parse_args(args)
    folder = saved.find(options.run, "guard") if isinstance(options.run, HubName) else options.run.expanduser()
    folder = folder.parent if folder.is_file() else folder  # Its manifest was named.
    is_export = (folder / "export.json").is_file()
    needed = [*command.PACKAGES, "onnxruntime"] if is_export else command.PACKAGES
    if missing := [name for name in needed if not find_spec(name)]:
        raise UserError(f"Serving needs {', '.join(missing)}. In a clone, run: pip install '.[export,serve]'")
    if not is_export:
        saved.find(folder, "guard")
    elif options.device not in (None, "cpu"):
        raise UserError(f"{folder} is an export, which runs on the CPU. For {options.device}, serve the guard itself.")
    try:
        command.run(folder, partial(_open, options), options)
    except CannotServe as error:
        raise UserError(str(error)) from error
    return 0


def _open(options: Namespace, folder: Path) -> Any:
    """An export is served without importing torch."""
    if (folder / "export.json").is_file():
        from lightning_ood.export.onnx_guard import OnnxGuard

        return OnnxGuard(folder, threads=options.threads)
    for name, capacity in _KERNEL_CACHES.items():
        os.environ.setdefault(name, capacity)
    import torch

    from lightning_ood.guard import Guard

    if options.threads:
        torch.set_num_threads(options.threads)
    return Guard.load(folder, device=options.device, allow_user_classes=options.allow_user_classes)
