"""Levels against the first in tables and plots, and Wald's test of what is estimable."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import models, plot

RNG, N = np.random.default_rng(3), 240
X = pd.DataFrame(
    {"g": RNG.choice(list("abcd"), N), "u": RNG.normal(5, 2, N), "h": RNG.choice(["no", "yes"], N)}
)
Y = (X["g"] == "c") + 0.3 * X["u"] - (X["h"] == "yes") + RNG.normal(size=N)
GRADES = np.digitize(Y, [0.5, 2])
MODELS = {
    "linear": (models.linear, Y),
    "two targets": (models.linear, np.c_[Y, 50 * np.cos(Y)]),
    "no intercept": (lambda l2: models.linear(l2, intercept=False), Y),
    "logistic": (models.logistic, Y > 1),
    "softmax": (models.softmax, GRADES),
    "ordinal": (models.ordinal, GRADES),
    "cox": (models.cox, (np.exp(Y), np.arange(N) % 4 > 0)),
    "overdispersed": (lambda l2: models.glm("negative_binomial", l2), np.exp(Y).round()),
}


def errors(model, x, y, weight=None, **options):
    return jm.laplace(jm.fit(model, x, y, weight=weight), x, y, weight=weight, **options)


@pytest.mark.parametrize("weight", [None, 1.0 * (X["g"] != "a")], ids=["all", "first absent"])
@pytest.mark.parametrize("name", MODELS)
def test_a_slight_ridge_leaves_the_table_and_the_tests_as_they_were(name, weight):
    model, y = MODELS[name]
    plain, ridged = (errors(model(l2), X, y, weight) for l2 in (0.0, 1e-5))
    pd.testing.assert_frame_equal(ridged.to_frame(), plain.to_frame(), rtol=2e-3, atol=1e-5)
    for terms in "g", "g[c]", ["h", "u"], None:
        one, other = plain.wald(terms), ridged.wald(terms)
        assert_allclose([other.df, other.statistic], [one.df, one.statistic], 2e-3)


@pytest.mark.parametrize("robust", [False, True])
def test_the_table_is_a_linear_map_of_params_and_cov(robust):
    result = errors(models.logistic(2.0), X, Y > 1, robust=robust)
    rows = np.eye(8)
    rows = np.vstack([rows[[7, 0, 5]].sum(axis=0), rows[1:4] - rows[0], rows[4], rows[6] - rows[5]])
    table = result.to_frame()
    assert list(table["term"]) == ["intercept", "g[b]", "g[c]", "g[d]", "u", "h[yes]"]
    assert_allclose(table["estimate"], rows @ np.append(*result.params))
    assert_allclose(table["se"] ** 2, np.diag(rows @ result.cov @ rows.T))
    assert_allclose(np.append(*result.se) ** 2, np.diag(result.cov))
    assert_allclose(result.wald("h[yes]").p_value, table["p"].iloc[-1])
    assert "levels against the first" in str(result)


def test_differences_of_levels_that_are_not_determined_have_errors():
    plain, tied = (errors(models.linear(l2), X, Y) for l2 in (0.0, 1e-40))
    assert np.isnan(tied.se.coef[0])
    pd.testing.assert_frame_equal(tied.to_frame(), plain.to_frame(), rtol=1e-6)
    assert_allclose(tied.wald("g").statistic, plain.wald("g").statistic)


def test_a_forest_has_the_tables_rows_per_standard_deviation():
    result = errors(models.linear(3.0), X, Y)
    table = result.to_frame().set_index("term")
    spread = pd.get_dummies(X)[["g_b", "g_c", "g_d", "u", "h_yes"]].std(ddof=0).to_numpy()
    expected = table[["estimate", "2.5%", "97.5%"]].to_numpy()[1:] * spread[:, None]
    expected = np.insert(expected, [0, 4], 0, axis=0)
    for drawn in result.fit, result:
        ax = plot.coefficients(drawn, x=X, ax=Figure().subplots())
        assert_allclose(ax.lines[1].get_xdata(), expected[:, 0])
        assert "levels against the first" in ax.get_xlabel()
    bars = np.array(ax.collections[0].get_segments())[..., 0]
    assert_allclose(bars, expected[:, 1:], atol=1e-7)


def collinear():
    """Three shares that sum to 1, a multiple of `u`, and a column of zeros."""
    shares = np.random.default_rng(0).dirichlet([1, 1, 1], N)
    return pd.DataFrame(shares, columns=list("pqr")).assign(u=X["u"], v=1e4 * X["u"], zero=0.0)


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize(
    "terms", [["p", "q", "r"], ["u", "v"], ["p", "q"], ["p", "u", "v", "zero"], list("pqruv")]
)
def test_a_wald_test_of_collinear_terms_is_the_f_test_of_dropping_them(terms):
    x = collinear()
    larger, smaller = (
        smf.ols(" + ".join(["y ~ 1", *names]), x.assign(y=Y)).fit()
        for names in (x.columns, x.columns.drop(terms))
    )
    test = errors(models.linear(), x, Y).wald(terms)
    assert_allclose([test.statistic, test.p_value, test.df], larger.compare_f_test(smaller), 1e-6)


def test_collinear_terms_of_targets_in_different_units():
    x, y = collinear(), np.c_[Y, np.cos(Y)]
    one, other = (errors(models.linear(), x, a).wald(list("pqr")) for a in (y, y * [1e-6, 1e6]))
    assert_allclose([other.statistic, other.df], [one.statistic, 4])


def test_collinear_terms_under_a_sandwich_and_under_jit():
    x = collinear()
    whole, reduced = (errors(models.linear(), a, Y, robust=True) for a in (x, x[list("pqu")]))
    expected = reduced.wald(["p", "q"])
    assert_allclose(whole.wald(list("pqr")).statistic, expected.statistic)
    traced = jax.jit(lambda result: result.wald(list("pqr")))
    with jax.enable_x64():
        test = traced(whole)
    assert_allclose([test.statistic, test.df], [expected.statistic, 2])


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
@pytest.mark.parametrize("absent", [0, 3])
def test_an_absent_class_leaves_the_others_test(absent):
    y = GRADES + (absent == 0)
    test = errors(models.softmax(classes=4), X, y).wald("u")
    expected = errors(models.softmax(), X, GRADES).wald("u")
    assert_allclose([test.statistic, test.df], [expected.statistic, 2], 1e-6)


@pytest.mark.parametrize("l2", [0.0, 1.0])
def test_a_factor_is_tested_inside_jit(l2):
    statistic, model = jax.jit(lambda result: result.wald("g").statistic), models.linear(l2)
    y = Y.to_numpy("float32")
    whole = errors(model, X.astype({"u": "float32"}), y)
    assert_allclose(statistic(whole), whole.wald("g").statistic, 1e-4)
    assert np.isnan(statistic(errors(model, X.astype({"u": "float32"}), y, 1.0 * (X["g"] != "a"))))
