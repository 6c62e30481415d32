"""Keeps a user's function as it was at a fit, whatever becomes of the variables that it reads."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxml._programs.staging import Staged, abstract, stage
from jaxml._runtime.trees import is_float, is_plain

# Traces of one function, at different dtypes.
Snapshot = tuple[Staged, ...]
# Those of a model's functions, by name.
Snapshots = dict[str, Snapshot]


def snapshot(function: Callable[..., Any], *args: Any) -> Snapshot:
    """Traces a function of rows at both float widths, since new rows may come in either.

    The first trace is at the dtypes of `args`. Those that the function does not support are left
    out, until rows come that need them.
    """
    traces = []
    with contextlib.suppress(Exception):
        traces.append(stage(function, *args))
    wide = any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(args))
    with jax.enable_x64(not wide), warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        traces.append(stage(function, *jax.tree.map(_at_current_width, args)))
    return tuple(traces)


def _at_current_width(leaf: Any) -> jax.ShapeDtypeStruct:
    signed = jax.dtypes.issubdtype(leaf.dtype, np.signedinteger)
    dtype = float if is_float(leaf) else int if signed else leaf.dtype
    return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(dtype, True))


def recall(traces: Snapshot, function: Callable[..., Any], *args: Any) -> Staged:
    """`stage(function, *args)`, for the function as it was in `traces`, if there are any."""
    fitting = [trace for trace in traces if _takes(trace, args)]
    if not traces:
        return stage(function, *args)
    earlier = min(fitting, key=lambda trace: _casts(trace, args)) if fitting else traces[0]
    if fitting and not earlier.program.was_pickled:
        return earlier
    now = retraced(earlier, function, any_numbers=bool(fitting))
    return Staged(earlier.consts, now.program) if fitting else stage(function, *args)


def retraced(earlier: Staged, function: Callable[..., Any], any_numbers: bool = False) -> Staged:
    """A new trace like an earlier one. Raises unless the function still does what it did."""
    with jax.enable_x64(earlier.program.x64), jax.default_matmul_precision(earlier.program.matmul):
        now = stage(function, *earlier.program.arguments)
    same = now.program.checksum == earlier.program.checksum
    if same and (any_numbers or now.has_numbers_of(earlier)):
        return now
    raise ValueError(
        "One of the model's functions no longer computes what it did at the fit, since something "
        "that it reads has changed, and the fit holds no trace of it for these data. Restore that "
        "value, or fit again."
    )


def recalled(traces: Snapshot, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, for the function as it was in `traces`."""
    return recall(traces, function, *args)(*args)


def _takes(trace: Staged, args: Any) -> bool:
    """Whether the arguments can be cast to the trace's dtypes, and leave its float width alone."""

    def fits(given: Any, traced: Any) -> bool:
        if given.shape != traced.shape:
            return False
        if is_float(given) or not is_plain(given):
            return given.dtype == traced.dtype
        return is_float(traced) or np.can_cast(_held(given), _held(traced))

    given, structure = jax.tree.flatten(abstract(args))
    traced, other = jax.tree.flatten(trace.program.arguments)
    possible = jax.enable_x64.value or not trace.program.x64
    return possible and (structure,) == (other,) and all(map(fits, given, traced))


def _held(leaf: Any) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(leaf.dtype)


def _casts(trace: Staged, args: Any) -> int:
    pairs = zip(jax.tree.leaves(args), jax.tree.leaves(trace.program.arguments), strict=True)
    return sum(is_float(given) != is_float(traced) for given, traced in pairs)
