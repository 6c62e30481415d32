"""Splits a matrix product that sums over very many rows into a batch of shorter ones.

Without autotuning, a GPU gives such a product a few tiles, and most of its cores stay idle. Blocks
of a few thousand rows, as a batch axis that is then summed, fill it and lose fewer digits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxml._programs import jaxprs

LONGEST_SUM = 8192
BLOCK_ROWS = 4096
# A length that divides the rows spares a second product for the remainder.
_LENGTHS = (BLOCK_ROWS, *range(5120, 2047, -8))


def with_short_sums(function: Callable[..., Any], shards: int) -> Callable[..., Any]:
    """The same function of arrays, whose rows lie in equal runs on `shards` devices."""

    def rule(eqn: core.JaxprEqn, parent: core.Jaxpr) -> core.JaxprEqn | None:
        if not is_too_long(eqn):
            return None
        blocked = functools.partial(_in_blocks, eqn.params, shards)
        return jaxprs.as_jit(blocked, eqn.invars, eqn.outvars)

    return jaxprs.rewriting(function, rule)


def summed_length(eqn: Any) -> int:
    """The length of the longest axis that a product sums over, or 0 for any other equation."""
    if eqn.primitive is not lax.dot_general_p:
        return 0
    axes = eqn.params["dimension_numbers"][0][0]
    return max((eqn.invars[0].aval.shape[axis] for axis in axes), default=0)


def is_too_long(eqn: Any) -> bool:
    """Whether to split an equation. A result so large that its blocks' would outgrow the operands
    fills the device as it is.
    """
    if (length := summed_length(eqn)) <= LONGEST_SUM:
        return False
    *operands, result = (math.prod(var.aval.shape) for var in (*eqn.invars, *eqn.outvars))
    return result * length <= BLOCK_ROWS * sum(operands)


def _in_blocks(params: dict[str, Any], shards: int, *pair: jax.Array) -> list[jax.Array]:
    summed, batch = params["dimension_numbers"]
    axes = max(zip(*summed, strict=True), key=lambda axes: pair[0].shape[axes[0]])
    length = pair[0].shape[axes[0]]
    runs = (shards,) if shards > 1 and length % shards == 0 else ()
    length //= math.prod(runs)
    size = next((size for size in _LENGTHS if length % size == 0), BLOCK_ROWS)

    def summed_over(start: int, blocks: tuple[int, ...], size: int) -> jax.Array:
        """The part of the product that some blocks of each device's rows make."""
        lead, operands, numbers = (*runs, *blocks), [], []
        for array, axis, *dims in zip(pair, axes, summed, batch, strict=True):
            before, after = array.shape[:axis], array.shape[axis + 1 :]
            if (rows := math.prod(blocks) * size) < length:
                array = array.reshape(*before, *runs, length, *after)
                array = lax.slice_in_dim(array, start, start + rows, axis=axis + len(runs))
            operands.append(array.reshape(*before, *lead, size, *after))
            within, across = ([d + len(lead) * (d >= axis) for d in each] for each in dims)
            numbers.append((within, [*range(axis, axis + len(lead)), *across]))
        options = params["precision"], params["preferred_element_type"]
        parts = lax.dot_general(*operands, tuple(zip(*numbers, strict=True)), *options)  # type: ignore[call-arg, arg-type]
        return lax.reduce_sum(parts, range(len(lead))) if lead else parts

    count, rest = divmod(length, size)
    whole = summed_over(0, (count,), size)
    return [whole + summed_over(count * size, (), rest) if rest else whole]
