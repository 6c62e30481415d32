"""ROC and precision-recall curves."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from jaxml import metrics
from jaxml._input import tables
from jaxml._input.checks import require
from jaxml._input.columns import class_order, header
from jaxml._input.indexes import require_one_order
from jaxml.metrics._labels import classes_of, columns_of
from jaxml.metrics._rows import weigh
from jaxml.plot._canvas import GREY, Style, canvas, finish, key, successive
from jaxml.plot._labels import vector
from jaxml.plot._text import entry, short

_CHANCE: Style = {"ls": ":", "lw": 1, "zorder": 1}


class _Contest(NamedTuple):
    """One class against the rest."""

    name: Any
    scores: np.ndarray
    positive: np.ndarray
    colour: Any


def roc(
    scores: Any,
    target: Any,
    *,
    weight: Any = None,
    classes: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The true against the false positive rate, with the area under the curve in the legend.

    Args:
        scores: Shape `(n,)`: anything that rises with the chance of the positive class. Or
            `(n, classes)`, as from `jm.predict`: three or more are each drawn against the rest.
        target: True labels.
        weight: One per row.
        classes: What the columns stand for, such as `fit.classes`, or the negative and the
            positive class. By default, the labels' own order.
        label: Names these scores in the legend, among others on the same Axes.
        ax: Where to draw. By default, a new figure.
    """
    contests, weight, subject = _contests(scores, target, weight, classes)
    ax = canvas(ax)
    for name, values, positive, colour in contests:
        points = metrics.roc_curve(values, positive, weight=weight)
        area = float(metrics.roc_auc(values, positive, weight=weight))
        ax.plot(*map(np.asarray, points[:2]), color=colour, label=_entry(label, name, "AUC", area))
    if "chance" not in ax.get_legend_handles_labels()[1]:
        ax.plot([0, 1], [0, 1], color=GREY, label="chance", gid="key", **_CHANCE)
    return _finish(ax, "false positive rate", f"true positive rate{subject}")


def precision_recall(
    scores: Any,
    target: Any,
    *,
    weight: Any = None,
    classes: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Precision against recall, in steps whose area is the average precision in the legend.

    The arguments are those of `roc`. A dotted line marks the precision of guessing, which is the
    share of positive rows.
    """
    contests, weight, subject = _contests(scores, target, weight, classes)
    ax = canvas(ax)
    for name, values, positive, colour in contests:
        points = metrics.precision_recall_curve(values, positive, weight=weight)
        precision, recall, _ = map(np.asarray, points)
        area = float(metrics.average_precision(values, positive, weight=weight))
        # No threshold has the first point's precision of 1, so the first step starts level.
        heights, text = np.append(precision[1], precision[1:]), _entry(label, name, "AP", area)
        (line,) = ax.plot(recall, heights, drawstyle="steps-pre", color=colour, label=text)
        colour = GREY if len(contests) == 1 else line.get_color()
        ax.plot([0, 1], [precision[-1]] * 2, color=colour, **_CHANCE)
    key(ax, "chance", color=GREY, **_CHANCE)
    return _finish(ax, f"recall{subject}", "precision")


def _contests(
    scores: Any, target: Any, weight: Any, classes: Any
) -> tuple[list[_Contest], Any, str]:
    """The curves to draw, the weights, and a note of the positive class."""
    require_one_order(scores=scores, target=target, weight=weight)
    names, given = header("scores", scores), target
    scores, target = np.asarray(tables.numbers("scores", scores)), vector("target", target)
    scores = scores[:, 0] if scores.shape[1:] == (1,) else scores
    weight = vector("weight", weight, tables.numbers)
    width = columns_of("scores", scores, target)
    rows = weigh(weight, len(target), target=given)
    known = classes_of(rows, classes, None, target=target).tolist()
    if order := class_order(names, known):
        scores = scores[:, order]
    if len(known) < 2:
        raise ValueError(f"A curve needs rows of two classes, but target has only {known}.")
    if len(known) != width:
        raise ValueError(
            f"scores of shape {scores.shape} stand for {width} classes, but there are "
            f"{len(known)}: {known[:10]}. Give a column per class, and list them all in classes=."
        )
    counts = rows.weight != 0
    require(np.isin(target, known) | ~counts, "target", target, f"be one of {known[:10]}")
    if absent := [label for label in known if not (target[counts] == label).any()]:
        raise ValueError(f"target has no row of the classes {absent}, so a curve is undefined.")
    if width == 2:
        subject = f" (positive: {short(known[1])})"
        last = scores.reshape(len(scores), -1)[:, -1]
        return [_Contest(None, last, target == known[1], None)], weight, subject
    colours = successive(width)
    contests = [_Contest(c, scores[:, j], target == c, colours[j]) for j, c in enumerate(known)]
    return contests, weight, " (one vs rest)"


def _entry(label: Any, name: Any, measure: str, area: float) -> str:
    who = entry(label, name)
    return f"{who} ({measure} {area:.3f})" if who else f"{measure} {area:.3f}"


def _finish(ax: Axes, x: str, y: str) -> Axes:
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    return finish(ax, x, y)
