"""Families and penalties from outside the package, in `laplace` and `log_posterior`."""

import jax.numpy as jnp
import numpy as np
import pytest
from datasets import simulate
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import models
from jaxml.extend import Family, Penalty, frozen, namespace

X, COUNTS = simulate("poisson")


@frozen
class Counts(Family):
    name, kind, portable, noise = "counts", "log_mean", True, "fixed"

    def loss(self, z, y):
        return namespace(z).exp(z) - y * z

    def slope(self, z, y):
        return namespace(z).exp(z) - y

    def curvature(self, z, y):
        return namespace(z).exp(z)


@frozen
class Rates(Counts):
    """The same, with a link of its own."""

    kind = "mean"

    def output(self, z):
        return namespace(z).exp(z)


@frozen
class OnDevice(Counts):
    portable = False

    def curvature(self, z, y):
        return jnp.exp(z).at[0].multiply(1)


@frozen
class Ridge(Penalty):
    portable = smooth = separable = True
    strength: float

    def value(self, coef):
        return self.strength * (coef**2).sum(axis=(0, 1)) / 2

    def prox(self, coef, step):
        return coef

    def confines(self):
        return self.strength > 0

    def ridge(self):
        return self.strength


@frozen
class NotNegative(Penalty):
    portable = separable = True

    def value(self, coef):
        return 0 * coef.sum(axis=(0, 1))

    def prox(self, coef, step):
        return namespace(coef).maximum(coef, 0)

    def confines(self):
        return False


@frozen
class NotNegativePrior(NotNegative):
    def log_prior(self, coef, precision, ridge=0.0):
        return namespace(coef).where(coef < 0, -np.inf, 0 * coef)


def errors_of(model, **options):
    return jm.laplace(jm.fit(model, X, COUNTS), X, COUNTS, **options)


@pytest.mark.parametrize("family", [Counts, Rates, OnDevice])
def test_a_family_gets_errors_and_predictions(family, compilations):
    found, wanted = (errors_of(models.glm(each), robust=True) for each in (family(), "poisson"))
    assert_allclose(found.cov, wanted.cov, 1e-6)
    ours, theirs = found.predict(X), wanted.predict(X)
    assert_allclose([ours.se, ours.upper], [theirs.se, theirs.upper], 1e-6)
    assert bool(compilations) == (family is not Counts)


def test_what_a_family_cannot_give_is_refused():
    model = models.glm(Counts())
    for options in {"information": "expected"}, {"scale": "pearson"}:
        with pytest.raises(ValueError, match="information method"):
            errors_of(model, **options)
    with pytest.raises(ValueError, match="distribution of y"):
        errors_of(model).predict(X, observation=True)


def test_a_smooth_penalty_is_a_normal_prior():
    found, wanted = errors_of(models.poisson(2, penalty=Ridge(3))), errors_of(models.poisson(5))
    assert_allclose(found.cov, wanted.cov, 1e-6)
    assert_allclose([found.aic, found.log_evidence], [wanted.aic, wanted.log_evidence])


def test_a_penalty_is_honoured_or_refused():
    with pytest.raises(ValueError, match="not smooth"):
        errors_of(models.poisson(penalty=NotNegativePrior()))
    with pytest.raises(ValueError, match="no log_prior"):
        jm.log_posterior(models.poisson(penalty=NotNegative()), X, COUNTS)
    smooth = (
        jm.log_posterior(models.poisson(**o), X, COUNTS) for o in ({"penalty": Ridge(3)}, {"l2": 3})
    )
    assert_allclose(*(p.logdensity(p.unconstrain((np.full(4, 0.1), 0.0))) for p in smooth), 1e-6)
    posterior = jm.log_posterior(models.poisson(penalty=NotNegativePrior()), X, COUNTS)
    inside, outside = (posterior.unconstrain((np.full(4, coef), 0.0)) for coef in (0.01, -0.01))
    assert np.isfinite(posterior.logdensity(inside))
    assert posterior.logdensity(outside) == -np.inf
