"""Takes the user's functions from `like`, and checks that they compute what they did."""

from typing import Any, TypeVar

import jax
import numpy as np

from jaxml._runtime.trees import host, is_float
from jaxml.saving._values import UnlikeError

T = TypeVar("T")

# Another device may round in bfloat16.
_TOLERANCE = 1e-2
_SIZES = 1, 1, 10, 100, 1000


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
    """Made-up rows of several sizes, shaped like a given one. Half are positive, as some need."""
    rng = np.random.default_rng(0)

    def rows(leaf: Any) -> np.ndarray:
        shape, sizes = (len(_SIZES), *leaf.shape), np.reshape(_SIZES, (-1, *[1] * leaf.ndim))
        if is_float(leaf):
            values = rng.uniform(0.1, 0.9, shape) * sizes, rng.normal(0, 2, shape) * sizes
        else:
            values = np.indices(shape).sum(axis=0) % 2, rng.integers(0, 2 + sizes**0.5, shape)
        return np.concatenate(values).astype(leaf.dtype)

    return jax.tree.map(rows, row)


def require_outputs(now: Any, then: Any, what: str) -> None:
    """Raises unless a function gives its probe the outputs that were saved."""

    def agree(new: Any, old: Any) -> bool:
        new, old = np.asarray(new, float), np.asarray(old, float)
        if new.shape != old.shape:
            return False
        size = np.where(np.isfinite(old), abs(old), 0).reshape(len(old), -1).max(1, initial=0)
        limit = _TOLERANCE * (size + np.median(size) / 100).reshape(-1, *[1] * (old.ndim - 1))
        return bool(np.isclose(new, old, 0, limit, equal_nan=True).all())

    now = jax.tree.leaves(host(now))
    require(len(now) == len(then) and all(map(agree, now, then)), f"what {what} computes")
