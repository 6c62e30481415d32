"""Quantiles of weighted values, and of distributions by bisection, on either namespace."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace
from jaxml._math.special import with_slope_of

_HALVINGS = 64
# The nodes and weights of exp-sinh quadrature over the positive numbers, up to a common factor.
_STEPS = np.linspace(-3.5, 3.5, 141)
_NODES = np.exp(np.pi / 2 * np.sinh(_STEPS))
_WEIGHTS = _NODES * np.cosh(_STEPS)


def weighted_quantile(values: Array, share: Array, level: Array | float) -> Array:
    """The least value at which the running share of the weight reaches a level."""
    xp = namespace(values, share, level)
    order = xp.argsort(values)
    reached = xp.cumsum(xp.asarray(share)[order])
    return values[order[xp.argmax(reached >= (level - 1e-12) * reached[-1])]]


def typical_size(values: Array, share: Array) -> Array:
    """The median of the sizes that are not 0, or 1 if there are none."""
    xp, share = namespace(values, share), share * (values != 0)
    return xp.where(share.any(), weighted_quantile(xp.abs(values), share, 0.5), 1)


def tail_of(level: Any) -> float:
    """The probability that a central interval leaves out on each side."""
    if (
        is_traced(level)
        or np.shape(level)
        or np.asarray(level).dtype.kind != "f"
        or not 0 < level < 1
    ):
        raise ValueError(f"level must be a number between 0 and 1, but it is {level!r}.")
    return (1 - float(level)) / 2


def crossing(passed: Callable[[Any], Any], low: Any, high: Any) -> Any:
    """Where each element of `passed` turns true, between two bounds. Its derivative is 0."""
    xp = namespace(passed(low), high)
    low, high = xp.broadcast_arrays(low, high, passed(low))[:2]

    def halve(_: Any, ends: tuple[Any, Any]) -> tuple[Any, Any]:
        middle = (ends[0] + ends[1]) / 2
        beyond = passed(middle)
        return xp.where(beyond, ends[0], middle), xp.where(beyond, middle, ends[1])

    if xp is jnp:
        return jax.lax.fori_loop(0, _HALVINGS, halve, jax.lax.stop_gradient((low, high)))[1]
    for turn in range(_HALVINGS):
        low, high = halve(turn, (low, high))
    return high


def root(rising: Callable[[Any], Any], low: Any, high: Any) -> Any:
    """Where each element of `rising` is 0, between two bounds, differentiated implicitly."""
    zero = crossing(lambda u: rising(u) >= 0, low, high)
    if not is_traced(zero):
        return zero
    return jax.lax.custom_root(
        rising,
        zero,
        lambda _, zero: zero,
        lambda slope, gap: gap / slope(jnp.ones_like(gap)),
    )


def t_tail(t: Any, df: Any) -> Any:
    """The probability above `abs(t)` of Student's t, or of the normal where `df` is infinite."""
    if not is_traced(t, df):
        return scipy.special.stdtr(df, -abs(t)).astype(np.result_type(t))
    # JAX's incomplete beta function loses more digits at a large df than the normal does.
    many = df > jnp.finfo(jnp.result_type(t)).eps ** -0.5
    df = jnp.where(many, 1, df)
    size, held = jax.lax.stop_gradient((abs(t), df))
    tail = jax.scipy.special.betainc(held / 2, 0.5, held / (held + size**2)) / 2
    # Nor has it a derivative in df, which moves with a penalty or with the weights.
    twin = _t_mass(abs(t), df) / _t_mass(jnp.zeros_like(t), df) / 2
    return jnp.where(many, jax.scipy.special.ndtr(-abs(t)), with_slope_of(tail, twin))


def _t_mass(start: jax.Array, df: jax.Array) -> jax.Array:
    """The integral above `start` of Student's density, up to a factor that depends on `df`."""
    dtype = jnp.result_type(start, df)
    nodes = _NODES.astype(dtype).reshape(-1, *[1] * jnp.ndim(start))
    density = jnp.exp(-(df + 1) / 2 * jnp.log1p((jnp.asarray(start)[None] + nodes) ** 2 / df))
    return jnp.sum(_WEIGHTS.astype(dtype).reshape(nodes.shape) * density, axis=0)


def t_above(tail: Any, df: Any) -> Any:
    """The values that Student's t, or the normal, exceeds with probabilities of at most a half."""
    if not is_traced(df):
        return -scipy.special.stdtrit(df, tail).astype(np.result_type(df))
    reach = jnp.full(np.shape(tail), 30, df.dtype)
    tail = np.asarray(tail, df.dtype)
    return jnp.exp(root(lambda u: tail - t_tail(jnp.exp(u), df), -reach, reach))


def t_critical(level: float, df: Any) -> Any:
    """Half the width of a central interval of Student's t, or of the normal."""
    return t_above(tail_of(level), df)
