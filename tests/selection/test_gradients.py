"""Hyperparameter gradients against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from datasets import FOLDS, N, simulate
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import losses, models, solvers


def line(l2=0.0, solver=None):
    prior = lambda w: -l2 * jnp.sum(w**2)  # noqa: E731
    return models.custom(
        lambda key: jnp.zeros(4),
        jnp.dot,
        losses.binary_cross_entropy,
        log_prior=prior,
        solver=solver,
    )


CASES = {
    "one l2 per column": ("logistic", models.logistic, [0.5, 1.0, 2.0, 4.0]),
    "softmax": ("softmax", models.softmax, 2.0),
    "elastic net": ("linear", lambda h: models.linear(h[0], h[1]), [2.0, 9.0]),
    "custom prior": ("logistic", line, 2.0),
    "learning rate": (
        "logistic",
        lambda h: line(solver=solvers.descent(optax.sgd(h), steps=5)),
        0.01,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_gradient_of_the_cross_validated_loss(name):
    family, make, point = CASES[name]
    x, y = simulate(family)
    x[:, 2] = np.arange(N) == 4

    def loss(hyper):
        return jm.cross_validate(make(hyper), x, y, FOLDS).mean["loss"]

    point = np.array(point)
    steps = 1e-4 * np.eye(point.size).reshape(-1, *point.shape) * point
    expected = [(loss(point + step) - loss(point - step)) / (2 * step.sum()) for step in steps]
    with jax.enable_x64(True):
        assert_allclose(np.ravel(jax.grad(loss)(point)), expected, 1e-4, 1e-10)


def test_derivatives_of_a_fit_in_its_data_and_of_second_order():
    x, y = simulate("linear")
    centred = x - x.mean(0)
    inverse = np.linalg.inv(centred.T @ centred + 2 * np.eye(4))

    def coef(l2, y):
        return jm.fit(models.linear(l2, standardize=False), x, y).params.coef

    with jax.enable_x64(True):
        assert_allclose(jax.jacrev(coef, 1)(2.0, y), inverse @ centred.T, atol=1e-10)
        assert_allclose(jax.hessian(coef)(2.0, y), 2 * inverse @ inverse @ inverse @ centred.T @ y)


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
def test_a_failed_candidate_spoils_only_its_own_gradient():
    x, _ = simulate("logistic")

    def means(l2):
        make = lambda factor: models.logistic(l2 * factor)  # noqa: E731
        return jm.cross_validate(make, x, x[:, 0] > 0.1, FOLDS, grid={"factor": [0.0, 1.0]}).mean[
            "loss"
        ]

    failed, sound = jax.jacrev(means)(1.0)
    assert np.isnan(failed)
    assert_allclose(sound, (means(1.001)[1] - means(0.999)[1]) / 0.002, 1e-3)


def test_derivatives_in_the_weights_include_those_of_0():
    y = np.array([1.0, 2.0, 6.0, 9.0])
    mean = lambda weight: jm.fit(models.linear(), np.zeros(4), y, weight=weight).params.intercept  # noqa: E731
    assert_allclose(jax.grad(mean)(jnp.array([1.0, 1, 1, 0])), [-2 / 3, -1 / 3, 1, 2], 1e-5)
