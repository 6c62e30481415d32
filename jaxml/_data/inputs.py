"""Checks the user's data, and turns it into the arrays that solvers take."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._data.designs import Design
from jaxml._data.folds import Folds
from jaxml._input import tables
from jaxml._input.checks import is_traced, require
from jaxml._input.columns import header
from jaxml._input.domains import FLAG, as_array
from jaxml._input.frames import Columns, Frame, is_raw
from jaxml._input.indexes import RowLabels, require_one_order
from jaxml._input.labels import (
    Categories,
    categories_of,
    in_order,
    positions,
    require_one_spelling,
    require_own_order,
)
from jaxml._input.separators import require_split
from jaxml._input.unboxing import comparable, sort_of
from jaxml._math.arrays import namespace
from jaxml._programs import jit
from jaxml._runtime.devices import Layout
from jaxml._runtime.failures import differentiable_where, nan_if_invalid
from jaxml._runtime.precision import Precision
from jaxml._runtime.rounding import REFUSES, WIDENS, is_out_of_range, level_to_spread
from jaxml._runtime.snapshots import Snapshot, snapshot
from jaxml._runtime.trees import host, is_float

T = TypeVar("T")

# The dtype and the last axis of `jax.random.PRNGKey`, whose bits are not numbers.
_RAW_KEYS = np.dtype("uint32"), (2,)


@jit
def _all_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


def read_tree(name: str, value: Any, read: Any = tables.numbers) -> Any:
    """Reads an array, or a tuple or dict of them. A list is an array of rows."""

    def leaf(path: Any, node: Any) -> Any:
        array = read(name + jax.tree_util.keystr(path), node)
        if array.ndim == 0:
            raise ValueError(f"{name} must have one entry per row, but it is {node!r}.")
        return array

    return jax.tree.map_with_path(leaf, value, is_leaf=tables.is_array)


def read_features(x: Any, name: str = "x") -> Any:
    """`read_tree`, unless `x` holds more than complete numbers. Then it waits for a model."""
    if isinstance(x, Design):
        return x
    return Frame(x) if is_raw(x) else read_tree(name, x)


def count_rows(features: Any) -> int:
    """The rows in a result of `read_features`."""
    if isinstance(features, Design):
        return features.shape[0]
    if not jax.tree.leaves(features):
        raise ValueError("x holds no arrays.")
    return len(jax.tree.leaves(features)[0])


def column(name: str, array: Any) -> Any:
    """A vector, given one or a one-column matrix."""
    if not hasattr(array, "shape") or array.shape[1:] not in ((), (1,)) or not array.shape:
        found = jax.tree.map(np.shape, array)
        raise ValueError(f"{name} must be a single column, but it has shape {found}.")
    return array if array.ndim == 1 else array.reshape(-1)


def numbered(name: str, labels: Any, n: int, categories: Categories | None = None) -> Any:
    """One label per row, of any type, as integers from 0.

    `categories` are those of labels that have already become an array.
    """
    categories = categories or categories_of(name, labels)
    labels = column(name, host(tables.read(name, labels)))
    if len(labels) != n:
        raise ValueError(f"{name} has {len(labels)} rows but there are {n}.")
    if is_traced(labels):
        return jnp.unique(labels, return_inverse=True, size=n)[1]
    require(labels == labels, name, labels, "have no missing values")
    if labels.dtype.kind == "i" and labels.min() >= 0 and labels.max() < n:
        return np.cumsum(np.bincount(labels) > 0, dtype=np.int32)[labels] - 1  # No need to sort.
    found, codes = np.unique(labels, return_inverse=True)
    if found.dtype.kind == "U":
        require_one_spelling(name, found.tolist(), [categories])
    return codes.astype(np.int32)


class Inputs:
    """One call's data while models read it. Each conversion is done once for the whole grid.

    `x` comes from `read_features`, and `source` is what the user gave for it.

    Attributes:
        columns: The names of the columns of `x`, if it has any. `targets` has those of `y`, and
            `offset_columns` those of the offset.
        categories: Those of `y`.
        indexes: The pandas indexes of the arguments, by name.
        weight: The rows' weights, with 0 for unlabelled rows.
        all_weight: The weights of labelled and unlabelled rows.
        labelled: Which rows have a real `y`, or None if all do.
        lasting: Whether fits outlive the call, and so need snapshots of the user's functions.
        training: If models are being bound for one fold, its training rows.
        key: The call's random key, if it has one, and `groups` its rows' groups.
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
        labelled: Any = None,
        source: Any = None,
    ) -> None:
        self.precision, self.columns = precision, columns
        self.targets, self.categories = tables.column_names(y, "y"), categories_of("y", y)
        self.offset_columns = header("offset", offset)
        self.indexes: dict[str, RowLabels] = {}
        self.lasting = True
        self.valid: Any = True
        self.n, self._features, self._source = count_rows(x), x, source
        self.key: Any = None
        self.groups: Any = None
        self.training: Any = None
        self.labelled = None
        if isinstance(y, tuple) and len(y) != self.n and all(map(tables.is_array, y)):
            y = tuple(tables.read("y", part) for part in y)  # Such as times and events, in lists.
        if labelled is not None:
            flags = self._aligned(
                "labelled", column("labelled", tables.numbers("labelled", labelled))
            )
            self.require(FLAG.contains(flags), "labelled", flags, FLAG.rule)
            self.labelled = host(flags) == 1
            self.require(self.labelled.any(), "labelled", False, "be true for some row")
            y = tables.filled(y, self.labelled)
        y = read_tree("y", y, tables.read)
        if getattr(x, "shape", ())[1:] == (0,):
            require_split(self.targets, y, weighted=weight is not None)
        self.raw_y = self._aligned("y", y)
        self.offset_is_scalar = (
            offset is not None
            and not isinstance(offset, dict)
            and getattr(offset, "ndim", 1 - np.isscalar(offset)) == 0
        )
        if self.offset_is_scalar:
            offset = host(tables.numbers("offset", offset)) * np.ones(self.n, np.float32)
        self._raw_offset = read_tree("offset", offset)
        self.offset = self._checked("offset", self.floats(self._raw_offset))
        self.weight: Any = np.ones(self.n, precision.dtype)
        if weight is not None:
            weight = self.floats(column("weight", host(tables.numbers("weight", weight))))
            self.weight = self._checked("weight", weight)
            self.require(self.weight >= 0, "weight", self.weight, "not be negative")
            total = self.weight.sum()
            self.require(total > 0, "weight's sum", total, "be positive")
        self.all_weight = self.weight
        if self.labelled is not None:
            self.weight = namespace(self.weight, self.labelled).where(self.labelled, self.weight, 0)
        self._codes: dict[tuple[Any, ...], Any] = {}
        self._shared: dict[Hashable, Any] = {}
        self.layout: Layout | None = None

    def needs_float64(self) -> bool:
        """Whether float32 would lose the digits of `y`, of the offset, or of a part of `x`."""
        targets = jax.tree.leaves((self.raw_y, self._raw_offset))
        if any(is_out_of_range(a) or (is_traced(a) and a.dtype == np.float64) for a in targets):
            return True
        parts = (a for a in jax.tree.leaves(self._features) if is_float(a))
        ratios = self._level_to_spread("y"), self._level_to_spread("offset")
        return max(*ratios, *map(level_to_spread, parts)) >= WIDENS

    def require_digits(self, name: Literal["y", "offset"]) -> None:
        """Raises if a call that had to stay in float32 would round an argument's spread away."""
        if self.precision.dtype == np.float32 and (ratio := self._level_to_spread(name)) > REFUSES:
            raise ValueError(
                f"{name} has values {ratio:.0e} times as large as their spread, which float32 "
                "would round away, and this call cannot use float64. Subtract a typical value "
                f"from {name} or, inside jit, grad or vmap, turn on jax_enable_x64."
            )

    def _level_to_spread(self, name: Literal["y", "offset"]) -> float:
        """An offset is in the units of the link, where a spread below 1 is no concern."""
        y, offset = self.raw_y, self._raw_offset
        values, less, floor = (y, offset, 0) if name == "y" else (offset, None, 1)
        ratios = (level_to_spread(a, self.weight, less, floor) for a in jax.tree.leaves(values))
        return max(ratios, default=0.0)

    def spread(self, mesh: Any) -> None:
        """Joins all processes' rows, padded with rows of weight 0 so that they divide evenly."""
        layout = self.layout = Layout.of(mesh, self.n)
        if layout.moves_features:
            if isinstance(self._features, Frame):
                raise ValueError(
                    "Rows that are spread over devices or processes, by mesh= or jax.set_mesh, "
                    "must be dense numbers with no gaps. Encode and fill x first, or spread the "
                    "fits over one process's devices."
                )
            self.x = self._given_x = self._features = layout.features(self.x)
            self._source = None
        self.n = len(layout.real)
        columns = self.raw_y, self.offset, self.labelled, (self.weight, self.all_weight)
        self.raw_y, self.offset, self.labelled, weights = layout.gathered(columns)
        self._raw_offset = self.offset
        self.weight, self.all_weight = (weight * layout.real for weight in weights)

    @contextlib.contextmanager
    def within(self, rows: Any) -> Iterator[None]:
        """Lets the models that are bound meanwhile learn from these rows alone."""
        before = self.training, self._shared
        self.training, self._shared = rows, {}
        try:
            yield
        finally:
            self.training, self._shared = before

    @property
    def training_weight(self) -> Any:
        """`weight`, with 0 outside the rows that models may learn from."""
        if self.training is None:
            return self.weight
        return namespace(self.training, self.weight).where(self.training, self.weight, 0)

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Makes something once, for all the candidates that are bound to the same training rows."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def is_finite(self, array: Any) -> bool:
        """False if a concrete array holds NaN or an infinity. A traced one is recorded."""
        finite = _all_finite(array) if isinstance(array, jax.Array) else np.isfinite(array).all()
        if is_traced(finite):
            self.valid = self.valid & finite
        return is_traced(finite) or bool(finite)

    def without_influence_at_zero(self) -> None:
        """Makes the derivative in a weight of 0 NaN, for a caller that never evaluates that row."""
        if is_traced(self.weight):
            self.weight = differentiable_where(self.weight > 0, self.weight)

    @property
    def real_n(self) -> int:
        """The number of rows, without any padding."""
        return self.n if self.layout is None else int(self.layout.real.sum())

    def padded(self, folds: Folds) -> Folds:
        """Folds of the real rows, as folds of all `n`."""
        if self.layout is None:
            return folds
        fills = (folds.ids, -1), (folds.train, False), (folds.groups, 0), (folds.available, False)
        ids, train, groups, available = (
            a if a is None else self.layout.padded(a, fill) for a, fill in fills
        )
        return Folds(ids, folds.k, train, groups, available=available)

    def require(self, ok: Any, name: str, values: Any, rule: str) -> None:
        """Raises if a concrete `ok` is false anywhere, and records a traced one."""
        require(ok, name, values, rule)
        if is_traced(ok):
            self.valid = self.valid & jnp.all(ok)

    def require_in_order(self, **options: Any) -> None:
        """Raises if a model's option has the index of the data in another order."""
        require_one_order(**self.indexes, **options)

    def require_of_y(self, ok: Any, y: Any, rule: str) -> None:
        """Like `require`, for the targets of the rows that have weight."""
        ignored = (self.weight == 0).reshape((-1,) + (1,) * (y.ndim - 1))
        self.require(ok | ignored, "y", y, rule)

    def deliver(self, tree: Any, valid: Any = True) -> Any:
        """Results in the user's kind of array, and NaN if anything traced was not valid."""
        return self.precision.deliver(nan_if_invalid(self.valid & valid, tree))

    def floats(self, tree: Any) -> Any:
        """Every leaf as floats of the call's width."""
        dtype = self.precision.dtype
        if type(tree) is np.ndarray and tree.dtype == dtype:
            return tree
        return self.precision.cast(
            jax.tree.map(lambda a: a if is_float(a) else a.astype(dtype), tree)
        )

    def numbers_of(self, part: T) -> T:
        """A family or a penalty with its fields as arrays of floats of the call's width."""
        return self.floats(jax.tree.map(lambda leaf: host(as_array(leaf)), part))

    @functools.cached_property
    def frame(self) -> Frame:
        """The features as the steps and the encoding of a built-in model take them."""
        x = self._features
        if isinstance(x, Frame):
            return x
        if not hasattr(x, "shape") or x.ndim > 2:
            found = jax.tree.map(np.shape, x)
            raise ValueError(f"x must have shape (rows, columns), but it has shape {found}.")
        numbers = Columns(x[:, None] if x.ndim == 1 else x, {})
        return Frame(
            x if self.columns is None or self._source is None else self._source,
            self.columns,
            numbers,
        )

    @functools.cached_property
    def design(self) -> Design | None:
        """`x`, if it is one already."""
        return self.precision.cast(self._features) if isinstance(self._features, Design) else None

    @property
    def has_labels(self) -> bool:
        """Whether some column of `x` holds anything but numbers."""
        x = self._features
        return isinstance(x, Frame) and not x.is_sparse and bool(x.columns.labels)

    @functools.cached_property
    def _given_x(self) -> Any:
        x = self._features
        return self._checked("x", tables.numbers("x", x.source) if isinstance(x, Frame) else x)

    @functools.cached_property
    def x(self) -> Any:
        """The features as a user's function takes them."""
        return self._widened("x", self._given_x)

    @functools.cached_property
    def matrix(self) -> Any:
        """`x` as an `(n, d)` array of floats. A vector is one column."""
        x = self._given_x
        return self.floats(x.reshape(len(x), self.frame.width))

    def snapshot(self, function: Any, *args: Any) -> Snapshot:
        """The traces of a user's function that the fits of this call need."""
        return snapshot(function, *args) if self.lasting else ()

    @functools.cached_property
    def y(self) -> Any:
        """The targets as finite numbers."""
        y = jax.tree.map(lambda y: tables.numbers("y", y), self._given_y)
        self.require_digits("y")
        return self._widened("y", self._checked("y", y))

    @functools.cached_property
    def labels(self) -> Any:
        """The targets as one column of class labels."""
        if len(self.targets or ()) > 1:
            raise ValueError(
                f"y must be a single column of labels, but it has columns {self.targets!r:.99}. "
                "Pass the labels as they are, not encoded."
            )
        labels = column("y", self._given_y)
        labels = labels if is_traced(labels) else comparable(np.asarray(labels))
        if is_float(labels):
            self.require(namespace(labels).isfinite(labels), "y", labels, "be finite")
        elif labels.dtype.kind in "Mm":
            self.require(labels == labels, "y", labels, "have no missing values")
        return labels

    @functools.cached_property
    def classes(self) -> tuple[Any, ...] | None:
        """The labels of the rows that have weight, in order, or None if `y` is traced."""
        if is_traced(self.labels):
            return None
        counted = self.labels if is_traced(self.weight) else self.labels[self.weight > 0]
        found = np.unique(counted).tolist()
        return tuple(in_order(found, [self.categories]) if self.categories.ordered else found)

    def codes(self, classes: tuple[Any, ...]) -> Any:
        """Each label's position among `classes`, which must be in the labels' own order."""
        if classes not in self._codes:
            xp = namespace(self.labels)
            known = comparable(classes)
            if sort_of(known) != sort_of(self.labels):
                raise ValueError(f"y holds {self.labels.dtype}, but the classes are {classes}.")
            require_own_order(classes, self.categories)
            codes = positions(self.labels, known, xp)
            listed = xp.asarray(known)[codes] == self.labels
            self.require_of_y(listed, self.labels, f"be one of {classes}")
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

    def _widened(self, name: str, tree: Any) -> Any:
        """Integers as the widest signed ones that JAX has here, where arithmetic wraps least."""
        wide = jax.dtypes.canonicalize_dtype(np.int64)

        def widen(leaf: Any) -> Any:
            if leaf.dtype == wide or not jnp.issubdtype(leaf.dtype, jnp.integer):
                return leaf
            if isinstance(leaf, jax.Array) and (leaf.dtype, leaf.shape[1:][-1:]) == _RAW_KEYS:
                return leaf
            held = host(leaf).astype(wide)
            if leaf.dtype.kind == "u" and leaf.dtype.itemsize >= wide.itemsize:
                if not is_traced(held) and (held < 0).any():
                    return leaf
                self.require(held >= 0, name, held, f"fit in {wide}")
            return held

        return jax.tree.map(widen, tree)

    def _checked(self, name: str, tree: Any) -> Any:
        tree = self.precision.cast(self._aligned(name, tree))
        for path, leaf in jax.tree.leaves_with_path(tree):
            if is_float(leaf):
                if not self.is_finite(leaf):
                    leaf = host(leaf)
                    require(np.isfinite(leaf), name + jax.tree_util.keystr(path), leaf, "be finite")
            elif isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu":
                held = leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))
                self.require(held == leaf, name, leaf, f"fit in {held.dtype}, or be floats")
        return tree
