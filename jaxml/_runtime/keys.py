"""Random keys: the user's, and those that solvers take."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxml._input.checks import is_traced
from jaxml._math import threefry
from jaxml._math.arrays import Array
from jaxml._programs import jit
from jaxml._runtime.trees import host

# Solvers' keys travel as raw data, so their kind must not depend on JAX's settings.
KIND = "threefry2x32"


def checked_key(key: Any) -> Any:
    """Returns a JAX random key of either style, or says what was passed in its place."""
    typed = hasattr(key, "dtype") and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if np.shape(key) != (() if typed else (2,)):
        raise ValueError(f"key must be one key, such as jax.random.key(0), but it is {key!r:.60}.")
    return key


def random_bits(key: Any, salts: Sequence[int], size: int) -> Array:
    """So many 32-bit integers for each salt. A key of the default kind compiles nothing."""
    if is_traced(checked_key(key)) or jax.random.key_impl(key) != KIND:
        return host(_bits(key, np.asarray(salts, np.uint32), size))
    with jax.core.eval_context():
        data = np.asarray(jax.random.key_data(key))
    return np.stack([threefry.bits(data, salt, size) for salt in salts])


@jit(static="size")
def _bits(key: jax.Array, salts: jax.Array, size: int) -> jax.Array:
    return jax.vmap(lambda s: jax.random.bits(jax.random.fold_in(key, s), (size,), "uint32"))(salts)


def uniform(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Draws from `[0, 1)` with float32's digits, from a key or, on the host, from its raw data."""
    if isinstance(key, np.ndarray):
        bits: Array = threefry.words(key, math.prod(shape)).reshape(shape)
    else:
        bits = jax.random.bits(key, shape, "uint32")
    return (bits >> 9).astype(dtype) * 2.0**-23


def fixed_key() -> jax.Array:
    """A key for what must come out the same each time, or is not random at all."""
    return jax.random.key(0, impl=KIND)


def abstract_key() -> jax.ShapeDtypeStruct:
    """The shape and dtype of the random keys that solvers use."""
    return jax.eval_shape(fixed_key)
