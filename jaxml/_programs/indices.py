"""Finds the indices in a jaxpr that JAX would clamp, drop or fill if they were out of range."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.lax import GatherScatterMode

from jaxml._programs import jaxprs

OUT_OF_RANGE = "index {} is out of range for an axis of size {}"
REMEDY = (
    "Number groups or tokens from 0, and give the array an entry for each. If it is meant, read "
    "with jnp.take(a, i, mode='clip') and write with jnp.where(jnp.arange(len(a)) == i, new, a), "
    "since JAX keeps no record of a mode= on a.at[i]."
)

# What JAX does to a constant on its way to becoming an index.
_ON_CONSTANTS: dict[str, Callable[..., np.ndarray]] = {
    "lt": lambda a, b, **_: a < b,
    "add": lambda a, b, **_: a + b,
    "select_n": lambda which, *cases, **_: np.choose(which, cases),
    "convert_element_type": lambda a, new_dtype, **_: a.astype(new_dtype),
    "reshape": lambda a, new_sizes, dimensions, **_: a.transpose(dimensions).reshape(new_sizes),
    "concatenate": lambda *arrays, dimension, **_: np.concatenate(arrays, dimension),
    "iota": lambda shape, dimension, **_: np.broadcast_to(
        np.indices(shape, sparse=True)[dimension], shape
    ),
    "broadcast_in_dim": lambda a, shape, broadcast_dimensions, **_: np.broadcast_to(
        np.expand_dims(a, tuple(set(range(len(shape))) - set(broadcast_dimensions))), shape
    ),
}


def is_unguarded(eqn: Any) -> bool:
    """Whether an equation indexes, and its author gave no meaning to an index out of range."""
    name = eqn.primitive.name
    if name == "scatter-add" and (_is_discrete(eqn.invars[0]) or _is_binning(eqn)):
        return False  # `jnp.nonzero` and `jnp.repeat` count so, and drop indices on purpose.
    if name == "gather" or name.startswith("scatter"):
        return eqn.params["mode"] != GatherScatterMode.CLIP and not _has_chosen_fill(eqn)
    return name in ("dynamic_slice", "dynamic_update_slice")


def _is_binning(eqn: core.JaxprEqn) -> bool:
    """Whether it was traced in `jnp.histogram` or `jnp.bincount`, which skip what has no bin."""
    stack = eqn.source_info.traceback.raw_frames()[0] if eqn.source_info.traceback else ()
    return any(inspect.unwrap(f).__code__ in stack for f in (jnp.histogram, jnp.bincount))


def _has_chosen_fill(eqn: Any) -> bool:
    fill, dtype = eqn.params.get("fill_value"), eqn.outvars[0].aval.dtype
    if jax.dtypes.issubdtype(dtype, np.integer):
        return fill not in (None, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return fill is not None and fill is not True and fill == fill


def by_axis(eqn: Any, operands: Sequence[Any]) -> list[tuple[Any, int, int]]:
    """For each indexed axis: where the slices start, the axis's size and the slices' length."""
    name, shape = eqn.primitive.name, eqn.invars[0].aval.shape
    if name == "dynamic_slice":
        return list(zip(operands[1:], shape, eqn.params["slice_sizes"], strict=True))
    if name == "dynamic_update_slice":
        return list(zip(operands[2:], shape, eqn.invars[1].aval.shape, strict=True))
    numbers = eqn.params["dimension_numbers"]
    if name == "gather":
        axes, lengths = numbers.start_index_map, eqn.params["slice_sizes"]
    else:
        windows = (eqn.invars[2].aval.shape[axis] for axis in numbers.update_window_dims)
        single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        lengths = [1 if axis in single else next(windows) for axis in range(len(shape))]
        axes = numbers.scatter_dims_to_operand_dims
    starts = operands[1]
    return [
        (None if starts is None else starts[..., place], shape[axis], lengths[axis])
        for place, axis in enumerate(axes)
    ]


def first_outside(starts: Any, size: int, length: int) -> tuple[Any, Any]:
    """Whether any slice leaves its axis, and the first such index as the user wrote it."""
    starts = starts.ravel()
    outside = (starts < 0) | (starts > size - length)
    start = starts[outside.argmax()].astype(int)
    return outside.any(), start + (start >= 0) * (length - 1) - (start < 0) * size


def check_constants(closed: Any) -> bool:
    """Raises for a constant index that is out of range, with nothing compiled.

    Returns:
        Whether the closed jaxpr has other indices, which only running it can check.
    """
    unchecked = []

    def follow(closed: Any, arguments: list[Any] | None = None) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False))
        values.update(zip(jaxpr.invars, arguments or (), strict=False))

        def read(atom: Any) -> np.ndarray | None:
            value = atom.val if isinstance(atom, core.Literal) else values.get(atom)
            known = value is not None and not isinstance(value, jax.core.Tracer)
            return np.asarray(value) if known and _is_discrete(atom) else None

        for eqn in jaxpr.eqns:
            name, operands = eqn.primitive.name, list(map(read, eqn.invars))
            if name == "jit":
                values.update(zip(eqn.outvars, follow(eqn.params["jaxpr"], operands), strict=True))
            elif name in _ON_CONSTANTS and all(operand is not None for operand in operands):
                values[eqn.outvars[0]] = _ON_CONSTANTS[name](*operands, **eqn.params)
            elif is_unguarded(eqn):
                for starts, size, length in by_axis(eqn, operands):
                    if starts is None:
                        unchecked.append(eqn)
                    elif starts.size and (first := first_outside(starts, size, length))[0]:
                        cause = OUT_OF_RANGE.format(first[1], size)
                        raise ValueError(f"In your function, {cause}. {REMEDY}")
            else:
                for child in jaxprs.inner(list(eqn.params.values())):
                    follow(child)
        return list(map(read, jaxpr.outvars))

    if any(map(is_unguarded, jaxprs.equations(closed))):
        follow(closed)
    return bool(unchecked)


def _is_discrete(atom: Any) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "biu"
