"""The confusion matrix."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxml import metrics
from jaxml._input import tables
from jaxml._input.checks import one_of, same_shape
from jaxml._input.indexes import require_one_order
from jaxml.metrics._labels import classes_of
from jaxml.metrics._rows import weigh
from jaxml.plot._canvas import canvas
from jaxml.plot._labels import vector
from jaxml.plot._scales import slant
from jaxml.plot._text import distinct, literal

_MOST_WRITTEN, _MOST_NAMED = 15, 40
_SHARES = {
    "true": (1, "share of the true class"),
    "predicted": (0, "share of the predicted class"),
    "all": (None, "share of all rows"),
}


def confusion_matrix(
    prediction: Any,
    target: Any,
    *,
    weight: Any = None,
    classes: Any = None,
    normalize: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """How often each true class, in rows, was predicted as each class, in columns.

    Args:
        prediction: Labels, as from `jm.classify`.
        target: True labels.
        weight: One per row.
        classes: The classes in the order to draw them. By default, the labels' own order.
        normalize: Shows shares: of each `"true"` class, each `"predicted"` class, or `"all"` rows.
        ax: Where to draw. By default, a new figure.
    """
    one_of("normalize", normalize, (None, *_SHARES))
    require_one_order(prediction=prediction, target=target, weight=weight)
    given = {"prediction": prediction, "target": target}
    prediction, target = vector("prediction", prediction), vector("target", target)
    weight = vector("weight", weight, tables.numbers)
    same_shape(prediction=prediction, target=target)
    rows = weigh(weight, len(target), **given)
    classes = classes_of(rows, classes, None, prediction=prediction, target=target).tolist()
    matrix = np.asarray(
        metrics.confusion_matrix(prediction, target, weight=weight, classes=classes), float
    )
    names = distinct(classes)
    what = "rows" if weight is None else "weight"
    if normalize is not None:
        axis, what = _SHARES[normalize]
        totals = matrix.sum(axis=axis, keepdims=True)
        matrix = matrix / np.where(totals > 0, totals, np.nan)

    ax = canvas(ax, height=6.4 * (len(names) > 20), names=names)
    darkest = 1 if normalize in ("true", "predicted") else np.nanmax(matrix)
    image = ax.imshow(matrix, cmap="Blues", vmin=0, vmax=darkest, interpolation="nearest")
    if len(names) <= _MOST_WRITTEN:
        size = "medium" if len(names) <= 6 else "small" if len(names) <= 10 else "x-small"
        whole = not np.any(np.nan_to_num(matrix) % 1) and normalize is None
        decimals = 0 if whole else 2 if normalize else max(2 - int(np.floor(np.log10(darkest))), 0)
        for (row, col), value in np.ndenumerate(matrix):
            colour = "white" if value > 0.55 * darkest else "black" if value > 0 else "0.6"
            text = _number(value, decimals)
            ax.text(col, row, text, ha="center", va="center", color=colour, fontsize=size)
    if normalize is not None or len(names) > _MOST_WRITTEN:
        ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label=what)
    ticks = range(0, len(names), -(-len(names) // _MOST_NAMED))
    shown = [literal(names[tick]) for tick in ticks]
    ax.set_xticks(ticks, shown)
    ax.set_yticks(ticks, shown)
    if len(shown) > 20:
        ax.tick_params(labelsize="x-small")
    slant(ax, shown)
    ax.grid(False)
    ax.set(xlabel="predicted class", ylabel="true class")
    return ax


def _number(value: float, decimals: int) -> str:
    if np.isnan(value) or value == 0:
        return "0" if value == 0 else "n/a"
    least = 10.0**-decimals
    return literal(f"<{least:.{decimals}f}" if value < least / 2 else f"{value:,.{decimals}f}")
