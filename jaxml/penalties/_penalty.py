"""The contract of a penalty, and sums of them."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxml._input.spelling import as_named
from jaxml._math.arrays import Array, Flag, namespace
from jaxml._runtime.trees import frozen
from jaxml.penalties._blocks import Block, QuadraticBlock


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
        restricts: Whether it is infinite somewhere. A `prox` of step 0 then leads away from there.
        counts_levels: Whether `bind` depends on which levels the training rows have.
    """

    portable: ClassVar[bool] = False
    smooth: ClassVar[bool] = False
    separable: ClassVar[bool] = False
    piecewise_linear: ClassVar[bool] = False
    blockwise: ClassVar[bool] = False
    restricts: ClassVar[bool] = False
    counts_levels: ClassVar[bool] = False

    @abc.abstractmethod
    def value(self, coef: Array) -> Array:
        """The whole penalty of each fit, shape `(fits,)`."""

    @abc.abstractmethod
    def prox(self, coef: Array, step: Array | float) -> Array:
        """The `c` that minimises `step * rest(c) + sum((c - coef)**2) / 2`.

        `step` broadcasts against `coef`. It is one number for each fit unless `separable` or
        `blockwise`.
        """

    @abc.abstractmethod
    def confines(self) -> Flag:
        """Whether it grows without limit in a column's coefficients: one flag, or one per column.

        Only the other columns can separate classes.
        """

    def bind(self, columns: list[Any], present: Array) -> "Penalty":
        """The penalty on some terms, given the column of each, and which the training rows have."""
        return self

    def standardized(self, unit: Array) -> "Penalty":
        """If it is in the user's units, the same penalty as a function of `unit * coef`.

        `unit` has shape `(columns, 1, fits)`.
        """
        return self

    def shrinks(self) -> Flag:
        """Whether it sets the overall level of a factor's terms, which then need no reference."""
        return self.confines()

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

    def after(self, other: "Penalty") -> "Penalty":
        """Its sum with another that has a proximal step."""
        raise ValueError(
            f"{type(other).__name__} and {type(self).__name__} each have a proximal step, and "
            "that of their sum does not follow. Write the sum as one Penalty."
        )

    def ridge(self) -> Array | float:
        """The second derivative of the quadratic part: one number, or one per column."""
        return 0.0

    def form(self) -> Array | None:
        """A further quadratic part, `coef @ form @ coef / 2` in the user's units, if it has one."""
        return None

    def blocks(self) -> tuple[Block, ...]:
        """The `form` as matrices that are each over some terms only."""
        form = self.form()
        return () if form is None else (QuadraticBlock(tuple(range(form.shape[-1])), form),)

    def vanishes(self) -> Flag:
        """Whether the rest is known to be 0 everywhere."""
        return self.smooth

    def violation(self, coef: Array, gradient: Array, step: Array) -> Array:
        """How far each coefficient is from optimal, in the units of the gradient.

        `gradient` is that of the loss and the quadratic part. `step` is one that `prox` takes, near
        the reciprocal of their curvature.
        """
        move = coef - self.prox(coef - step * gradient, step)
        return namespace(move).abs(move) / step

    def face(self, coef: Array, gradient: Array) -> Face:
        """If `piecewise_linear`, the piece into which going down `gradient` leads from `coef`.

        With a gradient of 0, a coefficient stays on its kink.
        """
        raise NotImplementedError(f"{type(self).__name__} is piecewise_linear, so it needs a face.")

    def columns(self, index: Array, d: int) -> "Penalty":
        """A `separable` penalty on some of its `d` columns."""
        return jax.tree.map(lambda a: a[index] if a.shape[:2] in ((d,), (d, 1)) else a, self)

    def log_prior(self, coef: Array, precision: Array, ridge: Array | float = 0.0) -> Array:
        """The log-density of each coefficient, which is 0 where it is flat.

        `precision` is the factor on the penalty, shaped like `coef`. `ridge` is a further quadratic
        part, which broadcasts against `coef`.
        """
        raise ValueError(f"The penalty {type(self).__name__} has no log_prior.")

    @property
    def has_log_prior(self) -> bool:
        """Whether `log_prior` is given."""
        return type(self).log_prior is not Penalty.log_prior

    @property
    def parts(self) -> tuple["Penalty", ...]:
        """The terms of a sum."""
        return (self,)

    def __radd__(self, other: Any) -> "Penalty":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # For `sum`.

    def __add__(self, other: "Penalty") -> "Penalty":
        if not isinstance(other, Penalty):
            return NotImplemented
        # In this order, each proximal step can follow those before it.
        parts = sorted(
            self.parts + other.parts, key=lambda p: (not p.smooth, not p.separable, p.restricts)
        )
        smooth, rest = [p for p in parts if p.smooth], [p for p in parts if not p.smooth]
        last = functools.reduce(lambda a, b: b.after(a), rest) if rest else smooth.pop()
        return functools.reduce(lambda total, part: Sum(part, total), smooth[::-1], last)


class Smooth(Penalty):
    """A penalty that its quadratic part is all of."""

    portable = smooth = separable = True

    def prox(self, coef: Array, step: Array | float) -> Array:
        return coef

    def violation(self, coef: Array, gradient: Array, step: Array) -> Array:
        return namespace(gradient).abs(gradient)


def by_column(values: Any) -> Array:
    """One number, one per column or a row of one per output, to broadcast against coefficients."""
    if getattr(values, "ndim", 0) == 2:
        return values[..., None]
    return values.reshape(-1, 1, 1) if getattr(values, "ndim", 0) else values


def _of(part: str, name: str) -> Any:
    return property(lambda self: getattr(getattr(self, part), name))


def _of_both(name: str, combine: Any) -> Any:
    return property(lambda self: combine(getattr(part, name) for part in self.parts))


@frozen
class _Pair(Penalty):
    first: Penalty
    second: Penalty

    portable, separable = (_of_both(name, all) for name in ("portable", "separable"))
    restricts, counts_levels = (_of_both(name, any) for name in ("restricts", "counts_levels"))
    blockwise, steps = (_of("second", name) for name in ("blockwise", "steps"))

    @property
    def parts(self) -> tuple[Penalty, ...]:
        return self.first.parts + self.second.parts

    def bind(self, columns: list[Any], present: Array) -> Penalty:
        return self._map(lambda part: part.bind(columns, present))

    def standardized(self, unit: Array) -> Penalty:
        return self._map(lambda part: part.standardized(unit))

    def value(self, coef: Array) -> Array:
        return self.first.value(coef) + self.second.value(coef)

    def confines(self) -> Flag:
        return self.first.confines() | self.second.confines()

    def shrinks(self) -> Flag:
        return self.first.shrinks() | self.second.shrinks()

    def vanishes(self) -> Flag:
        return self.first.vanishes() & self.second.vanishes()

    def _map(self, function: Callable[[Penalty], Penalty]) -> Penalty:
        return type(self)(function(self.first), function(self.second))


@frozen
class InTurn(_Pair):
    """The sum of two penalties whose proximal step is the second's after the first's."""

    piecewise_linear = _of_both("piecewise_linear", all)

    def prox(self, coef: Array, step: Array | float) -> Array:
        return self.second.prox(self.first.prox(coef, step), step)

    def face(self, coef: Array, gradient: Array) -> Face:
        xp, first = namespace(self, coef, gradient), self.first.face(coef, gradient)
        moving = (first.low < first.high) & (gradient != 0)
        second = self.second.face(coef, xp.where(moving, gradient + first.slope, 0))
        low, high = (xp.where(a < second.low, second.low, a) for a in first[1:])
        low, high = (xp.where(a > second.high, second.high, a) for a in (low, high))
        return Face(first.slope + second.slope, low, high)

    def majorant(self, coef: Array) -> Array | None:
        one, other = self.first.majorant(coef), self.second.majorant(coef)
        return None if one is None or other is None else one + other

    def kinks(self, coef: Array) -> Array | None:
        face, kinks = self.first.face(coef, 0 * coef), self.second.kinks(coef)
        return None if kinks is None else (face.low == face.high) | kinks


@frozen
class Sum(_Pair):
    """A smooth penalty and any other."""

    smooth, separable = (_of("second", name) for name in ("smooth", "separable"))
    piecewise_linear, face = (_of("second", name) for name in ("piecewise_linear", "face"))
    prox, violation = (_of("second", name) for name in ("prox", "violation"))
    kinks, majorant = (_of("second", name) for name in ("kinks", "majorant"))

    @property
    def has_log_prior(self) -> bool:
        return self.smooth or (self.second.has_log_prior and not self.blocks())

    def ridge(self) -> Array | float:
        return self.first.ridge() + self.second.ridge()

    def form(self) -> Array | None:
        forms = [form for part in self.parts if (form := part.form()) is not None]
        return sum(forms[1:], forms[0]) if forms else None

    def blocks(self) -> tuple[Block, ...]:
        return self.first.blocks() + self.second.blocks()

    def log_prior(self, coef: Array, precision: Array, ridge: Array | float = 0.0) -> Array:
        return self.second.log_prior(coef, precision, ridge + by_column(self.first.ridge()))


def places_of(name: str, wanted: Any, columns: list[Any]) -> list[np.ndarray]:
    """The terms of each wanted column, by name or position, given the column of each term."""
    terms: dict[Any, list[int]] = {}
    for place, column in enumerate(columns):
        terms.setdefault(column, []).append(place)
    names = list(terms)
    # A table's own names come first, even if they are numbers.
    if not any(isinstance(each, int) for each in names):
        terms |= enumerate(list(terms.values()))
    wanted = [as_named(column, terms) for column in wanted]
    for column in wanted:
        if column not in terms:
            raise ValueError(f"{name} names {column!r}, but the columns are {names!r:.200}.")
    return [np.array(terms[column]) for column in wanted]
