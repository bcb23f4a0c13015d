"""A user's program, run and type-checked against an installed package: `user_script.py ENGINE`."""

import functools
import math
import sys

import numpy as np

import xpmetrics as xm

y, p = np.array([3, -0.5, 2, 7]), np.array([2.5, 0, 2, 8])
assert xm.engine_for(y, p) == sys.argv[1]
assert math.isclose(xm.explained_variance_score(y, p, axis=0), 0.9571734475374732)
assert math.isclose(xm.RegressionMetric(y, p).MAE(), 0.5)

scores: xm.Scores = xm.evaluate(y, p, {"q90": functools.partial(xm.mean_pinball_loss, alpha=0.9)})
assert math.isclose(scores.to_python()["q90"], 0.15)

running = xm.Accumulator(["mse", "medae"])
running.update(y, p, sample_weight=[1, 1, 1, 1])
assert running.compute().to_python() == {"mse": 0.375, "medae": 0.5}
