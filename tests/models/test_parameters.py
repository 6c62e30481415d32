"""Which of a user's parameters are fitted, at what width, and what preprocessing may learn."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml as jm
from jaxml import losses, models, preprocessing, solvers

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(30, 3)) + 4
Y = X @ [1.0, -2.0, 0.5]
ADAM = solvers.descent(optax.adam(0.05), steps=5)


def custom(init, predict, **options):
    return models.custom(init, predict, losses.squared_error, **options)


@pytest.mark.parametrize("start", [0, [0, 0.5], np.array([0, 1]), {"a": np.int64(0)}])
def test_minimize_fits_whole_numbers(start):
    fit = jm.minimize(lambda p: sum(jnp.sum((a - 2.5) ** 2) for a in jax.tree.leaves(p)), start)
    assert_allclose(np.hstack(jax.tree.leaves(fit.params)), 2.5)


def test_a_bare_integer_in_a_model_could_mean_either():
    line = lambda p, row: row @ p["w"] + p["b"]  # noqa: E731
    with pytest.raises(ValueError, match=r"\['b'\] is the Python integer 0\. Write 0\.0.*int64"):
        jm.fit(custom(lambda key: {"w": jnp.zeros(3), "b": 0}, line), X, Y)
    kept = jm.fit(custom(lambda key: {"w": jnp.zeros(3), "b": np.int64(0)}, line), X, Y + 1)
    assert kept.params["b"] == 0


def test_a_module_keeps_its_integers():
    class Scaled(eqx.Module):
        w: jax.Array
        times: int

    fit = jm.fit(custom(lambda key: Scaled(jnp.zeros(3), 2), lambda m, r: m.times * r @ m.w), X, Y)
    assert fit.params.times == 2
    assert_allclose(fit.params.w, [0.5, -1, 0.25])


def test_a_key_among_the_parameters_comes_back_as_a_key():
    def predict(p, row):
        return row @ p["w"] * jax.random.uniform(p["key"], minval=1, maxval=2)

    model = custom(lambda key: {"w": jnp.zeros(3), "key": key}, predict)
    fit = jm.fit(model, X, Y, key=KEY)
    assert_allclose(jm.predict(fit, X), Y)
    assert_allclose(predict(fit.params | {"w": np.float32(fit.params["w"])}, X[0]), Y[0], 1e-5)
    assert jm.cross_validate(model, X, Y, np.arange(30) % 2, key=KEY).mean["loss"] < 1e-20


def test_running_statistics_of_flax_nnx_are_kept():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind the newest JAX.

    def init(key):
        return nnx.BatchNorm(3, use_running_average=True, rngs=nnx.Rngs(key))

    norm = jm.fit(custom(init, lambda net, row: net(row).sum(), solver=ADAM), X, Y, key=KEY).params
    assert_array_equal([norm.mean[...], norm.var[...]], [[0] * 3, [1] * 3])
    assert np.all(norm.scale[...] != 1)


def test_running_statistics_of_flax_linen_are_kept():
    linen = pytest.importorskip("flax.linen", exc_type=ImportError)
    layer = linen.BatchNorm(use_running_average=True)
    model = custom(
        lambda key: layer.init(key, X[0]), lambda v, r: layer.apply(v, r)[0], solver=ADAM
    )
    variables = jm.fit(model, X, Y, key=KEY).params
    assert_array_equal(variables["batch_stats"]["mean"], 0)
    assert variables["params"]["bias"][0] != 0


def noisy(w, row, key):
    return row @ w if key is None else (row * jax.random.bernoulli(key, 0.8, (3,))) @ w


RANDOM = {
    "mlp": models.mlp(
        4, dropout=0.3, solver=solvers.descent(optax.sgd(0.1), steps=3, batch_size=8)
    ),
    "custom": custom(lambda key: jax.random.normal(key, (3,)), noisy, stochastic=True, solver=ADAM),
    "k-means": models.kmeans(5, restarts=1),
}


@pytest.mark.parametrize("name", RANDOM)
def test_one_key_gives_one_fit_at_either_width(name):
    wide, narrow = (jm.fit(RANDOM[name], x, Y, key=KEY) for x in (X, np.float32(X)))
    assert_allclose(jm.predict(wide, X), jm.predict(narrow, X), atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_parameters_set_the_width_of_a_model_of_tokens(dtype):
    tokens, y = np.arange(40).reshape(20, 2) % 3, np.arange(20.0)
    make = lambda scale=1: custom(lambda key: jnp.zeros(3, dtype), lambda p, row: p[row].sum())  # noqa: E731
    fit, folds = jm.fit(make(), tokens, y), np.arange(20) % 2
    results = [
        fit.params,
        jm.predict(fit, tokens),
        jm.laplace(fit, tokens, y).se,
        jm.objective(make(), tokens, y)(fit.params),
        jm.cross_validate(make, tokens, y, folds, grid={"scale": [1]}).mean["loss"],
        jm.fit(jm.tune(make, folds, grid={"scale": [1]}), tokens, y).params,
    ]
    assert {str(result.dtype) for result in results} == {dtype}


def centred(learn):
    step = preprocessing.Preprocessor(learn, lambda state, row: row - state)
    return custom(lambda key: jnp.zeros(3), jnp.dot, preprocess=[step, preprocessing.standardize()])


@pytest.mark.parametrize(
    "learn",
    [
        lambda x, weight: x.mean(0),
        lambda x, weight: jnp.median(x, 0),
        lambda x, weight: jnp.average(x, 0, weight) / x.std(0),
    ],
)
def test_a_preprocessor_that_learns_from_padding_is_refused(learn):
    with pytest.raises(ValueError, match="must use the weights"):
        jm.cross_validate(centred(learn), X, Y, np.arange(30) % 3)
    assert not jax.jit(lambda x: jm.fit(centred(learn), x, Y).usable)(np.float32(X))


def test_a_preprocessor_that_padding_cannot_move_needs_no_weights():
    fit = jm.fit(centred(lambda x, weight: x.max(0)), X, Y, weight=np.arange(30) < 9)
    assert_array_equal(fit.preprocessing[0], X[:9].max(0))


@pytest.mark.parametrize(
    "draw",
    [
        lambda key: jax.random.randint(key, (3,), 0, 100) / 100,
        lambda key: jax.random.choice(key, jnp.arange(9.0), (3,)),
        lambda key: jax.random.dirichlet(key, jnp.ones(3)),
        lambda key: jax.random.t(key, 3.0, (3,)),
    ],
    ids=["randint", "choice", "dirichlet", "t"],
)
def test_one_key_gives_one_start_at_either_width(draw):
    model = custom(draw, jnp.dot, solver=solvers.descent(optax.sgd(0.0), steps=1))
    assert_allclose(*(jm.fit(model, X.astype(t), Y, key=KEY).params for t in "fd"), 1e-4)


def test_one_key_gives_one_sample_at_either_width():
    def samples(x):
        errors = jm.laplace(jm.fit(models.linear(), x, Y + X[:, 0] ** 2), x, Y + X[:, 0] ** 2)
        coin = jm.conjugate.beta(2, 2).update((x[:, 0] > 0).astype(x.dtype))
        return errors.sample(KEY, 5).intercept, coin.sample(KEY, 5)

    assert_allclose(*(samples(X.astype(t)) for t in "fd"), 1e-3)
