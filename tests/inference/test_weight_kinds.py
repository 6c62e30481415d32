"""Frequency, precision and sampling weights, and clusters, against statsmodels and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from datasets import N, simulate
from numpy.testing import assert_allclose
from scipy import stats

import jaxml as jm
from jaxml import conjugate, families, likelihoods, losses, models

X, Y = simulate("linear")
DESIGN, GROUPS = sm.add_constant(X, prepend=False), np.arange(N) % 6
# The last cluster has no weight.
WEIGHT = np.random.default_rng(1).uniform(0.2, 5, N) * (GROUPS < 5)
KEPT, NEW = WEIGHT > 0, np.linspace(0.5, 2, N)
WLS = sm.WLS(Y[KEPT], DESIGN[KEPT], WEIGHT[KEPT])
LINE = models.custom(
    lambda key: (jnp.zeros(4), 0.0), lambda p, row: row @ p[0] + p[1], losses.squared_error
)


def flat(params):
    return np.append(*params)


def errors(model, y, kind, weight=WEIGHT, **options):
    fit = jm.fit(model, X, y, weight=weight)
    return jm.laplace(fit, X, y, weight=weight, weight_kind=kind, **options)


@pytest.mark.parametrize("units", [1e-6, 1e6])
@pytest.mark.parametrize("model", [models.linear(), LINE], ids=["linear", "custom"])
def test_precision_weights_equal_weighted_least_squares_in_any_units(model, units):
    found, wanted = errors(model, Y, "precision", units * WEIGHT), WLS.fit()
    assert_allclose([flat(found.se), flat(found.p_values)], [wanted.bse, wanted.pvalues], 1e-6)
    assert_allclose(
        [found.log_likelihood, found.aic, found.bic, found.df, found.dispersion / units],
        [wanted.llf, wanted.aic, wanted.bic, wanted.df_resid, wanted.scale],
    )
    new = found.predict(X, observation=True, weight=units * NEW)
    ends = wanted.get_prediction(DESIGN, weights=NEW).conf_int(obs=True)
    assert_allclose([new.lower, new.upper], ends.T, 1e-6)
    with pytest.raises(ValueError, match="weight is missing"):
        found.predict(X, observation=True)


@pytest.mark.parametrize("name", ["poisson", "gamma"])
def test_precision_weights_equal_variance_weights(name):
    y = simulate("poisson")[1] + (name == "gamma") / 2
    family = getattr(sm.families, name.title())(sm.families.links.Log())
    wanted = sm.GLM(y[KEPT], DESIGN[KEPT], family, var_weights=WEIGHT[KEPT]).fit(tol=1e-14)
    found = errors(models.glm(name), y, "precision", information="expected")
    assert_allclose(flat(found.se), wanted.bse, 1e-6)
    assert_allclose([found.aic, found.bic], [wanted.aic, wanted.bic_llf], 1e-6)
    new = found.predict(X, observation=True, weight=NEW)
    scores = stats.t.ppf(np.arange(0.5, 2e3) / 2e3, found.df)[:, None]
    means, shape = new.mean * np.exp(scores * new.se / new.mean), NEW / found.dispersion
    if name == "gamma":
        assert_allclose(stats.gamma.cdf(new.upper, shape, 0, means / shape).mean(0), 0.975, 1e-4)
    else:
        count = np.round(new.upper * NEW)
        below, up_to = (stats.poisson.cdf(k, means * NEW).mean(0) for k in (count - 1, count))
        assert np.all((below < 0.9751) & (up_to > 0.9749))


@pytest.mark.parametrize("units", [1e-6, 1e6])
def test_sampling_weights_give_hc1_errors_in_any_units(units):
    found, wanted = errors(models.linear(), Y, "sampling", units * WEIGHT), WLS.fit(cov_type="HC1")
    assert_allclose([flat(found.se), flat(found.p_values)], [wanted.bse, wanted.pvalues], 1e-6)
    assert_allclose(found.dispersion, wanted.scale / WEIGHT[KEPT].mean())
    assert np.isnan([found.aic, found.log_evidence]).all()
    y = simulate("poisson")[1]
    glm = sm.GLM(y[KEPT], DESIGN[KEPT], sm.families.Poisson(), var_weights=WEIGHT[KEPT])
    found, n = errors(models.poisson(), y, "sampling", units * WEIGHT), KEPT.sum()
    assert_allclose(flat(found.se), glm.fit(cov_type="HC0").bse * (n / (n - 5)) ** 0.5, 1e-6)


@pytest.mark.parametrize("kind", ["frequency", "precision", "sampling"])
def test_clustered_errors_use_t_on_the_clusters_that_have_weight(kind):
    weight, rows, reference = WEIGHT, np.flatnonzero(KEPT), WLS
    if kind == "frequency":
        weight = np.ceil(WEIGHT)
        rows = np.repeat(np.arange(N), weight.astype(int))
        reference = sm.OLS(Y[rows], DESIGN[rows])
    wanted = reference.fit(cov_type="cluster", cov_kwds={"groups": GROUPS[rows]}, use_t=True)
    found = errors(models.linear(), Y, kind, weight, clusters=GROUPS)
    assert found.df == 4
    assert_allclose([flat(found.se), flat(found.p_values)], [wanted.bse, wanted.pvalues], 1e-6)
    assert_allclose([*map(flat, found.interval())], wanted.conf_int().T, 1e-6)
    new = found.predict(X)
    assert_allclose(new.upper - new.mean, stats.t.ppf(0.975, 4) * new.se)


def test_weights_of_no_kind_raise_or_give_nan():
    fit, first = jm.fit(models.linear(), X, Y, weight=WEIGHT), jm.bayesian_linear(X, Y)
    for call in (
        lambda: jm.laplace(fit, X, Y, weight=WEIGHT, robust=True),
        lambda: jm.laplace(fit, X, Y, weight=WEIGHT, weight_kind="analytic"),
        lambda: jm.log_posterior(models.linear(), X, Y, weight=WEIGHT),
        lambda: jm.log_posterior(models.linear(), X, Y, weight=WEIGHT, weight_kind="sampling"),
        lambda: jm.bayesian_linear(X, Y, weight=WEIGHT),
        lambda: first.update(X, Y, weight=WEIGHT),
        lambda: first.update(X, Y, weight=WEIGHT, weight_kind="sampling"),
        lambda: conjugate.normal().update(Y, weight=WEIGHT, weight_kind="sampling", scale=1),
    ):
        with pytest.raises(ValueError, match="weight_kind"):
            call()
    traced = jax.jit(lambda weight: jm.bayesian_linear(X, Y, weight=weight).scale)
    assert np.isnan(traced(WEIGHT))
    assert np.isfinite(traced(1.0 * KEPT))


def test_a_fitted_spread_refuses_precision_weights():
    with pytest.raises(ValueError, match="its own spread"):
        jm.log_posterior(models.distribution("normal"), Y, weight=WEIGHT, weight_kind="precision")


def test_posteriors_with_precision_weights():
    options = {"weight": WEIGHT, "weight_kind": "precision"}
    coef, noise = np.array([1.0, -0.5, 0.2, 0.1]), 0.7
    posterior = jm.log_posterior(models.linear(), X, Y, scale=noise, **options)
    wanted = stats.norm.logpdf(Y[KEPT], X[KEPT] @ coef, noise / WEIGHT[KEPT] ** 0.5).sum()
    jacobian = -np.log(np.cov(X.T, aweights=WEIGHT, ddof=0).diagonal()).sum() / 2
    assert_allclose(posterior.logdensity(posterior.unconstrain((coef, 0))), wanted + jacobian)

    early = np.arange(N) < 50
    line = jm.bayesian_linear(X, Y, weight=WEIGHT * early, weight_kind="precision")
    line, wanted = line.update(X, Y, weight=WEIGHT * ~early), WLS.fit()
    assert_allclose([*map(flat, line.interval())], wanted.conf_int().T)
    new = wanted.get_prediction(DESIGN, weights=NEW)
    assert_allclose(
        line.predict(X, observation=True, weight=NEW).upper, new.conf_int(obs=True)[:, 1]
    )
    density = stats.t.logpdf(Y, wanted.df_resid, new.predicted_mean, new.se_obs)
    assert_allclose(line.log_predictive(X, Y, weight=NEW), density)

    line = jm.bayesian_linear(X, Y, prior_scale=1, scale=noise, intercept=False, **options)
    own = np.diag(noise**2 / WEIGHT[KEPT])
    joint = stats.multivariate_normal(cov=X[KEPT] @ X[KEPT].T + own)
    assert_allclose(line.log_evidence, joint.logpdf(Y[KEPT]))
    evidence = conjugate.normal().log_evidence(Y, scale=noise, **options)
    assert_allclose(evidence, stats.multivariate_normal(cov=1 + own).logpdf(Y[KEPT]))


def test_a_custom_family_must_state_its_units():
    def model(units):
        return models.glm(families.custom(lambda mean, y: -units * likelihoods.normal(y, mean, 2)))

    fit, wanted = jm.fit(model(9.0), X, Y), sm.OLS(Y, DESIGN).fit()
    for call in lambda: jm.laplace(fit, X, Y), lambda: jm.log_posterior(model(9.0), X, Y):
        with pytest.raises(ValueError, match="scale must be a number"):
            call()
    assert_allclose(jm.laplace(fit, X, Y, scale=3).cov, 4 * wanted.normalized_cov_params, 1e-6)
    robust = jm.laplace(fit, X, Y, robust=True)
    assert_allclose(flat(robust.se), wanted.HC0_se, 1e-6)
    assert np.isnan(robust.aic)
    posteriors = [jm.log_posterior(model(s**2), X, Y, scale=s) for s in (1.0, 3.0)]
    assert_allclose(*(p.logdensity(p.unconstrain(fit.params)) for p in posteriors))


def test_indexes_in_another_order_are_refused():
    index = [f"row {i}" for i in range(N)]
    x, y = pd.DataFrame(X, index), pd.Series(Y, index)
    other, line = pd.Series(NEW, index)[::-1], jm.bayesian_linear(x, y)
    found = jm.laplace(jm.fit(models.linear(), x, y), x, y)
    for call in (
        lambda: found.predict(x, observation=True, weight=other),
        lambda: found.predict(x, observation=True, trials=other),
        lambda: line.predict(x, observation=True, weight=other),
        lambda: line.log_predictive(x, y, weight=other),
        lambda: conjugate.normal().update(y, scale=other),
        lambda: conjugate.normal().log_evidence(y, weight=other, scale=1),
        lambda: jm.fit_distribution("normal", y, weight=other),
    ):
        with pytest.raises(ValueError, match="order"):
            call()
