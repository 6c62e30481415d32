"""Splits a user's parameters into the arrays to fit, the arrays to keep, and everything else."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._runtime.trees import frozen, is_float, static


@frozen
class Parts:
    """The array leaves of some parameters: floats are `free`, the rest are `fixed`.

    `state` is what preprocessing learnt.
    """

    free: list[Any]
    fixed: list[Any]
    state: Any = None


@frozen
class Skeleton:
    """The structure of some parameters, and their leaves that are not arrays."""

    structure: Any = static()
    roles: tuple[str, ...] = static()
    statics: tuple[Any, ...] = static()

    def join(self, parts: Parts) -> Any:
        """The parameters as the user wrote them."""
        pools = {"free": iter(parts.free), "fixed": iter(parts.fixed), "static": iter(self.statics)}
        return jax.tree.unflatten(self.structure, [next(pools[role]) for role in self.roles])

    def trainable(self, free: list[Any]) -> Any:
        """The user's structure with None for all that is not fitted, as Optax wants it."""
        pool = iter(free)
        leaves = [next(pool) if role == "free" else None for role in self.roles]
        return jax.tree.unflatten(self.structure, leaves)

    def paths(self) -> list[Any]:
        """The key path of each array that is fitted."""
        marked = self.trainable([0] * self.roles.count("free"))
        return [path for path, _ in jax.tree.leaves_with_path(marked)]


def split(params: Any, dtype: Any) -> tuple[Parts, Skeleton]:
    """Takes parameters apart, and casts the free ones to `dtype`.

    A Python float is a parameter, unless it is a setting of a callable module (a dropout rate).
    """
    pools: dict[str, list[Any]] = {"free": [], "fixed": [], "static": []}
    roles = []
    for path, node in jax.tree.leaves_with_path(params, is_leaf=callable):
        if type(node) is int:
            warnings.warn(
                f"params{jax.tree_util.keystr(path)} is the Python integer {node}, so it is not "
                f"fitted. Write {node}.0 to fit it, or numpy.int64({node}) to keep it quietly.",
                stacklevel=2,
            )
        for leaf in jax.tree.leaves(node):
            if is_float(leaf) or (isinstance(leaf, float) and not callable(node)):
                role, leaf = "free", jnp.asarray(_fresh(leaf), dtype)
            elif isinstance(leaf, jax.Array | np.ndarray):
                role, leaf = "fixed", jnp.asarray(_fresh(leaf))
            else:
                role = "static"
            roles.append(role)
            pools[role].append(leaf)
    if not pools["free"]:
        raise ValueError("The parameters hold no floats, so there is nothing to fit.")
    skeleton = Skeleton(jax.tree.structure(params), tuple(roles), tuple(pools["static"]))
    return Parts(pools["free"], pools["fixed"]), skeleton


def _fresh(leaf: Any) -> Any:
    """A new object for JAX to convert; see `precision.to_device`."""
    return leaf.view() if isinstance(leaf, np.ndarray) else leaf
