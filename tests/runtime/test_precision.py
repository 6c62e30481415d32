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
