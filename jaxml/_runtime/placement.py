"""Where data lie. It follows JAX's own ways: a committed or sharded array, and `jax.set_mesh`."""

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
from jaxml._math import threads
from jaxml._math.arrays import on_cpu, on_host
from jaxml._programs import transforming
from jaxml._runtime import devices
from jaxml._runtime.trees import is_plain

T = TypeVar("T")

# Remembering a smaller array would take longer than moving it again.
_WORTH_REMEMBERING = 2**16
# Work is the numbers in the data, times the fits and this many more for reading and Hessians.
_OVERHEAD_IN_FITS = 30
# With this much, the host takes about as long as compiling the passes does.
_REPAYS_COMPILING = 1e10
# With less, it takes a tenth of that, so even data that are on an accelerator come to it.
_WORTH_A_DEVICE = 1e9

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


def viewed(tree: T) -> T:
    """With NumPy's views of the JAX arrays that lie on one CPU. Raw keys stay as they are."""

    def view(leaf: Any) -> Any:
        plain = _is_concrete(leaf) and is_plain(leaf) and leaf.dtype != np.uint32
        return np.asarray(leaf) if plain and not _is_spread(leaf) else leaf

    return jax.tree.map(view, tree) if on_cpu() and not transforming() else tree


def suits_host(data: Any, fits: int) -> bool:
    """Whether NumPy is the place for so many fits to some data, if their model can run there."""
    if transforming() or devices.current() is not None:
        return False
    if not threads.are_idle():  # A worker has no setting of JAX's, and only host work gets one.
        return True
    work = sum(leaf.size for leaf in jax.tree.leaves(data)) * (fits + _OVERHEAD_IN_FITS)
    return on_cpu() or work < (_REPAYS_COMPILING if on_host(data) else _WORTH_A_DEVICE)


def resident(tree: T, rows: int | None = None) -> T:
    """Arrays where every pass will find them. A mesh splits those that lead with so many `rows`."""
    leaves, structure = jax.tree.flatten(tree)
    leaves = moved(leaves)
    if (mesh := devices.current(devices.ROWS)) is not None:
        specs = (jax.P(devices.ROWS) if a.shape[:1] == (rows,) else jax.P() for a in leaves)
        leaves = jax.device_put(leaves, [NamedSharding(mesh, spec) for spec in specs])
    return jax.tree.unflatten(structure, leaves)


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
