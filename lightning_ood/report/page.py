"""Writing a report as one HTML file that loads no other file and runs no script."""

import logging
import shlex
from base64 import b64encode
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lightning_ood import __version__
from lightning_ood.files import write_text
from lightning_ood.report.document import Picture, Report, Share, cell_text
from lightning_ood.report.drawing import rendered
from lightning_ood.report.record import FinishedRun
from lightning_ood.report.text import shown
from lightning_ood.runs.directory import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReportSettings:
    """The `report` section of a config, which says how a run shows its results.

    Args:
        enabled: Write `report.html`, and send its tables and pictures to wandb.
        upload_texts: Let wandb's tables and pictures hold texts, class names and the values of the report column.
    """

    enabled: bool = True
    upload_texts: bool = False


def write_page(report: Report, path: Path) -> None:
    loader = PackageLoader(__package__, ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.tests["picture"] = lambda part: isinstance(part, Picture)
    environment.tests["share"] = lambda cell: isinstance(cell, Share)
    environment.filters |= {
        "svg": lambda figure: b64encode(rendered(figure, "svg")).decode(),
        "cell": cell_text,
        "shown": lambda text: shown(text, len(text)),
    }
    write_text(path, environment.get_template("page.html").render(report=report, version=__version__))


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


def rewrite_results(run: Run, results: Mapping[str, Any], build: Callable[[FinishedRun], Report]) -> None:
    """Replace a finished run's results, and its report if it has one."""
    if run.report.is_file():
        write_own_report(run, results, build)
    run.write_results(results)
