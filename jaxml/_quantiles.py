"""Quantiles by bisection, with SciPy's special functions or, when traced, with JAX's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # It loads `special` on first use, which takes longer than importing jaxml.

from jaxml._checks import is_traced

_HALVINGS = 64


def libraries(*values: Any) -> tuple[Any, Any]:
    """The array and the special-function modules that suit some values."""
    return (jnp, jax.scipy.special) if is_traced(values) else (np, scipy.special)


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
    """Where each element of `passed` turns true, between two bounds. It has no derivative."""
    xp = libraries(passed(low), high)[0]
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


def t_tail(t: Any, df: Any) -> Any:
    """The probability above `abs(t)` of Student's t, or of the normal where `df` is infinite."""
    xp, special = libraries(t, df)
    if xp is np:
        return special.stdtr(df, -abs(t)).astype(np.result_type(t))
    # JAX's incomplete beta function loses more digits at a large df than the normal does.
    many = df > jnp.finfo(jnp.result_type(t)).eps ** -0.5
    df = jnp.where(many, 1, df)
    return jnp.where(
        many, special.ndtr(-abs(t)), special.betainc(df / 2, 0.5, df / (df + t**2)) / 2
    )


def t_critical(level: float, df: Any) -> Any:
    """Half the width of a central interval of Student's t, or of the normal."""
    tail = tail_of(level)
    if not is_traced(df):
        return -scipy.special.stdtrit(df, tail).astype(np.result_type(df))
    df, reach = jax.lax.stop_gradient(df), 30 * jnp.ones_like(df)
    return jnp.exp(crossing(lambda u: t_tail(jnp.exp(u), df) < tail, -reach, reach))
