"""What results hold is their own, and what is computed from them compiles nothing."""

import copy
from typing import Any, TypeVar

import jax

from jaxml._runtime.folds import Folds
from jaxml._runtime.precision import to_device

T = TypeVar("T")


def snapshot(value: Any) -> Any:
    """A copy of arrays, tables, folds and plain containers. Other objects keep their identity."""
    if type(value) in (list, tuple, set):
        return type(value)(map(snapshot, value))
    if type(value) is dict:
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(snapshot, value))
    if isinstance(value, Folds):
        return jax.tree.map(snapshot, value)
    mutable = hasattr(value, "__array__") and not isinstance(value, jax.Array)
    return copy.deepcopy(value) if mutable else value


def like(reference: Any, tree: T) -> T:
    """Arrays that were computed on the host, as JAX arrays if `reference` holds any."""
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(reference))
    return to_device(tree) if on_device else tree
