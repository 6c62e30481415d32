"""Random keys: the user's, and those that solvers take."""

from typing import Any

import jax
import numpy as np

# Solvers' keys travel as raw data, so their kind must not depend on JAX's settings.
KIND = "threefry2x32"


def checked_key(key: Any) -> Any:
    """Returns a JAX random key of either style, or says what was passed in its place."""
    typed = hasattr(key, "dtype") and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if np.shape(key) != (() if typed else (2,)):
        raise ValueError(f"key must be one key, such as jax.random.key(0), but it is {key!r:.60}.")
    return key


def fixed_key() -> jax.Array:
    """A key for what must come out the same each time, or is not random at all."""
    return jax.random.key(0, impl=KIND)


def abstract_key() -> jax.ShapeDtypeStruct:
    """The shape and dtype of the random keys that solvers use."""
    return jax.eval_shape(fixed_key)
