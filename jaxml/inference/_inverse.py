"""The inverse of a Hessian, except along the directions in which it is flat."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._input.checks import is_traced
from jaxml._math import linalg
from jaxml._math.arrays import Array, namespace, stop_gradient
from jaxml._runtime.batching import looped
from jaxml.inference._density import Derivatives

# Any slope in a coordinate that has no effect on the objective counts, whatever its units.
_IDLE_UNIT = 1e12
# An eigenvalue above this is not put down to a solver's stopping short of the mode.
_MOST_BENDING = 1e-8


class NullSpace(NamedTuple):
    """The directions in which an objective is flat.

    Attributes:
        projector: Onto those directions, over the relative error that rounding leaves in them.
        unit: The size of each coordinate in which the Hessian's diagonal is 1.
    """

    projector: Any
    unit: Any

    def moves(self, slopes: Any) -> Any:
        """Which of some functions change along it, given their slopes, `(coordinates, ...)`."""
        flat = slopes.reshape(len(slopes), -1)
        along, whole = abs(self.projector @ flat), abs(self.unit[:, None] * flat)
        return (along.max(axis=0) > whole.max(axis=0)).reshape(slopes.shape[1:])


class Inverse(NamedTuple):
    """A generalised inverse, which is right for any function that `null_space` does not move.

    Attributes:
        log_det: Of the live coordinates' Hessian. NaN if that is singular.
        null_space: The coordinates that are not live, and the combinations of the others.
        entangled: Which live coordinates are in such a combination.
        rank: How many directions are not flat.
        regular: Whether those all curve upward, and rounding leaves their curvature two digits.
        decrement: Twice the fall in the objective that is left, by Newton's method.
    """

    matrix: Array
    log_det: Array
    null_space: NullSpace
    entangled: Array
    rank: Array
    regular: Array
    decrement: Array


def _first_order(matrix: Array) -> tuple[Array, Array]:
    return 2 * np.eye(len(matrix), dtype=matrix.dtype) - matrix, matrix.trace() - len(matrix)


_with_exact_slopes = jax.custom_jvp(_first_order)


@_with_exact_slopes.defjvp
def _exact_slopes(primals: Any, tangents: Any) -> Any:
    inverse, log_det = _with_exact_slopes(*primals)
    change = inverse @ tangents[0]
    return (inverse, log_det), (-change @ inverse, change.trace())


def _near_identity(matrix: Array) -> tuple[Array, Array]:
    """The inverse and the log-determinant of a matrix that is the identity but for rounding."""
    return _with_exact_slopes(matrix) if is_traced(matrix) else _first_order(matrix)


def invert(objective: Derivatives, point: Array, live: Array, nullity: Array | None) -> Inverse:
    """Inverts a Hessian in the coordinates that are `live`, with derivatives of every order.

    Args:
        objective: Its derivatives at `point`.
        point: The mode, as nearly as a solver found it.
        live: Which coordinates have any effect.
        nullity: How many combinations of them are flat, or None to tell from the eigenvalues.
    """
    xp, both = namespace(objective), live[:, None] & live[None]
    eps, idle = xp.finfo(point.dtype).eps, xp.diag(~live).astype(point.dtype)
    hessian = xp.where(both, objective.hessian, idle)
    held, gradient, point = stop_gradient((hessian, xp.where(live, objective.gradient, 0), point))
    unit = held.diagonal() ** -0.5
    values, vectors = looped(linalg.eigh)(held * unit[:, None] * unit[None])
    rounding = 20 * eps * values[-1]
    if nullity is None:
        # Beside a valley that bends, as that of `a * b` does, the gradient lends it curvature.
        bending = 10 * xp.linalg.norm(gradient * unit) / xp.linalg.norm(live * point / unit)
        null = abs(values) <= xp.fmax(rounding, xp.minimum(bending, _MOST_BENDING))
    else:
        null = xp.arange(len(values)) < nullity
    noise = xp.maximum(rounding, xp.max(abs(values), where=null, initial=0))
    least = xp.min(values, where=~null, initial=np.inf)
    error = xp.clip(10 * noise / least, eps**0.6, 0.01)
    projector = xp.where(both, (vectors * null[None]) @ vectors.T, 0) / error

    kept = xp.where(null, 1, values)
    root = unit[:, None] * vectors * xp.where(null, 0, kept**-0.5)[None]
    # `eigh` need not carry derivatives, since the Hessian in its basis does.
    whitened, log_det = _near_identity(root.T @ hessian @ root + xp.diag(null))
    inverse = xp.where(both, root @ whitened @ root.T, 0)
    log_det += xp.log(kept).sum() - 2 * xp.log(unit).sum()
    return Inverse(
        matrix=(inverse + inverse.T) / 2,
        log_det=log_det + xp.where(null.any(), np.nan, 0).astype(point.dtype),
        null_space=NullSpace(projector * unit[None] + _IDLE_UNIT * idle, unit * live),
        entangled=abs(projector).max(axis=0) > 1,
        rank=live.sum() - null.sum(),
        regular=least > rounding,
        decrement=(((gradient * unit) @ vectors) ** 2 / xp.where(null, noise, values)).sum(),
    )


def square_root(variance: Any) -> Any:
    """The root of a variance, which at 0 does not turn the other derivatives into NaN."""
    xp, zero = namespace(variance), variance == 0
    return xp.where(zero, 0, xp.sqrt(abs(xp.where(zero, 1, variance))))
