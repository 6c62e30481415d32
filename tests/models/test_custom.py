"""Models made of the user's functions."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from datasets import FOLDS, N, simulate
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_diabetes

import jaxml as jm
from jaxml import losses, metrics, models, solvers

KEY = jax.random.key(0)


def zeros(key):
    return {"w": jnp.zeros(4), "b": 0.0}


def affine(params, row):
    return row @ params["w"] + params["b"]


def test_a_custom_logistic_model_equals_the_built_in_one():
    x, y = simulate("logistic")
    labels = np.where(y, "yes", "no")

    def custom(l2):
        prior = lambda params: -l2 * jnp.sum(params["w"] ** 2) / 2  # noqa: E731
        return models.custom(zeros, affine, losses.binary_cross_entropy, log_prior=prior)

    options = {"grid": {"l2": [0.1, 10]}, "metrics": [metrics.accuracy], "offset": x[:, 0]}
    own = jm.cross_validate(custom, x, labels, FOLDS, **options)
    built_in = jm.cross_validate(
        lambda l2: models.logistic(l2, standardize=False), x, y, FOLDS, **options
    )
    for name in "loss", "accuracy":
        assert_allclose(own.scores[name], built_in.scores[name], 1e-6)
    fit = jm.fit(custom(1.0), x, labels)
    assert_array_equal(jm.classify(fit, x), np.where(jm.predict(fit, x) > 0, "yes", "no"))


@pytest.mark.parametrize("solver", [solvers.newton(), solvers.lbfgs()], ids=["newton", "lbfgs"])
def test_separation_is_not_convergence(solver):
    x, y = simulate("logistic")
    x[:, 3] = y * (np.arange(N) < 20)
    with pytest.warns(jm.FitWarning):
        fit = jm.fit(models.custom(zeros, affine, losses.binary_cross_entropy, solver=solver), x, y)
    assert not fit.usable


def test_pytree_rows_and_integer_leaves():
    group, y = np.arange(12) % 3, np.arange(12.0)
    model = models.custom(
        lambda key: {"means": jnp.zeros(3), "order": np.array([2, 1, 0]), "name": "levels"},
        lambda params, row: params["means"][params["order"][row["group"]]] * row["gain"],
        losses.squared_error,
    )
    fit = jm.fit(model, {"group": group, "gain": [2.0] * 12}, y[:, None])
    assert_allclose(fit.params["means"], [3.25, 2.75, 2.25])
    assert fit.params["name"] == "levels"
    assert fit.params["order"].dtype.kind == "i"


@jax.default_matmul_precision("highest")  # A GPU would round a network's products to TF32.
def test_an_equinox_module_over_rates_and_seeds():
    x, y = simulate("softmax")
    x = ((x - x.mean(0)) / x.std(0)).astype(np.float32)

    def network(rate):
        sgd = solvers.descent(optax.adam(rate), epochs=20, batch_size=32)
        init = lambda key: eqx.nn.MLP(4, 3, 8, 1, key=key)  # noqa: E731
        return models.custom(init, lambda net, row: net(row), losses.cross_entropy, solver=sgd)

    cv = jm.cross_validate(
        network, x, y, FOLDS, grid={"rate": [1e-5, 0.02]}, seeds=2, key=KEY, keep="fits"
    )
    assert cv.best == {"rate": 0.02}
    assert cv.fits.shape == (2, 4, 2)
    held = [
        losses.cross_entropy(jm.predict(cv.fits[1, 3, s], x[3::4]), y[3::4]).mean() for s in (0, 1)
    ]
    assert held[0] != held[1]
    assert_allclose(cv.scores["loss"][1, 3], np.mean(held), 1e-5)
    alone = jm.fit(network(0.02), x, y, weight=FOLDS != 3, key=KEY)
    assert isinstance(alone.params, eqx.nn.MLP)
    assert_allclose(alone.objective, cv.fits[1, 3, 0].objective, 1e-4)


def test_a_fit_with_an_optimiser_pickles():
    x, y = simulate("linear")
    model = models.custom(
        zeros, affine, losses.squared_error, solver=solvers.descent(optax.adam(0.1), steps=5)
    )
    fit = jm.fit(model, x, y)
    assert_array_equal(jm.predict(pickle.loads(pickle.dumps(fit)), x), jm.predict(fit, x))
    assert_allclose(jm.objective(model, x, y)(fit.params), np.sum((jm.predict(fit, x) - y) ** 2))


def test_mistakes_are_named():
    x, y = simulate("linear")
    with pytest.raises(ValueError, match=r"loss must return a scalar.*\(4,\)"):
        jm.fit(models.custom(zeros, lambda p, row: p["w"] * row, lambda out, y: out - y), x, y)
    with pytest.raises(ValueError, match="key is missing"):
        jm.fit(
            models.custom(lambda key: jax.random.normal(key, (4,)), jnp.dot, losses.squared_error),
            x,
            y,
        )
    with pytest.raises(ValueError, match=r"Wrap an Optax optimiser"):
        models.custom(zeros, affine, losses.squared_error, solver=optax.adam(0.1))
    with pytest.raises(ValueError, match=r"params\['b'\] is the Python integer 0"):
        jm.objective(
            models.custom(lambda key: {"w": jnp.zeros(4), "b": 0}, affine, losses.squared_error),
            x,
            y,
        )
    with pytest.raises(ValueError, match=r"y must be one of \(0, 1, 2\), but row 5 holds 3"):
        three = models.custom(lambda key: jnp.zeros((3, 4)), jnp.dot, losses.cross_entropy)
        jm.fit(three, x[:6], [0, 1, 2, 0, 1, 3])


@pytest.mark.parametrize("gain", [1, 100])
def test_huber_regression_from_far_away(gain):
    x, y = load_diabetes(return_X_y=True)
    design, y = np.c_[np.ones(len(y)), x], gain * y + 1000
    model = models.custom(lambda key: jnp.zeros(11), jnp.dot, losses.huber)
    fit = jm.fit(model, design, y)
    assert fit.converged
    assert_allclose(np.clip(design @ fit.params - y, -1, 1) @ design, 0, atol=1e-6)
