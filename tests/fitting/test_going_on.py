"""Two fits joined by `init=` equal one, and schedules and averages follow their formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import MinMaxScaler

import jaxml as jm
from jaxml import losses, models, preprocessing, solvers

KEY = jax.random.key(3)
_rng = np.random.default_rng(0)
X = _rng.normal(size=(50, 3)) * [1, 10, 0.1] + 5
Y = X @ [1, 0.1, -5] + _rng.normal(size=50)


def network(solver):
    return models.mlp(4, dropout=0.2, l2=0.1, solver=solver)


def line(solver):
    return models.linear(1.0, solver=solver)


def normalised(solver):
    def apply(w, mean, x, key, train):
        centre = x.mean(axis=0) if train else mean
        noise = jax.random.normal(key, (len(x),)) * train
        return (x - centre[None]) @ w / 10 + noise, 0.9 * mean + 0.1 * centre

    def init(key):
        return jax.random.normal(key, (3,)), jnp.zeros(3)

    return models.stateful(init, apply, losses.squared_error, solver=solver)


FADING = optax.cosine_decay_schedule(1.0, 12)
CASES = {
    "schedule inside": (network, optax.adam(optax.linear_schedule(0.05, 0, 60)), "epochs", {}),
    "steps within an epoch": (network, optax.adam(0.05), "steps", {"schedule": FADING}),
    "state and average": (
        normalised,
        optax.adam(0.05),
        "epochs",
        {"average": 0.9, "schedule": FADING},
    ),
    "early stopping": (normalised, optax.adam(0.5), "epochs", {"holdout": 0.3, "patience": 6}),
    "its own noise": (line, optax.noisy_sgd(0.05, key=0), "steps", {"batch_size": None}),
    "two sequences": (line, optax.contrib.schedule_free_adamw(0.1), "epochs", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_two_halves_equal_the_whole(case):
    make, optimizer, unit, options = CASES[case]

    def fit(length, init=None):
        solver = solvers.descent(optimizer, **{unit: length, "batch_size": 16} | options)
        return jm.fit(make(solver), X, Y, key=KEY, init=init)

    whole, halves = fit(12), fit(6, fit(6))
    assert (halves.steps, halves.status) == (whole.steps, whole.status)
    for name in "params", "state", "history", "validation", "objective":
        ours, expected = (getattr(each, name) for each in (halves, whole))
        jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-10, 1e-12), ours, expected)


def test_minimize_goes_on_and_takes_a_new_rate_even_if_it_is_injected():
    def run(rate, start):
        solver = solvers.descent(optax.inject_hyperparams(optax.sgd)(rate), steps=1)
        return jm.minimize(lambda v: v**2 / 2, start, solver)

    second = run(0.25, run(0.5, 8.0))
    assert (second.params, second.steps, second.history.tolist()) == (3, 2, [32, 8])


@pytest.mark.parametrize("optimizer", [optax.sgd(1e-9), optax.lookahead(optax.sgd(1e-9), 2, 0.5)])
def test_other_rows_start_from_the_same_predictions(optimizer):
    model = line(solvers.descent(optimizer, steps=4))
    first = jm.fit(model, X, Y, init=(np.array([1, 0.1, -5]), 2.0))
    assert_allclose(
        jm.predict(jm.fit(model, 3 * X - 7, Y, init=first), X), jm.predict(first, X), atol=1e-4
    )


def plane(preprocess, solver):
    return models.custom(
        lambda key: jnp.ones(3), jnp.dot, losses.squared_error, preprocess=preprocess, solver=solver
    )


STILL = solvers.descent(optax.sgd(1e-12), steps=1)


@pytest.mark.parametrize(
    "make",
    [
        lambda solver: plane([jnp.sinh, preprocessing.standardize(), jnp.tanh], solver),
        lambda solver: models.linear(preprocess=[MinMaxScaler(), jnp.square], solver=solver),
        lambda solver: models.linear(preprocess=preprocessing.formula("bs(a, 4)"), solver=solver),
        lambda solver: models.mlp(3, preprocess=preprocessing.standardize(), solver=solver),
    ],
    ids=["custom", "transformer", "formula", "network"],
)
def test_other_rows_keep_the_preprocessing(make):
    table = pd.DataFrame(X, columns=["a", "b", "c"])
    first = jm.fit(make(solvers.descent(optax.sgd(0.05), steps=5)), table, Y, key=KEY)
    upper = X[:, 0] > 5
    second = jm.fit(make(STILL), table[upper], Y[upper], key=KEY, init=first)
    assert_allclose(jm.predict(second, table), jm.predict(first, table), atol=1e-6)


def test_errors_and_files_use_the_preprocessing_that_was_kept(tmp_path):
    model = plane(preprocessing.standardize(), None)
    fit = jm.fit(model, X[:20], Y[:20], init=jm.fit(model, X, Y))
    design = ((X - X.mean(0)) / X.std(0))[:20]
    coef, squares, *_ = np.linalg.lstsq(design, Y[:20])
    assert_allclose(fit.params, coef, 1e-6)
    jm.save(fit, tmp_path / "fit")
    errors = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * squares / 17)
    for each in fit, jm.load(tmp_path / "fit", like=model):
        assert_allclose(jm.laplace(each, X[:20], Y[:20]).se, errors, 1e-6)


def test_other_preprocessing_is_refused():
    table = pd.DataFrame(X, columns=["a", "b", "c"])
    one, two = (models.linear(preprocess=preprocessing.formula(f)) for f in ("a", "a + b"))
    plain, scaled = plane(None, STILL), plane(preprocessing.standardize(), STILL)
    for pair in (one, two), (one, models.linear()), (plain, scaled):
        for first, second in pair, pair[::-1]:
            with pytest.raises(ValueError, match="other preprocessing"):
                jm.fit(second, table, Y, init=jm.fit(first, table, Y))


def test_the_default_network_goes_on_learning():
    y = np.sin(3 * X[:, 0])
    first = jm.fit(models.mlp(16), X, y, key=KEY)
    second = jm.fit(models.mlp(16), X, y, key=KEY, init=first)
    assert second.steps == 2 * first.steps and second.objective < 0.95 * first.objective


def test_a_schedule_that_has_ended_is_not_silent():
    model = line(solvers.descent(optax.adam(optax.cosine_decay_schedule(0.1, 5)), steps=5))
    first = jm.fit(model, X, Y)
    with pytest.warns(jm.FitWarning, match="changed no parameter"):
        jm.fit(model, X, Y, init=first)


def test_other_solvers_start_from_the_parameters():
    def curve(solver):
        return models.custom(lambda key: jnp.zeros(3), jnp.dot, losses.mse, solver=solver)

    exact = jm.fit(curve(solvers.newton()), X, Y)
    stepped = jm.fit(curve(solvers.descent(optax.sgd(1e-4), steps=2)), X, Y, init=exact)
    assert_allclose(stepped.params, np.linalg.lstsq(X, Y)[0], 1e-8)
    assert jm.fit(curve(solvers.newton()), X, Y, init=stepped).steps < exact.steps + 1


def test_a_fit_that_meant_something_else_is_refused():
    sgd, adam = (solvers.descent(make(0.1), steps=1) for make in (optax.sgd, optax.adam))
    table = pd.DataFrame({"a": X[:, 0], "b": np.where(Y.mean() < Y, "u", "v")})
    labels = np.arange(50) % 2
    first = jm.fit(models.softmax(1.0, solver=adam), table, labels)
    for solver, x, y, message in [
        (sgd, table, labels, r"init=fit\.params"),
        (adam, table, labels + 1, "classes="),
        (adam, table[["b", "a"]], labels, "column 'a'"),
        (adam, table.replace("v", "w"), labels, r"term 'b\[v\]'"),
    ]:
        with pytest.raises(ValueError, match=message):
            jm.fit(models.softmax(1.0, solver=solver), x, y, init=first)


def sloping(**options):
    """Each step adds the schedule's value to the one parameter."""
    solver = solvers.descent(optax.sgd(1.0), **options)
    return models.custom(lambda key: 0.0, lambda p, row: p, lambda p, y: -p, solver=solver)


def test_a_schedule_counts_each_folds_own_epochs():
    folds, sizes = np.repeat([0, 1], [10, 40]), (8, 2)
    model = sloping(epochs=3, batch_size=5, schedule=lambda epoch: epoch**2)
    found = jm.cross_validate(model, X, Y, folds, key=KEY, keep="fits").fits.params
    assert_allclose(found, [np.sum((np.arange(3 * size) / size) ** 2) for size in sizes])
    with pytest.raises(ValueError, match="schedule cannot scale the updates of lookahead"):
        lookahead = optax.lookahead(optax.sgd(0.1), 2, 0.5)
        jm.fit(line(solvers.descent(lookahead, steps=1, schedule=FADING)), X, Y)


def test_the_average_weighs_the_steps_geometrically():
    decays, steps = [0.0, 0.5, 0.99], np.arange(1, 8)
    grid = {"average": decays}
    cv = jm.cross_validate(
        lambda average: sloping(steps=7, average=average), X, Y, 2, key=KEY, grid=grid
    )
    expected = [np.average(steps, weights=decay ** (7 - steps)) for decay in decays]
    assert_allclose(-cv.mean["loss"], expected)


def test_going_on_under_jit():
    model = line(solvers.descent(optax.adam(0.1), steps=3))
    traced = jax.jit(lambda x: jm.fit(model, x, Y, init=jm.fit(model, x, Y)))(X)
    whole = jm.fit(line(solvers.descent(optax.adam(0.1), steps=6)), X, Y)
    assert_allclose(traced.history, whole.history, 1e-4)
    assert_array_equal(traced.steps, 6)


def test_a_slow_divergence_is_seen_across_calls():
    def run(start):
        return jm.minimize(jnp.square, start, solvers.descent(optax.sgd(1.01), steps=50))

    first = run(1.0)
    with pytest.warns(jm.FitWarning, match="diverged"):
        assert first.usable and not run(run(first)).usable


def test_the_derivative_in_the_later_rows_weights():
    model, change = line(solvers.descent(optax.sgd(0.1, 0.5), steps=3)), np.cos(np.arange(50))
    first = jm.fit(model, X, Y)

    def coef(size):
        return jm.fit(model, X, Y, weight=1 + size * change, init=first).params.coef

    with jax.enable_x64(True):
        assert_allclose(jax.jacfwd(coef)(0.0), (coef(1e-4) - coef(-1e-4)) / 2e-4, 1e-4)


def test_the_winner_of_a_search_goes_on_but_the_search_does_not():
    def model(width):
        return models.mlp(width, solver=solvers.descent(optax.adam(0.01), steps=3))

    tuned = jm.tune(model, 2, grid={"width": [2, 3]})
    first = jm.fit(tuned, X, Y, key=KEY)
    assert jm.fit(model(**first.hyper), X, Y, key=KEY, init=first).steps == 6
    with pytest.raises(ValueError, match="cannot go on"):
        jm.fit(jm.tune(model, 2, grid={"width": [first.hyper["width"]]}), X, Y, key=KEY, init=first)


def test_without_the_average_it_goes_on_from_the_fits_parameters():
    first = jm.fit(sloping(steps=10, average=0.8), X, Y)
    assert_allclose(jm.fit(sloping(steps=2), X, Y, init=first).params, first.params + 2)


@pytest.mark.parametrize("preprocess", [None, preprocessing.formula("a + site")])
@pytest.mark.parametrize("make", [models.linear, lambda **k: models.mlp(3, solver=STILL, **k)])
def test_rows_that_lack_a_level_are_refused_by_its_name(make, preprocess):
    table = pd.DataFrame({"a": X[:, 0], "site": np.resize(["east", "north", "west"], 50)})
    model, rest = make(preprocess=preprocess), table["site"].to_numpy() != "west"
    first = jm.fit(model, table, Y, key=KEY)
    with pytest.raises(ValueError, match=r"init was fitted with .*site\[(T.)?west\]"):
        jm.fit(model, table[rest], Y[rest], key=KEY, init=first)


def test_rows_that_lack_a_class_are_refused_by_name():
    labels, model = np.arange(50) % 3, models.softmax(1.0)
    with pytest.raises(ValueError, match=r"fitted to the classes \(0, 1, 2\)"):
        jm.fit(model, X[labels > 0], labels[labels > 0], init=jm.fit(model, X, labels))
