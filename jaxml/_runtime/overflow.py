"""Finds integer arithmetic in a user's function that wraps around on the rows at hand.

JAX has no wider integers than 32 bits unless x64 is on, and none wraps with an error. So the
function's integer operations on its row are repeated here in NumPy's float64.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxml._input.checks import is_traced
from jaxml._runtime.trees import host


def _rowwise(axes: Any) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def _slice(a: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return a[:, *map(slice, start_indices, limit_indices, strides or [1] * len(start_indices))]


def _broadcast(a: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(a, _rowwise(new)), (len(a), *shape))


def _dot(a: Any, b: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    return (a * b).sum(axis=1) if dimension_numbers[0][0] and a.ndim == b.ndim == 2 else None


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*arrays: Any, **_: Any) -> Any:
        rank = max(a.ndim for a in arrays)
        return function(*(a.reshape(a.shape + (1,) * (rank - a.ndim)) for a in arrays))

    return apply


# Each takes arrays with a first axis of rows. What any other operation returns is not followed.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": _elementwise(np.add),
    "sub": _elementwise(np.subtract),
    "mul": _elementwise(np.multiply),
    "max": _elementwise(np.maximum),
    "min": _elementwise(np.minimum),
    "neg": _elementwise(np.negative),
    "abs": _elementwise(np.abs),
    "square": _elementwise(np.square),
    "convert_element_type": _elementwise(np.asarray),
    "integer_pow": lambda a, y, **_: a**y,
    "reduce_sum": lambda a, axes, **_: a.sum(_rowwise(axes)),
    "reduce_prod": lambda a, axes, **_: a.prod(_rowwise(axes)),
    "squeeze": lambda a, dimensions, **_: a.squeeze(_rowwise(dimensions)),
    "slice": _slice,
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
}


def require_no_overflow(jaxpr: Any, rows: Any, weight: Any, name: str = "x") -> None:
    """Raises if a function's signed integers overflow on a concrete row that has weight.

    Args:
        jaxpr: The function of one row, whose last arguments are the leaves of `rows`.
        rows: A pytree of arrays.
        weight: One per row, or None.
        name: The argument that holds the rows.
    """
    leaves = jax.tree.leaves(rows)
    known = [host(a) if _is_signed(a) and not is_traced(a) else None for a in leaves]
    if any(values is not None for values in known):
        counts = True if weight is None or is_traced(weight) else host(weight) > 0
        with np.errstate(all="ignore"):
            _follow(jaxpr, [None] * (len(jaxpr.invars) - len(known)) + known, counts, name)


def _is_signed(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, np.signedinteger)


def _follow(jaxpr: Any, arguments: list[Any], counts: Any, subject: str) -> list[Any]:
    """Each result's values in every row, or None for those that are not known."""
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Any:
        return np.asarray(atom.val)[None] if isinstance(atom, core.Literal) else values.get(atom)

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, list(map(read, eqn.invars))
        if name == "jit":
            inner = eqn.params["jaxpr"]
            results = _follow(getattr(inner, "jaxpr", inner), operands, counts, subject)
            values.update(zip(eqn.outvars, results, strict=True))
        elif name in _OPERATIONS and all(a is not None for a in operands):
            (result,) = eqn.outvars
            if _is_signed(result.aval) and all(_is_signed(a.aval) for a in eqn.invars):
                found = _OPERATIONS[name](*(np.asarray(a, float) for a in operands), **eqn.params)
                values[result] = found
                if found is not None:
                    _require_range(found, result.aval.dtype, counts, subject)
    return list(map(read, jaxpr.outvars))


def _require_range(values: np.ndarray, dtype: Any, counts: Any, subject: str) -> None:
    sizes = np.maximum(values, -1 - values).max(axis=tuple(range(1, values.ndim)), initial=0)
    if (wraps := (sizes > np.iinfo(dtype).max) & counts).any():
        place = f"row {wraps.argmax()}" if len(wraps) > 1 else "them"
        raise ValueError(
            f"{subject} holds integers, and your function's arithmetic on {place} overflows "
            f"{dtype}. Pass those that are quantities as floats."
        )
