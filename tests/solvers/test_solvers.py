"""The generic solvers, and the objective that all solvers share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from datasets import POWER, PRICE, N, simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chisquare

import jaxml as jm
from jaxml import models, solvers
from jaxml.solvers._sampling import shuffled

KEY = jax.random.key(0)
CONVERGING = pytest.mark.parametrize(
    "solver", [solvers.newton(), solvers.lbfgs()], ids=["newton", "lbfgs"]
)


def cars(rate, steps, standardize=False):
    model = models.linear(
        standardize=standardize, solver=solvers.descent(optax.sgd(rate), steps=steps)
    )
    return jm.fit(model, POWER, PRICE, init=(12, 800))


def test_car_prices_cost_and_gradient():
    cost = jm.objective(models.linear(), POWER, PRICE)
    assert_allclose(cost((12, 800)) / 7, 113014.2857, 1e-9)
    slope, intercept = jax.jit(jax.grad(cost))((jnp.array([12.0]), 800.0))
    assert_allclose([slope[0] / 7, intercept / 7], [-32700, -285.7143], 1e-6)
    starts = jnp.array([[12.0], [0.0]]), jnp.array([800.0, 0.0])
    assert_allclose(jax.vmap(cost)(starts), [7 * 113014.2857, (PRICE**2).sum() / 2], 1e-6)


def test_car_prices_descent():
    with pytest.warns(jm.FitWarning, match="diverged"):
        step = cars(0.1, 1)
    assert_allclose([step.params.coef[0], step.params.intercept], [3282, 828.5714], 1e-7)
    assert_allclose(step.history, [113014.2857])
    assert cars(1.59e-4, 2000).status == jm.Status.FINISHED
    with pytest.warns(jm.FitWarning, match="diverged"):
        assert cars(1.61e-4, 2000).status == jm.Status.DIVERGED
    for fit in cars(0.1, 2000, standardize=True), jm.fit(models.linear(), POWER, PRICE):
        assert_allclose([fit.params.coef[0], fit.params.intercept], [13.76375217, 903.03995368])


@pytest.mark.parametrize(
    ("family", "solver"),
    [
        ("softmax", solvers.lbfgs()),
        ("poisson", solvers.newton()),
        ("linear", solvers.descent(optax.sgd(0.3, 0.8), steps=500)),
        ("logistic", solvers.descent(optax.lbfgs(), steps=30)),
    ],
)
def test_all_solvers_minimise_one_objective(family, solver):
    x, y = simulate(family)
    make, weight = getattr(models, family), np.arange(N) % 3
    exact, found = (jm.fit(make(3, solver=s), x, y, weight=weight) for s in (None, solver))
    assert_allclose(found.params.coef, exact.params.coef, atol=1e-6)
    assert_allclose(found.objective, exact.objective, 1e-10)
    assert_allclose(jm.objective(make(3), x, y, weight=weight)(exact.params), exact.objective)


def minibatch(rate=0.05, **length):
    return models.linear(3, solver=solvers.descent(optax.sgd(rate), batch_size=16, **length))


def test_minibatches_estimate_the_full_gradient():
    x, y = simulate("linear")
    weight = np.arange(N) % 3
    fit = jm.fit(minibatch(0.01, epochs=300), x, y, weight=weight, key=KEY)
    exact = jm.fit(models.linear(3), x, y, weight=weight)
    assert (fit.steps, fit.history.shape) == (300 * 5, (300,))
    assert_allclose(fit.objective, exact.objective, 1e-4)
    # Standing still, an epoch's mean is the whole cost, so each row came up exactly once.
    still = jm.fit(minibatch(0.0, epochs=300), x, y, weight=np.arange(N) % 7, key=KEY)
    assert_allclose(still.history, np.average(y**2 / 2, weights=np.arange(N) % 7))


def test_minibatches_skip_rows_of_weight_zero():
    x, y = simulate("linear")
    keep = np.arange(N) % 3 > 0
    deleted = jm.fit(minibatch(steps=12), x[keep], y[keep], key=KEY)
    x[~keep] = 1e300
    assert_allclose(
        jm.fit(minibatch(steps=12), x, y, weight=keep, key=KEY).history, deleted.history
    )
    with pytest.raises(ValueError, match="key is missing"):
        jm.fit(minibatch(steps=12), x, y)


@pytest.mark.parametrize("size", [1, 2, 5, 100])
def test_shuffles_are_uniform_permutations(size):
    draw = jax.vmap(lambda e, m: shuffled(jnp.uint32(7), e, jnp.arange(100), m), (0, None))
    orders = np.asarray(jax.jit(draw)(jnp.arange(20_000), size))[:, :size]
    assert_array_equal(np.sort(orders), np.tile(np.arange(size), (20_000, 1)))
    if size > 2:
        assert chisquare(np.bincount(orders[:, 0])).pvalue > 1e-3
        assert chisquare(np.bincount((orders[:, 0] - orders[:, 1]) % size)[1:]).pvalue > 1e-3


@CONVERGING
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_convergence_does_not_depend_on_units(solver, dtype):
    for height, widths in (1e-7, [1, 1]), (1e9, [1, 1]), (1, [1e-6, 1e6]):
        widths = np.array(widths, dtype)
        fit = jm.minimize(
            lambda v, h=height, w=widths: h * jnp.sum((v / w - 3) ** 2), np.zeros(2, dtype), solver
        )
        assert fit.status == jm.Status.CONVERGED
        assert_allclose(fit.params, 3 * widths, 1e-5)


@CONVERGING
def test_rosenbrock(solver):
    fit = jm.minimize(
        lambda p: (1 - p["a"]) ** 2 + 100 * (p["b"] - p["a"] ** 2) ** 2,
        {"a": -1.2, "b": 1.0},
        solver,
    )
    assert fit.converged
    assert_allclose([fit.params["a"], fit.params["b"]], 1, 1e-7)
    assert len(fit.history) == fit.steps
    assert (np.diff(fit.history) <= 0).all()


@CONVERGING
@pytest.mark.parametrize("fun", [lambda v: v, lambda v: 1 + jnp.exp(-v), lambda v: jnp.log(v - 5)])
def test_no_minimum_is_a_failure(solver, fun):
    with pytest.warns(jm.FitWarning):
        assert not jm.minimize(fun, 1.0, solver).usable


def test_newton_leaves_a_maximum_and_reports_its_step_limit():
    assert_allclose(abs(jm.minimize(lambda v: (v**2 - 1) ** 2, 0.0).params), 1)
    with pytest.warns(jm.FitWarning, match="step limit"):
        jm.minimize(lambda v: v**4, 1.0, solvers.newton(max_steps=3))


def test_three_ways_in_which_descent_misses():
    def run(fun, start, rate):
        return jm.minimize(fun, start, solvers.descent(optax.sgd(rate), steps=200)).params

    def two_wells(v):
        return (v**2 - 1) ** 2 + v / 2

    roots = np.sort(np.roots([4, 0, -4, 0.5]))
    assert_allclose([run(two_wells, start, 0.02) for start in (-2.0, 2.0)], roots[::2], 1e-6)
    assert run(two_wells, -2.0, 1e-6) < -1.99
    assert run(lambda v: -jnp.exp(-(v**2)), 4.0, 0.1) > 3.99
    with pytest.warns(jm.FitWarning, match="diverged"):
        run(two_wells, -2.0, 1.0)
