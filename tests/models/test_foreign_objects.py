"""Other libraries' constraints and distributions, and a fit in place of parameters, are refused."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

import jaxml as jm
from jaxml import constraints, families, losses, models, priors

X, Y = np.arange(4.0), np.array([-3.0, -2.0, -4.0, -1.0])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Positive:
    """A pytree with no leaves, as NumPyro's constraints are."""

    def __call__(self, value):
        return value > 0


class Normal:
    """Calling it draws a sample, as in NumPyro."""

    def __call__(self, *args):
        return 0.0

    def log_prob(self, value):
        return -(value**2) / 2


def level(loss=losses.squared_error, init=lambda key: {"a": 0.5}, **options):
    return models.custom(init, lambda params, row: params["a"], loss, **options)


@pytest.mark.parametrize(
    "given", [Positive(), {"a": Positive()}, (constraints.real(), Positive(), None)]
)
def test_a_constraint_is_refused(given):
    with pytest.raises(ValueError, match=r"must come from jaxml\.constraints.*is Positive"):
        level(constraints=given)


@pytest.mark.parametrize("given", [Normal(), Normal, stats.norm, stats.poisson(1)])
def test_a_distribution_is_refused(given):
    for name, call in [
        ("loss", lambda: level(given)),
        ("log_prior", lambda: level(log_prior=given)),
        ("unlabelled_loss", lambda: level(unlabelled_loss=given)),
        ("loss", lambda: families.custom(given)),
        ("prior for 'a'", lambda: priors.parts({"a": given})),
        ("log_prior", lambda: jm.fit_distribution("normal", Y, log_prior=given)),
        ("scale", lambda: jm.log_posterior(models.linear(1.0), X, Y, scale=given)),
    ]:
        with pytest.raises(ValueError, match=f"{name} must be a function, but it is the distrib"):
            call()
    with pytest.raises(ValueError, match="log_prior must return a scalar"):
        jm.fit(level(log_prior=lambda params: given), X, Y)


@pytest.mark.parametrize("given", [Normal(), stats.norm(0, 1)])
def test_a_distribution_is_no_number(given):
    for call in [
        lambda: models.linear(l2=given),
        lambda: priors.normal(0, given),
        lambda: jm.likelihoods.normal(1.0, 0.0, given),
        lambda: constraints.greater_than(given),
        lambda: losses.huber(1.0, 2.0, delta=given),
    ]:
        with pytest.raises(ValueError, match="must hold real numbers, but it is the distribution"):
            call()


def test_a_fit_is_not_its_parameters():
    model = models.linear(1.0)
    fit = jm.fit(model, X, Y)
    for call in [
        lambda: priors.normal()(fit),
        lambda: jm.objective(model, X, Y)(fit),
        lambda: jm.log_posterior(model, X, Y).unconstrain(fit),
        lambda: jm.fit(level(init=lambda key: fit), X, Y),
        lambda: jm.fit(level(), X, Y, init={"a": fit}),
    ]:
        with pytest.raises(ValueError, match="must be parameters, but it is a Fit"):
            call()
