"""A quadratic form in the coefficients, as smoothing splines have."""

import dataclasses
from typing import Any

import numpy as np

from jaxml._input.checks import is_traced
from jaxml._input.domains import FINITE
from jaxml._math.arrays import Array, Flag, namespace, stop_gradient
from jaxml._runtime.options import hyperparameter
from jaxml._runtime.trees import frozen, static
from jaxml.penalties._blocks import QuadraticBlock, QuadraticBlocks
from jaxml.penalties._penalty import Smooth, places_of

# The asymmetry, beside the largest entry, that rounding may have left.
_ASYMMETRY = 1e-5
# The relative error of entries that have been through float32, or printed to seven digits.
_ROUNDING = 5e-7


@frozen
class QuadraticForm(Smooth):
    """`coef @ matrix @ coef / 2` for each output, in the user's units.

    Attributes:
        names: The columns whose terms the matrix is for, or None for all.
        terms: Once it is bound, those terms.
        size: Once it is bound, how many terms there are in all.
        unit: If `standardized`, what the coefficients have been multiplied by.
    """

    has_log_prior = True
    matrix: Array
    names: tuple[Any, ...] | None = static(default=None)
    terms: tuple[int, ...] = static(default=())
    size: int = static(default=0)
    unit: Array | None = None

    @staticmethod
    def of(matrix: Any, columns: Any) -> "QuadraticForm":
        if hasattr(matrix, "columns"):
            raise ValueError(
                "matrix is read by position, not by its labels. Pass .to_numpy(), and name its "
                "columns in columns=."
            )
        matrix = matrix.toarray() if hasattr(matrix, "toarray") else matrix
        matrix = hyperparameter("matrix", matrix, FINITE, None)
        if matrix.ndim != 2 or matrix.shape != matrix.T.shape or not matrix.size:
            raise ValueError(
                f"matrix must be square, but it has shape {matrix.shape}. To penalise the squares "
                "of d @ coef, pass d.T @ d."
            )
        xp, fixed = namespace(matrix), stop_gradient(matrix)
        rules = {
            "symmetric": abs(fixed - fixed.T).max() <= _ASYMMETRY * abs(fixed).max(),
            "positive semi-definite": _is_semidefinite(fixed),
        }
        for rule, holds in rules.items():
            if not is_traced(holds) and not holds:
                raise ValueError(
                    f"matrix must be {rule}. To penalise the squares of d @ coef, pass d.T @ d."
                )
            matrix = xp.where(holds, matrix, np.nan)
        names = None if columns is None else tuple(np.array(columns, object, ndmin=1).tolist())
        return QuadraticForm((matrix + matrix.T) / 2, names)

    def bind(self, columns: list[Any], present: Array) -> "QuadraticForm":
        terms = np.arange(len(columns))
        if self.names is not None:
            terms = np.concatenate([terms[:0], *places_of("columns", self.names, columns)])
        if len(terms) != len(self.matrix) or len(set(terms)) < len(terms):
            raise ValueError(
                f"matrix has {len(self.matrix)} rows, but needs one for each of {len(set(terms))} "
                "terms. Each level of a categorical column is a term. Name its columns in columns=."
            )
        return dataclasses.replace(self, terms=tuple(terms.tolist()), size=len(columns))

    def standardized(self, unit: Array) -> "QuadraticForm":
        return dataclasses.replace(self, unit=unit)

    def value(self, coef: Array) -> Array:
        coef = (coef if self.unit is None else coef / self.unit)[np.array(self.terms)]
        return (coef * namespace(self, coef).tensordot(self.matrix, coef, 1)).sum(axis=(0, 1)) / 2

    def confines(self) -> Flag:
        return np.False_  # Solvers see from the Hessian which directions it leaves free.

    def form(self) -> Array | None:
        return QuadraticBlocks(self.size, self.blocks()).dense() if self.terms else self.matrix

    def blocks(self) -> tuple[QuadraticBlock]:
        return (QuadraticBlock(self.terms, self.matrix),)


def _is_semidefinite(matrix: Array) -> Array:
    """Judges each row on the scale of its own diagonal, so that a large one excuses no other."""
    xp, info = namespace(matrix), np.finfo(matrix.dtype)
    # Cancellation may leave this much where an entry should be 0.
    noise = 2 * float(info.eps) * xp.abs(matrix).max() + float(info.tiny) ** 0.5
    norm = xp.sqrt(abs(matrix.diagonal()) + noise / _ROUNDING)
    values = xp.linalg.eigvalsh(matrix / norm[:, None] / norm[None])
    return values[0] >= -_ROUNDING * xp.maximum(values[-1], 2)
