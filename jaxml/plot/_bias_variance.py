"""How estimates miss the truth."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes

from jaxml._core.display import entries
from jaxml._input import tables
from jaxml._input.checks import require
from jaxml.plot import _scales
from jaxml.plot._canvas import GREY, INK, Style, canvas, concrete, crosses, drawable, finish, key
from jaxml.plot._labels import vector
from jaxml.plot._text import entry, short
from jaxml.selection import BiasVariance

_MOST_DRAWN = 30


def bias_variance(
    results: Mapping[Any, BiasVariance] | BiasVariance,
    *,
    name: str | None = None,
    noise: float | None = None,
    at: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Squared bias, variance and their sum against capacity, or the estimates of one result.

    Args:
        results: A dict from each capacity, such as a degree or a penalty, to its result from
            `jm.bias_variance`. Each curve is a mean over the entries of an estimate. One result
            alone is drawn as its estimates, their mean and the truth: a histogram if an estimate
            is one number, and curves if it is a vector.
        name: The label of the x-axis.
        noise: With a dict, the variance of `y` about the truth. It is added to the sum, which is
            then the expected squared error on new rows.
        at: With one result, the place of each entry on the x-axis, such as the one feature at
            which a model predicted.
        ax: Where to draw. By default, a new figure.
    """
    if isinstance(results, Mapping):
        if at is not None:
            raise ValueError("at places the estimates of one result. Leave it out with a dict.")
        return _against_capacity(results, name or "capacity", noise, ax)
    if noise is not None:
        raise ValueError("noise needs a dict of results, by capacity.")
    estimates, truth = _flat(results)
    estimates = estimates[np.isfinite(estimates).all(axis=1)]
    if not len(estimates):
        raise ValueError("No estimate is finite, so there is nothing to draw.")
    places = np.arange(len(truth)) if at is None else vector("at", at, tables.numbers)
    if len(places) != len(truth):
        raise ValueError(f"at has {len(places)} rows, but an estimate has {len(truth)} entries.")
    ax = canvas(ax)
    if len(truth) == 1:
        _histogram(ax, estimates[:, 0], truth[0])
        across, up = "estimate", "samples"
    else:
        order = np.argsort(places)
        _bundle(ax, places[order], estimates[:, order], truth[order])
        across, up = "entry" if at is None else "x", "estimate"
    failed = len(jax.tree.leaves(results.estimates)[0]) - len(estimates)
    title = f"without {failed} that failed" if failed else None
    return finish(ax, short(name or across), up, title=title, title_fontsize="small")


def _flat(result: Any) -> tuple[np.ndarray, np.ndarray]:
    """The estimates, shape `(samples, entries)`, and the truth."""
    result = concrete("results", result, BiasVariance, "jm.bias_variance, alone or in a dict")
    estimates = np.hstack([a.reshape(len(a), -1) for a in jax.tree.leaves(result.estimates)])
    return estimates.astype(float), entries(result.truth).astype(float)


def _against_capacity(results: Mapping[Any, Any], name: str, noise: Any, ax: Axes | None) -> Axes:
    if not results:
        raise ValueError("results is an empty dict, so there is nothing to draw.")
    if noise is not None:
        require(0 <= noise < np.inf, "noise", noise, "be a finite variance")
    with np.errstate(over="ignore", invalid="ignore"):
        parts = np.array(
            [
                (np.mean((estimates.mean(axis=0) - truth) ** 2), estimates.var(axis=0).mean())
                for estimates, truth in map(_flat, results.values())
            ]
        )
    ax = canvas(ax)
    places, joined = _scales.place(ax, list(results)), _scales.is_numeric(list(results))
    order = np.argsort(places)
    x, (bias, variance) = places[order], drawable(parts)[order].T
    total = bias + variance + (noise or 0)
    style: Style = {"ms": 4, "ls": "-" if joined else ""}
    ax.plot(x, bias, marker="s", label="squared bias", zorder=3, **style)
    ax.plot(x, variance, marker="^", label="variance", zorder=3, **style)
    if noise:
        ax.axhline(noise, color=GREY, ls=":", label="noise")
    ax.plot(x, total, marker="o", color=INK, lw=2, label="their sum", **style)
    if np.isfinite(total).any():
        best = np.nanargmin(total)
        text = entry(f"least: {short(name)} = {short(list(results)[order[best]])}")
        ax.plot(x[best], total[best], "*", ms=14, mfc="white", mec=INK, label=text, zorder=4)
        if np.nanmax(total) > 30 * total[best] > 0:
            # A bias that is 0 but for rounding must not stretch the axis.
            floor = max(np.nanmin([bias, variance]), total[best] / 1e3)
            ax.set(yscale="log", ylim=(floor / 2, 2 * np.nanmax(total)))
    crosses(ax, x[np.isnan(total)], INK, "a fit failed")
    return finish(ax, short(name), "mean squared error")


def _histogram(ax: Axes, estimates: np.ndarray, truth: float) -> None:
    values = np.unique(estimates)
    bins: Any = int(np.clip(len(estimates) ** 0.5, 5, 50))
    if 1 < len(values) <= bins and np.ptp(values) < 200 * (gap := np.diff(values).min()):
        bins = np.arange(values[0] - gap / 2, values[-1] + gap, gap)  # A bar for each value.
    ax.hist(estimates, bins, color="C0", alpha=0.4, label="estimates")
    ax.axvline(estimates.mean(), color="C0", lw=2, label=f"their mean: {estimates.mean():.4g}")
    ax.axvline(truth, color=INK, ls="--", label=f"truth: {truth:.4g}")


def _bundle(ax: Axes, x: np.ndarray, estimates: np.ndarray, truth: np.ndarray) -> None:
    ax.plot(x, estimates[:_MOST_DRAWN].T, color="C0", alpha=0.25, lw=0.7)
    shown = min(len(estimates), _MOST_DRAWN)
    mean = estimates.mean(axis=0)
    ax.plot(x, mean, color="C1", lw=2, label=f"mean of {len(estimates)} estimates")
    ax.plot(x, truth, color=INK, ls="--", label="truth")
    key(ax, f"{shown} of the estimates", color="C0", alpha=0.5, lw=0.7)
