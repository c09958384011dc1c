"""Gives several commands in one process, so that DDP's ranks start once for all: `python -m tests.ranks FILE`."""

import atexit
import json
import sys
from pathlib import Path

from lightning_ood.cli import main


def name_threads():
    print("Threads at the end:", *(path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")))


if __name__ == "__main__":
    atexit.register(name_threads)  # The first to be registered runs last.
    sys.exit(any(main(args) for args in json.loads(Path(sys.argv[1]).read_text())))
