"""Families of counts, with a log link."""

import math

import numpy as np

from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace, special_functions, stop_gradient
from jaxml._math.logits import sigmoid, times
from jaxml._math.special import HALF_LOG_TWO_PI, log_gamma, stirling_error, with_slope_of
from jaxml._runtime.trees import frozen
from jaxml.families._binary import logistic_density
from jaxml.families._family import NOT_NEGATIVE, Family, log_mean_exp
from jaxml.likelihoods._discrete import log_negative_binomial


class _Counts(Family):
    # The losses are whole negative log-likelihoods, so they are all on one scale.
    kind, loss_name, support, portable = "log_mean", "log loss of counts", NOT_NEGATIVE, True
    comparable = True
    outcome, noise = "count", "fixed"

    def least_loss(self, y: Array) -> Array:
        xp = namespace(self, y)
        return xp.where(y > 0, self.loss(xp.log(xp.where(y > 0, y, 1)), y), 0)

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        return namespace(y, weight).log(y @ weight) - log_mean_exp(offset, weight)


@frozen
class Poisson(_Counts):
    """Counts whose variance is their mean."""

    name = deviance = "poisson"

    def loss(self, z: Array, y: Array) -> Array:
        value = _saddle_point_loss(*stop_gradient((z, y)))
        if not is_traced(value):
            return value
        return with_slope_of(value, namespace(z).exp(z) - times(y, z) + log_gamma(y + 1))

    def slope(self, z: Array, y: Array) -> Array:
        return namespace(z).exp(z) - y

    def curvature(self, z: Array, y: Array) -> Array:
        return namespace(z).exp(z)

    information = curvature  # The link is canonical.

    def cdf(self, y: Array, z: Array, size: Array, dispersion: Array) -> Array:
        return special_functions(y, z).gammaincc(y + 1, namespace(z).exp(z))


def _saddle_point_loss(z: Array, y: Array) -> Array:
    """Half the deviance plus the loss of a perfect fit, neither of which cancels at large counts.

    The second depends on `y` alone, so many fits share it.
    """
    xp = namespace(z, y)
    count = xp.where(y > 0, y, 1)
    logs = xp.log(count)
    perfect = stirling_error(count) + logs / 2 + HALF_LOG_TWO_PI
    excess = z - logs
    return xp.where(y == 0, xp.exp(z), y * (xp.expm1(excess) - excess) + perfect)


@frozen
class NegativeBinomial(_Counts):
    """Counts of variance `mean + mean**2 / concentration`."""

    name = "negative_binomial"
    concentration: Array

    def loss(self, z: Array, y: Array) -> Array:
        return -log_negative_binomial(y, z, self.concentration)

    def slope(self, z: Array, y: Array) -> Array:
        odds = namespace(z).exp(z) / self.concentration
        return self.concentration / (1 + 1 / odds) - y / (1 + odds)

    def curvature(self, z: Array, y: Array) -> Array:
        size = self.concentration
        return (y + size) * logistic_density(z - namespace(size).log(size))

    def information(self, z: Array, y: Array) -> Array:
        size = self.concentration
        return size * sigmoid(z - namespace(size).log(size))

    def cdf(self, y: Array, z: Array, size: Array, dispersion: Array) -> Array:
        shape = size * self.concentration
        xp, special = namespace(shape, y, z), special_functions(shape, y, z)
        odds = xp.log(shape) - z
        # Nearer to 1, a success's probability is less accurate than Poisson's limit.
        limit = odds > -math.log(np.finfo(z.dtype).eps) / 2
        exact = special.betainc(xp.where(limit, 1, shape), y + 1, sigmoid(odds))
        return xp.where(limit, special.gammaincc(y + 1, xp.exp(z)), exact)
