"""How results hold arrays: as their own copies, of the kind that the user passed."""

import copy
import pickle
from typing import Any, TypeVar

import jax
import numpy as np
from narwhals.dependencies import is_into_dataframe, is_into_series
from scipy.sparse import issparse

from jaxml._runtime import placement
from jaxml._runtime.precision import to_device

T = TypeVar("T")


def own_copy(value: Any) -> Any:
    """A copy of arrays, tables and plain containers. Other objects keep their identity."""
    if isinstance(value, np.generic | float | int | str | jax.Array):
        return value
    if type(value) is np.ndarray:  # Asking narwhals what it is would take longer.
        return copy.deepcopy(value)
    if type(value) in (list, tuple, set):
        return type(value)(map(own_copy, value))
    if type(value) is dict:
        return {key: own_copy(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(own_copy, value))
    if is_into_dataframe(value) or is_into_series(value):
        # A table's own copy may still point at the NumPy array that it was made from.
        return pickle.loads(pickle.dumps(value))
    mutable = issparse(value) or hasattr(value, "__array__")
    return copy.deepcopy(value) if mutable else value


def copied(tree: T) -> T:
    """A pytree whose arrays and tables share no memory with the user's."""
    return jax.tree.map(own_copy, tree)


def like(reference: Any, tree: T) -> T:
    """Arrays that were computed on the host, as JAX arrays beside any that `reference` holds."""
    leaves = jax.tree.leaves(reference)
    if not any(isinstance(leaf, jax.Array) for leaf in leaves):
        return tree
    with placement.beside(leaves):
        return to_device(tree)
