"""Gives several commands in one process, so that DDP's ranks start once for all: `python -m tests.ranks FILE`."""

import json
import sys
from pathlib import Path

from lightning_ood.cli import main

if __name__ == "__main__":
    sys.exit(any(main(args) for args in json.loads(Path(sys.argv[1]).read_text())))
