"""The pinball loss, whose optimum is a quantile."""

import dataclasses
import math

import numpy as np

from jaxml._math.arrays import Array, namespace, special_functions
from jaxml._runtime.trees import frozen
from jaxml.families._family import Family

# Residuals below this share of a typical one are 0, by bytes per number.
_ZERO = {4: 1e-4, 8: 1e-8}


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
        zero = on_kink(residual, y.ravel(), self.share)
        slope = xp.where(zero, 0, xp.where(residual > 0, *self.slopes()))
        balance = -(slope @ self.share) / xp.maximum(zero @ self.share, np.finfo(z.dtype).tiny)
        return xp.where(zero, xp.clip(balance, *self.slopes()), slope).reshape(z.shape)

    def curvature(self, z: Array, y: Array) -> Array:
        """Powell's estimate of its mean: an Epanechnikov kernel of Hall and Sheather's width."""
        xp, residual, tau = namespace(self, z, y), (y - z).ravel(), self.quantile
        probit = special_functions(self).ndtri
        density = xp.exp(-(probit(tau) ** 2)) / (2 * math.pi)
        span = (1.959964**2 * 1.5 * density / (2 * probit(tau) ** 2 + 1) / self.count) ** (1 / 3)
        span = xp.minimum(span, 0.99 * xp.minimum(tau, 1 - tau))
        deviation = xp.sqrt((residual - residual @ self.share) ** 2 @ self.share)
        low, high = (_quantile(residual, self.share, level) for level in (0.25, 0.75))
        spread = xp.where(high > low, xp.minimum(deviation, (high - low) / 1.34), deviation)
        width = (spread * (probit(tau + span) - probit(tau - span))).astype(z.dtype)
        return (0.75 * xp.maximum(1 - (residual / width) ** 2, 0) / width).reshape(z.shape)

    def least_loss(self, y: Array) -> Array:
        return namespace(y).zeros_like(y[..., :1, :])

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        return _quantile((y - offset)[0], weight, self.quantile)[None]


def _quantile(values: Array, share: Array, level: Array) -> Array:
    xp = namespace(values, share, level)
    order = xp.argsort(values)
    reached = xp.cumsum(xp.asarray(share)[order])
    return values[order[xp.argmax(reached >= (level - 1e-12) * reached[-1])]]


def typical_size(values: Array, share: Array) -> Array:
    """The median of the sizes that are not 0, or 1 if there are none."""
    xp, share = namespace(values, share), share * (values != 0)
    return xp.where(share.any(), _quantile(abs(values), share, 0.5), 1)


def on_kink(residual: Array, y: Array, share: Array) -> Array:
    """Which residuals are 0, but for rounding and a solver's tolerance."""
    spread = typical_size(y - _quantile(y, share, 0.5), share)
    rounding = 16 * np.finfo(y.dtype).eps * abs(y)
    return abs(residual) <= _ZERO[y.dtype.itemsize] * spread + rounding
