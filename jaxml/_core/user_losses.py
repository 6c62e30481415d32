"""What can be known of a loss that the user passes, and what it must return."""

import functools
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


def returned_scalar(name: str, value: Any, dtype: Any) -> jax.Array:
    """What the user's function `name` returned, which must be one number."""
    if np.shape(value) not in ((), (1,)) or value is None:
        raise ValueError(
            f"{name} must return a scalar, but it returned shape {np.shape(value)}. "
            "Sum it, and remember that predict and loss each see one row."
        )
    return jnp.asarray(value, dtype).reshape(())
