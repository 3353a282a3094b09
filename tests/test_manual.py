"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer

from ivyolo.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pages
def test_examples(page, scenes, trained, tmp_path, monkeypatch):
    """They start from what the demo leaves. A command on other files is only parsed."""
    if page.stem == "deployment":
        pytest.importorskip("onnxruntime")
    shutil.copytree(scenes.parent, tmp_path / "runs/demo/data")
    shutil.copytree(trained.best.parent, tmp_path / "runs/demo/run")
    monkeypatch.chdir(tmp_path)
    for code in blocks(page, "python"):
        exec(code, {})
    commands = typer.main.get_command(app).commands
    for line in re.findall(r"\bivyolo (.*)", "".join(blocks(page, "sh"))):
        name, *arguments = shlex.split(line, comments=True)
        context = commands[name].make_context(name, arguments)
        if "runs/demo" in line:
            commands[name].invoke(context)


@pages
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", page.read_text()):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
