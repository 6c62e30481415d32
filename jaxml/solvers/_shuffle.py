"""Random permutations that can be read at any position, without sorting or storing them."""

import jax
import jax.numpy as jnp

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
    for turn in range(_ROUNDS):
        partner = jnp.where(pivots[turn] >= x, pivots[turn] - x, pivots[turn] + size - x)
        x = jnp.where(_mix(jnp.maximum(x, partner) ^ secrets[turn]) >> 31 == 1, partner, x)
    return x.astype(jnp.int32)
