"""Tweedie's family, against scikit-learn."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import TweedieRegressor
from sklearn.metrics import mean_tweedie_deviance

import jaxml as jm
from jaxml import families, models

_rng = np.random.default_rng(0)
X, FOLDS = _rng.normal(size=(300, 3)), np.arange(300) % 3
CLAIMS = _rng.gamma(2 * _rng.poisson(np.exp(X @ [0.5, -0.3, 0])), 400)
AMOUNTS = _rng.gamma(4, 50 * np.exp(X @ [0.5, -0.3, 0]))


def model(power, l2=0.0, l1=None):
    return models.glm(families.tweedie(power), l2=l2, l1=l1, standardize=False)


@pytest.mark.parametrize(("power", "y"), [(1, CLAIMS), (1.5, CLAIMS), (2, AMOUNTS), (2.7, AMOUNTS)])
def test_each_folds_loss(power, y, namespace):
    cv = jm.cross_validate(lambda l2: model(power, l2), X, y, FOLDS, grid={"l2": [0.1, 30]})
    for (place, fold), loss in np.ndenumerate(cv.scores["loss"]):
        train, alpha = fold != FOLDS, cv.grid["l2"][place] / 200
        theirs = TweedieRegressor(power=power, alpha=alpha, tol=1e-12, max_iter=999).fit(
            X[train], y[train]
        )
        expected = mean_tweedie_deviance(y[~train], theirs.predict(X[~train]), power=power) / 2
        assert_allclose(loss, expected, 1e-5)


@pytest.mark.parametrize(("power", "y"), [(1.5, CLAIMS), (3, AMOUNTS)])
def test_the_lasso_meets_its_conditions(power, y):
    cv = jm.cross_validate(lambda l1: model(power, l1=l1), X, y, FOLDS, grid={"l1": "auto"})
    l1 = cv.grid["l1"][10]
    fit = jm.fit(model(power, l1=l1), X, y)
    mean, coef = jm.predict(fit, X), fit.params.coef
    slope = X.T @ ((mean - y) * mean ** (1 - power))
    assert coef[2] == 0 and abs(slope[2]) < l1 and not cv.status.any()
    assert_allclose(slope[:2], -l1 * np.sign(coef[:2]), 1e-5)


def test_derivatives_in_the_power_and_in_a_target_of_zero():
    zero = np.arange(300) == np.argmin(CLAIMS)

    def coef(change):
        return jm.fit(model(1 + change[0]), X, CLAIMS + change[1] * zero).params.coef

    with jax.enable_x64(True):
        for start in np.array([0.0, 0]), np.array([0.5, 0]):
            steps = np.diag([1e-6, 1e-2])
            expected = [(coef(start + step) - coef(start)) / step.sum() for step in steps]
            assert_allclose(jax.jacfwd(coef)(start).T, expected, 1e-3)


def test_what_is_outside_its_support_is_named():
    with pytest.raises(ValueError, match="positive for a power of 2"):
        jm.fit(model(2), X, CLAIMS)
    with pytest.raises(ValueError, match="from 1 to 3"):
        families.tweedie(0.5)
    with pytest.raises(ValueError, match="scale must be a number"):
        jm.log_posterior(model(1.5), X, CLAIMS)
    with pytest.warns(jm.FitWarning, match="no finite optimum"):
        jm.fit(model(1.5), X, 0 * CLAIMS)
    with pytest.raises(ValueError, match="changes the loss"):
        _ = jm.cross_validate(model, X, CLAIMS, FOLDS, grid={"power": [1.2, 1.8]}).best


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("power", [1, 1.1, 1.5, 1.95])
def test_a_level_with_no_claims_has_no_optimum(power, dtype):
    rare = (CLAIMS == 0) & (np.arange(300) < 20)
    with pytest.warns(jm.FitWarning, match="no finite optimum"):
        jm.fit(model(power), np.c_[X, rare].astype(dtype), CLAIMS)
