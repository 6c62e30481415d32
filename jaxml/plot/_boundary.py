"""The regions that a classifier or a clustering gives to each class."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxml._core.fit import Fit
from jaxml._input import tables
from jaxml._input.checks import count, require
from jaxml._input.frames import is_raw
from jaxml._input.indexes import require_one_order
from jaxml._input.labels import Categories, categories_of, in_order, require_one_spelling
from jaxml.fitting._api import from_output
from jaxml.models._bayes.counted_classes import CountedPredictor
from jaxml.plot._canvas import GREY, INK, MARKERS, Style, canvas, concrete, finish, palette
from jaxml.plot._labels import vector
from jaxml.plot._text import entry, literal, short

_CELLS_AT_ONCE = 2**22
_HUGE = 1e100


def decision_boundary(
    fit: Fit,
    x: Any,
    y: Any = None,
    *,
    columns: Sequence[Any] | None = None,
    held: Mapping[Any, float] | None = None,
    labelled: Any = None,
    resolution: int = 300,
    ax: Axes | None = None,
) -> Axes:
    """The most probable class over the plane of two columns, under the rows of `x`.

    With more than two columns, the regions are a slice at fixed values of the others, which the
    title states. The rows are not in that slice, so one may be classified rightly and still be
    drawn in the wrong region.

    Args:
        fit: A classifier or a clustering.
        x: Rows with all the columns that the fit was given.
        y: Their true labels. Without them, rows are coloured as the fit classifies them.
        columns: The two to draw, by name or by position. By default, the first two.
        held: Values for the other columns, by name or by position. By default, their medians.
        labelled: False for the rows whose `y` is unknown, which are drawn grey.
        resolution: How many points along each axis are classified.
        ax: Where to draw. By default, a new figure.
    """
    fit = concrete("fit", fit, Fit, "jm.fit")
    if fit.classes is None or fit.predictor.kind in ("mean", "log_mean"):
        raise ValueError("The fit is not of a classifier or a clustering, so it has no boundary.")
    if fit.has_offset:
        raise ValueError("The fit had an offset, so its boundary differs from row to row.")
    require_one_order(x=x, y=y, labelled=labelled)
    x = tables.with_columns(x, fit.columns)
    if is_raw(x):
        raise ValueError(
            "x must hold dense numbers with no gaps, for a boundary to run through them."
        )
    rows = np.asarray(tables.numbers("x", x))
    if rows.ndim != 2 or rows.shape[1] < 2 or not len(rows):
        raise ValueError(f"x must have rows of two columns or more, but its shape is {rows.shape}.")
    assigned = _logits(fit, rows).argmax(axis=1)
    rows = rows if rows.dtype.kind == "f" else rows.astype(float)
    width = rows.shape[1]
    names = tuple(tables.column_names(x) or fit.columns or tables.names_or_positions(None, width))
    pair = _pair(columns, names)
    base, note = _held(rows, names, pair, held or {})
    known, labels = _labels(y, labelled, len(rows))
    across, up = (_ticks(fit, rows[:, j], count("resolution", resolution, 2)) for j in pair)
    scores = _over_plane(fit, base, pair, across, up)

    ax = canvas(ax)
    classes, clusters = list(fit.classes), fit.predictor.kind == "clusters"
    categories = categories_of("y", y)
    given = [] if labels is None else in_order(np.unique(labels[known]).tolist(), [categories])
    if not clusters:
        if given and not set(given) & set(classes):
            raise ValueError(f"y holds {given[:5]}, but the fit's classes are {classes[:5]}.")
        classes += [label for label in given if label not in classes]
    meant = categories, Categories(fit.classes)
    require_one_spelling("y", given if clusters else classes, meant)
    colours = palette(len(classes))
    _regions(ax, across, up, scores, colours)
    points = rows[:, pair]
    size = float(np.clip(6000 / len(rows), 5, 32))
    style: Style = {"s": size, "edgecolors": "white", "linewidths": 0.5 * (size > 8), "zorder": 3}
    style["rasterized"] = len(rows) > 5000
    if not known.all():
        ax.scatter(*points[~known].T, color=GREY, alpha=0.6, label="unlabelled", **style)
        style["s"] = max(size, 36)
    if clusters and labels is not None:
        # Clusters are not classes: colour shows the one, and shape the other.
        for number, label in enumerate(given):
            mine, marker = known & (labels == label), MARKERS[number % len(MARKERS)]
            shades = np.array(colours)[assigned[mine]]
            ax.scatter(*points[mine].T, color=shades, marker=marker, **style)
            ax.scatter([], [], color=GREY, marker=marker, label=entry(label), **style)
    else:
        for number, label in enumerate(classes):
            mine = known & (assigned == number if labels is None else labels == label)
            text = entry(f"cluster {label}" if clusters else label)
            marker = MARKERS[number % len(MARKERS)]
            ax.scatter(*points[mine].T, color=colours[number], marker=marker, label=text, **style)
    ax.set(xlim=across[[0, -1]], ylim=up[[0, -1]])
    if note:
        ax.set_title(literal(note), fontsize="small")
    return finish(
        ax, *(short(names[j]) for j in pair), markerscale=(32 / size) ** 0.5 if known.all() else 1
    )


def _position(argument: str, column: Any, names: tuple[Any, ...]) -> int:
    if column in names:
        return names.index(column)
    if isinstance(column, int | np.integer) and -len(names) <= column < len(names):
        return int(column) % len(names)
    raise ValueError(f"{argument} names {column!r}, but x's columns are {list(names[:20])}.")


def _pair(columns: Any, names: tuple[Any, ...]) -> list[int]:
    if columns is None:
        return [0, 1]
    pair = [] if np.isscalar(columns) else [_position("columns", c, names) for c in columns]
    if len(pair) != 2 or pair[0] == pair[1]:
        raise ValueError(f"columns must be two different columns, but it is {columns!r}.")
    return pair


def _held(
    rows: np.ndarray, names: tuple[Any, ...], pair: list[int], held: Mapping[Any, float]
) -> tuple[np.ndarray, str]:
    """A row with the values of the columns that are not drawn, and a note that states them."""
    # The lower median is a value that occurs, which matters for indicators.
    base = np.quantile(rows, 0.5, axis=0, method="lower")
    fixed = {_position("held", column, names): value for column, value in held.items()}
    for j, value in fixed.items():
        name = f"held[{names[j]!r}]"
        if j in pair:
            raise ValueError(f"{name} fixes a column that is drawn.")
        base[j] = tables.numbers(name, value)
        require(np.isfinite(base[j]), name, value, "be finite")
    others = [j for j in range(len(names)) if j not in pair]
    stated = others if len(others) <= 2 else list(fixed)
    parts = [f"{short(names[j])} = {short(base[j])}" for j in stated]
    if rest := len(others) - len(stated):
        parts.append(f"the median of {rest} other column" + "s" * (rest > 1))
    separator = ", " if sum(map(len, parts)) < 55 else ",\n"
    return base, f"held at {separator.join(parts)}" if parts else ""


def _labels(y: Any, labelled: Any, n: int) -> tuple[np.ndarray, Any]:
    """Which rows have a label, and the labels."""
    known = np.ones(n, bool)
    if labelled is not None:
        known = vector("labelled", labelled, tables.numbers) != 0
        if len(known) != n:
            raise ValueError(f"labelled has {len(known)} rows but x has {n}.")
        y = tables.filled(y, known)
    labels = vector("y", y)
    if labels is not None:
        if len(labels) != n:
            raise ValueError(f"y has {len(labels)} rows but x has {n}.")
        require(labels == labels, "y", labels, "have no missing values")
    return known, labels


def _family(fit: Fit) -> str | None:
    """The family of a naive Bayes fit that takes only counts, or only codes."""
    return fit.predictor.family if isinstance(fit.predictor, CountedPredictor) else None


def _ticks(fit: Fit, values: np.ndarray, resolution: int) -> np.ndarray:
    coded = _family(fit) in ("bernoulli", "categorical")
    margin = 0.49 if coded else 0.06 * float(np.ptp(values)) or 0.5
    return np.linspace(float(values.min()) - margin, float(values.max()) + margin, resolution)


def _logits(fit: Fit, rows: np.ndarray) -> np.ndarray:
    """Each class's logit less the largest. Unlike probabilities, these do not saturate."""
    raw = np.asarray(from_output(fit, rows, None, lambda raw: raw), float).reshape(len(rows), -1)
    if np.isnan(raw).any():
        raise ValueError(f"The fit predicts NaN, so it has no classes. Its status: {fit.status}.")
    logits = np.hstack([np.zeros_like(raw), raw]) if fit.predictor.kind == "logit" else raw
    logits = np.clip(logits, -_HUGE, _HUGE)
    return logits - logits.max(axis=1, keepdims=True)


def _over_plane(fit: Fit, base: np.ndarray, pair: list[int], across: Any, up: Any) -> np.ndarray:
    """The logits, shape `(up, across, classes)`."""
    plane = np.stack(np.meshgrid(across, up), axis=-1).reshape(-1, 2)
    if (family := _family(fit)) is not None:
        plane = np.maximum(plane if family == "multinomial" else plane.round(), 0)
    logits = []
    for part in np.array_split(plane, 1 + len(plane) * len(base) // _CELLS_AT_ONCE):
        rows = np.tile(base, (len(part), 1))
        rows[:, pair] = part
        logits.append(_logits(fit, rows))
    return np.concatenate(logits).reshape(len(up), len(across), -1)


def _regions(ax: Axes, across: Any, up: Any, scores: np.ndarray, colours: list[Any]) -> None:
    """Fills and outlines where each class leads. Interpolating its lead keeps the edges smooth."""
    ranked = np.sort(np.pad(scores, [(0, 0), (0, 0), (1, 0)], constant_values=-_HUGE), axis=-1)
    winner = scores.argmax(axis=-1)
    for number in np.unique(winner):
        lead = scores[..., number] - np.where(winner == number, ranked[..., -2], ranked[..., -1])
        lead = np.where(winner == number, np.maximum(lead, 1 / _HUGE), np.minimum(lead, -1 / _HUGE))
        ax.contourf(across, up, lead, [0, np.inf], colors=[colours[number]], alpha=0.18)
        if (lead < 0).any():
            ax.contour(across, up, lead, [0], colors=INK, linewidths=0.7)
