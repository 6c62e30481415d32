"""What can be known of a loss that the user passes, and what it must return."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml import losses
from jaxml._math.output import Kind

# What each loss's output means, and what the loss is to inference.
_BUILT_IN: dict[Callable[..., jax.Array], tuple[Kind, str]] = {
    losses.squared_error: ("mean", "squares"),
    losses.mse: ("mean", "squares"),
    losses.absolute_error: ("mean", "other"),
    losses.huber: ("mean", "other"),
    losses.pinball: ("mean", "other"),
    losses.cross_entropy: ("logits", "likelihood"),
    losses.kl_divergence: ("logits", "unknown"),
    losses.binary_cross_entropy: ("logit", "likelihood"),
    losses.hinge: ("logit", "other"),
}


def _entry(loss: object) -> tuple[Kind, str]:
    """The entry of a built-in loss, or of a `functools.partial` of one."""
    while isinstance(loss, functools.partial):
        loss = loss.func
    return next((entry for known, entry in _BUILT_IN.items() if known is loss), ("mean", "unknown"))


def kind_of(loss: object) -> Kind:
    """What the output that a loss takes means."""
    return _entry(loss)[0]


def meaning_of(loss: object) -> str:
    """Whether it is a negative log-`"likelihood"`, mean `"squares"`, `"other"` or `"unknown"`."""
    return _entry(loss)[1]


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
