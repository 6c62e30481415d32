"""Rows laid out for measuring distances to centres, and k-means++ starts."""

import math

import numpy as np

from jaxml._data.rows import Data
from jaxml._math.arrays import Array, Flag, cond, loop_map, namespace, put, scan
from jaxml._runtime.keys import uniform
from jaxml._runtime.trees import frozen
from jaxml.solvers._clustering.row_blocks import block_size, cut, mapped, summed


@frozen
class Points:
    """The training rows in blocks, as `(x - origin) / scale`.

    Attributes:
        x: Shape `(blocks, d + 2, size)`. A row's entries are followed by 1 and its squared length.
        share: Weights that sum to 1, shape `(blocks, size)`.
        mean_square: The mean of the squared lengths.
        origin: The row nearest the mean. An outlier can drag the mean far from every row.
        scale: A power of two, so that dividing by it is exact.
    """

    x: Array
    share: Array
    mean_square: Array
    origin: Array
    scale: Array

    @staticmethod
    def of(data: Data, width: int) -> "Points":
        """Lays out the rows for passes against `width` centres."""
        xp = namespace(data)
        x, share = data.masked().x, data.weight / data.weight.sum()
        shifted = x - x[:1]
        scale = xp.ldexp(
            xp.ones((), x.dtype), xp.frexp(xp.maximum(shifted.max(), -shifted.min()))[1]
        )
        origin = x[xp.argmin(xp.abs(shifted - (share @ shifted)[None]).sum(axis=1))]
        x, size = (x - origin[None]) / scale, block_size(len(x), width)
        norms = xp.vecdot(x, x)
        blocks = cut(xp.column_stack([x, xp.ones_like(norms), norms]), size)
        return Points(blocks, cut(share, size, "constant"), share @ norms, origin, scale)

    def need_differences(self, costs: Array) -> Array:
        """Whether clusters are so tight that `|x|^2 - 2 x.c + |c|^2` would round them away."""
        return costs.min() < 1e4 * np.finfo(costs.dtype).eps * self.mean_square


def distances(x: Array, centres: Array, exact: Flag) -> Array:
    """Squared distances from centres `(..., d)` to one block of rows, shape `(..., size)`.

    Unless they are `exact`, rounding may leave one just below 0.
    """
    xp, flat = namespace(x, centres), centres.reshape(-1, len(x) - 2)

    def by_differences() -> Array:
        return loop_map(lambda centre: xp.sum((x[:-2] - centre[:, None]) ** 2, axis=0), flat)

    def by_products() -> Array:
        return xp.column_stack([-2 * flat, xp.vecdot(flat, flat), xp.ones_like(flat[:, 0])]) @ x

    return cond(exact, by_differences, by_products).reshape(*centres.shape[:-1], -1)


def _inverse_cdf(mass: Array, level: Array) -> tuple[Array, Array]:
    """The entry of the last axis that holds a quantile of the mass, and the quantile within it."""
    xp = namespace(mass, level)
    running = xp.cumsum(mass, axis=-1)
    target = level[..., None] * running[..., -1:]
    reached = (mass > 0) & (running - mass <= target)
    index = mass.shape[-1] - 1 - xp.argmax(reached[..., ::-1], axis=-1, keepdims=True)
    end, size = (xp.take_along_axis(a, index, -1) for a in (running, mass))
    return index[..., 0], xp.clip(1 - (end - target) / size, 0, 1)[..., 0]


def _draw(x: Array, mass: Array, levels: Array) -> Array:
    """Draws a block and then a row of it, which spares a running sum over all the rows.

    `mass` has shape `(blocks, restarts, size)`, and `levels` `(restarts, trials)`.
    """
    block, within = _inverse_cdf(mass.sum(axis=2).T[:, None], levels)
    rows = mass[block, namespace(x, mass).arange(len(levels))[:, None]]
    return x[block, :-2, _inverse_cdf(rows, within)[0]]


def plus_plus(points: Points, k: int, restarts: int, key: Array) -> tuple[Array, Array]:
    """Greedy k-means++: centres of shape `(restarts, k, d)`, and their costs.

    Each centre is the best of a few rows drawn in proportion to weight times squared distance from
    the centres so far. The first is drawn by weight alone.
    """
    xp = namespace(points, key)
    dtype, trials = points.x.dtype, 2 + int(math.log(k))
    levels = uniform(key, (k, restarts, trials), dtype)
    levels = put(levels, 0, levels[0, :, :1])

    def add(carry: tuple[Array, Array], levels: Array) -> tuple[tuple, Array]:
        nearest, costs = carry
        usable = (points.share[:, None] * nearest > 0).any(axis=(0, 2)) & (costs < np.inf)
        mass = points.share[:, None] * xp.where(usable[None, :, None], nearest, 1)
        candidates, exact = _draw(points.x, mass, levels), points.need_differences(costs)

        def cost(block: tuple[Array, ...]) -> Array:
            x, share, nearest = block
            return xp.minimum(distances(x, candidates, exact), nearest[:, None]) @ share

        outcomes = summed(cost, (points.x, points.share, nearest))
        chosen, costs = candidates[xp.arange(restarts), outcomes.argmin(1)], outcomes.min(1)
        tight = points.need_differences(costs)
        squares = mapped(lambda x: xp.maximum(distances(x, chosen, tight), 0), points.x)
        return (xp.minimum(nearest, squares), costs), chosen

    far = xp.full((len(points.x), restarts, points.x.shape[-1]), np.inf, dtype)
    (_, costs), centres = scan(add, (far, far[0, :, 0]), levels)
    return centres.swapaxes(0, 1), costs
