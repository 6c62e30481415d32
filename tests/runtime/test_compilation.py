"""A second call with the same shapes compiles nothing, and is never stale."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from datasets import N, simulate
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import losses, metrics, models, solvers
from jaxml.families import _binary as families


def test_new_data_folds_and_grids_compile_nothing(compilations, compiled):
    def run(seed):
        groups = np.random.default_rng(seed).integers(0, 12, N)
        folds = jm.kfold(None, N, 4, groups=groups)
        grid = {"l2": [0.1 * seed, 1 + seed]}
        return jm.cross_validate(
            models.logistic,
            *simulate("logistic", seed),
            folds,
            grid=grid,
            metrics=[metrics.accuracy],
        )

    first = run(1)
    compilations.clear()
    assert not np.allclose(run(2).mean["loss"], first.mean["loss"])
    assert compilations == []


def test_fresh_closures_and_optimisers_compile_nothing(compilations):
    def run(gain, rate):
        model = models.custom(
            lambda key: 1.0,
            lambda w, row: gain * jax.nn.relu(w * row),
            losses.squared_error,
            solver=solvers.descent(optax.sgd(rate), steps=1),
        )
        return jm.predict(jm.fit(model, [1.0], [0.0]), [1.0])

    assert_allclose(run(2.0, 0.1), 2 * (1 - 0.1 * 8))
    compilations.clear()
    assert_allclose(run(3.0, 0.01), 3 * (1 - 0.01 * 18))
    assert compilations == []


def test_changed_state_is_seen():
    state = {"target": np.array([1.0, 2.0]), "power": 2}

    def fun(v):
        return jnp.sum((v - state["target"]) ** state["power"])

    def step():
        return jm.minimize(fun, np.zeros(2), solvers.descent(optax.sgd(0.01), steps=1)).params

    assert_allclose(step(), [0.02, 0.04])
    state["target"][0] = 3.0
    assert_allclose(step(), [0.06, 0.04])
    state["power"] = 4
    assert_allclose(step(), [1.08, 0.32])


def test_a_change_in_a_derivative_rule_alone_is_seen():
    def step(gain):
        scaled = jax.custom_vjp(lambda v: v)
        scaled.defvjp(lambda v: (v, None), lambda _, g: (gain * g,))
        return jm.minimize(
            lambda v: scaled(v) ** 2, 1.0, solvers.descent(optax.sgd(0.1), steps=1)
        ).params

    assert_allclose([step(1.0), step(2.0)], [0.8, 0.6])


def test_classes_with_the_same_fields_cannot_share_a_program():
    kinds = families.Bernoulli, families.Binomial, families.Probit
    for one in kinds:
        for other in kinds:
            assert (jax.tree.structure(one()) == jax.tree.structure(other())) == (one is other)
