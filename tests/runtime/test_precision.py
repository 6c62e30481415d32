"""Precision follows x, and nothing about it outlasts a call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from datasets import POWER, PRICE
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import models


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("convert", "dtype"),
    [(list, "float64"), (np.float32, "float32"), (np.float16, "float64"), (jnp.float32, "float32")],
)
def test_results_follow_x(convert, dtype, x64):
    with jax.enable_x64(x64):
        x = convert(POWER)
        fit = jm.fit(models.linear(np.float64(1)), x, PRICE / 3, weight=np.full(7, 0.1))
        for result in fit.params.coef, jm.predict(fit, x):
            assert result.dtype == dtype
            assert isinstance(result, jax.Array if isinstance(x, jax.Array) else np.ndarray)
        assert jax.config.jax_enable_x64 == x64


@pytest.mark.parametrize("users_jit_first", [False, True])
def test_an_array_is_shared_safely_with_the_users_own_jit(users_jit_first):
    x = 1 + POWER[:, None] * 1e-9
    users = jax.jit(lambda scale: jnp.sum(scale * x))
    if users_jit_first:
        users(1.0)
    assert_allclose(jm.fit(models.linear(), x, PRICE).params.coef, 13.76375217e9, 1e-7)
    assert users(1.0).dtype == jnp.asarray(x).dtype == jnp.float32


def test_traced_calls_follow_jax():
    run = jax.jit(lambda l2: jm.fit(models.linear(l2), POWER, PRICE))
    assert run(0.0).params.coef.dtype == jnp.float32
    assert_allclose(jax.jit(jm.predict)(run(0.0), POWER), 13.76375217 * POWER + 903.03995368, 1e-6)
    assert not run(-1.0).usable
    assert np.isnan(jax.jit(jm.predict)(run(0.0), jnp.array([jnp.inf]))).all()


RNG = np.random.default_rng(0)
NARROW = RNG.normal(size=(60, 2)).astype("float32")
SIGNAL = NARROW @ [2.0, -1.0] + RNG.normal(size=60)
EPOCH = 1.7e9


def least_squares(y, rows=slice(None)):
    return np.linalg.lstsq(np.c_[NARROW, np.ones(60)][rows], y[rows])[0]


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("level", [1e5, -EPOCH, 1e12])
def test_float32_features_leave_y_its_digits(convert, level):
    x, y = convert(NARROW), level + SIGNAL
    wanted = least_squares(y - level)
    fit = jm.fit(models.linear(), x, y)
    assert_allclose(fit.params.coef, wanted[:2], 1e-4)
    assert_allclose(jm.predict(fit, x) - level, NARROW @ wanted[:2] + wanted[2], atol=1e-3)


@pytest.mark.parametrize("model", [models.linear(1.0), models.quantile(0.3)])
def test_scores_and_errors_keep_the_digits_of_y(model):
    def results(x, y):
        cv = jm.cross_validate(model, x, y, np.arange(60) % 3)
        return *cv.scores["loss"], *jm.laplace(jm.fit(model, x, y), x, y).se.coef

    assert_allclose(results(NARROW, EPOCH + SIGNAL), results(np.float64(NARROW), SIGNAL), 1e-4)


def test_a_level_that_half_the_targets_have_costs_no_digits():
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=400), np.arange(400) % 2].astype("float32")
    y = x @ [3, 1.7e9] + rng.normal(size=400)
    wanted = np.linalg.lstsq(np.c_[x, np.ones(400)], y)[0][0]
    assert_allclose(jm.fit(models.linear(), x, y).params.coef[0], wanted, 1e-4)


def test_placeholders_and_other_targets_hide_no_level():
    weight = np.arange(60) % 6 == 0
    y = np.c_[SIGNAL, np.where(weight, EPOCH + SIGNAL, 1e9 * SIGNAL)]
    fit = jm.fit(models.linear(), NARROW, y, weight=weight)
    assert_allclose(fit.params.coef[:, 1], least_squares(SIGNAL, weight)[:2], 1e-5)


@pytest.mark.parametrize("offset", [EPOCH, EPOCH * RNG.random(60)], ids=["level", "spread"])
def test_y_keeps_its_difference_from_an_offset(offset):
    fit = jm.fit(models.linear(), NARROW, offset + SIGNAL, offset=offset)
    assert_allclose(fit.params.coef, least_squares(SIGNAL)[:2], 1e-5)


@pytest.mark.parametrize("unit", [1e-60, 1e60])
def test_weights_may_lie_outside_the_range_of_float32(unit):
    fit = jm.fit(models.linear(), NARROW, SIGNAL, weight=np.full(60, unit))
    assert_allclose(fit.params.coef, least_squares(SIGNAL)[:2], 1e-6)


def test_ordinary_targets_leave_a_fit_in_float32():
    for seed in range(5):
        rng = np.random.default_rng(seed)
        for y in rng.lognormal(0, 3, 60), rng.poisson(0.2, 60), rng.normal(290, 5, 60).clip(0, 288):
            assert jm.fit(models.linear(), NARROW, y).params.coef.dtype == "float32"


def test_a_float64_fit_predicts_float32_rows_at_its_own_width():
    fit = jm.fit(models.linear(), np.float64(NARROW), SIGNAL)
    wanted = NARROW @ fit.params.coef + fit.params.intercept
    assert_allclose(jm.predict(fit, NARROW), wanted, 1e-12)
    predicted = jm.predict(fit, jnp.asarray(NARROW))
    assert isinstance(predicted, jax.Array)
    np.testing.assert_array_equal(predicted, np.float32(wanted), strict=True)


@pytest.mark.parametrize("name", ["y", "offset"])
def test_a_trace_in_float32_refuses_what_it_would_round_away(name):
    given = {"y": SIGNAL} | {name: EPOCH + SIGNAL}
    with pytest.raises(ValueError, match=f"{name} has values .* as large as their spread"):
        jax.eval_shape(lambda x: jm.fit(models.linear(), x, **given), NARROW)


def test_one_more_float32_row_leaves_a_posterior_its_digits():
    y = EPOCH + SIGNAL
    posterior = jm.bayesian_linear(NARROW[1:], y[1:]).update(jnp.asarray(NARROW[:1]), y[:1])
    assert_allclose(posterior.params.intercept - EPOCH, least_squares(SIGNAL)[2], atol=1e-5)
