"""One call's data, and their conversions into the arrays that models take."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._data.designs import Design
from jaxml._data.folds import Folds
from jaxml._input import tables
from jaxml._input.checks import is_traced, require
from jaxml._input.domains import as_array
from jaxml._input.frames import Columns, Frame
from jaxml._input.indexes import RowLabels, require_one_order
from jaxml._input.labels import (
    Categories,
    categories_of,
    distinct,
    in_order,
    positions,
    require_one_spelling,
    require_own_order,
    sampled,
)
from jaxml._input.unboxing import comparable, sort_of
from jaxml._math.arrays import Array, namespace
from jaxml._programs import jit
from jaxml._runtime.devices import Layout
from jaxml._runtime.failures import differentiable_where, nan_if_invalid
from jaxml._runtime.precision import Precision
from jaxml._runtime.rounding import REFUSES, WIDENS, is_out_of_range, level_to_spread
from jaxml._runtime.snapshots import Snapshot, snapshot
from jaxml._runtime.trees import host, is_float

T = TypeVar("T")
# For each series of labels in a tuple or dict `x`, its name and the level of each code.
SeriesLevels = tuple[tuple[str, tuple[Hashable, ...]], ...]

# The dtype and the last axis of `jax.random.PRNGKey`, whose bits are not numbers.
_RAW_KEYS = np.dtype("uint32"), (2,)


@jit
def _all_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


def column(name: str, array: Any) -> Array:
    """A vector, given one or a one-column matrix."""
    if not hasattr(array, "shape") or array.shape[1:] not in ((), (1,)) or not array.shape:
        shape = jax.tree.map(np.shape, array)
        raise ValueError(f"{name} must be a single column, but it has shape {shape}.")
    return array if array.ndim == 1 else array.reshape(-1)


def numbered(name: str, labels: Any, n: int, categories: Categories | None = None) -> Array:
    """One label per row, of any type, as integers from 0.

    `categories` are those of labels that have already become an array.
    """
    categories = categories or categories_of(name, labels)
    labels = column(name, host(tables.read(name, labels)))
    if len(labels) != n:
        raise ValueError(f"{name} has {len(labels)} rows but there are {n}.")
    if is_traced(labels):
        return jnp.unique(labels, return_inverse=True, size=n)[1]
    if labels.dtype.kind == "i" and labels.min() >= 0 and (last := labels.max()) < n:
        if len(np.unique(sampled(labels))) > last:  # They are numbered already.
            return labels.astype(np.int32)
        return np.cumsum(np.bincount(labels) > 0, dtype=np.int32)[labels] - 1  # No need to sort.
    require(labels == labels, name, labels, "have no missing values")
    values, codes = np.unique(labels, return_inverse=True)
    if values.dtype.kind == "U":
        require_one_spelling(name, values.tolist(), [categories])
    return codes.astype(np.int32)


class Context(NamedTuple):
    """What a call knows beside its data. The first three only ever gain entries.

    Attributes:
        checks: The outcomes of checks on traced values, which cannot raise as concrete ones do.
        conversions: The forms of the data that some model has asked for.
        shared: What candidates have learnt from the `training` rows.
        training: If models are being bound for one fold, its training rows.
        key: The call's random key, if it has one, and `groups` its rows' groups.
        keep_fits: Whether fits outlive the call, and so need snapshots of the user's functions.
        new_rows: Whether a fit's model is bound to rows that need not be its own.
    """

    checks: list[jax.Array]
    conversions: dict[Hashable, Any]
    shared: dict[Hashable, Any]
    training: Array | None = None
    key: jax.Array | None = None
    groups: Array | None = None
    keep_fits: bool = True
    new_rows: bool = False


def _memoised(memo: dict[Hashable, T], key: Hashable, make: Callable[[], T]) -> T:
    if key not in memo:
        memo[key] = make()
    return memo[key]


def _conversion(method: Callable[["Inputs"], T]) -> T:
    """A property that is computed once for all of a call's candidates and folds."""

    def get(self: "Inputs") -> T:
        return _memoised(self.context.conversions, method.__name__, lambda: method(self))

    return cast(T, property(get))


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    """One call's data, from `read_inputs`, as models read them.

    Attributes:
        features: From `read_features`. `source` is what the user gave for them.
        weight: The rows' weights, with 0 for unlabelled rows.
        all_weight: The weights of labelled and unlabelled rows.
        targets: The names of the columns of `y`, if it has any. `columns` has those of `x`, and
            `offset_columns` those of the offset.
        categories: Those of `y`.
        labelled: Which rows have a real `y`, or None if all do.
        indexes: The pandas indexes of the arguments, by name.
        layout: Where the real rows lie, if they were padded for a mesh.
    """

    context: Context
    precision: Precision
    n: int
    features: Any
    weight: Array
    all_weight: Array
    targets: tuple[Hashable, ...] | None
    categories: Categories
    offset_columns: tuple[Hashable, ...] | None
    raw_y: Any = None
    raw_offset: Any = None
    offset: Any = None
    offset_is_scalar: bool = False
    labelled: Array | None = None
    source: object = None
    columns: tuple[Hashable, ...] | None = None
    indexes: dict[str, RowLabels] = dataclasses.field(default_factory=dict)
    layout: Layout | None = None
    levels: SeriesLevels = ()

    def using(self, **context: Any) -> "Inputs":
        """The same data, with other values for some fields of the context."""
        return dataclasses.replace(self, context=self.context._replace(**context))

    def within(self, rows: Array | None) -> "Inputs":
        """The same data, of which models may learn from these rows alone."""
        return self.using(training=rows, shared={})

    def isolated(self, **conversions: Any) -> "Inputs":
        """For an inner trace, whose tracers must not outlive it. It may be given another `x`."""
        known, shared = self.context.conversions | conversions, dict(self.context.shared)
        return self.using(checks=[], conversions=known, shared=shared)

    def with_x(self, x: Any) -> "Inputs":
        """The same call, in which a user's functions get these numbers for the features."""
        known = self.shared((id(x), "conversions"), lambda: self.context.conversions | {"x": x})
        return self.using(conversions=known)

    def with_classes(self, classes: tuple[Hashable, ...]) -> "Inputs":
        """The same data, with labels that have this order, as they had for an earlier fit."""
        return dataclasses.replace(self, categories=Categories(classes, ordered=True))

    def needs_float64(self) -> bool:
        """Whether float32 would lose the digits of `y`, of the offset, or of a part of `x`."""
        targets = jax.tree.leaves((self.raw_y, self.raw_offset))
        if any(is_out_of_range(a) or (is_traced(a) and a.dtype == np.float64) for a in targets):
            return True
        parts = (a for a in jax.tree.leaves(self.features) if is_float(a))
        ratios = self._level_to_spread("y"), self._level_to_spread("offset")
        if max(*ratios, *map(level_to_spread, parts)) >= WIDENS:
            return True
        # A part of the targets may have a level of its own, as timestamps beside zeros do.
        clusters = (
            level_to_spread(a, self.weight, share=1 / 8) for a in jax.tree.leaves(self.raw_y)
        )
        return max(clusters, default=0) >= REFUSES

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
        y, offset = self.raw_y, self.raw_offset
        values, less, floor = (y, offset, 0) if name == "y" else (offset, None, 1)
        ratios = (level_to_spread(a, self.weight, less, floor) for a in jax.tree.leaves(values))
        return max(ratios, default=0.0)

    @property
    def training_weight(self) -> Array:
        """`weight`, with 0 outside the rows that models may learn from."""
        if (rows := self.context.training) is None:
            return self.weight
        return namespace(rows, self.weight).where(rows, self.weight, 0)

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Makes something once, for all the candidates that are bound to the same training rows."""
        return _memoised(self.context.shared, key, make)

    @property
    def valid(self) -> jax.Array | bool:
        """False if a traced value broke a rule."""
        return functools.reduce(operator.and_, self.context.checks, True)

    def holds(self, ok: Array) -> bool:
        """False if a concrete `ok` is false anywhere. A traced one is left to `valid`."""
        if not is_traced(ok):
            return ok if isinstance(ok, bool) else bool(ok.all())
        self.context.checks.append(jnp.all(ok))
        return True

    def is_finite(self, array: Array) -> bool:
        """Whether it `holds` that an array has no NaN and no infinity."""
        on_device = isinstance(array, jax.Array)
        return self.holds(_all_finite(array) if on_device else np.isfinite(array))

    def without_influence_at_zero(self) -> "Inputs":
        """With a NaN derivative in each weight of 0, for a caller that never evaluates that row."""
        if not is_traced(self.weight):
            return self
        return dataclasses.replace(self, weight=differentiable_where(self.weight > 0, self.weight))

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

    def require(self, ok: Array, name: str, values: object, rule: str) -> None:
        """Raises unless `ok` `holds`."""
        if not self.holds(ok):
            require(ok, name, values, rule)

    def require_in_order(self, **options: Any) -> None:
        """Raises if a model's option has the index of the data in another order."""
        require_one_order(**self.indexes, **options)

    def require_of_y(self, ok: Array, y: Array, rule: str) -> None:
        """Like `require`, for the targets of the rows that have weight."""
        if not is_traced(ok) and ok.all():
            return
        ignored = (self.weight == 0).reshape((-1,) + (1,) * (y.ndim - 1))
        self.require(ok | ignored, "y", y, rule)

    def deliver(self, tree: T, valid: Array | bool = True) -> T:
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

    @_conversion
    def frame(self) -> Frame:
        """The features as the steps and the encoding of a built-in model take them."""
        x = self.features
        if isinstance(x, Frame):
            return x
        if not hasattr(x, "shape") or x.ndim > 2:
            shape = jax.tree.map(np.shape, x)
            raise ValueError(f"x must have shape (rows, columns), but it has shape {shape}.")
        numbers = Columns(x[:, None] if x.ndim == 1 else x, {})
        named = self.columns is not None and self.source is not None
        return Frame(self.source if named else x, self.columns, numbers)

    @_conversion
    def design(self) -> Design | None:
        """`x`, if it is one already."""
        return self.precision.cast(self.features) if isinstance(self.features, Design) else None

    @property
    def has_labels(self) -> bool:
        """Whether some column of `x` holds anything but numbers."""
        x = self.features
        return isinstance(x, Frame) and not x.is_sparse and bool(x.columns.labels)

    @_conversion
    def _given_x(self) -> Any:
        x = self.features
        return self.checked("x", tables.numbers("x", x.source) if isinstance(x, Frame) else x)

    @_conversion
    def x(self) -> Any:
        """The features as a user's function takes them."""
        return self._widened("x", self._given_x)

    @_conversion
    def matrix(self) -> Array:
        """`x` as an `(n, d)` array of floats. A vector is one column."""
        x = self._given_x
        return self.floats(x.reshape(len(x), self.frame.width))

    def snapshot(self, function: Callable[..., Any], *args: Any) -> Snapshot:
        """The traces of a user's function that the fits of this call need."""
        return snapshot(function, *args) if self.context.keep_fits else ()

    @_conversion
    def y(self) -> Any:
        """The targets as finite numbers."""
        y = jax.tree.map(lambda y: tables.numbers("y", y), self._given_y)
        self.require_digits("y")
        return self._widened("y", self.checked("y", y))

    @_conversion
    def labels(self) -> Array:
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

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The labels of the rows that have weight, in order, or None if `y` is traced."""
        if is_traced(self.labels):
            return None

        def ordered() -> tuple[Hashable, ...]:
            whole = is_traced(self.weight) or self.weight.min() > 0
            labels = distinct(self.labels if whole else self.labels[self.weight > 0]).tolist()
            return tuple(in_order(labels, [self.categories]) if self.categories.ordered else labels)

        return _memoised(self.context.conversions, ("classes", self.categories), ordered)

    def codes(self, classes: tuple[Hashable, ...]) -> Array:
        """Each label's position among `classes`, which must be in the labels' own order."""

        def coded() -> Array:
            xp, known = namespace(self.labels), comparable(classes)
            if sort_of(known) != sort_of(self.labels):
                raise ValueError(f"y holds {self.labels.dtype}, but the classes are {classes}.")
            require_own_order(classes, self.categories)
            if len(known) == 2:
                listed = (codes := self.labels == known[1]) | (self.labels == known[0])
            else:
                codes = positions(self.labels, known, xp)
                listed = xp.asarray(known)[codes] == self.labels
            self.require_of_y(listed, self.labels, f"be one of {classes}")
            return codes.astype("int32")

        return _memoised(self.context.conversions, ("codes", classes, self.categories), coded)

    @property
    def _given_y(self) -> Any:
        if self.raw_y is None:
            raise ValueError("y is missing, and this model needs targets.")
        return self.raw_y

    def aligned(self, name: str, tree: T) -> T:
        """Returns arrays that have one entry for each row, and raises for others."""
        for leaf in jax.tree.leaves(tree):
            if len(leaf) != self.n:
                other = "another of its arrays" if name == "x" else "x"
                raise ValueError(f"{name} has {len(leaf)} rows but {other} has {self.n}.")
        return tree

    def _widened(self, name: str, tree: Any) -> Any:
        """Integers as the widest signed ones that JAX has here, where arithmetic wraps least."""
        wide = jax.dtypes.canonicalize_dtype(np.int64)

        def widen(leaf: Array) -> Array:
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

    def checked(self, name: str, tree: T) -> T:
        """`aligned` arrays at the call's width, whose numbers must be finite and fit in it."""
        tree = self.precision.cast(self.aligned(name, tree))
        for path, leaf in jax.tree.leaves_with_path(tree):
            if is_float(leaf):
                if not self.is_finite(leaf):
                    leaf = host(leaf)
                    require(np.isfinite(leaf), name + jax.tree_util.keystr(path), leaf, "be finite")
            elif isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu":
                held = leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))
                self.require(held == leaf, name, leaf, f"fit in {held.dtype}, or be floats")
        return tree
