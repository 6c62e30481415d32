"""Linear models and their rows, as the routes take them."""

from typing import NamedTuple

import jax

from jaxml._core.coefficients import Coefficients
from jaxml._data.designs import Design
from jaxml._data.folds import Folds
from jaxml._data.rows import Data
from jaxml._math.arrays import Array, namespace, vmap
from jaxml._math.row_passes import row_map
from jaxml._math.rows import merged
from jaxml._objective.model import PenalizedLoss
from jaxml._runtime.trees import Batch, frozen, static
from jaxml.penalties._penalty import Penalty

# Up to this many terms without a penalty are checked apart from all the others.
FEW_TERMS = 100


@frozen
class Problems:
    """Each model on each fold's training rows.

    Attributes:
        folds: Each trains on all the rows that it does not hold out.
        unconfined: The most terms of any model that nothing but the data keeps finite.
    """

    models: Batch[PenalizedLoss]
    data: Data
    folds: Folds
    unconfined: int = static()

    @property
    def design(self) -> Design:
        return self.data.x

    @property
    def confined(self) -> bool:
        """Whether every model's penalty keeps all its coefficients finite."""
        return not self.unconfined

    @row_map
    def training(self, fold: Array) -> Data:
        """One fold's training rows."""
        data = self.data.weighted(self.data.weight * self.folds.trains(fold)).drop_zero_weight()
        rows, weight = self.without_repeats(data, data.weight)
        return rows.weighted(weight)

    def without_repeats(self, data: Data, weights: Array) -> tuple[Data, Array]:
        """Merges equal rows, as a table of categories may have many, and adds their weights."""
        if self.models.stacked.family.couples_rows or not (keys := data.x.keys()):
            return data, weights
        return merged(data, weights, [*keys, *jax.tree.leaves((data.y, data.offset))])

    def strengths(self) -> Array:
        """The size of each model's penalty, but for its quadratic part if it has another."""
        d, weight = self.design.shape[1], self.data.weight
        ones = namespace(weight).ones((d, 1, 1), weight.dtype)

        def strength(penalty: Penalty) -> Array:
            quadratic = 0 if penalty.smooth else (ones[:, 0, 0] * penalty.ridge()).sum() / 2
            coef = penalty.prox(ones, 0) if penalty.restricts else ones
            return penalty.value(coef)[0] - quadratic

        return vmap(lambda index: strength(self.models[index].penalty), self.models.indices)


class FitResults(NamedTuple):
    """Some fits. Each array leads with their axes."""

    params: Coefficients
    status: Array
    steps: Array
    rank: Array

    @staticmethod
    def blank(problems: Problems, shape: tuple[int, ...]) -> "FitResults":
        xp, dtype = namespace(problems), problems.data.weight.dtype
        outputs, d = problems.models.stacked.family.shape, problems.design.shape[1]
        params = Coefficients(*(xp.zeros((*shape, *a, *outputs), dtype) for a in ((d,), ())))
        return FitResults(params, *[xp.zeros(shape, "int32")] * 3)
