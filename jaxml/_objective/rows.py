"""A design with its targets, offsets and weights: all that has an entry for each row."""

import math
from typing import NamedTuple

from jaxml._data.designs import Design
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml._math.arrays import Array, namespace
from jaxml._math.row_passes import row_map, row_sum
from jaxml._math.rows import Block, first_row
from jaxml._objective.model import PenalizedLoss
from jaxml.families._family import rows_last


class Rows(NamedTuple):
    """A design with its targets `(columns, n)`, offsets `(outputs or 1, n)` and weights `(n,)`."""

    design: Design
    y: Array
    offset: Array
    weight: Array

    @staticmethod
    @row_map
    def of(design: Design, data: Data) -> "Rows":
        """The data's rows, with another design in place of `x`."""
        offset = namespace(data).zeros_like(data.weight) if data.offset is None else data.offset
        return Rows(design, rows_last(data.y), rows_last(offset), data.weight)

    @staticmethod
    @row_map
    def standardized(data: Data, scaling: Scaling) -> "Rows":
        """With a column of ones, and then the working columns of a scaling."""
        return Rows.of(data.x.standardized(scaling.center, scaling.factor), data)

    @row_map
    def masked(self) -> "Rows":
        """A row of weight 0 takes the target of another, since its own need not be valid."""
        xp, counts = namespace(self), self.weight > 0
        y = xp.where(counts[None], self.y, first_row(self.y.T, counts).T)
        return self._replace(y=y, offset=xp.where(counts[None], self.offset, 0))

    def block(self, block: Block) -> "Rows":
        """Some of the rows."""
        y, offset = (block.take(array, -1) for array in (self.y, self.offset))
        return Rows(self.design.rows(block.take), y, offset, block.weigh(self.weight))

    @row_map
    def times(self, theta: Array) -> Array:
        """The change in `z` that these coefficients make."""
        flat = theta.reshape(math.prod(theta.shape[:-1]), theta.shape[-1])
        return self.design.times(flat.T).T.reshape(*theta.shape[:-1], self.design.shape[0])

    @row_sum
    def transpose_times(self, slope: Array) -> Array:
        """The gradient in the coefficients, given one in `z`."""
        sums = self.design.transpose_times(slope.reshape(-1, slope.shape[-1]).T).T
        return sums.reshape(*slope.shape[:-1], sums.shape[-1])

    @row_sum
    def gram(self, factor: Array | None = None) -> Array:
        """The design's Gram matrix under the weights, each times a `factor` if there is one."""
        return self.design.gram(self.weight if factor is None else self.weight * factor)

    @row_sum
    def total(self) -> Array:
        """The sum of the weights."""
        return self.weight.sum()

    @row_map
    def transformed(self, matrix: Array) -> "Rows":
        """With the design times a matrix."""
        return self._replace(design=self.design.transformed(matrix))

    @row_map
    def columns(self, index: Array) -> "Rows":
        """With some of the design's columns."""
        return self._replace(design=self.design.columns(index))

    @row_map
    def scaled(self, factor: Array) -> "Rows":
        """With all the weights multiplied by one number."""
        return self._replace(weight=self.weight * factor)

    def slope_sums(self, slope: Array, weight: Array) -> tuple[Array, Array]:
        """The weighted loss's gradient, and each output's weighted sum of squared slopes."""
        xp, weighted = namespace(slope, weight), weight * slope
        return self.transpose_times(weighted), xp.vecdot(weighted, slope)[..., None]

    @row_sum
    def start(self, model: PenalizedLoss, weight: Array) -> Array:
        """The first intercepts for these weights, shape `(outputs,)`."""
        xp, family = namespace(self), model.family
        if not model.intercept:
            return xp.zeros(family.outputs, weight.dtype)
        level = family.start(self.y, weight / weight.sum(), self.offset)
        return xp.broadcast_to(level, (family.outputs,))
