"""Fills the gaps in columns of numbers."""

import dataclasses
import math
from numbers import Real
from typing import Any

import numpy as np

from jaxml._data.inputs import Inputs
from jaxml._input.checks import is_traced, one_of
from jaxml._input.frames import Frame
from jaxml._input.tables import names_or_positions
from jaxml._math.arrays import Array, namespace, portable, put, stop_gradient
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import frozen, host, static
from jaxml.preprocessing._step import Learnt, Step


@portable
@exact_matmul
def _means(numbers: Array, weight: Array) -> Array:
    xp = namespace(numbers, weight)
    known = xp.isfinite(numbers)
    total = weight @ known.astype(weight.dtype)
    # A constant column must stay one, whatever the sum rounds to.
    first = numbers[xp.argmax(known & (weight[:, None] > 0), axis=0), xp.arange(len(total))]
    first = stop_gradient(xp.where(total > 0, first, 0))
    shares = weight[:, None] / xp.where(total > 0, total, 1)[None]
    return first + (shares * xp.where(known, numbers - first[None], 0)).sum(axis=0)


@portable
def _medians(numbers: Array, weight: Array) -> Array:
    """Where the weight below equals that above, the midpoint, as for an even number of rows."""
    xp, columns = namespace(numbers, weight), np.arange(numbers.shape[1])
    weights = xp.where(xp.isfinite(numbers.T), weight[None] / weight.max(), 0)
    values = xp.where(weights > 0, numbers.T, np.inf)
    order = xp.argsort(values, axis=1)
    below = xp.take_along_axis(weights, order, 1).cumsum(axis=1)
    half = below[:, -1:] / 2
    slack = xp.minimum(1e-3, 16 * float(np.finfo(weight.dtype).eps) * half)
    ends = (xp.argmax(below > half + sign * slack, axis=1) for sign in (-1, 1))
    low, high = (values[columns, order[columns, end]] for end in ends)
    return xp.where(half[:, 0] > 0, low / 2 + high / 2, 0)


@portable
def _filled(numbers: Array, fills: Array, flagged: Array) -> Array:
    xp = namespace(numbers, fills)
    gaps = xp.isnan(numbers)
    return xp.hstack([xp.where(gaps, fills[None], numbers), gaps[:, flagged].astype(fills.dtype)])


def _require_dense(frame: Frame) -> None:
    if frame.is_sparse:
        raise ValueError(
            "preprocessing.impute takes tables and dense arrays, but x is a sparse matrix. Use "
            "scikit-learn's SimpleImputer as the step."
        )


@frozen
class Imputed(Learnt):
    """`fills` has a value for each column of numbers at `places`. The `flagged` get indicators."""

    fills: Array
    places: tuple[int, ...] = static()
    flagged: tuple[int, ...] = static()

    def apply(self, frame: Frame, inputs: Inputs) -> Frame:
        _require_dense(frame)
        # In new rows a categorical column may hold numbers, and its gaps must stay.
        numeric, fills = frame.columns.numeric.tolist(), inputs.floats(host(self.fills))
        if tuple(numeric) != self.places:
            by_place = dict(zip(self.places, fills, strict=True))
            fills = namespace(fills).array([by_place.get(j, np.nan) for j in numeric], fills.dtype)
        if lost := set(self.flagged) - set(numeric):
            raise ValueError(f"{frame.called(min(lost))} must hold numbers, as it did for the fit.")
        flagged, numbers = np.searchsorted(numeric, self.flagged), frame.columns.numbers
        names = names_or_positions(frame.names, frame.width) if self.flagged else []
        filled = _filled(inputs.floats(numbers), fills, flagged.astype(np.int32))
        return frame.with_numbers(filled, [f"{names[j]}[missing]" for j in self.flagged])

    def unused(self, names: tuple[Any, ...]) -> set[Any] | None:
        return set() if self.flagged else None

    @property
    def state(self) -> Array:
        return self.fills


@dataclasses.dataclass(frozen=True)
class Impute(Step):
    """See `impute`. The `spared` columns hold labels of groups, so their gaps stay."""

    strategy: str | float
    indicator: bool
    spared: frozenset[str] = frozenset()

    def before(self, last: Step) -> Step:
        return dataclasses.replace(self, spared=last.groupings)

    def learn(self, frame: Frame, inputs: Inputs) -> tuple[Learnt, Frame]:
        _require_dense(frame)
        numbers, places = inputs.floats(frame.columns.numbers), frame.columns.numeric
        if is_traced(numbers) and self.indicator:
            raise ValueError(
                "impute(indicator=True) cannot be traced in x, since the columns that have gaps "
                "decide the shapes. Pass a concrete x, or add the indicators yourself."
            )
        gaps = np.ones(len(places), bool) if is_traced(numbers) else np.isnan(numbers).any(axis=0)
        fills: Array = np.zeros(len(places), numbers.dtype)
        if not isinstance(self.strategy, str):
            fills += self.strategy
        elif (needed := np.flatnonzero(gaps | inputs.context.keep_fits)).size:
            statistic = _means if self.strategy == "mean" else _medians
            fills = put(fills, needed, host(statistic(numbers[:, needed], inputs.training_weight)))
        if self.indicator and not is_traced(weight := inputs.training_weight):
            gaps = np.isnan(numbers)[host(weight) > 0].any(axis=0)
        if self.spared:
            names = names_or_positions(frame.names, frame.width)
            own = np.array([str(names[j]) not in self.spared for j in places], bool)
            fills, places, gaps = fills[own], places[own], gaps[own]
        flagged = places[gaps & self.indicator]
        learnt = Imputed(fills, tuple(places.tolist()), tuple(flagged.tolist()))
        return learnt, learnt.apply(frame, inputs)


def impute(strategy: Any = "mean", *, indicator: bool = False) -> Step:
    """Fills each missing number with a value that its column's training rows give.

    A column with no value in those rows is filled with 0. Categorical columns are left alone, since
    a missing value there is a level.

    Args:
        strategy: `"mean"` or `"median"`, both weighted, or a number to fill with.
        indicator: Adds a column `name[missing]`, of 0 and 1, for each column that has a gap
            in the training rows.

    Examples:
        >>> import jaxml as jm
        >>> model = jm.models.linear(preprocess=impute("median"))
        >>> jm.fit(model, [1, 2, 6, None], [1, 2, 6, 2]).preprocessing
        array([2.])
    """
    if isinstance(strategy, str):
        one_of("strategy", strategy, ("mean", "median"))
    elif not (isinstance(strategy, Real) and math.isfinite(strategy)):
        raise ValueError(
            f"strategy must be 'mean', 'median' or a finite number, but it is {strategy!r:.60}."
        )
    return Impute(strategy if isinstance(strategy, str) else float(strategy), bool(indicator))
