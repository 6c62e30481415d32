"""The samples of a bootstrap or of a simulation."""

from typing import Any

import jax
import numpy as np

from jaxml._math.arrays import Array, namespace
from jaxml._programs import jit
from jaxml._programs.staging import Staged
from jaxml._runtime.batching import in_chunks
from jaxml._runtime.keys import random_bits
from jaxml._runtime.precision import to_device
from jaxml.solvers._sampling import mix

_GOLDEN = np.uint32(0x9E3779B9)


def secrets(key: jax.Array, repeats: int) -> Array:
    """For each sample, two integers that draw its rows and two that seed its fit."""
    return random_bits(key, [0], 4 * repeats).reshape(repeats, 2, 2)


def drawn_rows(secret: Array, n: int) -> Array:
    """`n` rows with replacement for each pair of integers, the same on the host and in JAX.

    Two rounds of a hash take a tenth of the time that JAX's generator would on NumPy.
    """
    counters = namespace(secret).arange(n, dtype="uint32").reshape(*[1] * (secret.ndim - 1), n)
    bits = mix(mix(counters * _GOLDEN + secret[..., :1]) ^ secret[..., 1:])
    return (bits - bits // np.uint32(n) * np.uint32(n)).astype("int32")


@jit(static="repeats")
def split(key: jax.Array, repeats: int) -> jax.Array:
    """A key for each simulated sample."""
    return jax.random.split(key, repeats)


def repeated(function: Staged, items: Array, data: Any) -> Any:
    """`function(item, data)` for each item, compiled."""
    shared = to_device((function, items, data))
    return in_chunks(_some_repeats, shared, len(items), min(len(items), _at_once(data)))


def _at_once(data: Any) -> int:
    return int(np.clip(2**22 // (1 + sum(leaf.size for leaf in jax.tree.leaves(data))), 1, 64))


@jit
def _some_repeats(shared: tuple[Staged, jax.Array, Any], indices: jax.Array) -> Any:
    function, items, data = shared
    return jax.lax.map(lambda item: function(item, data), items[indices], batch_size=_at_once(data))
