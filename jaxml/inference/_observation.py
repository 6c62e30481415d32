"""The interval of a new observation whose distribution is not normal."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from jaxml._core.fit import Fit
from jaxml._data.inputs import Inputs
from jaxml._data.reading import per_row
from jaxml._input.domains import NONNEGATIVE, POSITIVE
from jaxml._math.arrays import Array, namespace
from jaxml._math.quantiles import crossing, root, t_above
from jaxml._runtime.trees import host
from jaxml.families import Family
from jaxml.inference._curvature import Estimates
from jaxml.inference._delta import Delta
from jaxml.models._linear.predictor import LinearPredictor

# The linear predictor's uncertainty is integrated out at the quantiles of these normal scores.
_SCORES = np.linspace(-5, 5, 80)
_MASSES = np.exp(-(_SCORES**2) / 2) / np.exp(-(_SCORES**2) / 2).sum()
# The far quantiles of Student's t would overflow, and every distribution function is flat there.
_FARTHEST = 20


def new_precision(weight: ArrayLike | None, needed: bool, inputs: Inputs) -> Array:
    """The precisions of new observations, of shape `(n,)`."""
    if needed and weight is None:
        raise ValueError(
            "weight is missing. The rows that were fitted had precision weights, so the variance "
            "of a new observation depends on its own. Give one for each new row."
        )
    return per_row("weight", 1.0 if weight is None else weight, POSITIVE, inputs)


def observed_family(fit: Fit, noise: str) -> Family:
    """The fit's family, if that gives the distribution of a new observation."""
    predictor = fit.predictor
    family = predictor.family(fit.params) if isinstance(predictor, LinearPredictor) else None
    if noise == "none" or family is None or family.outcome is None:
        raise ValueError(
            "observation=True needs the distribution of y, which this model does not give. "
            "Simulate it from Laplace.sample."
        )
    return host(family)


def new_size(
    family: Family, classifies: bool, trials: Any, weight: Any, precise: bool, inputs: Inputs
) -> Array:
    """The `size` that `Family.cdf` takes for new observations, of shape `(n,)`."""
    if family.outcome != "successes":
        return new_precision(weight, precise, inputs)
    if weight is not None:
        raise ValueError("weight has no meaning for a new binomial observation. Give trials.")
    fitted = getattr(family, "trials", None)
    trials = fitted if trials is None and not np.ndim(fitted) else trials  # type: ignore[arg-type]
    trials = 1 if trials is None and classifies else trials
    if trials is None:
        raise ValueError("trials is missing, and a new binomial observation needs it.")
    return per_row("trials", trials, NONNEGATIVE, inputs)


def observation_ends(
    family: Family, size: Array, estimates: Estimates, errors: Delta, tail: float
) -> list[Array]:
    """The ends of the central interval that leaves out `tail` on each side."""
    z, spread = errors.z, errors.spread
    xp = namespace(z, spread, estimates, size, family)

    def cdf(y: Array, z: Array) -> Array:
        return host(family.cdf(y, z, size[None], estimates.scale**2))

    # A rate of precision `w` is a count over an exposure of `w`.
    exposure = size if family.outcome == "count" else xp.ones_like(size)
    tails = scipy.special.ndtr(-abs(_SCORES))
    scores = np.sign(_SCORES).astype(z.dtype) * t_above(tails, estimates.df)
    reach = xp.maximum(_FARTHEST, _SCORES[-1].item() * spread)[None]
    nodes = (z + xp.log(exposure))[None] + xp.clip(scores[:, None] * spread[None], -reach, reach)
    whole = family.outcome != "amount"
    return [_quantile(cdf, whole, nodes, p) / exposure for p in (tail, 1 - tail)]


def _quantile(cdf: Callable[[Array, Array], Array], whole: bool, nodes: Array, p: float) -> Array:
    """A quantile of the mixture over the linear predictor's `nodes`. `whole` is for a count."""
    xp, masses = namespace(nodes), _MASSES.astype(nodes.dtype)
    high = xp.maximum(nodes[-1], 0) + 30
    if not whole:
        excess = lambda u: masses @ cdf(xp.exp(u)[None], nodes) - p  # noqa: E731
        return xp.exp(root(excess, nodes[0] - 80, high))
    passed = lambda u: masses @ cdf(xp.floor(xp.exp(u))[None], nodes) >= p  # noqa: E731
    return xp.floor(xp.exp(crossing(passed, -xp.ones_like(high), high)))
