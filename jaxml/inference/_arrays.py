"""How results hold arrays: as their own copies, of the kind that the user passed."""

import pickle
from typing import Any, TypeVar

import jax
import numpy as np
from narwhals.dependencies import is_into_dataframe, is_into_series

from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import namespace

T = TypeVar("T")


def copied(tree: T) -> T:
    """A pytree whose arrays and tables share no memory with the user's."""

    def copy(leaf: Any) -> Any:
        if is_into_dataframe(leaf) or is_into_series(leaf):
            # A table's own copy may still point at the NumPy array that it was made from.
            return pickle.loads(pickle.dumps(leaf))
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return jax.tree.map(copy, tree)


def like(reference: Any, tree: T) -> T:
    """What was computed on the host, as JAX arrays if `reference` is one."""
    return to_device(tree) if isinstance(reference, jax.Array) else tree


def square_root(variance: Any) -> Any:
    """The root of a variance, which at 0 does not turn the other derivatives into NaN."""
    xp, zero = namespace(variance), variance == 0
    return xp.where(zero, 0, xp.sqrt(abs(xp.where(zero, 1, variance))))
