"""Forest plots."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from jaxml._core.display import entries
from jaxml._core.fit import Fit, positive_class
from jaxml._input.checks import count
from jaxml._input.tables import names_or_positions
from jaxml._math.quantiles import tail_of
from jaxml.inference import BayesianLinear, Draws, Laplace
from jaxml.inference._contrasts import Contrasts
from jaxml.models._linear.predictor import LinearPredictor
from jaxml.plot._canvas import GREY, MARKERS, canvas, concrete, finish, palette
from jaxml.plot._terms import outputs, quantity, spreads
from jaxml.plot._text import distinct, entry, literal

Result = Fit | Laplace | Draws | BayesianLinear


class _Series(NamedTuple):
    """One output of one result. `rows` maps a term to its estimate and its interval's ends."""

    name: str
    rows: dict[str, np.ndarray]


def coefficients(
    result: Result | Mapping[str, Result],
    *,
    x: Any = None,
    level: float = 0.95,
    top: int = 30,
    sort: bool = False,
    intercept: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """A forest plot: one row per term, with a point for each class or target.

    Each level of a factor is drawn against the first, which is at 0.

    Args:
        result: A fit of a generalised linear model, tuned or not. Or, for intervals too, the result
            of `jm.laplace`, `jm.sample` or `jm.bayesian_linear`. Or a dict of several by name.
        x: The features. Each coefficient is then multiplied by its column's standard deviation,
            so that columns in different units can be compared. A level's is its indicator's.
        level: The probability of the intervals.
        top: The most terms to draw. The largest are kept, and the axis says so.
        sort: Whether to put the largest first, instead of keeping the order of the columns.
        intercept: Whether to draw the intercept too.
        ax: Where to draw. By default, a new figure.
    """
    several: Mapping[Any, Result] = result if isinstance(result, Mapping) else {None: result}
    favoured = {name: positive_class(getattr(one, "fit", one)) for name, one in several.items()}
    notes = set(favoured.values())
    if len(notes) > 1:
        several = {
            f"{name} ({note})" if (note := favoured[name]) else name: one
            for name, one in several.items()
        }
    series = [s for name, one in several.items() for s in _read(name, one, x, level, intercept)]
    sizes: dict[str, float] = {}
    for term, row in (item for one in series for item in one.rows.items()):
        sizes[term] = max(sizes.get(term, 0), abs(row[0]))
    if not sizes:
        raise ValueError("result has no coefficients to draw.")
    largest = sorted(sizes, key=lambda term: -sizes[term])[: count("top", top)]
    terms = largest if sort else [term for term in sizes if term in largest]

    ax = canvas(ax, height=1 + len(terms) * min(0.12 + 0.07 * len(series), 0.4), names=terms)
    ax.axvline(0, color=GREY, lw=0.8)
    for number, (one, colour) in enumerate(zip(series, palette(len(series)), strict=True)):
        middle, low, high = np.transpose([one.rows.get(term, [np.nan] * 3) for term in terms])
        y = np.arange(len(terms)) + 0.7 * ((number + 0.5) / len(series) - 0.5)
        marker = MARKERS[number % len(MARKERS)]
        ax.plot(middle, y, ls="", marker=marker, ms=4.5, color=colour, label=one.name)
        if np.isfinite(low).any():
            ax.hlines(y, low, high, color=colour)
    for stripe in range(1, len(terms), 2):
        ax.axhspan(stripe - 0.5, stripe + 0.5, color=GREY, alpha=0.08, lw=0, zorder=0)
    ax.set_yticks(range(len(terms)), [literal(term) for term in terms])
    ax.set_ylim(len(terms) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    linear = all(_is_linear(one) for one in several.values())
    what = quantity(x) if linear else "estimate"
    if not all(isinstance(one, Fit) for one in several.values()):
        what += f", with {100 * level:g}% interval"
    if any(map(_has_levels, several.values())):
        what += "\n(levels against the first)"
    if len(notes) == 1 and (note := notes.pop()):
        what += f"\n({note})"
    shown = f"the largest {len(terms)} of {len(sizes)} terms" * (len(terms) < len(sizes))
    return finish(ax, what, shown, beside=True)


def _is_linear(result: Any) -> bool:
    fit = getattr(result, "fit", result)
    return isinstance(fit, BayesianLinear) or isinstance(fit.settled().predictor, LinearPredictor)


def _has_levels(result: Result) -> bool:
    fit: Any = getattr(result, "fit", result)
    if isinstance(fit, BayesianLinear):
        return False
    fit = fit.settled()
    factors = fit.predictor.features.encoding.factors if _is_linear(fit) else ()
    return any(factor.referenced for factor in factors) or bool(Contrasts.of(fit).firsts.size)


def _read(name: Any, result: Any, x: Any, level: float, intercept: bool) -> list[_Series]:
    if not isinstance(result, Draws):
        result = concrete("result", result, Result, "jm.fit, jm.laplace or jm.bayesian_linear")
    fit: Any = getattr(result, "fit", result)
    if isinstance(fit, Fit) and not fit.usable:
        raise ValueError(f"The fit failed ({fit.status}), so its coefficients mean nothing.")
    if isinstance(result, Fit):
        if not _is_linear(result):
            raise ValueError(
                "The fit is not of a generalised linear model, so it has no coefficients. To draw "
                "its parameters, pass the result of jm.laplace."
            )
        result = fit = result.settled()
        values = Contrasts.of(fit)(entries(fit.params))
        ends: list[Any] = [values * np.nan] * 2
    elif isinstance(result, Laplace):
        values, _, *ends = result._reported(level)
    elif isinstance(result, Draws):
        numbers, tail = Contrasts.of(fit)(result._numbers), tail_of(level)
        values, ends = numbers.mean(axis=(1, 2)), [*np.quantile(numbers, [tail, 1 - tail], (1, 2))]
    else:
        values, *ends = map(entries, (result.params, *result.interval(level)))
    rows = np.transpose([values, *ends])
    if not _is_linear(result):
        if x is not None:
            raise ValueError("x rescales the coefficients of linear models only. Leave it out.")
        return [_Series(entry(name), dict(zip(distinct(result.names), rows, strict=True)))]
    width, shape = len(fit.params.coef), np.shape(fit.params.intercept)
    if isinstance(fit, BayesianLinear):
        terms = names_or_positions(fit.columns, width)
        labels: list[Any] = [None]
    else:
        terms = fit.predictor.terms
        labels = list(outputs(fit.predictor, shape).values())
    table = rows[: (width + 1) * len(labels)].reshape(width + 1, len(labels), 3)
    first, table = table[width:], table[:width] * spreads(x, terms, fit)[:, None, None]
    if intercept:
        terms, table = ["intercept", *terms], np.concatenate([first, table])
    return [
        _Series(entry(name, label), dict(zip(distinct(terms), table[:, j], strict=True)))
        for j, label in enumerate(labels)
    ]
