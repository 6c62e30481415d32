"""Survival curves."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxml import inference
from jaxml._core.fit import Fit
from jaxml._input.editing import Editable
from jaxml._input.frames import Labels
from jaxml.inference._survival import strata_for
from jaxml.plot._canvas import canvas, concrete, finish, successive
from jaxml.plot._text import entry, short

_MOST_CURVES, _MOST_STEPS = 20, 2000


def survival(
    fit: Fit, x: Any, *, labels: Any = None, offset: Any = None, ax: Axes | None = None
) -> Axes:
    """Each row's probability of no event, up to the end of its stratum's follow-up.

    Args:
        fit: Of `models.cox`.
        x: Up to 20 rows.
        labels: A name for each. By default, its values in the columns in which the rows differ.
        offset: Needed if the fit had one.
        ax: Where to draw. By default, a new figure.
    """
    fit = concrete("fit", fit, Fit, "jm.fit").settled()
    baseline, strata = fit.baseline, strata_for(fit, x, offset)
    if len(strata) > _MOST_CURVES:
        raise ValueError(f"x has {len(strata)} rows, and the limit is {_MOST_CURVES}.")
    table = Editable(fit.columns_of(x))
    labels = _differences(table, len(strata)) if labels is None else list(labels)
    if len(labels) != len(strata):
        raise ValueError(f"labels has {len(labels)} names, but x has {len(strata)} rows.")
    ax, offsets = canvas(ax), np.broadcast_to(offset, len(strata))
    for row, (stratum, colour) in enumerate(zip(strata, successive(len(strata)), strict=True)):
        steps = baseline.times[baseline.strata == stratum]
        times = np.concatenate(
            [[0], steps[:: 1 + len(steps) // _MOST_STEPS], baseline.last[[stratum]]]
        )
        curve = inference.survival(fit, table.rows(np.array([row])), times, offset=offsets[row])
        ax.step(times, np.asarray(curve)[0], where="post", color=colour, label=entry(labels[row]))
    ax.set_xlim(left=0)
    ax.set_ylim(0, 1.02)
    return finish(ax, "time", "probability of survival")


def _differences(table: Editable, n: int) -> list[Any]:
    parts = []
    for place, name in enumerate(table.names):
        column = table.column(place)
        cells = list(map(short, column.cells() if isinstance(column, Labels) else column))
        if len(set(cells)) > 1:
            parts.append([f"{short(name)} {cell}" for cell in cells])
    return list(map(", ".join, zip(*parts[:3], strict=True))) or [None] * n
