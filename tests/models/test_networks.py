"""Perceptrons, early stopping, dropout and other libraries' modules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from datasets import N, simulate
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import PolynomialFeatures

import jaxml as jm
from jaxml import losses, models, preprocessing, solvers

KEY = jax.random.key(0)


def test_mlp_regression_in_any_units():
    x = np.linspace(-3, 3, N)
    fit, other = (jm.fit(models.mlp(32), u * x + u, u * np.sin(x), key=KEY) for u in (1, 1e-7))
    assert np.abs(jm.predict(fit, x + 1) - np.sin(x)).max() < 0.1
    assert np.abs(jm.predict(other, 1e-7 * x + 1e-7) / 1e-7 - np.sin(x)).max() < 0.1
    assert_allclose(jm.objective(models.mlp(32), x + 1, np.sin(x))(fit.params), fit.objective)


def test_mlp_classifies_xor_with_dropout():
    x = np.random.default_rng(0).normal(size=(N, 2))
    y = np.where(x.prod(axis=1) > 0, "same", "other")
    fit = jm.fit(models.mlp((32, 16), dropout=0.1), x, y, key=KEY)
    assert np.mean(jm.classify(fit, x) == y) > 0.95
    with pytest.raises(ValueError, match="labels or measurements"):
        jm.fit(models.mlp(), x, 1.0 * (y == "same"), key=KEY)


def test_an_mlp_without_hidden_layers_is_softmax_regression():
    x, y = simulate("softmax")
    fit = jm.fit(models.mlp((), l2=2, solver=solvers.newton()), x, y, key=KEY)
    assert_allclose(jm.predict(fit, x), jm.predict(jm.fit(models.softmax(2), x, y), x), atol=1e-8)


def test_early_stopping_keeps_the_best_parameters_judged_on_whole_groups():
    # Each row has its own parameter, so those that never move show which rows were set aside.
    def predict(params, row):
        return params["shared"] + params["own"][row]

    groups = np.arange(N) // 6
    y = 1 + np.random.default_rng(0).normal(size=N) / 10
    solver = solvers.descent(optax.sgd(0.1, 0.9), steps=200, holdout=0.25, patience=4)
    model = models.custom(
        lambda key: {"shared": 0.0, "own": jnp.zeros(N)},
        predict,
        losses.squared_error,
        solver=solver,
    )
    fit = jm.fit(model, np.arange(N), y, groups=groups, key=KEY)
    aside = fit.params["own"] == 0
    assert aside.sum() == 30
    assert not set(groups[aside]) & set(groups[~aside])
    assert fit.steps == len(fit.validation) == np.argmin(fit.validation) + 5
    assert_allclose(np.mean((fit.params["shared"] - y[aside]) ** 2), fit.validation.min())


def test_a_stochastic_model_gets_a_key_per_row_and_step():
    def predict(w, row, key):
        return w + (0.0 if key is None else jax.random.normal(key))

    still = solvers.descent(optax.sgd(0.0), steps=400)
    model = models.custom(
        lambda key: 0.0, predict, losses.squared_error, solver=still, stochastic=True
    )
    fit = jm.fit(model, np.zeros(50), np.zeros(50), key=KEY)
    assert_allclose([fit.history.mean(), fit.history.var()], [1, 2 / 50], 0.2)
    assert_array_equal(jm.predict(fit, np.zeros(3)), 0)


@pytest.mark.parametrize("style", ["linen", "nnx"])
def test_flax_modules(style):
    # Flax fails to import beside a JAX that is newer than it is.
    nn, nnx = (
        pytest.importorskip(f"flax.{name}", exc_type=ImportError) for name in ("linen", "nnx")
    )
    x, y = simulate("linear")
    dense = nn.Dense(1)
    init, predict = {
        "linen": (lambda key: dense.init(key, jnp.zeros(4)), dense.apply),
        "nnx": (lambda key: nnx.Linear(4, 1, rngs=nnx.Rngs(key)), lambda module, row: module(row)),
    }[style]
    fit = jm.fit(
        models.custom(init, predict, losses.mse, preprocess=preprocessing.standardize()),
        x,
        y,
        key=KEY,
    )
    assert_allclose(
        jm.predict(fit, x)[:, 0], jm.predict(jm.fit(models.linear(), x, y), x), atol=1e-8
    )
    assert_allclose(fit.preprocessing["mean"], x.mean(0))


def test_polynomial_features_equal_scikit_learns():
    x = simulate("linear")[0]
    ours, theirs = preprocessing.polynomial(3), PolynomialFeatures(3, include_bias=False).fit(x)
    assert_allclose(ours(x), theirs.transform(x))
    assert ours.names(list("abcd")) == theirs.get_feature_names_out(list("abcd")).tolist()
    with pytest.raises(ValueError, match="the limit is"):
        preprocessing.polynomial(9)(np.zeros(100))


def test_a_rare_class_may_be_set_aside():
    x, y = simulate("logistic")
    y[0] = 2
    stopping = solvers.descent(optax.adam(0.05), epochs=5, batch_size=32, holdout=0.5)
    for seed in range(6):
        assert jm.fit(models.mlp(8, solver=stopping), x, y, key=jax.random.key(seed)).usable


def test_bfloat16_trains_nearly_as_float32_does_and_keeps_float32_parameters():
    x, y = simulate("softmax")
    solver, key = solvers.descent(optax.adam(0.02), epochs=20, batch_size=32), jax.random.key(0)
    narrow, wide = (
        jm.fit(models.mlp(8, solver=solver, compute_dtype=dtype), np.float32(x), y, key=key)
        for dtype in ("bfloat16", None)
    )
    assert {leaf.dtype.name for leaf in jax.tree.leaves(narrow.params)} == {"float32"}
    assert 1e-6 < abs(narrow.history / wide.history - 1).max() < 0.02
    with pytest.raises(ValueError, match="compute_dtype must be"):
        models.mlp(8, compute_dtype="float16")


def test_a_custom_models_bfloat16_outputs_are_scored_in_float32():
    def narrow(weights, row):
        return row.astype(jnp.bfloat16) @ weights.astype(jnp.bfloat16)

    x, y = simulate("softmax")
    solver = solvers.descent(optax.adam(0.05), epochs=30)
    found = []
    for predict in narrow, lambda weights, row: row @ weights:
        model = models.custom(
            lambda key: jnp.zeros((4, y.max() + 1)), predict, jm.losses.cross_entropy, solver=solver
        )
        cv = jm.cross_validate(
            model, np.float32(x), y, 3, key=jax.random.key(0), metrics="log_loss"
        )
        assert_allclose(cv.scores["loss"], cv.scores["log_loss"], 1e-5)
        found.append(cv.scores["loss"])
    assert_allclose(*found, 0.01)
