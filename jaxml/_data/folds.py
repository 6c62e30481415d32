"""How splits of the rows are stored, and laid out for compiled code."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._input.indexes import RowLabels
from jaxml._math.arrays import Array, Mode, namespace, portable, running, segment_sum
from jaxml._math.rows import Block, sum_blocks, take_rows
from jaxml._runtime.placement import resident
from jaxml._runtime.trees import frozen, is_float, static
from jaxml._runtime.vmapped import Batchable, leading

_BLOCK = 512
_IDS_IN_CACHE = 2**16
_MOST_FLAGS = 10**8


@frozen
class Blocks:
    """The held-out rows, sorted by fold and cut into equal blocks that each belong to one fold.

    The shapes depend on the numbers of rows and folds alone, never on the sizes of the folds.

    Attributes:
        order: The rows of each layer in turn, sorted by fold. It alone grows with them.
        starts: Each block's first place in that order, and `lengths` how many rows it has.
        owner: Each block's fold.
        first: Each fold's first block.
        sizes: Each fold's number of rows.
        width: The most rows in a block.
    """

    order: Array
    starts: Array
    lengths: Array
    owner: Array
    first: Array
    sizes: Array
    width: int = static()

    def __len__(self) -> int:
        return len(self.owner)

    def padded(self, blocks: Any) -> tuple[Array, Array]:
        """Some blocks' rows along a new last axis, padded with their first, and which are real."""
        xp = namespace(self, blocks)
        starts, lengths = (take_rows(a, blocks)[..., None] for a in (self.starts, self.lengths))
        places = xp.arange(self.width, dtype="int32").reshape(*[1] * (starts.ndim - 1), -1)
        real = places < lengths
        return xp.take(self.order, starts + places * real, mode="clip"), real

    def of(self, fold: int) -> np.ndarray:
        """One fold's blocks, on the host."""
        first, count = int(self.first[fold]), -(-int(self.sizes[fold]) // self.width)
        return np.arange(first, first + count, dtype=np.int32)

    def rows(self) -> Array:
        """Every block's row indices, shape `(blocks, width)`, with -1 as padding."""
        index, real = self.padded(np.arange(len(self), dtype=np.int32))
        return namespace(index).where(real, index, -1)

    def head(self, count: int) -> "Blocks":
        """The first few blocks."""
        parts = {name: getattr(self, name)[:count] for name in ("starts", "lengths", "owner")}
        return dataclasses.replace(self, **parts)


@frozen
class Folds(Batchable):
    """Train and test splits of `n` rows, in layers of `k` folds each.

    A partition is one layer, so leave-one-out takes O(n) memory. Repeats add layers. Any other
    split is a layer of one fold with a mask of its training rows.

    Attributes:
        ids: The fold of each layer that holds each row out, or -1. Shape `(layers, n)`.
        k: Folds per layer.
        train: Training masks of that shape, or None if folds train on all that they do not test.
            For the engine of linear models it may be floats `(k, n)`: a resample's counts.
        groups: Each row's group, numbered from 0, if rows come in groups.
        row_labels: The pandas index of the groups or strata that they were made from.
        available: If `train` holds a learning curve's subsets, the masks they were drawn from.
    """

    ids: Any
    k: int = static()
    train: Any = None
    groups: Any = None
    row_labels: RowLabels | None = static(default=None, repr=False)
    available: Any = None

    _batch_aware = ("n", "counts")

    @staticmethod
    def everything(n: int, groups: Any = None) -> "Folds":
        """One fold that trains on all rows."""
        return Folds(np.full((1, n), -1, np.int32), 1, groups=groups)

    @property
    def n(self) -> int:
        """The number of rows."""
        return self.ids.shape[-1]

    @property
    def counts(self) -> Array | None:
        """If the folds are resamples, how often each trains on each row."""
        return self.train if is_float(self.train) else None

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return leading(self.ids, 2)

    def __len__(self) -> int:
        return self.ids.shape[-2] * self.k

    def __repr__(self) -> str:
        return f"Folds({len(self)} folds of {self.n} rows)"

    def __iter__(self) -> Any:
        self._require_single("folds")
        for fold in range(len(self)):
            yield np.flatnonzero(self.trains(fold)), np.flatnonzero(self.tests(fold))

    def indices(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The `(train, test)` row indices of each fold, as scikit-learn's `cv=` takes them."""
        return list(self)

    def tests(self, fold: Any) -> Any:
        """Which rows a fold holds out."""
        layer, member = (0, fold) if len(self.ids) == 1 else divmod(fold, self.k)
        return self.ids[layer] == member

    def trains(self, fold: Any) -> Any:
        """Which rows a fold trains on."""
        return ~self.tests(fold) if self.train is None else self.train[fold]

    def ever_trains(self, counted: Any) -> Any:
        """Which rows train in some fold that holds out one of the `counted` rows."""
        xp, scored = namespace(self, counted), self.totals(counted) > 0
        if self.train is not None:
            return (self.train & scored[:, None]).any(axis=0)
        held = xp.take_along_axis(scored.reshape(-1, self.k), xp.maximum(self.ids, 0), axis=1)
        return (held & (self.ids >= 0)).sum(axis=0) < scored.sum()

    def only(self, fold: int) -> "Folds":
        """One of the folds."""
        train, available = jax.tree.map(lambda a: a[fold][None], (self.train, self.available))
        ids = self.tests(fold).astype("int32")[None] - 1
        return Folds(ids, 1, train, self.groups, available=available)

    def exclusions(self) -> "Folds":
        """Folds with the same training rows, that hold out all the others."""
        if self.train is None or self.counts is not None:
            return self
        return Folds(-self.train.astype("int32"), 1)

    def masks(self) -> tuple[Any, Any]:
        """Each fold's training rows and held-out rows, shape `(folds, n)`."""
        if self.n * len(self) > _MOST_FLAGS:
            raise ValueError(
                f"This needs a mask of {self.n} rows for each of {len(self)} folds, and the limit "
                f"is {_MOST_FLAGS} entries. Use fewer folds."
            )
        tests = (self.ids[:, None] == np.arange(self.k)[None, :, None]).reshape(len(self), -1)
        return ~tests if self.train is None else self.train, tests

    def inverted(self) -> "Folds":
        """Folds that hold out the rows that these train on."""
        return Folds(self.masks()[0].astype("int32") - 1, 1)

    def totals(self, values: Any) -> Any:
        """Each fold's sum of a vector over its held-out rows. Flags give integers."""
        xp, size = namespace(self, values), self.k + 1
        if xp is jnp:
            values = jnp.asarray(values, "int32" if values.dtype == bool else None)
            return jax.vmap(lambda ids: segment_sum(values, ids + 1, size)[1:])(self.ids).ravel()
        if values.min() == values.max():
            return self._sizes * values[0]
        sums = np.stack([np.bincount(ids + 1, values, size)[1:] for ids in self.ids]).ravel()
        return sums.astype(int) if values.dtype == bool else sums

    def reuse(self, weight: Any, counted: Any) -> Any:
        """How many of the counted folds hold out a row, on average over their held-out weight."""
        xp, layers = namespace(self, weight, counted), len(self.ids)
        if layers == 1:
            return np.ones((), weight.dtype)
        owner = xp.maximum(self.ids, 0) + self.k * xp.arange(layers)[:, None]
        times = ((self.ids >= 0) & xp.asarray(counted)[owner]).sum(axis=0).astype(weight.dtype)
        total = (weight * times).sum()
        mean = xp.where(total > 0, (weight * times**2).sum() / xp.where(total > 0, total, 1), 1)
        return mean.astype(weight.dtype)

    def training_counts(self, flags: Any) -> Any:
        """How many flagged rows each fold trains on."""
        return namespace(flags).count_nonzero(flags) - self.exclusions().totals(flags)

    def blocks(self, most: int = _BLOCK, on_device: bool = False) -> Blocks:
        """Lays the held-out rows out in blocks of at `most` so many, and sorts them where asked."""
        xp, n, k = namespace(self), self.n, self.k
        even = -(-n // k)
        width = -(-even // -(-even // most))
        sizes = self._sizes if xp is np else self.totals(np.ones(n, bool))
        by_layer, counts = sizes.reshape(-1, k), -(-sizes // width)
        # Rows that no fold holds out come first in their layer.
        begins = (
            n * (1 + xp.arange(len(by_layer)))[:, None] - xp.cumsum(by_layer[:, ::-1], 1)[:, ::-1]
        )
        ends, block = xp.cumsum(counts), xp.arange((n + k * (width - 1)) // width * len(by_layer))
        owner = xp.minimum(xp.searchsorted(ends, block, side="right"), len(self) - 1)
        done = (block - (ends - counts)[owner]) * width
        lengths = xp.clip(sizes[owner] - done, 0, width)
        parts = begins.ravel()[owner] + done, lengths, owner, ends - counts, sizes
        ids = resident(self.ids) if on_device else self.ids
        with running(Mode.JAX):
            order = _sorted(ids, k) if on_device or xp is jnp else self._order
        return Blocks(order, *(part.astype("int32") for part in parts), width)  # type: ignore[call-arg, arg-type]

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        """How many rows each fold holds out, if the ids are concrete."""

        def of_block(block: Block) -> np.ndarray:
            layers = np.add(block.take(np.asarray(self.ids), -1), 1, dtype=np.intp)
            return np.stack([np.bincount(bins, minlength=self.k + 1)[1:] for bins in layers])

        with running(Mode.NUMPY):
            return sum_blocks(of_block, self.n, max(self.k, _IDS_IN_CACHE)).ravel()

    @functools.cached_property
    def _order(self) -> Array:
        """`Blocks.order`, on the host."""
        with running(Mode.NUMPY):
            return _sorted(np.asarray(self.ids), self.k)


@portable(static="k")
def _sorted(ids: Array, k: int) -> Array:
    """NumPy sorts short integers by radix, in linear time."""
    keys = ids.astype(np.min_scalar_type(-k))
    return namespace(ids).argsort(keys, axis=1, stable=True).ravel()
