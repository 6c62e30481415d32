"""The ridge and lasso penalties. A strength is one number, or one per column."""

import math

import numpy as np

from jaxml._math.arrays import Array, Flag, namespace
from jaxml._math.special import erfcx
from jaxml._runtime.trees import frozen
from jaxml.penalties._penalty import Face, Penalty, Smooth, by_column


@frozen
class L2(Smooth):
    """`strength * sum(coef**2) / 2`: a normal prior. A strength may also be `(1, outputs)`."""

    strength: Array

    def value(self, coef: Array) -> Array:
        return (by_column(self.strength) * coef**2).sum(axis=(0, 1)) / 2

    def confines(self) -> Flag:
        return (self.strength > 0).all() if self.strength.ndim == 2 else self.strength > 0

    def ridge(self) -> Array:
        return self.strength

    def log_prior(self, coef: Array, precision: Array, ridge: Array | float = 0.0) -> Array:
        xp, ridge = namespace(self, coef, precision), (ridge + by_column(self.strength)) * precision
        normaliser = xp.log(2 * math.pi / xp.where(ridge > 0, ridge, 1)) / 2
        return xp.where(ridge > 0, -normaliser - ridge * coef**2 / 2, 0)


@frozen
class L1(Penalty):
    """`strength * sum(abs(coef))`: a Laplace prior."""

    portable = separable = piecewise_linear = True
    strength: Array

    def value(self, coef: Array) -> Array:
        return (by_column(self.strength) * namespace(coef).abs(coef)).sum(axis=(0, 1))

    def prox(self, coef: Array, step: Array | float) -> Array:
        """Soft thresholding."""
        xp, limit = namespace(self, coef), step * by_column(self.strength)
        return coef - xp.minimum(xp.maximum(coef, -limit), limit)

    def confines(self) -> Array:
        return self.strength > 0

    def vanishes(self) -> Array:
        return (self.strength == 0).all()

    def violation(self, coef: Array, gradient: Array, step: Array) -> Array:
        xp, strength = namespace(self, coef), by_column(self.strength)
        return xp.maximum(abs(gradient + strength * xp.sign(coef)) - strength * (coef == 0), 0)

    def majorant(self, coef: Array) -> Array:
        return by_column(self.strength) / namespace(self, coef).where(coef == 0, 1, abs(coef))

    def face(self, coef: Array, gradient: Array) -> Face:
        xp, strength = namespace(self, coef), by_column(self.strength)
        sign = xp.sign(coef - gradient * ((coef == 0) & (xp.abs(gradient) > strength)))
        # A sign of 0 gives a NaN side, which `fmin` and `fmax` pass over.
        side, kinkless = sign * np.inf, xp.where(strength == 0, coef.dtype.type(np.inf), 0)
        return Face(strength * sign, xp.fmin(side, -kinkless), xp.fmax(side, kinkless))

    def log_prior(self, coef: Array, precision: Array, ridge: Array | float = 0.0) -> Array:
        xp = namespace(self, coef, precision)
        lasso, ridge = by_column(self.strength) * precision, ridge * precision
        safe = xp.where(ridge > 0, ridge, 1)
        both = xp.log(2 * math.pi / safe) / 2 + xp.log(erfcx(lasso / xp.sqrt(2 * safe)))
        normaliser = xp.where(ridge > 0, both, xp.log(2 / xp.where(lasso > 0, lasso, 1)))
        logs = -normaliser - ridge * coef**2 / 2 - lasso * xp.sign(coef) * coef
        return xp.where(ridge + lasso > 0, logs, 0)
