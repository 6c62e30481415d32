"""Draws from posteriors, against closed forms and quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxml as jm
from jaxml import constraints, likelihoods, models, priors

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(60, 2)) * [1, 30] + [0, 200]
Y = X @ [1, 0.05] + RNG.normal(size=60)
SCHOOLS = {"school": np.arange(8), "error": np.array([15.0, 10, 16, 11, 9, 11, 10, 18])}
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])


@pytest.fixture(scope="module")
def line():
    return jm.sample(models.linear(), X, Y, key=KEY)


def test_least_squares_has_its_exact_posterior(line):
    exact = jm.laplace(jm.fit(models.linear(), X, Y), X, Y)
    assert line.usable and line.params.coef.shape == (4, 1000, 2) and not line.divergences
    assert (abs(line.mean.coef - exact.params.coef) < 0.05 * exact.se.coef).all()
    assert_allclose(line.sd.coef, exact.se.coef * (57 / 55) ** 0.5, 0.05)
    assert_allclose(np.median(line.scale), exact.scale * (57 / stats.chi2.median(57)) ** 0.5, 0.01)
    assert (line.rhat.coef < 1.01).all() and (line.ess.coef > 2000).all()
    new = X[:5] + 1, Y[:5]
    assert_allclose(jm.log_predictive(line, *new), jm.log_predictive(exact, *new), atol=0.1)


def test_draws_predict_print_and_go_to_arviz(line):
    expected = line.params.coef @ X[:3].T + line.params.intercept[..., None]
    assert_allclose(jm.predict(line, X[:3]), expected)
    assert_allclose(jm.predict(line[1, 7], X[:3]), expected[1, 7])
    assert list(line.to_frame().term) == ["intercept", "x0", "x1", "noise scale"]
    assert "4 chains of 1000" in str(line)
    assert_allclose(line.to_arviz().posterior["coef"].sel(term="x1"), line.params.coef[..., 1])


def test_leave_one_out_from_draws_is_students(line):
    design = np.c_[np.ones(60), X]
    leverage = (design * np.linalg.pinv(design).T).sum(axis=1)
    residual = Y - design @ np.linalg.lstsq(design, Y)[0]
    variance = (residual @ residual - residual**2 / (1 - leverage)) / 56
    exact = stats.t.logpdf(residual / (1 - leverage), 56, 0, (variance / (1 - leverage)) ** 0.5)
    assert_allclose(jm.loo(line, X, Y).pointwise, exact, atol=0.1)
    with pytest.raises(ValueError, match="not the fit's rows"):
        jm.loo(line, X, Y[::-1])


def test_an_outlier_is_refitted_exactly():
    x, y = np.r_[X[1:], [[9, 200]]], np.r_[Y[1:], 0]
    result = jm.loo(jm.sample(models.linear(), x, y, key=KEY), x, y)
    assert list(np.flatnonzero(result.refitted)) == [59] and result.pareto_k[59] > 0.7
    assert result.pointwise[59] < -25


def test_ranks_are_calibrated():
    rng, ranks = np.random.default_rng(1), []
    model, x = models.logistic(1.0, standardize=False, intercept=False), rng.normal(size=(40, 2))
    for seed in range(80):
        truth = rng.normal(size=2)
        y = rng.logistic(size=40) < x @ truth
        draws = jm.sample(model, x, y, key=jax.random.key(seed), draws=250)
        ranks.append((draws.params.coef < truth[None, None]).mean(axis=(0, 1)))
    assert (stats.kstest(ranks, "uniform").pvalue > 0.01).all()


def test_a_constrained_parameter_has_its_conjugate_posterior():
    model = models.distribution(likelihoods.poisson, log_prior=priors.gamma(2, 1))
    draws = jm.sample(model, [2, 4, 3, 5, 1], key=KEY)
    assert (
        stats.kstest(draws.params["rate"].ravel(), stats.gamma(17, 0, 1 / 6).cdf).statistic < 0.03
    )


def test_thresholds_have_a_flat_prior():
    y = np.repeat([0, 1, 2], [20, 12, 28])
    draws = jm.sample(models.ordinal(), np.ones(60), y, key=KEY)
    a, b = np.meshgrid(*[np.linspace(-3, 3, 301)] * 2)
    low, high = special.expit(a), special.expit(b)
    mass = low**20 * np.maximum(high - low, 0) ** 12 * (1 - high) ** 28
    assert_allclose(
        draws.mean.thresholds, [np.average(each, weights=mass) for each in (a, b)], atol=0.015
    )
    assert np.isnan(draws.params.coef).all()
    assert_allclose(jm.predict(draws, [1.0]).sum(axis=-1), 1)


def test_a_concentration_has_the_stated_prior():
    y = RNG.negative_binomial(1.5, 0.2, 80)
    draws = jm.sample(models.glm("negative_binomial"), np.ones(80), y, key=KEY)
    level, size = np.meshgrid(np.linspace(1, 2.6, 80), np.exp(np.linspace(-1.5, 2, 80)))
    logs = stats.nbinom.logpmf(y[:, None, None], size, size / (size + np.exp(level))).sum(axis=0)
    mass = np.exp(logs - logs.max()) * stats.halfcauchy.pdf(size**-0.5) * size**-0.5
    assert_allclose(draws.mean.concentration, np.average(size, weights=mass), 0.02)


def schools(centred):
    def effects(p):
        return p["u"] if centred else p["mu"] + p["tau"] * p["u"]

    def log_prior(p):
        given = (p["mu"], p["tau"]) if centred else (0, 1)
        top = likelihoods.normal(p["mu"], 0, 5) + likelihoods.half_cauchy(p["tau"], 5)
        return top + likelihoods.normal(p["u"], *given).sum()

    return models.custom(
        lambda key: {"mu": 0.0, "tau": 1.0, "u": jnp.zeros(8)},
        lambda p, row: (effects(p)[row["school"]], row["error"]),
        lambda output, y: -likelihoods.normal(y, *output),
        log_prior=log_prior,
        constraints={"tau": constraints.positive()},
    )


def test_the_non_centred_schools_are_right():
    draws = jm.sample(schools(False), SCHOOLS, EFFECTS, key=KEY)
    tau = np.linspace(0, 80, 800)
    covs = (25 + np.diag(SCHOOLS["error"] ** 2 + each**2) for each in tau)
    mass = [stats.multivariate_normal.pdf(EFFECTS, cov=cov) for cov in covs] / (25 + tau**2)
    assert draws.usable and abs(draws.mean["tau"] - np.average(tau, weights=mass)) < 0.25
    assert jm.predict(draws, SCHOOLS)[0].shape == (4, 1000, 8)


def test_the_centred_schools_fail():
    with pytest.warns(jm.FitWarning, match="non-centred"):
        draws = jm.sample(schools(True), SCHOOLS, EFFECTS, key=KEY, draws=300)
    assert draws.status == jm.Status.NOT_MIXED and not draws.usable


def test_a_new_level_has_its_priors_spread():
    table = pd.DataFrame({"g": list("abcdef") * 10})
    draws = jm.sample(models.linear(0.25), table, Y, key=KEY, scale=2.0)
    with pytest.warns(jm.FitWarning, match="No training row"):
        new = jm.predict(draws, pd.DataFrame({"g": ["z"]}))
    assert_allclose(new.var(), 16 + (16 + 4 / 10) / 6, 0.1)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (models.cox(), np.c_[Y, Y > 0], "cox model has no density for a row"),
        (models.quantile(), Y, "quantile model has no density for a row"),
        (models.logistic(), X[:, 0] > 0, "no finite optimum.*add a penalty"),
        (models.kmeans(2), None, "generalised linear model"),
    ],
)
def test_what_has_no_posterior_is_refused(model, y, message):
    with pytest.raises(ValueError, match=message):
        jm.sample(model, X, y, key=KEY)


def test_tracing_is_refused():
    with pytest.raises(ValueError, match="concrete"):
        jax.jit(lambda y: jm.sample(models.linear(), np.float32(X), y, key=KEY))(np.float32(Y))
