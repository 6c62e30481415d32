"""Linear models and their rows, as the routes take them."""

import math
from typing import NamedTuple

import chex
import jax

from jaxml._core.coefficients import Coefficients
from jaxml._data.designs import Design
from jaxml._data.folds import Folds
from jaxml._data.rows import Data
from jaxml._math.arrays import Array, namespace, vmap
from jaxml._math.rows import Block, first_row, merged
from jaxml._runtime.trees import Batch, frozen, static
from jaxml.families._family import Family, rows_last
from jaxml.penalties._penalty import Penalty


@frozen
class Linear:
    """A model, whose objective is `loss + gain * penalty(stretch * coef)`.

    Attributes:
        confined: Whether no model of its batch can have an `unconfined` column.
    """

    family: Family
    penalty: Penalty
    stretch: Array
    gain: Array
    standardize: bool = static()
    intercept: bool = static()
    confined: bool = static()

    def unconfined(self, d: int) -> Array:
        """The columns whose coefficients nothing but the data keeps finite."""
        xp = namespace(self)
        return ~xp.broadcast_to(xp.asarray(self.penalty.confines()), (d,))


@frozen
class Problems:
    """Each model on each fold's training rows.

    Attributes:
        data: Its `x` is a `Design`.
        folds: Each trains on all the rows that it does not hold out.
    """

    models: Batch[Linear]
    data: Data
    folds: Folds

    @property
    def design(self) -> Design:
        return self.data.x

    def training(self, fold: Array) -> Data:
        """One fold's training rows."""
        data = self.data.weighted(self.data.weight * self.folds.trains(fold)).counted()
        rows, weight = self.without_repeats(data, data.weight)
        return rows.weighted(weight)

    def without_repeats(self, data: Data, weights: Array) -> tuple[Data, Array]:
        """Merges equal rows, as a table of categories may have many, and adds their weights."""
        if self.models.stacked.family.couples_rows or not (keys := data.x.keys()):
            return data, weights
        return merged(data, weights, [*keys, *jax.tree.leaves((data.y, data.offset))])

    def forms(self) -> Array | None:
        """The sum of the models' quadratic forms, if they have any."""
        forms = self.models.stacked.penalty.form()
        return None if forms is None else forms.sum(axis=0)

    def strengths(self) -> Array:
        """The size of each model's penalty, but for its quadratic part if it has another."""
        d, weight = self.design.shape[1], self.data.weight
        ones = namespace(weight).ones((d, 1, 1), weight.dtype)

        def strength(penalty: Penalty) -> Array:
            quadratic = 0 if penalty.smooth else (ones[:, 0, 0] * penalty.ridge()).sum() / 2
            return (
                penalty.value(penalty.prox(ones, 0) if penalty.restricts else ones)[0] - quadratic
            )

        return vmap(lambda index: strength(self.models[index].penalty), self.models.indices)


class Found(NamedTuple):
    """Some fits. Each array leads with their axes."""

    params: Coefficients
    status: Array
    steps: Array
    rank: Array

    @staticmethod
    def blank(problems: Problems, shape: tuple[int, ...]) -> "Found":
        xp, dtype = namespace(problems), problems.data.weight.dtype
        outputs, d = problems.models.stacked.family.shape, problems.design.shape[1]
        params = Coefficients(*(xp.zeros((*shape, *a, *outputs), dtype) for a in ((d,), ())))
        return Found(params, *[xp.zeros(shape, "int32")] * 3)


def in_user_units(
    theta: Array, center: Array, factor: Array, shape: tuple[int, ...]
) -> Coefficients:
    """Converts the coefficients, `(..., outputs, p)`, of columns `(x - center) * factor`."""
    chex.assert_axis_dimension(theta, -1, 1 + len(center))
    lead, slopes = theta.shape[:-2], theta[..., 1:]
    if factor is not None:
        slopes = slopes * factor.reshape(*[1] * (theta.ndim - 1), -1)
    intercept = theta[..., 0] - slopes @ center
    coef = slopes.swapaxes(-1, -2).reshape(*lead, len(center), *shape)
    return Coefficients(coef, intercept.reshape((*lead, *shape)))


class Rows(NamedTuple):
    """A design with its targets `(columns, n)`, offsets `(outputs or 1, n)` and weights `(n,)`."""

    design: Design
    y: Array
    offset: Array
    weight: Array

    @staticmethod
    def of(design: Design, data: Data) -> "Rows":
        """A row of weight 0 takes the target of another, since its own need not be valid."""
        xp, counts = namespace(data), data.weight > 0
        y = xp.where(counts[None], rows_last(data.y), rows_last(first_row(data.y, counts)))
        offset = xp.zeros_like(data.weight) if data.offset is None else data.offset
        return Rows(design, y, xp.where(counts[None], rows_last(offset), 0), data.weight)

    def block(self, block: Block) -> "Rows":
        """Some of the rows."""
        y, offset = (block.take(array, -1) for array in (self.y, self.offset))
        return Rows(self.design.rows(block.take), y, offset, block.weigh(self.weight))

    def times(self, theta: Array) -> Array:
        """The change in `z` that these coefficients make."""
        flat = theta.reshape(math.prod(theta.shape[:-1]), theta.shape[-1])
        return self.design.times(flat.T).T.reshape(*theta.shape[:-1], -1)

    def transpose_times(self, slope: Array) -> Array:
        """The gradient in the coefficients, given one in `z`."""
        sums = self.design.transpose_times(slope.reshape(-1, slope.shape[-1]).T).T
        return sums.reshape(*slope.shape[:-1], sums.shape[-1])

    def family(self, model: Linear) -> Family:
        """The model's, on these rows."""
        return model.family.on(self.y, self.weight)

    def start(self, model: Linear, weight: Array) -> Array:
        """The first intercepts for these weights, shape `(outputs,)`."""
        xp, family = namespace(self), model.family
        if not model.intercept:
            return xp.zeros(family.outputs, weight.dtype)
        level = family.start(self.y, weight / weight.sum(), self.offset)
        return xp.broadcast_to(level, (family.outputs,))
