"""Exact posteriors against quadrature, SciPy and statsmodels."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from datasets import N, simulate
from numpy.testing import assert_allclose
from scipy import stats

import jaxml as jm
from jaxml import conjugate

Y, WEIGHT, EXTRA = np.array([2, 0, 3, 1]), np.array([1, 2, 0, 3]), np.array([3, 4, 5, 2])


@pytest.mark.parametrize(
    ("prior", "option", "reference", "likelihood"),
    [
        (conjugate.beta(2, 3), "trials", stats.beta(2, 3), lambda t: stats.binom.pmf(Y, EXTRA, t)),
        (
            conjugate.gamma(2, 3),
            "exposure",
            stats.gamma(2, 0, 1 / 3),
            lambda t: stats.poisson.pmf(Y, EXTRA * t),
        ),
        (conjugate.normal(2, 3), "scale", stats.norm(2, 3), lambda t: stats.norm.pdf(Y, t, EXTRA)),
    ],
    ids=["beta", "gamma", "normal"],
)
def test_updates_equal_bayes_rule_on_a_grid(prior, option, reference, likelihood):
    grid = np.linspace(*reference.ppf([1e-12, 1 - 1e-12]), 100_001)
    before, rows = reference.pdf(grid) * (grid[1] - grid[0]), likelihood(grid[:, None])
    joint = before * np.prod(rows**WEIGHT, axis=1)
    mass, options = joint / joint.sum(), {option: EXTRA}
    after = prior.update(Y, weight=WEIGHT, **options)
    assert_allclose(
        [after.mean, after.variance], [mass @ grid, np.cov(grid, aweights=mass, ddof=0)], 1e-6
    )
    ends = np.interp([0.05, 0.95], np.cumsum(mass), grid)
    assert_allclose([after.mode, *after.interval(0.9)], [grid[mass.argmax()], *ends], 2e-3)
    assert_allclose(prior.log_evidence(Y, weight=WEIGHT, **options), np.log(joint.sum()), 1e-6)
    assert_allclose(prior.log_predictive(Y, **options), np.log(before @ rows), 1e-6)
    assert_allclose(prior({"p": 0.5}), reference.logpdf(0.5), 1e-5)
    for row in np.repeat(np.arange(4), WEIGHT)[::-1]:
        prior = prior.update(Y[row], **{option: EXTRA[row]})
    assert_allclose(jax.tree.leaves(prior), jax.tree.leaves(after))
    draws = after.sample(jax.random.key(0), 2000)
    assert stats.kstest(draws, lambda t: np.interp(t, grid, np.cumsum(mass))).pvalue > 1e-3


def test_dirichlet_takes_labels():
    prior, y = conjugate.dirichlet([1, 2, 0.5], classes=list("abc")), pd.Series(list("caca"))
    after = prior.update(y)
    assert_allclose(after.variance, stats.dirichlet([3, 2, 2.5]).var())
    assert_allclose([end[0] for end in after.interval()], stats.beta(3, 4.5).interval(0.95))
    orders = 6
    wanted = stats.dirichlet_multinomial([1, 2, 0.5], 4).pmf([2, 0, 2]) / orders
    assert_allclose(prior.log_evidence(y), np.log(wanted))
    assert repr(after).splitlines()[2].split()[:2] == ["a", "0.4"]


def test_bad_observations_raise_or_give_nan():
    with pytest.raises(ValueError, match=r"y must not exceed trials.*row 1"):
        conjugate.beta().update([1, 2])
    with pytest.raises(ValueError, match="rate must be positive"):
        conjugate.gamma(1, 0)
    ends = jax.jit(jax.vmap(lambda y: conjugate.beta().update(y).interval()[0]))
    assert_allclose(ends(np.array([[1.0, 0], [1, 2]])), [stats.beta(2, 2).ppf(0.025), np.nan], 1e-4)


def test_a_flat_prior_gives_the_least_squares_intervals():
    x, y = simulate("linear")
    design = sm.add_constant(x, prepend=False)
    found, wanted = jm.bayesian_linear(x, y[:, None]), sm.OLS(y, design).fit()
    assert_allclose([np.append(*end) for end in found.interval()], wanted.conf_int().T)
    new = found.predict(x, observation=True)
    assert_allclose([new.lower, new.upper], wanted.get_prediction(design).conf_int(obs=True).T)
    with pytest.raises(ValueError, match="collinear"):
        jm.bayesian_linear(x[:, [0, 1, 2, 2]], y)


@pytest.mark.parametrize("known", [True, False])
def test_evidence_and_predictions_follow_from_the_joint_distribution(known):
    x, y = simulate("linear")
    loc, widths, early = np.array([1, 0, -1, 0.5]), np.array([3, 1, 0.5, 0.1]), np.arange(N) < 3
    noise = {"scale": 1.5} if known else {"precision_prior": conjugate.gamma(2, 3)}

    def joint(rows):
        signal, identity = (x[rows] * widths**2) @ x[rows].T, np.eye(rows.sum())
        if known:
            return stats.multivariate_normal(x[rows] @ loc, signal + 2.25 * identity).logpdf(
                y[rows]
            )
        return stats.multivariate_t(x[rows] @ loc, 1.5 * (signal + identity), 4).logpdf(y[rows])

    options = {"prior_loc": loc, "prior_scale": widths, "intercept": False, **noise}
    first = jm.bayesian_linear(x, y, weight=early, **options)
    assert_allclose(first.log_evidence, joint(early))
    assert_allclose(first.log_predictive(x, y)[3], joint(np.arange(N) < 4) - joint(early))
    both = first.update(x, y, weight=~early)
    assert_allclose(both.log_evidence, joint(np.ones(N, bool)))
    unit = 2.25 if known else 1
    precision = np.diag(widths**-2.0) + x.T @ x / unit
    assert_allclose(precision @ both.params.coef, loc / widths**2 + x.T @ y / unit)
    assert_allclose(both.spread[:4, :4], np.linalg.inv(precision) * both.scale**2 / unit)
