"""Fit a ridge regression to the diabetes data that ships with scikit-learn, and score it."""

from sklearn.datasets import load_diabetes
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import train_test_split

import xpmetrics as xm

features, progression = load_diabetes(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(features, progression, random_state=0)
predicted = RidgeCV().fit(x_train, y_train).predict(x_test)

print(xm.evaluate(y_test, predicted))
print(f"adjusted R2: {xm.adjusted_r2_score(y_test, predicted, n_features=features.shape[1]):.4f}")
