"""The inverse of a Hessian, except along the directions in which it is flat."""

from typing import NamedTuple

import jax
import numpy as np

from jaxml._input.checks import is_traced
from jaxml._math import linalg
from jaxml._math.arrays import Array, namespace, stop_gradient
from jaxml._objective.elimination import Elimination, Levels
from jaxml._objective.hessians import on_free
from jaxml._runtime.batching import looped
from jaxml.inference._density import Derivatives

# Any slope in a coordinate that has no effect on the objective counts, whatever its units.
_IDLE_UNIT = 1e12
# An eigenvalue above this is not put down to a solver's stopping short of the mode.
_MOST_BENDING = 1e-8

_Pair = tuple[Array, Array]


class NullSpace(NamedTuple):
    """The directions in which an objective is flat.

    Attributes:
        basis: The directions as rows, over the relative error that rounding leaves in them. If
            it is traced, it has rows of zeros too.
        unit: The size of each coordinate in which the Hessian's diagonal is 1, or 0 if the
            coordinate has no effect.
    """

    basis: Array
    unit: Array

    def moves(self, slopes: Array) -> Array:
        """Which of some functions change along it, given their slopes, `(coordinates, ...)`."""
        if not (is_traced(self) or self.basis.size) and self.unit.all():
            return np.zeros(slopes.shape[1:], bool)
        xp, flat = namespace(self, slopes), slopes.reshape(len(slopes), -1)
        sizes, idle = xp.abs(flat), (self.unit == 0).astype(flat.dtype)
        along = xp.abs(self.basis @ flat).max(axis=0, initial=0)
        along = xp.maximum(along, _IDLE_UNIT * idle @ sizes)
        return (along > (self.unit[:, None] * sizes).max(axis=0)).reshape(slopes.shape[1:])


class Inverse(NamedTuple):
    """A generalised inverse, which is right for any function that `null_space` does not move.

    Attributes:
        log_det: Of the live coordinates' Hessian. NaN if that is singular.
        null_space: The coordinates that are not live, and the combinations of the others.
        entangled: Which live coordinates are in such a combination.
        rank: How many directions are not flat.
        regular: Whether every such direction curves upward, with two digits above rounding.
        decrement: Twice the fall in the objective that is left, by Newton's method.
    """

    matrix: Array
    log_det: Array
    null_space: NullSpace
    entangled: Array
    rank: Array
    regular: Array
    decrement: Array


def _near_identity(matrix: Array) -> _Pair:
    """The inverse and the log-determinant of a matrix that is the identity but for rounding."""
    return 2 * np.eye(len(matrix), dtype=matrix.dtype) - matrix, matrix.trace() - len(matrix)


_with_exact_slopes = jax.custom_jvp(_near_identity)


@_with_exact_slopes.defjvp
def _exact_slopes(primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Pair, _Pair]:
    inverse, log_det = _with_exact_slopes(*primals)
    change = inverse @ tangents[0]
    return (inverse, log_det), (-change @ inverse, change.trace())


def invert(
    objective: Derivatives, point: Array, live: Array, nullity: Array | None, levels: Levels
) -> Inverse:
    """Inverts a Hessian in the coordinates that are `live`, with derivatives of every order.

    `point` is the solver's estimate of the mode. `nullity` is the number of flat directions, or
    None to count them from the eigenvalues. The `levels` are eliminated first.
    """
    xp, eps = namespace(objective), np.finfo(point.dtype).eps
    hessian = on_free(objective.hessian, xp.zeros_like(point), live)
    parts, unit = Elimination.of(hessian, levels), stop_gradient(hessian.diagonal()) ** -0.5
    held, gradient, point = stop_gradient((parts, xp.where(live, objective.gradient, 0), point))
    scale = levels.outside(unit)[:, None]
    values, vectors = looped(linalg.eigh)(held.complement * scale * scale.T)
    rounding, axes = 20 * eps * xp.maximum(values[-1], 1), scale * vectors
    if nullity is None:
        # Beside a valley that bends, as that of `a * b` does, the gradient lends it curvature.
        bending = 10 * xp.linalg.norm(gradient * unit) / xp.linalg.norm(live * point / unit)
        null = abs(values) <= xp.fmax(rounding, xp.minimum(bending, _MOST_BENDING))
    else:
        null = xp.arange(len(values)) < nullity
    noise = xp.maximum(rounding, xp.max(abs(values), where=null, initial=0))
    least = xp.min(values, where=~null, initial=np.inf)
    error = xp.clip(10 * noise / least, eps**0.6, 0.01)
    flat = held.extended(axes * null[None] if is_traced(null) else axes[:, null]).T / unit[None]
    flat = flat * live[None] / xp.maximum(xp.linalg.norm(flat, axis=1, keepdims=True), 1) / error

    kept = xp.where(null, 1, values)
    root = axes * xp.where(null, 0, kept**-0.5)[None]
    # `eigh` need not carry derivatives, since the Hessian in its basis does.
    whitened = root.T @ parts.complement @ root + xp.diag(null)
    whitened, log_det = (_with_exact_slopes if is_traced(whitened) else _near_identity)(whitened)
    inverse = root @ whitened @ root.T
    inverse = parts.inverse((inverse + inverse.T) / 2)
    log_det += parts.log_det + xp.log(kept).sum() - 2 * xp.log(scale).sum()
    of_levels = levels.inside(gradient) @ held.alone(gradient[:, None])[:, 0]
    along = held.reduced(gradient[:, None])[:, 0] @ axes
    return Inverse(
        matrix=xp.where(live[:, None] & live[None], inverse, 0),
        log_det=log_det + xp.where(null.any(), np.nan, 0).astype(point.dtype),
        null_space=NullSpace(flat * unit[None], unit * live),
        entangled=(abs(flat) > 1).any(axis=0),
        rank=live.sum() - null.sum(),
        regular=least > rounding,
        decrement=of_levels + (along**2 / xp.where(null, noise, values)).sum(),
    )


def square_root(variance: Array) -> Array:
    """The root of a variance, which at 0 does not turn the other derivatives into NaN."""
    xp, zero = namespace(variance), variance == 0
    return xp.where(zero, 0, xp.sqrt(abs(xp.where(zero, 1, variance))))
