"""How splits of the rows are stored, and laid out for compiled code."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._input.indexes import RowLabels
from jaxml._math.arrays import namespace
from jaxml._runtime.trees import frozen, static
from jaxml._runtime.vmapped import Batchable, leading

_BLOCK = 512
_MOST_FLAGS = 10**8


@frozen
class Blocks:
    """The held-out rows, sorted by fold and cut into equal blocks that each belong to one fold.

    The shapes depend on the numbers of rows and folds alone, never on the sizes of the folds.

    Attributes:
        rows: Row indices, shape `(blocks, size)`, with -1 as padding.
        owner: Each block's fold.
        first: Each fold's first block.
        sizes: Each fold's number of rows.
    """

    rows: Any
    owner: Any
    first: Any
    sizes: Any

    def trimmed(self) -> "Blocks":
        """Without the last blocks, if they are all padding."""
        used = max(1, np.count_nonzero(self.rows[:, 0] >= 0))
        return Blocks(self.rows[:used], self.owner[:used], self.first, self.sizes)


@frozen
class Folds(Batchable):
    """Train and test splits of `n` rows, in layers of `k` folds each.

    A partition is one layer, so leave-one-out takes O(n) memory. Repeats add layers. Any other
    split is a layer of one fold with a mask of its training rows.

    Attributes:
        ids: The fold of each layer that holds each row out, or -1. Shape `(layers, n)`.
        k: Folds per layer.
        train: Training masks of that shape, or None if folds train on all that they do not test.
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

    _batch_aware = ("n",)

    @staticmethod
    def everything(n: int, groups: Any = None) -> "Folds":
        """One fold that trains on all rows."""
        return Folds(np.full((1, n), -1, np.int32), 1, groups=groups)

    @property
    def n(self) -> int:
        """The number of rows."""
        return self.ids.shape[-1]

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
        xp, scored = namespace(self, counted), self.totals(counted.astype("int32")) > 0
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
        if self.train is None:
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
        """Each fold's sum of a vector over its held-out rows."""
        xp = namespace(self, values)
        layers = len(self.ids)
        bins = self.ids + 1 + (self.k + 1) * xp.arange(layers)[:, None]
        weights = xp.broadcast_to(values, bins.shape).ravel()
        size = {"minlength" if xp is np else "length": layers * (self.k + 1)}
        return xp.bincount(bins.ravel(), weights, **size).reshape(layers, -1)[:, 1:].ravel()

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
        return flags.sum() - self.exclusions().totals(flags.astype("int32"))

    def blocks(self, most: int = _BLOCK) -> Blocks:
        """Lays the held-out rows out in blocks of at `most` so many."""
        xp, n, k = namespace(self), self.n, self.k
        even = -(-n // k)
        size = -(-even // -(-even // most))
        per_layer = (n + k * (size - 1)) // size
        sizes = self.totals(xp.ones(n, "int32")).astype("int32")
        keys = xp.where(self.ids < 0, k, self.ids).astype(np.min_scalar_type(k))
        order = xp.argsort(keys, axis=1, stable=True).ravel()
        by_layer = sizes.reshape(-1, k)
        begins = xp.cumsum(by_layer, 1) - by_layer + n * xp.arange(len(by_layer))[:, None]
        counts = -(-sizes // size)
        ends = xp.cumsum(counts)
        block = xp.arange(per_layer * len(by_layer))
        owner = xp.minimum(xp.searchsorted(ends, block, side="right"), len(self) - 1)
        place = (block - (ends - counts)[owner])[:, None] * size + xp.arange(size)[None]
        rows = xp.take(order, begins.ravel()[owner][:, None] + place, mode="clip")
        rows = xp.where(place < sizes[owner][:, None], rows, -1)
        return jax.tree.map(
            lambda a: a.astype(jnp.int32), Blocks(rows, owner, ends - counts, sizes)
        )
