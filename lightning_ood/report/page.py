"""A report as one HTML file that loads nothing and runs nothing."""

import logging
import shlex
from base64 import b64encode
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lightning_ood import __version__
from lightning_ood.files import write_text
from lightning_ood.report.document import Picture, Report, Share, cell_text
from lightning_ood.report.drawing import rendered
from lightning_ood.report.record import FinishedRun
from lightning_ood.report.words import shown
from lightning_ood.runs.directory import Run


def write_page(report: Report, path: Path) -> None:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests |= {
        "picture": lambda part: isinstance(part, Picture),
        "share": lambda cell: isinstance(cell, Share),
    }
    environment.filters |= {
        "svg": lambda figure: b64encode(rendered(figure, "svg")).decode(),
        "cell": cell_text,
        "shown": lambda text: shown(text, len(text)),
    }
    write_text(path, environment.get_template("page.html").render(report=report, version=__version__))


log = logging.getLogger(__name__)


def write_own_report(run: Run, results: Mapping[str, Any], build: Callable[[FinishedRun], Report]) -> Report | None:
    """Write a run's `report.html`, as `build` makes it. A failure is only logged, so that the run keeps its results."""
    try:
        report = build(FinishedRun(run, results))
        write_page(report, run.report)
    except Exception as error:
        retry = shlex.join(["lightning", "report", str(run.path)])
        log.warning("The report was not written (%s: %s). Try again with: %s", type(error).__name__, error, retry)
        return None
    return report
