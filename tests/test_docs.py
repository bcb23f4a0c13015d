"""Everything that the manual, the docstrings and the examples show must run as it stands."""

import doctest
import importlib
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import xpmetrics as xm

ROOT = Path(__file__).parent.parent
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p for p in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")] if SNIPPET.search(p.read_text("utf-8"))
]


def run_script(path, folder):
    """In a process of its own, since a script may register metrics or start a process group."""
    done = subprocess.run([sys.executable, path], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_snippets_of_a_page_run_in_order(page, tmp_path):
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(SNIPPET.findall(page.read_text("utf-8"))), "utf-8")
    run_script(script, tmp_path)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path):
    assert run_script(example, tmp_path) or any(tmp_path.iterdir())


def test_the_readme_shows_what_its_example_prints(tmp_path):
    printed = run_script(ROOT / "examples" / "score_a_model.py", tmp_path)
    assert printed in (ROOT / "README.md").read_text("utf-8")


def test_docstring_examples():
    names = [
        m.name
        for m in pkgutil.walk_packages(xm.__path__, "xpmetrics.")
        if not m.name.endswith("cupy")
    ]
    results = [
        doctest.testmod(importlib.import_module(name), extraglobs={"xm": xm}) for name in names
    ]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 60


def test_the_catalogue_page_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "catalogue.py"))
    assert generator["PAGE"].read_text("utf-8") == generator["render"](), "run docs/catalogue.py"
