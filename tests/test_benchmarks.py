"""The benchmarks run, compare like with like, and cover what they claim. No time is asserted."""

import importlib
import itertools
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from references import BY_KEY, make_data

ROOT = Path(__file__).parents[1]


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_target_gets_a_verdict():
    output = python("-m", "benchmarks.targets", "--quick")
    assert "not compared" not in output
    for section in output.split("\n## ")[1:]:
        rows = [line for line in section.splitlines() if line.startswith("|")][2:]
        assert rows or (section.startswith("memory") and sys.platform != "linux"), section
        assert all(row.endswith(("| met |", "| **missed** |")) for row in rows), section


def test_wide_compares_every_interface(tmp_path):
    record, chart = tmp_path / "wide.json", tmp_path / "wide.png"
    output = python("-m", "benchmarks.wide", "--quick", "--json", record, "--chart", chart)
    results = json.loads(record.read_text())["results"]
    assert len({result["interface"] for result in results if result["ratio"]}) == 8
    assert "geometric mean" in output
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


@pytest.mark.parametrize("seed", range(3))
def test_a_default_wide_run_has_every_metric(benchmark_module, seed):
    series = benchmark_module("wide.cases").draw_cases(seed, 1e8)
    cases = itertools.islice(series, benchmark_module("wide.__main__").CASES)
    assert {case.rows[0].key for case in cases} == set(BY_KEY)


def test_only_rivals_that_agree_count(benchmark_module):
    timing = benchmark_module("timing")
    rivals = {"wrong": lambda: 1.1, "undefined": lambda: math.nan, "refuses": lambda: 1 / 0}

    def race(rivals, **workarounds):
        return timing.race(lambda: 1.0, [timing.Step(rivals, workarounds)], timing.QUICK)

    assert not race(rivals).counts
    assert set(race(rivals).disagreed) == {"wrong", "undefined"}
    assert race(rivals, loop=lambda: 1.0).rival == "loop"
    assert race(rivals | {"right": lambda: 1.0}, loop=lambda: 1.0).rival == "right"


def test_handwritten_rivals_are_right(benchmark_module):
    """A wrong one would drop out of its race, and flatter us."""
    written = benchmark_module("handwritten")
    for row in (row for row in BY_KEY.values() if row.name in written.EXPRESSIONS):
        data = make_data(22, members=row.members)
        value = written.EXPRESSIONS[row.name](written.Columns(*data), **row.parameters)
        assert row.matches(value, row.exact(*data)), row
