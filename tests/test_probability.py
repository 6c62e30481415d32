"""Joint tables, Bayes' rule and weighted moments."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxml import information, probability

FRUIT = np.array([[20, 40, 20, 15, 5], [5, 10, 20, 45, 20]])
GRAMS = np.arange(150, 600, 100)


def test_the_die():
    faces = np.arange(1, 7)
    joint = probability.from_samples(faces % 2 == 0, np.isin(faces, [2, 3, 5]))
    assert_allclose(joint, np.array([[1, 2], [2, 1]]) / 6, 1e-6)
    assert_allclose(probability.marginal(joint, 1), [0.5, 0.5], 1e-6)
    assert_allclose(information.mutual_information(joint), 0.0566330, 1e-5)


def test_apples_and_pears():
    apple = probability.conditional(FRUIT, given=1)[0]
    assert_allclose(apple[1:3], [0.8, 0.5], 1e-6)
    prior, likelihood = probability.marginal(FRUIT, 0), probability.conditional(FRUIT, given=0)
    assert_allclose(probability.bayes_rule(prior, likelihood)[0], apple, 1e-6)
    assert_allclose([probability.mean(GRAMS, weight=w) for w in FRUIT], [295, 415], 1e-6)
    assert_allclose([probability.variance(GRAMS, weight=w) for w in FRUIT], [12475, 11275], 1e-6)


def test_the_product_rule_on_three_variables():
    counts = np.random.default_rng(0).integers(1, 9, (2, 3, 4))

    @jax.jit
    def parts(counts):
        return probability.marginal(counts, (-1, 0)), probability.conditional(counts, (0, 2))

    outer, inner = map(np.asarray, parts(counts))
    assert_allclose(outer.T[:, None] * inner, counts / counts.sum(), 1e-6)
    assert_allclose(inner.sum(axis=1), 1, 1e-6)


def test_samples_equal_a_cross_tabulation():
    rng = np.random.default_rng(1)
    a, b, w = pd.Series(rng.choice(["x", "y"], 40)), rng.integers(3, size=40), rng.random(40)
    expected = pd.crosstab(a, b, w, aggfunc="sum", normalize=True).to_numpy()
    assert_allclose(probability.from_samples(a, b, weight=w), expected, 1e-6)
    traced = jax.jit(lambda b: probability.from_samples(a, b, weight=w, values=[["y", "x"], 3]))
    assert_allclose(traced(b), expected[::-1], 1e-6)
    assert np.isnan(traced(b + 1)).all()


def test_impossible_events_and_tiny_likelihoods():
    assert_allclose(probability.conditional([[0, 0], [1, 3]], 0), [[np.nan] * 2, [0.25, 0.75]])
    posterior = probability.bayes_rule([1, 3, 0], [-5000, -5000, 0], log=True)
    assert_allclose(posterior, [0.25, 0.75, 0])


def test_weighted_moments_equal_those_of_repeated_rows_at_any_offset():
    rng = np.random.default_rng(2)
    x, w = np.float32(rng.gamma(2, size=(30, 3)) + 2e4), rng.integers(4, size=30)
    rows = np.repeat(x.astype(float), w, axis=0)
    x[w == 0] = np.nan
    expected = {
        "mean": rows.mean(0),
        "variance": rows.var(0),
        "covariance": np.cov(rows.T, ddof=0),
        "correlation": np.corrcoef(rows.T),
        "skewness": stats.skew(rows),
        "kurtosis": stats.kurtosis(rows),
    }

    @jax.jit
    def moments(x, w):
        found = {name: getattr(probability, name)(x, weight=w) for name in expected}
        return found, probability.covariance(x, weight=w, ddof=1)

    found, unbiased = moments(x, w)
    for name, value in expected.items():
        assert_allclose(found[name], value, 1e-5, 1e-5, err_msg=name)
    assert_allclose(unbiased, np.cov(rows.T), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: probability.from_counts([1, -1]), "counts must .* row 1"),
        (lambda: probability.from_counts([0, 0]), "sum of counts"),
        (lambda: probability.marginal(FRUIT, 2), "keep"),
        (lambda: probability.from_samples([0, 1], [0]), "variable 1 has shape"),
        (lambda: probability.bayes_rule([1, 1], [1, 1, 1]), "likelihood has shape"),
        (lambda: probability.mean([1, np.nan]), "x must be finite, but row 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
