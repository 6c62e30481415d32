"""Coefficients along a grid of penalties."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxml._checks import count, one_of
from jaxml.plot import _scales
from jaxml.plot._canvas import (
    FAINT,
    GREY,
    Style,
    canvas,
    concrete,
    crosses,
    key,
    legend,
    palette,
    titles,
)
from jaxml.plot._terms import quantity, spreads
from jaxml.plot._text import entry, short
from jaxml.selection import CoefficientPath
from jaxml.status import usable

_DASHES = ("-", "--", ":", "-.")


def coefficient_path(
    path: CoefficientPath,
    *,
    x: Any = None,
    top: int = 10,
    at: Mapping[str, Any] | None = None,
    along: str | None = None,
    output: Any = None,
    classes: Any = None,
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
        classes: The names of the classes or targets, in order, such as `fit.classes`. By default
            they are numbered from 0.
        ax: Where to draw. By default, a new figure.
    """
    path = concrete("path", path, CoefficientPath, "jm.coefficient_path")
    if not path.grid:
        raise ValueError("path has no grid, so there is nothing to draw it along.")
    along, at, top = _scales.main_axis(path.grid, along), dict(at or {}), count("top", top, 0)
    index = _slice(path.grid, along, at)
    values, ok = path.grid[along], usable(path.status[index])
    coef = path.coef[index].reshape(len(values), len(path.terms), -1)
    coef = np.where(ok[:, None, None], coef, np.nan) * spreads(x, path.terms)[None, :, None]
    coef, outputs, what = _outputs(coef, classes, output, quantity(x))
    sizes = np.nan_to_num(abs(coef)).sum(axis=2)
    shares = (sizes / np.maximum(sizes.sum(axis=1, keepdims=True), 1e-300)).sum(axis=0)
    named = np.argsort(-shares, kind="stable")[:top]

    ax = canvas(ax)
    places = _scales.place(ax, values)
    order = np.argsort(places, kind="stable")
    places, coef, ok = places[order], coef[order], ok[order]
    dots: Style = {"marker": "o", "ms": 3} if ok.sum() < 8 else {}
    ax.axhline(0, color=GREY, lw=0.6)
    rest = np.delete(coef, named, axis=1)
    for number, (name, dashes) in enumerate(zip(outputs, _DASHES, strict=False)):
        if rest.size:
            ax.plot(places, rest[..., number], color=FAINT, lw=0.8, ls=dashes, zorder=1, **dots)
        for term, colour in zip(named, palette(len(named)), strict=True):
            text = "" if number else entry(path.terms[term])
            ax.plot(places, coef[:, term, number], color=colour, ls=dashes, label=text, **dots)
        if len(outputs) > 1:
            ax.plot([], [], color="black", ls=dashes, label=entry(name), gid="key")
    if rest.size:
        ax.plot([], [], color=FAINT, label=f"{rest.shape[1]} other" + "s" * (rest.shape[1] > 1))
    if along in at:
        mark = _scales.place(ax, [at[along]])[0] if not _scales.is_numeric(values) else at[along]
        ax.axvline(mark, color=GREY, lw=1, ls=(0, (6, 3)))
        key(ax, f"{short(along)} = {short(at[along])}", color=GREY, lw=1, ls=(0, (6, 3)))
    crosses(ax, places[~ok], "black", "the fit failed")
    titles(ax, short(along), what)
    legend(ax, beside=True)
    return ax


def _slice(grid: dict[str, Any], along: str, at: dict[str, Any]) -> tuple[Any, ...]:
    """The index that keeps one axis of the grid whole, and picks a value on each of the others."""
    for name in at:
        one_of("A keyword of at", name, tuple(grid))

    def position(name: str, values: Any) -> int:
        if name not in at and len(values) == 1:
            return 0
        found = [i for i, v in enumerate(values) if name in at and np.array_equal(v, at[name])]
        if not found:
            raise ValueError(
                f"The grid also varies {name!r}. Pick one of its values exactly, as in "
                f"at={{{name!r}: {values[0]!r}}}."
            )
        return found[0]

    return tuple(slice(None) if k == along else position(k, v) for k, v in grid.items())


def _outputs(
    coef: np.ndarray, classes: Any, output: Any, what: str
) -> tuple[np.ndarray, list[str], str]:
    """The lines to draw for each term, their names, and the label of the y-axis."""
    width = coef.shape[2]
    if width == 1 and output is None:
        return coef, [""], what
    labels = tuple(range(width) if classes is None else np.asarray(classes).tolist())
    if len(labels) != width:
        raise ValueError(f"classes has {len(labels)} names, but each term has {width} outputs.")
    names = [f"output {label}" if classes is None else short(label) for label in labels]
    if output is not None:
        one_of("output", output, labels)
        number = labels.index(output)
        return coef[..., [number]], [""], f"{what} ({names[number]})"
    if width > len(_DASHES):
        return np.linalg.norm(coef, axis=2, keepdims=True), [""], f"{what} (norm of {width})"
    return coef, names, what
