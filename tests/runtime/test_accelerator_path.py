"""What a GPU or TPU would run, on any backend: its results, its work and its memory."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from datasets import FOLDS, simulate
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import losses, models, solvers
from jaxml._programs import memory
from jaxml._runtime import batching

KEY = np.zeros(2, np.uint32)
X, Y = simulate("linear")


def as_an_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def network(rate):
    solver = solvers.descent(optax.adam(rate), epochs=9, batch_size=16, holdout=0.2, patience=1)
    return models.mlp(3, solver=solver)


@pytest.mark.parametrize(
    ("model", "y", "grid"),
    [(network, Y, {"rate": [0.01, 0.5]}), (models.kmeans(3, restarts=2), None, None)],
    ids=["patience", "k-means"],
)
def test_fits_that_stop_at_different_times_are_not_changed_by_each_other(
    model, y, grid, monkeypatch
):
    def fits():
        cv = jm.cross_validate(model, X, y, FOLDS, grid=grid, key=KEY, keep="fits")
        return cv.scores["loss"], cv.fits.steps

    expected = fits()
    as_an_accelerator(monkeypatch)
    assert len(np.unique(expected[1])) > 1
    assert_allclose(fits(), expected, 1e-9)


@pytest.mark.parametrize("seeds", [1, 4])
def test_patience_saves_the_work(seeds, monkeypatch):
    steps = []

    def update(gradient, state, params=None):
        jax.debug.callback(lambda: steps.append(1))
        return jax.tree.map(jnp.zeros_like, gradient), state

    idle = optax.GradientTransformation(optax.identity().init, update)
    solver = solvers.descent(idle, epochs=500, holdout=0.2, patience=2)
    model = models.custom(lambda key: jnp.zeros(4), jnp.dot, losses.squared_error, solver=solver)
    as_an_accelerator(monkeypatch)
    jm.cross_validate(model, X, Y, [(FOLDS > 0, FOLDS == 0)], key=KEY, seeds=seeds)
    jax.effects_barrier()
    assert 0 < len(steps) <= 4 * seeds


def test_only_many_fits_are_vectorised_and_as_many_as_memory_allows(monkeypatch):
    as_an_accelerator(monkeypatch)
    monkeypatch.setattr(memory, "on_device", lambda: 2**30)
    small, large = (jax.ShapeDtypeStruct((n, 256), "f4") for n in (2**4, 2**13))
    assert [batching.at_once(count, small) for count in (1, 3, 50, 2000)] == [1, 1, 50, 1000]
    assert batching.at_once(2000, large) == 8


@pytest.mark.parametrize(
    ("model", "labelled"),
    [
        (models.kmeans(8), False),
        (models.logistic(1.0), True),
        (
            models.custom(lambda key: jnp.zeros(64), jnp.dot, losses.mse, solver=solvers.lbfgs()),
            True,
        ),
    ],
    ids=["k-means", "logistic", "lbfgs"],
)
def test_memory_is_a_few_times_the_data(model, labelled, monkeypatch):
    as_an_accelerator(monkeypatch)
    x, y = jax.ShapeDtypeStruct((400_000, 64), "f4"), np.arange(400_000) % 2 if labelled else None
    monkeypatch.setattr(memory, "on_device", lambda: 40 * memory.size_of(x))

    def loss(x):
        return jm.cross_validate(model, x, y, np.arange(len(x)) % 8, key=KEY).mean["loss"]

    used = jax.jit(loss).lower(x).compile().memory_analysis().temp_size_in_bytes
    assert used < 8 * memory.size_of(x)


def test_the_data_cross_once(monkeypatch, beside_device):
    x, y = simulate("logistic", n=20_000)
    sizes, device_put = [], jax.device_put

    def counted(arrays, *args, **options):
        sizes.extend(a.size for a in jax.tree.leaves(arrays) if isinstance(a, np.ndarray))
        return device_put(arrays, *args, **options)

    monkeypatch.setattr(jax, "device_put", counted)
    jm.cross_validate(models.logistic(1.0), x, y, np.arange(len(y)) % 3, metrics="roc_auc")
    assert sizes.count(x.size) == 1
