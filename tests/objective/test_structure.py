"""Tables with many levels: what is eliminated, what is never expanded, and what stays right."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import sparse

import jaxml as jm
from jaxml import models, penalties
from jaxml.solvers._glm import single


def table(n, levels):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"a": rng.normal(size=n), "g": pd.Categorical(np.arange(n) % levels)})
    x["b"] = x["a"] + rng.normal(size=n) / 10
    return x, x["a"].to_numpy() + np.cos(np.arange(n) % levels) + rng.logistic(size=n)


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("weak", [0, 1e-7])
@pytest.mark.parametrize("make", [models.linear, models.logistic])
def test_a_few_unpenalised_columns_need_no_factors_of_all_the_terms(make, weak, monkeypatch):
    monkeypatch.setattr(single, "solve_qr", lambda *_: pytest.fail("factorised"))
    (x, y), n = table(9000, 900), 9000
    y = y if make is models.linear else y > 0
    fit = jm.fit(make({"a": weak, "b": weak, "g": 2.0}, standardize=False), x, y)
    residual, coef = jm.predict(fit, x) - y, fit.params.coef
    levels = sparse.csr_array((np.ones(n), (np.arange(n) % 900, np.arange(n))))
    assert fit.converged
    assert_allclose(levels @ residual + 2 * coef[1:-1], 0, atol=1e-4)
    assert_allclose(residual @ x[["a", "b"]] + weak * coef[[0, -1]], 0, atol=1e-5)


def test_unpenalised_columns_beside_many_levels_keep_their_true_statuses():
    x, y = table(5000, 600)
    twins = jm.fit(models.linear({"g": 2.0}), x.assign(b=2 * x["a"]), y)
    assert twins.status == jm.Status.RANK_DEFICIENT
    with pytest.warns(jm.FitWarning, match="'b'"):
        fit = jm.fit(models.logistic({"g": 2.0}), x.assign(b=1.0 * (y > 4)), y > 0)
    assert fit.status == jm.Status.NO_OPTIMUM


def test_fixed_effects_against_statsmodels():
    x, y = table(4000, 80)
    fit, ids = jm.fit(models.linear(), x, y), np.arange(4000) % 37
    theirs = smf.ols("y ~ a + g + b", x.assign(y=y))
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": ids}}
    for ours, options in [
        ({}, {}),
        ({"robust": "HC3"}, {"cov_type": "HC3"}),
        ({"clusters": ids}, clustered),
    ]:
        wanted, errors = theirs.fit(**options), jm.laplace(fit, x, y, **ours)
        assert_allclose(fit.params.coef[[0, 5, -1]], wanted.params[["a", "g[T.4]", "b"]], 1e-8)
        assert_allclose(errors.se.coef[[0, 5, -1]], wanted.bse[["a", "g[T.4]", "b"]], 1e-8)
        assert_allclose(errors.predict(x).se, wanted.get_prediction(x).se_mean, 1e-8)


def test_a_column_that_is_constant_within_levels_alone_has_no_error():
    x, y = table(4000, 80)
    x["b"] = np.sqrt(np.arange(4000) % 80)
    errors = jm.laplace(jm.fit(models.linear(), x, y), x, y)
    wanted = smf.ols("y ~ a + g", x.assign(y=y)).fit()
    assert np.isnan(errors.se.coef[-1])
    assert_allclose(errors.se.coef[0], wanted.bse["a"], 1e-8)
    assert_allclose(errors.predict(x).se, wanted.get_prediction(x).se_mean, 1e-7)


def test_errors_and_predictions_take_less_memory_than_the_dummies_would():
    x, y = table(40_000, 400)
    fit = jm.fit(models.linear(), x, y)

    def errors():
        jm.laplace(fit, x, y, clusters=(np.arange(40_000) % 31, np.arange(40_000) % 997))
        jm.laplace(fit, x, y, robust="HC2").predict(x)

    assert peak_bytes(errors) < 40_000 * 400 * 8


def test_a_small_quadratic_penalty_is_not_padded_to_all_the_terms():
    x, y = table(15_000, 3000)
    model = models.linear(1.0, penalty=penalties.quadratic(np.eye(2), ["a", "b"]))
    assert peak_bytes(lambda: jm.fit(model, x, y)) < 3000**2
