"""Derivatives through every kind of solver, of any order and mode, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import families, likelihoods, losses, models, preprocessing, priors, solvers

N = 24
RNG = np.random.default_rng(0)
LABELS = np.arange(N) % 2
X = RNG.normal(size=(N, 2)) + 2.5 * LABELS[:, None]
Y = X @ [1.0, -0.1] + RNG.normal(size=N)
WEIGHT = RNG.uniform(0.5, 1.5, N) * (np.arange(N) != 3)
WAY = RNG.uniform(0.2, 1, N)
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def _in_float64():
    with jax.enable_x64(True):
        yield


def curve(loss=losses.squared_error, **options):
    return models.custom(lambda key: jnp.full(2, 0.1), jnp.dot, loss, **options)


# Each is a model, its targets and further arguments of `fit`.
CASES = {
    "ridge": (models.linear(3.0), Y, {}),
    "elastic net": (models.linear(1.0, 9.0), Y, {}),
    "logistic": (models.logistic(1.0), LABELS, {}),
    "own family": (models.glm(families.custom(losses.squared_error), l2=2.0), Y, {}),
    "newton": (curve(log_prior=priors.normal(0, 1), preprocess=preprocessing.standardize()), Y, {}),
    "lbfgs": (curve(solver=solvers.lbfgs()), Y, {}),
    "coordinate": (curve(log_prior=priors.laplace(0, 0.03)), Y, {}),
    "descent": (curve(solver=solvers.descent(optax.sgd(0.05), steps=4)), Y, {}),
    "closed form": (models.distribution("multivariate_normal"), None, {}),
    "discriminant": (models.discriminant(), LABELS, {}),
    "naive Bayes": (models.naive_bayes(), LABELS, {}),
    "few labels": (models.discriminant(tol=1e-15), LABELS, {"labelled": np.arange(N) < 10}),
    "k-means": (models.kmeans(2), None, {"init": X[:2]}),
    "mixture": (models.gaussian_mixture(2, tol=1e-15), None, {"init": X[:2]}),
}


def summary(fit):
    return jnp.sum(jnp.sin(ravel_pytree(fit.params)[0])) + jnp.sin(fit.objective / 50)


def forward_difference(function, step=1e-3):
    """The derivative at 0, from one side, since a weight cannot fall below 0."""
    return np.dot([-11, 18, -9, 2], [function(k * step) for k in range(4)]) / (6 * step)


def assert_two_derivatives(function, tolerance):
    both = jax.jit(jax.value_and_grad(jax.grad(function)))
    expected = forward_difference(function), forward_difference(lambda t: both(t)[0])
    assert_allclose(both(0.0), expected, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_two_derivatives_in_the_data_and_the_weights(name):
    model, y, options = CASES[name]

    def function(t):
        x, weight = X + t * WAY[::-1, None], WEIGHT + t * WAY
        return summary(jm.fit(model, x, y, weight=weight, **options))

    assert_two_derivatives(function, 1e-3)


def test_every_order_and_mode():
    x = y = np.array([-1.0, 1.0])
    cubed = lambda l2: jm.fit(models.linear(l2), x, y).params.coef[0] ** 3  # noqa: E731
    forward, reverse = jax.jacfwd, jax.grad
    for outer, inner in (forward, forward), (forward, reverse), (reverse, forward):
        assert_allclose(outer(inner(cubed))(1.0), 96 / 3**5)
    assert_allclose(reverse(reverse(reverse(cubed)))(1.0), -480 / 3**6)


def test_the_curvature_of_a_held_out_loss():
    loss = lambda t: jm.cross_validate(  # noqa: E731
        models.poisson(1 + t), X, np.round(np.abs(Y)), np.arange(N) % 3, weight=WEIGHT + t * WAY
    ).mean["loss"]
    assert_two_derivatives(loss, 1e-4)


def test_a_parameter_on_a_kink_moves_with_it():
    sample = np.array([4.0, -1.0, 0.5, 9.0, 2.0])
    median = lambda y: jm.fit_distribution(likelihoods.laplace, y).params["loc"]  # noqa: E731
    assert_allclose(jax.grad(median)(sample), [0, 0, 0, 0, 1], atol=1e-9)


def test_least_norm_coefficients_follow_the_weights():
    x = np.c_[X, X.sum(axis=1)]
    coef = lambda t: jm.fit(models.linear(), x, Y, weight=WEIGHT + t * WAY).params.coef[2]  # noqa: E731
    assert_allclose(jax.grad(coef)(0.0), forward_difference(coef), 1e-5)


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_a_failed_fit_has_no_derivative(mode):
    apart = X[:, 0] > 1
    failing = [
        lambda t: jm.fit(models.logistic(t * 0), X, apart).params.coef,
        lambda t: jm.fit(curve(solver=solvers.newton(max_steps=1)), X * t, Y).objective,
        lambda t: jm.fit(curve(solver=solvers.descent(optax.sgd(t), steps=3)), X, Y).params,
        jax.jit(lambda t: jm.fit(models.linear(), X, Y, weight=WEIGHT - t).params.coef),
        lambda t: jm.coefficient_path(models.logistic, X * t, apart, grid={"l2": [0.0]}).coef,
    ]
    for function in failing:
        assert np.isnan(mode(function)(1.0)).all()


def test_a_row_that_overflows_has_no_influence_and_spoils_no_other():
    y = np.r_[1.0, 2.0, 6.0, 9.0, 1e200]
    weight = np.r_[1.0, 1, 1, 0, 0]
    level = models.custom(lambda key: 0.0, lambda p, row: p, losses.squared_error)
    for model in models.linear(), level:
        mean = lambda w: jm.predict(jm.fit(model, np.zeros(5), y, weight=w), [0.0])[0]  # noqa: B023, E731
        assert_allclose(jax.grad(mean)(weight), [-2 / 3, -1 / 3, 1, 2, np.nan])
    cost = lambda w: jm.objective(level, np.zeros(5), y, weight=w)(3.0)  # noqa: E731
    assert_allclose(jax.grad(cost)(weight), [4, 1, 9, 36, np.nan])


def test_minibatches_have_no_derivative_in_a_weight_of_0():
    model = curve(solver=solvers.descent(optax.sgd(0.01), steps=4, batch_size=8))
    slopes = jax.grad(lambda w: jm.fit(model, X, Y, weight=w, key=KEY).params[0])(WEIGHT)
    assert np.array_equal(np.isnan(slopes), WEIGHT == 0)


@pytest.mark.parametrize("column", [np.zeros(N), X.sum(axis=1)], ids=["constant", "collinear"])
def test_a_row_that_would_add_a_coefficient_has_no_influence(column):
    x = np.c_[X, column + (WEIGHT == 0)]
    slopes = jax.grad(lambda w: jm.fit(models.linear(), x, Y, weight=w).params.coef[0])(WEIGHT)
    assert np.array_equal(np.isnan(slopes), WEIGHT == 0)


def test_a_rule_inside_a_loop_reaches_the_hessian():
    @jax.custom_jvp
    def square(a):
        return jax.lax.stop_gradient(a * a)

    square.defjvp(lambda a, t: (square(a[0]), 2 * a[0] * t[0]))

    def root(target):
        cost = lambda v: (jax.lax.map(square, v[None])[0] - target) ** 2  # noqa: E731
        return jm.minimize(cost, 1.5).params

    assert_allclose(jax.value_and_grad(root)(4.0), [2, 1 / 4])


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_nearly_collinear_columns_have_their_true_derivatives(mode):
    x = np.c_[X[:, 0], X[:, 0] + 1e-8 * X[:, 1]]
    found = mode(lambda y: jm.fit(models.linear(), x, y).params.coef[1])(Y)
    expected = np.linalg.pinv(x - x.mean(axis=0))[1]
    assert_allclose(found, expected, atol=1e-4 * abs(expected).max())


def test_a_flat_direction_spoils_no_prediction():
    def chance(prior_free, t):
        last = lambda p: p if prior_free else p.at[:, -1].set(0)  # noqa: E731
        model = models.custom(
            lambda key: jnp.zeros((2, 3)), lambda p, row: row @ last(p), losses.cross_entropy
        )
        fit = jm.fit(model, X, np.arange(N) % 3, weight=WEIGHT + t * WAY)
        return jax.nn.softmax(jm.predict(fit, X[:1]))

    assert_allclose(*(jax.jacfwd(chance, 1)(free, 0.1) for free in (True, False)), 1e-6)


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
def test_a_failure_at_a_kink_has_no_gradient():
    assert np.isnan(
        jax.grad(lambda a: jm.minimize(lambda v: abs(v - a) + v**2 / 9, 0.3).params)(0.0)
    )
