"""The commands that use a saved guard: `score`, `drift`, `recalibrate` and `export`."""

import json
import sys
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_ood.cli.options import (
    DEVICE_HELP,
    OUTPUT_HELP,
    Once,
    add_overwrite_option,
    add_reading_options,
    exiting_on_sigterm,
    new_parser,
    print_counts,
    read_options,
)
from lightning_ood.corpus.out_of_scope import label_names
from lightning_ood.errors import UserError
from lightning_ood.export import destination
from lightning_ood.outputs import claiming
from lightning_ood.runs import saved
from lightning_ood.runs.directory import Run
from lightning_ood.runs.hub import HubName, location
from lightning_ood.tables import open_table

if TYPE_CHECKING:
    from lightning_ood.guard import Guard
    from lightning_ood.guard.building import GuardState

Command = Callable[[list[str]], int]


def guard_parser(
    command: str, description: str, reads_file: bool = True, optional_file: bool = False
) -> ArgumentParser:
    """Return a parser with a guard's options and, if the command `reads_file`, those for a file of texts."""
    parser = new_parser(command, description)
    parser.add_argument(
        "run", type=location, metavar="RUN", help="a finished run, a guard's folder, or hf://ORG/NAME[@REVISION]"
    )
    parser.add_argument("--allow_user_classes", action="store_true", help="import classes that the guard names")
    if reads_file:
        about = "a file of texts, or - for standard input"
        parser.add_argument("file", nargs="?" if optional_file else None, metavar="FILE", help=about)
        parser.add_argument("--device", help=DEVICE_HELP)
        add_reading_options(parser)
    return parser


def add_label_options(parser: ArgumentParser) -> None:
    parser.add_argument("--label_column", default="label", help="that column's name (default: label)")
    about = "a label of out-of-scope rows, beside those that the guard knows; may be repeated"
    parser.add_argument("--out_of_scope_label", metavar="LABEL", help=about, action="append")


def _add_calibration_options(parser: ArgumentParser) -> None:
    add_label_options(parser)
    about = "you have checked that the unlabelled texts are in scope, however many of them the guard rejects"
    parser.add_argument("--all_in_scope", action="store_true", help=about)


def _recalibrated(guard: "Guard", file: str, options: Namespace) -> tuple["GuardState", list[str]]:
    from lightning_ood.guard.files import read_calibration
    from lightning_ood.guard.recalibration import recalibrate

    named = label_names(options.out_of_scope_label)
    with open_table(file, read_options(options)) as table:
        rows = read_calibration(table, options.label_column, [*guard._state.scorer.plan.out_of_scope, *named])
    return recalibrate(guard._state, rows, named, options.all_in_scope)


def load_guard(options: Namespace, path: Path | HubName | None = None) -> "Guard":
    from lightning_ood.guard import Guard

    folder = saved.find(path or options.run, "guard")
    return Guard.load(folder, device=options.device, allow_user_classes=options.allow_user_classes)


def add_new_guard_options(parser: ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, required=True, metavar="OUT", help="a folder for the new guard")
    add_overwrite_option(parser)


def load_parent(options: Namespace) -> "Guard":
    """Load RUN, if a guard that is made from it may be saved to `--output`."""
    source, output = saved.find(options.run, "guard"), options.output.expanduser()
    if output.resolve().is_relative_to(source.resolve()):
        raise UserError(f"--output {output} would change the guard that is read. Name a new folder.")
    if output.name == "guard" and Run(output.resolve().parent).finished:
        raise UserError(f"--output {output} is a run's own guard, which its results describe. Name a new folder.")
    saved.check_free(output, "guard")
    guard = load_guard(options, source)
    if not options.overwrite:
        saved.check_related(output, source, "guard", known_as=[guard.fingerprint])
    return guard


def crash_is_no_alarm(command: Command) -> Command:
    """Exit with 3 after a fault of our own. Python would exit with 1, which this command uses for its finding."""

    def guarded(args: list[str]) -> int:
        try:
            return command(args)
        except (UserError, BrokenPipeError):
            raise
        except Exception:
            traceback.print_exc()
            return 3

    return guarded


@exiting_on_sigterm()
def score(args: list[str]) -> int:
    parser = guard_parser("score", "Write each row of FILE with its verdict: a label, and whether to trust it.")
    parser.add_argument("--alpha", type=float, help="share of familiar texts to reject (default: the guard's own)")
    parser.add_argument("--top_k", type=int, default=0, metavar="K", help="add the K likeliest labels")
    parser.add_argument("--output", metavar="OUT", help=OUTPUT_HELP)
    parser.add_argument("--neighbours", type=int, default=0, metavar="K", help="add the K nearest training texts")
    add_overwrite_option(parser)
    options = parser.parse_args(args)
    folder = saved.find(options.run, "guard")
    if options.output:
        saved.check_outside(options.output, folder)
    with open_table(options.file, read_options(options), lenient=True) as table:
        from lightning_ood.guard.files import score_table

        guard = load_guard(options, folder)
        alpha = guard._calibration.checked(options.alpha)
        with claiming([options.output], "score", options.overwrite):
            outcomes = score_table(guard, table, options.output, alpha, options.neighbours, options.top_k)
    if options.output or sys.stdout.isatty():
        rows = outcomes.pop("rows", 0)
        print_counts(f"Scored {rows:,} row(s) with the detector {guard.detector}, at alpha {alpha:g}.", outcomes, rows)
    return 0


@crash_is_no_alarm
def drift(args: list[str]) -> int:
    parser = guard_parser(
        "drift",
        "Test whether FILE as a whole is less familiar than the guard's calibration texts. "
        "Prints one JSON object, and exits with 1 on an alarm.",
    )
    parser.add_argument("--alpha", type=float, default=0.05, help="the level of the test (default: 0.05)")
    parser.add_argument("--min_effect", type=float, default=0.05, help="smallest effect to flag (default: 0.05)")
    options = parser.parse_args(args)
    with open_table(options.file, read_options(options), lenient=True) as table:
        from lightning_ood.guard.files import texts_of

        drift = load_guard(options).drift(texts_of(table), options.alpha, min_effect=options.min_effect)
    print(json.dumps(asdict(drift)), flush=True)
    return int(drift.alarm)


def recalibrate(args: list[str]) -> int:
    parser = guard_parser("recalibrate", "Write a new guard, calibrated on the fresh, familiar texts of FILE alone.")
    add_new_guard_options(parser)
    _add_calibration_options(parser)
    options = parser.parse_args(args)
    state, _ = _recalibrated(load_parent(options), options.file, options)

    from lightning_ood.guard import Guard

    state.calibration.warn()
    Guard(state).save(options.output)
    print(f"Written to {options.output}, with {state.calibration.summary()}")
    return 0


@exiting_on_sigterm()
def export(args: list[str]) -> int:
    about = "Write a guard, with its detector and calibration, as ONNX that needs only onnxruntime and tokenizers."
    parser = guard_parser("export", about, reads_file=False)
    parser.add_argument("--output", type=Path, metavar="OUT", help="a folder (default: RUN/onnx, or GUARD-onnx)")
    parser.add_argument("--int8", action="store_true", help="quantise the encoders, and calibrate again")
    parser.add_argument(
        "--calibration", action=Once, metavar="FILE", help="fresh familiar texts (default: the run's own)"
    )
    add_overwrite_option(parser)
    _add_calibration_options(parser)
    add_reading_options(parser)
    options = parser.parse_args(args)
    folder = saved.find(options.run, "guard")
    # The export of a guard on the Hub goes into the current folder.
    home = Path(Path(options.run.repository).name) if isinstance(options.run, HubName) else folder
    output = options.output.expanduser() if options.output else destination.beside(home, options.int8)
    saved.check_outside(str(output), folder)
    destination.check_free(output, options.overwrite)
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise UserError(f"Exporting needs {', '.join(missing)}. Install them: pip install {' '.join(missing)}")

    from lightning_ood.export.calibrating import calibration_texts
    from lightning_ood.export.folder import write
    from lightning_ood.guard import Guard

    guard = Guard.load(folder, device="cpu", allow_user_classes=options.allow_user_classes)
    texts: list[str] | None
    if options.calibration:
        recalibrated, texts = _recalibrated(guard, options.calibration, options)
        guarantee = recalibrated.calibration.guarantee
    else:
        texts, guarantee = calibration_texts(guard._state, folder, options.int8)
    with destination.replacing_folder(output, options.overwrite) as new:
        calibration = write(guard._state, new, options.int8, texts, guarantee)
    calibration.warn()
    print(f"Written to {output}, with {calibration.summary()} Its onnx_guard.py runs it.")
    return 0
