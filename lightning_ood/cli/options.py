"""Options that several commands share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_ood.tables import FORMATS, ReadOptions

if TYPE_CHECKING:
    from lightning_ood.guard import Guard


def add_reading_options(parser: ArgumentParser, columns: Sequence[str] = ("text",)) -> None:
    files = parser.add_argument_group("reading files")
    for name in columns:
        files.add_argument(f"--{name}_column", default=name, help=f"that column's name (default: {name})")
    files.add_argument("--sheet", help="the sheet of a workbook")
    files.add_argument("--encoding", help="the encoding, if it is not UTF-8, UTF-16 or Windows-1252")
    files.add_argument("--format", choices=FORMATS, help="the format, if the suffix does not tell it")


def read_options(options: Namespace, column: str = "text") -> ReadOptions:
    name = getattr(options, f"{column}_column")
    return ReadOptions(name, options.sheet, options.encoding, options.format, pairs=column != "text")


def guard_parser(command: str, description: str, applies: bool = True) -> ArgumentParser:
    """For a command on a guard, which most of them apply to a file."""
    parser = ArgumentParser(prog=f"lightning {command}", description=description, allow_abbrev=False)
    parser.add_argument("run", type=Path, metavar="RUN", help="a finished run, or a guard's folder")
    parser.add_argument(
        "--allow_user_classes", action="store_true", help="import detector classes that the guard names"
    )
    if applies:
        parser.add_argument("file", metavar="FILE", help="a file of texts, or - for standard input")
        parser.add_argument("--device", help="cpu, cuda:1, ... (default: an accelerator, if there is one)")
        add_reading_options(parser)
    return parser


def load_guard(options: Namespace) -> "Guard":
    from lightning_ood.guard import Guard

    return Guard.load(options.run, device=options.device, allow_user_classes=options.allow_user_classes)
