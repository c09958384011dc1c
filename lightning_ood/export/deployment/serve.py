"""Serves the export in this folder over HTTP: `pip install -r requirements.txt`, and then `python serve.py`."""

import logging
import os
import sys
from argparse import ArgumentParser
from functools import partial
from pathlib import Path

from onnx_guard import OnnxGuard
from serving import command

if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    command.add_options(parser)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    here = Path(os.environ.get("PWD", "."), sys.argv[0]).parent  # As the shell names it, so that a link can be moved.
    folder = here if here.is_dir() and here.samefile(Path(__file__).parent) else Path(__file__).parent
    try:
        command.run(folder, partial(OnnxGuard, threads=options.threads), options)
    except command.CannotServe as error:
        parser.exit(2, f"error: {error}\n")
