"""The interval of a new observation whose distribution is not normal."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from jaxml._core.fit import Fit
from jaxml._data.inputs import Inputs, column
from jaxml._input import tables
from jaxml._input.domains import NONNEGATIVE, POSITIVE, Domain
from jaxml._math.arrays import namespace
from jaxml._math.quantiles import crossing, libraries, root, t_above
from jaxml._runtime.trees import host
from jaxml.inference._curvature import Estimates
from jaxml.inference._weights import require_new_weight

# The linear predictor's uncertainty is integrated out at the quantiles of these normal scores.
_SCORES = np.linspace(-5, 5, 80)
_MASSES = np.exp(-(_SCORES**2) / 2) / np.exp(-(_SCORES**2) / 2).sum()
# The far quantiles of Student's t would overflow, and every distribution function is flat there.
_FARTHEST = 20


def _per_row(name: str, value: Any, domain: Domain, inputs: Inputs) -> Any:
    """One number or one for each row, as a vector."""
    inputs.require_in_order(**{name: value})
    value = inputs.floats(host(tables.numbers(name, value)))
    value = column(name, value) if value.ndim else value[None]
    if len(value) not in (1, inputs.n):
        raise ValueError(f"{name} has {len(value)} rows but x has {inputs.n}.")
    inputs.require(domain.contains(value), name, value, domain.rule)
    return value


def new_precision(weight: Any, needed: bool, inputs: Inputs) -> Any:
    """The precisions of new observations, of shape `(1,)` or `(n,)`."""
    require_new_weight(weight, needed)
    return _per_row("weight", 1.0 if weight is None else weight, POSITIVE, inputs)


def observation_ends(
    fit: Fit,
    noise: str,
    found: Estimates,
    inputs: Inputs,
    trials: Any,
    weight: Any,
    precise: bool,
    z: Any,
    spread: Any,
    tail: float,
) -> list[Any]:
    """The ends of the central interval, given the linear predictor `z` and its error `spread`."""
    family: Any = getattr(getattr(fit.predictor, "model", None), "family", None)
    name = getattr(family, "name", None) if noise != "none" else None
    if name in ("bernoulli", "binomial", "probit"):
        if weight is not None:
            raise ValueError("weight has no meaning for a new binomial observation. Give trials.")
        trials = family.trials if trials is None and not np.ndim(family.trials) else trials
        trials = 1 if trials is None and fit.classes else trials
        if trials is None:
            raise ValueError("trials is missing, and a new binomial observation needs it.")
        size = _per_row("trials", trials, NONNEGATIVE, inputs)
    elif name in ("poisson", "negative_binomial", "gamma"):
        size = new_precision(weight, precise, inputs)
    else:
        raise ValueError(
            "observation=True needs the distribution of y, which this model does not give. "
            "Simulate it from Laplace.sample."
        )
    xp, special = libraries(z, spread, found, size, family)

    def cdf(y: Any, z: Any) -> Any:
        if name == "gamma":
            shape = size[None] / found.scale**2
            return special.gammainc(shape, shape * y * xp.exp(-z))
        if name == "poisson":
            return special.gammaincc(y + 1, xp.exp(z))
        if name == "negative_binomial":
            shape = size[None] * family.concentration
            return special.betainc(shape, y + 1, special.expit(xp.log(shape) - z))
        failure = special.ndtr(-z) if name == "probit" else special.expit(-z)
        left = size[None] - y
        return xp.where(left > 0, special.betainc(xp.where(left > 0, left, 1), y + 1, failure), 1)

    # A rate of precision `w` is a count over an exposure of `w`.
    exposure = size if name in ("poisson", "negative_binomial") else xp.ones_like(size)
    scores = np.sign(_SCORES).astype(z.dtype) * t_above(scipy.special.ndtr(-abs(_SCORES)), found.df)
    reach = xp.maximum(_FARTHEST, _SCORES[-1].item() * spread)[None]
    nodes = (z + xp.log(exposure))[None] + xp.clip(scores[:, None] * spread[None], -reach, reach)
    return [_quantile(cdf, name != "gamma", nodes, p) / exposure for p in (tail, 1 - tail)]


def _quantile(cdf: Callable[[Any, Any], Any], whole: bool, nodes: Any, p: float) -> Any:
    """A quantile of the mixture over the linear predictor's `nodes`. `whole` is for a count."""
    xp, masses = namespace(nodes), _MASSES.astype(nodes.dtype)
    high = xp.maximum(nodes[-1], 0) + 30
    with np.errstate(over="ignore"):
        if not whole:
            excess = lambda u: masses @ cdf(xp.exp(u)[None], nodes) - p  # noqa: E731
            return xp.exp(root(excess, nodes[0] - 80, high))
        passed = lambda u: masses @ cdf(xp.floor(xp.exp(u))[None], nodes) >= p  # noqa: E731
        return xp.floor(xp.exp(crossing(passed, -xp.ones_like(high), high)))
