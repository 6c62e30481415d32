"""The README's example: 200 logistic regressions on the breast cancer data."""

import jax
import numpy as np
from sklearn.datasets import load_breast_cancer

import jaxml as jm
from jaxml import metrics, models

x, y = load_breast_cancer(return_X_y=True)
folds = jm.kfold(jax.random.key(0), len(y), 10, stratify=y)
grid = {"l2": np.logspace(-2, 2, 20)}

# 200 fits, each standardised on its own training rows
cv = jm.cross_validate(models.logistic, x, y, folds, grid=grid, metrics=[metrics.accuracy])
print(cv)

best = jm.fit(models.logistic(**cv.best), x, y)
print(jm.predict(best, x[:3]))
