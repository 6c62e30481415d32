"""Draws minibatches from the rows that have weight, without sorting."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._data.rows import Data
from jaxml._math.arrays import Array

_ROUNDS = 16


def mix(x: Array) -> Array:
    """An integer hash, with the multipliers of MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def shuffled(seed: jax.Array, epoch: jax.Array, positions: jax.Array, size: jax.Array) -> jax.Array:
    """The entries at `positions` of a permutation of `range(size)`, for a `size` that is traced.

    This is the swap-or-not shuffle: each round pairs `x` with `pivot - x`, and a coin that the
    pair shares says whether they trade places.
    """
    size = size.astype(jnp.uint32)
    secret = mix(seed ^ mix(epoch.astype(jnp.uint32)))
    secrets = mix(secret + jnp.arange(_ROUNDS, dtype=jnp.uint32) * jnp.uint32(0x9E3779B9))
    pivots = secrets % size
    x = jnp.minimum(positions.astype(jnp.uint32), size - 1)

    def turn(x: jax.Array, keys: tuple[Array, Array]) -> tuple[jax.Array, None]:
        pivot, secret = keys
        partner = jnp.where(pivot >= x, pivot - x, pivot + size - x)
        return jnp.where(mix(jnp.maximum(x, partner) ^ secret) >> 31 == 1, partner, x), None

    x = jax.lax.scan(turn, x, (pivots, secrets))[0]
    return x.astype(jnp.int32)


class Batches:
    """Minibatches of the rows that have weight, drawn without replacement within an epoch.

    An epoch's last batch may be short, and is then padded or, for `full` batches, left out.
    """

    def __init__(self, data: Data, size: int, key: jax.Array, full: bool) -> None:
        n = len(data.weight)
        self.data, self.size = data, min(size, n)
        self.rows = jnp.flatnonzero(data.weight > 0, size=n)
        self.count = jnp.sum(data.weight > 0, dtype=jnp.int32)
        spare = 0 if full else self.size - 1
        self.per_epoch, self.most = (self.count + spare) // self.size, (n + spare) // self.size
        self.seed = jax.random.bits(key, dtype=jnp.uint32)

    def share_of_epoch(self, place: jax.Array) -> jax.Array:
        """The fraction of an epoch's rows that one of its batches has."""
        return self._held(place) / jnp.minimum(self.count, self.per_epoch * self.size)

    def order(self, epoch: jax.Array, positions: jax.Array) -> jax.Array:
        """The rows at some positions of an epoch."""
        return self.rows[shuffled(self.seed, epoch, positions, self.count)]

    def at(
        self, epoch: jax.Array, place: jax.Array, order: jax.Array | None = None
    ) -> tuple[Data, jax.Array]:
        """A batch, weighted so that its loss estimates that of all rows, and its share of those.

        `place` counts the epoch's batches. `order` is the epoch's whole order, if it is at hand.
        """
        positions = place * self.size + jnp.arange(self.size)
        if order is None:
            index = self.order(epoch, positions)
        else:
            index = jax.lax.dynamic_slice_in_dim(order, place * self.size, self.size)
        rows, share = self.data.rows(index, positions < self.count), self._held(place) / self.count
        return rows.weighted(rows.weight / share), share

    def _held(self, place: jax.Array) -> jax.Array:
        return jnp.clip(self.count - place * self.size, 0, self.size).astype(self.data.weight.dtype)
