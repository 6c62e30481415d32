"""The Axes, and the colours, marks and legend that the pictures share."""

from collections.abc import Iterable
from typing import Any

import matplotlib
import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgba

from jaxml._core.fit import require_single
from jaxml._input.checks import is_traced
from jaxml._runtime.trees import host
from jaxml.plot._text import literal, short

Style = dict[str, Any]

INK, GREY, FAINT = "0.15", "0.5", "0.8"
MARKERS = "os^DvP<X>p"
_LONG_LEGEND = 8


def canvas(ax: Axes | None, height: float = 0, names: Iterable[str] = ()) -> Axes:
    """The user's Axes, or those of a new figure.

    That is at least `height` inches tall, and wide enough to have `names` beside the Axes.
    """
    if ax is None:
        width, usual = matplotlib.rcParams["figure.figsize"]
        width += max([0, *(0.08 * (len(short(name)) - 15) for name in names)])
        return pyplot.subplots(figsize=(width, max(usual, height)), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise ValueError(f"ax must be one Matplotlib Axes, but it is a {type(ax).__name__}.")
    return ax


def concrete(name: str, result: Any, kind: Any, source: str) -> Any:
    """A result with NumPy leaves, or an error that says what was passed in its place."""
    require_single(name, result)
    if not isinstance(result, kind):
        raise ValueError(f"{name} must come from {source}, but it is a {type(result).__name__}.")
    if is_traced(result):
        raise ValueError(f"{name} is traced. Plot outside jax.jit, jax.vmap and jax.grad.")
    return host(result)


def palette(count: int) -> list[Any]:
    """The style's colours while they last, else a range. Grey, for what is unnamed, is not one."""
    colours = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color", [])
    if count <= len(colours):
        return [to_rgba(INK if c == "#7f7f7f" else c) for c in map(to_hex, colours[:count])]
    return list(map(tuple, matplotlib.colormaps["turbo"](np.linspace(0.03, 0.97, count))))


def successive(count: int) -> list[Any]:
    """Colours for several lines: None, which takes the Axes' next, unless those would repeat."""
    repeat = count > len(matplotlib.rcParams["axes.prop_cycle"])
    return palette(count) if repeat else [None] * count


def drawable(values: Any) -> np.ndarray:
    """The values, with gaps for those so large that Matplotlib's transforms would overflow."""
    values = np.asarray(values, float)
    return np.where(abs(values) < 1e100, values, np.nan)


def key(ax: Axes, label: str, **style: Any) -> None:
    """Explains a style of line or mark in the legend, once however often it is drawn."""
    if literal(label) not in ax.get_legend_handles_labels()[1]:
        ax.plot([], [], label=literal(label), **{"color": INK, "gid": "key", **style})


def crosses(
    ax: Axes, places: Any, colour: Any, label: str, row: int = 0, marker: str = "x"
) -> None:
    """Marks places that have no value. They sit on the x-axis, so as not to pass for low values."""
    if len(places):
        heights, foot = np.full(len(places), 0.025 * row), ax.get_xaxis_transform()
        ax.plot(places, heights, marker, color=colour, transform=foot, clip_on=False, mew=1.5)
        key(ax, label, marker=marker, ls="")


def finish(ax: Axes, x: str | None, y: str | None, *, beside: bool = False, **options: Any) -> Axes:
    """Labels each axis, unless given None, and adds a legend with the keys last.

    A long legend goes beside the Axes. The options are those of `Axes.legend`.
    """
    for axis, label in (ax.xaxis, x), (ax.yaxis, y):
        if label is not None:
            axis.set_label_text(literal(label))
    pairs = zip(*ax.get_legend_handles_labels(), strict=True)
    entries = sorted(pairs, key=lambda pair: getattr(pair[0], "get_gid", str)() == "key")
    if beside or len(entries) > _LONG_LEGEND:
        options |= {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "borderaxespad": 0}
        options |= {"frameon": False, "ncols": 1 + len(entries) // 25}
    if entries:
        ax.legend(*zip(*entries, strict=True), **{"loc": "best", "fontsize": "small", **options})
    return ax
