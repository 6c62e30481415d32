"""Keeps a failed fit's NaN in its own derivatives, and out of its neighbours'."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array
from jaxml._math.special import with_slope_of
from jaxml._programs import jit
from jaxml._runtime.trees import is_float


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _marked(ok: jax.Array, values: jax.Array, strict: bool) -> jax.Array:
    return jnp.where(ok, values, values)  # Under vmap, it must be batched if its tangent is.


@_marked.defjvp
def _marked_jvp(strict: bool, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # Multiplying by NaN would also spoil a cotangent of 0. Posing as a linear solve lets this pass
    # zeros through.
    def poison(_: Any, change: jax.Array, zeros_pass: bool = True) -> jax.Array:
        return jnp.where(primals[0] | ((change == 0) & zeros_pass), change, jnp.nan)

    forward = functools.partial(poison, zeros_pass=not strict)
    tangent = jax.lax.custom_linear_solve(lambda t: t, tangents[1], forward, poison)
    return _marked(*primals, strict), tangent


@jit
def differentiable_where(ok: jax.Array, values: jax.Array) -> jax.Array:
    """An input. Where `ok` is false, any derivative with respect to it is NaN."""
    return _marked(ok, values, False)


@jit
def undefined_unless(ok: jax.Array, values: jax.Array) -> jax.Array:
    """A result, whose leading axes are those of `ok`. Where that is false, its slopes are NaN."""
    return _marked(_leading(ok, values), values, True)


@jax.custom_jvp
def once_differentiable(values: jax.Array) -> jax.Array:
    """The same values and first derivatives. Their higher derivatives are NaN."""
    return values


@once_differentiable.defjvp
def _once_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    ones = with_slope_of(jnp.ones_like(*primals), undefined_unless(jnp.array(False), *primals))
    return once_differentiable(*primals), ones * tangents[0]


def map_traced_floats(function: Callable[[jax.Array], jax.Array], tree: Any) -> Any:
    """Applies a function to each leaf that may have a derivative."""
    return jax.tree.map(lambda a: function(a) if is_traced(a) and is_float(a) else a, tree)


def blanked(ok: Any, values: Any) -> Any:
    """NaN where `ok` is false, in the values and in any derivative that is taken of them."""
    if not is_traced(values, ok):
        return np.where(ok, values, np.nan)
    ok = jnp.broadcast_to(ok, values.shape)
    return undefined_unless(ok, replaced(ok, values, np.nan))


def nan_if_invalid(valid: Any, tree: Any) -> Any:
    """Makes every float NaN, derivatives included, if a traced flag is false."""
    if not is_traced(valid):
        return tree
    factor = jnp.where(valid, 1, jnp.nan)
    return jax.tree.map(lambda a: a * factor.astype(a.dtype) if is_float(a) else a, tree)


@jit
def replaced(ok: jax.Array, values: jax.Array, filler: float) -> Array:
    """The `filler` where `ok` is false, with the slopes of the values there too."""
    return with_slope_of(jnp.where(_leading(ok, values), values, filler), values)


def _leading(ok: jax.Array, values: jax.Array) -> jax.Array:
    return ok.reshape(ok.shape + (1,) * (values.ndim - ok.ndim))
