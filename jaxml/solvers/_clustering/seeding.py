"""Rows laid out for measuring distances to centres, and k-means++ starts."""

import math

import jax
import jax.numpy as jnp

from jaxml._data.rows import Data
from jaxml._programs import lanes
from jaxml._runtime.trees import frozen
from jaxml.solvers._clustering.row_blocks import block_size, cut, summed


@frozen
class Points:
    """The training rows in blocks, as `(x - origin) / scale`.

    Attributes:
        x: Shape `(blocks, d, size)`.
        norms: Squared lengths, shape `(blocks, size)`.
        share: Weights that sum to 1, in the same shape.
        origin: The row nearest the mean. An outlier can drag the mean far from every row.
        scale: A power of two, so that dividing by it is exact.
    """

    x: jax.Array
    norms: jax.Array
    share: jax.Array
    origin: jax.Array
    scale: jax.Array

    @staticmethod
    def of(data: Data, width: int) -> "Points":
        """Lays out the rows for passes against `width` centres."""
        share, first = data.weight / data.weight.sum(), data.x[jnp.argmax(data.weight)]
        x = jnp.where(data.weight[:, None] > 0, data.x, first[None])
        shifted = x - first[None]
        origin = x[jnp.argmin(jnp.abs(shifted - (share @ shifted)[None]).sum(axis=1))]
        scale = jnp.ldexp(jnp.ones((), x.dtype), jnp.frexp(jnp.abs(shifted).max())[1])
        size = block_size(len(x), width)
        blocks = cut((x - origin[None]) / scale, size)
        return Points(blocks, jnp.sum(blocks**2, 1), cut(share, size, "constant"), origin, scale)

    @property
    def blocks(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.x, self.norms, self.share

    def need_differences(self, costs: jax.Array) -> jax.Array:
        """Whether clusters are so tight that `|x|^2 - 2 x.c + |c|^2` would round them away."""
        return costs.min() < 1e4 * jnp.finfo(costs.dtype).eps * jnp.sum(self.share * self.norms)


def distances(x: jax.Array, norms: jax.Array, centres: jax.Array, exact: jax.Array) -> jax.Array:
    """Squared distances from centres `(..., d)` to one block of rows, shape `(..., size)`."""
    flat = centres.reshape(-1, len(x))

    def by_differences() -> jax.Array:
        return jax.lax.map(lambda centre: jnp.sum((x - centre[:, None]) ** 2, axis=0), flat)

    def by_products() -> jax.Array:
        return jnp.maximum((-2 * flat) @ x + jnp.sum(flat**2, axis=1)[:, None] + norms[None], 0)

    return lanes.either(exact, by_differences, by_products).reshape(*centres.shape[:-1], -1)


def _inverse_cdf(mass: jax.Array, level: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The entry that holds a quantile of the mass, and the quantile within that entry."""
    running = jnp.cumsum(mass)
    target = level * running[-1]
    reached = (mass > 0) & (running - mass <= target)
    index = jnp.argmax(jnp.where(reached, jnp.arange(len(mass)), -1))
    return index, jnp.clip(1 - (running[index] - target) / mass[index], 0, 1)


def _draw(x: jax.Array, mass: jax.Array, levels: jax.Array) -> jax.Array:
    """Draws a block and then a row of it, which spares a running sum over all the rows."""
    totals = mass.sum(axis=1)

    def one(level: jax.Array) -> jax.Array:
        block, within = _inverse_cdf(totals, level)
        return x[block, :, _inverse_cdf(mass[block], within)[0]]

    return jax.vmap(one)(levels)


def plus_plus(points: Points, k: int, restarts: int, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Greedy k-means++: centres of shape `(restarts, k, d)`, and their costs.

    Each centre is the best of a few rows drawn in proportion to weight times squared distance from
    the centres so far. The first is drawn by weight alone.
    """
    dtype, trials = points.x.dtype, 2 + int(math.log(k))
    levels = jax.random.uniform(key, (k, restarts, trials), dtype)
    levels = levels.at[0].set(levels[0, :, :1])

    def add(carry: tuple[jax.Array, jax.Array], levels: jax.Array) -> tuple[tuple, jax.Array]:
        nearest, costs = carry
        usable = (costs > 0) & (costs < jnp.inf)
        mass = points.share[:, None] * jnp.where(usable[None, :, None], nearest, 1)
        candidates = jax.vmap(_draw, (None, 1, 0))(points.x, mass, levels)

        def cost(block: tuple[jax.Array, ...]) -> jax.Array:
            x, norms, share, nearest = block
            squares = distances(x, norms, candidates, points.need_differences(costs))
            return jnp.minimum(squares, nearest[:, None]) @ share

        outcomes = summed(cost, (*points.blocks, nearest))
        chosen, costs = candidates[jnp.arange(restarts), outcomes.argmin(1)], outcomes.min(1)
        exact = points.need_differences(costs)
        squares = jax.lax.map(lambda b: distances(b[0], b[1], chosen, exact), points.blocks)
        return (jnp.minimum(nearest, squares), costs), chosen

    far = jnp.full((len(points.x), restarts, points.x.shape[-1]), jnp.inf, dtype)
    (_, costs), centres = jax.lax.scan(add, (far, far[0, :, 0]), levels)
    return centres.swapaxes(0, 1), costs
