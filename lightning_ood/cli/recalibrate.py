"""`lightning recalibrate`."""

from pathlib import Path

from lightning_ood.cli.options import guard_parser, load_guard, read_options
from lightning_ood.errors import UserError
from lightning_ood.runs import saved
from lightning_ood.runs.directory import Run
from lightning_ood.tables import read_texts


def run(args: list[str]) -> int:
    parser = guard_parser("recalibrate", "Write a new guard, calibrated on the fresh, familiar texts of FILE alone.")
    parser.add_argument("--output", type=Path, required=True, metavar="OUT", help="a folder for the new guard")
    options = parser.parse_args(args)
    texts, output = read_texts(options.file, read_options(options)), options.output.expanduser()
    if output.resolve().is_relative_to(saved.find(options.run, "guard").resolve()):
        raise UserError(f"--output {output} would change the guard that is read. Name a new folder.")
    if output.name == "guard" and Run(output.resolve().parent).finished:
        raise UserError(
            f"--output {output} belongs to a run, whose results are about its own guard. Name a new folder."
        )
    saved.check_free(output, "guard")
    guard = load_guard(options).recalibrate(texts)
    guard.save(output)
    print(f"Written to {output}, with {guard._calibration.summary()}")
    return 0
