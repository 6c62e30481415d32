"""Tweedie's family: amounts whose variance is a power of their mean."""

import math

from jaxml._data.classes import Classes
from jaxml._data.inputs import Inputs
from jaxml._data.stager import Stager
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace
from jaxml._math.logits import times
from jaxml._runtime.trees import frozen, static
from jaxml.families._family import NOT_NEGATIVE, Targets, ZeroAtBest, log_mean_exp

# Below this, six terms of the series of `expm1(u) / u` are exact to rounding.
_SMALL = 1e-2


def _integral(rate: Array, t: Array) -> Array:
    """The integral of `exp(rate * s)` from 0 to `t`, with its derivatives at a rate of 0 too."""
    xp = namespace(rate, t)
    if not is_traced(rate):
        return xp.expm1(rate * t) / rate if rate else t
    near = xp.abs(u := rate * t) < _SMALL
    series = t * sum(xp.where(near, u, 0) ** k / math.factorial(k + 1) for k in range(6))
    return xp.where(near, series, xp.expm1(u) / xp.where(near, 1, rate))


@frozen
class Tweedie(ZeroAtBest):
    """Half the deviance, with a log link. It is convex up to a `power` of 2."""

    name, kind, support, noise = "tweedie", "log_mean", NOT_NEGATIVE, "quasi"
    portable = log_scale = True
    power: Array
    convex: bool = static()  # type: ignore[misc]

    def loss(self, z: Array, y: Array) -> Array:
        xp, low, high = namespace(self, z, y), 1 - self.power, 2 - self.power
        logs = xp.log(xp.where(y > 0, y, 1))
        positive = xp.exp(high * logs) * (_integral(high, z - logs) - _integral(low, z - logs))
        zero = xp.exp(high * z) / xp.where(high > 0, high, 1)
        if is_traced(y):  # The term that gives a fit its derivative in a target of 0.
            zero = zero - y * _integral(low, xp.where(y > 0, 0, z))
        return xp.where(y > 0, positive, zero)

    def slope(self, z: Array, y: Array) -> Array:
        fitted, observed = self._terms(z, y)
        return fitted - observed

    def curvature(self, z: Array, y: Array) -> Array:
        fitted, observed = self._terms(z, y)
        return (2 - self.power) * fitted + (self.power - 1) * observed

    def information(self, z: Array, y: Array) -> Array:
        return self._terms(z, y)[0]

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        xp, total = namespace(self, y, weight, offset), y[0] @ weight
        share = xp.where(total > 0, y[0] * weight / total, weight)
        observed = xp.log(total) + log_mean_exp((1 - self.power) * offset, share)
        return observed - log_mean_exp((2 - self.power) * offset, weight)

    def bind(self, inputs: Inputs, classes: Classes | None, stage: Stager) -> Targets:
        targets = super().bind(inputs, classes, stage)
        allowed = (targets.y > 0) | (self.power < 2)
        inputs.require_of_y(allowed, targets.y, "be positive for a power of 2 or more")
        return targets

    def _terms(self, z: Array, y: Array) -> tuple[Array, Array]:
        xp = namespace(self, z, y)
        return xp.exp((2 - self.power) * z), times(y, xp.exp((1 - self.power) * z))
