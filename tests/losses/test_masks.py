"""The losses' `where=` and `axis=`, and the layouts of a mixture."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from jaxml import likelihoods, losses

_rng = np.random.default_rng(0)
WHERE = _rng.random((3, 4)) < 0.6
Z, SCORES = (_rng.normal(size=shape).astype("f4") for shape in ((3, 4, 5), (3, 4)))
SOFT, LABELS = special.softmax(Z[::-1], axis=-1), _rng.integers(0, 5, (3, 4))
CASES = {
    "squared": (losses.squared_error, SCORES, SCORES[::-1]),
    "absolute": (losses.absolute_error, SCORES, SCORES[:, ::-1]),
    "huber": (losses.huber, SCORES, SCORES[::-1]),
    "pinball": (losses.pinball, SCORES, SCORES[:, ::-1]),
    "hinge": (losses.hinge, SCORES, LABELS % 2),
    "binary": (losses.binary_cross_entropy, SCORES, LABELS % 2),
    "labels": (losses.cross_entropy, Z, LABELS),
    "smoothed": (functools.partial(losses.cross_entropy, smoothing=0.1), Z, LABELS),
    "soft": (losses.cross_entropy, Z, SOFT),
    "kl": (losses.kl_divergence, Z, SOFT),
    "entropy": (losses.entropy, Z),
    "pseudo": (functools.partial(losses.pseudo_label, threshold=0.3), Z),
}


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize("name", CASES)
def test_a_masked_entry_has_value_and_gradient_zero(name, junk):
    loss, *clean = CASES[name]
    dirty = [array.copy() for array in clean]
    for array in dirty:
        array[~WHERE] = junk if array.dtype.kind == "f" else -100
    expected = np.where(WHERE, loss(*clean), 0)
    assert_allclose(loss(*dirty, where=WHERE), expected, 1e-6)

    @jax.jit
    def total(where, *arrays):
        return jax.value_and_grad(lambda a: loss(a, *arrays[1:], where=where).sum())(arrays[0])

    value, slope = total(WHERE, *dirty)
    assert_allclose(value, expected.sum(), 1e-5)
    assert_allclose(
        slope, jax.grad(lambda a: loss(a, *clean[1:])[WHERE].sum())(clean[0]), atol=1e-6
    )
    assert_array_equal(slope[~WHERE], 0)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[1] is Z])
@pytest.mark.parametrize("axis", [0, 1, -2])
def test_the_classes_may_lie_on_any_axis(name, axis):
    loss, *arrays = CASES[name]
    moved = [np.moveaxis(a, -1, axis) if a.ndim == 3 else a for a in arrays]
    assert_allclose(loss(*moved, axis=axis, where=WHERE), loss(*arrays, where=WHERE), 1e-6)


def test_mse_averages_the_entries_that_count():
    where, target = Z > 0, np.where(Z > 0, 1, np.nan)
    where[0] = False
    squares = np.ma.array((Z - 1) ** 2, mask=~where)
    for axis in -1, (1, 2):
        assert_allclose(
            losses.mse(Z, target, where=where, axis=axis), squares.mean(axis).filled(0), 1e-5
        )
    assert_allclose(
        losses.smooth_labels(np.eye(2, 3).T, 0.3, axis=0), 0.7 * np.eye(2, 3).T + 0.1, 1e-6
    )


def test_what_counts_is_still_checked_and_a_mask_is_never_guessed_at():
    with pytest.raises(ValueError, match="class label"):
        losses.cross_entropy(Z, np.where(WHERE, -100, 0), where=WHERE)
    for where in WHERE[0], Z > 0:
        with pytest.raises(ValueError, match="where has shape"):
            losses.cross_entropy(Z, LABELS, where=where)
    with pytest.raises(ValueError, match="true or false"):
        losses.squared_error(SCORES, SCORES, where=LABELS)
    with pytest.raises(ValueError, match="axis must be"):
        losses.cross_entropy(Z, LABELS, axis=3)


def by_row(n, k):
    rng = np.random.default_rng(n)
    y, (logits, loc), scale = rng.normal(size=n), rng.normal(size=(2, n, k)), np.arange(1.0, k + 1)
    terms = stats.norm.logpdf(y[:, None], loc, scale) + special.log_softmax(logits, axis=1)
    return y, logits, loc, scale, special.logsumexp(terms, axis=1)


def test_a_mixture_takes_logits_and_parameters_for_each_row():
    y, logits, loc, scale, expected = by_row(5, 3)
    mixture = functools.partial(likelihoods.mixture, y, components=likelihoods.normal, scale=scale)
    assert_allclose(mixture(logits=logits, loc=loc), expected, 1e-5)
    assert_allclose(jax.jit(mixture)(logits=logits + 50, loc=loc.T), expected, 1e-4)
    assert_allclose(mixture(np.exp(logits), loc=loc), expected, 1e-5)
    shared = mixture(logits=logits, loc=loc[:, :1], scale=1.0)
    assert_allclose(shared, stats.norm.logpdf(y, loc[:, 0]), 1e-5)


def test_as_many_rows_as_components_must_say_which_is_which():
    y, logits, loc, scale, expected = by_row(3, 3)
    mixture = functools.partial(likelihoods.mixture, y, components=likelihoods.normal, scale=scale)
    with pytest.raises(ValueError, match=r"per_row=\('loc',\)"):
        mixture(logits=logits, loc=loc)
    assert_allclose(mixture(logits=logits, loc=loc, per_row="loc"), expected, 1e-5)
    assert_allclose(mixture(logits=logits, loc=loc.T, per_row=()), expected, 1e-5)
    with pytest.raises(ValueError, match="per_row names"):
        mixture(logits=logits, loc=loc, per_row="scale")


def test_a_vector_parameter_is_not_taken_for_rows():
    y, loc = np.float32([[0, 1], [2, 0.5]]), np.float32([[0, 0], [1, 2]])
    cov = np.float32([np.eye(2), 2 * np.eye(2)])
    found = likelihoods.mixture(y, [1, 3], likelihoods.multivariate_normal, loc=loc, cov=cov)
    densities = [stats.multivariate_normal(*each).pdf(y) for each in zip(loc, cov, strict=True)]
    assert_allclose(found, np.log(np.dot([0.25, 0.75], densities)), 1e-5)


def test_extreme_logits_and_a_family_that_has_its_own():
    def value(logits):
        return likelihoods.mixture(
            40.0, logits=logits, components=likelihoods.normal, loc=[0, 40, 40], scale=1
        )

    logits = jnp.array([0, -300, -jnp.inf])
    assert_allclose(value(logits), -300 + stats.norm.logpdf(0), 1e-6)
    assert_allclose(jax.grad(value)(logits), [-1, 1, 0], atol=1e-6)
    coins = likelihoods.mixture(1, [1, 1], likelihoods.bernoulli, logits=[0.0, 2.0])
    assert_allclose(coins, np.log(special.expit([0, 2]).mean()), 1e-6)
    with pytest.raises(ValueError, match="not both"):
        likelihoods.mixture(1.0, [1, 1], likelihoods.normal, logits=[0, 0], loc=0, scale=1)
