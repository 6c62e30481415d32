"""Fits that are not nested, losses that are not likelihoods, and what Cox's BIC counts."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import likelihoods, models, priors
from jaxml.preprocessing import formula

RNG, N = np.random.default_rng(0), 300
X = RNG.normal(size=(N, 3))
COUNTS, NOISE = RNG.poisson(np.exp(X @ [0.1, 0.5, 0.5])), RNG.normal(size=N)
TABLE = pd.DataFrame({"age": 50 + 9 * X[:, 0], "u": X[:, 1], "g": RNG.choice(list("abcd"), N)})


def errors(model, x, y=COUNTS, weight=None, offset=None, **options):
    fit = jm.fit(model, x, y, weight=weight, offset=offset)
    return jm.laplace(fit, x, y, weight=weight, offset=offset, **options)


def by_formula(text):
    return errors(models.poisson(preprocess=formula(text)), TABLE)


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
@pytest.mark.parametrize(
    ("smaller", "larger", "df"),
    [
        ("age", "bs(age, df=4)", 3),
        ("age", "cr(age, df=4)", 2),
        ("I(age - u)", "age + u", 1),
        ("I(g == 'a')", "g", 2),
        ("age + g", "age * g", 3),
        ("age", "u + g", None),
        ("np.log(age)", "bs(age, df=4) + u", None),
        ("bs(age, df=4)", "bs(age, df=5) + u", None),
    ],
)
def test_nesting_is_that_of_the_spans(smaller, larger, df):
    pair = by_formula(smaller), by_formula(larger)
    if df is None:
        with pytest.raises(ValueError, match="do not span"):
            jm.likelihood_ratio(*pair)
    else:
        test = jm.likelihood_ratio(*pair)
        assert_allclose([test.df, test.statistic], [df, pair[0].deviance - pair[1].deviance])


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_collinear_columns_span_no_more(dtype):
    x, model = np.c_[X[:, :2], X[:, 0] - X[:, 1], np.ones(N)].astype(dtype), models.linear()
    assert jm.likelihood_ratio(errors(model, x[:, 2]), errors(model, x)).df == 1
    with pytest.raises(ValueError, match="do not span"):
        jm.likelihood_ratio(errors(model, X[:, 2].astype(dtype)), errors(model, x))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("seed", range(6))
def test_random_combinations_are_nested_until_one_cell_changes(seed, dtype):
    rng, d = np.random.default_rng(seed), 3 + 4 * seed
    x = rng.normal(size=(N, d)) * (rng.random((N, d)) < 0.4)
    few, x = (x @ rng.normal(size=(d, 2))).astype(dtype), x * 10 ** rng.uniform(-3, 3, d)
    x = scipy.sparse.csr_array(x.astype(dtype)) if seed % 2 else x.astype(dtype)
    model = [models.linear(), models.poisson(), models.softmax()][seed % 3]
    larger = errors(model, x, y := COUNTS % 3)
    assert jm.likelihood_ratio(errors(model, few, y), larger).df > 0
    few[7, 0] += 8
    with pytest.raises(ValueError, match="do not span"):
        jm.likelihood_ratio(errors(model, few, y), larger)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nesting_does_not_depend_on_the_rows_curvatures(dtype):
    counts = np.random.default_rng(1).poisson(np.exp(4 + 2 * X[:, 0]))
    larger = errors(models.poisson(), X.astype(dtype), counts)
    inside = X[:, :1] + X[:, 1:2]
    nested = errors(models.poisson(), inside.astype(dtype), counts)
    assert jm.likelihood_ratio(nested, larger).df == 2
    apart = errors(models.poisson(), (inside + 0.2 * NOISE[:, None]).astype(dtype), counts)
    with pytest.raises(ValueError, match="do not span"):
        jm.likelihood_ratio(apart, larger)


def test_an_intercept_is_a_column():
    smaller, bare = errors(models.poisson(), TABLE[["u"]]), models.poisson(intercept=False)
    assert jm.likelihood_ratio(smaller, errors(bare, TABLE)).df == 4
    with pytest.raises(ValueError, match="do not span"):
        jm.likelihood_ratio(smaller, errors(bare, X))


def test_offsets_may_differ_only_by_what_the_larger_can_fit():
    def test(one, other):
        pair = (X[:, :1], one), (X[:, :2], other)
        return jm.likelihood_ratio(*(errors(models.poisson(), x, offset=o) for x, o in pair))

    assert test(X[:, 2], X[:, 2]).df == test(X[:, 1], None).df == 1
    assert_allclose(test(None, np.zeros(N)).statistic, test(None, None).statistic)
    for offsets in (None, X[:, 2]), (X[:, 2], None), (X[:, 2], X[:, 2] / 2):
        with pytest.raises(ValueError, match=r"not nested.*offset"):
            test(*offsets)


def test_rows_of_weight_zero_are_no_part_of_a_span():
    kept = np.arange(N) % 5 > 0
    smaller = errors(models.poisson(), np.where(kept, X[:, 0], 1e9 * NOISE), weight=1.0 * kept)
    assert jm.likelihood_ratio(smaller, errors(models.poisson(), X[kept], COUNTS[kept])).df == 2


def test_traced_fits_that_are_not_nested_give_nan():
    def statistics(x):
        larger = errors(models.linear(), x[:, 1:])
        return [jm.likelihood_ratio(errors(models.linear(), x[:, j]), larger) for j in (0, 1)]

    apart, nested = jax.jit(statistics)(X)
    assert np.isnan(apart.p_value) and nested.statistic > 0


def test_coxs_bic_counts_events():
    time, event, weight = np.exp(NOISE - X[:, 0]), COUNTS > 1, np.arange(N) % 3
    theirs = sm.PHReg(time, X, event).fit()
    assert_allclose(
        errors(models.cox(), X, (time, event)).bic, 3 * np.log(event.sum()) - 2 * theirs.llf
    )
    result = errors(models.cox(), X, (time, event), weight, weight_kind="frequency")
    assert_allclose(result.bic + 2 * result.log_likelihood, 3 * np.log(weight @ event))


def unit_normal(output, y):
    return -likelihoods.normal(y, output, 1.0)


@pytest.mark.parametrize("size", [0.02, 0.3, 3, 50])
def test_a_loss_in_other_units_needs_a_scale(size):
    y = X[:, 0] + size * NOISE
    fit = jm.fit(models.custom(lambda key: jnp.zeros(3), jnp.dot, unit_normal), X, y)
    expected = np.linalg.inv(X.T @ X)
    assert_allclose(jm.laplace(fit, X, y, scale=1).cov, expected, 1e-6)
    if 0.1 < size < 10:
        assert_allclose(jm.laplace(fit, X, y).cov, expected, 1e-6)
    else:
        with pytest.raises(ValueError, match=r"sandwich errors are typically .* scale=1"):
            jm.laplace(fit, X, y)


def test_a_strong_prior_is_not_taken_for_other_units():
    prior = priors.normal(0, 1e-3)
    model = models.custom(lambda key: jnp.zeros(3), jnp.dot, unit_normal, log_prior=prior)
    assert_allclose(errors(model, X, NOISE).se, 1e-3, 1e-2)
