"""The data sets, folds and grids that the benchmarks run."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax


class Task(NamedTuple):
    """One cross-validation. `penalty` names the grid's keyword, on jaxml's summed scale."""

    family: str
    x: np.ndarray
    y: np.ndarray
    folds: np.ndarray
    penalty: str
    grid: np.ndarray

    def pairs(self):
        ids = range(self.folds.max() + 1)
        return [(np.flatnonzero(self.folds != k), np.flatnonzero(self.folds == k)) for k in ids]

    @property
    def n_train(self):
        return len(self.y) * (1 - 1 / (self.folds.max() + 1))


class Workload(NamedTuple):
    """A task with its peers, and the speed-ups that jaxml aims for on later and first calls.

    A target holds against the fastest peer, or is given for each.
    """

    make: Callable[[], Task]
    peers: tuple[str, ...]
    target: float | dict[str, float] | None = None
    first_target: float | None = None
    dtype: str = "float32"


def _correlated(rng, n, d, correlation):
    x = rng.normal(size=(n, d))
    for j in range(1, d):
        x[:, j] = correlation * x[:, j - 1] + np.sqrt(1 - correlation**2) * x[:, j]
    return x


def _predictor(rng, x, spread, nonzero, outputs=1):
    coef = np.zeros((x.shape[1], outputs))
    for column in coef.T:
        column[rng.choice(len(coef), nonzero, replace=False)] = rng.normal(size=nonzero)
    z = x @ coef
    return z * spread / z.std(axis=0)


def _l2_task(family, x, y, rng):
    folds = rng.permutation(len(y)) % 10
    return Task(family, x, y, folds, "l2", 0.9 * len(y) * np.logspace(0, -5, 20))


def synthetic(family, n=50_000, d=100, nonzero=None):
    rng = np.random.default_rng(0)
    x = _correlated(rng, n, d, 0.8)
    spread, outputs = 0.5 if family == "poisson" else 2, 5 if family == "softmax" else 1
    z = _predictor(rng, x, spread, nonzero or d // 5, outputs)
    if family == "softmax":
        y = (rng.random((n, 1)) > softmax(z, axis=1).cumsum(axis=1)).sum(axis=1)
    elif family == "logistic":
        y = (rng.random(n) < expit(z[:, 0])).astype(int)
    else:
        y = rng.poisson(np.exp(z[:, 0])) if family == "poisson" else rng.normal(z[:, 0], 2)
    return _l2_task(family, x, y, rng)


def sparse(family, size, decades, **shape):
    """L1 penalties that fall from the least that zeroes every coefficient."""
    task = synthetic(family, **shape)
    top = 0.9 * np.abs((task.y - task.y.mean()) @ task.x).max()
    return task._replace(penalty="l1", grid=top * np.logspace(0, -decades, size))


def awkward():
    """Skewed, strongly correlated columns whose scales span four decades, and 3% positives."""
    rng = np.random.default_rng(1)
    x = _correlated(rng, 20_000, 50, 0.98)
    x[:, ::3] = np.exp(x[:, ::3])
    x[:, 1::7] = x[:, 1::7] > 2
    z = _predictor(rng, x - x.mean(axis=0), 1.5, 10)[:, 0]
    y = (rng.random(len(z)) < expit(z - 4.5)).astype(int)
    return _l2_task("logistic", (x + 3) * np.logspace(-2, 2, 50), y, rng)


def breast_cancer():
    from sklearn.datasets import load_breast_cancer

    x, y = load_breast_cancer(return_X_y=True)
    return _l2_task("logistic", (x - x.mean(axis=0)) / x.std(axis=0), y, np.random.default_rng(0))


def digits(rates=(1e-3, 3e-3, 1e-2, 3e-2)):
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    folds = np.random.default_rng(0).permutation(len(y)) % 5
    return Task("network", x / 16, y, folds, "learning_rate", np.array(rates))


_SKLEARN = ("scikit-learn lbfgs", "scikit-learn newton-cholesky")
_LOGISTIC = (*_SKLEARN, "glum", "glmnet")
_LASSO = ("scikit-learn LassoCV", "glmnet")

WORKLOADS = {
    "logistic": Workload(lambda: synthetic("logistic"), _LOGISTIC, 15, 2.5),
    "logistic-float64": Workload(lambda: synthetic("logistic"), _LOGISTIC, 7, dtype="float64"),
    "ridge": Workload(lambda: synthetic("linear"), ("cvmatrix", "glmnet"), 1.5),
    "softmax": Workload(lambda: synthetic("softmax", 20_000, 50), _SKLEARN, 5),
    "poisson": Workload(lambda: synthetic("poisson"), ("glum", "glmnet"), 10),
    "small": Workload(breast_cancer, _SKLEARN, 10, 0.25),
    "lasso": Workload(lambda: sparse("linear", 100, 3), _LASSO, 3),
    "lasso-logistic": Workload(lambda: sparse("logistic", 20, 3), ("glum", "glmnet"), 8),
    "wide": Workload(lambda: sparse("linear", 50, 2, n=500, d=5_000, nonzero=20), _LASSO, 1),
    "network": Workload(
        digits, ("scikit-learn MLP", "plain vmap MLP"), {"scikit-learn MLP": 5, "plain vmap MLP": 2}
    ),
    "awkward": Workload(awkward, ("scikit-learn newton-cholesky", "glum")),
    "plain-vmap": Workload(lambda: synthetic("logistic", 5_000), ("plain vmap",)),
}

# These fill an accelerator, and run only there or when named.
LARGE = {
    "logistic-large": Workload(lambda: synthetic("logistic", 1_000_000, 200), ()),
    "ridge-large": Workload(lambda: synthetic("linear", 1_000_000, 500), ("cvmatrix",)),
    "network-large": Workload(lambda: digits(np.geomspace(1e-3, 3e-2, 67)), ("plain vmap MLP",)),
}
