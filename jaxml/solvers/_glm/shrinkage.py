"""A model's penalty as a function of working coefficients."""

from typing import NamedTuple

import numpy as np

from jaxml._data.designs import with_first
from jaxml._math.arrays import Array, namespace
from jaxml.penalties._penalty import Face, Penalty
from jaxml.solvers._glm.problem import Linear


class Shrinkage(NamedTuple):
    """`gain * penalty(unit * theta[..., 1:])`, for one model's fits.

    Attributes:
        unit: Shape `(fits, 1, columns)`.
        slope_unit: `gain * unit`.
        ridge: The second derivatives of the quadratic part, shape `(fits, 1, p)`.
        form: A matrix of further ones, shape `(p, p)`, or None.
    """

    penalty: Penalty
    unit: Array
    gain: Array
    slope_unit: Array
    ridge: Array
    form: Array | None

    @staticmethod
    def of(model: Linear, unit: Array, total: Array = 1, scale: Array = 1) -> "Shrinkage":
        """For a loss that is divided by `total`, given the `(fits, columns)` penalised units.

        `scale` is what the user's columns were divided by, shape `(columns,)`.
        """
        penalty, form = model.penalty, model.penalty.form()
        scale = namespace(scale).asarray(scale, unit.dtype).reshape(1, -1)
        penalty = penalty.standardized((unit * scale).T[:, None])
        xp, unit, gain = namespace(model, unit), unit[:, None] * model.stretch, model.gain / total
        ridge = xp.asarray(model.penalty.ridge(), unit.dtype).reshape(1, 1, -1)
        ridge = xp.where(ridge == 0, 0, (gain * ridge) * unit**2)
        if form is not None:
            own = xp.reshape(model.stretch / scale, (1, -1))
            form = xp.pad(gain * form * own * own.T, (1, 0)).astype(unit.dtype)
        return Shrinkage(penalty, unit, gain, gain * unit, with_first(0, ridge), form)

    @property
    def smooth(self) -> bool:
        return self.penalty.smooth

    def gradient(self, theta: Array) -> Array:
        """That of the quadratic part."""
        return self.ridge * theta if self.form is None else self.ridge * theta + theta @ self.form

    def rest(self, theta: Array) -> Array:
        """Each fit's penalty without its quadratic part."""
        quadratic = (self.gradient(theta) * theta).sum(axis=(1, 2)) / 2
        return self.gain * self.penalty.value(self._coef(theta)) - quadratic

    def rates(self, diagonal: Array) -> Array:
        """Steps for `prox` that are no longer than the reciprocals of a Hessian's diagonal."""
        xp = namespace(diagonal, self.unit)
        rates = 1 / xp.where(diagonal > 0, diagonal, 1)
        if self.penalty.separable:
            return rates
        steps = xp.where(diagonal[..., 1:] > 0, rates[..., 1:] * self.unit**2, np.inf)
        least = self.penalty.steps(steps.T).T
        least = xp.broadcast_to(xp.where(least < np.inf, least, 1), steps.shape)
        return xp.concatenate([rates[..., :1], least / self.unit**2], axis=-1)

    def prox(self, theta: Array, rates: Array) -> Array:
        """The proximal step of the rest."""
        coef = self.penalty.prox(self._coef(theta), self._step(rates))
        return namespace(coef).concatenate([theta[..., :1], coef.T / self.unit], axis=-1)

    def violation(self, theta: Array, gradient: Array, rates: Array) -> Array:
        """Each coefficient's distance from optimality, given the smooth terms' gradient."""
        if self.smooth:
            return abs(gradient)
        found = self.penalty.violation(self._coef(theta), self._slope(gradient), self._step(rates))
        parts = [abs(gradient[..., :1]), found.T * self.slope_unit]
        return namespace(parts).concatenate(parts, axis=-1)

    def face(self, theta: Array, gradient: Array) -> Face:
        """As for a `Penalty`."""
        face = self.penalty.face(self._coef(theta), self._slope(gradient))
        slope = with_first(0, face.slope.T * self.slope_unit)
        low, high = face.low.T / self.unit, face.high.T / self.unit
        return Face(slope, with_first(-np.inf, low), with_first(np.inf, high))

    def held(self, theta: Array) -> Array:
        """Which coefficients are on a kink of a piecewise linear part, such as a bound."""
        coef, held = self._coef(theta), namespace(theta).zeros(theta[..., 1:].T.shape, bool)
        for part in self.penalty.parts:
            if part.piecewise_linear:
                face = part.face(coef, 0 * coef)
                held = held | (face.low == face.high)
        return with_first(False, held.T)

    def majorant(self, theta: Array) -> tuple[Array, Array] | None:
        """As for a `Penalty`, with the coefficients that are on its kinks."""
        coef = self._coef(theta)
        if self.penalty.piecewise_linear or (ridge := self.penalty.majorant(coef)) is None:
            return None
        held: Array = self.penalty.kinks(coef)
        return with_first(0, ridge.T * self.slope_unit * self.unit), with_first(False, held.T)

    def columns(self, index: Array) -> "Shrinkage":
        """On some of the `p` coefficients, of which the intercept must be the first."""
        own = index[1:] - 1
        penalty = self.penalty.columns(own, self.unit.shape[-1])
        unit, form = self.unit[..., own], None if self.form is None else self.form[index][:, index]
        return Shrinkage(penalty, unit, self.gain, self.gain * unit, self.ridge[..., index], form)

    def _coef(self, theta: Array) -> Array:
        return (theta[..., 1:] * self.unit).T

    def _slope(self, gradient: Array) -> Array:
        return (gradient[..., 1:] / self.slope_unit).T

    def _step(self, rates: Array) -> Array:
        steps = (rates[..., 1:] * self.slope_unit * self.unit).T
        if self.penalty.separable:
            return steps
        return steps[:, :1] if self.penalty.blockwise else steps[:1, :1]
