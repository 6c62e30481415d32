"""Derivatives of scores in held-out weights of 0, against differences and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from datasets import simulate
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import metrics, models

N = 30
# The last 14 rows are never trained on, so only scoring decides their influence.
FOLDS = [(np.arange(16), np.arange(16, 24)), (np.arange(2, 16), np.arange(22, 30))]
ZEROS = [17, 18, 23]
WEIGHT = np.where(np.isin(np.arange(N), ZEROS), 0, 1 + np.arange(N) % 3 / 2)
CASES = {
    "linear": [metrics.r2],
    "logistic": [metrics.f1, metrics.roc_auc],
}


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True):
        yield


def differences(function, weight, rows):
    steps = 1e-7 * np.eye(len(weight))[rows]
    return np.stack([(function(weight + step) - function(weight)) / 1e-7 for step in steps], -1)


@pytest.mark.parametrize("family", CASES)
def test_the_slope_at_a_weight_of_zero_is_the_one_sided_one(family):
    (x, y), model = simulate(family, n=N), getattr(models, family)(3.0)

    def means(weight):
        cv = jm.cross_validate(model, x, y, FOLDS, weight=weight, metrics=CASES[family])
        return jnp.stack(list(cv.mean.values()))

    rows = [*ZEROS, 20, 3]
    found = jax.jit(jax.jacrev(means))(WEIGHT)[:, rows]
    assert_allclose(found, differences(means, WEIGHT, rows), 1e-4, 1e-7)


def test_the_second_derivative_across_a_weight_of_zero():
    x, y = simulate("linear", n=N)

    def slope(weight):
        def loss(shift):
            offset = shift * (np.arange(N) >= 16)
            cv = jm.cross_validate(models.linear(3.0), x, y, FOLDS, weight=weight, offset=offset)
            return cv.mean["loss"]

        return jax.grad(loss)(0.5)

    found = jax.jit(jax.grad(slope))(WEIGHT)[np.array(ZEROS)]
    assert_allclose(found, differences(jax.jit(slope), WEIGHT, ZEROS), 1e-4)


def test_a_row_that_overflows_spoils_only_its_own_slope():
    x, y = simulate("poisson", n=N)
    own = {"mse": metrics.mse, "own": lambda p, y, weight: weight @ p}

    @jax.jit
    @jax.jacrev
    def slopes(weight, offset):
        options = {"weight": weight, "offset": offset, "metrics": own}
        return jm.cross_validate(models.poisson(3.0), x, y, FOLDS, **options).mean

    plain, wild = slopes(WEIGHT, np.zeros(N)), slopes(WEIGHT, 1e4 * (np.arange(N) == 17))
    assert np.flatnonzero(np.isnan(plain["own"])).tolist() == ZEROS
    assert np.isfinite([plain["loss"], plain["mse"]]).all()
    for name in plain:
        assert_allclose(wild[name], np.where(np.arange(N) == 17, np.nan, plain[name]))


def test_leave_one_out_with_weights_of_zero():
    y, weight = np.array([1.0, 2.0, 4.0, 3.0, 1e200]), np.array([1.0, 2.0, 0.0, 1.0, 0.0])

    def means(weight):
        zero, folds = models.linear(intercept=False), jm.leave_one_out(5)
        return jm.cross_validate(zero, 0 * y, y, folds, weight=weight, metrics=metrics.mse).mean

    expected = np.append(y[:4] ** 2 - 4.5, np.nan) / 4
    found = jax.jit(jax.jacrev(means))(weight)
    assert_allclose([2 * found["loss"], found["mse"]], [expected, expected])


def test_a_failed_candidate_leaves_its_neighbours_slopes_in_the_weights():
    x, y = simulate("logistic", n=N)
    cv = jm.cross_validate(models.logistic, x, y, FOLDS, grid={"l2": [1.0, 3.0]})
    scores = cv.scores["loss"] * np.array([[np.nan], [1]])

    def summaries(weight, scores):
        result = type(cv)(**vars(cv) | {"weight": weight, "scores": {"loss": scores}})
        return jnp.stack([result.mean["loss"], result.se["loss"]])

    found, sound = (jax.jacrev(summaries)(cv.weight, s) for s in (scores, cv.scores["loss"]))
    assert np.isnan(found[:, 0]).all()
    assert_allclose(found[:, 1], sound[:, 1])
