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

from jaxml._programs import transforming

FITS, ROWS = "fits", "rows"

# `jit` keys its programs on this, so compiled code may depend on it.
_mesh = jax.make_user_context(None)


def current(axis: str | None = None) -> Mesh | None:
    """The call's mesh, if it has one and it spreads `axis`."""
    mesh = _mesh.value
    return mesh if mesh is not None and axis in (None, *mesh.axis_names) else None


def row_shards() -> int:
    """Over how many devices the rows are split."""
    return getattr(current(ROWS), "size", 1)


@contextlib.contextmanager
def using(mesh: Mesh | None, default_axis: str) -> Iterator[None]:
    """Makes the user's mesh current, as one with a single axis, `FITS` or `ROWS`."""
    if mesh is None:
        yield
        return
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, but it is {mesh!r:.60}.")
    if transforming():
        raise ValueError(
            "mesh cannot be used inside jit, grad or vmap. Shard the outer call instead."
        )
    named = {FITS, ROWS} & {name for name, size in mesh.shape.items() if size > 1}
    if len(named) > 1:
        raise ValueError(f"mesh can spread either {FITS!r} or {ROWS!r}, but it has both axes.")
    devices = sorted(mesh.devices.flat, key=lambda device: device.process_index)
    if len(devices) != len(mesh.local_devices) * (
        jax.process_count() if mesh.is_multi_process else 1
    ):
        raise ValueError("mesh must hold the same number of devices from every process.")
    with _mesh(Mesh(np.array(devices), (named.pop() if named else default_axis,))):
        yield


@contextlib.contextmanager
def on_one_device() -> Iterator[None]:
    """For code that is already inside one device's share of the work."""
    with _mesh(None):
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
        step = len(mesh.local_devices) if ROWS in mesh.axis_names else 1
        share = int(-(-counts.max() // step) * step)
        return Layout(mesh, share, (np.arange(share) < counts[:, None]).ravel())

    def padded(self, values: np.ndarray, fill: Any) -> np.ndarray:
        """Values for all real rows, on the last axis, with `fill` in the padding."""
        result = np.full((*values.shape[:-1], len(self.real)), fill, values.dtype)
        result[..., self.real] = values
        return result

    def gathered(self, tree: Any) -> Any:
        """This process's rows joined with the others'. Padding repeats a real row."""
        own = jax.tree.map(lambda leaf: self._rows(np.asarray(leaf), 0, self.share), tree)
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

        def split(leaf: np.ndarray) -> jax.Array:
            def piece(index: Any) -> np.ndarray:
                begin = (index[0].start or 0) % self.share
                return self._rows(leaf, begin, begin + len(self.real) // self.mesh.size)

            sharding = NamedSharding(self.mesh, PartitionSpec(ROWS))
            return jax.make_array_from_callback((len(self.real), *leaf.shape[1:]), sharding, piece)

        return jax.tree.map(lambda leaf: split(np.asarray(leaf)), tree)

    @staticmethod
    def _rows(leaf: np.ndarray, begin: int, end: int) -> np.ndarray:
        return (
            leaf[begin:end]
            if end <= len(leaf)
            else leaf.take(np.arange(begin, end), 0, mode="clip")
        )
