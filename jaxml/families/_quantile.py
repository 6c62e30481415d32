"""The pinball loss, whose optimum is a quantile."""

import dataclasses
import math

import numpy as np

from jaxml._math.arrays import Array, namespace, special_functions
from jaxml._math.order_statistics import typical_size, weighted_quantile
from jaxml._runtime.trees import frozen
from jaxml.families._family import Family

# Residuals below this share of a typical one are 0, by bytes per number.
_ZERO = {4: 1e-4, 8: 1e-8}
# A solver nears a flat fit through tied targets slowly, and stops this many times farther off.
_DEGENERATE = 100
# However well the columns fit, a solver's tolerance acts on at least this share of y's spread.
_FLOOR = 0.04


@frozen
class Pinball(Family):
    """`max(quantile * r, (quantile - 1) * r)` for `r = y - z`.

    Attributes:
        share: Once `on` some rows, each one's share of the weight.
        count: How many observations those are.
    """

    name, loss_name, noise = "quantile", "pinball loss", "none"
    portable = kinked = True
    quantile: Array
    share: Array = None
    count: Array = None

    def on(self, y: Array, weight: Array) -> "Pinball":
        count = (weight > 0).sum(dtype=weight.dtype)
        return dataclasses.replace(self, share=weight / weight.sum(), count=count)

    def slopes(self) -> tuple[Array, Array]:
        return -self.quantile, 1 - self.quantile

    def loss(self, z: Array, y: Array) -> Array:
        return ((z > y) - self.quantile).astype(z.dtype) * (z - y)

    def slope(self, z: Array, y: Array) -> Array:
        """On the kink, the subgradient that makes the slopes' mean 0, as near as may be."""
        xp, residual = namespace(self, z, y), (y - z).ravel()
        # Where most rows are on the kink, the median residual is itself a solver's tolerance.
        size = xp.minimum(abs(residual) @ self.share, self._target_spread(y.ravel()))
        zero = on_kink(residual, y.ravel(), xp.maximum(size, typical_size(residual, self.share)))
        slope = xp.where(zero, 0, xp.where(residual > 0, *self.slopes()))
        balance = -(slope @ self.share) / xp.maximum(zero @ self.share, np.finfo(z.dtype).tiny)
        return xp.where(zero, xp.clip(balance, *self.slopes()), slope).reshape(z.shape)

    def curvature(self, z: Array, y: Array) -> Array:
        """Powell's estimate of its mean: an Epanechnikov kernel of Hall and Sheather's width."""
        xp, residual, tau = namespace(self, z, y), (y - z).ravel(), self.quantile
        probit = special_functions(self).ndtri
        span = xp.minimum(1, self.fewest_rows() / self.count) ** (1 / 3) * self._widest
        spread = self._residual_spread(residual, y.ravel())
        width = (spread * (probit(tau + span) - probit(tau - span))).astype(z.dtype)
        return (0.75 * xp.maximum(1 - (residual / width) ** 2, 0) / width).reshape(z.shape)

    def fewest_rows(self) -> Array:
        """With fewer, Hall and Sheather's span of quantiles would reach past 0 or 1."""
        score = special_functions(self).ndtri(self.quantile)
        density = namespace(self).exp(-(score**2)) / (2 * math.pi)
        return 1.959964**2 * 1.5 * density / (2 * score**2 + 1) / self._widest**3

    def _residual_spread(self, residual: Array, y: Array) -> Array:
        """From the quartiles or, if they are tied, the standard deviation. It is 0 if all tie."""
        xp, spread = namespace(self, residual, y), self._target_spread(y)
        level = weighted_quantile(y, self.share, 0.5)
        deviation = xp.sqrt((residual - residual @ self.share) ** 2 @ self.share)
        deviation = xp.where(on_kink(deviation, level, _FLOOR * spread), 0, deviation)
        size = xp.clip(abs(residual) @ self.share, _FLOOR * spread, spread)
        size = xp.where(self._interquartile(y) > 0, size, _DEGENERATE * spread)
        middle = self._interquartile(residual)
        tied = on_kink(middle, level, size)
        return xp.where(tied, deviation, xp.minimum(deviation, middle / 1.34))

    def _target_spread(self, y: Array) -> Array:
        """A typical distance from the median, in which, unlike a residual, no solver has a part."""
        return typical_size(y - weighted_quantile(y, self.share, 0.5), self.share)

    def _interquartile(self, values: Array) -> Array:
        low, high = (weighted_quantile(values, self.share, level) for level in (0.25, 0.75))
        return high - low

    @property
    def _widest(self) -> Array:
        return 0.99 * namespace(self).minimum(self.quantile, 1 - self.quantile)

    def least_loss(self, y: Array) -> Array:
        return namespace(y).zeros_like(y[..., :1, :])

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        return weighted_quantile((y - offset)[0], weight, self.quantile)[None]


def on_kink(residual: Array, y: Array, size: Array) -> Array:
    """Which residuals are 0 beside a typical `size`, but for rounding and a solver's tolerance."""
    return abs(residual) <= _ZERO[y.dtype.itemsize] * size + 4 * np.finfo(y.dtype).eps * abs(y)
