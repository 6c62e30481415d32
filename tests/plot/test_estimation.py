"""Bias and variance, and posteriors."""

import numpy as np
import pytest
from scipy import stats

import jaxml as jm
from jaxml import conjugate, plot, priors

Y = np.array([3, 5, 4, 7])


def shrunk(factor):
    """Estimates of (2, 2) with a mean of `2 * factor` and a variance of `factor**2`."""
    return jm.BiasVariance(factor * np.array([[1.0, 3.0], [3.0, 1.0]]), np.full(2, 2.0))


def test_bias_and_variance_of_shrinkage_have_their_closed_forms(line, rendered):
    c = np.linspace(0, 1, 6)
    results = {factor: shrunk(factor) for factor in c[::-1]}
    ax = plot.bias_variance(results, name="$c$", noise=0.5)
    np.testing.assert_allclose(line(ax, "squared bias"), [c, 4 * (1 - c) ** 2], atol=1e-12)
    np.testing.assert_allclose(line(ax, "variance")[1], c**2)
    np.testing.assert_allclose(line(ax, "their sum")[1], 4 * (1 - c) ** 2 + c**2 + 0.5)
    assert "least: $c$ = 0.8" in rendered(ax)
    assert "a fit failed" in rendered(plot.bias_variance({"a": shrunk(1), "b": shrunk(np.nan)}))


def test_one_result_is_drawn_as_its_estimates(line, rendered):
    ax = plot.bias_variance(jm.BiasVariance(np.array([0.0, 0.5, 0.5, 2.0, np.nan]), np.ones(())))
    assert [bar.get_height() for bar in ax.patches] == [1, 2, 0, 0, 1]
    assert {"their mean: 0.75", "truth: 1", "without 1 that failed"} <= set(rendered(ax))
    ax = plot.bias_variance(jm.BiasVariance(np.array([[1.0, 2], [3, 6]]), np.zeros(2)), at=[9, 8])
    assert line(ax, "mean").tolist() == [[8, 9], [4, 2]]


@pytest.mark.parametrize(
    ("prior", "options", "density", "likelihood"),
    [
        (conjugate.beta(2, 3), {"trials": 9}, stats.beta(2, 3), lambda p: stats.binom.pmf(Y, 9, p)),
        (conjugate.gamma(3, 2), {}, stats.gamma(3, scale=0.5), lambda r: stats.poisson.pmf(Y, r)),
        (conjugate.normal(1, 2), {"scale": 3}, stats.norm(1, 2), lambda m: stats.norm.pdf(Y, m, 3)),
        (
            conjugate.dirichlet(2, [3, 4, 5, 7]),
            {"category": 5, "weight": [1, 6, 2, 0]},
            stats.beta(2, 6),
            lambda p: p**6 * (1 - p) ** 3,
        ),
    ],
)
def test_conjugate_curves_follow_bayes_rule(prior, options, density, likelihood, line):
    ax = plot.posterior(prior, Y, **options)
    x, drawn = line(ax, "prior")
    np.testing.assert_allclose(drawn, density.pdf(x), atol=1e-12)
    fit = np.prod(likelihood(x[:, None]), axis=1)
    for name, expected in ("likelihood", fit), ("posterior", fit * drawn):
        expected = expected / np.trapezoid(expected, x)
        np.testing.assert_allclose(line(ax, name)[1], expected, rtol=2e-3, atol=1e-12)
    edge = ax.collections[0].get_paths()[0].vertices
    edge = np.unique(edge[edge[:, 1] > 0], axis=0)
    assert np.trapezoid(edge[:, 1], edge[:, 0]) == pytest.approx(0.95, abs=1e-4)


def test_functions_on_a_grid_give_the_exact_posterior(line, rendered):
    grid, y = np.linspace(994, 1006, 121), 1000 + Y / 10
    ax = plot.posterior(
        priors.normal(1000.0, 1.0), lambda m: stats.norm.logpdf(y, m), grid=grid, name="_$m$"
    )
    exact = stats.norm((1000 + y.sum()) / 5, 5**-0.5)
    np.testing.assert_allclose(line(ax, "posterior"), [grid, exact.pdf(grid)], rtol=1e-8)
    shaded = ax.collections[0].get_paths()[0].vertices[:, 0]
    np.testing.assert_allclose([shaded.min(), shaded.max()], exact.interval(0.95), atol=0.01)
    assert "_$m$" in rendered(ax)


def test_poles_and_missing_data_leave_a_finite_picture(rendered):
    ax = plot.posterior(conjugate.beta(0.5, 0.5), [0, 0, 0])
    assert ax.get_xlim() == (0, 1) and ax.get_ylim()[1] < 20
    assert "likelihood (scaled)" not in rendered(plot.posterior(conjugate.gamma(2, 1), []))


def test_bad_input_is_named():
    grid, flat = np.linspace(-1, 1, 11), lambda _: 0.0
    for call, message in [
        (lambda: plot.bias_variance([shrunk(1)]), "alone or in a dict, but it is a list"),
        (lambda: plot.bias_variance({}), "empty"),
        (lambda: plot.bias_variance(shrunk(1), at=[1, 2, 3]), "at has 3 rows"),
        (lambda: plot.bias_variance({1: shrunk(1)}, noise=-1), "noise must"),
        (lambda: plot.posterior(flat, flat), "grid is missing"),
        (lambda: plot.posterior(flat, Y), "likelihood must be a function"),
        (lambda: plot.posterior(flat, np.log, grid=grid), "likelihood is nan at -0.8"),
        (lambda: plot.posterior(flat, lambda v: -1e4 * v**2, grid=grid), "too coarse"),
        (lambda: plot.posterior(conjugate.dirichlet(1, 3), [0]), "category must be one of"),
        (lambda: plot.posterior(conjugate.beta(), [1], level=95), "level must"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
