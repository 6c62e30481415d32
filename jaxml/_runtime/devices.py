"""Spreads a call's fits, or its rows, over the devices and processes of a mesh.

Only the features are ever split. Everything with one value per row is small beside them, and each
process holds all of it, so checks, classes and folds work as they do on one device.
"""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxml._input.checks import is_traced
from jaxml._math.arrays import namespace
from jaxml._programs import transforming

FITS, ROWS = "fits", "rows"

# `jit` keys its programs on this, so compiled code may depend on it.
_mesh = jax.make_user_context(None)


def current(axis: str | None = None) -> Mesh | None:
    """The call's mesh, if it has one and it spreads `axis`."""
    mesh = _mesh.value
    return mesh if mesh is not None and axis in (None, *mesh.axis_names) else None


def count(axis: str) -> int:
    """Over how many devices the fits, or the rows, are spread."""
    mesh = current(axis)
    return 1 if mesh is None else mesh.shape[axis]


def row_shards() -> int:
    """Over how many devices the rows are split."""
    return count(ROWS)


def _implied(x: Any) -> Mesh | None:
    """The mesh over which the rows of `x` already lie, or else one that `jax.set_mesh` names."""
    for leaf in jax.tree.leaves(x) if isinstance(x, jax.Array | tuple | dict) else ():
        if isinstance(leaf, jax.Array) and not is_traced(leaf) and not leaf.is_fully_replicated:
            if not leaf.is_fully_addressable:
                raise ValueError(
                    "x is spread over several processes. Pass each one's own rows, and mesh=."
                )
            own = getattr(leaf.sharding, "mesh", None)
            if own is not None and FITS in own.axis_names:
                return own
            return Mesh(np.array(sorted(leaf.devices(), key=lambda d: d.id)), (ROWS,))
    ambient = None if transforming() else jax.sharding.get_mesh()
    return ambient if ambient is not None and {FITS, ROWS} & set(ambient.axis_names) else None


@contextlib.contextmanager
def using(mesh: Mesh | None, default_axis: str, x: Any) -> Iterator[None]:
    """Makes the user's mesh current, as one whose axes are `FITS`, `ROWS` or both."""
    if mesh is None and (mesh := _implied(x)) is None:
        yield
        return
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, but it is a {type(mesh).__name__}.")
    named = [name for name in (FITS, ROWS) if mesh.shape.get(name, 1) > 1]
    if mesh.is_multi_process and (len(named) > 1 or transforming()):
        raise ValueError(
            f"A mesh of several processes spreads either {FITS!r} or {ROWS!r}, and cannot be used "
            "inside jit, grad or vmap."
        )
    processes = jax.process_count() if mesh.is_multi_process else 1
    if mesh.size != len(mesh.local_devices) * processes:
        raise ValueError("mesh must hold the same number of devices from every process.")
    devices = np.array(sorted(mesh.devices.flat, key=lambda device: device.process_index))
    if transforming() and not (ambient := jax.sharding.get_abstract_mesh()).empty:
        # No other mesh may be traced inside that one, so the fits take all its axes.
        if ambient.size != mesh.size:
            raise ValueError("Inside jit, mesh must have the devices of jax.set_mesh.")
        named = [FITS]
    elif len(named) > 1:
        devices = np.moveaxis(mesh.devices, mesh.axis_names.index(ROWS), -1)
        devices = devices.reshape(-1, mesh.shape[ROWS])
    with _mesh(Mesh(devices, tuple(named or [default_axis]))):
        yield


@contextlib.contextmanager
def within_fits() -> Iterator[None]:
    """For code that is already inside one share of the fits, whose rows may still be split."""
    mesh = current(ROWS)
    with _mesh(mesh and Mesh(mesh.devices[0], (ROWS,))):
        yield


def shares() -> list[Mesh]:
    """The devices of each share of the fits, as a mesh for its rows."""
    return [Mesh(np.ravel(own), (ROWS,)) for own in _mesh.value.devices]


@contextlib.contextmanager
def alone(share: Mesh) -> Iterator[None]:
    """Makes one of the `shares` the call's mesh."""
    with _mesh(share), jax.default_device(share.devices[0]):
        yield


def _from_every_process(value: Any) -> list[Any]:
    payload = np.frombuffer(pickle.dumps(value), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(payload)))
    gathered = multihost_utils.process_allgather(np.pad(payload, (0, sizes.max() - len(payload))))
    return [pickle.loads(row[:size].tobytes()) for row, size in zip(gathered, sizes, strict=True)]


class Layout(NamedTuple):
    """Where the users' rows lie once each process's share is padded to one size.

    Attributes:
        share: That size.
        real: For each padded row, whether it is a real one.
    """

    mesh: Mesh
    share: int
    real: np.ndarray

    @staticmethod
    def of(mesh: Mesh, n: int) -> "Layout":
        """The layout for a process that holds `n` rows."""
        counts = np.array(_from_every_process(n) if mesh.is_multi_process else [n])
        step = mesh.local_mesh.shape.get(ROWS, 1)
        share = int(-(-counts.max() // step) * step)
        return Layout(mesh, share, (np.arange(share) < counts[:, None]).ravel())

    def padded(self, values: np.ndarray, fill: Any) -> np.ndarray:
        """Values for all real rows, on the last axis, with `fill` in the padding."""
        spread = values[..., np.maximum(self.real.cumsum() - 1, 0)]
        real = self.real.reshape(*[1] * (values.ndim - 1), -1)
        return namespace(values).where(real, spread, values.dtype.type(fill))

    def gathered(self, tree: Any) -> Any:
        """This process's rows joined with the others'. Padding repeats a real row."""
        own = jax.tree.map(
            lambda leaf: self._rows(leaf if is_traced(leaf) else np.asarray(leaf), 0, self.share),
            tree,
        )
        parts = _from_every_process(own) if self.mesh.is_multi_process else [own]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    @property
    def moves_features(self) -> bool:
        """Whether `features` is needed."""
        return ROWS in self.mesh.axis_names or self.mesh.is_multi_process

    def features(self, tree: Any) -> Any:
        """The features of all processes: split over the devices, or else whole on each."""
        if ROWS not in self.mesh.axis_names:
            return self.gathered(tree)

        sharding = NamedSharding(self.mesh, PartitionSpec(ROWS))

        def split(leaf: Any) -> jax.Array:
            if transforming():
                return jax.lax.with_sharding_constraint(self._rows(leaf, 0, self.share), sharding)
            if isinstance(leaf, jax.Array) and len(leaf) == len(self.real):
                return jax.device_put(leaf, sharding)
            leaf = np.asarray(leaf)

            def piece(index: Any) -> np.ndarray:
                begin = (index[0].start or 0) % self.share
                return self._rows(leaf, begin, begin + len(self.real) // self.mesh.shape[ROWS])

            return jax.make_array_from_callback((len(self.real), *leaf.shape[1:]), sharding, piece)

        return jax.tree.map(split, tree)

    @staticmethod
    def _rows(leaf: np.ndarray, begin: int, end: int) -> np.ndarray:
        if end <= len(leaf):
            return leaf[begin:end]
        return leaf[np.minimum(np.arange(begin, end), len(leaf) - 1)]
