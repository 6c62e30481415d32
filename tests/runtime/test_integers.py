"""Narrow integers give what Python's would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import likelihoods, losses, metrics, models
from jaxml._runtime.overflow import require_no_overflow

NARROW = [np.int8, np.uint8, np.int16, np.uint32, np.uint64]
A, B = np.array([120, 3, 100, 7]), np.array([5, 110, 101, 0])


@pytest.mark.parametrize("dtype", NARROW)
def test_a_custom_model_gets_wide_integers_that_still_index(dtype):
    model = models.custom(
        lambda key: np.zeros(2),
        lambda p, row: p[row["group"]] * (row["a"] - row["b"]) ** 3,
        lambda output, y: (output - y * y) ** 2,
    )
    x = {"a": A.astype(dtype), "b": B.astype(dtype), "group": np.array([0, 0, 1, 1], dtype)}
    cubes = (A - B).reshape(2, 2) ** 3
    expected = (cubes * A.reshape(2, 2) ** 2).sum(1) / (cubes**2).sum(1)
    assert_allclose(jm.fit(model, x, A.astype(dtype)).params, expected, 1e-6)


@pytest.mark.parametrize("dtype", NARROW)
def test_functions_do_not_wrap(dtype):
    a, b = A.astype(dtype), B.astype(dtype)
    assert_allclose(losses.squared_error(a, b), (A - B) ** 2)
    assert_allclose(metrics.mae(a, b, weight=a), np.average(abs(A - B), weights=A), 1e-6)
    assert_allclose(likelihoods.laplace(a, b, 0.5), -2 * abs(A - B), 1e-6)


def test_traced_narrow_labels_among_many_classes():
    labels = jnp.array([0, 200], jnp.uint8)
    matrix = jax.jit(lambda y: metrics.confusion_matrix(y, y, classes=300))(labels)
    assert np.flatnonzero(np.diag(matrix)).tolist() == [0, 200]


@pytest.mark.parametrize(
    "function",
    [
        lambda row: row[0] * row[1],
        lambda row: (row[1] - 3) ** 3,
        lambda row: (row * row[0]).sum(),
        lambda row: row @ row,
        lambda row: jax.jit(lambda v: v * v)(row[-1]),
        lambda row: 40_000 * row[1:],
    ],
)
def test_overflow_is_reported_just_where_it_happens(function):
    jaxpr = jax.make_jaxpr(function)(np.zeros(2, np.int32)).jaxpr
    rows = (10 ** np.random.default_rng(0).uniform(1, 6, (30, 2))).astype(np.int32)
    with jax.enable_x64(True):
        exact = np.asarray(jax.vmap(function)(rows.astype(float))).reshape(30, -1)
    wraps = abs(exact).max(axis=1) >= 2**31
    require_no_overflow(jaxpr, rows, 1.0 * ~wraps)
    for row in np.flatnonzero(wraps):
        with pytest.raises(ValueError, match=f"row {row} overflows int32"):
            require_no_overflow(jaxpr, rows, 1.0 * (np.arange(30) == row))
    assert 0 < wraps.sum() < 30
