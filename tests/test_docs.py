"""Runs every example in the docs, from a folder that has the fixtures."""

import doctest
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import polars_calib as calib

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(kind, text):
    if kind == "console":
        return re.findall(r"^\$ (.*)", text, re.M)
    return re.findall(r"\.venv/bin/(polars-calib [^&\n]*)", text)  # the install before it is CI's to test


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    (tmp_path / "fixtures").symlink_to(ROOT / "fixtures")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    names = {}
    for kind, text in blocks(page):
        if kind == "python":
            exec(text, names)
        elif kind == "pycon":
            test = doctest.DocTestParser().get_doctest(text, names, page.name, None, 0)
            assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, clear_globs=False).failed == 0
            names = test.globs
        for command in commands(kind, text):
            assert subprocess.run(command, shell=True).returncode == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower(), anchor


@pytest.mark.parametrize("owner", [calib.Calib(pl.DataFrame()), pl.col("p").calib])
def test_the_api_page_lists_every_method_with_its_arguments(owner):
    page = (ROOT / "docs/api.md").read_text().replace("*, ", "")
    for name in (name for name in dir(owner) if not name.startswith("_")):
        assert f"`{name}({', '.join(inspect.signature(getattr(owner, name)).parameters)})`" in page
