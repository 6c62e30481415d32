"""Branches in vectorised code that are taken only if some fit of the batch needs them.

Under `vmap`, JAX runs every branch of a `cond` or a `switch`, for every fit.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

T = TypeVar("T")

# `jit` keys its traces on this.
_vectorised = jax.make_user_context(False)


@jax.custom_batching.custom_vmap
def _largest(value: jax.Array) -> jax.Array:
    return value


@_largest.def_vmap
def _largest_of_batch(size: int, batched: Any, values: jax.Array) -> tuple[jax.Array, bool]:
    return _largest(values.max(axis=0) if batched[0] else values), False


def largest(value: jax.Array) -> jax.Array:
    """Within `side_by_side`, the largest of all the fits' flags or indices. Otherwise its own."""
    return _largest(value) if _vectorised.value else value


def side_by_side(function: Callable[[Any], T], items: Any, most: int) -> T:
    """Maps over the first axis, vectorised over at most so many items at once."""
    with _vectorised(True):
        return jax.lax.map(function, items, batch_size=most)


def either(condition: jax.Array, yes: Callable[[], T], no: Callable[[], T]) -> T:
    """`cond`, for code that is not differentiated. It skips a branch that no fit takes."""
    if not _vectorised.value:
        return jax.lax.cond(condition, yes, no)

    def if_needed(flag: jax.Array, branch: Callable[[], T]) -> T:
        closed, shapes = jax.make_jaxpr(branch, return_shape=True)()
        leaves, structure = jax.tree.flatten(shapes)
        blank = [jnp.zeros(leaf.shape, leaf.dtype) for leaf in leaves]
        flat = jax.lax.cond(largest(flag), jaxpr_as_fun(closed), lambda: blank)
        return jax.tree.unflatten(structure, flat)

    results = if_needed(condition, yes), if_needed(~condition, no)
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), *results)


def if_any(condition: jax.Array, costly: Callable[[], T], cheap: Callable[[], T]) -> T:
    """`cond`, with its derivatives. It skips the first branch if no fit takes it."""
    if not _vectorised.value:
        return jax.lax.cond(condition, costly, cheap)
    return jax.lax.cond(largest(condition), lambda: jax.lax.cond(condition, costly, cheap), cheap)
