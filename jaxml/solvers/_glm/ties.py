"""Chooses among the optima that collinear columns allow under a penalty with kinks.

A piecewise linear penalty leaves a polyhedron of optima: the coefficients that give the same linear
predictor within one face. Its point of least norm depends on no start and no route.
"""

from typing import NamedTuple

from jaxml._data.designs import prepend_intercept
from jaxml._data.factors import Factors, references
from jaxml._math import linalg
from jaxml._math.arrays import Array, Numeric, cond, fori_loop, namespace
from jaxml._math.subsets import CholeskyCache
from jaxml._objective.hessians import Hessians, on_free
from jaxml._objective.penalty import ScaledPenalty
from jaxml.penalties._blocks import QuadraticBlocks
from jaxml.penalties._bounds import Bounds
from jaxml.penalties._penalty import Penalty
from jaxml.solvers._glm import quadratic
from jaxml.solvers._glm.quadratic import Quadratic, dot

# The least eigenvalue of a Gram matrix with a unit diagonal that is not 0, by bytes per number.
_SINGULAR = {4: 1e-4, 8: 1e-8}
# A move below this many times that share of the coefficients' norm is rounding.
_NOISE = 30


class Geometry(NamedTuple):
    """Some fits' training rows. The arrays broadcast against `theta`.

    Attributes:
        gram: The design's Gram matrices.
        free: The coefficients that may move.
        norm: Each column's sum of squares, by which a coefficient's size is measured.
        curvature: The mean of the loss's second derivative.
        factors: Cholesky factors that the fits along a path share.
        past_kinks: Whether to search on where a kink blocks the way, or else give up.
    """

    gram: Hessians
    free: Array
    norm: Array
    curvature: Array
    factors: CholeskyCache
    past_kinks: bool = True


def is_unique(
    factors: Factors, penalty: Penalty, gram: Array, free: Array, ridge: Numeric
) -> Array:
    """Whether a fold's columns are far enough from collinear to allow one optimum alone.

    A factor's levels may still shift together where that is no tie: a curved penalty such as the
    group lasso has one best shift, and `factors.untied` sets that of a lasso.

    `gram` has shape `(p, p)`, and `ridge` is the weakest of the models', on the same scale.
    """
    curved = not penalty.piecewise_linear
    shifting = [f._replace(referenced=not f.referenced and (f.tied or curved)) for f in factors]
    free = free & ~prepend_intercept(False, references(tuple(shifting), free[1:]))
    margin = ridge - _SINGULAR[gram.dtype.itemsize] * gram.diagonal()
    return linalg.is_positive_definite(on_free(gram, margin, free))


def least_norm(
    geometry: Geometry, penalty: ScaledPenalty, theta: Array, gradient: Array, tolerance: Array
) -> tuple[Array, Array]:
    """The optimum of least norm, given any other and the `tolerance` of its gradient.

    Where it gives up, or columns are only nearly collinear, it gives `theta` and false.
    """
    xp, small, form = namespace(theta), _SINGULAR[theta.dtype.itemsize], penalty.blocks.dense()
    gram = geometry.gram.plus(None if form is None else form / geometry.curvature.max())
    factors = geometry.factors if form is None else CholeskyCache()
    # A coefficient on a kink is part of a tie if a slope within the tolerance would lift it off.
    low = penalty.face(theta, gradient + 3 * tolerance).low
    high = penalty.face(theta, gradient - 3 * tolerance).high
    free, norm = geometry.free & (low < high), prepend_intercept(0, geometry.norm)
    ridge = penalty.ridge / geometry.curvature
    ridge = xp.where(ridge > small * norm, ridge, 0)
    damping = ridge + small * norm

    noise = _NOISE * small * xp.sqrt(dot(theta, norm * theta))

    def toward_null(_: Array, part: Array) -> Array:
        tied = dot(part, norm * part) > noise**2
        return gram.solve(damping, small * norm * part, free & tied, factors)

    def seen(move: Array) -> Array:
        return gram.times(move) + ridge * move

    # Each solve shrinks all but the part of the coefficients that the rows cannot see.
    null = fori_loop(0, 3, toward_null, theta)
    nearest = theta - xp.where((abs(null) * xp.sqrt(norm) > noise) | (norm == 0), null, 0)
    inside = xp.clip(nearest, low, high)
    blocked = (inside != nearest).any(axis=(1, 2), keepdims=True)

    def within_face() -> Array:
        """The point of the face that is nearest to `nearest`, if leaving the tie costs dearly."""
        ones, move = xp.ones_like(theta[..., 1:]), inside - nearest
        none = QuadraticBlocks(theta.shape[-1])
        box = ScaledPenalty(Bounds(low[..., 1:].T, high[..., 1:].T), ones, 1, ones, damping, none)
        diagonal, slope = gram.diagonal(theta.shape), gram.times(move) + damping * move
        problem = Quadratic(gram.times, diagonal, gram, inside, slope, free & blocked, factors)
        point = quadratic.minimize(problem, box, small * noise * xp.sqrt(norm + diagonal) / 10)
        off_kinks = free & blocked & (low < point) & (point < high)
        point = point - gram.solve(damping, seen(point - theta), off_kinks, factors)
        return xp.clip(point, low, high)

    new = cond(geometry.past_kinks and blocked.any(), within_face, lambda: inside)
    # What is left of a coefficient that the tie takes to a kink is rounding.
    for end in low, high:
        new = xp.where((new != theta) & (abs(new - end) * xp.sqrt(norm) < noise), end, new)
    sound = dot(new - theta, seen(new - theta)) <= (3 * noise) ** 2
    sound &= geometry.past_kinks | ~blocked
    return xp.where(sound, new, theta), sound[:, 0, 0]
