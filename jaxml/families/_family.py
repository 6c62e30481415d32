"""The contract of a family."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from jaxml._core.coefficients import LinearParams
from jaxml._data.classes import Classes, resolve
from jaxml._data.inputs import Inputs, column
from jaxml._data.stager import Stager
from jaxml._input.checks import is_traced
from jaxml._input.domains import Domain
from jaxml._math.arrays import Array, namespace, portable
from jaxml._math.logits import sigmoid
from jaxml._math.output import Kind
from jaxml._runtime.precision import to_device
from jaxml._runtime.snapshots import Snapshots
from jaxml._runtime.trees import is_float
from jaxml.families._extra import Extra


class Targets(NamedTuple):
    """A family with one call's `y`, both as solvers take them, and the classes if there are any."""

    family: "Family"
    y: Array
    classes: Classes | None = None


class Family(abc.ABC):
    """The loss of a row as a function of its linear predictor, for `models.glm`.

    A family is a `frozen` class whose fields are its numbers, so they may be traced or put in a
    grid. The rows are last: the linear predictor `z` has shape `(..., outputs, n)`, and `y` has as
    many axes, with its columns in place of the outputs. With one output, write the methods
    elementwise.

    Attributes:
        name: Families of one name have their losses on one scale.
        kind: What the `output` means: `"mean"`, `"log_mean"`, `"logit"` or `"logits"`.
        support: The valid targets, or None for any.
        shape: The shape of one row's linear predictor.
        portable: Whether the methods use `namespace`, and so can run on NumPy.
        deviance: The `family=` of `metrics.deviance` that matches the loss, if one does.
        noise: `"fixed"` for a negative log-likelihood, or `"normal"` or `"gamma"` for one with a
            dispersion, or `"quasi"` for half a deviance with one. If it is `"unknown"`,
            `jm.laplace` asks for a scale or sandwich errors.
        comparable: Whether the loss is on one scale whatever the family's own numbers are.
        convex: Whether the loss is known to be convex, and `z` to be on the scale of a logit or a
            logarithm. Otherwise both are probed.
        log_scale: Whether `z` is known to be on that scale, though the loss may not be convex.
            Each fit is then solved from its own rows alone, and nothing is probed.
        least_squares: Whether the loss is half the squared error.
        shift_invariant: Whether adding one number to all of a row's outputs changes nothing.
        couples_rows: Whether a row's loss depends on the other rows. Its methods then take them
            all at once, as `on` has prepared them.
        kinked: Whether the loss is linear on each side of `z = y`, with `slopes`.
        outcome: What `cdf` is of, if the family has one: `"successes"` out of some trials, a
            `"count"` or a positive `"amount"`.
    """

    name: ClassVar[str]
    kind: ClassVar[Kind] = "mean"
    support: ClassVar[Domain | None] = None
    portable: ClassVar[bool] = False
    deviance: ClassVar[str | None] = None
    noise: ClassVar[str] = "unknown"
    comparable: ClassVar[bool] = False
    convex: ClassVar[bool] = True
    log_scale: ClassVar[bool] = False
    least_squares: ClassVar[bool] = False
    shift_invariant: ClassVar[bool] = False
    couples_rows: ClassVar[bool] = False
    kinked: ClassVar[bool] = False
    outcome: ClassVar[Literal["successes", "count", "amount"] | None] = None
    shape: tuple[int, ...] = ()

    @abc.abstractmethod
    def loss(self, z: Array, y: Array) -> Array:
        """The loss, which is summed over the axis of the outputs."""

    @abc.abstractmethod
    def slope(self, z: Array, y: Array) -> Array:
        """The loss's derivative, shaped like `z`."""

    @abc.abstractmethod
    def curvature(self, z: Array, y: Array) -> Array:
        """Its second derivative in each output, shaped like `z`."""

    def coupling(self, z: Array, y: Array) -> Array | None:
        """If outputs interact, the `v` for which their mixed derivatives are `-v[k] * v[l]`."""
        return None

    def on(self, y: Array, weight: Array) -> "Family":
        """The family for one fit's rows, with `y` of shape `(columns, n)`."""
        return self

    def given(self, params: LinearParams) -> "Family":
        """The family with its `extra` parameters fixed at a fit's."""
        return self

    def mixing(self, z: Array, y: Array) -> Callable[[Array], Array] | None:
        """What moves add to the slope, beyond `curvature` and `coupling`.

        If it `couples_rows` they are `(m, n)`. If its outputs interact, one is shaped like `z`.
        """
        return None

    def separates(self, move: Array, y: Array, tie: Array) -> Array | None:
        """If its rows cannot be judged one by one, whether the loss falls for ever along a move.

        The move has shape `(n,)` and a largest size of 1. Differences below `tie` count as none.
        """
        return None

    def scores(self, z: Array, y: Array, columns: Array) -> Array | None:
        """If it `couples_rows`, how each row's weight moves the gradient in `(p, n)` columns.

        With None, JAX differentiates `on` instead.
        """
        return None

    def slopes(self) -> tuple[Array, Array]:
        """If it is `kinked`, the loss's slopes where `z` is below `y`, and where it is above."""
        raise NotImplementedError(f"The {self.name} family is kinked, so it needs slopes.")

    def fewest_rows(self) -> Array | float:
        """If it is `kinked`, the observations that errors need, if more than its quantile's."""
        return 0

    def information(self, z: Array, y: Array) -> Array | None:
        """The mean of `curvature` over the distribution of `y`, if that is known."""
        return None

    def least_loss(self, y: Array) -> Array | None:
        """The loss of a perfect prediction, from which deviances count, if that is known."""
        return None

    def cdf(self, y: Array, z: Array, size: Array, dispersion: Array) -> Array:
        """The probability that a new `outcome` is at most `y`. Elementwise.

        Args:
            y: The value.
            z: The linear predictor, which for a count includes `log(size)`.
            size: The trials of successes, the exposure of a count or the precision of an amount.
            dispersion: The factor on the variance.
        """
        raise ValueError(f"The {self.name} family has an outcome, but no cdf.")

    def mean_slope(self, z: Array) -> Array:
        """The derivative of the mean. Where only `output` is overridden, JAX finds it instead."""
        if self.kind == "logit":
            return sigmoid(z) * sigmoid(-z)
        return namespace(z).exp(z) if self.kind == "log_mean" else namespace(z).ones_like(z)

    def start(self, y: Array, weight: Array, offset: Array) -> Array:
        """A good first intercept, shape `(outputs,)`, which is infinite where the best one is.

        Args:
            y: Shape `(columns, n)`.
            weight: Shape `(n,)`, with a sum of 1.
            offset: Shape `(outputs, n)` or `(1, n)`.
        """
        return -(offset @ weight)

    def output(self, z: Array) -> Array:
        """What `kind` describes, if that is not the linear predictor itself. Elementwise."""
        return z

    def fitted_output(self, z: Array, snapshots: Snapshots) -> Array:
        """`output` for new rows, given what a fit kept of the user's functions."""
        if type(self).output is Family.output:
            return z
        return _output(self, z if self.portable else to_device(z))

    def bind(self, inputs: Inputs, classes: Classes | None, stage: Stager) -> Targets:
        """Reads `y`, and checks it against the `support`."""
        y = column("y", inputs.floats(inputs.y))
        if self.support is not None:
            inputs.require_of_y(self.support.contains(y), y, self.support.rule)
        return Targets(inputs.numbers_of(self), y)

    @property
    def loss_name(self) -> str:
        """What reports call the loss."""
        return self.name

    @property
    def loss_identity(self) -> Any:
        """Equal for two families of one `loss_name` only if their losses are on one scale."""
        return None if self.comparable else self

    @property
    def loss_factor(self) -> float:
        """What turns the loss into a negative log-likelihood at a dispersion of 1."""
        return 1.0

    @property
    def has_mean_slope(self) -> bool:
        """Whether `mean_slope` goes with `output`."""
        return type(self).output is Family.output or type(self).mean_slope is not Family.mean_slope

    @property
    def extra(self) -> Extra:
        """The parameters that it fits beside the coefficients."""
        return Extra()

    @property
    def outputs(self) -> int:
        """How many linear predictors a row has."""
        return math.prod(self.shape)

    def row_losses(self, z: Array, y: Array) -> Array:
        """The loss of each row, shape `(n,)`, with the rows first, as users hold them."""
        return self.loss(rows_last(z), rows_last(y)).sum(axis=0)


class ZeroAtBest(Family):
    """A family whose loss is 0 for a perfect prediction."""

    def least_loss(self, y: Array) -> Array:
        return namespace(y).zeros_like(y[..., :1, :])


@portable
def _output(family: Family, z: Array) -> Array:
    return family.output(z)


def inherited(name: str) -> Any:
    """A member that a wrapper takes from the `family` inside it."""
    return property(lambda self: getattr(self.family, name))


NOT_NEGATIVE = Domain("not be negative", lambda y: y >= 0)


def rows_last(array: Array) -> Array:
    """Turns `(n,)` or `(n, columns)` into `(columns, n)`."""
    return array[None] if array.ndim == 1 else array.T


def log_mean_exp(values: Array, weight: Array) -> Array:
    """`log(exp(values) @ weight)` along the last axis, without overflow."""
    xp = namespace(values, weight)
    values = xp.where(weight[None] > 0, values, -np.inf)
    top = values.max(axis=-1)
    return top + xp.log(xp.exp(values - top[:, None]) @ weight)


def has_one_column(inputs: Inputs) -> bool:
    """Whether `y` is a vector or a matrix of one column."""
    return getattr(inputs.raw_y, "shape", ())[1:] in ((), (1,))


def measurements(inputs: Inputs) -> Array:
    """`y` as floats: a vector, or a matrix of several targets."""
    y = inputs.floats(inputs.y)
    return y if np.ndim(y) == 2 and y.shape[1] > 1 else column("y", y)


def two_classes(name: str, classes: Classes | None, inputs: Inputs) -> tuple[Array, Classes]:
    """`y` as 0 and 1, and the labels that these stand for."""
    default = (0, 1) if is_traced(inputs.labels) else None
    labels = inputs.classes if classes is None and is_float(inputs.labels) else None
    # Two fractions are labels to `logistic`, but may be proportions to a binomial.
    if labels and min(labels) >= 0 and max(labels) <= 1 and (name != "bernoulli" or labels[2:]):
        rule = (
            "hold class labels (for proportions of n, give models.glm a family with trials=n, "
            "and pass y * n in place of weight=n)"
        )
        inputs.require_of_y(inputs.labels % 1 == 0, inputs.labels, rule)
    classes = resolve(classes or default, inputs)
    if len(classes) != 2:
        subject = "logistic" if name == "bernoulli" else f"The {name} family"
        hint = " For counts, give the family trials=." * (name in ("binomial", "probit"))
        raise ValueError(
            f"{subject} takes two classes, but y has {len(classes)}, starting {classes[:3]}. "
            f"Use models.softmax.{hint}"
        )
    return inputs.codes(classes), classes
