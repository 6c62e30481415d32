"""Coefficients along a grid of penalties."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxml._core.fit import positive_class
from jaxml._core.status import usable
from jaxml._input.checks import count, one_of
from jaxml.plot import _scales
from jaxml.plot._canvas import FAINT, GREY, Style, canvas, concrete, crosses, finish, key, palette
from jaxml.plot._terms import outputs, quantity, spreads
from jaxml.plot._text import entry, short
from jaxml.selection import CoefficientPath

_DASHES = ("-", "--", ":", "-.")


def coefficient_path(
    path: CoefficientPath,
    *,
    x: Any = None,
    top: int = 10,
    at: Mapping[str, Any] | None = None,
    along: str | None = None,
    output: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Each coefficient against the penalty.

    Up to four classes or targets get a style of line each. With more, each term's line is the norm
    of its coefficients, unless `output` picks one.

    Args:
        path: From `jm.coefficient_path`.
        x: The features. Each coefficient is then multiplied by its column's standard deviation,
            so that columns in different units can be compared.
        top: How many terms to colour and name. They are those with the largest share of the
            coefficients' size along the path, and the rest are grey.
        at: Keywords such as `cv.best`. A vertical line marks the one on the x-axis, and the others
            pick their values from a grid of several keywords.
        along: The keyword on the x-axis: by default the longest that holds numbers.
        output: The one class or target to draw.
        ax: Where to draw. By default, a new figure.
    """
    path = concrete("path", path, CoefficientPath, "jm.coefficient_path")
    if not path.grid:
        raise ValueError("path has no grid, so there is nothing to draw it along.")
    along, at, top = _scales.main_axis(path.grid, along), dict(at or {}), count("top", top, 0)
    for name in at:
        one_of("A keyword of at", name, tuple(path.grid))
    crossed = {along: path.grid[along]} if path.axes.listed else path.grid
    index = tuple(slice(None) if k == along else _position(k, v, at) for k, v in crossed.items())
    values, ok = path.grid[along], usable(path.status[index])
    coef = path.coef[index].reshape(len(values), len(path.terms), -1)
    coef = np.where(ok[:, None, None], coef, np.nan) * spreads(x, path.terms, path)[None, :, None]
    shape = path.intercept.shape[len(path.axes.shape) :]
    coef, names, what = _lines(coef, outputs(path.predictor, shape), output, quantity(x))
    sizes = np.nan_to_num(abs(coef)).sum(axis=2)
    shares = (sizes / np.maximum(sizes.sum(axis=1, keepdims=True), 1e-300)).sum(axis=0)
    named = np.argsort(-shares, kind="stable")[:top]

    ax = canvas(ax, names=[path.terms[term] for term in named])
    places = _scales.place(ax, values)
    order = np.argsort(places, kind="stable")
    places, coef, ok = places[order], coef[order], ok[order]
    dots: Style = {"marker": "o", "ms": 3} if ok.sum() < 8 else {}
    ax.axhline(0, color=GREY, lw=0.6)
    rest = np.delete(coef, named, axis=1)
    for number, (name, dashes) in enumerate(zip(names, _DASHES, strict=False)):
        if rest.size:
            ax.plot(places, rest[..., number], color=FAINT, lw=0.8, ls=dashes, zorder=1, **dots)
        for term, colour in zip(named, palette(len(named)), strict=True):
            text = "" if number else entry(path.terms[term])
            ax.plot(places, coef[:, term, number], color=colour, ls=dashes, label=text, **dots)
        if len(names) > 1:
            ax.plot([], [], color="black", ls=dashes, label=entry(name), gid="key")
    if rest.size:
        ax.plot([], [], color=FAINT, label=f"{rest.shape[1]} other" + "s" * (rest.shape[1] > 1))
    if along in at:
        numeric = _scales.is_numeric(values) and _scales.is_numeric([at[along]])
        mark = at[along] if numeric else places[_position(along, values, at)]
        ax.axvline(mark, color=GREY, lw=1, ls=(0, (6, 3)))
        key(ax, f"{short(along)} = {short(at[along])}", color=GREY, lw=1, ls=(0, (6, 3)))
    crosses(ax, places[~ok], "black", "the fit failed")
    if note := positive_class(path):
        what += f"\n({note})"
    return finish(ax, short(along), what, beside=True)


def _position(name: str, values: Any, at: dict[str, Any]) -> int:
    """Which of a keyword's values `at` picks."""
    if name not in at and len(values) == 1:
        return 0
    for position, value in enumerate(values):
        if name in at and np.array_equal(value, at[name]):
            return position
    raise ValueError(
        f"The grid varies {name!r}. Pick one of its values exactly, as in "
        f"at={{{name!r}: {values[0]!r}}}."
    )


def _lines(
    coef: np.ndarray, names: dict[Any, Any], output: Any, what: str
) -> tuple[np.ndarray, list[Any], str]:
    """The lines to draw for each term, their names, and the label of the y-axis."""
    if output is not None:
        one_of("output", output, tuple(names))
        return coef[..., [list(names).index(output)]], [None], f"{what} ({short(names[output])})"
    if len(names) > len(_DASHES):
        norm = np.linalg.norm(coef, axis=2, keepdims=True)
        return norm, [None], f"{what} (norm over {len(names)} outputs)"
    return coef, list(names.values()), what
