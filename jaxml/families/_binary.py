"""Families of successes and failures."""

import math

from jaxml._core.contracts import LOG_LOSS
from jaxml._data.classes import Classes
from jaxml._data.inputs import Inputs, column
from jaxml._data.reading import trials_of
from jaxml._data.stager import Stager
from jaxml._input.indexes import RowLabels
from jaxml._math.arrays import Array, namespace, special_functions
from jaxml._math.logits import binary_loss, sigmoid
from jaxml._math.special import HALF_LOG_TWO_PI, erfcx
from jaxml._runtime.trees import frozen, static
from jaxml.families._family import Family, Targets, has_one_column, two_classes
from jaxml.likelihoods._discrete import log_binomial

# Beyond this, the standard normal's density is 0 at either width.
_NORMAL_REACH = 40


def logistic_density(z: Array) -> Array:
    """`sigmoid(z) * sigmoid(-z)`."""
    xp = namespace(z)
    odds = xp.exp(-xp.abs(z))
    return odds / (1 + odds) ** 2


@frozen
class Binomial(Family):
    """A logit link. Once bound, `y` is successes and failures, or one column of 0 and 1.

    Attributes:
        index: The pandas index of the `trials`.
    """

    name, kind, loss_name, deviance, portable = "binomial", "logit", LOG_LOSS, "bernoulli", True
    comparable = True
    outcome, noise = "successes", "fixed"
    trials: Array | None = None
    index: RowLabels | None = static(default=None, repr=False)

    def loss(self, z: Array, y: Array) -> Array:
        successes, failures = _outcomes(y, z)
        if y.shape[-2] == 1:
            return binary_loss(self.output(z), successes, failures)
        return -log_binomial(successes, successes + failures, self.output(z))

    def slope(self, z: Array, y: Array) -> Array:
        successes, failures = _outcomes(y, z)
        if y.shape[-2] == 1:
            sign = failures - successes
            return self._failure_slope(z, sign)
        return failures * self._failure_slope(z, 1) + successes * self._failure_slope(z, -1)

    def curvature(self, z: Array, y: Array) -> Array:
        density = logistic_density(z)
        return density if y.shape[-2] == 1 else y.sum(axis=-2, keepdims=True) * density

    information = curvature  # The link is canonical.

    def least_loss(self, y: Array) -> Array:
        xp = namespace(y)
        if y.shape[-2] == 1:
            return xp.zeros_like(y)
        mixed = (y > 0).all(axis=-2, keepdims=True)
        successes, failures = _outcomes(xp.where(mixed, y, 1), y)
        return xp.where(mixed, self.loss(self._link(successes, failures), y), 0)

    def cdf(self, y: Array, z: Array, size: Array, dispersion: Array) -> Array:
        xp, special, left = namespace(y, z, size), special_functions(y, z, size), size - y
        below = special.betainc(xp.where(left > 0, left, 1), y + 1, self._probability(-z))
        return xp.where(left > 0, below, 1)

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        return self._link(*(count @ weight for count in _outcomes(y, weight))) - offset @ weight

    def bind(self, inputs: Inputs, classes: Classes | None, stage: Stager) -> Targets:
        bare = type(self)()
        if self.trials is None and has_one_column(inputs):
            return Targets(bare, *two_classes(self.name, classes, inputs))
        y = inputs.floats(inputs.y)
        inputs.require_of_y(y >= 0, y, "not be negative")
        if self.trials is not None:
            y, trials = column("y", y), trials_of(self.trials, self.index, inputs)
            inputs.require_of_y(y <= trials, y, "not exceed trials")
            shares = (y <= 1).all() & (trials > 1).any()
            rule = "count successes; multiply shares by trials"
            inputs.require_of_y((y % 1 == 0) | ~shares, y, rule)
            y = namespace(y, trials).stack([y, trials - y], axis=1)
        if y.shape[1:] != (2,):
            raise ValueError(f"y must be two columns, successes and failures, but it is {y.shape}.")
        return Targets(bare, y)

    def _failure_slope(self, z: Array, sign: Array | int) -> Array:
        """The slope of one failure's loss or, with a `sign` of -1, of one success's."""
        # `sigmoid(z) - y` would round to 0 on the rows that are classified best.
        return sign / (1 + namespace(z).exp(-sign * z))

    def _link(self, successes: Array, failures: Array) -> Array:
        return namespace(successes).log(successes / failures)

    def _probability(self, z: Array) -> Array:
        return sigmoid(z)


def _outcomes(y: Array, like: Array) -> tuple[Array, Array]:
    y = y.astype(like.dtype)
    return (y, 1 - y) if y.shape[-2] == 1 else (y[..., :1, :], y[..., 1:, :])


@frozen
class Bernoulli(Binomial):
    """Two class labels."""

    name = "bernoulli"

    def bind(self, inputs: Inputs, classes: Classes | None, stage: Stager) -> Targets:
        return Targets(Binomial(), *two_classes(self.name, classes, inputs))


@frozen
class Probit(Binomial):
    """A probit link, whose `output` is the log-odds that it implies."""

    name = "probit"

    def output(self, z: Array) -> Array:
        xp = namespace(z)
        size = xp.where(z < 0, -z, z)
        log_tail = xp.log(erfcx(size / math.sqrt(2)) / 2) - size**2 / 2
        logit = xp.log1p(-xp.exp(log_tail)) - log_tail
        return xp.where(z < 0, -logit, logit)

    def curvature(self, z: Array, y: Array) -> Array:
        def of_failure(z: Array) -> Array:
            hazard = _hazard(z)
            return namespace(z).clip(hazard * (hazard - z), 0, 1)

        successes, failures = _outcomes(y, z)
        if y.shape[-2] == 1:
            return of_failure((failures - successes) * z)
        return failures * of_failure(z) + successes * of_failure(-z)

    def information(self, z: Array, y: Array) -> Array:
        xp, log_ndtr = namespace(z), special_functions(z).log_ndtr
        z = xp.clip(z, -_NORMAL_REACH, _NORMAL_REACH)
        of_trial = xp.exp(-(z**2) - 2 * HALF_LOG_TWO_PI - log_ndtr(z) - log_ndtr(-z))
        return of_trial if y.shape[-2] == 1 else y.sum(axis=-2, keepdims=True) * of_trial

    def mean_slope(self, z: Array) -> Array:
        return namespace(z).exp(-(z**2) / 2 - HALF_LOG_TWO_PI)

    def _failure_slope(self, z: Array, sign: Array | int) -> Array:
        return sign * _hazard(sign * z)

    def _link(self, successes: Array, failures: Array) -> Array:
        xp, ndtri = namespace(successes), special_functions(successes).ndtri
        rarer = ndtri(xp.minimum(successes, failures) / (successes + failures))
        return xp.where(successes < failures, rarer, -rarer)

    def _probability(self, z: Array) -> Array:
        return special_functions(z).ndtr(z)


def _hazard(z: Array) -> Array:
    """The standard normal's density at `z` over its mass beyond `z`."""
    return math.sqrt(2 / math.pi) / erfcx(z / math.sqrt(2))
