"""When a solver can afford a Hessian and trust it, and how it keeps a softmax's regular."""

import numpy as np

from jaxml._data.designs import Design
from jaxml._math import linalg
from jaxml._math.arrays import Array, namespace
from jaxml._math.row_passes import row_sum
from jaxml._objective.hessians import Hessians
from jaxml._objective.linear import LinearObjective
from jaxml.families._family import Family

# Beyond this many coefficients, the Hessian of outputs that interact is never formed in a loop.
LARGEST_COUPLED = 768
# Beyond this many, a preconditioner for each output costs less than the passes that it adds.
LARGEST_WHOLE = 400
# A Hessian saves about 100 products, each some 30 times as slow for a stored number as BLAS is.
_PRODUCTS_SAVED = 3000
_LARGEST_SPARSE = 2048
# A curvature of this many roundings is known to three digits.
_MARGIN = 1e3


def repays_a_hessian(design: Design) -> bool:
    """Whether factorising a Hessian costs less than the products with the design that it saves."""
    n, d = design.shape
    repays = d <= _LARGEST_SPARSE and d**3 <= _PRODUCTS_SAVED * n * design.per_row
    return design.can_be_dense or repays


@row_sum
def first_curvature(objective: LinearObjective) -> Array:
    """Each output's weighted sum of curvatures, where all the coefficients are 0."""
    rows = objective.rows
    return objective.family.curvature(rows.offset, rows.y) @ rows.weight


def resolves_blocks(objective: LinearObjective) -> Array:
    """Whether a Hessian that holds quadratic blocks keeps the loss's part beyond its rounding.

    A stiff smoothing penalty drowns it, in the directions that the penalty leaves free.
    """
    if not (blocks := objective.penalty.blocks):
        return np.array(True)
    xp, form = namespace(objective), blocks.restricted(blocks.terms)
    eps = float(np.finfo(objective.penalty.unscaled.blocks()[0].matrix.dtype).eps)
    curvature = first_curvature(objective).max()
    curvature = xp.where(curvature > 0, curvature, objective.rows.total())
    margin = xp.where(form.diagonal() > 0, curvature - _MARGIN * eps * form.diagonal(), 1)
    return linalg.is_positive_definite(form + xp.diag(margin))


def anchored(hessian: Hessians, objective: LinearObjective, live: Array | None = None) -> Hessians:
    """Gives a shift of all the `live` outputs a typical curvature, where the loss has none.

    A whole Hessian is then regular, and its steps sum to 0 over the outputs.
    """
    xp, outputs = namespace(hessian), objective.family.outputs
    if not objective.family.shift_invariant or len(hessian.matrices) > 1:
        return hessian
    p, live = hessian.matrices.shape[-1] // outputs, objective.live if live is None else live
    blocks = hessian.matrices.reshape(outputs, p, outputs, p)
    share = live.astype(blocks.dtype) / live.sum(dtype=blocks.dtype)
    shift = xp.outer(share, share)[:, None, :, None] * xp.einsum("kikj->ij", blocks)[None, :, None]
    return Hessians((blocks + shift).reshape(hessian.matrices.shape))


def jittered_step(hessian: Hessians, gradient: Array, free: Array) -> Array:
    """Newton's step, with a ridge just large enough to outweigh the Hessian's rounding."""
    rounding = 4 * gradient.shape[-1] ** 0.5 * float(np.finfo(gradient.dtype).eps)
    return -hessian.solve(rounding * hessian.matrices.max(keepdims=True), gradient, free)


def without_shift(values: Array, family: Family, live: Array | None = None) -> Array:
    """Takes the mean over the `live` outputs from them, if the family cannot see it."""
    if not family.shift_invariant:
        return values
    if live is None:
        return values - values.mean(axis=-2, keepdims=True)
    live = live.astype(values.dtype).reshape(*[1] * (values.ndim - 2), -1, 1)
    return live * (values - (live * values).sum(axis=-2, keepdims=True) / live.sum())
