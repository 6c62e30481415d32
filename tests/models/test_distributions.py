"""Estimates of a distribution from a sample, and the identities of estimation."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from datasets import FOLDS, N, simulate
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.linear_model import Lasso, LinearRegression, Ridge

import jaxml as jm
from jaxml import information, likelihoods, losses, models, priors

WEIGHT = np.arange(N) % 3

# Each family as SciPy writes it, with the parameters in alphabetical order, and their true values.
FAMILIES = {
    "normal": (stats.norm, [1e4, 1e-2]),
    "student_t": (lambda df, loc, scale: stats.t(df, loc, scale), [3, -50, 2]),
    "log_normal": (lambda loc, scale: stats.lognorm(scale, 0, np.exp(loc)), [1, 2]),
    "half_normal": (lambda scale: stats.halfnorm(0, scale), [3]),
    "half_cauchy": (lambda scale: stats.halfcauchy(0, scale), [3]),
    "weibull": (lambda scale, shape: stats.weibull_min(shape, 0, scale), [1e3, 0.6]),
    "exponential": (lambda rate: stats.expon(0, 1 / rate), [1e-6]),
    "gamma": (lambda rate, shape: stats.gamma(shape, 0, 1 / rate), [1e5, 0.4]),
    "beta": (stats.beta, [0.6, 40]),
    "bernoulli": (stats.bernoulli, [0.3]),
    "poisson": (stats.poisson, [4]),
    "negative_binomial": (lambda size, mean: stats.nbinom(size, size / (size + mean)), [2, 30]),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_no_nearby_parameters_are_likelier(name):
    frozen, truth = FAMILIES[name]
    for seed in range(3):
        y = frozen(*truth).rvs(N, random_state=seed)
        fit = jm.fit_distribution(getattr(likelihoods, name), y, weight=WEIGHT)
        found = np.array(jax.tree.leaves(fit.params))

        def cost(params, y=y):
            family = frozen(*params)
            return -WEIGHT @ (family.logpdf if hasattr(family.dist, "pdf") else family.logpmf)(y)

        assert fit.converged
        assert_allclose(fit.objective, cost(found))
        for nudge in 1e-5 * np.vstack([np.eye(len(found)), -np.eye(len(found))]):
            assert cost(found * (1 + nudge)) > cost(found)


def test_vectors_medians_and_known_parameters():
    x, y = simulate("linear")
    normal = jm.fit_distribution(likelihoods.multivariate_normal, x, weight=WEIGHT)
    assert_allclose(normal.params["cov"], np.cov(x.T, fweights=WEIGHT, ddof=0))
    wanted = stats.multivariate_normal(*[normal.params[k] for k in ("loc", "cov")]).logpdf(x)
    assert_allclose(jm.predict(pickle.loads(pickle.dumps(normal)), x), wanted)
    shares = stats.dirichlet([1, 2, 9]).rvs(N, random_state=0)
    alpha = jm.fit_distribution("dirichlet", shares).params["concentration"]
    assert_allclose(special.digamma(alpha) - special.digamma(alpha.sum()), np.log(shares).mean(0))
    found = jm.fit_distribution("laplace", y.round(1), weight=WEIGHT).params
    assert_allclose(list(found.values()), stats.laplace.fit(np.repeat(y.round(1), WEIGHT)))
    assert_allclose(jm.fit_distribution("normal", y, loc=0).params["scale"] ** 2, np.mean(y**2))
    assert_allclose(
        jm.fit_distribution("binomial", [1, 4], trials=[2, 8]).params["probability"], 0.5
    )


def test_labels_priors_and_standard_errors():
    y = list("aaabbc")
    absent = jm.fit_distribution("categorical", y, classes=list("abcd"))
    assert_allclose(absent.params["probabilities"], [1 / 2, 1 / 3, 1 / 6, 0])
    fit = jm.fit_distribution(likelihoods.categorical, y, log_prior=priors.dirichlet(3.0))
    mode = np.array([5, 4, 3]) / 12
    assert fit.classes == ("a", "b", "c")
    assert_allclose(fit.params["probabilities"], mode)
    assert_allclose(jm.laplace(fit, y).cov, (np.diag(mode) - np.outer(mode, mode)) / 12)
    y = [0.0, 1.0, 1.0, 1.0, 9.0]
    prior = priors.parts({"loc": priors.normal(0, 3)}, default=priors.flat())
    found = jm.fit_distribution("laplace", y, log_prior=prior)
    assert found.converged
    assert_allclose(list(found.params.values()), [1, 9 / 5])


def test_degenerate_and_impossible_samples():
    assert jm.fit_distribution("bernoulli", np.ones(N)).params["probability"] == 1
    flat = jm.fit_distribution("bernoulli", np.ones(N), log_prior=priors.flat())
    assert flat.converged
    assert_allclose(flat.params["probability"], 1, 1e-12)
    for name, y in ("normal", np.full(N, 0.1)), ("negative_binomial", np.arange(N) % 2 + 5):
        with pytest.warns(jm.FitWarning):
            assert not jm.fit_distribution(name, y).usable
    with pytest.raises(ValueError, match="sample must be positive and finite, but row 1"):
        jm.fit_distribution("gamma", [1, 0, 2])
    with pytest.raises(ValueError, match=r"parameters \['loc', 'scale'\], and not \['df'\]"):
        jm.fit_distribution("normal", [1, 0, 2], df=3)


def test_each_fold_is_estimated_from_its_own_rows():
    y = simulate("linear")[1]
    cv = jm.cross_validate(models.distribution("normal"), y, None, FOLDS)
    wanted = [
        -stats.norm(*stats.norm.fit(y[k != FOLDS])).logpdf(y[k == FOLDS]).mean() for k in range(4)
    ]
    assert_allclose(cv.scores["loss"], wanted)


def test_the_mle_of_a_variance_is_biased():
    n, draws = 5, 100_000
    samples = 2 * jax.random.normal(jax.random.key(0), (draws, n))
    estimate = lambda y: jm.fit_distribution(likelihoods.normal, y).params["scale"] ** 2  # noqa: E731
    variances = np.asarray(jax.jit(jax.vmap(estimate))(samples), float)
    bias, spread = -4 / n, 2 * (n - 1) * 16 / n**2
    assert_allclose(variances.mean() - 4, bias, atol=4 * (spread / draws) ** 0.5)
    assert_allclose(np.mean((variances - 4) ** 2), spread + bias**2, 0.03)


@pytest.mark.parametrize(
    ("prior", "reference"),
    [
        (priors.flat(), LinearRegression()),
        (priors.normal(0, 0.2), Ridge(25)),
        (priors.laplace(0, 0.05), Lasso(20 / N, tol=1e-14, max_iter=10**5)),
    ],
    ids=["flat", "ridge", "lasso"],
)
def test_map_is_penalised_least_squares(prior, reference):
    model = models.custom(
        lambda key: {"w": jnp.zeros(4), "b": 0.0},
        lambda params, row: row @ params["w"] + params["b"],
        lambda mean, y: -likelihoods.normal(y, mean, 1),
        log_prior=priors.parts({"w": prior}, default=priors.flat()),
    )
    for seed in range(3):
        x, y = simulate("linear", seed)
        fit, wanted = jm.fit(model, x, y), reference.fit(x, y)
        assert fit.converged
        assert_allclose(
            [*fit.params["w"], fit.params["b"]], [*wanted.coef_, wanted.intercept_], 1e-6
        )


def test_cross_entropy_is_entropy_plus_kl_and_its_minimum_is_the_mle():
    p, q = np.random.default_rng(0).dirichlet([0.5, 1, 3], (2, 50))
    both = information.entropy(p) + information.kl_divergence(p, q)
    assert_allclose(information.cross_entropy(p, q), both, 1e-5)
    assert_allclose(losses.cross_entropy(np.log(q), p), both, 1e-5)
    assert_allclose(both, stats.entropy(p, axis=1) + stats.entropy(p, q, axis=1), 1e-5)
    fit = jm.fit_distribution("categorical", [0, 1, 2], weight=p[0])
    assert_allclose(fit.objective, stats.entropy(p[0]))
