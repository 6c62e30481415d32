"""A lasso whose Gram matrix is all rounding, but for one huge row."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import jaxml as jm
from jaxml import models


def simulate(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(60, 6))
    return x, x @ (rng.normal(size=6) * [1, 1, 1, 0, 0, 1]) + rng.normal(size=60)


def in_the_limit(x, y, l1, l2):
    """The first row makes the coefficients of its huge columns sum to 0, and counts no further."""

    def cost(v):
        coef = v[:6] - v[6:12]
        squares = np.sum((x[1:] @ coef + v[12] - y[1:]) ** 2) + l2 * coef @ coef
        return squares / 2 + l1 * v[:12].sum()

    sums = {"type": "eq", "fun": lambda v: v[:5].sum() - v[6:11].sum()}
    bounds = [(0, None)] * 12 + [(None, None)]
    v = minimize(cost, np.zeros(13), bounds=bounds, constraints=sums, tol=1e-12).x
    return v[:6] - v[6:12]


@pytest.mark.parametrize(("dtype", "size"), [(float, 1e7), (float, 1e9), ("f4", 1e4), ("f4", 1e6)])
@pytest.mark.parametrize(("seed", "l1", "l2"), [(0, 1.0, 0.0), (1, 15.0, 0.0), (2, 5.0, 3.0)])
def test_the_other_rows_still_count(dtype, size, seed, l1, l2):
    (x, y), folds = simulate(seed), np.arange(60) % 3
    x[0, :5] = size
    model = models.linear(l2, l1, standardize=False)
    fit = jm.cross_validate(model, x.astype(dtype), y, folds, keep="fits").fits[1]
    expected = in_the_limit(x[folds != 1], y[folds != 1], l1, l2)
    assert fit.converged
    assert_allclose(fit.params.coef, expected, atol=2e-3)
    assert ((fit.params.coef == 0) == (abs(expected) < 1e-6)).all()


def test_under_jit_it_stalls():
    x, y = simulate(0)
    x[0] = 1e6
    model = models.linear(l1=1.0, standardize=False)
    assert jax.jit(lambda x: jm.fit(model, x, y).status)(np.float32(x)) == jm.Status.STALLED


@pytest.mark.parametrize(("dtype", "size"), [(float, 1e8), ("f4", 1e5)])
@pytest.mark.parametrize("share", [0.5, 1e-2, 1e-4, 1e-6, 1e-9, 1e-12, 1e-15])
def test_a_huge_target_is_fitted_by_its_rows_largest_column(dtype, size, share):
    x = simulate(0)[0][:, :4]
    x[0] = size * np.array([1, 2, -1, 0.5])
    x, y = x.astype(dtype), x @ [1, 2, 0, -1]
    centred = np.float64(x) - x.mean(axis=0, dtype=float)
    l1 = share * (slope := centred[:, 1] @ y)
    fit = jm.fit(models.linear(l1=l1, standardize=False), x, y)
    alone = (slope - l1) / (centred[:, 1] @ centred[:, 1])
    bound = np.sum((y - y.mean() - alone * centred[:, 1]) ** 2) / 2 + l1 * alone
    assert fit.converged and fit.objective <= bound * (1 + 1e-3)


@pytest.mark.parametrize("share", [0.5, 1e-2, 1e-6])
def test_a_huge_row_decides_a_standardised_lasso(share):
    x = simulate(0)[0][:, :4]
    x[0] = 1e8 * np.array([1, 2, -1, 0.5])
    y = x @ [1, 2, 0, -1]
    slope = len(y) * y.std()  # Every standardised column is that row's indicator.
    fit = jm.fit(models.linear(l1=share * slope), x, y)
    assert fit.converged
    assert_allclose(fit.objective, slope**2 / len(y) * share * (1 - share / 2), 1e-4)
