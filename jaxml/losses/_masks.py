"""The losses' `where=` and `axis=`.

A zero times NaN is NaN, so entries that are left out are overwritten before anything reads them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._input import domains
from jaxml._input.checks import same_shape
from jaxml._input.domains import as_array, nan_unless, shape_of
from jaxml._math.arrays import namespace


def _mask(where: Any, shape: tuple[int, ...], hint: str = "") -> Any:
    """`where`, checked against the result's shape. With fewer axes it could be misaligned."""
    flags = as_array(where, "where")
    if flags.ndim not in (0, len(shape)) or not domains.broadcasts_to(flags.shape, shape):
        raise ValueError(
            f"where has shape {flags.shape} but the loss has shape {shape}; they must match, "
            f"except for axes of length 1.{hint}"
        )
    domains.FLAG("where", flags)
    return flags


def _filled(mask: Any, values: Any, filler: Any) -> Any:
    values = as_array(values)
    return namespace(mask, values).where(mask != 0, values, np.asarray(filler, values.dtype))


def masked(where: Any, **arrays: Any) -> tuple[Any, ...]:
    """The flags, and then each of some arrays of one shape with 0 where those are false."""
    if where is None:
        return None, *arrays.values()
    arrays = {name: as_array(array, name) for name, array in arrays.items()}
    same_shape(**arrays)
    mask = _mask(where, next(iter(arrays.values())).shape)
    return mask, *(_filled(mask, array, 0) for array in arrays.values())


def to_last(name: str, values: Any, axis: int) -> Any:
    """An array with one of its axes moved to the end."""
    if type(axis) is int and axis == -1:
        return values
    values = as_array(values, name)
    if not isinstance(axis, int | np.integer) or not -values.ndim <= axis < values.ndim:
        raise ValueError(f"axis must be one axis of {name}, of shape {values.shape}, not {axis!r}.")
    return namespace(values).moveaxis(values, axis, -1)


def by_class(where: Any, axis: int, logits: Any, target: Any = None) -> tuple[Any, Any, Any]:
    """`masked` for logits, which end with the classes, and their labels or probabilities."""
    soft = target is not None and shape_of(target) == shape_of(logits)
    logits, target = (
        to_last("logits", logits, axis),
        to_last("labels", target, axis) if soft else target,
    )
    if where is None:
        return None, logits, target
    shape = shape_of(logits)
    mask = _mask(where, shape[:-1], " To rule a class out, give it a logit of -inf.")
    by_entry = mask[..., None] if mask.ndim else mask
    if soft:
        first = np.arange(shape[-1]).reshape(*[1] * (len(shape) - 1), -1) == 0
        target = _filled(by_entry, target, first)
    elif target is not None and shape_of(target) == shape[:-1]:
        target = _filled(mask, target, 0)
    return mask, _filled(by_entry, logits, 0), target


def zeroed(losses: jax.Array, mask: Any, ok: Any = True) -> jax.Array:
    """The losses: NaN unless traced values are `ok`, and 0 for the entries that were left out."""
    losses = nan_unless(losses, ok)
    if mask is None:
        return losses
    return nan_unless(jnp.where(mask != 0, losses, 0), domains.FLAG("where", mask))
