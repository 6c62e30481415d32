"""Results keep their values, name their positive class, and have true derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from datasets import simulate
from numpy.testing import assert_allclose
from scipy import stats

import jaxml as jm
from jaxml import conjugate, models
from jaxml._math.quantiles import t_critical, t_tail

X, Y = simulate("linear")


@pytest.mark.parametrize("wrap", [np.asarray, pl.Series, lambda y: pd.Series(y, copy=False)])
def test_a_posterior_keeps_its_own_data(wrap):
    x, y, weight, offset, scale = X.copy(), Y.copy(), abs(Y), Y / 2, np.array(2.0)
    options = {"weight": weight, "weight_kind": "precision", "offset": offset, "scale": scale}
    posterior = jm.log_posterior(models.linear(), x, wrap(y), **options)
    position = posterior.unconstrain((np.ones(4), 0.0))
    before = posterior.logdensity(position)
    for array in x, y, weight, offset, scale:
        array *= 2
    assert posterior.logdensity(position) == before


def test_errors_keep_their_own_parameters():
    fit = jm.fit(models.linear(), X, Y)
    found = jm.laplace(fit, X, Y)
    before = repr(found)
    fit.params.coef[:] = 0
    assert repr(found) == before


def test_results_name_the_positive_class():
    y = np.where(Y > 0, "ill", "well")
    found = jm.laplace(jm.fit(models.logistic(), X, y), X, y)
    for result in found, found.predict(X), jm.log_posterior(models.logistic(), X, y):
        assert "positive class well" in repr(result)


def test_reading_a_result_compiles_nothing(compilations):
    x, y = jnp.asarray(X[:, :3]), jnp.asarray(Y)
    results = jm.laplace(jm.fit(models.linear(), x, y), x, y), jm.bayesian_linear(x, y)
    compilations.clear()
    for result in results:
        assert isinstance(result.cov, jax.Array)
        assert isinstance(result.se.coef, jax.Array)
        assert isinstance(result.interval()[0].coef, jax.Array)
    assert not compilations


def assert_two_derivatives(function, at, step=1e-3):
    """Forward over reverse mode, against central differences."""
    with jax.enable_x64(True):
        both = jax.jit(lambda t: jax.jvp(jax.value_and_grad(function), (t,), (1.0,)))
        (middle, first), (_, second) = jax.device_get(both(at))
        low, high = (float(both(at + sign * step)[0][0]) for sign in (-1, 1))
    assert_allclose(first, (high - low) / (2 * step), 1e-4)
    assert_allclose(second, (high - 2 * middle + low) / step**2, 1e-3)


@pytest.mark.parametrize("df", [1.0, 4.0, 300.0])
def test_students_t_has_derivatives_in_its_degrees_of_freedom(df):
    assert_two_derivatives(lambda t: t_tail(2 * t, df * t) + t_critical(0.95, df * t), 1.0)


def test_second_derivatives_of_errors_intervals_and_evidence():
    x, y = X[:12, :2], Y[:12]
    fit, tilt = jm.fit(models.linear(intercept=False), x, y), np.linspace(0, 2, 12)

    def summary(t):
        # A row's weight and its columns move, so slightly that the fit is still at the mode.
        options = {"weight": 1 + t * tilt, "weight_kind": "frequency"}
        found = jm.laplace(fit, x + t * x[::-1], y, **options)
        line = jm.bayesian_linear(x + t * x[::-1], y, **options)
        own = found.interval()[1].coef[0] + found.p_values.coef[1] + found.log_evidence
        return own + found.predict(x).upper[0] + line.interval()[1].coef[0] + line.se.intercept

    assert_two_derivatives(summary, 0.0, 1e-4)


def test_the_derivative_of_a_credible_interval():
    slope = jax.jit(jax.grad(lambda shape: conjugate.gamma(shape, 2.0).interval()[1]))(3.0)
    low, high = stats.gamma.ppf(0.975, [2.999, 3.001], scale=0.5)
    assert_allclose(slope, (high - low) / 0.002, 1e-3)
