"""Integers give what Python's would, or an error: none wraps, and no index leaves its array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import families, likelihoods, losses, metrics, models, preprocessing
from jaxml._data import integers
from jaxml._data.read_inputs import read_inputs
from jaxml._programs.staging import abstract, stage
from jaxml._runtime.precision import Precision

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


def check(function, rows, weight):
    inputs = read_inputs(Precision(np.dtype("float32"), True), rows)
    integers.check_integers(inputs, "x", stage(function, abstract(rows, 1)), (), (rows,), weight)


def refused(function, rows, cause):
    """Which rows are refused, when each in turn has all the weight."""
    flags = np.zeros(len(rows), bool)
    for row, weight in enumerate(np.eye(len(rows), dtype="float32")):
        try:
            check(function, rows, weight)
        except ValueError as error:
            assert cause.format(row) in str(error)
            flags[row] = True
    return flags


@pytest.mark.parametrize(
    "function",
    [
        lambda row: row[0] * row[1],
        lambda row: (row[1] - 3) ** 3,
        lambda row: (row * row[0]).sum(),
        lambda row: row @ row,
        lambda row: jax.jit(lambda v: v * v)(row[-1]),
        lambda row: 40_000 * row[1:],
        lambda row: row.cumprod(),
        lambda row: row.repeat(3000).cumsum(),
        lambda row: 3 ** (row[0] % 30),
        lambda row: (row % 7) ** (row[::-1] % 20),
        lambda row: jax.lax.fori_loop(0, 2, lambda i, total: total * row[0], row[1] // row[1]),
    ],
)
def test_overflow_is_reported_just_where_it_happens(function):
    rows = (10 ** np.random.default_rng(0).uniform(1, 6, (30, 2))).astype(np.int32)
    with jax.enable_x64(True):
        exact = np.asarray(jax.jit(jax.vmap(function))(rows.astype(float))).reshape(30, -1)
    wraps = abs(exact).max(axis=1) >= 2**31
    assert refused(function, rows, "row {} overflows int32").tolist() == wraps.tolist()
    assert 0 < wraps.sum() < 30


TABLE = np.arange(12, dtype="float32").reshape(4, 3)
IDS = np.arange(-6, 7, dtype="int32")


def table():
    return jnp.asarray(TABLE)


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda i: table()[i], 4),
        (lambda i: table()[:, jnp.stack([0, i])], 3),
        (lambda i: jnp.take(table(), i, axis=0), 4),
        (lambda i: table().at[1, i].add(1), 3),
        (lambda i: jax.nn.relu(table()[(1.0 * i).astype(int)]), 4),
        (lambda i: jax.lax.while_loop(lambda a: a < 20, lambda a: a + table()[i, 1], 0.0), 4),
    ],
)
def test_an_index_is_refused_where_numpy_refuses_it(function, size):
    outside = (size <= IDS) | (-size > IDS)
    assert refused(function, IDS, "row {} of x, index").tolist() == outside.tolist()
    with pytest.raises(ValueError, match=f"index -6 is out of range for an axis of size {size}"):
        check(function, IDS, np.ones(13, "float32"))


def test_an_index_that_has_a_meaning_out_of_range_is_allowed():
    def function(i):
        return (
            table()[jnp.clip(i, 0, 3)],
            table().at[i[None]].get(mode="clip"),
            table().at[i].get(mode="fill", fill_value=1),
            jnp.take(table(), i, mode="clip"),
            jnp.nonzero(table().ravel() > i, size=2),
            jnp.histogram(i * 1.0, jnp.arange(3.0)),
            jnp.bincount(i[None], jnp.ones(1), length=2),
            jnp.where(jnp.arange(4) == i, 1, table()[:, 0]),
            jnp.where(i < 4, 0, jax.lax.cond(i == 2, lambda: table()[i, 0], lambda: 0.0)),
        )

    assert not refused(function, IDS, "").any()


def test_constant_indices_are_checked_with_nothing_compiled(monkeypatch):
    monkeypatch.delattr(integers, "_first_failure")
    pairs = np.array([0, -1])
    check(lambda row: (row[-1], row[pairs], row[jnp.arange(3)], jnp.diag(row)), TABLE, None)
    for function in lambda row: row[3], lambda row: row[pairs + 3], lambda row: row.at[3].set(0):
        with pytest.raises(ValueError, match="index 3 is out of range for an axis of size 3"):
            check(function, TABLE, None)


GROUPS, VALUES = np.array([0, 1, 2, 0, 1, 3]), np.arange(6.0)


def lookup(ids):
    return jnp.arange(1.0, 4.0)[ids.astype(int)]


LEARNING = preprocessing.Preprocessor(lambda x, weight: weight @ lookup(x), jnp.add)


def constant(loss=losses.squared_error, make=models.custom, **options):
    return make(lambda key: 0.0, lambda p, row: p, loss, **options)


def means():
    return models.custom(lambda key: np.zeros(3), lambda p, g: p[g], losses.squared_error)


@pytest.mark.parametrize(
    "model",
    [
        means(),
        constant(lambda output, y: (output - lookup(y)) ** 2),
        constant(lambda outputs, y, mask: (outputs - lookup(y)) ** 2, models.coupled),
        constant(log_prior=lambda p: -lookup(jnp.asarray(GROUPS) % 4).sum() * p**2),
        constant(preprocess=LEARNING),
        models.linear(preprocess=LEARNING),
        models.linear(preprocess=lookup),
        models.glm(families.custom(lambda z, y: (z - lookup(y)) ** 2)),
    ],
    ids=["predict", "loss", "coupled", "prior", "learning", "linear learning", "step", "family"],
)
def test_every_function_of_a_model_is_checked(model):
    with pytest.raises(ValueError, match="index 3 is out of range"):
        jm.fit(model, GROUPS, GROUPS)
    with pytest.raises(ValueError, match="index 3 is out of range"):
        jm.cross_validate(model, GROUPS, GROUPS, np.arange(6) % 2)


def test_only_rows_with_weight_need_an_index_in_range():
    fit = jm.fit(means(), GROUPS, VALUES, weight=GROUPS < 3)
    assert_allclose(fit.params, [1.5, 2.5, 2.0])
    with pytest.raises(ValueError, match="row 5 of x, index 3"):
        jm.predict(fit, GROUPS)
    traced = jax.jit(lambda ids: jm.predict(fit, ids))
    assert np.isnan(traced(GROUPS)[5])
    assert_allclose(traced(GROUPS % 3)[:3], fit.params)
