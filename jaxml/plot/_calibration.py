"""Observed against predicted frequencies."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxml._input import tables
from jaxml._input.checks import count, require
from jaxml._input.indexes import require_one_order
from jaxml._math.quantiles import t_critical
from jaxml.metrics._labels import encode_scored
from jaxml.metrics._rows import scored
from jaxml.plot._bins import Bins
from jaxml.plot._canvas import GREY, canvas, concrete, finish, successive
from jaxml.plot._labels import vector
from jaxml.plot._text import entry, short
from jaxml.selection import CrossValidation


def calibration(
    predictions: Any,
    y: Any,
    *,
    bins: int = 10,
    level: float = 0.95,
    classes: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The observed against the predicted mean, in bins of equal counts, with intervals.

    Args:
        predictions: A cross-validation that kept its `"predictions"`, of which a grid's best
            candidate is drawn. Or held-out probabilities, `(n,)` or `(n, classes)`.
        y: The targets of those rows.
        bins: How many bins.
        level: The probability of the intervals, which for frequencies are Wilson's.
        classes: What the probabilities stand for. By default, the labels' own order.
        label: Names these predictions in the legend, among others on the same Axes.
        ax: Where to draw. By default, a new figure.
    """
    bins, critical, classifies = count("bins", bins), float(t_critical(level, np.inf)), True
    if isinstance(predictions, CrossValidation):
        cv = concrete("predictions", predictions, CrossValidation, "jm.cross_validate")
        layers, classes, classifies = _held_out(cv), cv.classes, cv.classes is not None
    else:
        require_one_order(predictions=predictions, y=y)
        layers = np.asarray(scored("predictions", predictions, y, None)[0])[None]
    if classifies:
        require(
            ~(layers < 0) & ~(layers > 1), "predictions", layers, "be probabilities, not logits"
        )
        first, target, rows = scored("predictions", np.nan_to_num(layers[0]), y, None)
        encoded = encode_scored("predictions", first, target, rows, classes)[1]
        codes, names = np.asarray(encoded.indices[0]), list(encoded.known)
        layers = (
            layers[..., -1:]
            if layers.ndim == 3 and len(names) == 2
            else layers.reshape(*layers.shape[:2], -1)
        )
        series = [
            (names[k], layers[..., k], codes == k % len(names)) for k in range(-layers.shape[2], 0)
        ]
    else:
        series = [(None, layers, vector("y", y, tables.numbers))]
        if layers.shape[1:] != series[0][2].shape:
            raise ValueError(
                f"y has shape {series[0][2].shape}, but the predictions have {layers.shape[1:]}."
            )
    ax, alone = canvas(ax), len(series) == 1
    for (name, predicted, observed), colour in zip(series, successive(len(series)), strict=True):
        held = ~np.isnan(predicted)
        pairs = predicted[held], np.broadcast_to(observed, held.shape)[held]
        each = Bins.of(*pairs, bins, held.sum() / held.any(axis=0).sum())
        (line,) = ax.plot(
            each.x, each.y, "o-", ms=4, color=colour, label=entry(label, None if alone else name)
        )
        ends = (
            _wilson(each, critical)
            if classifies
            else (each.y - critical * each.se, each.y + critical * each.se)
        )
        ax.vlines(each.x, *ends, color=line.get_color(), lw=1)
    low, high = min(ax.dataLim.min), max(ax.dataLim.max)
    limits = low - (high - low) / 20, high + (high - low) / 20
    if "calibrated" not in ax.get_legend_handles_labels()[1]:
        ax.axline(
            (low, low), slope=1, color=GREY, ls=":", lw=1, zorder=1, label="calibrated", gid="key"
        )
    ax.set(xlim=limits, ylim=limits, aspect="equal")
    subject = f" of {short(series[0][0])}" if classifies and alone else ""
    across, up = ("probability", "frequency") if classifies else ("mean", "mean")
    return finish(
        ax,
        f"predicted {across}{subject}",
        f"observed {up}, with {100 * level:g}% interval",
        loc="upper left",
    )


def _held_out(cv: CrossValidation) -> np.ndarray:
    """The predictions, with one first axis for any repeats and seeds."""
    if not isinstance(cv.predictions, np.ndarray):
        raise ValueError("The result has no array of predictions. Pass keep='predictions'.")
    own = (
        cv.predictions[np.unravel_index(cv.winner(), cv.axes.shape)]
        if cv.axes.shape
        else cv.predictions
    )
    if np.isnan(own).all():
        raise ValueError("Every fit failed, so there are no predictions.")
    lead = int((cv.folds.ids >= 0).sum(axis=0).max() > 1) + (cv.by_seed["loss"].shape[-1] > 1)
    return own.reshape(-1, *own.shape[lead:])


def _wilson(bins: Bins, critical: float) -> tuple[np.ndarray, np.ndarray]:
    prior = critical**2 / bins.count
    width = np.sqrt(prior * bins.y * (1 - bins.y) + prior**2 / 4)
    return (bins.y + prior / 2 - width) / (1 + prior), (bins.y + prior / 2 + width) / (1 + prior)
