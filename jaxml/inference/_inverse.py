"""The inverse of a Hessian, except along the directions in which it is flat."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxml._math.arrays import namespace
from jaxml._runtime.batching import looped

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

    matrix: jax.Array
    log_det: jax.Array
    null_space: NullSpace
    entangled: jax.Array
    rank: jax.Array
    regular: jax.Array
    decrement: jax.Array


@jax.custom_jvp
def _near_identity(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The inverse and the log-determinant of a matrix that is the identity but for rounding."""
    return 2 * jnp.eye(len(matrix), dtype=matrix.dtype) - matrix, jnp.trace(matrix) - len(matrix)


@_near_identity.defjvp
def _near_identity_jvp(primals: Any, tangents: Any) -> Any:
    inverse, log_det = _near_identity(*primals)
    change = inverse @ tangents[0]
    return (inverse, log_det), (-change @ inverse, jnp.trace(change))


def invert(
    hessian: jax.Array, gradient: jax.Array, point: jax.Array, live: jax.Array, nullity: Any
) -> Inverse:
    """Inverts a Hessian in the coordinates that are `live`, with derivatives of every order.

    Args:
        hessian: Of the objective at `point`.
        gradient: Likewise.
        point: The mode, as nearly as a solver found it.
        live: Which coordinates have any effect.
        nullity: How many combinations of them are flat, or None to tell from the eigenvalues.
    """
    both, eps = live[:, None] & live[None], jnp.finfo(hessian.dtype).eps
    hessian = jnp.where(both, hessian, jnp.diag(~live))
    held, gradient, point = jax.lax.stop_gradient((hessian, jnp.where(live, gradient, 0), point))
    unit = jnp.diag(held) ** -0.5
    values, vectors = looped(lambda a: jnp.linalg.eigh(a))(held * unit[:, None] * unit[None])
    rounding = 20 * eps * values[-1]
    if nullity is None:
        # Beside a valley that bends, as that of `a * b` does, the gradient lends it curvature.
        bending = 10 * jnp.linalg.norm(gradient * unit) / jnp.linalg.norm(live * point / unit)
        null = jnp.abs(values) <= jnp.fmax(rounding, jnp.minimum(bending, _MOST_BENDING))
    else:
        null = jnp.arange(len(values)) < nullity
    noise = jnp.maximum(rounding, jnp.max(jnp.abs(values), where=null, initial=0))
    least = jnp.min(values, where=~null, initial=jnp.inf)
    error = jnp.clip(10 * noise / least, eps**0.6, 0.01)
    projector = jnp.where(both, (vectors * null[None]) @ vectors.T, 0) / error

    kept = jnp.where(null, 1, values)
    root = unit[:, None] * vectors * jnp.where(null, 0, kept**-0.5)[None]
    # `eigh` need not carry derivatives, since the Hessian in its basis does.
    whitened, log_det = _near_identity(root.T @ hessian @ root + jnp.diag(null))
    inverse = jnp.where(both, root @ whitened @ root.T, 0)
    log_det += jnp.log(kept).sum() - 2 * jnp.log(unit).sum()
    return Inverse(
        (inverse + inverse.T) / 2,
        log_det + jnp.where(null.any(), jnp.nan, 0),
        NullSpace(projector * unit[None] + _IDLE_UNIT * jnp.diag(~live), unit * live),
        jnp.abs(projector).max(axis=0) > 1,
        live.sum() - null.sum(),
        least > rounding,
        jnp.sum(((gradient * unit) @ vectors) ** 2 / jnp.where(null, noise, values)),
    )


def square_root(variance: Any) -> Any:
    """The root of a variance, which at 0 does not turn the other derivatives into NaN."""
    xp, zero = namespace(variance), variance == 0
    return xp.where(zero, 0, xp.sqrt(abs(xp.where(zero, 1, variance))))
