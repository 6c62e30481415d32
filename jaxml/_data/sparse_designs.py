"""Designs that store few of their entries: sparse matrices, and categorical columns as codes."""

import abc
import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import scipy.sparse

from jaxml._data.designs import Dense, Design, Standardized
from jaxml._data.factors import Factors, levels, references
from jaxml._data.scaling import Scaling
from jaxml._input.checks import is_traced
from jaxml._math import sparse
from jaxml._math.arrays import Array, added, namespace, put, segment_sum, stop_gradient
from jaxml._math.sparse import Compiled, Entries, OnHost
from jaxml._math.special import with_slope_of
from jaxml._runtime.trees import frozen, static


class Scattered(Design):
    """A design whose products visit its stored entries alone.

    Attributes:
        longest: No row stores more entries.
    """

    longest: int

    @abc.abstractmethod
    def stored(self) -> "Sparse":
        """The same matrix, by its entries."""

    def times(self, coef: Array) -> Array:
        return self._matrix(coef).times(coef)

    def transpose_times(self, residual: Array) -> Array:
        return self._matrix(residual).transpose_times(residual)

    def gram(self, weight: Array) -> Array:
        return self._matrix(weight).gram(weight)

    def gram_product(self, weight: Array) -> Callable[[Array], Array]:
        return self._matrix(weight).gram_product(weight) or super().gram_product(weight)

    def squares(self, weight: Array) -> Array:
        return self._mapped(lambda values, _: values**2).transpose_times(weight)

    def columns(self, index: Array) -> "Sparse":
        entries, which = self._matrix(index).columns(index)
        return Sparse(entries, which, len(index), self.longest)

    def dense(self) -> Array:
        return self._matrix(None).dense()

    def compressed(self) -> scipy.sparse.csr_array:
        """The matrix as SciPy's, if it is concrete."""
        return self._on_host.matrix

    def moments(self, weight: Array, intercept: bool) -> Scaling:
        xp, info = namespace(self, weight), np.finfo(weight.dtype)
        share, counts = weight / weight.sum(), (weight > 0).astype(weight.dtype)
        pattern = self._mapped(lambda values, _: (values != 0).astype(values.dtype))
        filled, present = pattern.transpose_times(xp.stack([share, counts], axis=1)).T
        full = present == counts.sum()
        center = intercept * self.transpose_times(share[:, None])[:, 0] / xp.where(full, filled, 1)
        sizes = self._mapped(lambda values, _: xp.abs(values)).transpose_times(share[:, None])[:, 0]
        reach = stop_gradient(xp.where(sizes > 0, sizes / xp.where(sizes > 0, filled, 1), 1))

        far = float(info.max) ** 0.4

        def squared(values: Array, columns: Array) -> Array:
            apart = (values - center[columns]) / reach[columns]
            # A row of weight 0 may hold what would overflow.
            return xp.where(values != 0, xp.clip(apart, -far, far), 0) ** 2

        zeros = xp.where(full, 0, xp.maximum(1 - filled, info.eps))
        variance = self._mapped(squared).transpose_times(share[:, None])[:, 0]
        variance = variance + zeros * (center / reach) ** 2
        varies = (present > 0) & (~full | (variance > len(weight) * (4 * info.eps) ** 2))
        if is_traced(self, weight):
            # Which entries are 0 must not enter the derivatives.
            mean = intercept * self.transpose_times(share[:, None])[:, 0]
            units = self._mapped(lambda values, j: xp.clip(values / reach[j], -far, far))
            twin = units.squares(share[:, None])[:, 0] - (mean / reach) ** 2
            center, variance = with_slope_of(center, mean), with_slope_of(variance, twin)
        scale = reach * xp.sqrt(xp.where(varies, variance, reach**-2))
        held = references(self.factors, present > 0)
        if not self.factors:
            return Scaling(center, scale, varies)
        return Scaling(center, scale, varies & ~held, levels(self.factors, len(held)), held)

    def _mapped(self, function: Callable[[Array, Array], Array]) -> "Sparse":
        """With a function of each stored value and its column in place of the value."""
        entries, which = self._matrix(None).stored()
        values = function(entries.values, entries.columns)
        return Sparse(entries._replace(values=values), which, self.shape[1], self.longest)

    def _matrix(self, operand: Array | None) -> OnHost | Compiled:
        if namespace(self, operand) is np:
            return self._on_host
        own = self.stored()
        return Compiled.of(own.entries, own.width, own.which, own.longest)

    @functools.cached_property
    def _on_host(self) -> OnHost:
        own = self.stored()
        return OnHost.of(own.entries, own.width, own.which)


@frozen
class Sparse(Scattered):
    """The rows `which` of a sparse matrix, or all."""

    entries: Entries
    which: Array | None
    width: int = static()
    longest: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.entries.starts) - 1 if self.which is None else len(self.which), self.width

    @property
    def per_row(self) -> int:
        return -(-len(self.entries.values) // max(1, len(self.entries.starts) - 1))

    def stored(self) -> "Sparse":
        return self

    def rows(self, take: Callable[[Array], Array]) -> "Sparse":
        every = namespace(self).arange(self.shape[0], dtype="int32")
        return dataclasses.replace(self, which=take(every if self.which is None else self.which))


@frozen
class Categorical(Scattered):
    """Each row has a 1 in one level of each factor.

    Attributes:
        codes: Those levels' terms, shape `(n, factors)`, or -1 for a level that has none.
        one: In the design's dtype.
    """

    codes: Array
    one: Array
    width: int = static()
    factors: Factors = static()

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.width

    @property
    def per_row(self) -> int:
        return len(self.factors)

    longest = per_row  # type: ignore[assignment]

    def stored(self) -> Sparse:
        values = (self.codes >= 0).astype(self.one.dtype)
        entries = sparse.evenly(values, namespace(self).maximum(self.codes, 0))
        return Sparse(entries, None, self.width, len(self.factors))

    def rows(self, take: Callable[[Array], Array]) -> "Categorical":
        return dataclasses.replace(self, codes=take(self.codes))

    def keys(self) -> list[Array]:
        return [self.codes]

    def with_factors(self, factors: Factors) -> "Categorical":
        return dataclasses.replace(self, factors=factors)

    def squares(self, weight: Array) -> Array:
        return self.transpose_times(weight)

    def gram(self, weight: Array) -> Array:
        """Cross-tabulates each factor with the others. Every level must have a term."""
        xp, d, codes = namespace(self, weight), self.width, self.codes.T
        if sparse.is_dense_enough(len(codes), 1, d) and len(codes) > 8:
            return super().gram(weight)
        codes, weights = xp.stack(list(codes), dtype=int), xp.tile(weight, len(codes))
        # With more cells than rows, counting both triangles is quicker than copying one across.
        strips, done, both = [], 0, d * d > codes.size * len(codes)
        for place, (start, stop, *_) in enumerate(self.factors):
            cells = ((codes[place] - start) * d)[None] + codes[0 if both else place :]
            counts = segment_sum(weights[: cells.size], cells.ravel(), (stop - start) * d)
            strips += [xp.zeros((start - done, d), weight.dtype), counts.reshape(-1, d)]
            done = stop
        upper = xp.concatenate([*strips, xp.zeros((d - done, d), weight.dtype)])
        return upper if both else upper + xp.triu(upper, 1).T


@frozen
class SideBySide(Design):
    """Dense columns at some `places` of a scattered design, which is 0 there.

    A place of -1 is that of a column of zeros, which `columns` has left out.
    """

    numbers: Dense
    places: Array
    rest: Design

    @property
    def shape(self) -> tuple[int, int]:
        return self.rest.shape

    @property
    def per_row(self) -> int:
        return self.numbers.per_row + self.rest.per_row

    @property
    def factors(self) -> Factors:  # type: ignore[override]
        return self.rest.factors

    def keys(self) -> list[Array] | None:
        keys = self.rest.keys()
        return keys and [*keys, self.numbers.x]

    def with_factors(self, factors: Factors) -> "SideBySide":
        return dataclasses.replace(self, rest=self.rest.with_factors(factors))

    def times(self, coef: Array) -> Array:
        return self.rest.times(coef) + self.numbers.times(coef[self.places])

    def transpose_times(self, residual: Array) -> Array:
        own = self.numbers.transpose_times(residual)
        return added(self.rest.transpose_times(residual), self.places, own)

    def squares(self, weight: Array) -> Array:
        return added(self.rest.squares(weight), self.places, self.numbers.squares(weight))

    def gram(self, weight: Array) -> Array:
        cross = self.rest.transpose_times(self.numbers.x * weight[:, None])
        gram = added(self.rest.gram(weight), np.s_[:, self.places], cross)
        return added(gram, self.places, added(cross, self.places, self.numbers.gram(weight)).T)

    def gram_product(self, weight: Array) -> Callable[[Array], Array]:
        product, own = self.rest.gram_product(weight), self.numbers.gram(weight)
        cross = self.rest.transpose_times(self.numbers.x * weight[:, None])

        def times(coef: Array) -> Array:
            dense = coef[self.places]
            return added(product(coef) + cross @ dense, self.places, cross.T @ coef + own @ dense)

        return times

    def rows(self, take: Callable[[Array], Array]) -> "SideBySide":
        return SideBySide(self.numbers.rows(take), self.places, self.rest.rows(take))

    def columns(self, index: Array) -> "SideBySide":
        xp = namespace(self, index)
        places = put(xp.full(self.shape[1], -1), index, xp.arange(len(index)))[self.places]
        numbers = Dense(xp.where(places[None] >= 0, self.numbers.x, 0))
        return SideBySide(numbers, places, self.rest.columns(index))

    def moments(self, weight: Array, intercept: bool) -> Scaling:
        own, rest = self.numbers.moments(weight, intercept), self.rest.moments(weight, intercept)

        def joined(name: str) -> Array:
            whole = namespace(rest).pad(getattr(rest, name), (0, 1))
            return put(whole, self.places, getattr(own, name))[:-1]

        return Scaling(joined("center"), joined("scale"), joined("varies"), rest.levels, rest.held)

    def medians(self, sample: Array) -> Array:
        own = self.numbers.medians(sample)
        return added(self.rest.medians(sample).astype(own.dtype), self.places, own)

    def dense(self) -> Array:
        return added(self.rest.dense(), np.s_[:, self.places], self.numbers.x)

    def standardized(self, center: Array, factor: Array | None) -> Standardized:
        """Subtracts the dense columns' centres now, since doing so after a product cancels."""
        own = center[self.places] * (self.places >= 0)
        numbers, others = Dense(self.numbers.x - own[None]), added(center, self.places, -own)
        return Standardized(SideBySide(numbers, self.places, self.rest), others, factor)
