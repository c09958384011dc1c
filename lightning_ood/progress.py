"""Progress bars that suit a terminal and a log file."""

import sys
from typing import Any

from tqdm.auto import tqdm


def progress(label: str, unit: str, total: int | None = None) -> tqdm:
    """A bar that shows once the work has lasted a while, and never without a `label`."""
    # A log file keeps every update, and cannot show one bar below another.
    terminal = sys.stderr is not None and sys.stderr.isatty()
    style: dict[str, Any] = {"leave": None, "delay": 1} if terminal else {"position": 0, "mininterval": 10, "delay": 10}
    return tqdm(total=total, desc=label, disable=not label, unit=f" {unit}", unit_scale=True, **style)
