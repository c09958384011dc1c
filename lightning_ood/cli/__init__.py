"""The command line. `lightning`, `lightning-ood` and `python -m lightning_ood` all start `main`."""

import errno
import io
import logging
import os
import sys
from importlib import import_module
from pathlib import Path
from textwrap import fill

from safetensors import SafetensorError

from lightning_ood import __version__
from lightning_ood.cli.configs import is_overlay, shipped_configs
from lightning_ood.errors import UserError, unknown
from lightning_ood.slurm import requeue_on_warning

# Each command's function, which takes the arguments and returns the exit code, and its summary. A function is
# imported only when its command runs, since torch takes seconds to load.
_COMMANDS = {
    "fit": ("fit:fit", "train, track OOD scores each epoch, evaluate the best checkpoint and write its guard"),
    "score": ("guards:score", "give each row of a file a label, and say whether to trust it"),
    "assess": ("learning:assess", "measure a guard on labelled texts, tune its threshold, or compare two guards"),
    "discover": ("learning:discover", "group the texts that a guard rejects, for a person to label"),
    "update": ("learning:update", "write a new guard that has learnt further rows, corrections and classes"),
    "drift": ("guards:drift", "test whether a batch of texts has moved away from a guard's calibration texts"),
    "recalibrate": ("guards:recalibrate", "write a new guard, calibrated on fresh texts"),
    "export": ("guards:export", "write a guard as ONNX, to serve it without torch"),
    "serve": ("serve:serve", "answer over HTTP with a run's guard, a guard or an export"),
    "validate": ("lightning:validate", "run a checkpoint over the validation split"),
    "test": ("lightning:test", "run a checkpoint over the test split"),
    "predict": ("predict:predict", "write a checkpoint's labels and logits for the test split or a file"),
    "evaluate": ("results:evaluate", "add detectors or OOD files to finished runs, or combine runs into an ensemble"),
    "report": ("results:report", "write an HTML report on one run, or on many as means over their seeds"),
    "sweep": ("sweep:sweep", "run a grid of configs and seeds, here or on a SLURM cluster, and report on it"),
    "paraphrase": ("", "GAPX, for sentence pairs: fit, evaluate, score, calibrate, rca"),
    "datasets": ("datasets:run", "list the benchmarks, what is on disk, and how to get the rest"),
}
_PARAPHRASE_COMMANDS = {
    "fit": ("gapx:fit", "train GAPX's four models in turn, test them on each target and save one predictor"),
    "evaluate": (
        "paraphrase:evaluate",
        "print finished runs as a table of sources against targets, or add targets to them",
    ),
    "score": ("paraphrase:score", "say for each row of a file whether its two sentences mean the same"),
    "calibrate": ("paraphrase:calibrate", "write a predictor whose decisions suit a sample of your own pairs"),
    "rca": ("gapx:rca", "measure how far each target is from the source"),
}


def _usage() -> str:
    commands = "\n".join(f"  {name:13}{summary}" for name, (_, summary) in _COMMANDS.items())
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
        return _paraphrase(args) if command == "paraphrase" else _run(_COMMANDS, "command", command, args)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # A reader such as `head` has closed the pipe. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0 if "score" in (command, *args[:1]) else 141
    except KeyboardInterrupt:
        return 130
    except SafetensorError as error:  # It is how safetensors reports a failed write, with no errno.
        print(f"error: {error}. If the disk is full, free some space, then retry.", file=sys.stderr)
        return 2
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print(
            f"error: {error.strerror}. What was written before is intact. Free some space, then retry.", file=sys.stderr
        )
        return 2


def _run(commands: dict[str, tuple[str, str]], kind: str, name: str, args: list[str]) -> int:
    if name not in commands:
        raise unknown(kind, name, commands)
    if name in ("fit", "rca"):
        requeue_on_warning()
    module, function = commands[name][0].split(":")
    return int(getattr(import_module(f"{__name__}.{module}"), function)(args))


def _paraphrase(args: list[str]) -> int:
    if args and args[0] not in ("-h", "--help"):
        return _run(_PARAPHRASE_COMMANDS, "paraphrase command", args[0], args[1:])
    commands = "\n".join(f"  {name:11}{summary}" for name, (_, summary) in _PARAPHRASE_COMMANDS.items())
    print(f"usage: lightning paraphrase COMMAND [options]\n\ncommands:\n{commands}\n")
    print("Start with `lightning paraphrase fit --config quickstart`.")
    return 0
