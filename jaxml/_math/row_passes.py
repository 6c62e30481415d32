"""Passes over rows that lie on a device, for a solver whose loops run on the host.

A whole solver takes XLA many seconds to compile, and one pass a fraction of a second. In
`Mode.BESIDE_DEVICE`, each function that is marked as a pass is one small program, and all else runs
on NumPy. In any other a mark does nothing, so the same solver runs on NumPy alone, or is traced.
"""

import contextvars
import dataclasses
import functools
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, TypeVar, cast

import jax

from jaxml._math import threads
from jaxml._math.arrays import Mode, beside_device, fresh_views, on_host, running
from jaxml._programs import jit

F = TypeVar("F", bound=Callable[..., Any])

# Set by a caller that no longer waits for this thread's loop, which then ends at its next pass.
abandoned: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("abandoned")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Argument:
    """Stands for a leaf of the arguments that a pass returns unchanged, which XLA would copy."""

    place: int


def row_map(function: F) -> F:
    """Marks a pass whose results have a row axis, and so stay on the device."""
    return _pass(function, lambda results: results)


def row_sum(function: F) -> F:
    """Marks a pass whose results are small, and so come to the host."""
    return _pass(function, jax.device_get)


def row_sum_and_map(function: F) -> F:
    """Marks a pass that returns a pair: what is small, and what has a row axis."""
    return _pass(function, lambda pair: (jax.device_get(pair[0]), pair[1]))


def remade(make: Callable[..., Callable[..., Any]], *arrays: Any) -> Callable[..., Any]:
    """The function `make(*arrays)`. Beside a device, each call is a pass that makes it anew."""
    return functools.partial(_applied, make, arrays) if beside_device() else make(*arrays)


def _pass(function: F, deliver: Callable[[Any], Any]) -> F:
    def traced(arrays: list[Any], options: tuple[Any, ...]) -> Any:
        args = [fixed[0] if fixed else each for each, fixed in zip(arrays, options, strict=True)]
        places = {id(leaf): _Argument(place) for place, leaf in enumerate(jax.tree.leaves(arrays))}
        with running(Mode.JAX):
            return jax.tree.map(lambda leaf: places.get(id(leaf), leaf), function(*args))

    traced.__name__ = function.__name__
    program = jit(traced, static="options", small=True)

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        if not beside_device() or on_host(args):
            return function(*args)
        assert threads.are_idle(), "A worker thread has none of JAX's settings."
        if (signal := abandoned.get(None)) and signal.is_set():
            raise CancelledError
        # Flags, sizes and functions choose the program.
        options = tuple((arg,) if type(arg) in _STATIC else () for arg in args)
        arrays = [None if fixed else arg for arg, fixed in zip(args, options, strict=True)]
        results, given = program(fresh_views(arrays), options), jax.tree.leaves(arrays)
        return deliver(
            jax.tree.map(
                lambda leaf: given[leaf.place] if isinstance(leaf, _Argument) else leaf,
                results,
                is_leaf=lambda node: isinstance(node, _Argument),
            )
        )

    return cast(F, run)


_STATIC = bool, int, type(_pass)


@row_sum
def _applied(make: Callable[..., Callable[..., Any]], arrays: tuple[Any, ...], vectors: Any) -> Any:
    return make(*arrays)(vectors)
