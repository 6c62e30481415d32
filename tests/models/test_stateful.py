"""Models with state give what a loop written by hand gives, and their state sees training rows."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits

import jaxml as jm
from jaxml import losses, models, preprocessing, priors, solvers

KEY = jax.random.key(0)
IMAGES = np.float32(load_digits().images[:192, :, :, None] / 16)
LABELS = load_digits().target[:192]


def linen(dropout):
    nn = pytest.importorskip("flax.linen")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(not train, momentum=0.8)(nn.Conv(4, (3, 3), use_bias=False)(x))
            x = nn.Dropout(dropout, deterministic=not train)(nn.relu(x))
            return nn.Dense(10)(x.reshape(len(x), -1))

    def init(key):
        variables = Net().init(key, IMAGES[:1], False)
        return variables.pop("params"), variables

    def apply(params, state, x, key, train):
        return Net().apply({"params": params, **state}, x, train, rngs=key, mutable=list(state))

    return init, apply


def flax_nnx(dropout):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def init(key):
        rngs = nnx.Rngs(key)
        net = nnx.Sequential(
            nnx.Conv(1, 4, (3, 3), use_bias=False, rngs=rngs),
            nnx.BatchNorm(4, momentum=0.8, rngs=rngs),
            nnx.relu,
            nnx.Dropout(dropout, rngs=rngs),
            lambda x: x.reshape(len(x), -1),
            nnx.Linear(256, 10, rngs=rngs),
        )
        graph, params, rest = nnx.split(net, nnx.Param, ...)
        return params, (graph, rest)

    def apply(params, state, x, key, train):
        net = nnx.merge(state[0], params, state[1], copy=True)
        net.train() if train else net.eval()
        return net(x), (state[0], nnx.state(net, nnx.Not(nnx.Param)))

    return init, apply


def equinox(dropout):
    import equinox as eqx

    def layers(key):
        return eqx.nn.Sequential(
            [
                eqx.nn.Conv2d(1, 4, 3, padding=1, use_bias=False, key=key),
                eqx.nn.BatchNorm(4, "batch", momentum=0.8, mode="batch"),
                eqx.nn.Lambda(jax.nn.relu),
                eqx.nn.Dropout(dropout),
                eqx.nn.Lambda(jnp.ravel),
                eqx.nn.Linear(256, 10, key=jax.random.fold_in(key, 1)),
            ]
        )

    def apply(net, state, x, key, train):
        net = eqx.nn.inference_mode(net, not train)
        rows = jax.vmap(lambda row, key: net(row, state, key=key), 0, (0, None), axis_name="batch")
        return rows(jnp.moveaxis(x, 3, 1), jax.random.split(key, len(x)))

    return eqx.nn.make_with_state(layers), apply


def floats(tree):
    return [a for a in jax.tree.leaves(tree) if getattr(a, "dtype", None) == np.float32]


@pytest.mark.parametrize("framework", [linen, flax_nnx, equinox])
def test_a_convolutional_network_equals_its_own_loop(framework):
    """With one batch an epoch, the order of the rows changes nothing."""
    import equinox as eqx

    (init, apply), optimizer = framework(0.0), optax.sgd(0.1, 0.9)

    @eqx.filter_jit
    def step(params, state, moments):
        def cost(params):
            logits, new = apply(params, state, IMAGES, KEY, True)
            return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean(), new

        slope, state = eqx.filter_grad(cost, has_aux=True)(params)
        change, moments = optimizer.update(slope, moments)
        return eqx.apply_updates(params, change), state, moments

    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        params, state = first = init(KEY)
        solver = solvers.descent(optimizer, epochs=12, batch_size=len(LABELS))
        model = models.stateful(init, apply, losses.cross_entropy, solver=solver)
        fit = jm.fit(model, IMAGES, LABELS, key=KEY, init=first)
        moments = optimizer.init(eqx.filter(params, eqx.is_inexact_array))
        for _ in range(12):
            params, state, moments = step(params, state, moments)
        logits = apply(params, state, IMAGES, KEY, False)[0]
        assert_allclose(jm.predict(fit, IMAGES), logits, atol=2e-3)
    for ours, theirs in zip(floats((fit.params, fit.state)), floats((params, state)), strict=True):
        assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.parametrize("framework", [linen, flax_nnx, equinox])
def test_cross_validation_with_dropout_learns_the_digits(framework):
    solver = solvers.descent(optax.adam(0.02), epochs=10, batch_size=25)
    model = models.stateful(*framework(0.2), losses.cross_entropy, solver=solver)
    with jax.numpy_rank_promotion("allow"):
        cv = jm.cross_validate(model, IMAGES, LABELS, 3, key=KEY, metrics=["accuracy"], keep="fits")
    assert cv.mean["accuracy"] > 0.9
    assert all(leaf.shape[0] == 3 for leaf in floats(cv.fits.state))


@pytest.mark.parametrize("framework", [linen, flax_nnx, equinox])
def test_each_framework_goes_on(framework):
    def fit(epochs, init=None):
        solver = solvers.descent(optax.adam(0.02), epochs=epochs, batch_size=25)
        model = models.stateful(*framework(0.2), losses.cross_entropy, solver=solver)
        return jm.fit(model, IMAGES, LABELS, key=KEY, init=init)

    with jax.numpy_rank_promotion("allow"):
        halves, whole = (jm.predict(each, IMAGES) for each in (fit(1, fit(1)), fit(2)))
    assert_allclose(halves, whole, atol=1e-3)


N = 23
X = np.arange(N, dtype="f4")[:, None]
Y = np.sin(X[:, 0])


def first_counts(key):
    return {"slope": 0.0}, {"seen": np.zeros(N, "int32"), "steps": 0}


def count_rows(params, state, x, key, train):
    seen = state["seen"] + (x.astype(int) == jnp.arange(N)[None]).sum(axis=0)
    return params["slope"] * x[:, 0] / N, {"seen": seen, "steps": state["steps"] + 1}


def counter(optimizer=None, **options):
    solver = solvers.descent(optimizer or optax.sgd(0.1), **{"batch_size": 4} | options)
    return models.stateful(first_counts, count_rows, losses.squared_error, solver=solver)


@pytest.mark.parametrize("length", [{"epochs": 30}, {"steps": 100}])
def test_only_training_rows_reach_the_state_and_none_twice_in_an_epoch(length):
    folds, weight = np.arange(N) % 4, np.float32(np.arange(N) % 7 > 0)
    fits = jm.cross_validate(
        counter(**length), X, Y, folds, weight=weight, key=KEY, keep="fits"
    ).fits
    for fold, fit in enumerate(fits):
        trains = (folds != fold) & (weight > 0)
        per_epoch, seen = trains.sum() // 4, fit.state["seen"]
        assert fit.steps == fit.state["steps"] == length.get("steps", 30 * per_epoch)
        assert_array_equal(seen > 0, trains)
        assert seen.sum() == 4 * fit.steps and seen.max() <= -(-fit.steps // per_epoch)


def test_a_counter_goes_on_counting():
    fit = jm.fit(counter(steps=3), X, Y, key=KEY)
    for init in fit, (fit.params, fit.state | {"steps": np.int32(3)}):
        assert jm.fit(counter(steps=3), X, Y, key=KEY, init=init).state["steps"] == 6


def test_early_stopping_restores_the_state_and_keeps_its_rows_out():
    fit = jm.fit(counter(optax.sgd(1.5), epochs=40, holdout=0.3, patience=5), X, Y, key=KEY)
    assert fit.state["steps"] == 4 * (fit.validation.argmin() + 1) < fit.steps
    assert (fit.state["seen"] == 0).sum() == 7


def test_an_average_keeps_a_state_that_starts_infinite():
    def least(slope, low, x, key, train):
        return slope * x[:, 0], jnp.minimum(low, x.min())

    solver = solvers.descent(optax.sgd(1e-4), steps=3, batch_size=N, average=0.5)
    model = models.stateful(lambda key: (0.0, np.inf), least, losses.mse, solver=solver)
    assert jm.fit(model, X + 2, Y, key=KEY).state == 2


def test_a_prediction_does_not_depend_on_the_other_rows():
    def centred(slope, state, x, key, train):
        return slope * x[:, 0] - x.mean(), state

    solver = solvers.descent(optax.sgd(1e-3), steps=3, batch_size=4)
    model = models.stateful(lambda key: (0.0, None), centred, losses.mse, solver=solver)
    fit = jm.fit(model, X, Y, key=KEY)
    many = np.tile(X, (100, 1))
    assert_allclose(jm.predict(fit, many), (fit.params - 1) * many[:, 0], 1e-5)


def test_the_optimiser_and_the_prior_see_the_parameters_alone():
    def apply(params, state, x, key, train):
        return params["a"] + params["b"] + 0 * x[:, 0], state

    masked = optax.partition(
        {"on": optax.sgd(0.2), "off": optax.set_to_zero()}, dict(a="on", b="off")
    )
    model = models.stateful(
        lambda key: ({"a": 0.0, "b": 1.0}, 5.0),
        apply,
        losses.squared_error,
        solver=solvers.descent(masked, epochs=100, batch_size=N),
        log_prior=priors.parts({"a": priors.normal(0.0, 0.5)}, default=priors.flat()),
        preprocess=preprocessing.standardize(),
    )
    fit = jm.fit(model, X, Y, offset=2.0, key=KEY)
    assert_allclose(fit.params["a"], (Y - 3).sum() / (N + 2), 1e-5)
    assert (fit.params["b"], fit.state) == (1, 5)


def test_it_pickles_and_runs_under_jit_and_grad():
    fit = jm.fit(counter(epochs=2), X, Y, key=KEY)
    assert_array_equal(jm.predict(pickle.loads(pickle.dumps(fit)), X), jm.predict(fit, X))

    def held_out(rate):
        model = counter(optax.sgd(rate), epochs=2)
        return jm.cross_validate(model, X, X[:, 0], np.arange(N) % 2, key=KEY).mean["loss"]

    expected = (held_out(0.31) - held_out(0.29)) / 0.02
    assert_allclose(jax.jit(jax.grad(held_out))(0.3), expected, 2e-2)


@pytest.mark.parametrize(
    ("init", "apply", "message"),
    [
        (lambda key: 0.0, count_rows, r"init returns must be a pair, \(params, state\)"),
        (first_counts, lambda p, s, x, k, t: x[:, 0], r"must be a pair, \(outputs, state\)"),
        (first_counts, lambda p, s, x, k, t: (x.sum(), s), "lead with the rows"),
        (first_counts, lambda p, s, x, k, t: (x[:, 0], s | {"steps": x}), r"\['steps'\] went from"),
        (lambda key: (0.0, 0), lambda p, s, x, k, t: (x[:, 0], s + 0.5), "integers .* to floats"),
        (first_counts, lambda p, s, x, k, t: (x if t else x[:, 0], s), "in training, but"),
    ],
)
def test_functions_of_the_wrong_form_are_named(init, apply, message):
    solver = solvers.descent(optax.sgd(0.1), epochs=1, batch_size=4)
    with pytest.raises(ValueError, match=message):
        jm.fit(models.stateful(init, apply, losses.squared_error, solver=solver), X, Y, key=KEY)


def test_what_would_pad_a_batch_or_split_it_is_refused():
    with pytest.raises(ValueError, match="batch_size="):
        counter(epochs=1, batch_size=None)
    with pytest.raises(ValueError, match="has 11 rows to train on"):
        jm.cross_validate(counter(epochs=1, batch_size=12), X, Y, np.arange(N) % 2, key=KEY)
    traced = jax.jit(lambda w: jm.fit(counter(epochs=1), X, Y, weight=w, key=KEY).status)
    assert traced(np.float32(np.arange(N) < 3)) == jm.Status.BAD_INPUT
    with pytest.raises(ValueError, match="couples rows"):
        jm.fit(counter(optax.contrib.dpsgd(0.1, 1.0, 0.0, 0), epochs=1), X, Y, key=KEY)
    with pytest.raises(ValueError, match="must be a generalised linear model"):
        jm.log_posterior(counter(epochs=1), X, Y)


def test_custom_refuses_a_network_that_changes_its_state():
    nn = pytest.importorskip("flax.linen")
    norm = nn.BatchNorm(use_running_average=False)
    model = models.custom(
        lambda key: norm.init(key, X), lambda v, row: norm.apply(v, row[None]).sum(), losses.mse
    )
    with pytest.raises(ValueError, match=r"models\.stateful"), jax.numpy_rank_promotion("allow"):
        jm.fit(model, X, Y, key=KEY)

    def discarding(variables, row):
        return norm.apply(variables, row[None], mutable=["batch_stats"])[0].sum()

    with pytest.raises(ValueError, match=r"models\.stateful"), jax.numpy_rank_promotion("allow"):
        jm.fit(models.custom(lambda key: norm.init(key, X), discarding, losses.mse), X, Y, key=KEY)
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    for layer in lambda r: nnx.BatchNorm(1, rngs=r), lambda r: nnx.Dropout(0.5, rngs=r):

        def init(key, layer=layer):
            return nnx.Sequential(nnx.Linear(1, 1, rngs=nnx.Rngs(key)), layer(nnx.Rngs(key)))

        with (
            pytest.raises(ValueError, match=r"models\.stateful"),
            jax.numpy_rank_promotion("allow"),
        ):
            jm.fit(models.custom(init, lambda net, row: net(row)[0], losses.mse), X, Y, key=KEY)
