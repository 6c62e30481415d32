"""The objective as a solver went."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxml._core.fit import Fit
from jaxml._core.status import Status
from jaxml.plot._canvas import INK, Style, canvas, concrete, drawable, finish, key, successive
from jaxml.plot._scales import whole_ticks
from jaxml.plot._text import entry


def history(
    fit: Fit | Mapping[Any, Fit], *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """The cost, which is the objective over the total weight, at each step or epoch.

    With early stopping, the loss of the rows set aside is dashed, and a star marks the parameters
    that were kept. The legend names a failure. A fit that diverged leaves by the top of the
    picture, so that it does not flatten the others.

    Args:
        fit: A fit by an iterative solver, such as `solvers.descent`. Or a dict of several by name.
        label: Names this fit in the legend, among others on the same Axes.
        ax: Where to draw. By default, a new figure.
    """
    several = fit if isinstance(fit, Mapping) else {None: fit}
    fits = {k: concrete("fit", one, Fit, "jm.fit or jm.minimize") for k, one in several.items()}
    if not fits:
        raise ValueError("fit is an empty dict, so there is nothing to draw.")
    if any(one.history is None for one in fits.values()):
        raise ValueError(
            "The fit has no history, as its solver keeps none. Give the model "
            "solver=solvers.descent(...) or solvers.lbfgs()."
        )
    ax = canvas(ax)
    units = set(ax.get_xlabel().split(" or ")) & {"step", "epoch"}
    for (name, one), colour in zip(fits.items(), successive(len(fits)), strict=True):
        units.add(_draw(ax, one, entry(label, name), colour))
    _frame(ax)
    ax.xaxis.set_major_locator(whole_ticks())
    return finish(ax, " or ".join(sorted(units, reverse=True)), "cost")


def _draw(ax: Axes, fit: Fit, name: str, colour: Any) -> str:
    """Draws one fit, and returns what its x-axis counts."""
    values = drawable(fit.history)
    # A failed fit's history lost the NaN at its end, so its length says too little.
    in_epochs = bool(fit.steps > len(values if fit.usable else fit.solution.history))
    role = "diverged" if fit.status == Status.DIVERGED else "history"
    alone = not name and fit.validation is not None
    text = "training" if alone else name
    if not fit.usable:
        text = f"{text} ({fit.status})" if text else str(fit.status)
    # A step's value is from before it, and an epoch's is the mean over it.
    x = np.arange(len(values)) + in_epochs
    dots = "o" if np.isfinite(values).sum() < 20 else ""
    (line,) = ax.plot(x, values, marker=dots, ms=3, color=colour, label=text, gid=role)
    if fit.validation is not None:
        held = drawable(fit.validation)
        look: Style = {"label": "validation"} if alone else {"color": line.get_color()}
        (line,) = ax.plot(np.arange(len(held)) + 1, held, ls="--", gid=role, **look)
        key(ax, "validation", ls="--")
        if fit.usable and np.isfinite(held).any():
            best = np.nanargmin(held)
            star: Style = {"marker": "*", "ms": 13, "ls": "", "mec": INK}
            ax.plot(best + 1, held[best], color=line.get_color(), **star)
            key(ax, "kept", color=line.get_color() if alone else "white", **star)
    return "epoch" if in_epochs else "step"


def _frame(ax: Axes) -> None:
    """Sets the y-axis for all the histories on it, with little room for those that diverged."""
    lines = [line for line in ax.lines if line.get_gid() in ("history", "diverged")]
    curves = [(line.get_gid(), np.asarray(line.get_ydata(), float)) for line in lines]
    every = np.concatenate([y for _, y in curves])
    sound = np.concatenate([y if role == "history" else y[:1] for role, y in curves])
    every, sound = every[np.isfinite(every)], sound[np.isfinite(sound)]
    if not len(sound):
        return
    low, high = every.min(), every.max()
    if any(role == "history" for role, _ in curves):
        high = min(high, sound.max() + (np.ptp(sound) or abs(sound.max())) / 2)
    if low >= 0 and high > 30 * every[every > 0].min(initial=np.inf):
        ax.set_yscale("log")
        ends = np.log10([every[every > 0].min(), high])
        ax.set_ylim(*10 ** (ends + np.ptp(ends) * np.array([-0.05, 0.05])))
    elif high > low:
        ax.set_yscale("linear")
        ax.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
