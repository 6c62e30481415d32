"""A model's penalty as a function of working coefficients."""

from typing import NamedTuple

import numpy as np

from jaxml._data.designs import prepend_intercept
from jaxml._data.scaling import Scaling
from jaxml._math.arrays import Array, namespace
from jaxml._objective.model import PenalizedLoss
from jaxml.penalties._blocks import QuadraticBlocks
from jaxml.penalties._norms import L2
from jaxml.penalties._penalty import Face, Penalty


class ScaledPenalty(NamedTuple):
    """`gain * unscaled(unit * theta[..., 1:])`, for one model's fits.

    Its quadratic part is one operator: the diagonal `ridge`, plus the `blocks`.

    Attributes:
        unit: Shape `(fits, 1, columns)`.
        slope_unit: `gain * unit`.
        ridge: Shape `(fits, 1, p)`.
    """

    unscaled: Penalty
    unit: Array
    gain: Array | float
    slope_unit: Array
    ridge: Array
    blocks: QuadraticBlocks

    @staticmethod
    def of(
        model: PenalizedLoss, unit: Array, total: Array | float = 1, scale: Array | None = None
    ) -> "ScaledPenalty":
        """For a loss that is divided by `total`, on columns that were divided by `scale`.

        `unit` is the penalised size of each unit working coefficient, shape `(fits, columns)`.
        """
        xp, stretch = namespace(model, unit), 1 if model.stretch is None else model.stretch
        gain = (1 if model.gain is None else model.gain) / total
        scale = np.ones(unit.shape[1], unit.dtype) if scale is None else scale
        unscaled = model.penalty.standardized((unit * scale[None]).T[:, None])
        unit = unit[:, None] * stretch
        strength = xp.asarray(model.penalty.ridge(), unit.dtype)
        strength = strength.T[None] if strength.ndim == 2 else strength.reshape(1, 1, -1)
        ridge = gain * strength * unit * unit

        factor = (stretch / scale).astype(unit.dtype)
        scaled = tuple(block.scaled(gain, factor[block.index]) for block in model.penalty.blocks())
        blocks = QuadraticBlocks(1 + len(scale), scaled)
        return ScaledPenalty(unscaled, unit, gain, gain * unit, prepend_intercept(0, ridge), blocks)

    @staticmethod
    def standardized(
        model: PenalizedLoss, scaling: Scaling, total: Array | float = 1
    ) -> "ScaledPenalty":
        """For one fit, on the working columns of a scaling."""
        unit = scaling.unit(model.standardize) / scaling.scale
        unit = namespace(scaling).where(scaling.varies, unit, 1)
        return ScaledPenalty.of(model, unit[None], total, scaling.scale)

    @staticmethod
    def quadratic(blocks: QuadraticBlocks, dtype: np.dtype) -> "ScaledPenalty":
        """Some blocks alone, which are in working coefficients already."""
        zeros = np.zeros((1, 1, blocks.size), dtype)
        ones = 1 + zeros[..., 1:]
        return ScaledPenalty(L2(zeros.sum()), ones, ones.dtype.type(1), ones, zeros, blocks)

    @property
    def smooth(self) -> bool:
        return self.unscaled.smooth

    def value(self, theta: Array) -> Array:
        """Each fit's whole penalty."""
        return self.gain * self.unscaled.value(self._coef(theta))

    def gradient(self, theta: Array) -> Array:
        """The gradient of the quadratic part, which is also its Hessian's product."""
        return self.ridge * theta + self.blocks.times(theta) if self.blocks else self.ridge * theta

    def matrix(self) -> Array:
        """The first fit's Hessian of the quadratic part, shape `(p, p)`."""
        ridge = namespace(self.ridge).diag(self.ridge[0, 0])
        return ridge + self.blocks.dense() if self.blocks else ridge

    def rest(self, theta: Array) -> Array:
        """Each fit's penalty without its quadratic part."""
        return self.value(theta) - (self.gradient(theta) * theta).sum(axis=(1, 2)) / 2

    def rates(self, diagonal: Array) -> Array:
        """Steps for `prox` that are no longer than the reciprocals of a Hessian's diagonal."""
        xp = namespace(diagonal, self.unit)
        rates = 1 / xp.where(diagonal > 0, diagonal, 1)
        if self.unscaled.separable:
            return rates
        steps = xp.where(diagonal[..., 1:] > 0, rates[..., 1:] * self.unit**2, np.inf)
        least = self.unscaled.steps(steps.T).T
        least = xp.broadcast_to(xp.where(least < np.inf, least, 1), steps.shape)
        return xp.concatenate([rates[..., :1], least / self.unit**2], axis=-1)

    def prox(self, theta: Array, rates: Array) -> Array:
        """The proximal step of the rest."""
        coef = self.unscaled.prox(self._coef(theta), self._step(rates))
        return namespace(coef).concatenate([theta[..., :1], coef.T / self.unit], axis=-1)

    def violation(self, theta: Array, gradient: Array, rates: Array) -> Array:
        """Each coefficient's distance from optimality, given the smooth terms' gradient."""
        if self.smooth:
            return namespace(gradient).abs(gradient)
        terms = self.unscaled.violation(self._coef(theta), self._slope(gradient), self._step(rates))
        parts = [abs(gradient[..., :1]), terms.T * self.slope_unit]
        return namespace(parts).concatenate(parts, axis=-1)

    def face(self, theta: Array, gradient: Array) -> Face:
        """`Penalty.face`, in working coefficients."""
        face = self.unscaled.face(self._coef(theta), self._slope(gradient))
        slope = prepend_intercept(0, face.slope.T * self.slope_unit)
        low, high = face.low.T / self.unit, face.high.T / self.unit
        return Face(slope, prepend_intercept(-np.inf, low), prepend_intercept(np.inf, high))

    def held(self, theta: Array) -> Array:
        """Which coefficients are on a kink of a piecewise linear part, such as a bound."""
        coef, held = self._coef(theta), namespace(theta).zeros(theta[..., 1:].T.shape, bool)
        for part in self.unscaled.parts:
            if part.piecewise_linear:
                face = part.face(coef, 0 * coef)
                held = held | (face.low == face.high)
        return prepend_intercept(False, held.T)

    def majorant(self, theta: Array) -> tuple[Array, Array] | None:
        """`Penalty.majorant`, in working coefficients, and those that are on its kinks."""
        coef = self._coef(theta)
        if self.unscaled.piecewise_linear or (ridge := self.unscaled.majorant(coef)) is None:
            return None
        held, ridge = self.unscaled.kinks(coef), ridge.T * self.slope_unit * self.unit
        assert held is not None
        return prepend_intercept(0, ridge), prepend_intercept(False, held.T)

    def columns(self, index: Array) -> "ScaledPenalty":
        """On some of the `p` coefficients, of which the intercept must be the first."""
        terms, blocks = index[1:] - 1, QuadraticBlocks(len(index))
        blocks = QuadraticBlocks.whole(self.blocks.restricted(index)) if self.blocks else blocks
        unscaled, unit = self.unscaled.columns(terms, self.unit.shape[-1]), self.unit[..., terms]
        ridge = self.ridge[..., index]
        return ScaledPenalty(unscaled, unit, self.gain, self.gain * unit, ridge, blocks)

    def _coef(self, theta: Array) -> Array:
        return (theta[..., 1:] * self.unit).T

    def _slope(self, gradient: Array) -> Array:
        return (gradient[..., 1:] / self.slope_unit).T

    def _step(self, rates: Array) -> Array:
        steps = (rates[..., 1:] * self.slope_unit * self.unit).T
        if self.unscaled.separable:
            return steps
        return steps[:, :1] if self.unscaled.blockwise else steps[:1, :1]
