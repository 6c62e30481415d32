"""Keeps a failed fit's NaN in its own derivatives, and out of its neighbours'."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._checks import is_traced
from jaxml._runtime.trees import is_float
from jaxml._special import with_slope_of


@jax.custom_jvp
def differentiable_where(ok: jax.Array, values: jax.Array) -> jax.Array:
    """`values`, whose derivatives are NaN where `ok` is false."""
    return values


@differentiable_where.defjvp
def _differentiable_where_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # Multiplying by NaN would also spoil a cotangent of 0. Posing as a symmetric linear solve lets
    # this pass zeros through, in both modes.
    def poison(_: Any, tangent: jax.Array) -> jax.Array:
        return jnp.where(primals[0] | (tangent == 0), tangent, jnp.nan)

    tangent = jax.lax.custom_linear_solve(lambda t: t, tangents[1], poison, symmetric=True)
    return differentiable_where(*primals), tangent


def blanked(ok: Any, values: Any) -> Any:
    """NaN where `ok` is false, in the values and in any derivative that is taken of them."""
    if not is_traced(values, ok):
        return np.where(ok, values, np.nan)
    return differentiable_where(ok, with_slope_of(jnp.where(ok, values, jnp.nan), values))


def spoiled(valid: Any, tree: Any) -> Any:
    """Makes every float NaN, derivatives included, if a traced flag is false."""
    if not is_traced(valid):
        return tree
    factor = jnp.where(valid, 1, jnp.nan)
    return jax.tree.map(lambda a: a * factor.astype(a.dtype) if is_float(a) else a, tree)


def harmless(ok: Any, values: jax.Array) -> jax.Array:
    """Zeros in place of failed fits' parameters, whose leading axes are those of `ok`."""
    ok = ok.reshape(ok.shape + (1,) * (values.ndim - ok.ndim))
    return with_slope_of(jnp.where(ok, values, 0), values)
