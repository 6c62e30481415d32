"""For each family of `likelihoods`: its parameters, its support, and estimates from moments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxml import constraints, likelihoods
from jaxml._input import domains
from jaxml._math.arrays import Array
from jaxml._math.logits import safe_log
from jaxml.constraints import Constraint

Params = dict[str, Any]


class Recipe(NamedTuple):
    """What fitting one family needs.

    Attributes:
        constraints: One for each parameter that can be fitted.
        log_density: Takes an observation, then the parameters by name.
        guess: Takes the sample, weights that sum to 1 and the parameters that are known.
        exact: Whether that guess is the maximum-likelihood estimate.
        support: The values that the sample may hold.
        rank: How many axes one observation has.
    """

    constraints: dict[str, Constraint]
    log_density: Callable[..., jax.Array]
    guess: Callable[[jax.Array, jax.Array, Params], Params]
    exact: bool
    support: domains.Domain = domains.FINITE
    rank: int = 0


def _mean(y: jax.Array, share: jax.Array) -> jax.Array:
    # Measuring from one row is exact for a constant sample, and keeps digits far from 0.
    return y[0] + jnp.matmul(share, y - y[:1], precision="highest")


def _moments(y: jax.Array, share: jax.Array, loc: Any = None) -> tuple[jax.Array, jax.Array]:
    """The mean, unless it is known, and the root mean square about it."""
    loc = _mean(y, share) if loc is None else loc
    gaps = y - loc[None]
    reach = jax.lax.stop_gradient(jnp.abs(gaps).max())
    return loc, jnp.where(reach > 0, reach * jnp.sqrt(_mean((gaps / reach) ** 2, share)), 0)


def _median(y: jax.Array, share: jax.Array) -> jax.Array:
    order = jnp.argsort(y)
    below, slack = jnp.cumsum(share[order]), share.min(where=share > 0, initial=1) / 1000
    halves = below[-1] / 2 + jnp.stack([-slack, slack])
    return y[order][jnp.searchsorted(below, halves)].mean()


def _normal(y: jax.Array, share: jax.Array, known: Params) -> Params:
    return dict(zip(("loc", "scale"), _moments(y, share, known.get("loc")), strict=True))


def _laplace(y: jax.Array, share: jax.Array, known: Params) -> Params:
    loc = known["loc"] if "loc" in known else _median(y, share)
    return {"loc": loc, "scale": _mean(jnp.abs(y - loc), share)}


def _student_t(y: jax.Array, share: jax.Array, known: Params) -> Params:
    first = _laplace(y, share, known)
    middle = _median(jnp.abs(y - first["loc"]), share)
    return first | {"scale": jnp.where(middle > 0, 1.35 * middle, first["scale"]), "df": 4.0}


def _multivariate_normal(y: jax.Array, share: jax.Array, known: Params) -> Params:
    loc = jnp.broadcast_to(known.get("loc", _mean(y, share)), y.shape[1:])
    gaps = y - loc[None]
    cov = jnp.matmul(gaps.T * share[None], gaps, precision="highest")
    return {"loc": loc, "cov": (cov + cov.T) / 2}


def _gamma(y: jax.Array, share: jax.Array, known: Params) -> Params:
    mean, spread = _moments(y, share)
    shape = known.get("shape", jnp.where(spread > 0, (mean / spread) ** 2, 1))
    return {"shape": shape, "rate": shape / mean}


def _weibull(y: jax.Array, share: jax.Array, known: Params) -> Params:
    mean, spread = _moments(jnp.log(y), share)
    shape = known.get("shape", jnp.where(spread > 0, 1.28 / spread, 1))
    return {"shape": shape, "scale": jnp.exp(mean + 0.577 / shape)}


def _half_cauchy(y: jax.Array, share: jax.Array, known: Params) -> Params:
    return {"scale": jnp.where((middle := _median(y, share)) > 0, middle, _mean(y, share))}


def _dirichlet(y: jax.Array, share: jax.Array, known: Params) -> Params:
    mean, spread = _moments(y, share)
    total = jnp.sum(mean * (1 - mean)) / jnp.sum(spread**2) - 1
    return {"concentration": mean * jnp.where(jnp.isfinite(total), jnp.maximum(total, 0.01), 1)}


def _beta(y: jax.Array, share: jax.Array, known: Params) -> Params:
    a, b = _dirichlet(jnp.stack([y, 1 - y], axis=1), share, known)["concentration"]
    return {"a": a, "b": b}


def _negative_binomial(y: jax.Array, share: jax.Array, known: Params) -> Params:
    mean, spread = _moments(y, share)
    return {"mean": mean, "concentration": mean**2 / jnp.maximum(spread**2 - mean, mean / 10)}


def _categorical(y: jax.Array, share: jax.Array, known: Params) -> Params:
    return {"probabilities": jax.ops.segment_sum(share, y.astype(int), known["classes"])}


def _logit(p: jax.Array) -> Array:
    return safe_log(p) - jnp.log1p(-p)


_REAL, _POSITIVE = constraints.real(), constraints.positive()
_LOC_SCALE = {"loc": _REAL, "scale": _POSITIVE}

RECIPES = {
    "normal": Recipe(_LOC_SCALE, likelihoods.normal, _normal, True),
    "laplace": Recipe(_LOC_SCALE, likelihoods.laplace, _laplace, True),
    "student_t": Recipe(_LOC_SCALE | {"df": _POSITIVE}, likelihoods.student_t, _student_t, False),
    "multivariate_normal": Recipe(
        {"loc": _REAL, "cov": constraints.positive_definite()},
        likelihoods.multivariate_normal,
        _multivariate_normal,
        True,
        rank=1,
    ),
    "log_normal": Recipe(
        _LOC_SCALE,
        likelihoods.log_normal,
        lambda y, share, known: _normal(jnp.log(y), share, known),
        True,
        domains.POSITIVE,
    ),
    "half_normal": Recipe(
        {"scale": _POSITIVE},
        likelihoods.half_normal,
        lambda y, share, known: _normal(y, share, {"loc": jnp.zeros_like(y[0])}),
        True,
        domains.NONNEGATIVE,
    ),
    "half_cauchy": Recipe(
        {"scale": _POSITIVE}, likelihoods.half_cauchy, _half_cauchy, False, domains.NONNEGATIVE
    ),
    "weibull": Recipe(
        {"shape": _POSITIVE, "scale": _POSITIVE},
        likelihoods.weibull,
        _weibull,
        False,
        domains.POSITIVE,
    ),
    "exponential": Recipe(
        {"rate": _POSITIVE},
        likelihoods.exponential,
        lambda y, share, known: {"rate": 1 / _mean(y, share)},
        True,
        domains.NONNEGATIVE,
    ),
    "gamma": Recipe(
        {"shape": _POSITIVE, "rate": _POSITIVE}, likelihoods.gamma, _gamma, False, domains.POSITIVE
    ),
    "beta": Recipe(
        {"a": _POSITIVE, "b": _POSITIVE}, likelihoods.beta, _beta, False, domains.FRACTION
    ),
    "dirichlet": Recipe(
        {"concentration": _POSITIVE},
        likelihoods.dirichlet,
        _dirichlet,
        False,
        domains.FRACTION,
        rank=1,
    ),
    "bernoulli": Recipe(
        {"probability": constraints.interval()},
        lambda y, probability: likelihoods.bernoulli(y, _logit(probability)),
        lambda y, share, known: {"probability": jnp.clip(_mean(y, share), 0, 1)},
        True,
        domains.PROBABILITY,
    ),
    "binomial": Recipe(
        {"probability": constraints.interval()},
        lambda y, probability: likelihoods.binomial(y[0], y[1], _logit(probability)),
        lambda y, share, known: {"probability": jnp.divide(*_mean(y, share))},
        True,
        domains.NONNEGATIVE,
    ),
    "categorical": Recipe(
        {"probabilities": constraints.simplex()},
        lambda y, probabilities: likelihoods.categorical(y, safe_log(probabilities)),
        _categorical,
        True,
    ),
    "poisson": Recipe(
        {"rate": _POSITIVE},
        lambda y, rate: likelihoods.poisson(y, safe_log(rate)),
        lambda y, share, known: {"rate": _mean(y, share)},
        True,
        domains.NONNEGATIVE,
    ),
    "negative_binomial": Recipe(
        {"mean": _POSITIVE, "concentration": _POSITIVE},
        lambda y, mean, concentration: likelihoods.negative_binomial(
            y, jnp.log(mean), concentration
        ),
        _negative_binomial,
        False,
        domains.NONNEGATIVE,
    ),
}
