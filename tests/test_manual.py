"""The manual's examples run and print what it shows, and its links lead somewhere."""

import contextlib
import io
import re
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from typer.testing import CliRunner

from jaxlogreg.cli.main import app
from tests.cases import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks_of(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(language, code, names):
    """Return what a block prints. A config that names itself in its first line is written to that file."""
    printed = io.StringIO()
    if language == "python":
        with contextlib.redirect_stdout(printed):
            exec(code, names)
    elif language == "sh":
        for line in code.splitlines():
            result = CliRunner().invoke(app, shlex.split(line)[1:])
            assert result.exit_code == 0, result.output
            printed.write(result.stdout)
    elif language == "toml" and (named := re.match(r"# (\S+\.toml)\n", code)):
        Path(named[1]).write_text(code)
    return printed.getvalue()


def words(text):
    """The words of some output, without the name of the device."""
    return re.sub(r"(steps|Ran) on [^;.]+", "", text).split()


@pytest.mark.filterwarnings("ignore:.*DIVERGED")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_the_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, printed = {}, ""
    for language, code in blocks_of(page):
        if language == "text":
            assert words(code) == words(printed) != []
        printed = run(language, code, names)
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)\s]+)\)", prose)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path
