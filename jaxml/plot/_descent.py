"""An optimiser's path over a function of one or two parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxml._input import tables
from jaxml._input.checks import count
from jaxml.plot._canvas import GREY, INK, Style, canvas, finish, key, successive
from jaxml.plot._iterates import Landscape
from jaxml.plot._text import entry, short

_SIDE, _ALONG, _LEVELS = 120, 500, 12


def descent_path(
    fun: Callable[[Any], Any],
    start: Any = None,
    optimizer: Any = None,
    *,
    steps: int = 50,
    path: Sequence[Any] | None = None,
    names: str | Sequence[str] | None = None,
    limits: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """An optimiser's steps, over the contours of a function or, with one parameter, on its graph.

    Calling it again with the same function and Axes adds a path, and widens the picture to hold it.

    Args:
        fun: A JAX function from the parameters to a scalar. That of `jm.objective` is a sum over
            rows: divide it by their number for a learning rate to mean what it does in
            `solvers.descent`.
        start: The first parameters: any pytree of one or two numbers, such as `(0.0, 0.0)` for a
            line's slope and intercept. Precision follows it, as in `jm.minimize`.
        optimizer: An Optax optimiser, or a dict of several by name.
        steps: How many steps it takes.
        path: In place of `start` and `optimizer`, a list of the parameters at each step.
        names: What to call the parameters on the axes.
        limits: The range to draw: `(low, high)` for one parameter, or a pair of those for two. By
            default it holds the paths and the low points that they head for, but only the first
            steps of one that diverges.
        label: Names this path in the legend, among others on the same Axes.
        ax: Where to draw. By default, a new figure.
    """
    land, paths = _paths(fun, start, optimizer, count("steps", steps), path)
    size = len(land.names)
    given = [names] if isinstance(names, str) else land.names if names is None else list(names)
    if len(given) != size:
        raise ValueError(f"names has {len(given)} entries, but there are {size} parameters.")
    box = None if limits is None else _checked_limits(limits, size)
    heights = {name: land.values(points) for name, points in paths.items()}
    if not all(np.isfinite(values[0]) for values in heights.values()):
        raise ValueError("fun is not finite at the first parameters.")

    ax = canvas(ax)
    earlier = [a for a in [*ax.lines, *ax.collections] if a.get_gid() == "landscape"]
    for (name, points), colour in zip(paths.items(), successive(len(paths)), strict=True):
        _draw_path(ax, points, heights[name], entry(label, name), colour)
    if box is None:
        box = _surrounding(ax, land)
        if earlier:
            before = np.array([ax.get_xlim(), ax.get_ylim()][:size])
            box = np.stack([np.minimum(box, before)[:, 0], np.maximum(box, before)[:, 1]], axis=1)
    for artist in earlier:
        artist.remove()
    (_graph if size == 1 else _contours)(ax, land, box)
    key(ax, "start", marker="o", mfc="white", ls="")
    if any(line.get_gid() == "end" for line in ax.lines):
        key(ax, "end", marker="*", ms=11, mfc="white", ls="")
    if names is None and earlier:
        return finish(ax, None, None)
    return finish(ax, short(given[0]), short(given[1]) if size == 2 else "objective")


def _paths(
    fun: Any, start: Any, optimizer: Any, steps: int, path: Any
) -> tuple[Landscape, dict[Any, np.ndarray]]:
    if (start is None) != (optimizer is None) or (start is None) == (path is None):
        raise ValueError("Give either start and optimizer, or path.")
    if path is not None:
        if not hasattr(path, "__len__") or not len(path):
            raise ValueError("path must list the parameters at each step, but it has none.")
        path = path if isinstance(path, list | tuple) else np.asarray(tables.numbers("path", path))
        land = Landscape(fun, path[0], "path")
        return land, {None: np.array([land.flat(params) for params in path])}
    land = Landscape(fun, start, "start")
    several = optimizer if isinstance(optimizer, Mapping) and optimizer else {None: optimizer}
    return land, {name: land.descend(start, one, steps) for name, one in several.items()}


def _checked_limits(limits: Any, size: int) -> np.ndarray:
    box = np.asarray(tables.numbers("limits", limits), float)
    box = box[None] if box.ndim == 1 else box
    if box.shape != (size, 2) or not np.isfinite(box).all() or (box[:, 0] >= box[:, 1]).any():
        form = "(low, high)" if size == 1 else "((low, high), (low, high))"
        raise ValueError(f"limits must be {form}, finite and rising, but it is {limits!r}.")
    return box


def _draw_path(ax: Axes, points: np.ndarray, values: np.ndarray, name: str, colour: Any) -> None:
    finite = np.isfinite(values) & np.isfinite(points).all(axis=1)
    # A cycle may end above its start too, but it stays near.
    with np.errstate(over="ignore", invalid="ignore"):
        reach = abs(points - points[0]).max(axis=1)
    stride = reach[(reach > 0) & finite][:1].sum()
    diverged = not finite.all() or (values[-1] > values[0] and reach[-1] > 3 * stride)
    if diverged:
        kept = np.logical_and.accumulate(finite & (reach <= 1e3 * stride))
        kept[1:] |= kept[:-1] & finite[1:] & (abs(values[1:]) < 1e100)
        points, values = points[kept], values[kept]
        name = f"{name} (diverged)" if name else "diverged"
    xy = points if points.shape[1] == 2 else np.column_stack([points, values])
    role = "diverged" if diverged else "path"
    look: Style = {"marker": "o", "ms": 3, "lw": 1.1, "scalex": False, "scaley": False}
    (line,) = ax.plot(*xy.T, color=colour, label=name, gid=role, zorder=3 - diverged / 2, **look)
    colour = line.get_color()
    look |= {"color": colour, "mec": INK, "zorder": 4, "ms": 6, "mfc": "white"}
    ax.plot(*xy[0], **look)
    if not diverged:
        look |= {"marker": "*", "ms": 12, "mfc": colour}
        ax.plot(*xy[-1], gid="end", **look)


def _shown(ax: Axes, size: int) -> np.ndarray:
    """The points that the picture should hold: all of each path, or the first if it diverged."""
    shown = []
    for line in ax.lines:
        xy = np.asarray(line.get_xydata())
        if line.get_gid() == "path":
            shown.append(xy)
        elif line.get_gid() == "diverged":
            reach = abs(xy - xy[0])[:, :size].max(axis=1)
            shown.append(xy[np.logical_and.accumulate(reach <= 1.5 * reach[:2].max())][:6])
    return np.concatenate(shown)


def _goal(land: Landscape, points: np.ndarray) -> np.ndarray:
    """The first low point in the direction of a path's last step, or its end if there is none."""
    last = points[-1] - points[-2:][0]
    ahead = points[-1:] + np.geomspace(0.1, 1e6, _ALONG)[:, None] * last[None]
    return ahead[np.argmax(np.diff(land.values(ahead)) > 0)]


def _surrounding(ax: Axes, land: Landscape) -> np.ndarray:
    """Limits for the paths. Were one on a plateau to fill the picture, it would look steep."""
    size = len(land.names)
    paths = [np.asarray(line.get_xydata()) for line in ax.lines if line.get_gid() == "path"]
    goals = [_goal(land, xy[:, :size]) for xy in paths]
    points = np.vstack([_shown(ax, size)[:, :size], *goals])
    low, high = points.min(axis=0), points.max(axis=0)
    span = np.where(high > low, high - low, (high - low).max() or 1)
    low, high = low - 0.12 * span, high + 0.12 * span
    for goal in goals:  # Shows the far side of a minimum too.
        low, high = np.minimum(low, goal - 0.5 * span), np.maximum(high, goal + 0.5 * span)
    return np.stack([low, high], axis=1)


def _graph(ax: Axes, land: Landscape, box: np.ndarray) -> None:
    x = np.linspace(box[0, 0], box[0, 1], _ALONG)
    y = land.values(x[:, None])
    y = np.where(np.isfinite(y), y, np.nan)
    ax.plot(x, y, color=GREY, zorder=1, gid="landscape", scalex=False, scaley=False)
    visited = _shown(ax, 1)
    visited = visited[(visited[:, 0] >= x[0]) & (visited[:, 0] <= x[-1]), 1]
    every = np.append(y[np.isfinite(y)], visited)
    low, high = (every.min(), every.max()) if len(every) else (0, 1)
    margin = 0.06 * (high - low) or 1
    ax.set(xlim=box[0], ylim=(low - margin, high + margin))


def _contours(ax: Axes, land: Landscape, box: np.ndarray) -> None:
    x, y = np.meshgrid(*(np.linspace(low, high, _SIDE) for low, high in box))
    z = np.ma.masked_invalid(land.values(np.column_stack([x.ravel(), y.ravel()])).reshape(x.shape))
    ax.set(xlim=box[0], ylim=box[1])
    if z.count():
        # Levels that enclose areas growing as squares are evenly spaced rings round any bowl.
        levels = np.unique(np.quantile(z.compressed(), np.linspace(0, 1, _LEVELS + 2)[1:-1] ** 2))
        levels = _rounded(levels)
        rings = ax.contour(x, y, z, levels, colors="0.55", linewidths=0.7, linestyles="-", zorder=1)
        rings.set_gid("landscape")
        ax.clabel(rings, levels[1::2], fmt="%.10g", fontsize="x-small")


def _rounded(levels: np.ndarray) -> np.ndarray:
    """Each level as a round number, much nearer to it than its neighbours are."""
    if len(levels) < 2:
        return levels
    gaps = np.diff(levels)
    units = 10 ** np.floor(
        np.log10(np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps)) / 3)
    )
    return np.unique(np.round(levels / units) * units)
