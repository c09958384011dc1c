"""A report as one HTML file that loads nothing and runs nothing."""

from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from lightning_ood import __version__
from lightning_ood.files import write_text
from lightning_ood.report.document import Picture, Report, Share, cell_text
from lightning_ood.report.drawing import rendered
from lightning_ood.report.words import shown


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
