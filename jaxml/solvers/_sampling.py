"""Draws minibatches from the rows that have weight, without sorting."""

import jax
import jax.numpy as jnp

from jaxml._data.rows import Data

_ROUNDS = 16


def _mix(x: jax.Array) -> jax.Array:
    """An integer hash, with the multipliers of MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def shuffled(seed: jax.Array, epoch: jax.Array, positions: jax.Array, size: jax.Array) -> jax.Array:
    """The entries at `positions` of a permutation of `range(size)`, for a `size` that is traced.

    This is the swap-or-not shuffle: each round pairs `x` with `pivot - x`, and a coin that the
    pair shares says whether they trade places.
    """
    size = size.astype(jnp.uint32)
    secret = _mix(seed ^ _mix(epoch.astype(jnp.uint32)))
    secrets = _mix(secret + jnp.arange(_ROUNDS, dtype=jnp.uint32) * jnp.uint32(0x9E3779B9))
    pivots = secrets % size
    x = jnp.minimum(positions.astype(jnp.uint32), size - 1)

    def turn(x: jax.Array, keys: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        pivot, secret = keys
        partner = jnp.where(pivot >= x, pivot - x, pivot + size - x)
        return jnp.where(_mix(jnp.maximum(x, partner) ^ secret) >> 31 == 1, partner, x), None

    x = jax.lax.scan(turn, x, (pivots, secrets))[0]
    return x.astype(jnp.int32)


class Batches:
    """Minibatches of the rows that have weight, drawn without replacement within an epoch."""

    def __init__(self, data: Data, size: int, key: jax.Array) -> None:
        n = len(data.weight)
        self.data, self.size = data, min(size, n)
        self.rows = jnp.flatnonzero(data.weight > 0, size=n)
        self.count = jnp.sum(data.weight > 0, dtype=jnp.int32)
        self.per_epoch, self.most = -(-self.count // self.size), -(-n // self.size)
        self.seed = jax.random.bits(key, dtype=jnp.uint32)

    def share(self, place: jax.Array) -> jax.Array:
        """The fraction of the rows in an epoch's batch. The last batch may be short."""
        held = jnp.clip(self.count - place * self.size, 0, self.size)
        return held.astype(self.data.weight.dtype) / self.count

    def order(self, epoch: jax.Array, positions: jax.Array) -> jax.Array:
        """The rows at some positions of an epoch."""
        return self.rows[shuffled(self.seed, epoch, positions, self.count)]

    def at(self, step: jax.Array, order: jax.Array | None = None) -> tuple[Data, jax.Array]:
        """A step's rows, weighted so that their loss estimates that of all, and their `share`.

        Args:
            step: Counted from the start of training.
            order: The epoch's whole `order`, if it is at hand.
        """
        epoch, place = jax.lax.div(step, self.per_epoch), jax.lax.rem(step, self.per_epoch)
        positions = place * self.size + jnp.arange(self.size)
        if order is None:
            index = self.order(epoch, positions)
        else:
            index = jax.lax.dynamic_slice_in_dim(order, place * self.size, self.size)
        rows, share = self.data.rows(index, positions < self.count), self.share(place)
        return rows.weighted(rows.weight / share), share
