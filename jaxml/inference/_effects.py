"""Effects on the predicted mean, in the user's own columns, through any steps."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml._core.fit import Fit, positive_class
from jaxml._core.status import warn
from jaxml._data.encoding import Levels, as_labels
from jaxml._input.editing import Editable
from jaxml._input.frames import Labels
from jaxml._input.indexes import require_one_order
from jaxml._runtime.trees import host
from jaxml.inference._curvature import Estimates
from jaxml.inference._derived import Derived
from jaxml.inference._means import Means, errors_of, means_of
from jaxml.inference._survival import strata_for, stratified
from jaxml.metrics._rows import weigh

MOST_LEVELS = 200
# The steps of central differences in a column, in its standard deviations.
_NUDGES = 1e-4, 1e-6, 1e-8
_FLOATS_AT_ONCE = 2**20
_ACROSS_STRATA = (
    "Each stratum has its own baseline hazard, so the predicted risks of two strata cannot be "
    "compared. Compare their jm.survival."
)


class Level(NamedTuple):
    """A value of a categorical column, and a row that has it."""

    name: str
    row: int


def levels_of(fit: Fit, table: Editable, place: int, offset: Any) -> list[Level] | None:
    """Those in a column, unless the fit takes it as numbers."""
    column = table.column(place)
    if not isinstance(column, Labels):
        known = np.flatnonzero(~np.isnan(column))[:1]
        moved = Editable(table.rows(known)).with_numbers(place, column[known] * (1 + 1e-9) + 1e-9)
        try:  # A fit that takes numbers for levels knows of none so near to one.
            if not (known.size and means_of(fit, moved, None if offset is None else 0.0).unseen):
                return None
        except ValueError as error:
            if "which had no code" not in str(error) and "must be integers" not in str(error):
                return None
        column = as_labels(column)
    codes, rows = np.unique(column.codes, return_index=True)
    if len(codes) > MOST_LEVELS:
        raise ValueError(
            f"The column {table.names[place]!r} has {len(codes)} levels, and the limit is "
            f"{MOST_LEVELS}. Name the other columns."
        )
    whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in column.levels)
    names = Levels(place, (*whole, None), False).names()
    return [
        Level(names[code], row) for code, row in sorted(zip(codes % len(names), rows, strict=True))
    ]


def require_not_strata(fit: Fit, column: Hashable) -> str:
    """The column's name, unless it sets a row's baseline hazard."""
    if (strata := stratified(fit)) and str(column) in strata.groupings:
        raise ValueError(_ACROSS_STRATA)
    return str(column)


def _fixed_columns(fit: Fit, table: Editable) -> list[Hashable]:
    """Those that the fit reads, but for the groupings of random effects, and strata."""
    predictor, steps = fit.predictor, getattr(getattr(fit.predictor, "features", None), "steps", ())
    others = {name for step in steps for name in step.groupings}
    unused = (
        predictor.unused(fit.columns) if fit.columns and not isinstance(table.source, dict) else ()
    )
    return [name for name in table.names if name not in unused and str(name) not in others]


def outputs_of(fit: Fit, means: Means) -> Sequence[Any]:
    """The names of a row's several predictions."""
    return fit.classes or getattr(fit.predictor, "targets", None) or range(means.values.shape[1])


def _named(name: str, fit: Fit, means: Means) -> list[str]:
    if not means.shape:
        return [name]
    return [f"{name}[{output}]" for output in outputs_of(fit, means)]


def _differences(
    fit: Fit, table: Editable, place: int, offset: Any
) -> tuple[Means, Means, np.ndarray] | None:
    """The means on either side of each row's value, within the column's range, and the distance.

    The step shrinks until it matters neither to the steepest row nor at the ends. None if it
    always does.
    """
    values = np.asarray(table.column(place))
    ends, spread = (np.nanmin(values), np.nanmax(values)), np.nanstd(values)
    ends, spread = (ends, spread) if ends[0] < ends[1] else ((-np.inf, np.inf), 1)
    unit = np.minimum(spread, np.where((ends[0] >= 0) & (values > 0), 10 * values, np.inf))

    def across(table: Editable, rows: Any, nudge: float) -> tuple[Means, Means, np.ndarray]:
        high, low = (np.clip(values[rows] + s * nudge * unit[rows], *ends) for s in (1, -1))
        own = offset[rows] if np.ndim(offset) == 1 else offset
        after, before = (means_of(fit, table.with_numbers(place, a), own) for a in (high, low))
        return after, before, high - low

    def slopes(after: Means, before: Means, width: np.ndarray) -> np.ndarray:
        return np.nan_to_num(abs(after.values - before.values).max(axis=1) / width)

    for nudge in _NUDGES:
        steepness = slopes(*(found := across(table, slice(None), nudge)))
        rows = np.array([steepness.argmax(), np.nanargmin(values), np.nanargmax(values)])
        closer = slopes(*across(Editable(table.rows(rows)), rows, nudge / 4))
        if abs(closer - steepness[rows]).max() < 1e-3 * steepness.max():
            return found
    return None


def marginal_effects(
    fit: Fit, estimates: Estimates, x: Any, columns: Any, weight: Any, offset: Any
) -> Derived:
    """See `Laplace.marginal_effects`."""
    require_one_order(x=x, weight=weight, offset=offset)
    table = Editable(x if isinstance(x, dict) else fit.columns_of(x))
    plain = means_of(fit, x, offset)
    if plain.unseen:
        raise ValueError(f"No training row had {plain.unseen[0]}, so no effect is known there.")
    share, offset = np.asarray(weigh(weight, len(plain.values)).weight, float), _bare(offset)

    def change(after: Means, before: Means, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return weight @ (after.values - before.values), after.total(weight) - before.total(weight)

    def of_column(place: int) -> Iterator[tuple[str, tuple[np.ndarray, np.ndarray]]]:
        name = require_not_strata(fit, table.names[place])
        if (levels := levels_of(fit, table, place, offset)) is not None:
            each = (
                means_of(fit, table.with_cells(place, np.full(len(share), row)), offset)
                for _, row in levels
            )
            first = next(each)
            for level, means in zip(levels[1:], each, strict=True):
                yield f"{name}[{level.name}]", change(means, first, share / share.sum())
            return
        if (found := _differences(fit, table, place, offset)) is None:
            warn(
                f"The prediction has no slope in {name!r}: it jumps, or does not change. Compare "
                "two values with Laplace.contrast."
            )
            yield name, change(plain, plain, share * np.nan)
            return
        after, before, width = found
        known = np.where(np.isnan(width), 0, share)
        yield name, change(after, before, np.nan_to_num(known / known.sum() / width))

    wanted = _fixed_columns(fit, table) if columns is None else np.ravel(np.array(columns, object))
    effects = [effect for name in wanted for effect in of_column(table.place(name))]
    if not effects:
        raise ValueError("x has no column that varies and has a fixed effect.")
    names = [each for name, _ in effects for each in _named(name, fit, plain)]
    values, slopes = map(np.concatenate, zip(*(numbers for _, numbers in effects), strict=True))
    pair = (
        dict(zip(names, a.astype(estimates.df.dtype), strict=True))
        for a in (values, errors_of(slopes, estimates))
    )
    title = _titled("Average marginal effects", fit)
    return Derived(*pair, estimates.df, title, tuple(names))  # type: ignore[call-arg, arg-type]


def _titled(title: str, fit: Fit) -> str:
    return "; ".join(filter(None, [title, positive_class(fit)]))


def _bare(offset: Any) -> Any:
    """Without a pandas index, which an edited table may have lost."""
    return offset if offset is None or np.ndim(offset) != 1 else np.asarray(offset)


def contrast(
    fit: Fit, estimates: Estimates, rows: Sequence[Any], offset: Any, ratio: bool, average: bool
) -> Derived:
    """See `Laplace.contrast`."""
    a, b = (means_of(fit, each, offset) for each in rows)
    if unseen := a.unseen + b.unseen:
        raise ValueError(f"No training row had {unseen[0]}, so no contrast is known there.")
    sizes, per_row = (len(a.values), len(b.values)), a.values.shape[1] * len(estimates.determined)
    if not average and sizes[0] != sizes[1] and min(sizes) > 1:
        raise ValueError(f"a has {sizes[0]} rows but b has {sizes[1]}. Give as many, or one.")

    if not (average or min(sizes) == 1):
        require_one_order(a=rows[0], b=rows[1])
    if stratified(fit):
        first, second = (strata_for(fit, each, offset) for each in rows)
        if not np.array_equal(first, second) and np.ptp(np.append(first, second)):
            raise ValueError(_ACROSS_STRATA)

    def compared(values: Sequence[np.ndarray], slopes: Sequence[np.ndarray]) -> np.ndarray:
        if ratio:
            slopes = [own / value[..., None] for own, value in zip(slopes, values, strict=True)]
        estimate = values[0] / values[1] if ratio else values[0] - values[1]
        return np.stack(
            [estimate, errors_of(slopes[0] - slopes[1], estimates) * (estimate if ratio else 1)]
        )

    if average:
        slopes = [each.total(np.full(n, 1 / n)) for each, n in zip((a, b), sizes, strict=True)]
        numbers = compared([a.values.mean(axis=0), b.values.mean(axis=0)], slopes).reshape(
            2, *a.shape
        )
    else:
        count, parts = max(sizes), []
        for block in np.array_split(
            np.arange(count), min(count, 1 + count * per_row // _FLOATS_AT_ONCE)
        ):
            pairs = [(each, block % n) for each, n in zip((a, b), sizes, strict=True)]
            parts.append(compared([m.values[i] for m, i in pairs], [m.each(i) for m, i in pairs]))
        numbers = np.concatenate(parts, axis=1).reshape(2, count, *a.shape)
    estimate, se = host(numbers.astype(estimates.df.dtype))
    title = _titled("Ratio, a / b" if ratio else "Contrast, a - b", fit)
    return Derived(estimate, se, estimates.df, title, (), ratio)
