"""A result depends on the values at its call, and on nothing earlier or later."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import families, likelihoods, losses, models, preprocessing, solvers

X = np.linspace(0.5, 3, 8)
Y = 2 * X + np.sin(7 * X) / 4
KEY = jax.random.key(0)
STEPS = solvers.descent(optax.adam(0.1), steps=3)
GAIN = np.array([1.0])


def gained(value):
    return value * GAIN[0]


def through(params, row):
    return params * (row * GAIN).sum()


def unit_normal(mean, y):
    return -likelihoods.normal(y, mean, GAIN[0])


def prior(params):
    return -gained(params**2)


def start(key):
    return 1.0


def shift(state, row):
    return gained(row - state)


MODELS = {
    "predict": lambda: models.custom(start, through, losses.squared_error),
    "loss and prior": lambda: models.custom(start, jnp.multiply, unit_normal, log_prior=prior),
    "preprocessor": lambda: models.custom(
        start,
        jnp.multiply,
        losses.squared_error,
        preprocess=preprocessing.Preprocessor(jnp.dot, shift),
    ),
    "coupled": lambda: models.coupled(start, through, lambda out, y, mask: (out - y) ** 2),
    "row function": lambda: models.linear(preprocess=gained),
    "link": lambda: models.glm(families.custom(losses.squared_error, inverse_link=gained)),
    "activation": lambda: models.mlp(3, activation=gained, solver=STEPS),
    "tuned": lambda: jm.tune(
        lambda l2: models.linear(l2, preprocess=gained), [0, 1] * 4, grid={"l2": [0.1, 1]}
    ),
}


@pytest.fixture(autouse=True)
def _restore():
    yield
    GAIN[0] = 1


@pytest.mark.parametrize("name", MODELS)
def test_a_fit_ignores_later_changes(name):
    fit = jm.fit(MODELS[name](), X, Y, key=KEY)
    expected = jm.predict(fit, [1.0, 2.0])
    has_errors = name not in ("coupled", "activation")
    errors = has_errors and jm.laplace(fit, X, Y, robust=True).cov
    stored = None if name == "coupled" else pickle.dumps(fit)
    GAIN[0] = 5
    for rows in [1.0, 2.0], [1, 2], np.float32([1, 2]):
        assert_allclose(jm.predict(fit, rows), expected, 1e-4)
    assert_allclose(jax.jit(jm.predict)(fit, jnp.array([1.0, 2.0])), expected, 1e-4)
    assert_allclose(jm.predict(copy.deepcopy(fit), [1.0, 2.0]), expected)
    if stored:
        assert_allclose(jm.predict(pickle.loads(stored), [1.0, 2.0]), expected)
    if has_errors:
        assert_allclose(jm.laplace(fit, X, Y, robust=True).cov, errors)


def test_a_new_fit_sees_a_changed_activation():
    first = jm.fit(MODELS["activation"](), X, Y, key=KEY)
    GAIN[0] = 0
    assert np.ptp(jm.predict(jm.fit(MODELS["activation"](), X, Y, key=KEY), X)) == 0
    assert np.ptp(jm.predict(first, X)) > 0


def test_a_fit_to_whole_numbers_keeps_its_function_for_fractions():
    fit = jm.fit(MODELS["predict"](), [1, 2, 3], [2, 4, 6])
    GAIN[0] = 5
    assert_allclose(jm.predict(fit, [0.25]), [0.5])


def test_rows_with_no_trace_need_the_function_unchanged():
    model = models.custom(
        lambda key: jnp.ones(2), lambda p, row: gained(p[row[0]] * row[1]), losses.squared_error
    )
    fit = jm.fit(model, (np.array([0, 1]), np.array([1, 1])), [3.0, 4.0])
    rows = np.array([1]), np.array([0.5])
    assert_allclose(jm.predict(fit, rows), [2])
    GAIN[0] = 5
    with pytest.raises(ValueError, match="no longer computes what it did"):
        jm.predict(fit, rows)


def test_mapped_fits_each_keep_their_own_numbers():
    def fit(gain):
        model = models.custom(start, lambda p, row: p * row * gain, losses.squared_error)
        return jm.fit(model, X, 2 * X)

    fits = jax.vmap(fit)(jnp.array([1.0, 4.0]))
    assert_allclose(jax.vmap(lambda one: jm.predict(one, [3.0]))(fits), [[6], [6]], 1e-5)


def test_an_objective_keeps_its_data_and_functions():
    x, y = X.copy(), Y.copy()
    cost = jm.objective(MODELS["predict"](), x, y)
    x[:], y[:], GAIN[0] = 0, 0, 5
    assert_allclose([cost(2.0), jax.jit(cost)(2.0)], np.sum((2 * X - Y) ** 2), 1e-5)


def test_a_changed_rule_within_a_rule_is_seen():
    def minimum(bend):
        slope = jax.custom_jvp(lambda v: 2 * v)
        slope.defjvps(lambda t, _, v: bend * t)
        square = jax.custom_jvp(lambda v: v * v)
        square.defjvps(lambda t, _, v: slope(v) * t)
        prior = lambda v: -square(v)  # noqa: E731
        model = models.custom(start, lambda v, row: v, unit_normal, log_prior=prior)
        return jm.laplace(jm.fit(model, [0.0], [0.0]), [0.0], [0.0]).se

    assert_allclose([minimum(2.0), minimum(3.0)], [3**-0.5, 4**-0.5])


def test_a_changed_rule_is_seen_beside_operations_without_derivatives():
    def step(gain):
        scaled = jax.custom_vjp(lambda v: v)
        scaled.defvjp(lambda v: (v, None), lambda _, g: (gain * g,))

        def predict(p, row):
            row = jax.lax.while_loop(lambda r: r < 1, lambda r: 2 * r, jnp.nextafter(row, 0))
            return scaled(p) * row

        solver = solvers.descent(optax.sgd(0.1), steps=1)
        return jm.fit(
            models.custom(start, predict, losses.squared_error, solver=solver), [2.0], [0]
        )

    assert_allclose([step(1.0).params, step(0.5).params], [0.2, 0.6])


@pytest.mark.parametrize("inside", [False, True])
def test_an_array_that_the_users_jit_has_rounded_is_refused(inside):
    target = 1 + np.array([1e-9, 2e-9])
    users = jax.jit(lambda v: v - target)
    users(1.0)
    fun = lambda v: jnp.sum((users(v) if inside else v - target) ** 2)  # noqa: E731
    with pytest.raises(ValueError, match="close over a copy"):
        jm.minimize(fun, np.zeros(2))


def test_an_array_serves_either_width_in_turn_and_then_the_users_jit():
    target, rounded = 1 + np.array([1e-9, 2e-9]), np.float32([3, 4])
    fun = lambda v: jnp.sum((v - target) ** 2) + 0 * (v @ rounded)  # noqa: E731
    for _ in range(2):
        assert_allclose(jm.minimize(fun, np.zeros(2, "f4")).params, 1, 1e-6)
        kept = jm.minimize(fun, np.zeros(2))
        assert_allclose(kept.params - 1, [1e-9, 2e-9], 1e-6)
    assert jax.jit(fun)(np.zeros(2, "f4")).dtype == np.float32


def test_a_fit_copies_what_the_users_own_jit_holds():
    factor = np.array([1.0])
    scaled = jax.jit(lambda row: (row * factor).sum())
    fit = jm.fit(
        models.custom(start, lambda p, row: p * scaled(row), losses.squared_error), X, 2 * X
    )
    factor *= 10
    assert_allclose(jm.predict(fit, [1.0]), [2])


def test_an_objective_in_other_containers_needs_the_function_unchanged():
    model = models.custom(
        lambda key: (0.0,), lambda p, row: gained(p[0] * row), losses.squared_error
    )
    cost = jm.objective(model, X, Y)
    assert_allclose(cost([1.0]), np.sum((X - Y) ** 2))
    GAIN[0] = 5
    with pytest.raises(ValueError, match="no longer computes"):
        cost([1.0])
