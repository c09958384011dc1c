"""`python -m lightning_ood`."""

import sys

from lightning_ood.cli import main

if __name__ == "__main__":
    sys.exit(main())
