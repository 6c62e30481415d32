"""Clustering and the Bayes classifiers run on NumPy, and give what their compiled form does."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml as jm
from jaxml import models
from jaxml._math import threefry

MODELS = {
    "kmeans": models.kmeans(4),
    "full": models.gaussian_mixture(3, restarts=3),
    "tied": models.gaussian_mixture(3, "tied", restarts=1),
    "spherical": models.gaussian_mixture(3, "spherical", restarts=2),
    "linear": models.discriminant(classes=3),
    "quadratic": models.discriminant("quadratic", classes=3, shrinkage=0.1),
    "gaussian": models.naive_bayes(classes=3),
    "multinomial": models.naive_bayes("multinomial", classes=3),
    "bernoulli": models.naive_bayes("bernoulli", classes=3),
    "categorical": models.naive_bayes("categorical", classes=3, categories=4),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_host_compiles_nothing_and_agrees_with_jit(name, compilations):
    rng, key = np.random.default_rng(0), jax.random.key(3)
    y, folds = rng.integers(3, size=301), np.arange(301) % 3
    x = rng.normal(size=(301, 4)) + 4 * np.eye(3, 4)[y]
    if name in ("multinomial", "bernoulli", "categorical"):
        x = x.round().clip(0, 1 if name == "bernoulli" else 3)
    weight = rng.integers(0, 3, 301)

    def run(x):
        fit = jm.fit(MODELS[name], x, y, key=key, weight=weight)
        scores = jm.cross_validate(MODELS[name], x, y, folds, key=key).scores["loss"]
        return fit.objective, jm.predict(fit, x), scores

    compilations.clear()
    eager = run(x)
    assert compilations == []
    with jax.enable_x64(True):
        for ours, traced in zip(eager, jax.jit(run)(x), strict=True):
            assert_allclose(ours, traced, 1e-6, 1e-8)


@pytest.mark.parametrize("partitionable", [False, True])
def test_the_hosts_keys_are_jaxs(partitionable):
    data = np.array([7, 2**31 + 5], np.uint32)
    with jax.threefry_partitionable(partitionable):
        key = jax.random.wrap_key_data(data)
        assert_array_equal(threefry.split(data), jax.random.key_data(jax.random.split(key)))
        assert_array_equal(threefry.words(data, 7), jax.random.bits(key, (7,), "uint32"))
