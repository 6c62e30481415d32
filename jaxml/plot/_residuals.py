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
    kind: str = "deviance",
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
        kind: As for `Laplace.residuals`.
        against: `"prediction"` adds the mean residual in bins. `"leverage"` draws standardised
            residuals, sized by Cook's distance, and numbers the rows of which that is largest.
        weight: The fit's weights.
        offset: The fit's offsets.
        ax: Where to draw. By default, a new figure.
    """
    errors, rows = (
        concrete("errors", errors, Laplace, "jm.laplace"),
        {"weight": weight, "offset": offset},
    )
    one_of("against", against, ("prediction", "leverage"))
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
    bins = Bins.of(places[known], values[known], int(np.clip(len(known) ** 0.4, 3, 25)))
    ax.errorbar(
        bins.x,
        bins.y,
        2 * bins.se,
        fmt="o-",
        ms=3.5,
        color="C1",
        label="mean, with 2 standard errors",
    )
    kind = "martingale" if kind == "response" and errors.events is not None else kind
    if errors.fit.predictor.kind == "log_mean":
        ax.set_xscale("log")
    return finish(ax, "prediction", f"{kind.replace('pearson', 'Pearson')} residual")
