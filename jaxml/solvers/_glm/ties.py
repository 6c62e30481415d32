"""Chooses among the optima that collinear columns allow under a piecewise linear penalty."""

from typing import NamedTuple

from jaxml._data.designs import with_first
from jaxml._math.arrays import Array, fori_loop, namespace
from jaxml._math.subsets import Factors
from jaxml.solvers._glm.hessians import Hessians
from jaxml.solvers._glm.shrinkage import Shrinkage

# The least eigenvalue of a Gram matrix with a unit diagonal that is not 0, by bytes per number.
_SINGULAR = {4: 1e-4, 8: 1e-8}


class Geometry(NamedTuple):
    """Some fits' training rows. The arrays broadcast against `theta`.

    Attributes:
        gram: The design's Gram matrices.
        norm: Each column's sum of squares, by which a coefficient's size is measured.
        curvature: The mean of the loss's.
    """

    gram: Hessians
    free: Array
    norm: Array
    curvature: Array


def least_norm(
    geometry: Geometry, shrinkage: Shrinkage, theta: Array, gradient: Array
) -> tuple[Array, Array]:
    """The optimum of least norm, which no start changes.

    Returns:
        The coefficients, and false where a kink stands in the way of the nearest such point.
    """
    xp, small, factors = namespace(theta), _SINGULAR[theta.dtype.itemsize], Factors()
    form = shrinkage.form
    gram = geometry.gram.plus(None if form is None else form / geometry.curvature.max())
    # A coefficient on a kink is part of a tie if its slope is about to lift it off.
    face = shrinkage.face(theta, gradient * (1 + small**0.5 / 10))
    free, norm = geometry.free & (face.low < face.high), small * with_first(0, geometry.norm)
    ridge = shrinkage.ridge / geometry.curvature

    def toward_null(_: Array, part: Array) -> Array:
        return gram.solve(norm + ridge, norm * part, free, factors)

    def size(vectors: Array) -> Array:
        return xp.sqrt((vectors**2 * norm).sum(axis=(1, 2), keepdims=True) / small)

    # Each solve shrinks all but the part of the coefficients that the rows cannot see.
    null = fori_loop(0, 3, toward_null, theta)
    noise = 30 * small * size(theta)
    null = xp.where(
        abs(null) * xp.sqrt(norm / small) > noise,
        null,
        with_first(1, xp.zeros_like(null[..., 1:])) * null,
    )
    seen = (null * (gram.times(null) + ridge * null)).sum(axis=(1, 2), keepdims=True)
    new = theta - null
    inside = ((new >= face.low) & (new <= face.high)).all(axis=(1, 2))
    found = inside & (seen <= noise**2 / 900)[:, 0, 0]
    return new, found
