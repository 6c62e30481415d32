"""Coefficients and standard errors against statsmodels, and evidence against closed forms."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from datasets import N, simulate
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxml as jm
from jaxml import constraints, families, likelihoods, losses, models, priors

LINKS = sm.families.links


def table(name, columns=None, rows=None):
    data = getattr(sm.datasets, name).load_pandas()
    return data.exog.iloc[:rows, :columns], data.endog.iloc[:rows]


def flat(params):
    return np.append(params.coef, params.intercept)


def design(x):
    return sm.add_constant(np.asarray(x, float), prepend=False)


CASES = {
    "linear": (families.gaussian(), sm.families.Gaussian(), ("longley",)),
    "logistic": ("binomial", sm.families.Binomial(), ("spector",)),
    "probit": ("probit", sm.families.Binomial(LINKS.Probit()), ("spector",)),
    "binomial": (families.binomial(), sm.families.Binomial(), ("star98", 8)),
    "gamma": (families.gamma(), sm.families.Gamma(LINKS.Log()), ("scotland",)),
    "poisson": ("poisson", sm.families.Poisson(), ("cpunish",)),
    "negative_binomial": (
        families.negative_binomial(0.8),
        sm.families.NegativeBinomial(alpha=1.25),
        ("randhie", 5, 2000),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_coefficients_and_errors_equal_statsmodels(name):
    family, theirs, source = CASES[name]
    x, y = table(*source)
    groups = np.arange(len(x)) % 7
    reference = sm.GLM(np.asarray(y), design(x), theirs)
    start = reference.fit(tol=1e-14, maxiter=200).params
    if name == "linear":
        expected = sm.OLS(np.asarray(y), design(x)).fit
    else:
        expected = lambda **o: reference.fit(start, method="newton", maxiter=3, **o)  # noqa: E731
    fit = jm.fit(models.glm(family), x, y)
    plain, wanted = jm.laplace(fit, x, y), expected()
    assert_allclose(flat(fit.params), wanted.params, 1e-6)
    assert_allclose(flat(plain.se), wanted.bse, 1e-6)
    assert_allclose([plain.aic, plain.dispersion], [wanted.aic, wanted.scale], 1e-6)
    assert_allclose(plain.bic, wanted.bic if name == "linear" else wanted.bic_llf, 1e-6)
    robust = jm.laplace(fit, x, y, robust=True)
    assert_allclose(flat(robust.se), expected(cov_type="HC0").bse, 1e-6)
    clustered = jm.laplace(fit, x, y, clusters=np.array(list("abcdefg"))[groups])
    wanted = expected(cov_type="cluster", cov_kwds={"groups": groups}, use_t=True)
    assert_allclose(flat(clustered.se), wanted.bse, 1e-6)
    assert_allclose(flat(clustered.p_values), wanted.pvalues, 1e-4, 1e-12)
    if name in ("probit", "gamma"):
        fisher = jm.laplace(fit, x, y, information="expected")
        assert_allclose(flat(fisher.se), reference.fit(tol=1e-14).bse, 1e-6)


def test_least_squares_intervals_predictions_and_table():
    x, y = table("longley")
    found, wanted = jm.laplace(jm.fit(models.linear(), x, y), x, y), sm.OLS(y, design(x)).fit()
    assert_allclose(np.transpose([*map(flat, found.interval(0.9))]), wanted.conf_int(0.1), 1e-6)
    assert_allclose(found.cov, wanted.cov_params(), 1e-6)
    frame = wanted.get_prediction(design(x)).summary_frame()
    for observation, prefix in (False, "mean"), (True, "obs"):
        new = found.predict(x[x.columns[::-1]], observation=observation)
        assert_allclose([new.mean, new.se], frame[["mean", "mean_se"]].T, 1e-6)
        assert_allclose([new.lower, new.upper], frame.filter(like=f"{prefix}_ci").T, 1e-6)
    text = repr(pickle.loads(pickle.dumps(found)))
    assert all(word in text for word in ["GNPDEFL", "intercept", f"AIC {wanted.aic:.6g}", "BIC"])
    draws = found.sample(jax.random.key(0), 40_000)
    assert_allclose(np.quantile(draws.coef, 0.05, 0), found.interval(0.9)[0].coef, 0.1)


def test_weights_repeat_rows_and_counts_have_predictive_intervals():
    x, y = simulate("poisson")
    weight, offset = np.arange(N) % 3, np.cos(np.arange(N)) + 1
    rows = np.repeat(np.arange(N), weight)
    x[0] = 1e200
    options = {"weight": weight, "offset": offset}
    fit = jm.fit(models.poisson(), x, y, **options)
    options["weight_kind"] = "frequency"
    reference = sm.GLM(y[rows], design(x[rows]), sm.families.Poisson(), offset=offset[rows])
    robust = jm.laplace(fit, x, y, robust="HC1", **options)
    assert_allclose(flat(robust.se), reference.fit(cov_type="HC0").bse * (N / (N - 5)) ** 0.5, 1e-6)
    quasi = jm.laplace(fit, x, y, scale="pearson", **options)
    assert_allclose(flat(quasi.se), reference.fit(scale="X2", tol=1e-13).bse, 1e-6)
    assert np.isnan(quasi.aic)
    found, offset = jm.laplace(fit, x, y, **options), np.linspace(0, 6, 5)
    new = found.predict(x[1:6], offset=offset, observation=True)
    z = np.log(new.mean) + new.se / new.mean * stats.norm.ppf(np.arange(0.5, 4e3) / 4e3)[:, None]
    for end, p in (new.lower, 0.025), (new.upper, 0.975):
        below, up_to = (stats.poisson.cdf(k, np.exp(z)).mean(0) for k in (end - 1, end))
        assert np.all((below < p + 1e-4) & (up_to > p - 1e-4))


def test_softmax_contrasts_equal_multinomial_logit():
    x, y = simulate("softmax")
    found = jm.laplace(jm.fit(models.softmax(), x, y), x, y)
    wanted = sm.MNLogit(y, design(x)).fit(disp=0, tol=1e-12)
    against_first = np.kron(np.eye(5), [[-1, 1, 0], [-1, 0, 1]])
    errors = np.diag(against_first @ found.cov @ against_first.T) ** 0.5
    assert_allclose(errors, wanted.bse.ravel(), 1e-6)
    assert_allclose(found.aic, wanted.aic)
    new = found.predict(x)
    assert np.all((new.lower > 0) & (new.lower < new.mean) & (new.mean < new.upper))


@pytest.mark.parametrize("seed", range(3))
def test_evidence_is_exact_for_a_gaussian_model(seed):
    x, y = simulate("linear", seed)
    l2, noise = np.random.default_rng(seed).uniform(0.3, 3, 2)

    def exact(widths):
        cov = noise**2 * np.eye(N) + (x * widths**2) @ x.T
        return stats.multivariate_normal(cov=cov).logpdf(y)

    fit = jm.fit(models.linear(l2, intercept=False), x, y)
    widths = noise / np.sqrt(l2 * np.mean(x**2, axis=0))
    assert_allclose(jm.laplace(fit, x, y, scale=noise).log_evidence, exact(widths), 1e-10)
    custom = models.custom(
        lambda key: jnp.zeros(4),
        jnp.dot,
        lambda mean, y: -likelihoods.normal(y, mean, noise),
        log_prior=priors.normal(0, l2),
    )
    assert_allclose(jm.laplace(jm.fit(custom, x, y), x, y).log_evidence, exact(l2), 1e-10)


def test_nonlinear_least_squares_equals_curve_fit():
    t = np.linspace(0, 4, 30)
    y = 5e4 * np.exp(-0.7 * t) + 300 * np.random.default_rng(0).normal(size=30)
    model = models.custom(
        lambda key: {"height": 1e4, "rate": 1.0, "name": "decay"},
        lambda p, t: p["height"] * jnp.exp(-p["rate"] * t),
        losses.squared_error,
        constraints={"rate": constraints.positive()},
    )
    found = jm.laplace(jm.fit(model, t, y), t, y, information="expected")
    best, cov = optimize.curve_fit(lambda t, a, b: a * np.exp(-b * t), t, y, [5e4, 1], xtol=1e-14)
    assert_allclose(found.cov, cov, 1e-5)
    assert (found.names, found.se["name"]) == (["height", "rate"], "decay")
    stretch = np.exp(stats.t.ppf(0.975, 28) * found.se["rate"] / best[1])
    assert_allclose(
        [end["rate"] for end in found.interval()], [best[1] / stretch, best[1] * stretch], 1e-6
    )
    assert_allclose(found.predict([0.0]).se, found.se["height"])


def test_it_refuses_where_the_approximation_fails():
    x, y = simulate("linear")
    fit = jm.fit(models.linear(), x, y)
    for message, call in {
        "not the fit's": lambda: jm.laplace(
            fit, x, y, weight=np.full(N, 2), weight_kind="frequency"
        ),
        "not at the mode": lambda: jm.laplace(fit, x, y + 0.05),
        "offset does not match": lambda: jm.laplace(fit, x, y, offset=y),
        "clusters must be at least 2": lambda: jm.laplace(fit, x, y, clusters=["a"] * N),
        "L1 penalty": lambda: jm.laplace(jm.fit(models.linear(l1=1.0), x, y), x, y),
        "rank deficient": lambda: jm.laplace(jm.fit(models.linear(), x[:, [0, 0, 1, 2]], y), x, y),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()

    def custom(loss=lambda mean, y: (mean - y) ** 2 / 2, **options):
        return jm.fit(models.custom(lambda key: jnp.ones(4), jnp.dot, loss, **options), x, y)

    for message, fit in {
        "Laplace prior": custom(log_prior=lambda w: -1e-3 * jnp.abs(w).sum()),
        "edge of a constraint": custom(constraints=constraints.positive()),
        "robust=True": custom(losses.huber),
    }.items():
        with pytest.raises(ValueError, match=message):
            jm.laplace(fit, x, y)
    with pytest.warns(jm.FitWarning):
        fit = jm.fit(models.linear(solver=jm.solvers.newton(max_steps=1)), x, y)
    with pytest.raises(ValueError, match="step limit"):
        jm.laplace(fit, x, y)


def test_traced_and_repeated_calls(compilations):
    x, y = simulate("linear")
    x[:, 1] = 7
    fit = jm.fit(models.linear(), x, y)
    found, wanted = jm.laplace(fit, x, y), sm.OLS(y, design(x[:, [0, 2, 3]])).fit()
    assert_allclose(flat(found.se), np.insert(wanted.bse, 1, np.nan))
    compilations.clear()
    jm.laplace(jm.fit(models.linear(2.0), x, -y), x, -y)
    assert not compilations
    ends = jax.jit(jax.vmap(lambda y: jm.laplace(fit, x, y).interval()[1].coef))(np.stack([y, -y]))
    assert_allclose(ends[0], found.interval()[1].coef, 1e-3)
    assert np.isnan(ends[1]).all()
