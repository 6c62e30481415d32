"""Where a fold's training rows leave several optima, its held-out rows choose none of them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxml as jm
from jaxml import models, penalties

N = 120
FOLDS = np.arange(N) % 3
TRAINS = FOLDS > 0

OPTIONS = {
    "lasso": lambda s: {"l1": s},
    "raw lasso": lambda s: {"l1": s, "standardize": False},
    "positive": lambda s: {"l1": s - 1, "penalty": penalties.bounds(0)},
    "box": lambda s: {"penalty": penalties.bounds(-0.3 * s, 0.3 * s)},
    "group": lambda s: {"penalty": penalties.group(s)},
    "faint ridge": lambda s: {"l2": 1e-9 * s},
    "faint elastic net": lambda s: {"l2": 1e-10, "l1": s},
}


def collinear_in_training(kind, seed):
    """A table, and a signal in it."""
    rng = np.random.default_rng(seed)
    if kind == "nested":
        town = rng.integers(0, 4 + seed, N)
        region = np.where(TRAINS, town // 2 % 2, rng.integers(0, 2, N))
        table = pd.DataFrame({"u": rng.normal(size=N), "town": town, "region": region})
        return table.astype({"town": "category", "region": "category"}), town / 3 - 0.5
    x = rng.normal(size=(N, 5))
    x[TRAINS, 1] = (-2) ** seed * x[TRAINS, 0]
    x[TRAINS, 4] = x[TRAINS, 2] + x[TRAINS, 3]
    return pd.DataFrame(x + 3), (x[:, 0] - x[:, 2] / 2 + x[:, 3]) / 3


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("kind", ["nested", "sums"])
@pytest.mark.parametrize("make", [models.linear, models.logistic])
def test_a_fold_equals_the_lone_fit_on_its_rows(make, kind, options):
    def model(s):
        return make(**OPTIONS[options](s))

    for seed in range(3):
        x, signal = collinear_in_training(kind, seed)
        y = signal + np.random.default_rng(9).logistic(size=N)
        y = y if make is models.linear else y > 0
        cv = jm.cross_validate(model, x, y, FOLDS, grid={"s": [4.0, 2.0, 1.0]}, keep=("fits",))
        lone = jm.fit(model(1.0), x[TRAINS], y[TRAINS])
        assert_allclose(cv.fits[2, 0].params.coef, lone.params.coef, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_tie_that_a_bound_blocks_has_the_least_norm(namespace, dtype):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(N, 3))
    x[TRAINS, 2] = x[TRAINS, 0] - x[TRAINS, 1]
    y = 2 * x[:, 0] + x[:, 1] / 4 + rng.normal(size=N) / 10
    own, scale = x[TRAINS] - x[TRAINS].mean(axis=0), x[TRAINS].std(axis=0)
    fitted = np.linalg.lstsq(own[:, :2], y[TRAINS])[0]
    same = optimize.LinearConstraint([[1, 0, 1], [0, 1, -1]], fitted, fitted)
    wanted = optimize.minimize(
        lambda coef: ((coef * scale) ** 2).sum(), [1, 1, 1], bounds=[(0, 1.4)] * 3, constraints=same
    ).x
    assert np.isclose(wanted[0], 1.4)

    model = models.linear(penalty=penalties.bounds(0, 1.4))
    cv = jm.cross_validate(model, x.astype(dtype), y.astype(dtype), FOLDS, keep=("fits",))
    assert_allclose(cv.fits[0].params.coef, wanted, atol=2e-3 if dtype == "float32" else 1e-6)
