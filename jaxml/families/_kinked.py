"""A subgradient and a curvature for any loss that is linear on each side of `z = y`."""

import math

import numpy as np

from jaxml._math.arrays import Array, namespace, special_functions
from jaxml._math.quantiles import typical_size, weighted_quantile
from jaxml._runtime.trees import frozen
from jaxml.families._family import Family, inherited

# Residuals below this share of a typical one are 0, by bytes per number.
_ZERO = {4: 1e-4, 8: 1e-8}
# A solver nears a flat fit through tied targets slowly, and stops this many times farther off.
_DEGENERATE = 100
# However well the columns fit, a solver's tolerance acts on at least this share of y's spread.
_FLOOR = 0.04


@frozen
class AtKink(Family):
    """A kinked family on one fit's rows.

    Attributes:
        share: Each row's share of the weight.
        count: How many observations the rows are.
    """

    kinked = True
    family: Family
    share: Array
    count: Array

    slopes, loss, output, least_loss = map(inherited, ("slopes", "loss", "output", "least_loss"))

    @staticmethod
    def of(family: Family, weight: Array) -> "AtKink":
        """Each row that has weight is one observation."""
        return AtKink(family, weight / weight.sum(), (weight > 0).sum(dtype=weight.dtype))

    @property
    def quantile(self) -> Array:
        """The share of the targets that lie below the optimum."""
        below, above = self.slopes()
        return namespace(self).asarray(below / (below - above), self.share.dtype)

    def slope(self, z: Array, y: Array) -> Array:
        """It is 0 on the kink, so a group whose targets are all equal has no error."""
        xp, residual = namespace(self, z, y), (y - z).ravel()
        # Where most rows are on the kink, the median residual is itself a solver's tolerance.
        size = self._residual_size(residual, self._target_spread(y.ravel()))
        zero = on_kink(residual, y.ravel(), xp.maximum(size, typical_size(residual, self.share)))
        return xp.where(zero, 0, xp.where(residual > 0, *self.slopes())).reshape(z.shape)

    def curvature(self, z: Array, y: Array) -> Array:
        """Powell's estimate of its mean: an Epanechnikov kernel of Hall and Sheather's width."""
        xp, residual, tau = namespace(self, z, y), (y - z).ravel(), self.quantile
        probit, (below, above) = special_functions(self).ndtri, self.slopes()
        span = xp.minimum(1, self._rows_for_span() / self.count) ** (1 / 3) * self._widest
        spread = self._residual_spread(residual, y.ravel())
        width = (spread * (probit(tau + span) - probit(tau - span))).astype(z.dtype)
        density = 0.75 * xp.maximum(1 - (residual / width) ** 2, 0) / width
        return ((above - below) * density).reshape(z.shape)

    def fewest_rows(self) -> Array:
        return namespace(self).maximum(self._rows_for_span(), self.family.fewest_rows())

    def _rows_for_span(self) -> Array:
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
        size = self._residual_size(residual, spread)
        size = xp.where(self._interquartile(y) > 0, size, _DEGENERATE * spread)
        middle = self._interquartile(residual)
        tied = on_kink(middle, level, size)
        return xp.where(tied, deviation, xp.minimum(deviation, middle / 1.34))

    def _residual_size(self, residual: Array, spread: Array) -> Array:
        xp = namespace(self, residual)
        return xp.clip(xp.abs(residual) @ self.share, _FLOOR * spread, spread)

    def _target_spread(self, y: Array) -> Array:
        """A typical distance from the quantile, to which a solver's tolerance is relative."""
        return typical_size(y - weighted_quantile(y, self.share, self.quantile), self.share)

    def _interquartile(self, values: Array) -> Array:
        low, high = (weighted_quantile(values, self.share, level) for level in (0.25, 0.75))
        return high - low

    @property
    def _widest(self) -> Array:
        return 0.99 * namespace(self).minimum(self.quantile, 1 - self.quantile)


def on_kink(residual: Array, y: Array, size: Array) -> Array:
    """Which residuals are 0 beside a typical `size`, but for a tolerance and rounding."""
    return abs(residual) <= _ZERO[y.dtype.itemsize] * size + 4 * np.finfo(y.dtype).eps * abs(y)
