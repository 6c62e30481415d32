"""Chooses between linear, logarithmic and categorical axes."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from jaxml._input.checks import one_of
from jaxml.plot._text import distinct, literal

_WIDE = 100


def is_numeric(values: Sequence[Any]) -> bool:
    """Whether all the values have a place on a number line."""
    items = [v.item() if getattr(v, "shape", None) == () else v for v in values]
    return all(
        isinstance(v, numbers.Real) and not isinstance(v, bool) and np.isfinite(float(v))
        for v in items
    )


def main_axis(grid: dict[str, Any], along: str | None) -> str:
    """The keyword to put on the x-axis: by default, the longest of those that hold numbers."""
    if along is not None:
        one_of("along", along, tuple(grid))
        return along
    return max(grid, key=lambda k: (len(grid[k]) > 1, is_numeric(grid[k]), len(grid[k])))


def place(ax: Axes, values: Sequence[Any]) -> np.ndarray:
    """Makes the x-axis suit a grid's values, and returns their positions on it."""
    if not is_numeric(values):
        names = [literal(name) for name in distinct(values)]
        ax.xaxis.update_units(names)
        places = np.asarray(ax.convert_xunits(names), float)
        ax.update_datalim([(-0.3, 0), (places.max() + 0.3, 0)], updatey=False)
        slant(ax, names)
        return places
    places = np.array([float(value) for value in values])
    every = np.unique(np.concatenate([places, drawn(ax, 0)]))
    positive, whole = every[every > 0], not np.any(every % 1)
    if every[0] < 0 or not _geometric(positive):
        if whole and ax.get_xscale() == "linear":
            ax.xaxis.set_major_locator(whole_ticks())
        return places
    if every[0] > 0:
        ax.set_xscale("log")
        if every[-1] < _WIDE * every[0]:  # Matplotlib would label so many ticks that they overlap.
            ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            ax.xaxis.set_major_formatter("{x:g}")
            ax.xaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        # 0 sits a little to the left of the logarithmic part.
        first = 10 ** np.floor(np.log10(positive[0]))
        ax.set_xscale("symlog", linthresh=first, linscale=np.log10(positive[-1] / first) / 7)
    if whole and len(every) <= 8 and every[-1] < 1e4:
        ax.set_xticks(every, [f"{value:g}" for value in every])
        ax.xaxis.set_minor_locator(ticker.NullLocator())
    return places


def whole_ticks() -> ticker.Locator:
    """Ticks at round whole numbers."""
    return ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)


def _geometric(values: np.ndarray) -> bool:
    """Whether sorted positive values span a wide range, more evenly in their logarithms."""
    if len(values) < 3 or values[-1] < 10 * values[0]:
        return len(values) == 2 and values[-1] >= _WIDE * values[0]
    linear, logarithmic = (np.diff(v).max() / np.ptp(v) for v in (values, np.log(values)))
    return bool(logarithmic < linear)


def slant(ax: Axes, names: Sequence[str]) -> None:
    """Slants the x-axis's names if they would not fit side by side."""
    inches = ax.bbox.width / ax.figure.dpi
    if len(names) * (max(map(len, names)) + 1) > 11 * inches:
        steep = len(names) > 3 * inches
        for text in ax.get_xticklabels():
            text.set(rotation=90 if steep else 40, ha="right", rotation_mode="anchor")
            text.set_verticalalignment("center" if steep else "top")


def drawn(ax: Axes, axis: int) -> np.ndarray:
    """One coordinate of all the finite points on the lines that the Axes hold."""
    lines = [line for line in ax.lines if line.get_transform() is ax.transData]
    values = np.concatenate([[], *(np.asarray(line.get_xydata())[:, axis] for line in lines)])
    return values[np.isfinite(values)]


def scale_y(ax: Axes, values: np.ndarray) -> None:
    """Makes the y-axis logarithmic if the values are of very different sizes."""
    if not len(values):
        return
    low, high = values.min(), values.max()
    if low > 0 and high > _WIDE * low:
        ax.set_yscale("log")
    elif low < -10 and 0 < high <= 1:  # As with r2, whose worst values would flatten its best.
        ax.set_yscale("symlog", linthresh=1, linscale=max(1, np.log10(-low) / 2))
        ax.yaxis.set_major_formatter("{x:g}")
    elif low <= 0 and ax.get_yscale() == "log":
        ax.set_yscale("linear")
