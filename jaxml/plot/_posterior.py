"""The prior, likelihood and posterior of one parameter."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from scipy import integrate, stats

from jaxml import conjugate
from jaxml._input import tables
from jaxml._input.checks import one_of, require
from jaxml._math.quantiles import tail_of
from jaxml._runtime.precision import precision_for
from jaxml.inference._conjugate import Conjugate
from jaxml.plot._canvas import GREY, canvas, concrete, finish
from jaxml.plot._labels import vector
from jaxml.plot._text import literal, short

_TAIL = 5e-4


class _Curves(NamedTuple):
    """Densities at `x`. The likelihood is None if there are no data."""

    x: np.ndarray
    prior: np.ndarray
    likelihood: np.ndarray | None
    posterior: np.ndarray
    interval: Any
    limits: Any


def posterior(
    prior: Any,
    likelihood: Any,
    *,
    grid: Any = None,
    level: float = 0.95,
    category: Any = None,
    name: str | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """The prior, the likelihood scaled to an area of 1, and the posterior with its interval.

    A conjugate prior and its observations give exact curves. Functions are evaluated on `grid`,
    which is then taken as all the values that the parameter can have: each curve has an area of 1
    over it.

    Args:
        prior: From `jaxml.conjugate`. Or any function from the parameter to its log-density, such
            as one from `jaxml.priors`. Constants do not matter.
        likelihood: The observations, for a conjugate prior. Or a function from the parameter to
            the log-likelihood; if it returns one per observation, they are summed.
        grid: The values at which to draw. Functions need it.
        level: The probability of the shaded central interval.
        category: For a Dirichlet prior, the class whose probability is drawn.
        name: What to call the parameter on the x-axis.
        ax: Where to draw. By default, a new figure.
        **options: Those of the conjugate prior's `update`, such as `trials`, `scale` or `weight`.
    """
    tail, grid = tail_of(level), None if grid is None else _checked_grid(grid)
    if not callable(prior):
        raise ValueError(
            "prior must come from jaxml.conjugate, or be a function that returns a log-density, "
            f"but it is a {type(prior).__name__}."
        )
    usual = "parameter"
    if category is not None and not isinstance(prior, conjugate.Dirichlet):
        raise ValueError("category is for a Dirichlet prior only.")
    if isinstance(prior, Conjugate):
        prior = concrete("prior", prior, Conjugate, "jaxml.conjugate")
        before, usual = _marginal(prior, category)
    if callable(likelihood):
        if grid is None:
            raise ValueError("grid is missing. Give the values at which to evaluate the functions.")
        if options:
            raise ValueError(f"{list(options)} apply to observations, not to a function.")
        log_prior = before.logpdf if isinstance(prior, Conjugate) else prior
        curves = _on_grid(log_prior, likelihood, grid, tail)
    elif isinstance(prior, Conjugate):
        after = _marginal(prior.update(likelihood, **options), category)[0]
        curves = _exact(before, after, grid, tail)
    else:
        raise ValueError("The prior is not conjugate, so likelihood must be a function.")
    ax = canvas(ax)
    _draw(ax, curves, level)
    return finish(ax, short(name or usual), "density")


def _draw(ax: Axes, curves: _Curves, level: float) -> None:
    x, (low, high) = curves.x, curves.interval
    ax.plot(x, curves.prior, color=GREY, ls="--", label="prior")
    if curves.likelihood is not None:
        ax.plot(x, curves.likelihood, color="C1", ls="-.", label="likelihood (scaled)", zorder=3)
    ax.plot(x, curves.posterior, color="C0", lw=2, label="posterior")
    inside = np.unique(np.clip(x, max(low, x[0]), min(high, x[-1])))
    digits = int(np.clip(2.5 + np.log10(max(abs(low), abs(high)) / (high - low or 1) or 1), 3, 12))
    text = literal(f"{100 * level:g}% interval: {low:.{digits}g} to {high:.{digits}g}")
    heights = np.interp(inside, x, curves.posterior)
    ax.fill_between(inside, heights, color="C0", alpha=0.18, lw=0, label=text)
    ax.set_xlim(*curves.limits)
    ax.set_ylim(0, 1.3 * max(_peak(x, y) for y in curves[1:4] if y is not None) or 1)


def _peak(x: np.ndarray, y: np.ndarray) -> float:
    """A curve's height, leaving out the tip of a pole at either end."""
    margin = np.ptp(x) / 50
    inner = y[(x >= x[0] + margin) & (x <= x[-1] - margin)].max(initial=0)
    at_an_end = np.argmax(y) in (0, len(y) - 1)
    return float(min(y.max(), 1.5 * inner) if at_an_end and inner else y.max())


def _checked_grid(grid: Any) -> np.ndarray:
    values = vector("grid", grid, tables.numbers).astype(float)
    require(np.isfinite(values), "grid", values, "be finite")
    if len(values := np.unique(values)) < 10:
        raise ValueError("grid must hold 10 values or more, such as np.linspace(low, high, 400).")
    return values


def _marginal(prior: Any, category: Any) -> tuple[Any, str]:
    """A conjugate prior as a SciPy distribution, and what its parameter is usually called."""
    if isinstance(prior, conjugate.Dirichlet):
        one_of("category", category, prior.classes)
        mass = float(prior.concentration[prior.classes.index(category)])
        rest = float(prior.concentration.sum()) - mass
        return stats.beta(mass, rest), f"probability of {short(category)}"
    if isinstance(prior, conjugate.Beta):
        return stats.beta(float(prior.a), float(prior.b)), "probability"
    if isinstance(prior, conjugate.Gamma):
        return stats.gamma(float(prior.shape), 0, 1 / float(prior.rate)), "rate"
    return stats.norm(float(prior.loc), float(prior.scale)), "mean"


def _ratio(before: Any, after: Any) -> Any:
    """The likelihood, posterior over prior, as a distribution of their family."""
    old, new = np.array(before.args), np.array(after.args)
    if before.dist.name == "beta":
        return None if (old == new).all() else stats.beta(*(new - old + 1))
    if new[-1] >= old[-1]:
        return None
    if before.dist.name == "gamma":
        return stats.gamma(new[0] - old[0] + 1, 0, 1 / (1 / new[2] - 1 / old[2]))
    gain = new[1] ** -2 - old[1] ** -2
    return stats.norm(old[0] + (new[0] - old[0]) / new[1] ** 2 / gain, gain**-0.5)


def _exact(before: Any, after: Any, grid: np.ndarray | None, tail: float) -> _Curves:
    data = _ratio(before, after)
    if grid is None:
        spans = np.array([d.ppf([_TAIL, 1 - _TAIL]) for d in (after, data or after, before)])
        low, high = spans[:2].min(), spans[:2].max()
        # A vague prior is shown only in part, or the posterior would be a spike.
        low, high = np.clip(spans[2], [2 * low - high, high], [low, 2 * high - low])
        (first, last), near = after.support(), (high - low) / 4
        low = first if low - first < near else low
        high = last if last - high < near else high
        parts = [np.linspace(a, b, 300) for a, b in np.clip([*spans, (low, high)], low, high)]
        grid = np.unique(np.concatenate(parts))
    logs = np.array([d.logpdf(grid) for d in (before, data or after, after)])
    finite = (logs < 300).all(axis=0)
    prior, likelihood, posterior = np.exp(logs[:, finite])
    likelihood, ends = None if data is None else likelihood, after.ppf([tail, 1 - tail])
    return _Curves(grid[finite], prior, likelihood, posterior, ends, grid[[0, -1]])


def _on_grid(
    prior: Callable[[Any], Any], likelihood: Callable[[Any], Any], grid: np.ndarray, tail: float
) -> _Curves:
    with precision_for(grid), np.errstate(divide="ignore", invalid="ignore"):
        logs = np.array(
            [[np.sum(np.asarray(f(v))) for v in grid] for f in (prior, likelihood)], float
        )
    inner = logs[:, 1:-1]
    inner[1, np.isnan(inner[1]) & (inner[0] == -np.inf)] = -np.inf
    # The ends are often those of the support, where a density has a pole or 0 * log(0).
    good = logs < np.inf
    for name, ok, values in zip(("prior", "likelihood"), good, logs, strict=True):
        if not ok[1:-1].all():
            bad = 1 + np.argmin(ok[1:-1])
            raise ValueError(f"The log of the {name} is {values[bad]} at {grid[bad]:.6g}.")
    x, logs = grid[good.all(axis=0)], logs[:, good.all(axis=0)]
    logs = np.vstack([logs, logs.sum(axis=0)])
    if logs[2].max() == -np.inf:
        raise ValueError("The posterior is 0 all over grid. Move grid to where it has mass.")
    heights = np.exp(logs - logs.max(axis=1, keepdims=True))
    if np.sum(heights[2] > 0.01) < 5:
        raise ValueError(
            f"grid is too coarse, or misses the posterior: nearly all its mass is at "
            f"{x[heights[2].argmax()]:.6g}. Put more values around there."
        )
    heights /= np.trapezoid(heights, x)[:, None]
    mass = integrate.cumulative_trapezoid(heights[2], x, initial=0)
    ends = np.interp([tail, 1 - tail], mass, x)
    return _Curves(x, heights[0], heights[1], heights[2], ends, grid[[0, -1]])
