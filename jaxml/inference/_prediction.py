"""Predictions with their uncertainty."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxml import fitting
from jaxml._core.display import Columns, Table, Tabular, crossed
from jaxml._core.fit import Fit, positive_class
from jaxml._data.classes import Classes
from jaxml._input.indexes import require_one_order
from jaxml._math.arrays import Array, namespace
from jaxml._math.quantiles import t_critical, tail_of
from jaxml._runtime.failures import blanked
from jaxml._runtime.trees import frozen, host, static
from jaxml._runtime.vmapped import leading
from jaxml.fitting._api import reading_new
from jaxml.inference._curvature import Estimates
from jaxml.inference._delta import delta
from jaxml.inference._observation import new_precision, new_size, observation_ends, observed_family


@frozen
class Prediction(Tabular):
    """For each new row: the prediction, the standard error of that mean, and an interval.

    Attributes:
        mean: What `jm.predict` gives.
        se: The standard error of the mean.
        lower: The interval's lower end.
        upper: The interval's upper end.
        level: The probability of the interval.
        observation: Whether the interval is for a new observation, and not for its mean.
        classes: The labels, if there is a probability for each.
        note: What else the title says: for one probability, whose it is.
    """

    mean: Array
    se: Array
    lower: Array
    upper: Array
    level: float = static()
    observation: bool = static()
    classes: Classes | None = static(default=None)
    unbatched_rank: int = static(default=1)
    note: str = static(default="")

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return leading(self.mean, self.unbatched_rank)

    def _table(self) -> Table:
        subject = "a new observation" if self.observation else "the mean"
        n, *shape = np.shape(self.mean)
        outputs: Columns = [("output", np.arange(math.prod(shape)))] * bool(shape)
        outputs = [("class", self.classes)] if shape and self.classes else outputs
        names = "mean", "se", "lower", "upper"
        numbers = [(name, np.ravel(host(getattr(self, name)))) for name in names]
        title = f"Prediction: {100 * self.level:g}% intervals for {subject}"
        title = "; ".join(filter(None, [title, self.note]))
        return Table(title, crossed([("row", np.arange(n))], outputs) + numbers)


class RowArguments(NamedTuple):
    """The arguments of `Laplace.predict` that have an entry for each row."""

    x: Any
    offset: Any
    trials: Any
    weight: Any


@np.errstate(all="ignore")
def predict(
    fit: Fit,
    estimates: Estimates,
    noise: str,
    precise: bool,
    new: RowArguments,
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
        eps = max(np.finfo(dtype).eps for dtype in (estimates.n.dtype, inputs.precision.dtype))
        estimates = inputs.precision.cast(host(estimates))
        critical = t_critical(level, estimates.df)
        errors = host(delta(fit, inputs, estimates, critical, eps))
        se, ends = errors.se, errors.ends
        if observation and noise == "normal":
            precision = new_precision(new.weight, precise, inputs)
            variance = namespace(estimates).broadcast_to(estimates.scale**2, se.shape)
            variance = variance / precision.reshape(-1, *[1] * (se.ndim - 1))
            centre = inputs.precision.cast(host(mean))
            ends = [centre + sign * critical * (se**2 + variance) ** 0.5 for sign in (-1, 1)]
        elif observation:
            family = observed_family(fit, noise)
            size = new_size(family, bool(fit.classes), new.trials, new.weight, precise, inputs)
            ends = observation_ends(inputs.precision.cast(family), size, estimates, errors, tail)
        xp = namespace(ends)
        arrays = inputs.precision.cast((se, xp.minimum(*ends), xp.maximum(*ends)))
        se, lower, upper = inputs.deliver([blanked(errors.known, a) for a in arrays])
    classes = fit.classes if fit.predictor.kind == "logits" else None
    described = float(level), observation, classes, mean.ndim, positive_class(fit)
    return Prediction(mean, se, lower, upper, *described)
