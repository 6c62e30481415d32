import pickle

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxml import priors

W, B = np.float32([[1, -2], [0.5, 3]]), np.float32([0.25, 2])


def test_a_prior_sums_over_the_float_leaves_only():
    params = {"w": W, "rest": [B, 1.5, np.arange(3), "name", None]}
    expected = stats.norm.logpdf([*W.ravel(), *B, 1.5], 1, 2).sum()
    assert_allclose(priors.normal(1, 2)(params), expected, rtol=1e-6)
    assert priors.flat()(params) == 0


def test_a_hyperparameter_may_vary_along_a_leaf_but_not_repeat_it():
    assert_allclose(priors.normal(0, B)(W), stats.norm.logpdf(W, 0, B).sum(), rtol=1e-6)
    with pytest.raises(ValueError, match=r"has shape \(\) but scale has shape \(2,\)"):
        priors.normal(0, B)({"b": 1.0})


def test_precision_follows_the_parameters():
    prior = priors.parts({"w": priors.normal(0, np.array([0.1, 0.3]))}, priors.flat())
    with jax.enable_x64():
        assert prior({"w": W, "b": B}).dtype == jnp.float32
        wide = float(prior({"w": W.astype(float)}))
    assert_allclose(wide, stats.norm.logpdf(W, 0, [0.1, 0.3]).sum(), rtol=1e-14)


def test_the_longest_name_wins_and_a_part_is_taken_whole():
    params = {"layers": [{"w": W, "b": B}, {"w": W, "b": B}], "noise": {"a": 1.0, "c": 2.0}}
    named = {"b": priors.laplace(), "layers.1.b": priors.flat(), "noise": lambda p: p["a"] - p["c"]}
    expected = 2 * stats.norm.logpdf(W).sum() + stats.laplace.logpdf(B).sum() - 1
    assert_allclose(jax.jit(priors.parts(named, priors.normal()))(params), expected, rtol=1e-6)


def test_parts_of_an_equinox_module():
    module = jax.eval_shape(lambda: eqx.nn.Linear(2, 2, key=jax.random.key(0)))
    module = eqx.nn.Sequential([jax.tree.unflatten(jax.tree.structure(module), [W, B])])
    prior = priors.parts({"weight": priors.normal(), "bias": priors.flat()})
    assert_allclose(prior(module), stats.norm.logpdf(W).sum(), rtol=1e-6)


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"w": priors.flat(), "bias": priors.flat()}, r"names \['bias'\]"),
        ({"w": priors.flat()}, "no prior for 'b'"),
        ({"w": priors.flat(), "b": lambda b: -b}, "must be a scalar"),
        ({"w": 1.0}, "must be a function"),
    ],
)
def test_mistakes_in_parts(named, message):
    with pytest.raises(ValueError, match=message):
        priors.parts(named)({"w": W, "b": B})


def test_a_prior_is_a_pytree_that_compiles_once_and_pickles():
    def make(scale):
        return priors.parts({"w": priors.normal(0, scale), "b": jnp.sum})

    chex.clear_trace_counter()
    evaluate = jax.jit(chex.assert_max_traces(lambda prior: prior({"w": W, "b": B}), n=1))
    for scale in (1.0, 3.0):
        expected = stats.norm.logpdf(W, 0, scale).sum() + B.sum()
        assert_allclose(evaluate(make(scale)), expected, rtol=1e-6)
    restored = pickle.loads(pickle.dumps(priors.parts({"w": priors.normal(0, 3.0)})))
    assert_allclose(restored({"w": W}), stats.norm.logpdf(W, 0, 3).sum(), rtol=1e-6)
