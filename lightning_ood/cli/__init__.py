"""The command: `lightning`, `lightning-ood` and `python -m lightning_ood` are one program."""

import errno
import io
import logging
import os
import sys
from importlib import import_module
from pathlib import Path
from textwrap import fill

from lightning_ood import __version__
from lightning_ood.cli.configs import is_overlay, shipped_configs
from lightning_ood.errors import UserError, unknown
from lightning_ood.slurm import requeue_on_warning

# Each command's module is imported only when it runs, since torch takes seconds to load.
_COMMANDS = {
    "fit": "train, track OOD scores each epoch, evaluate the best checkpoint and write its guard",
    "score": "give each row of a file a label, and say whether to trust it",
    "drift": "test whether a batch of texts has moved away from a guard's calibration texts",
    "recalibrate": "write a new guard, calibrated on fresh texts",
    "export": "write a guard as ONNX, to serve it without torch",
    "validate": "run a checkpoint over the validation split",
    "test": "run a checkpoint over the test split",
    "evaluate": "add detectors or OOD files to finished runs, or combine runs into an ensemble",
    "report": "write an HTML report on one run, or on many as means over their seeds",
    "sweep": "run a grid of configs and seeds, here or on a SLURM cluster, and report on it",
    "paraphrase": "GAPX, for sentence pairs: fit, evaluate, score, rca",
    "datasets": "list the benchmarks, what is on disk, and how to get the rest",
}


def _usage() -> str:
    commands = "\n".join(f"  {name:13}{summary}" for name, summary in _COMMANDS.items())
    configs, overlays = (
        ", ".join(name for name, path in shipped_configs().items() if is_overlay(path) == kind)
        for kind in (False, True)
    )
    configs = fill(f"configs: {configs}", 118, subsequent_indent="  ", break_on_hyphens=False)
    return (
        "usage: lightning COMMAND [options]\n\nTrain text classifiers and tell when not to trust them.\n\n"
        f"commands:\n{commands}\n\n{configs}\noverlays, as a further --config: {overlays}\n\n"
        "Start with `lightning fit --config quickstart`, or `lightning fit --config custom --data.train FILE`.\n"
        "`lightning COMMAND --help` lists a command's options."
    )


def main(argv: list[str] | None = None) -> int:
    """Run one command and return its exit code, which is 2 for a user's mistake."""
    for stream in (sys.stdout, sys.stderr):  # Redirected on Windows, they would be in a code page that lacks λ.
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    command, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"lightning_ood {__version__}" if command == "--version" else _usage())
        return 0
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # For users' classes. It goes last, so that it hides no installed package.
    log = logging.getLogger("lightning_ood")
    log.setLevel(logging.INFO)
    log.handlers = [logging.StreamHandler()]
    try:
        if command not in _COMMANDS:
            raise unknown("command", command, _COMMANDS)
        if {"fit", "rca"} & {command, *args[:1]}:
            requeue_on_warning()
        return int(import_module(f"lightning_ood.cli.{command}").run(args))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # The reader has seen enough, as `head` does. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0 if "score" in (command, *args[:1]) else 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if not (cause := _lack_of_space(error)):
            raise
        print(f"error: {cause}. What was written before is whole. Free some space, and go on.", file=sys.stderr)
        return 2


def _lack_of_space(error: BaseException | None) -> str | None:
    """torch, safetensors and Arrow each wrap the system's complaint in an exception of their own."""
    if error is None:
        return None
    causes = (os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT))
    return next((cause for cause in causes if cause in str(error)), None) or _lack_of_space(error.__context__)
