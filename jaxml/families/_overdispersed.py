"""The negative binomial, with its concentration estimated."""

import dataclasses
from typing import Any

import numpy as np

from jaxml._core.coefficients import Coefficients, CountCoefficients
from jaxml._data.classes import Classes
from jaxml._math.arrays import Array, namespace, stop_gradient, while_loop
from jaxml._math.rows import on_counts
from jaxml._math.special import stirling_slopes
from jaxml._runtime.trees import frozen
from jaxml.families._counts import NegativeBinomial, Poisson
from jaxml.families._extra import Extra, ExtraDerivatives
from jaxml.families._family import NOT_NEGATIVE, Family
from jaxml.families._profile import Profile, Profiled, at_root

_MAX_STEPS = 60
# Beyond this concentration over the typical mean, rounding hides the way from Poisson's family.
_LARGEST = {4: 1e3, 8: 1e6}


def _at(concentration: Array) -> NegativeBinomial:
    """An infinite concentration becomes one that only rounding tells from it."""
    xp, limit = namespace(concentration), np.finfo(concentration.dtype).eps ** -2
    return NegativeBinomial(xp.where(concentration == np.inf, limit, concentration))


def _in_log_concentration(size: Array, mean: Array, y: Array, slopes: Any) -> tuple[Array, Array]:
    """Two derivatives of each row's loss, given `stirling_slopes(y + size)`."""
    xp, base, excess = namespace(size, mean, y), stirling_slopes(size), (y - mean) / (mean + size)
    near = xp.log1p(xp.maximum(excess, -0.5))
    logs = xp.where(excess > -0.5, near, xp.log((y + size) / (mean + size)))
    score = size * (excess - logs + (base[0] - slopes[0]))
    return score, score + size**2 * (base[1] - slopes[1] - excess**2 / (y + size))


@frozen
class _Profile(Profile):
    """The loss at the best concentration, whose logarithm is within the family's `window`.

    It gives no `mixing`, whose expectation is 0, and which could make a Hessian indefinite.
    """

    y: Array
    share: Array
    window: Array | None

    def best(self, z: Array) -> NegativeBinomial:
        return _at(self.concentration(z))

    def concentration(self, z: Array) -> Array:
        """The best concentration for one fit."""
        xp, mean = namespace(self, z), namespace(z).exp(self.masked(z))
        root, finite = stop_gradient(self)._solved(stop_gradient(mean))
        inside = finite & ~self.is_held(root)

        def score(point: Array) -> Array:
            return xp.where(inside, self._derivatives(point[0], mean)[0][None], point - root)

        return xp.where(finite, xp.exp(at_root(score, root[None], (self, z))[0]), np.inf)

    def is_held(self, log_size: Array) -> Array | np.bool_:
        """Whether the concentration is at a finite end of the window, but for rounding."""
        xp, window = namespace(self, log_size), self.window
        return np.False_ if window is None else (xp.abs(log_size - window) < 1e-4).any()

    def _derivatives(self, log_size: Array, mean: Array) -> tuple[Array, Array]:
        size = namespace(log_size).exp(log_size)
        slopes = on_counts(lambda y: stirling_slopes(y + size), self.y)
        first, second = _in_log_concentration(size, mean, self.y, slopes)
        return first @ self.share, second @ self.share

    def _solved(self, mean: Array) -> tuple[Array, Array]:
        """Newton's method in the logarithm, from the estimate by moments. Also whether it ends."""
        xp, y, share, eps = namespace(self, mean), self.y, self.share, np.finfo(mean.dtype).eps
        top = xp.log(_LARGEST[mean.dtype.itemsize] * xp.maximum(y @ share, 1))
        excess = ((y - mean) ** 2 - y) @ share
        start = xp.where(excess > 0, xp.clip(xp.log(mean**2 @ share / excess), -3, top - 1), top)
        low, high = (-np.inf, np.inf) if self.window is None else self.window

        def advance(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            point, last, longest, steps = state
            first, second = self._derivatives(point, mean)
            longest = xp.where(first * last > 0, xp.minimum(longest, xp.abs(last) / 2), longest)
            step = xp.clip(-first / xp.abs(second), -longest, longest)
            step = xp.clip(step, low - point, high - point)
            return point + step, step, longest, steps + 1

        def going(state: tuple[Array, Array, Array, Array]) -> Array:
            point, last, _, steps = state
            return (point < top) & ((xp.abs(last) > eps**0.5) | (steps == 0)) & (steps < _MAX_STEPS)

        start = xp.clip(start, low, high)
        point = while_loop(going, advance, (start, 0 * top, 0 * top + 2, xp.int32(0)))[0]
        return xp.where(point >= top, 0, point), ~(point >= top)


class Concentration(Extra):
    """A negative binomial's concentration. One at a finite end of its window is given as NaN."""

    params, shape, positive = CountCoefficients, (), True

    def __init__(self, family: "Overdispersed") -> None:
        self.family = family

    def names(self, classes: Classes | None) -> list[str]:
        return ["concentration"]

    def derivatives(self, params: Any, z: Array, y: Array, weight: Array) -> ExtraDerivatives:
        xp, finite = namespace(params, z, y), params.concentration < np.inf
        size, mean, y = xp.where(finite, params.concentration, 1), xp.exp(z), y[0]
        first, second = _in_log_concentration(size, mean, y, stirling_slopes(y + size))
        mixed = size * mean * (mean - y) / (mean + size) ** 2
        parts = first[None], mixed[None], (second @ weight)[None, None]
        return ExtraDerivatives(*(finite * part for part in parts))

    def log_prior(self, params: Any) -> Array:
        """Half-Cauchy for its inverse root, the coefficient of variation of a row's rate."""
        xp, size = namespace(params), params.concentration
        return -xp.log(np.pi * xp.sqrt(size) * (1 + size))

    def fitted(self, fit: Coefficients, z: Array, y: Array, weight: Array) -> CountCoefficients:
        xp, profile = namespace(self.family, z), self.family.on(y, weight)
        best = profile.concentration(z)
        return CountCoefficients(*fit, xp.where(profile.is_held(xp.log(best)), np.nan, best))


@frozen
class Overdispersed(Profiled):
    """A negative binomial whose log-concentration is fitted, between any `window`'s two ends."""

    name, kind, loss_name = "negative_binomial", "log_mean", Poisson.loss_name
    support, outcome = NOT_NEGATIVE, "count"
    window: Array | None = dataclasses.field(default=None, repr=False)

    @property
    def extra(self) -> Concentration:
        return Concentration(self)

    def on(self, y: Array, weight: Array) -> _Profile:
        counts = namespace(y, weight).where(weight > 0, y[0], 0)
        return _Profile(counts, weight / weight.sum(), self.window)

    def given(self, params: Any) -> Family:
        return _at(params.concentration)

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        return Poisson().start(y, weight, offset)
