"""The docs' examples are real, and their links lead somewhere."""

import re

import pytest
import yaml

from lightning_ood.scoring.presets import PRESETS
from lightning_ood.scoring.specs import resolve
from tests.tiny import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_python_runs(capsys):
    [code] = blocks("README.md", "python")
    exec(code, {})
    assert float(capsys.readouterr().out) > 0.9


def test_the_worked_examples_are_those_that_the_tests_run():
    classes = [code for code in blocks("docs/extending.md", "python") if code.startswith("class ")]
    assert len(classes) == 3
    assert all(code in (ROOT / "docs/examples/my_ood.py").read_text() for code in classes)
    assert all(part in (ROOT / "docs/examples/mine.yaml").read_text() for part in blocks("docs/extending.md", "yaml"))


def test_the_detectors_on_their_page_exist():
    [config] = blocks("docs/detectors.md", "yaml")
    assert list(resolve(yaml.safe_load(config)["ood"]["detectors"])) == ["gnome", "md_unshrunk", "mostly_pre"]
    page = (ROOT / "docs/detectors.md").read_text()
    assert all(f"`{re.sub(r'[a-z_]+_avg$', 'P', name)}`" in page for name in PRESETS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
