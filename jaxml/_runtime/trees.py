"""Frozen pytrees, and array helpers that stay in NumPy until something is traced."""

import dataclasses
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxml._input.checks import is_traced
from jaxml._math.arrays import compiling, namespace, padded_range

T = TypeVar("T")


def static(**options: Any) -> Any:
    """Marks a field of a `frozen` class as structure, not data."""
    return dataclasses.field(metadata={"static": True}, **options)


class _Imported(NamedTuple):
    """Pickles as whatever has this name."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


def _pickled_fields(instance: Any) -> dict[str, Any]:
    """Functions such as `jax.nn.relu` are objects that pickle only by their names."""

    def portable(value: Any) -> Any:
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(portable, value))
        module, name = (getattr(value, key, "") for key in ("__module__", "__name__"))
        named = callable(value) and getattr(sys.modules.get(module), name, None) is value
        return _Imported(f"{module}:{name}") if named and not inspect.isfunction(value) else value

    return {field: portable(value) for field, value in vars(instance).items()}


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def frozen(cls: type[T]) -> type[T]:
    """Makes a class an immutable dataclass and a pytree. A result keeps its own `__repr__`."""
    # JAX finds two dataclasses equal if their fields are, whatever their types, so `jit` could run
    # one's program for the other. A static field that names the class tells them apart.
    cls.__annotations__ = {**inspect.get_annotations(cls), "node_type": str}
    name = f"{cls.__module__}.{cls.__qualname__}"
    cls.node_type = static(default=name, kw_only=True, repr=False)  # type: ignore[attr-defined]
    cls.__getstate__, cls.__copy__ = _pickled_fields, lambda self: self  # type: ignore[assignment, attr-defined]
    tabular = hasattr(cls, "_repr_html_")
    made = dataclasses.dataclass(frozen=True, eq=False, repr=not tabular)(cls)
    return jax.tree_util.register_dataclass(made)


def recast(instance: Any, subclass: type[T], **fields: Any) -> T:
    """A `frozen` instance as one of a subclass, with further or other fields."""
    current = {name: value for name, value in vars(instance).items() if name != "node_type"}
    return subclass(**current | fields)


class Identical:
    """Holds any object as a key or as structure. It is equal only where that object is the same."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identical) and self.value is other.value


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Opaque:
    """Carries a user's values, even arrays and lists, through JAX's transformations untouched."""

    items: tuple[Any, ...]

    def __hash__(self) -> int:
        return len(self.items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and identical(self.items, other.items)


def host(tree: T) -> T:
    """Turns concrete JAX arrays into NumPy ones, and leaves tracers and keys alone."""

    def fetch(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or is_traced(leaf) or not is_plain(leaf):
            return leaf
        if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            return multihost_utils.process_allgather(leaf, tiled=True)
        # Unlike the conversion, this wait lets an interrupt through.
        return np.asarray(leaf.block_until_ready())

    return tree if type(tree) is np.ndarray else jax.tree.map(fetch, tree)


def take(tree: T, index: Any) -> T:
    """Indexes every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def transposed(tree: T) -> T:
    """Swaps the first two axes of every leaf."""
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), tree)


def select(condition: Any, yes: T, no: T) -> T:
    """Chooses between two pytrees by a scalar condition."""
    if not is_traced(condition) and not compiling():
        return yes if condition else no
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def stack(trees: Sequence[T], axis: int = 0) -> T:
    """Stacks matching pytrees along a new axis."""
    return jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves, axis), *trees)


def is_float(leaf: Any) -> bool:
    """Whether a leaf is a floating-point array."""
    return hasattr(leaf, "dtype") and _is_float(leaf.dtype)


@functools.cache
def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def signature(tree: Any) -> Any:
    """Equal for two pytrees exactly when they can be stacked."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


@frozen
class Batch(Generic[T]):
    """Several pytrees of one structure. An array that they all share is stored once."""

    stacked: T
    size: int = static()

    @staticmethod
    def of(members: Sequence[T]) -> "Batch[T]":
        """Gathers members that have one `signature`."""

        def gather(first: Any, *rest: Any) -> Any:
            if not rest or (first.size > 1024 and all(identical(first, leaf) for leaf in rest)):
                return first[None]
            return namespace(first, rest).stack([first, *rest])

        return Batch(jax.tree.map(gather, *members), len(members))

    def __getitem__(self, index: Any) -> T:
        if is_traced(index):
            return jax.tree.map(functools.partial(_member, index), self.stacked)
        return jax.tree.map(lambda a: a[0 if len(a) == 1 else index], self.stacked)

    def compact(self) -> "Batch[T]":
        """With small arrays stored once too. Taking each member's own is a kernel to compile."""

        def once(leaf: Any) -> Any:
            return leaf[:1] if isinstance(leaf, np.ndarray) and (leaf == leaf[:1]).all() else leaf

        return Batch(jax.tree.map(once, self.stacked), self.size)

    def padded(self) -> "Batch[T]":
        """With the last member repeated, until the batch fills its `room_for`."""
        index = padded_range(self.size, room_for(self.size))
        stacked = jax.tree.map(lambda a: a if len(a) in (1, len(index)) else a[index], self.stacked)
        return Batch(stacked, len(index))

    @property
    def indices(self) -> np.ndarray:
        """Each member's position, to loop over."""
        return np.arange(self.size, dtype=np.int32)

    def map(self, function: Callable[[T], Any]) -> Any:
        """Applies a function to every member, vectorised."""
        return jax.vmap(lambda index: function(self[index]))(jnp.arange(self.size))


def room_for(count: int) -> int:
    """A size of batch, so that a grid that grows seldom compiles again. Round ones fill theirs."""
    return count if count <= 2 else count + -count % (5 << ((count - 1) // 25).bit_length())


def _member(index: jax.Array, leaf: Any) -> Any:
    """Indexing would take several times as long to trace."""
    if len(leaf) == 1:
        return jax.lax.squeeze(leaf, [0]) if is_traced(leaf) else leaf[0]
    return jax.lax.dynamic_index_in_dim(leaf, index, 0, False, allow_negative_indices=False)


def identical(a: Any, b: Any) -> bool:
    """Whether two pytrees are known to hold the same values, in the same dtypes.

    NaN equals NaN. A tracer or a random key equals only itself.
    """

    def same(p: Any, q: Any) -> bool:
        if p is q:
            return True
        p, q = host((p, q))
        if isinstance(p, jax.Array) or isinstance(q, jax.Array):
            return False
        p, q = np.asarray(p), np.asarray(q)
        if (p.dtype, p.shape) != (q.dtype, q.shape):
            return False
        if p.__array_interface__ == q.__array_interface__:  # Views of the same memory.
            return True
        return np.array_equal(p, q) if p.dtype == object else p.tobytes() == q.tobytes()

    (ours, structure), (theirs, other) = map(jax.tree.flatten, (a, b))
    return (structure,) == (other,) and all(map(same, ours, theirs))


def agree(a: Any, b: Any, tolerance: float) -> jax.Array:
    """Whether two pytrees' arrays differ by at most this share of each one's largest number."""

    def close(p: Any, q: Any) -> jax.Array:
        p, q = (jnp.asarray(leaf, jnp.result_type(float, p, q)) for leaf in (p, q))
        scale = jnp.max(jnp.abs(p), where=jnp.isfinite(p), initial=0)
        return jnp.allclose(p, q, 0, tolerance * scale, equal_nan=True)

    ours, theirs = (filter(is_plain, jax.tree.leaves(tree)) for tree in (a, b))
    return jnp.array([*map(close, ours, theirs), True]).all()


def is_plain(leaf: Any) -> bool:
    """Whether an array has a NumPy dtype, as a random key does not."""
    return not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended)
