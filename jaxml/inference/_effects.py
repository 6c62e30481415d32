"""Effects on the predicted mean, in the user's own columns, through any steps."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml._core.fit import Fit
from jaxml._data.encoding import Levels, as_labels
from jaxml._input.editing import Editable
from jaxml._input.frames import Labels
from jaxml._input.indexes import require_one_order
from jaxml._runtime.trees import host
from jaxml.inference._curvature import Estimates
from jaxml.inference._derived import Derived
from jaxml.inference._means import Means, errors_of, means_of
from jaxml.metrics._rows import weigh

MOST_LEVELS = 200
# The step of central differences in a column, in its standard deviations.
_NUDGE = 1e-4
_FLOATS_AT_ONCE = 2**20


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


def _fixed_columns(fit: Fit, table: Editable) -> list[Hashable]:
    """Those that the fit reads, but for the groupings of random effects, and strata."""
    predictor, steps = fit.predictor, getattr(getattr(fit.predictor, "features", None), "steps", ())
    others = {name for step in steps for name in step.groupings}
    unused = (
        predictor.unused(fit.columns) if fit.columns and not isinstance(table.source, dict) else ()
    )
    return [name for name in table.names if name not in unused and str(name) not in others]


def _named(name: str, fit: Fit, means: Means) -> list[str]:
    if not means.shape:
        return [name]
    outputs = fit.classes or getattr(fit.predictor, "targets", None) or range(means.values.shape[1])
    return [f"{name}[{output}]" for output in outputs]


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
        name = str(table.names[place])
        if (levels := levels_of(fit, table, place, offset)) is not None:
            each = (
                means_of(fit, table.with_cells(place, np.full(len(share), row)), offset)
                for _, row in levels
            )
            first = next(each)
            for level, means in zip(levels[1:], each, strict=True):
                yield f"{name}[{level.name}]", change(means, first, share / share.sum())
            return
        values = np.asarray(table.column(place))
        ends, step = (np.nanmin(values), np.nanmax(values)), _NUDGE * np.nanstd(values)
        step = np.minimum(step, np.where(values > 0, values * 1e-3, step)) if ends[0] > 0 else step
        step, ends = (step, ends) if ends[0] < ends[1] else (_NUDGE, (-np.inf, np.inf))
        low, high = (np.clip(values + sign * step, *ends) for sign in (-1, 1))
        known = np.where(np.isnan(values), 0, share)
        after, before = (means_of(fit, table.with_numbers(place, a), offset) for a in (high, low))
        yield name, change(after, before, np.nan_to_num(known / known.sum() / (high - low)))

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
    return Derived(*pair, estimates.df, "Average marginal effects", tuple(names))  # type: ignore[call-arg, arg-type]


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
    return Derived(
        estimate, se, estimates.df, "Ratio, a / b" if ratio else "Contrast, a - b", (), ratio
    )
