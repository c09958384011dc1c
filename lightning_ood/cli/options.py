"""Options that several commands share."""

import signal
import sys
from argparse import Action, ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import current_thread, main_thread
from typing import Any

from lightning_ood.errors import UserError
from lightning_ood.tables import FORMATS, ReadOptions

OUTPUT_HELP = ".jsonl, .json, .csv, .tsv, .parquet or .xlsx (default: print)"
DEVICE_HELP = "cpu, cuda:1, ... (default: an accelerator, if there is one)"
REPEATABLE: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}


class Once(Action):
    """For an option that names one input. argparse would keep the last of several, and silently drop the others."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            raise UserError(f"{flag} takes one value, and is given twice. Give it once.")
        setattr(namespace, self.dest, value)


def new_parser(command: str, description: str, **settings: Any) -> ArgumentParser:
    """Return a parser that takes no abbreviations, since a later release's options could make them ambiguous."""
    return ArgumentParser(prog=f"lightning {command}", description=description, allow_abbrev=False, **settings)


def add_reading_options(parser: ArgumentParser, columns: Sequence[str] = ("text",)) -> None:
    files = parser.add_argument_group("reading files")
    for name in columns:
        files.add_argument(f"--{name}_column", default=name, help=f"that column's name (default: {name})")
    files.add_argument("--sheet", help="the sheet of a workbook")
    files.add_argument("--encoding", help="the encoding, if it is not UTF-8, UTF-16 or Windows-1252")
    files.add_argument("--format", choices=FORMATS, help="the format, if the suffix does not tell it")


def add_overwrite_option(parser: ArgumentParser) -> None:
    about = "replace an output even if it is not an earlier version of the same"
    parser.add_argument("--overwrite", action="store_true", help=about)


def read_options(options: Namespace, column: str = "text") -> ReadOptions:
    name = getattr(options, f"{column}_column")
    return ReadOptions(name, options.sheet, options.encoding, options.format, pairs=column != "text")


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Python would die at once, and leave the temporary files that hold a part of the output."""
    if current_thread() is not main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def print_counts(heading: str, counts: Counter[str], rows: int) -> None:
    """Print how often each outcome occurred among the scored rows. Standard output is kept for the rows."""
    lines = (f"{count:12,}  {count / rows:7.2%}  {name}" for name, count in counts.most_common() if count)
    print(heading, *lines, sep="\n", file=sys.stderr)
