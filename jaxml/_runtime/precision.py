"""The one place that decides a call's float width and the array type of its results."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np

from jaxml._input.checks import is_traced
from jaxml._programs import platform, transforming
from jaxml._runtime import placement
from jaxml._runtime.rounding import WIDENS, level_to_spread
from jaxml._runtime.trees import host, is_float, is_plain

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Precision(NamedTuple):
    """A call's float dtype, and whether its results go back as NumPy arrays.

    Attributes:
        beyond_jax: Whether it runs in float64 for a caller whose JAX arrays cannot hold that.
        widened: Whether it runs in float64 on features that were rounded to float32.
    """

    dtype: np.dtype
    numpy: bool
    beyond_jax: bool = False
    widened: bool = False

    def cast(self, tree: T) -> T:
        """Gives every float leaf this dtype."""

        def convert(leaf: Any) -> Any:
            if not is_float(leaf) or leaf.dtype == self.dtype:
                return leaf
            with np.errstate(over="ignore"):
                return (leaf if is_traced(leaf) else np.asarray(leaf)).astype(self.dtype)

        return jax.tree.map(convert, tree)

    def deliver(self, tree: T) -> T:
        """Turns results into the kind of array that the user passed, if that can hold them."""
        if not self.numpy and not self.beyond_jax:
            return to_device(placement.gathered(tree))
        ratios = (level_to_spread(leaf, floor=1) for leaf in jax.tree.leaves(tree))
        if not self.numpy and max(ratios, default=0) < WIDENS:
            with jax.enable_x64(False):
                return to_device(host(tree))
        return jax.tree.map(lambda a: np.array(a)[()] if is_plain(a) else a, host(tree))


def to_device(tree: T) -> T:
    """Hands NumPy leaves to JAX."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, placement.moved(leaves))


@contextlib.contextmanager
def precision_for(
    features: Any, float32: Callable[[], bool] = bool, float64: bool = False
) -> Iterator[Precision]:
    """Enters the precision that a pytree of feature arrays calls for, on their device.

    If they hold no floats, `float32()` says whether the model asks for that width. `float64` says
    that another argument needs that one, which then holds wherever `can_widen`.
    """
    with (
        placement.beside(leaves := jax.tree.leaves(features)),
        _width(leaves, float32, float64) as precision,
    ):
        yield precision


def can_widen() -> bool:
    """Whether a call can take up float64 here. Several processes might not all choose to."""
    allowed = jax.enable_x64.value or not transforming()
    return allowed and platform() != "tpu" and jax.process_count() == 1


def in_float64(params: Any) -> bool:
    """Whether what was fitted has that width."""
    widths = {leaf.dtype for leaf in jax.tree.leaves(params) if is_float(leaf)}
    return widths == {np.dtype("float64")}


@contextlib.contextmanager
def _width(leaves: list[Any], float32: Callable[[], bool], float64: bool) -> Iterator[Precision]:
    widths = {leaf.dtype for leaf in leaves if is_float(leaf)}
    numpy = not transforming() and not any(isinstance(leaf, jax.Array) for leaf in leaves)
    narrow = widths == {np.dtype("float32")} or platform() == "tpu"
    if float64 and can_widen():
        beyond_jax = not (numpy or jax.enable_x64.value)
        with jax.enable_x64(True):
            yield Precision(np.dtype("float64"), numpy, beyond_jax, narrow)
    elif narrow or (not widths and (numpy or jax.enable_x64.value) and float32()):
        yield Precision(np.dtype("float32"), numpy)
    elif numpy:
        with jax.enable_x64(True):
            yield Precision(np.dtype("float64"), numpy)
    else:
        yield Precision(jax.dtypes.canonicalize_dtype(float), numpy)


def exact_matmul(function: F) -> F:
    """Keeps a function's matrix products out of TF32 and bfloat16 on accelerators."""

    @functools.wraps(function)
    def pinned(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return cast(F, pinned)
