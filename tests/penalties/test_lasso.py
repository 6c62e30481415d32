"""Lasso and elastic net, against scikit-learn and their optimality conditions."""

import numpy as np
import pytest
from datasets import FOLDS, N, simulate
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import ElasticNet, LogisticRegression

import jaxml as jm
from jaxml import models


def violation(fit, x, y, l1, l2, weight):
    """The worst breach of the optimality conditions, on standardised columns."""
    scale = np.sqrt(np.cov(x.T, aweights=weight, ddof=0).diagonal())[:, None]
    mean = jm.predict(fit, x).reshape(len(x), -1)
    target = y[:, None] == np.arange(3) if mean.shape[1] == 3 else y.reshape(len(x), -1)
    residual = weight[:, None] * (mean - target)
    coef = fit.params.coef.reshape(len(scale), -1) * scale
    slope = x.T @ residual / scale + l2 * coef
    breach = np.where(coef == 0, np.abs(slope) - l1, np.abs(slope + l1 * np.sign(coef)))
    return max(breach.max(), np.abs(residual.sum(0)).max())


@pytest.mark.parametrize("family", ["linear", "logistic", "softmax", "poisson"])
def test_every_fold_is_optimal(family):
    make, zeros = getattr(models, family), 0
    for seed in range(4):
        x, y = simulate(family, seed)
        x[:, 3] = [x[:, 3], x[:, 2] + 1e-4 * x[:, 3], x[:, 0] - x[:, 1], x[:, 3]][seed]
        weight = np.random.default_rng(seed).uniform(0.5, 2, N)
        grid = {"l1": jm.l1_grid(make, x, y, 4, weight=weight)[::-1], "l2": [0, 3]}
        cv = jm.cross_validate(make, x, y, FOLDS, grid=grid, weight=weight, keep="fits")
        assert cv.fits.converged.all()
        for i, j, fold in np.ndindex(4, 2, 2):
            rows = weight * (fold != FOLDS)
            assert violation(cv.fits[i, j, fold], x, y, grid["l1"][i], grid["l2"][j], rows) < 1e-6
        zeros += np.sum(cv.fits.params.coef == 0)
    assert zeros > 100


@pytest.mark.parametrize("shape", [(N, 4), (30, 400)])
def test_lasso_and_elastic_net_equal_scikit_learn(shape):
    x, y = simulate("linear", 1, *shape)
    x, n = x / x.std(0) * np.linspace(1, 2, shape[1]), len(y)
    # The last pair keeps more columns than fit in a working set.
    for l1, l2 in (8, 0), (0.5, 0), (2, 5), (0.02, 50):
        fit = jm.fit(models.linear(l2, l1, standardize=False), x, y)
        expected = ElasticNet(
            (l1 + l2) / n, l1_ratio=l1 / (l1 + l2), tol=1e-14, max_iter=10**6
        ).fit(x, y)
        assert_allclose(fit.params.coef, expected.coef_, atol=1e-8)
        assert_array_equal(fit.params.coef == 0, expected.coef_ == 0)


def test_sparse_logistic_regression_equals_scikit_learn_in_both_widths():
    x, y = simulate("logistic")
    peer = LogisticRegression(C=1 / 5, l1_ratio=0.8, solver="saga", tol=1e-12, max_iter=10**5)
    expected = peer.fit((x - x.mean(0)) / x.std(0), y).coef_[0]
    for dtype, tol in (np.float64, 1e-8), (np.float32, 1e-4):
        fit = jm.fit(models.logistic(l2=1, l1=4), x.astype(dtype), y)
        assert_allclose(fit.params.coef * x.std(0), expected, atol=tol)


def test_the_path_starts_where_the_first_column_enters():
    x, y = simulate("logistic")
    top = jm.l1_grid(models.logistic, x, y)[0]
    path = jm.coefficient_path(models.logistic, x, y, grid={"l1": [top, 0.999 * top, 0]})
    assert (path.coef != 0).sum(axis=1).tolist() == [0, 1, 4]
    assert_allclose(path.coef[2], jm.fit(models.logistic(), x, y).params.coef)
    assert "columns used" in repr(path)


def test_an_unpenalised_column_can_still_separate():
    x, y = simulate("logistic")
    x[:, 3] = y * (np.arange(N) < 20)
    with pytest.warns(jm.FitWarning, match="no finite optimum"):
        jm.fit(models.logistic(l1=[1, 1, 1, 0]), x, y)
