"""Takes the user's functions from `like`, and checks that they compute what they did."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._runtime.trees import host, is_float
from jaxml.saving._values import UnlikeError

T = TypeVar("T")

# Another device may round in bfloat16.
_TOLERANCE = 1e-2
# A row of each size is positive, one is negative, and one has both signs.
_SIZES = np.geomspace(1e-6, 1e9, 16)
_WHOLE_SIZES = np.geomspace(1, 1e9, 16)
# About a hundred roundings of a float32.
_NUDGE = 1e-5


def required(like: Any, kind: type[T], what: str) -> T:
    """`like`, or a part of it, which must be of a kind. It supplies `what`."""
    if like is None:
        raise UnlikeError(
            f"needs {what}, which is code and was not stored. Pass the model, as in "
            "jm.load(path, like=model)."
        )
    if not isinstance(like, kind):
        raise UnlikeError(f"needs {what}, but like is another kind of model, or lacks that.")
    return like


def require(same: Any, what: str) -> None:
    """Raises unless some part of `like` is as it was."""
    if not same:
        raise UnlikeError(f"was saved from a model that differs from like in {what}.")


def probe(row: Any) -> Any:
    """Made-up rows shaped like a given one, from the smallest size to the largest."""
    rng = np.random.default_rng(0)

    def rows(leaf: Any) -> np.ndarray:
        sizes = _SIZES if is_float(leaf) else _WHOLE_SIZES
        shape = (len(sizes), *leaf.shape)
        units = rng.uniform(1, 2, shape), -rng.uniform(1, 2, shape), rng.normal(0, 1, shape)
        values = (np.stack(units, axis=1).T * sizes).T.reshape(3 * len(sizes), *leaf.shape)
        if leaf.dtype == bool:
            return values > 0
        limits = jnp.finfo(leaf.dtype) if is_float(leaf) else jnp.iinfo(leaf.dtype)
        return values.clip(float(limits.min), float(limits.max)).astype(leaf.dtype)

    return jax.tree.map(rows, row)


def require_outputs(function: Callable[[Any], Any], rows: Any, saved: Any, what: str) -> None:
    """Raises unless a function gives the rows of its probe the outputs that were saved."""

    def nudged(leaf: np.ndarray) -> np.ndarray:
        return (leaf * (1 - _NUDGE)).astype(leaf.dtype) if is_float(leaf) else leaf

    now, near = (jax.tree.leaves(host(function(r))) for r in (rows, jax.tree.map(nudged, rows)))
    same = len(now) == len(saved) and all(map(_agree, now, near, saved))
    require(same, f"what {what} computes")


def _agree(now: np.ndarray, near: np.ndarray, saved: np.ndarray) -> bool:
    """Compares each output on its own scale, which the rows of about the same size set.

    An output that differs at a row `near` by, as the sine of 1e9 does, is the machine's rounding.
    """
    if now.shape != saved.shape:
        return False
    rounding = 4 * float(jnp.finfo(saved.dtype).eps) if is_float(saved) else 0
    now, near, saved = (np.asarray(each, float) for each in (now, near, saved))
    size = np.where(np.isfinite(saved), abs(saved), 0)
    limit = _TOLERANCE * _most_nearby(size) + rounding * np.minimum(size.max(axis=0), 1)
    with np.errstate(over="ignore"):
        same, stable = (np.isclose(now, each, 0, limit, equal_nan=True) for each in (saved, near))
    return bool((same | _most_nearby(~stable)).all())


def _most_nearby(values: np.ndarray) -> np.ndarray:
    """The largest of each row and the two beside it."""
    padded = np.concatenate([values[:1], values, values[-1:]])
    return np.max([padded[:-2], values, padded[2:]], axis=0)
