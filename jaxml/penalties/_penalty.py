"""The contract of a penalty, and the sum of two."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxml._math.arrays import Array
from jaxml._runtime.trees import frozen


class Face(NamedTuple):
    """A box around some coefficients, within which a penalty is linear.

    Attributes:
        slope: The penalty's gradient there.
        low: The lower ends. A coefficient that stays on a kink has both ends on it.
        high: The upper ends.
    """

    slope: Array
    low: Array
    high: Array


class Penalty(abc.ABC):
    """A convex function of a linear model's coefficients: a quadratic part, and the rest.

    A penalty is a `frozen` class whose fields are its numbers. `coef` has shape
    `(columns, outputs, fits)`. It belongs to standardised columns unless the model has
    `standardize=False`, and never holds the intercept.

    Attributes:
        portable: Whether the methods use `namespace`, and so can run on NumPy.
        smooth: Whether the quadratic part is all of it.
        separable: Whether it is a sum over single coefficients.
        piecewise_linear: Whether the rest is separable and linear between kinks. With its `face`,
            solvers take Newton steps in place of proximal gradient steps.
        blockwise: Whether `prox` takes a step for each block of columns, as `steps` gives them.
        counts_levels: Whether `bind` depends on which levels the training rows have.
    """

    portable: ClassVar[bool] = False
    smooth: ClassVar[bool] = False
    separable: ClassVar[bool] = False
    piecewise_linear: ClassVar[bool] = False
    blockwise: ClassVar[bool] = False
    counts_levels: ClassVar[bool] = False

    @abc.abstractmethod
    def value(self, coef: Array) -> Array:
        """The whole penalty of each fit, shape `(fits,)`."""

    @abc.abstractmethod
    def prox(self, coef: Array, step: Array) -> Array:
        """The `c` that minimises `step * rest(c) + sum((c - coef)**2) / 2`.

        `step` broadcasts against `coef`. It is one number for each fit unless `separable` or
        `blockwise`.
        """

    @abc.abstractmethod
    def confines(self) -> Array:
        """Whether it grows without limit in a column's coefficients: one flag, or one per column.

        Only the other columns can separate classes.
        """

    def bind(self, columns: list[Any], present: Array) -> "Penalty":
        """The penalty on some terms, given the column of each, and which the training rows have."""
        return self

    def steps(self, longest: Array) -> Array:
        """The longest steps that `prox` takes within some limits, which are shaped like `coef`."""
        return longest.min(axis=(0, 1), keepdims=True, initial=np.inf)

    def kinks(self, coef: Array) -> Array | None:
        """Unless `piecewise_linear`, which coefficients a small change leaves at 0, if known.

        With them, fits have derivatives. `value` must be smooth in the other coefficients.
        """
        return None

    def majorant(self, coef: Array) -> Array | None:
        """Off its `kinks`, the curvatures of a ridge that touches the rest there from above.

        With them, solvers take steps that columns of mixed units or collinear ones do not slow.
        """
        return None

    def can_follow(self, other: "Penalty") -> bool:
        """Whether its `prox` after the other's is that of their sum."""
        return False

    def ridge(self) -> Array:
        """The second derivative of the quadratic part: one number, or one per column."""
        return 0.0

    def vanishes(self) -> Array:
        """Whether the rest is known to be 0 everywhere."""
        return self.smooth

    def violation(self, coef: Array, gradient: Array, step: Array) -> Array:
        """How far each coefficient is from optimal, in the units of the gradient.

        Args:
            coef: The coefficients.
            gradient: That of the loss and the quadratic part.
            step: As for `prox`, and near the reciprocal of their curvature.
        """
        return abs(coef - self.prox(coef - step * gradient, step)) / step

    def face(self, coef: Array, gradient: Array) -> Face:
        """If `piecewise_linear`, the piece into which going down `gradient` leads from `coef`."""
        raise NotImplementedError(f"{type(self).__name__} is piecewise_linear, so it needs a face.")

    def columns(self, index: Array, d: int) -> "Penalty":
        """A `separable` penalty on some of its `d` columns."""
        return jax.tree.map(lambda leaf: leaf[index] if leaf.shape == (d,) else leaf, self)

    def log_prior(self, coef: Array, precision: Array, ridge: Array = 0.0) -> Array:
        """The log-density of each coefficient, which is 0 where it is flat.

        Args:
            coef: The coefficients.
            precision: The factor on the penalty, shaped like `coef`.
            ridge: A further quadratic part, which broadcasts against `coef`.
        """
        raise ValueError(f"The penalty {type(self).__name__} has no log_prior.")

    @property
    def has_log_prior(self) -> bool:
        """Whether `log_prior` is given."""
        return type(self).log_prior is not Penalty.log_prior

    def __add__(self, other: "Penalty") -> "Penalty":
        for first, second in (self, other), (other, self):
            if first.smooth:
                return Sum(first, second)
        for first, second in (self, other), (other, self):
            if isinstance(first, Sum):
                return Sum(first.quadratic, first.other + second)
            if second.can_follow(first):
                return InTurn(first, second)
        raise ValueError(
            f"{type(self).__name__} and {type(other).__name__} each have a proximal step, and "
            "that of their sum does not follow. Write the sum as one Penalty."
        )


def by_column(values: Array) -> Array:
    """One number or one per column, shaped to broadcast against coefficients."""
    return values.reshape(-1, 1, 1) if getattr(values, "ndim", 0) else values


def _of(part: str, name: str) -> Any:
    return property(lambda self: getattr(getattr(self, part), name))


@frozen
class InTurn(Penalty):
    """The sum of a `piecewise_linear` penalty and one whose proximal step can follow its own."""

    first: Penalty
    second: Penalty

    portable, blockwise, steps = (
        _of("second", name) for name in ("portable", "blockwise", "steps")
    )

    def value(self, coef: Array) -> Array:
        return self.first.value(coef) + self.second.value(coef)

    def prox(self, coef: Array, step: Array) -> Array:
        return self.second.prox(self.first.prox(coef, step), step)

    def confines(self) -> Array:
        return self.first.confines() | self.second.confines()

    def vanishes(self) -> Array:
        return self.first.vanishes() & self.second.vanishes()

    def majorant(self, coef: Array) -> Array:
        ridges: Any = self.first.majorant(coef), self.second.majorant(coef)
        return ridges[0] + ridges[1]

    def kinks(self, coef: Array) -> Array:
        face = self.first.face(coef, 0 * coef)
        return (face.low == face.high) | self.second.kinks(coef)


@frozen
class Sum(Penalty):
    """A smooth penalty and any other."""

    quadratic: Penalty
    other: Penalty

    @property
    def portable(self) -> bool:  # type: ignore[override]
        return self.quadratic.portable and self.other.portable

    smooth, separable, piecewise_linear, has_log_prior = (
        _of("other", name) for name in ("smooth", "separable", "piecewise_linear", "has_log_prior")
    )
    blockwise, counts_levels, steps, kinks, majorant = (
        _of("other", name) for name in ("blockwise", "counts_levels", "steps", "kinks", "majorant")
    )

    def bind(self, columns: list[Any], present: Array) -> Penalty:
        return Sum(self.quadratic.bind(columns, present), self.other.bind(columns, present))

    def value(self, coef: Array) -> Array:
        return self.quadratic.value(coef) + self.other.value(coef)

    def prox(self, coef: Array, step: Array) -> Array:
        return self.other.prox(coef, step)

    def confines(self) -> Array:
        return self.quadratic.confines() | self.other.confines()

    def ridge(self) -> Array:
        return self.quadratic.ridge() + self.other.ridge()

    def vanishes(self) -> Array:
        return self.other.vanishes()

    def violation(self, coef: Array, gradient: Array, step: Array) -> Array:
        return self.other.violation(coef, gradient, step)

    def face(self, coef: Array, gradient: Array) -> Face:
        return self.other.face(coef, gradient)

    def log_prior(self, coef: Array, precision: Array, ridge: Array = 0.0) -> Array:
        return self.other.log_prior(coef, precision, ridge + by_column(self.quadratic.ridge()))
