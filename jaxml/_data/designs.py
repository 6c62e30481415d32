"""Design matrices: what the solvers of linear models may ask of the columns of `x`."""

import abc
from collections.abc import Callable

import numpy as np

from jaxml._data.factors import Factors
from jaxml._data.scaling import Scaling
from jaxml._math import linalg
from jaxml._math.arrays import Array, Numeric, loop_map, namespace
from jaxml._math.rows import HasRows
from jaxml._runtime.trees import frozen

_SMALL = 2**21


class Design(HasRows):
    """A matrix of `n` rows and `d` columns, however it is stored. It is a `frozen` class.

    Products take many fits at once, as columns.

    Attributes:
        factors: Its categorical columns.
    """

    factors: Factors = ()

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """`(n, d)`."""

    @property
    def per_row(self) -> int:
        """How many numbers a typical row stores."""
        return self.shape[1]

    @property
    def can_be_dense(self) -> bool:
        """Whether `dense` would be small, or not much larger than what is stored."""
        n, d = self.shape
        return n * d <= max(_SMALL, 3 * n * self.per_row)

    @abc.abstractmethod
    def times(self, coef: Array) -> Array:
        """`x @ coef`, from `(d, fits)` to `(n, fits)`."""

    @abc.abstractmethod
    def transpose_times(self, residual: Array) -> Array:
        """`x.T @ residual`, from `(n, fits)` to `(d, fits)`."""

    @abc.abstractmethod
    def gram(self, weight: Array) -> Array:
        """`x.T @ diag(weight) @ x`."""

    @abc.abstractmethod
    def squares(self, weight: Array) -> Array:
        """`(x**2).T @ weight`, from `(n, fits)` to `(d, fits)`."""

    @abc.abstractmethod
    def rows(self, take: Callable[[Array], Array]) -> "Design":
        """Some rows, which `take` cuts from any array that has the rows first."""

    @abc.abstractmethod
    def columns(self, index: Array) -> "Design":
        """The indexed columns, of which none may repeat."""

    @abc.abstractmethod
    def moments(self, weight: Array, intercept: bool) -> Scaling:
        """The columns' weighted centres and spreads."""

    @abc.abstractmethod
    def dense(self) -> Array:
        """The matrix as an array. Solvers ask this of a block of rows, or to factorise it."""

    def standardized(self, center: Array, factor: Array | None) -> "Standardized":
        """The view of that name, for a design that is about to be used several times."""
        return Standardized(self, center, factor)

    def gram_product(self, weight: Array) -> Callable[[Array], Array]:
        """Multiplies `(d, fits)` by the `gram` matrix, for a caller that will do so very often."""
        return lambda coef: self.transpose_times(weight[:, None] * self.times(coef))

    def transformed(self, matrix: Array) -> "Design":
        """`x @ matrix`."""
        return Transformed(self, matrix)

    def working_times(self, scaling: Scaling, coef: Array) -> Array:
        """The product with the working columns of a `scaling`."""
        return self.standardized(scaling.center, scaling.factor).times(
            prepend_intercept(0, coef.T).T
        )

    def times_by_block(self, coef: Array) -> Array:
        """For rows that lead with blocks, from `(blocks, fits, d)` to `(blocks, fits, rows)`."""

        def of_block(block: tuple[Array, Array]) -> Array:
            return self.rows(lambda array: array[block[0]]).times(block[1].T).T

        return loop_map(of_block, (np.arange(len(coef), dtype=np.int32), coef))

    def medians(self, sample: Array) -> Array:
        """Centres that no outlier can move, from an odd sample of rows. A sparse column's is 0."""
        return namespace(self, sample).zeros(self.shape[1], "float32")

    def row_norms(self, dtype: np.dtype) -> Array:
        """The length of each row, roughly."""
        probes = np.random.default_rng(0).normal(size=(self.shape[1], 8)).astype(dtype)
        return (self.times(probes) ** 2).mean(axis=1) ** 0.5

    def shares(self, weight: Array) -> Array:
        """For each level of the `factors`, its rows' share of the weight."""
        return self.transpose_times((weight / weight.sum())[:, None])[:, 0]

    def keys(self) -> list[Array] | None:
        """Arrays with the rows first that tell rows apart, if rows are likely to repeat."""
        return None

    def with_factors(self, factors: Factors) -> "Design":
        """The same matrix, with other rules for its factors' levels."""
        return self


@frozen
class Dense(Design):
    """An `(n, d)` array."""

    x: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1]

    # Solvers keep the rows last, so these transposes cancel theirs.
    def times(self, coef: Array) -> Array:
        return linalg.product(coef.T, self.x.T).T

    def transpose_times(self, residual: Array) -> Array:
        return linalg.product(residual.T, self.x).T

    def gram(self, weight: Array) -> Array:
        return linalg.gram(self.x, weight)

    def squares(self, weight: Array) -> Array:
        return (weight.T @ self.x**2).T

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

    def transformed(self, matrix: Array) -> "Dense":
        return Dense(self.x @ matrix)

    def working_times(self, scaling: Scaling, coef: Array) -> Array:
        return scaling.columns(self.x) @ coef

    def times_by_block(self, coef: Array) -> Array:
        return (coef[0] @ self.x[0].T)[None] if len(coef) == 1 else coef @ self.x.swapaxes(1, 2)

    def medians(self, sample: Array) -> Array:
        return namespace(self, sample).sort(self.x[sample], axis=0)[len(sample) // 2]

    def row_norms(self, dtype: np.dtype) -> Array:
        xp = namespace(self)
        return xp.sqrt(xp.vecdot(self.x, self.x))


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

    @property
    def per_row(self) -> int:
        return 1 + self.base.per_row

    def times(self, coef: Array) -> Array:
        level, slopes = self._of_base(coef)
        return (self.base.times(slopes).T + level.T).T

    def gram_product(self, weight: Array) -> Callable[[Array], Array]:
        product, sums = self.base.gram_product(weight), self.base.transpose_times(weight[:, None])
        total = weight.sum()

        def times(coef: Array) -> Array:
            level, slopes = self._of_base(coef)
            return self._stacked(total * level + sums.T @ slopes, product(slopes) + sums * level)

        return times

    def transpose_times(self, residual: Array) -> Array:
        total = residual.T.sum(axis=1)[None]
        return self._stacked(total, self.base.transpose_times(residual))

    def gram(self, weight: Array) -> Array:
        sums = self.base.transpose_times(weight[:, None])
        first = self._stacked(weight.sum()[None, None], sums)
        rest = self._stacked(sums.T, self.base.gram(weight))
        return self._stacked(first.T, rest.T)

    def squares(self, weight: Array) -> Array:
        xp, total, found = (
            namespace(self, weight),
            weight.sum(axis=0)[None],
            self.base.squares(weight),
        )
        if self.center is not None:
            center = self.center[:, None]
            found = abs(found + center * (center * total - 2 * self.base.transpose_times(weight)))
        return xp.concatenate(
            [total, found if self.factor is None else found * self.factor[:, None] ** 2]
        )

    def rows(self, take: Callable[[Array], Array]) -> "Standardized":
        some = self.base.rows(take)
        if self.center is None:
            return Standardized(some, None, self.factor)
        return some.standardized(self.center, self.factor)

    def columns(self, index: Array) -> "Standardized":
        """The column of ones must be the first."""
        own = index[1:] - 1
        center, factor = (None if a is None else a[own] for a in (self.center, self.factor))
        return Standardized(self.base.columns(own), center, factor)

    def moments(self, weight: Array, intercept: bool) -> Scaling:
        return Scaling.of(self.dense(), weight, intercept)

    def dense(self) -> Array:
        return prepend_intercept(1, _mapped(self.base.dense(), self.center, self.factor))

    def _of_base(self, coef: Array) -> tuple[Array, Array]:
        """The same linear function, as an intercept and the base's coefficients."""
        level, slopes = coef[:1], coef[1:]
        if self.factor is not None:
            slopes = slopes * self.factor[:, None]
        return level if self.center is None else level - self.center[None] @ slopes, slopes

    def _stacked(self, total: Array, sums: Array) -> Array:
        """The view's product with something, given those of the ones and of the base."""
        if self.center is not None:
            sums = sums - self.center[:, None] * total
        if self.factor is not None:
            sums = sums * self.factor[:, None]
        return namespace(total, sums).concatenate([total, sums])


@frozen
class Transformed(Design):
    """A view of `base @ matrix`."""

    base: Design
    matrix: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.base.shape[0], self.matrix.shape[1]

    @property
    def per_row(self) -> int:
        return 1  # Each block of rows would pay for the products with the matrix again.

    def times(self, coef: Array) -> Array:
        return self.base.times(self.matrix @ coef)

    def transpose_times(self, residual: Array) -> Array:
        return self.matrix.T @ self.base.transpose_times(residual)

    def gram(self, weight: Array) -> Array:
        return self.matrix.T @ self.base.gram(weight) @ self.matrix

    def squares(self, weight: Array) -> Array:
        return loop_map(lambda column: self.gram(column).diagonal(), weight.T).T

    def rows(self, take: Callable[[Array], Array]) -> "Transformed":
        return Transformed(self.base.rows(take), self.matrix)

    def columns(self, index: Array) -> "Transformed":
        return Transformed(self.base, self.matrix[:, index])

    def moments(self, weight: Array, intercept: bool) -> Scaling:
        return Scaling.of(self.dense(), weight, intercept)

    def dense(self) -> Array:
        return self.base.times(self.matrix)

    def transformed(self, matrix: Array) -> "Transformed":
        return Transformed(self.base, self.matrix @ matrix)


def _mapped(x: Array, center: Array | None, factor: Array | None) -> Array:
    x = x if center is None else x - center[None]
    return x if factor is None else x * factor[None]


def prepend_intercept(value: Numeric, rest: Array) -> Array:
    """Puts the intercept's entry before the columns', along the last axis."""
    xp = namespace(value, rest)
    return xp.concatenate([xp.full((*rest.shape[:-1], 1), value, rest.dtype), rest], axis=-1)
