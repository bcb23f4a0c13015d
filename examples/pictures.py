"""Draws the four pictures of xpmetrics.plot: python examples/pictures.py [file.png]"""

import sys

import numpy as np
from matplotlib.figure import Figure

import xpmetrics as xm
from xpmetrics import plot

rng = np.random.default_rng(0)
signal = rng.gamma(6, 1, 1_000_000)
y = signal + rng.normal(0, 0.12 * signal)
models = {
    "faithful": signal + rng.normal(0, 0.4, y.size),
    "saturating": 14 * np.tanh(signal / 13) + rng.normal(0, 0.4, y.size),
    "timid": 3 + signal / 2,
    "noisy": signal + rng.normal(0, 1.5, y.size),
    "eager": 1.3 * signal - 1.8,
}

figure = Figure(figsize=(10, 7.5), layout="constrained")
fit, errors, taylor, scores = (part.add_subplot() for part in figure.subfigures(2, 2).flat)
plot.predicted_vs_true(y, models["saturating"], ax=fit).set_title("predicted_vs_true")
plot.residuals(y, models["saturating"], ax=errors).set_title("residuals")
plot.taylor_diagram(y, models, ax=taylor).set_title("taylor_diagram")
results = {name: xm.bootstrap("r2", y[:300], p[:300], rng=0) for name, p in models.items()}
plot.intervals(results, ax=scores).set_title("intervals")

path = sys.argv[1] if len(sys.argv) > 1 else "pictures.png"
figure.savefig(path, dpi=90)
print(f"Wrote {path}")
