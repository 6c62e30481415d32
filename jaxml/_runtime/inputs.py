"""Checks the user's data, and turns it into the arrays that solvers take."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._checks import is_traced, require
from jaxml._runtime import tables
from jaxml._runtime.precision import Precision
from jaxml._runtime.trees import frozen, is_float, namespace


@frozen
class Data:
    """Rows of a data set. Every leaf has the rows as its leading axis."""

    x: Any
    y: Any
    weight: Any
    offset: Any = None

    def weighted(self, weight: Any) -> "Data":
        """The same rows with other weights."""
        return dataclasses.replace(self, weight=weight)

    def rows(self, index: jax.Array, keep: Any = True) -> "Data":
        """The indexed rows, with weight 0 where `keep` is false."""
        taken = jax.tree.map(lambda leaf: leaf.at[index].get(mode="clip"), self)
        return taken.weighted(jnp.where(keep, taken.weight, 0))

    def masked(self) -> "Data":
        """Overwrites the rows of weight 0 with one that counts, so that they cannot overflow."""
        counts = self.weight > 0
        index = jnp.where(counts, jnp.arange(len(counts)), jnp.argmax(counts))
        return self.rows(index, counts)


def read_tree(name: str, value: Any, read: Any = tables.numbers) -> Any:
    """Reads an array, or a tuple or dict of them. A list is an array of rows."""

    def is_array(node: Any) -> bool:
        return isinstance(node, list) or (
            isinstance(node, tuple) and bool(node) and all(map(np.isscalar, jax.tree.leaves(node)))
        )

    def leaf(path: Any, node: Any) -> Any:
        array = read(name + jax.tree_util.keystr(path), node)
        if array.ndim == 0:
            raise ValueError(f"{name} must have one entry per row, but it is {node!r}.")
        return array

    return jax.tree.map_with_path(leaf, value, is_leaf=is_array)


def column(name: str, array: Any) -> Any:
    """A vector, given one or a one-column matrix."""
    if not hasattr(array, "shape") or array.shape[1:] not in ((), (1,)) or not array.shape:
        found = jax.tree.map(np.shape, array)
        raise ValueError(f"{name} must be a single column, but it has shape {found}.")
    return array.reshape(-1)


class Inputs:
    """One call's data while models read it. Each conversion is done once for the whole grid.

    Attributes:
        valid: False if a traced value broke a rule. Concrete values raise instead.
    """

    def __init__(
        self,
        precision: Precision,
        x: Any,
        y: Any = None,
        weight: Any = None,
        offset: Any = None,
        columns: tuple[Any, ...] | None = None,
    ) -> None:
        self.precision, self.columns = precision, columns
        self.valid: Any = True
        if not jax.tree.leaves(x):
            raise ValueError("x holds no arrays.")
        self.n = len(jax.tree.leaves(x)[0])
        self.x = self._checked("x", x)
        self.raw_y = self._aligned("y", read_tree("y", y, tables.read))
        self.offset = self._checked("offset", self.floats(read_tree("offset", offset)))
        self.weight = np.ones(self.n, precision.dtype)
        if weight is not None:
            weight = self.floats(column("weight", tables.numbers("weight", weight)))
            self.weight = self._checked("weight", weight)
            self.require(self.weight >= 0, "weight", self.weight, "not be negative")
            total = self.weight.sum()
            self.require(total > 0, "weight's sum", total, "be positive")
        self._codes: dict[tuple[Any, ...], Any] = {}

    def require(self, ok: Any, name: str, values: Any, rule: str) -> None:
        """Raises if a concrete `ok` is false anywhere, and records a traced one."""
        require(ok, name, values, rule)
        if is_traced(ok):
            self.valid = self.valid & jnp.all(ok)

    def require_of_y(self, ok: Any, y: Any, rule: str) -> None:
        """Like `require`, for the targets of the rows that have weight."""
        ignored = (self.weight == 0).reshape((-1,) + (1,) * (y.ndim - 1))
        self.require(ok | ignored, "y", y, rule)

    def floats(self, tree: Any) -> Any:
        """Every leaf as floats of the call's width."""
        dtype = self.precision.dtype
        return self.precision.cast(
            jax.tree.map(lambda a: a if is_float(a) else a.astype(dtype), tree)
        )

    @functools.cached_property
    def matrix(self) -> Any:
        """`x` as an `(n, d)` array of floats. A vector is one column."""
        if not hasattr(self.x, "shape") or self.x.ndim > 2:
            found = jax.tree.map(np.shape, self.x)
            raise ValueError(f"x must have shape (rows, columns), but it has shape {found}.")
        return self.floats(self.x[:, None] if self.x.ndim == 1 else self.x)

    @functools.cached_property
    def y(self) -> Any:
        """The targets as finite numbers."""
        return self._checked("y", jax.tree.map(lambda y: tables.numbers("y", y), self._given_y))

    @functools.cached_property
    def labels(self) -> Any:
        """The targets as one column of class labels."""
        labels = column("y", self._given_y)
        labels = labels if is_traced(labels) else np.asarray(labels)
        if is_float(labels):
            self.require(namespace(labels).isfinite(labels), "y", labels, "be finite")
        return labels

    @functools.cached_property
    def classes(self) -> tuple[Any, ...] | None:
        """The sorted labels of the rows that have weight, or None if `y` is traced."""
        if is_traced(self.labels):
            return None
        counted = self.labels if is_traced(self.weight) else self.labels[self.weight > 0]
        return tuple(np.unique(counted).tolist())

    def codes(self, classes: tuple[Any, ...]) -> Any:
        """Each label's position among the sorted `classes`."""
        if classes not in self._codes:
            xp = namespace(self.labels)
            known = xp.asarray(classes)
            if (known.dtype.kind == "U") != (self.labels.dtype.kind == "U"):
                raise ValueError(f"y holds {self.labels.dtype}, but the classes are {classes}.")
            codes = xp.minimum(xp.searchsorted(known, self.labels), len(classes) - 1)
            self.require_of_y(known[codes] == self.labels, self.labels, f"be one of {classes}")
            self._codes[classes] = codes.astype("int32")
        return self._codes[classes]

    @property
    def _given_y(self) -> Any:
        if self.raw_y is None:
            raise ValueError("y is missing, and this model needs targets.")
        return self.raw_y

    def _aligned(self, name: str, tree: Any) -> Any:
        for leaf in jax.tree.leaves(tree):
            if len(leaf) != self.n:
                raise ValueError(f"{name} has {len(leaf)} rows but x has {self.n}.")
        return tree

    def _checked(self, name: str, tree: Any) -> Any:
        tree = self.precision.cast(self._aligned(name, tree))
        for path, leaf in jax.tree.leaves_with_path(tree):
            if is_float(leaf):
                finite = jnp.isfinite(leaf) if isinstance(leaf, jax.Array) else np.isfinite(leaf)
                self.require(finite, name + jax.tree_util.keystr(path), leaf, "be finite")
            elif isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu":
                held = leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))
                self.require(held == leaf, name, leaf, f"fit in {held.dtype}, or be floats")
        return tree
