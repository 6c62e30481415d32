"""What the kernels share: the arithmetic of the metrics, on NumPy or JAX arrays already checked.

A kernel's weights have shape `(..., n)`, and its other arrays `(..., n)` or `(..., n, columns)`.
The leading axes broadcast, and each of their entries gets a score. On the host kernels work in
float64, so sums are accurate in any order, and data are subtracted and ranked before any rounding.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxml._input.checks import is_traced
from jaxml._input.domains import Domain, floats, nan_unless, on_device
from jaxml._math.arrays import Array, namespace, portable


def working(*arrays: Array) -> Sequence[Array]:
    """Floats for a kernel: of JAX's common type if any is traced, else float64."""
    return floats(*arrays) if is_traced(arrays) else [np.asarray(a, np.float64) for a in arrays]


def widened(value: Any) -> Any:
    """A concrete array as NumPy's, with floats as float64, and anything else as it is."""
    if not isinstance(value, np.ndarray | jax.Array) or is_traced(value):
        return value
    return np.asarray(value, np.float64 if jnp.issubdtype(value.dtype, jnp.floating) else None)


def evaluate(kernel: Callable[..., Any], dtype: DTypeLike, ok: Any, *arguments: Any) -> jax.Array:
    """A kernel's result as a JAX array of `dtype`, which is NaN unless traced values are `ok`."""
    return nan_unless(delivered(run(kernel, *arguments), dtype), ok)


def run(kernel: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a kernel on the host if nothing that it reads is traced, even inside `jit`."""
    if is_traced(arguments):
        return kernel(*arguments)
    with jax.core.eval_context():
        return kernel(*map(widened, arguments))


def delivered(value: Array, dtype: DTypeLike) -> jax.Array:
    """Rounds a result and hands it to JAX, without compiling."""
    if isinstance(value, jax.Array):
        return value.astype(dtype)
    with np.errstate(over="ignore"):
        return on_device(np.asarray(value).astype(dtype))


def as_float(counts: Array) -> Array:
    """Floats as they are, and integers as the widest floats at hand."""
    return counts if jnp.issubdtype(counts.dtype, jnp.floating) else counts.astype(float)


def _by_row(weight: Array, values: Array) -> Array:
    return weight.reshape(weight.shape + (1,) * (values.ndim - weight.ndim))


@portable
def masked(values: Array, weight: Array, fill: float = 0) -> Array:
    """Replaces the rows of zero weight, before they can overflow or spread NaN."""
    xp = namespace(values, weight)
    if xp is np and weight.all():
        return values
    return xp.where(_by_row(weight == 0, values), fill, values)


@portable
def row_mean(values: Array, weight: Array) -> Array:
    """The weighted mean over the rows, or over the classes."""
    share = (as_float(weight) / weight.max(axis=-1, keepdims=True)).astype(values.dtype)
    share, axis = _by_row(share, values), weight.ndim - 1
    return (share * masked(values, weight)).sum(axis=axis) / share.sum(axis=axis)


@portable
def ratio(top: Array, bottom: Array, undefined: float) -> Array:
    """`top / bottom`, or `undefined` where `bottom` is 0."""
    xp = namespace(top, bottom, undefined)
    quotient = top / xp.where(bottom == 0, 1, bottom)
    return xp.where(bottom == 0, xp.asarray(undefined, quotient.dtype), quotient)


def all_rows(flags: Array, weight: Array) -> Array:
    """Whether every flag is set in the rows that have weight."""
    return masked(flags, weight, True).all(axis=tuple(range(weight.ndim - 1, flags.ndim)))


def within(domain: Domain, values: Array, weight: Array) -> Array:
    """Whether the rows that have weight lie in a domain. Unlike its own check, it never raises."""
    return all_rows(domain.contains(values), weight)


def valid_if(ok: Array, value: Array) -> Array:
    """`nan_unless` for either namespace."""
    xp = namespace(ok, value)
    return value * xp.where(ok, xp.ones((), value.dtype), xp.nan)
