"""Ranks 108 models of diabetes progression in one call, then compares the best two.

The data ship with scikit-learn. Scoring runs on a GPU if CuPy finds one.
"""

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

import xpmetrics as xm


def array_library():
    try:
        import cupy
    except ImportError:
        return np
    return cupy if cupy.is_available() else np


candidates = {
    **{f"ridge alpha={a:.2g}": Ridge(a) for a in np.geomspace(1e-3, 10, 30)},
    **{f"neighbours k={k}": KNeighborsRegressor(k) for k in range(1, 41)},
    **{f"tree depth={d}": DecisionTreeRegressor(max_depth=d, random_state=0) for d in range(1, 9)},
    **{
        f"kernel alpha={a} gamma={g}": KernelRidge(a, kernel="rbf", gamma=g)
        for a in (0.01, 0.03, 0.1, 0.3, 1)
        for g in (0.1, 0.3, 1, 3, 10, 30)
    },
}
names, xp = list(candidates), array_library()

features, target = load_diabetes(return_X_y=True)
x_train, x_held, y_train, y_held = train_test_split(features, target, test_size=0.5, random_state=0)
fitted = (model.fit(x_train, y_train) for model in candidates.values())
predictions = xp.asarray(np.stack([model.predict(x_held) for model in fitted]))  # (models, samples)
y = xp.asarray(y_held)

# The rows that pick the winners flatter them, so the comparison gets rows of its own.
ranking, testing = slice(None, None, 2), slice(1, None, 2)
scores = xm.evaluate(y[ranking], predictions[:, ranking], ["r2", "mae", "bias"], axis=-1)
order, table = xp.argsort(-scores["r2"]).tolist(), scores.to_python()

print(f"The best of {len(names)} models, scored with {xp.__name__}:")
print(f"{'':32}" + "".join(f"{metric:>8}" for metric in table))
for index in order[:5]:
    print(f"{names[index]:32}" + "".join(f"{column[index]:8.3f}" for column in table.values()))

first, second = order[:2]
print(f"\n{names[first]} less {names[second]}, on other rows:")
rivals = predictions[first, testing], predictions[second, testing]
print(xm.compare(["r2", "mae"], y[testing], *rivals, rng=0))
