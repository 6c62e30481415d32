"""What can be known of a loss that the user passes, and what it must return."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml import losses
from jaxml._math.output import Kind

_KINDS: dict[Any, Kind] = {
    losses.cross_entropy: "logits",
    losses.kl_divergence: "logits",
    losses.binary_cross_entropy: "logit",
    losses.hinge: "logit",
}
_MEANINGS: dict[Any, str] = {
    losses.squared_error: "squares",
    losses.mse: "squares",
    losses.cross_entropy: "likelihood",
    losses.binary_cross_entropy: "likelihood",
    losses.absolute_error: "other",
    losses.hinge: "other",
    losses.huber: "other",
    losses.pinball: "other",
}


def _known(table: dict[Any, Any], loss: Any, default: str) -> Any:
    """The entry of a built-in loss, or of a `functools.partial` of one."""
    while isinstance(loss, functools.partial):
        loss = loss.func
    return next((entry for known, entry in table.items() if known is loss), default)


def kind_of(loss: Any) -> Kind:
    """What the output that a loss takes means."""
    return _known(_KINDS, loss, "mean")


def meaning_of(loss: Any) -> str:
    """What a loss is to inference.

    It is a negative log-`"likelihood"`, mean `"squares"`, `"other"`, or the user's own `"unknown"`.
    """
    return _known(_MEANINGS, loss, "unknown")


def smoothed(loss: Any) -> Callable[[Any, Any, jax.Array], jax.Array] | None:
    """For a built-in loss with a kink, the same with a hyperbola of some width in its place."""
    plain = loss.func if isinstance(loss, functools.partial) and not loss.args else loss
    if set(getattr(loss, "keywords", ())) - {"quantile"}:
        return None

    def hyperbola(gap: jax.Array, width: jax.Array) -> jax.Array:
        return width * jnp.sqrt(1 + (gap / width) ** 2)

    def pinball(output: Any, y: Any, width: jax.Array) -> jax.Array:
        return loss(output, y) - losses.pinball(output, y) + hyperbola(output - y, width) / 2

    def hinge(output: Any, y: Any, width: jax.Array) -> jax.Array:
        gap = 1 - jnp.where(y == 1, output, -output)
        return (gap + hyperbola(gap, width)) / 2

    forms: dict[Any, Any] = {
        losses.absolute_error: lambda output, y, width: hyperbola(output - y, width),
        losses.pinball: pinball,
        losses.hinge: hinge,
    }
    return next((form for known, form in forms.items() if known is plain), None)


def returned_scalar(name: str, value: Any, dtype: Any) -> jax.Array:
    """What the user's function `name` returned, which must be one number."""
    if not (hasattr(value, "dtype") or isinstance(value, int | float | Sequence | None)):
        raise ValueError(f"{name} must return a scalar, but it returned {value!r:.60}.")
    if np.shape(value) not in ((), (1,)) or value is None:
        raise ValueError(
            f"{name} must return a scalar, but it returned shape {np.shape(value)}. "
            "Sum it, and remember that predict and loss each see one row."
        )
    return jnp.asarray(value, dtype).reshape(())
