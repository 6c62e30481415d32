"""Predictions with their uncertainty."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxml import _training, fitting
from jaxml._logits import log_softmax
from jaxml._quantiles import crossing, libraries, t_critical, tail_of
from jaxml._runtime import tables
from jaxml._runtime.inputs import Inputs, column
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import frozen, host, namespace, static
from jaxml._table import Columns, Table, Tabular, crossed
from jaxml.inference._curvature import Estimates
from jaxml.inference._density import fitted, refilled
from jaxml.models._linear import LinearPredictor
from jaxml.results import Fit

# The linear predictor's uncertainty is integrated out on these many standard errors.
_NODES = np.linspace(-5, 5, 81)
_MASSES = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()


@frozen
class Prediction(Tabular):
    """For each new row: the prediction, the standard error of that mean, and an interval.

    Attributes:
        mean: What `jm.predict` gives.
        se: The standard error of that.
        lower: The interval's lower end.
        upper: Its upper end.
        level: The probability of the interval.
        observation: Whether the interval is for a new observation, and not for its mean.
        classes: The labels, if there is a probability for each.
    """

    mean: Any
    se: Any
    lower: Any
    upper: Any
    level: float = static()
    observation: bool = static()
    classes: tuple[Any, ...] | None = static(default=None)
    unbatched_rank: int = static(default=1)

    @property
    def _batched(self) -> bool:
        return np.ndim(self.mean) != self.unbatched_rank

    def _table(self) -> Table:
        subject = "a new observation" if self.observation else "the mean"
        n, *shape = np.shape(self.mean)
        outputs: Columns = [("output", np.arange(math.prod(shape)))] * bool(shape)
        outputs = [("class", self.classes)] if shape and self.classes else outputs
        numbers = [
            (name, np.ravel(getattr(self, name))) for name in ("mean", "se", "lower", "upper")
        ]
        title = f"Prediction: {100 * self.level:g}% intervals for {subject}"
        return Table(title, crossed([("row", np.arange(n))], outputs) + numbers)


def predict(
    fit: Fit,
    found: Estimates,
    noise: str,
    x: Any,
    offset: Any,
    level: float,
    observation: bool,
    trials: Any,
) -> Prediction:
    """See `Laplace.predict`. A linear model's interval is symmetric in its linear predictor."""
    mean = fitting.predict(fit, x, offset=offset)
    if not hasattr(mean, "shape"):
        raise ValueError("The model's output is not one array. Predict from Laplace.sample.")
    with _training.reading(tables.with_columns(x, fit.columns), offset=offset) as inputs:
        params, found = inputs.precision.cast((fit.solution.params, host(found)))
        inner, outer = _stages(fit.predictor, inputs)
        point, unravel = ravel_pytree(to_device(fitted(params)))
        z, push = jax.linearize(lambda point: inner(refilled(params, unravel(point))), point)
        slopes = jax.vmap(push)(to_device(found.jacobian.T))
        spread, critical = (
            _spread(slopes, to_device(found.working_cov)),
            t_critical(level, found.df),
        )
        se = jnp.abs(jax.jvp(outer, (z,), (spread,))[1])
        if not observation:
            ends = [outer(z + sign * critical * spread) for sign in (-1, 1)]
        elif noise == "normal":
            total = jnp.hypot(se, jnp.broadcast_to(found.scale, se.shape))
            ends = [outer(z) + sign * critical * total for sign in (-1, 1)]
        else:
            cdf, whole = _distribution(fit, noise, found.scale, trials, inputs)
            ends = _quantiles(cdf, whole, *host((z, spread)), tail_of(level))
        ends = host(ends)
        xp = namespace(ends)
        arrays = inputs.precision.cast((se, xp.minimum(*ends), xp.maximum(*ends)))
        se, lower, upper = inputs.deliver(arrays)
    classes = fit.classes if fit.predictor.kind == "logits" else None
    return Prediction(mean, se, lower, upper, level, observation, classes, mean.ndim)


def _stages(predictor: Any, inputs: Inputs) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """A function of the parameters that is near linear, and a monotone one from it to the mean."""
    if not isinstance(predictor, LinearPredictor):
        return lambda params: predictor.predict(params, inputs), lambda raw: raw
    if predictor.kind == "logits":
        return lambda params: _against_rest(predictor.linear(params, inputs)), jax.nn.sigmoid
    return (
        lambda params: predictor.linear(params, inputs),
        lambda z: predictor.present(predictor.output(z)),
    )


@jax.jit
def _against_rest(logits: jax.Array) -> jax.Array:
    logs = log_softmax(logits)
    own = np.eye(logits.shape[1], dtype=bool)[None]
    return logs - jax.nn.logsumexp(jnp.where(own, -jnp.inf, logs[:, None]), axis=2)


@jax.jit
@exact_matmul
def _spread(slopes: jax.Array, cov: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.abs(jnp.sum(slopes * jnp.tensordot(cov, slopes, 1), axis=0)))


def _distribution(
    fit: Fit, noise: str, scale: Any, trials: Any, inputs: Inputs
) -> tuple[Any, bool]:
    """The distribution function of `y` given the linear predictor, and whether `y` is a count."""
    family: Any = getattr(getattr(fit.predictor, "model", None), "family", None)
    name = getattr(family, "name", None) if noise != "none" else None
    if name in ("bernoulli", "binomial", "probit"):
        trials = family.trials if trials is None and not np.ndim(family.trials) else trials
        trials = 1 if trials is None and fit.classes else trials
        if trials is None:
            raise ValueError("trials is missing, and a new binomial observation needs it.")
        inputs.require_in_order(trials=trials)
        trials = inputs.floats(host(tables.numbers("trials", trials)))
        trials = column("trials", trials) if trials.ndim else trials[None]
        if len(trials) not in (1, inputs.n):
            raise ValueError(f"trials has {len(trials)} rows but x has {inputs.n}.")
        inputs.require(trials >= 0, "trials", trials, "not be negative")
    elif name not in ("poisson", "negative_binomial", "gamma"):
        raise ValueError(
            "observation=True needs the distribution of y, which this model does not give. "
            "Simulate it from Laplace.sample."
        )

    def cdf(y: Any, z: Any) -> Any:
        xp, special = libraries(y, z, scale, trials, family)
        if name == "gamma":
            return special.gammainc(scale**-2, y * xp.exp(-z) / scale**2)
        if name == "poisson":
            return special.gammaincc(y + 1, xp.exp(z))
        if name == "negative_binomial":
            size = family.concentration
            return special.betainc(size, y + 1, special.expit(xp.log(size) - z))
        failure = special.ndtr(-z) if name == "probit" else special.expit(-z)
        left = trials[None] - y
        return xp.where(left > 0, special.betainc(xp.where(left > 0, left, 1), y + 1, failure), 1)

    return cdf, name != "gamma"


def _quantiles(cdf: Any, whole: bool, z: Any, spread: Any, tail: float) -> list[Any]:
    """The ends of a new observation's central interval, with the predictor integrated out."""
    xp = namespace(z, spread)
    nodes = z[None] + _NODES.astype(z.dtype)[:, None] * spread[None]

    def value(log: Any) -> Any:
        return xp.floor(xp.exp(log)) if whole else xp.exp(log)

    def quantile(p: float) -> Any:
        passed = lambda u: _MASSES.astype(z.dtype) @ cdf(value(u)[None], nodes) >= p  # noqa: E731
        low = 0 * z - 1 if whole else nodes[0] - 80
        with np.errstate(over="ignore"):
            return value(crossing(passed, low, xp.maximum(nodes[-1], 0) + 30))

    return [quantile(tail), quantile(1 - tail)]
