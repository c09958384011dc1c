"""`lightning export`."""

from importlib.util import find_spec
from pathlib import Path

from lightning_ood.cli.options import add_reading_options, guard_parser, read_options
from lightning_ood.errors import UserError
from lightning_ood.export import destination
from lightning_ood.runs import saved
from lightning_ood.tables import read_texts


def run(args: list[str]) -> int:
    about = "Write a guard, with its detector and calibration, as ONNX that needs only onnxruntime and tokenizers."
    parser = guard_parser("export", about, applies=False)
    parser.add_argument("--output", type=Path, metavar="OUT", help="a folder (default: RUN/onnx, or GUARD-onnx)")
    parser.add_argument("--int8", action="store_true", help="quantise the encoders, and calibrate again")
    parser.add_argument("--calibration", metavar="FILE", help="fresh familiar texts (default: the run's own)")
    add_reading_options(parser)
    options = parser.parse_args(args)
    folder = saved.find(options.run, "guard")
    output = options.output.expanduser() if options.output else destination.beside(folder, options.int8)
    saved.check_outside(str(output), folder)
    destination.check_free(output)
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise UserError(f"Exporting needs {', '.join(missing)}. Install them: pip install {' '.join(missing)}")
    given = read_texts(options.calibration, read_options(options)) if options.calibration else None

    from lightning_ood.export.calibrating import calibration_texts
    from lightning_ood.export.folder import write
    from lightning_ood.guard import Guard

    guard = Guard.load(folder, device="cpu", allow_user_classes=options.allow_user_classes)._state
    texts, guarantee = calibration_texts(guard, folder, options.int8, given)
    with destination.replacing_folder(output) as new:
        calibration = write(guard, new, options.int8, texts, guarantee)
    calibration.warn()
    print(f"Written to {output}, with {calibration.summary()} Its onnx_guard.py runs it.")
    return 0
