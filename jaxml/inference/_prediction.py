"""Predictions with their uncertainty."""

import copy
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxml import fitting
from jaxml._core.display import Columns, Table, Tabular, crossed
from jaxml._core.fit import Fit, positive_class
from jaxml._data.inputs import Inputs
from jaxml._input.indexes import require_one_order
from jaxml._math.arrays import namespace
from jaxml._math.logits import log_softmax
from jaxml._math.quantiles import t_critical, tail_of
from jaxml._programs import jit
from jaxml._runtime.failures import blanked
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.staging import Staged, stage
from jaxml._runtime.trees import frozen, host, static
from jaxml.fitting._api import reading_new
from jaxml.inference._curvature import Estimates
from jaxml.inference._density import fitted, refilled
from jaxml.inference._inverse import square_root
from jaxml.inference._observation import new_precision, observation_ends
from jaxml.models._linear.predictor import LinearPredictor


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
        note: What else the title says: for one probability, whose it is.
    """

    mean: Any
    se: Any
    lower: Any
    upper: Any
    level: float = static()
    observation: bool = static()
    classes: tuple[Any, ...] | None = static(default=None)
    unbatched_rank: int = static(default=1)
    note: str = static(default="")

    @property
    def _batched(self) -> bool:
        return np.ndim(self.mean) != self.unbatched_rank

    def _table(self) -> Table:
        subject = "a new observation" if self.observation else "the mean"
        n, *shape = np.shape(self.mean)
        outputs: Columns = [("output", np.arange(math.prod(shape)))] * bool(shape)
        outputs = [("class", self.classes)] if shape and self.classes else outputs
        numbers = [
            (name, np.ravel(host(getattr(self, name)))) for name in ("mean", "se", "lower", "upper")
        ]
        title = f"Prediction: {100 * self.level:g}% intervals for {subject}"
        title = "; ".join(filter(None, [title, self.note]))
        return Table(title, crossed([("row", np.arange(n))], outputs) + numbers)


class NewRows(NamedTuple):
    """The arguments of `Laplace.predict` that have an entry for each row."""

    x: Any
    offset: Any
    trials: Any
    weight: Any


def predict(
    fit: Fit,
    found: Estimates,
    noise: str,
    precise: bool,
    new: NewRows,
    level: float,
    observation: bool,
) -> Prediction:
    """See `Laplace.predict`. A linear model's interval is symmetric in its linear predictor."""
    require_one_order(**new._asdict())
    mean, tail = fitting.predict(fit, new.x, offset=new.offset), tail_of(level)
    if not hasattr(mean, "shape"):
        raise ValueError("The model's output is not one array. Predict from Laplace.sample.")
    with reading_new(fit, new.x, new.offset) as inputs:
        # A constant column is known only as well as the narrower of the two widths knows it.
        eps = max(np.finfo(dtype).eps for dtype in (found.n.dtype, inputs.precision.dtype))
        params, found = inputs.precision.cast((fit.solution.params, host(found)))
        rows = params, inputs.x, inputs.offset
        stages = _stages(fit.predictor, inputs, rows)
        numbers = t_critical(level, found.df), inputs.precision.dtype.type(eps)
        z, spread, se, ends, known = host(_delta(*to_device((*stages, rows, found, *numbers))))
        if observation and noise == "normal":
            precision = new_precision(new.weight, precise, inputs)
            variance = namespace(found).broadcast_to(found.scale**2, se.shape)
            variance = variance / precision.reshape(-1, *[1] * (se.ndim - 1))
            centre = inputs.precision.cast(host(mean))
            ends = [centre + sign * numbers[0] * (se**2 + variance) ** 0.5 for sign in (-1, 1)]
        elif observation:
            given = new.trials, new.weight, precise
            ends = observation_ends(fit, noise, found, inputs, *given, z, spread, tail)
        xp = namespace(ends)
        arrays = inputs.precision.cast((se, xp.minimum(*ends), xp.maximum(*ends)))
        se, lower, upper = inputs.deliver([blanked(known, a) for a in arrays])
    classes = fit.classes if fit.predictor.kind == "logits" else None
    described = float(level), observation, classes, mean.ndim, positive_class(fit)
    return Prediction(mean, se, lower, upper, *described)


def _stages(predictor: Any, inputs: Inputs, rows: tuple[Any, ...]) -> tuple[Staged, Staged]:
    """A function of the parameters that is near linear, and a monotone one from it to the mean.

    The first takes `rows`, and also gives a linear model's columns.
    """
    linear = isinstance(predictor, LinearPredictor)
    logits = linear and predictor.kind == "logits"

    def inner(params: Any, x: Any, offset: Any) -> tuple[Any, Any]:
        traced = copy.copy(inputs)
        traced.x, traced.offset = x, offset
        if not linear:
            return predictor.predict(params, traced), None
        z = predictor.linear(params, traced)
        return _against_rest(z) if logits else z, predictor.features(traced)

    def outer(z: jax.Array) -> jax.Array:
        if logits:
            return jax.nn.sigmoid(z)
        return predictor.present(predictor.output(z)) if linear else z

    first = stage(inner, *rows)
    return first, stage(outer, first.shape[0])


def _against_rest(logits: jax.Array) -> jax.Array:
    logs = log_softmax(logits)
    own = np.eye(logits.shape[1], dtype=bool)[None]
    return logs - jax.nn.logsumexp(jnp.where(own, -jnp.inf, logs[:, None]), axis=2)


@jit
@exact_matmul
def _delta(
    inner: Staged, outer: Staged, rows: Any, found: Estimates, critical: Any, eps: Any
) -> tuple[Any, ...]:
    """The delta method.

    Returns:
        The inner stage and its error, the mean's error and interval, and where the data determine
        them.
    """
    params, *features = rows
    point, unravel = ravel_pytree(fitted(params))
    z, push, columns = jax.linearize(
        lambda point: inner(refilled(params, unravel(point)), *features), point, has_aux=True
    )
    slopes = jax.vmap(push)(found.jacobian.T)
    spread = square_root(jnp.sum(slopes * jnp.tensordot(found.working_cov, slopes, 1), axis=0))
    known = ~found.null_space.moves(slopes) & jnp.isfinite(z)
    if columns is not None:
        constants = found.constants[None]
        unseen = (jnp.abs(columns - constants) > 8 * eps * jnp.abs(constants)).any(axis=1)
        known &= ~unseen.reshape(-1, *[1] * (z.ndim - 1))
    se = jnp.abs(jax.jvp(outer, (z,), (spread,))[1])
    return z, spread, se, [outer(z + sign * critical * spread) for sign in (-1, 1)], known
