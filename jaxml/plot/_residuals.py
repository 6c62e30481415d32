"""Residuals against the prediction, or against leverage."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxml._input.checks import one_of
from jaxml.inference import Laplace
from jaxml.inference._means import means_of
from jaxml.plot._bins import Bins
from jaxml.plot._canvas import GREY, canvas, concrete, finish

_MOST_DRAWN, _NAMED = 20_000, 3


def residuals(
    errors: Laplace,
    x: Any,
    y: Any,
    kind: str | None = None,
    *,
    against: str = "prediction",
    weight: Any = None,
    offset: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Each row's residual. Of more than 20,000, evenly spaced ones are drawn with the extremes.

    Args:
        errors: The result of `jm.laplace`.
        x: The features that it was fitted to.
        y: Its targets.
        kind: As for `Laplace.residuals`. By default Pearson's, or a Cox model's martingale ones.
        against: `"prediction"` adds their means in bins, where a right model makes those 0.
            `"leverage"` draws standardised residuals, sized by Cook's distance, and numbers the
            rows of which that is largest.
        weight: The fit's weights.
        offset: The fit's offsets.
        ax: Where to draw. By default, a new figure.
    """
    errors = concrete("errors", errors, Laplace, "jm.laplace")
    rows = {"weight": weight, "offset": offset}
    one_of("against", against, ("prediction", "leverage"))
    centred = "pearson" if errors.events is None else "response"
    kind = kind or centred
    if against == "leverage":
        found = errors.influence(x, y, **rows)
        places, values, sizes = map(
            np.asarray, (found.leverage, found.standardized, found.cooks_distance)
        )
    else:
        values = np.asarray(errors.residuals(x, y, kind, **rows))
        places, sizes = means_of(errors.fit, x, offset).values[:, 0], abs(values)
    if values.ndim > 1:
        raise ValueError(
            "The model has several residuals for each row. Draw those of Laplace.residuals."
        )
    known = np.flatnonzero(np.isfinite(values))
    largest = known[np.argsort(-sizes[known])[:100]]
    shown, ax = np.union1d(known[:: 1 + len(known) // _MOST_DRAWN], largest), canvas(ax)
    style = {
        "alpha": np.clip(15 / len(shown) ** 0.5, 0.1, 0.6),
        "lw": 0,
        "rasterized": len(shown) > 2000,
    }
    ax.axhline(0, color=GREY, lw=0.8)
    if against == "leverage":
        areas = 8 + 150 * sizes[shown] / sizes[largest[0]]
        ax.scatter(places[shown], values[shown], areas, **style)
        for row in largest[:_NAMED]:
            ax.annotate(
                f"row {row}",
                (places[row], values[row]),
                (0, 8),
                textcoords="offset points",
                size="small",
                ha="center",
            )
        ax.margins(0.08)
        return finish(ax, "leverage\n(area by Cook's distance)", "standardised residual")
    ax.scatter(places[shown], values[shown], 12, **style)
    if kind in (centred, "response"):
        bins = Bins.of(places[known], values[known], int(np.clip(len(known) ** 0.4, 3, 25)))
        label = "mean, with 2 standard errors"
        ax.errorbar(bins.x, bins.y, 2 * bins.se, fmt="o-", ms=3.5, color="C1", label=label)
    kind = "martingale" if kind == centred == "response" else kind
    if errors.fit.predictor.kind == "log_mean" and places[known].max() > 50 * places[known].min():
        ax.set_xscale("log")
    return finish(ax, "prediction", f"{kind.replace('pearson', 'Pearson')} residual")
