"""A family's derivatives in closed form, in shapes that can be differentiated further.

A family's `slope` and `curvature` may overflow inside on the way to a right value, and a design's
`gram` takes the root of each weight. Either would turn a further derivative into NaN.
"""

import chex
import jax
import numpy as np

from jaxml._data.designs import Design
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace, stop_gradient, while_loop
from jaxml._math.rows import Block, sum_blocks
from jaxml._math.special import with_slope_of
from jaxml._runtime.failures import undefined_unless
from jaxml.families import Family
from jaxml.solvers._glm.hessians import BLOCK_FLOATS
from jaxml.solvers._glm.problem import Rows

_MAX_STEPS = 200


def _loss_gradient(family: Family, z: Array, y: Array) -> Array:
    return jax.grad(lambda z: family.loss(z, y).sum())(z)


def slope_of(family: Family, z: Array, y: Array) -> Array:
    """`family.slope`, whose own derivatives are taken from the loss."""
    value = stop_gradient(family).slope(*stop_gradient((z, y)))
    return with_slope_of(value, _loss_gradient(family, z, y)) if is_traced(z) else value


def curvature_of(family: Family, z: Array, y: Array) -> Array:
    """`family.curvature`, likewise unless the outputs interact."""
    if not is_traced(z) or family.coupling(z, y) is not None:
        return family.curvature(z, y)
    ones = np.ones(z.shape, z.dtype)
    twin = jax.jvp(lambda z: _loss_gradient(family, z, y), (z,), (ones,))[1]
    return with_slope_of(stop_gradient(family).curvature(*stop_gradient((z, y))), twin)


def null_predictor(family: Family, data: Data, intercept: bool) -> Array:
    """The linear predictor of the best model with no columns, shape `(outputs, n)`.

    A family's start is its optimum, except with an offset. Newton's steps then lead there.
    """
    xp, share = namespace(family, data), data.weight / data.weight.sum()
    _, y, offset, _ = Rows.of(data.x, data)
    level = family.start(y, share, offset) if intercept else xp.zeros(1, share.dtype)
    offset = xp.broadcast_to(offset, (family.outputs, len(share)))
    if not intercept or family.least_squares or family.kinked or data.offset is None:
        return level[:, None] + offset
    fixed, y, base, share = stop_gradient((family, y, offset, share))

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        z = state[0][:, None] + base
        slope, curvature = fixed.slope(z, y) @ share, abs(fixed.curvature(z, y)) @ share
        # Outputs that interact may all move against each other, so each takes half a step.
        step = xp.clip(slope / xp.where(curvature > 0, curvature, 1), -1, 1) / min(2, len(z))
        return state[0] - step, abs(step).max(), state[2] + 1

    tolerance = float(np.finfo(share.dtype).eps) ** 0.5
    first = stop_gradient(level), xp.ones((), share.dtype), xp.int32(0)
    level = while_loop(lambda s: (s[1] > tolerance) & (s[2] < _MAX_STEPS), advance, first)[0]
    z = level[:, None] + offset
    return undefined_unless(np.False_, z) if is_traced(z) else z


def hessian_of(design: Design, weight: Array, curvature: Array, coupling: Array | None) -> Array:
    """The weighted loss's Hessian in the coefficients, shape `(outputs, p, outputs, p)`.

    Args:
        design: Of shape `(n, p)`.
        weight: Shape `(n,)`.
        curvature: Shape `(outputs, n)`, and of either sign.
        coupling: As `Family.coupling` gives it.
    """
    (n, p), outputs = design.shape, len(curvature)
    chex.assert_shape(curvature, (outputs, n))

    if not (design.can_be_dense or is_traced(design, weight, curvature)) and coupling is None:
        # A Gram matrix takes no negative weight.
        parts = [[design.gram(weight * np.maximum(s * c, 0)) for s in (1, -1)] for c in curvature]
        own = np.array([rising - falling for rising, falling in parts])
        return np.eye(outputs, dtype=own.dtype)[:, None, :, None] * own[:, :, None]

    def of_block(block: Block) -> tuple[Array, Array | None]:
        columns, weights = design.rows(block.take).dense(), block.weigh(weight)[None]
        weighted = (block.take(curvature, -1) * weights)[:, :, None] * columns[None]
        own = weighted.swapaxes(1, 2) @ columns[None]
        if coupling is None:
            return own, None
        coupled = (block.take(coupling, -1)[:, None] * columns.T[None]).reshape(outputs * p, -1)
        return own, (coupled * weights) @ coupled.T

    own, mixed = sum_blocks(of_block, n, max(outputs * p, 2 * BLOCK_FLOATS // (outputs * p)))
    others = 0 if mixed is None else -mixed.reshape(outputs, p, outputs, p)
    same = np.eye(outputs, dtype=bool)[:, None, :, None]
    return namespace(own).where(same, own[:, :, None], others)
