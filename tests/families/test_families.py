"""The families of `models.glm` on the batched solvers, and a user's own in any units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from datasets import FOLDS, N, simulate
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxml as jm
from jaxml import families, likelihoods, losses, metrics, models
from jaxml.solvers._glm import routes

X, COUNTS = simulate("poisson")
NOISY = simulate("linear")[1] + 30 * (np.arange(N) % 17 == 0)
DESIGN = sm.add_constant(X, prepend=False)
TRIALS = COUNTS + np.arange(N) % 4


def flat(params):
    return np.append(params.coef, params.intercept)


def stationary(fit, loss, l2, rows):
    """The distance to the optimum that SciPy finds from a fit, on standardised columns."""
    z, sd = (X[rows] - X[rows].mean(0)) / X[rows].std(0), X[rows].std(0)
    ours = np.append(fit.params.coef * sd, fit.params.intercept + X[rows].mean(0) @ fit.params.coef)
    cost = lambda w: loss(z @ w[:4] + w[4], rows).sum() + l2 / 2 * w[:4] @ w[:4]  # noqa: E731
    return np.abs(optimize.minimize(cost, ours + 0.05, jac="3-point", tol=1e-9).x - ours).max()


@pytest.mark.parametrize(
    ("family", "y", "loss"),
    [
        (
            families.probit(TRIALS),
            COUNTS,
            lambda z, rows: -stats.binom.logpmf(COUNTS[rows], TRIALS[rows], special.ndtr(z)),
        ),
        (families.gamma(), COUNTS + 0.5, lambda z, rows: (COUNTS[rows] + 0.5) * np.exp(-z) + z),
        (
            families.negative_binomial(2),
            COUNTS,
            lambda z, rows: -stats.nbinom.logpmf(COUNTS[rows], 2, 2 / (2 + np.exp(z))),
        ),
        (families.custom(losses.huber), NOISY, lambda z, rows: special.huber(1, z - NOISY[rows])),
    ],
    ids=["probit", "gamma", "negative_binomial", "custom"],
)
def test_the_shared_solver_reaches_each_folds_optimum(family, y, loss, monkeypatch):
    monkeypatch.setattr(routes, "solve_rejected", None)
    make, grid = lambda l2: models.glm(family, l2), {"l2": [10.0, 0.1]}
    cv = jm.cross_validate(make, X, y, FOLDS, grid=grid, keep="fits")
    assert stationary(cv.fits[0, 1], loss, 10.0, FOLDS != 1) < 1e-6
    assert stationary(cv.fits[1, 3], loss, 0.1, FOLDS != 3) < 1e-6


def test_a_grid_chooses_the_concentration():
    y = np.random.default_rng(0).negative_binomial(1, 1 / (4 + X[:, 1] ** 2))
    make = lambda size: models.glm(families.negative_binomial(size))  # noqa: E731
    assert jm.cross_validate(make, X, y, FOLDS, grid={"size": [0.05, 1, 50]}).best == {"size": 1}


def test_probit_classifies_scores_and_reports_separation():
    labels = np.where(COUNTS > 0, "some", "none")
    fit, wanted = jm.fit(models.glm("probit"), X, labels), sm.Probit(COUNTS > 0, DESIGN).fit(disp=0)
    assert_allclose(jm.predict(fit, X), wanted.predict(), 1e-7)
    assert list(jm.classify(fit, X)) == list(np.where(wanted.predict() > 0.5, "some", "none"))
    cv = jm.cross_validate(models.glm("probit"), X, labels, FOLDS, metrics=metrics.log_loss)
    assert_allclose(cv.scores["loss"], cv.scores["log_loss"])
    for column in COUNTS > 0, (COUNTS > 0) & (np.arange(N) < 20):
        with pytest.warns(jm.FitWarning, match="no finite optimum"):
            jm.fit(models.glm("probit"), np.c_[X[:, :3], column], labels)


def in_units(loss, unit, height=1.0):
    return models.glm(families.custom(lambda z, y: height * loss((z - y) / unit)))


@pytest.mark.parametrize(
    "loss",
    [lambda r: jnp.sqrt(1 + r * r), lambda r: jnp.log1p(r * r / 3)],
    ids=["convex", "not convex"],
)
def test_an_identity_link_in_any_units(loss):
    with jax.enable_x64(True):
        cost = jax.jit(jax.value_and_grad(lambda w, x: loss(x @ w - NOISY.copy()).sum()))
        best = optimize.minimize(cost, np.zeros(5), (DESIGN.copy(),), jac=True, tol=1e-10).x
    for unit, level, height in (1, 0, 1), (1e-12, 0, 1e9), (1e12, 0, 1e-20), (1e-3, 1e3, 1):
        fit = jm.fit(in_units(loss, unit, height), X, unit * NOISY + level)
        assert fit.status == jm.Status.CONVERGED
        assert_allclose((flat(fit.params) - np.eye(5)[4] * level) / unit, best, 1e-6, 1e-7)


def test_a_loss_that_is_not_convex_sees_only_its_folds_rows():
    model, spoilt = in_units(lambda r: jnp.log1p(r * r / 3), 1), np.where(FOLDS == 0, 1e3, NOISY)
    a, b = (jm.cross_validate(model, X, y, FOLDS, keep="fits").fits[0] for y in (NOISY, spoilt))
    assert a.converged
    assert np.array_equal(flat(a.params), flat(b.params))


def test_an_inverse_link_that_zero_is_outside_of():
    y = np.random.default_rng(0).gamma(9, 1e6 / (9 + X[:, 1]))
    family = families.custom(lambda mean, y: y / mean + jnp.log(mean), inverse_link=lambda z: 1 / z)
    fit, weight = jm.fit(models.glm(family), X, y, weight=FOLDS), FOLDS
    with pytest.warns(sm.tools.sm_exceptions.DomainWarning):
        wanted = sm.GLM(y, DESIGN, sm.families.Gamma(), freq_weights=weight).fit(tol=1e-13)
    assert_allclose(flat(fit.params), wanted.params, 1e-6)
    assert_allclose(jm.predict(fit, X), wanted.predict(), 1e-6)


def test_an_own_poisson_family_equals_the_built_in_one():
    family = families.custom(lambda z, y: -likelihoods.poisson(y, z), output="log_mean")
    own, built_in = (
        jm.laplace(jm.fit(model, X, COUNTS, offset=X[:, 0]), X, COUNTS, offset=X[:, 0], scale=1)
        for model in (models.glm(family, 3.0), models.poisson(3.0))
    )
    assert_allclose(flat(own.params), flat(built_in.params), 1e-7)
    assert_allclose([*own.se.coef, own.log_evidence], [*built_in.se.coef, built_in.log_evidence])
    with pytest.warns(jm.FitWarning):
        assert not jm.fit(models.glm(family, 3.0), X, 0 * COUNTS, offset=X[:, 0]).usable


def test_mistakes_are_named():
    for message, (family, y) in {
        "y must be positive, but row 1": ("gamma", [1, 0, 2]),
        "y must not exceed trials, but row 2": (families.binomial(3), [1, 0, 4]),
        "give the family trials=": ("binomial", [1, 0, 4]),
        "trials has 2 rows": (families.probit([5, 5]), [1, 0, 4]),
        "loss must return a scalar": (families.custom(jnp.subtract), np.ones((3, 2))),
        "Call it": (families.gamma, [1, 2, 3]),
    }.items():
        with pytest.raises(ValueError, match=message):
            jm.fit(models.glm(family), [1, 2, 3], y)
    with pytest.raises(ValueError, match="concentration must be positive"):
        families.negative_binomial(0)
