"""Cross-validated scores along a grid, and as training went."""

import itertools
from typing import Any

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
    finish,
    key,
    successive,
)
from jaxml.plot._text import distinct, entry, literal, short
from jaxml.selection import CrossValidation

_MOST_LINES = 40
_MARKS: dict[str, Style] = {
    "best": {"marker": "*", "ms": 13, "zorder": 4},
    "simplest within 1 se": {"marker": "D", "ms": 7, "zorder": 3},
}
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
            the other keywords gets its look line, or in a list of candidates its look point.
        higher_is_better: Lets a metric that declares no direction have a best candidate.
        one_se: Also marks the choice of the one-standard-error rule, as in `cv.best_by`.
        label: Names this result in the legend, among others on the same Axes.
        ax: Where to draw. By default, a new figure.
    """
    result = cv.cv if isinstance(cv, Fit) and cv.cv is not None else cv
    cv = concrete("cv", result, CrossValidation, "jm.cross_validate, or jm.fit of a tuned model")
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
            look = {"label": "training"} if alone else {"color": colour}
            beside = 0 if numeric else 0.15 / len(names)
            _line(ax, x + beside, cv.train, metric, members, joined, **style, **look)
            key(ax, "training", marker="o", ms=3.5, **style)
        failed = ~usable(cv.status).all(axis=-1).ravel()[members]
        crosses(ax, x[failed], colour, "a fit failed", row)
        crosses(ax, x[np.isnan(mean) & ~failed], colour, "no finite score", row, "+")
        for rule, position in chosen.items():
            if (here := members == position).any():
                value = short(cv.axes.at(position).get(along, "default"))
                text = entry(f"{rule}: {along} = {value}", *name) if label is None else ""
                mark: Style = _MARKS[rule] | {"ls": "", "mec": INK, "gid": "key"}
                ax.plot(x[here], mean[here], color=colour, label=text, **mark)
                if label is not None:
                    key(ax, rule, mfc="white", **mark)
    _scales.scale_y(ax, _scales.drawn(ax, 1))
    scores, before = literal(short(metric)), ax.get_ylabel()
    earlier = before.removesuffix(_BAND).split(" or ") if before.endswith(_BAND) else []
    band = _BAND if earlier or len(cv.folds) > 1 else ""
    ax.set_ylabel(" or ".join(dict.fromkeys([*earlier, scores])) + band)
    across = "training rows" if learning else short(along)
    return finish(ax, across, None, beside=not joined and len(names) > 1)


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


def curves(
    cv: CrossValidation, metric: str = "loss", *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Each candidate's mean held-out score after each epoch.

    The band is one standard deviation of its fits' scores, over the folds and the seeds. Training
    scores are dashed, if they were kept. A line ends where one of its fits diverged.

    Args:
        cv: From `jm.cross_validate` with `keep=("curves",)`.
        metric: The name of one of its scores.
        label: Names this result in the legend, among others on the same Axes.
        ax: Where to draw. By default, a new figure.
    """
    cv = concrete("cv", cv, CrossValidation, "jm.cross_validate")
    if cv.curves is None:
        raise ValueError("cv has no curves. Give cross_validate keep=('curves',).")
    one_of("metric", metric, tuple(cv.curves))
    if len(cv.axes) > _MOST_LINES:
        raise ValueError(
            f"cv has {len(cv.axes)} candidates, and at most {_MOST_LINES} lines can be told apart. "
            "Cross-validate the best few again."
        )
    ax, held_out = canvas(ax), _moments(cv, metric)
    trained = None if cv.train is None else _moments(cv.train, metric)[0]
    epochs = np.arange(1, held_out[0].shape[1] + 1)
    dots = "o" if len(epochs) < 20 else ""
    lines = zip(cv.axes.candidates(), successive(len(cv.axes)), *held_out, strict=True)
    for place, (keywords, colour, mean, spread) in enumerate(lines):
        name = entry(label, *(f"{k} = {short(v)}" for k, v in keywords.items())) or "held out"
        colour = ax.plot(epochs, mean, marker=dots, ms=3, color=colour, label=name)[0].get_color()
        ax.fill_between(epochs, mean - spread, mean + spread, color=colour, alpha=0.18, lw=0)
        if trained is not None:
            ax.plot(epochs, trained[place], ls="--", color=colour)
            key(ax, "training", ls="--")
    _scales.scale_y(ax, _scales.drawn(ax, 1))
    ax.xaxis.set_major_locator(_scales.whole_ticks())
    return finish(ax, "epoch", f"{short(metric)} (mean ± 1 sd)")


def _moments(cv: CrossValidation, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """The means and standard deviations, shape `(candidates, epochs)`, weighted as `cv.mean` is."""
    assert cv.curves is not None
    scores = drawable(cv.curves[metric]).reshape(len(cv.axes), *cv.curves[metric].shape[-3:])
    weight = cv.candidate_weight.reshape(len(scores), -1, 1, 1)
    share = weight / (weight.sum(axis=1, keepdims=True) * scores.shape[2])
    scores = np.where(weight > 0, scores, 0)
    mean = (share * scores).sum(axis=(1, 2))
    return mean, np.sqrt((share * (scores - mean[:, None, None]) ** 2).sum(axis=(1, 2)))
