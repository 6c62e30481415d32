"""Cross-validated scores along a grid."""

import itertools
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes

from jaxml._core.fit import Fit
from jaxml._core.status import usable
from jaxml._input.checks import one_of
from jaxml.plot import _scales
from jaxml.plot._canvas import (
    INK,
    Style,
    canvas,
    concrete,
    crosses,
    drawable,
    key,
    legend,
    successive,
)
from jaxml.plot._text import distinct, entry, literal, short
from jaxml.selection import CrossValidation

_MOST_LINES = 40
_BAND = " (mean ± 1 se)"


def curve(
    cv: CrossValidation | Fit,
    metric: str = "loss",
    *,
    along: str | None = None,
    higher_is_better: bool | None = None,
    one_se: str | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The mean held-out score of each candidate, with a band of one standard error.

    Training scores are dashed, if they were kept. A star marks the best candidate, where the
    scores can be ranked, and a cross on the x-axis marks each one that has no score.

    Args:
        cv: From `jm.cross_validate` with a grid, `jm.validation_curve` or `jm.learning_curve`;
            or the `Fit` of a model from `jm.tune`.
        metric: The name of one of its scores.
        along: The keyword on the x-axis: by default the longest that holds numbers. Each value of
            the other keywords gets its own line, or in a list of candidates its own point.
        higher_is_better: Lets a metric that declares no direction have a best candidate.
        one_se: Also marks the choice of the one-standard-error rule, as in `cv.best_by`.
        label: Names this result in the legend, among others on the same Axes.
        ax: Where to draw. By default, a new figure.
    """
    if isinstance(cv, Fit) and cv.cv is not None:
        cv = cv.cv
    cv = cast(
        CrossValidation,
        concrete("cv", cv, CrossValidation, "jm.cross_validate, or jm.fit of a tuned model"),
    )
    one_of("metric", metric, tuple(cv.scores))
    if not cv.grid:
        raise ValueError("cv has no grid, so there is no curve. Give cross_validate a grid.")
    along = _scales.main_axis(cv.grid, along)
    # Listed candidates are points of one series, since each may differ in all the keywords.
    crossed = {along: cv.grid[along]} if cv.axes.listed else cv.grid
    scattered = any(len(set(map(short, v))) > 1 for k, v in cv.grid.items() if k not in crossed)
    names, learning = _line_names(crossed, along), cv.is_learning_curve
    ranked = not learning and _can_rank(cv, metric, higher_is_better)
    chosen = {"best": cv.winner(metric, higher_is_better)} if ranked else {}
    if one_se is not None:
        chosen["simplest within 1 se"] = cv.winner(metric, higher_is_better, one_se)

    ax = canvas(ax)
    places, numeric = _scales.place(ax, cv.grid[along]), _scales.is_numeric(cv.grid[along])
    joined = numeric and not scattered
    order = np.argsort(places, kind="stable")
    flat = np.arange(len(cv.axes)).reshape(cv.axes.shape)
    lines = np.moveaxis(flat, list(crossed).index(along), -1).reshape(len(names), -1)[:, order]
    alone = len(names) == 1 and label is None
    colours = successive(len(names))
    for row, (name, members, colour) in enumerate(zip(names, lines, colours, strict=True)):
        x = places[order] + (0 if numeric else 0.5 * ((row + 0.5) / len(names) - 0.5))
        text = "held out" if alone else entry(label, *name)
        mean, colour = _line(ax, x, cv, metric, members, joined, color=colour, label=text)
        if cv.train is not None:
            style: Style = {"ls": "--" if joined else "", "mfc": "white", "zorder": 1.9}
            own = {"label": "training"} if alone else {"color": colour}
            beside = 0 if numeric else 0.15 / len(names)
            _line(ax, x + beside, cv.train, metric, members, joined, **style, **own)
            key(ax, "training", marker="o", ms=3.5, **style)
        failed = ~usable(cv.status).all(axis=-1).ravel()[members]
        crosses(ax, x[failed], colour, "a fit failed", row)
        crosses(ax, x[np.isnan(mean) & ~failed], colour, "no finite score", row, "+")
        for rule, position in chosen.items():
            if (here := members == position).any():
                value = short(cv.axes.at(position).get(along, "default"))
                mark: Style = (
                    {"marker": "*", "ms": 13} if rule == "best" else {"marker": "D", "ms": 7}
                )
                text = entry(f"{rule}: {along} = {value}", *name) if label is None else ""
                mark |= {"ls": "", "mec": INK, "gid": "key", "zorder": 4 - (rule != "best")}
                ax.plot(x[here], mean[here], color=colour, label=text, **mark)
                if label is not None:
                    key(ax, rule, mfc="white", **mark)
    _scales.scale_y(ax, _scales.drawn(ax, 1))
    scores, before = literal(short(metric)), ax.get_ylabel()
    earlier = before.removesuffix(_BAND).split(" or ") if before.endswith(_BAND) else []
    band = _BAND if earlier or len(cv.folds) > 1 else ""
    ax.set_ylabel(" or ".join(dict.fromkeys([*earlier, scores])) + band)
    ax.set_xlabel("training rows" if learning else literal(short(along)))
    legend(ax, beside=not joined and len(names) > 1)
    return ax


def _line(
    ax: Axes, x: Any, cv: CrossValidation, metric: str, members: Any, joined: bool, **style: Any
) -> tuple[np.ndarray, Any]:
    """Draws some candidates' means and errors, and returns the means and their colour."""
    with np.errstate(over="ignore", invalid="ignore"):
        mean, se = (np.ravel(a[metric])[members] for a in (cv.mean, cv.se))
    mean, se = drawable(mean), drawable(se)
    look = {"ms": 3.5 if len(x) <= 30 else 2} if joined else {"ls": ""}
    colour = ax.plot(x, mean, marker="o", **(look | style))[0].get_color()
    present = np.pad(np.isfinite(mean + se), 1)
    lone = present[1:-1] & ~((present[:-2] | present[2:]) & joined)
    if joined:
        ax.fill_between(x, mean - se, mean + se, color=colour, alpha=0.18, lw=0)
    if lone.any():
        ax.vlines(x[lone], (mean - se)[lone], (mean + se)[lone], color=colour, zorder=1)
    return mean, colour


def _line_names(grid: dict[str, Any], along: str) -> list[tuple[str, ...]]:
    """What sets each line apart: its values of the keywords that vary, other than `along`."""
    others = {k: values for k, values in grid.items() if k != along and len(values) > 1}
    settings = ([f"{k} = {name}" for name in distinct(values)] for k, values in others.items())
    names = list(itertools.product(*settings))
    if len(names) > _MOST_LINES:
        raise ValueError(
            f"The values of {list(others)} would need {len(names)} lines, and at most "
            f"{_MOST_LINES} can be told apart. Choose another along=, or use a smaller grid."
        )
    return names


def _can_rank(cv: CrossValidation, metric: str, higher_is_better: bool | None) -> bool:
    directed = higher_is_better is not None or dict(cv.higher_is_better)[metric] is not None
    comparable = metric != "loss" or cv.loss_name is not None
    return directed and comparable and bool(np.isfinite(cv.mean[metric]).any())
