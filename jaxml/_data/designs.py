"""Design matrices: what the solvers of linear models may ask of the columns of `x`."""

import abc
from collections.abc import Callable

from jaxml._data.scaling import Scaling
from jaxml._math import linalg
from jaxml._math.arrays import Array, namespace
from jaxml._runtime.trees import frozen


class Design(abc.ABC):
    """A matrix of `n` rows and `d` columns, however it is stored. It is a `frozen` class.

    Products take many fits at once, as columns.
    """

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """`(n, d)`."""

    @abc.abstractmethod
    def times(self, coef: Array) -> Array:
        """`x @ coef`, from `(d, fits)` to `(n, fits)`."""

    @abc.abstractmethod
    def transpose_times(self, residual: Array) -> Array:
        """`x.T @ residual`, from `(n, fits)` to `(d, fits)`."""

    @abc.abstractmethod
    def gram(self, weight: Array) -> Array:
        """`x.T @ diag(weight) @ x`, for weights that are not negative."""

    @abc.abstractmethod
    def rows(self, take: Callable[[Array], Array]) -> "Design":
        """Some rows, which `take` cuts from any array that has the rows first."""

    @abc.abstractmethod
    def columns(self, index: Array) -> "Design":
        """The indexed columns."""

    @abc.abstractmethod
    def moments(self, weight: Array, intercept: bool) -> Scaling:
        """The columns' weighted centres and spreads."""

    @abc.abstractmethod
    def dense(self) -> Array:
        """The matrix as an array. Solvers ask this of a block of rows, or to factorise it."""

    def standardized(self, center: Array, factor: Array | None) -> "Standardized":
        """The view of that name, for a design that is about to be used several times."""
        return Standardized(self, center, factor)


@frozen
class Dense(Design):
    """An `(n, d)` array."""

    x: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape

    # Solvers keep the rows last, so these transposes cancel theirs.
    def times(self, coef: Array) -> Array:
        return linalg.product(coef.T, self.x.T).T

    def transpose_times(self, residual: Array) -> Array:
        return linalg.product(residual.T, self.x).T

    def gram(self, weight: Array) -> Array:
        root = self.x * namespace(weight).sqrt(weight)[:, None]
        return root.T @ root

    def rows(self, take: Callable[[Array], Array]) -> "Dense":
        return Dense(take(self.x))

    def columns(self, index: Array) -> "Dense":
        return Dense(self.x.take(index, axis=1))

    def moments(self, weight: Array, intercept: bool) -> Scaling:
        return Scaling.of(self.x, weight, intercept)

    def dense(self) -> Array:
        return self.x

    def standardized(self, center: Array, factor: Array | None) -> "Standardized":
        """Subtracts the centre now, since doing so after a product cancels."""
        return Standardized(Dense(_mapped(self.x, center, factor)), None, None)


@frozen
class Standardized(Design):
    """A view of a design as a column of ones, then `(x - center) * factor`. None skips either."""

    base: Design
    center: Array | None
    factor: Array | None

    @property
    def shape(self) -> tuple[int, int]:
        n, d = self.base.shape
        return n, 1 + d

    def times(self, coef: Array) -> Array:
        level, slopes = coef[:1], coef[1:]
        if self.factor is not None:
            slopes = slopes * self.factor[:, None]
        if self.center is not None:
            level = level - self.center[None] @ slopes
        return (self.base.times(slopes).T + level.T).T

    def transpose_times(self, residual: Array) -> Array:
        total = residual.T.sum(axis=1)[None]
        return self._stacked(total, self.base.transpose_times(residual))

    def gram(self, weight: Array) -> Array:
        sums = self.base.transpose_times(weight[:, None])
        first = self._stacked(weight.sum()[None, None], sums)
        rest = self._stacked(sums.T, self.base.gram(weight))
        return self._stacked(first.T, rest.T)

    def rows(self, take: Callable[[Array], Array]) -> "Standardized":
        some = self.base.rows(take)
        if self.center is None:
            return Standardized(some, None, self.factor)
        return some.standardized(self.center, self.factor)

    def columns(self, index: Array) -> Dense:
        xp = namespace(self, index)
        own = xp.maximum(index - 1, 0)
        center, factor = (None if a is None else a[own] for a in (self.center, self.factor))
        columns = _mapped(self.base.columns(own).dense(), center, factor)
        return Dense(xp.where(index[None] == 0, 1, columns))

    def moments(self, weight: Array, intercept: bool) -> Scaling:
        return Scaling.of(self.dense(), weight, intercept)

    def dense(self) -> Array:
        return with_first(1, _mapped(self.base.dense(), self.center, self.factor))

    def _stacked(self, total: Array, sums: Array) -> Array:
        """The view's product with something, given those of the ones and of the base."""
        if self.center is not None:
            sums = sums - self.center[:, None] * total
        if self.factor is not None:
            sums = sums * self.factor[:, None]
        return namespace(total, sums).concatenate([total, sums])


def _mapped(x: Array, center: Array | None, factor: Array | None) -> Array:
    x = x if center is None else x - center[None]
    return x if factor is None else x * factor[None]


def with_first(value: Array, rest: Array) -> Array:
    """Puts the intercept's entry before the columns', along the last axis."""
    xp = namespace(value, rest)
    return xp.concatenate([xp.full((*rest.shape[:-1], 1), value, rest.dtype), rest], axis=-1)
