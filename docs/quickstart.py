"""The README's example: a tuned logistic regression on the breast cancer data."""

import jax
import numpy as np
from sklearn.datasets import load_breast_cancer

import jaxml as jm
from jaxml import metrics, models, plot

x, target = load_breast_cancer(return_X_y=True, as_frame=True)  # pandas or Polars
y = target.map({0: "malignant", 1: "benign"})
folds = jm.kfold(jax.random.key(0), len(y), 10, stratify=y)
grid = {"l2": np.logspace(-2, 2, 20)}

# 200 fits, each standardised on its own training rows
cv = jm.cross_validate(models.logistic, x, y, folds, grid=grid, metrics=[metrics.accuracy])
print(cv)
plot.curve(cv).figure.savefig("curve.png")

best = jm.fit(models.logistic(**cv.best), x, y)  # models.softmax for more classes
print(best.to_frame())
print(jm.classify(best, x[:3]), jm.predict(best, x[:3]))

errors = jm.laplace(best, x, y)  # posterior intervals, with the penalty as the prior
plot.coefficients(errors, x=x, sort=True).figure.savefig("coefficients.png")
