"""What a fresh process pays before its first scores."""

import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import xpmetrics as xm
from benchmarks.targets.rows import faster, under
from benchmarks.timing import Outcome, agree

FIRST_CALLS = """
import time
import numpy
y = numpy.arange(1000.0)
{move_to_device}
start = time.perf_counter()
import xpmetrics as xm
imported = time.perf_counter()
float(xm.explained_variance_score(y, y + 1))
called = time.perf_counter()
float(xm.pearson_correlation(y, y + 1))
print([imported - start, called - imported, time.perf_counter() - called])
"""
TO_GPU = "import torch; y = torch.as_tensor(y, device='cuda'); float((y + 1).sum())"

# scikit-learn has seventeen regression metrics, so other parameters make up the twenty.
TWENTY = """
import numpy
import {module} as metrics
rng = numpy.random.default_rng(0)
y = rng.uniform(0.5, 2.5, 1000)
p = y * rng.uniform(0.8, 1.3, 1000)
names = '''explained_variance_score r2_score mean_absolute_error mean_squared_error
    root_mean_squared_error max_error median_absolute_error mean_squared_log_error
    root_mean_squared_log_error mean_absolute_percentage_error mean_pinball_loss
    mean_tweedie_deviance mean_poisson_deviance mean_gamma_deviance d2_tweedie_score
    d2_pinball_score d2_absolute_error_score'''.split()
scores = [getattr(metrics, name)(y, p) for name in names] + [
    metrics.mean_tweedie_deviance(y, p, power=1.5),
    metrics.d2_tweedie_score(y, p, power=1),
    metrics.d2_tweedie_score(y, p, power=2),
]
print([float(score) for score in scores])
"""


def fresh_process(script, cache=""):
    """What the script prints, and the seconds that the whole process took."""
    start = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"XPMETRICS_CACHE_DIR": cache}
    )
    return json.loads(output), time.perf_counter() - start


def startup(run):
    """Fresh processes. The kernel cache is off unless a row says otherwise."""
    compileall.compile_dir(Path(xm.__file__).parent, quiet=2)  # as an installer does
    repeats = range(1 if run.quick else 3)
    script = FIRST_CALLS.format(move_to_device=TO_GPU * run.on_gpu)
    imported, first, further = map(
        min, zip(*(fresh_process(script)[0] for _ in repeats), strict=True)
    )
    yield under("import, after NumPy's", imported, 0.05)
    yield under("first call", first, 0.5)
    if run.on_gpu:
        return
    yield under("a further plan", further, 0.1)

    ours, theirs = (TWENTY.format(module=module) for module in ("xpmetrics", "sklearn.metrics"))
    runs = []
    for _ in repeats:
        with tempfile.TemporaryDirectory() as cache:
            runs.append([fresh_process(script, cache) for script in (ours, ours, theirs)])
    cold, warm, (expected, seconds) = (
        min(each, key=lambda result: result[1]) for each in zip(*runs, strict=True)
    )
    for state, (scores, best) in {"cold": cold, "warm": warm}.items():
        same = all(agree(a, b, 1e-9) for a, b in zip(scores, expected, strict=True))
        outcome = Outcome(best, [{"scikit-learn": seconds} if same else {}], {}, None)
        yield faster(f"twenty metrics on 1,000 rows, {state} cache", outcome, 1)
