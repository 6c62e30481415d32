"""The predicted mean along one column, with its band."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import scipy
from matplotlib.axes import Axes

from jaxml._core.fit import positive_class
from jaxml._input.editing import Editable
from jaxml._input.frames import Labels
from jaxml._math.quantiles import t_critical
from jaxml.inference import Laplace
from jaxml.inference._effects import Level, levels_of, outputs_of, require_not_strata
from jaxml.inference._means import errors_of, means_of
from jaxml.plot._canvas import INK, MARKERS, canvas, concrete, finish, palette
from jaxml.plot._text import entry, literal, short

_POINTS, _MOST_ROWS, _MOST_CURVES = 60, 500, 12


def effect(
    errors: Laplace,
    x: Any,
    column: Hashable,
    *,
    by: Hashable = None,
    level: float = 0.95,
    offset: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The prediction as one column varies, averaged over the rows' other columns.

    It goes through any formula or step, so a spline is drawn as its curve.

    Args:
        errors: The result of `jm.laplace`.
        x: The rows over which to average. Of many, 500 evenly spaced ones are used.
        column: The column to vary. One of labels gets a point for each level.
        by: A column with a curve for each of its levels, or for the quartiles of its numbers.
        level: The probability of the bands.
        offset: One number for all the rows, if the fit had offsets.
        ax: Where to draw. By default, a new figure.
    """
    errors = concrete("errors", errors, Laplace, "jm.laplace")
    table = Editable(x if isinstance(x, dict) else errors.fit.columns_of(x))
    place, levels = table.place(column), levels_of(errors.fit, table, table.place(column), offset)
    name = require_not_strata(errors.fit, table.names[place])
    values = np.zeros(1) if levels else np.asarray(table.column(place))
    grid: Any = levels or np.linspace(np.nanmin(values), np.nanmax(values), _POINTS)
    curves = [
        (name, output, *numbers)
        for name, setting in _settings(errors, table, by, offset)
        for output, numbers in _curve(errors, table, [*setting, (place, grid)], level, offset)
    ]
    if len(curves) > _MOST_CURVES:
        raise ValueError(f"That makes {len(curves)} curves, and the limit is {_MOST_CURVES}.")
    ax = canvas(ax)
    for number, ((setting, output, mean, low, high), colour) in enumerate(
        zip(curves, palette(len(curves)), strict=True)
    ):
        if levels:
            places = np.arange(len(levels)) + 0.5 * ((number + 0.5) / len(curves) - 0.5)
            ax.vlines(places, low, high, color=colour)
            ax.plot(
                places,
                mean,
                MARKERS[number % len(MARKERS)],
                color=colour,
                label=entry(setting, output),
            )
        else:
            ax.fill_between(grid, low, high, color=colour, alpha=0.18, lw=0)
            ax.plot(grid, mean, color=colour, label=entry(setting, output))
    if levels:
        ax.set_xticks(range(len(levels)), [literal(short(a.name)) for a in levels])
        if sum(len(a.name) for a in levels) > 45:
            ax.set_xticklabels(ax.get_xticklabels(), rotation=30, ha="right")
        ax.set_xlim(-0.5, len(levels) - 0.5)
    else:
        rug = np.unique(np.nanquantile(values, np.linspace(0, 1, 201), method="nearest"))
        ax.plot(rug, 0 * rug, "|", color=INK, alpha=0.4, ms=9, transform=ax.get_xaxis_transform())
        ax.margins(x=0.01)
    what = "probability" if errors.fit.predictor.kind.startswith("logit") else "mean"
    what = "relative hazard" if errors.events is not None else what
    what = f"predicted {what}, with {100 * level:g}% interval"
    what += f"\n({note})" if (note := positive_class(errors.fit)) else ""
    title = None if by is None else literal(short(table.names[table.place(by)]))
    return finish(ax, short(name), what, title=title)


def _settings(
    errors: Laplace, table: Editable, by: Hashable, offset: Any
) -> list[tuple[Any, list[Any]]]:
    """Each curve's name, and the column with the one value that it holds fixed."""
    if by is None:
        return [(None, [])]
    if levels := levels_of(errors.fit, table, place := table.place(by), offset):
        return [(level.name, [(place, [level])]) for level in levels]
    values = np.asarray(table.column(place))
    distinct = np.unique(values[~np.isnan(values)])
    chosen = (
        distinct if len(distinct) <= 5 else np.unique(np.nanquantile(values, [0.25, 0.5, 0.75]))
    )
    return [(value, [(place, [value])]) for value in chosen]


def _curve(errors: Laplace, table: Editable, settings: list[Any], level: float, offset: Any) -> Any:
    """For each output, its means and their ends along the last setting's values."""
    first, points = table.column(0), len(settings[-1][1])
    n = len(first.codes if isinstance(first, Labels) else first)
    sample = np.unique(np.linspace(0, n - 1, min(n, _MOST_ROWS)).round().astype(int))
    size = points * len(sample)
    donors = [v.row for _, own in settings for v in own if isinstance(v, Level)]
    # Rows that have each level ride along at the end, to be copied from.
    x = table.rows(np.concatenate([np.tile(sample, points), donors]).astype(int))
    for place, values in settings:
        if isinstance(values[0], Level):
            cells = np.repeat([size + donors.index(v.row) for v in values], size // len(values))
            x = Editable(x).with_cells(place, np.append(cells, np.arange(size, size + len(donors))))
        else:
            x = Editable(x).with_numbers(
                place, np.resize(np.repeat(values, size // len(values)), size + len(donors))
            )
    means, owner = means_of(errors.fit, x, offset), np.arange(size + len(donors)) // len(sample)
    owner[size:] = -1
    shares = [(owner == point) / len(sample) for point in range(points)]
    mean = np.array(shares) @ means.values
    se = errors_of(np.array(list(map(means.total, shares))), errors.estimates.whole())
    width, kind = t_critical(level, errors.df) * se, errors.fit.predictor.kind
    with np.errstate(all="ignore"):  # The bands are symmetric in the link, and so stay in range.
        if kind.startswith("logit"):
            ends = [
                scipy.special.expit(scipy.special.logit(mean) + s * width / (mean * (1 - mean)))
                for s in (-1, 1)
            ]
        else:
            ends = [
                mean * np.exp(s * width / mean) if kind == "log_mean" else mean + s * width
                for s in (-1, 1)
            ]
    names = outputs_of(errors.fit, means) if means.shape else [None]
    return zip(names, np.transpose([mean, *ends], (2, 0, 1)), strict=True)
