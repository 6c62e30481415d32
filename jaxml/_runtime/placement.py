"""Follows JAX's own ways to place data: a committed or sharded array, and `jax.set_mesh`."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxml._input.checks import is_traced
from jaxml._programs import transforming
from jaxml._runtime import devices

T = TypeVar("T")

# Remembering a smaller array would take longer than moving it again.
_WORTH_REMEMBERING = 2**16

# The device that the call's features are committed to.
_home: contextvars.ContextVar[Any] = contextvars.ContextVar("home", default=None)
# The large NumPy arrays that the call has moved, by identity.
_moved: contextvars.ContextVar[dict[int, Any] | None] = contextvars.ContextVar(
    "moved", default=None
)


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not is_traced(leaf)


def _is_spread(leaf: Any) -> bool:
    return _is_concrete(leaf) and len(leaf.sharding.device_set) > 1


@contextlib.contextmanager
def beside(features: list[Any]) -> Iterator[None]:
    """Computes on the device of the features, if they have one, and outside any ambient mesh."""
    with contextlib.ExitStack() as stack:
        if not transforming():
            if not jax.sharding.get_abstract_mesh().empty:
                stack.enter_context(jax.set_mesh(None))
            if _moved.get() is None:
                moved: dict[int, Any] = {}
                stack.callback(_moved.reset, _moved.set(moved))
                stack.callback(moved.clear)
            for leaf in features:
                if _is_concrete(leaf) and leaf.committed and not _is_spread(leaf):
                    stack.enter_context(jax.default_device(device := leaf.device))
                    stack.callback(_home.reset, _home.set(device))
                    break
        yield


def untyped(tree: T) -> T:
    """The user's arrays without shardings in their types, which solvers would have to spell out.

    One that is split stays so, for the compiler to deal with. One that is committed to a device is
    released if the fits are spread, since every device will need it.
    """

    def convert(leaf: Any) -> Any:
        if is_traced(leaf) and any((sharding := jax.typeof(leaf).sharding).spec):
            return jax.sharding.reshard(leaf, sharding.update(spec=jax.P()))
        released = _is_concrete(leaf) and leaf.committed and devices.current(devices.FITS)
        if not (released or _is_spread(leaf)) or not leaf.is_fully_addressable:
            return leaf
        if leaf.is_fully_replicated or transforming():
            return jax.device_put(np.asarray(leaf))
        mesh = getattr(leaf.sharding, "mesh", None)
        if mesh is None or AxisType.Explicit not in mesh.axis_types:
            return leaf
        return jax.device_put(
            leaf, NamedSharding(Mesh(mesh.devices, mesh.axis_names), leaf.sharding.spec)
        )

    return jax.tree.map(convert, tree)


def moved(leaves: list[Any]) -> list[Any]:
    """JAX arrays on the call's device. A large NumPy array crosses once in a call.

    JAX remembers how it converted each array object, whichever float width was in force then, so
    it only ever gets a fresh view.
    """
    found, known = list(leaves), None if transforming() else _moved.get()
    home, places = None if known is None else _home.get(), []
    for place, leaf in enumerate(leaves):
        if known and id(leaf) in known:
            found[place] = known[id(leaf)][0]
        elif not isinstance(leaf, jax.Array) or (home is not None and leaf.device != home):
            places.append(place)
    arrays = [
        leaves[p] if isinstance(leaves[p], jax.Array) else np.asarray(leaves[p]).view()
        for p in places
    ]
    for place, array in zip(places, jax.device_put(arrays, home) if arrays else (), strict=True):
        found[place], leaf = array, leaves[place]
        if known is not None and type(leaf) is np.ndarray and leaf.size >= _WORTH_REMEMBERING:
            known[id(leaf)] = array, weakref.ref(leaf, functools.partial(known.pop, id(leaf)))
    return found


def gathered(tree: T) -> T:
    """Results with none on a mesh of ours, which the caller's own would refuse."""
    return jax.tree.map(
        lambda a: np.asarray(a) if _is_spread(a) and a.is_fully_addressable else a, tree
    )
