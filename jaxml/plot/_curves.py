"""Cross-validated scores as training went."""

import numpy as np
from matplotlib.axes import Axes

from jaxml._input.checks import one_of
from jaxml.plot import _scales
from jaxml.plot._canvas import canvas, concrete, drawable, key, legend, successive, titles
from jaxml.plot._text import entry, short
from jaxml.selection import CrossValidation

_MOST_LINES = 40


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
    titles(ax, "epoch", f"{short(metric)} (mean ± 1 sd)")
    legend(ax)
    return ax


def _moments(cv: CrossValidation, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """The means and standard deviations, shape `(candidates, epochs)`, weighted as `cv.mean` is."""
    assert cv.curves is not None
    scores = drawable(cv.curves[metric]).reshape(len(cv.axes), *cv.curves[metric].shape[-3:])
    weight = cv.candidate_weight.reshape(len(scores), -1, 1, 1)
    share = weight / (weight.sum(axis=1, keepdims=True) * scores.shape[2])
    scores = np.where(weight > 0, scores, 0)
    mean = (share * scores).sum(axis=(1, 2))
    return mean, np.sqrt((share * (scores - mean[:, None, None]) ** 2).sum(axis=(1, 2)))
