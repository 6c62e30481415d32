"""Newton's method for one fit with a ridge on every column, by conjugate gradients.

The last Hessian preconditions them, for later models of the path too, until they grow slow.
"""

from typing import NamedTuple

import numpy as np

from jaxml._core.status import Status
from jaxml._math.arrays import Array, cond, namespace
from jaxml._objective.hessians import Hessians
from jaxml._objective.linear import Evaluation, LinearObjective
from jaxml._objective.rows import Rows
from jaxml.families._family import Family
from jaxml.solvers._glm import conjugate_gradients, newton
from jaxml.solvers._glm.hessians import LARGEST_WHOLE, anchored, first_curvature
from jaxml.solvers._glm.newton import Move, Proposal, State
from jaxml.solvers._glm.optimality import is_stationary

_MAX_STEPS = 50
# The least ridge, beside the mean curvature, that rounding leaves its effect. By bytes per number.
_LEAST_RIDGE = {4: 1e-4, 8: 1e-8}
# The `reach` of a step that may be the last. It leaves an error of about a thousandth of that.
_LAST_STEP = 1e-4
# A Hessian of this many stored numbers a row costs about as much as one more product.
_PER_PRODUCT = 40


class Preconditioner(NamedTuple):
    """The matrices of the loss's last `Hessians`, and how many products they took when used."""

    matrices: Array
    products: Array

    @staticmethod
    def blank(family: Family, rows: Rows) -> "Preconditioner":
        xp, p, outputs = namespace(rows), rows.design.shape[1], family.outputs
        shape = (outputs, p, p) if _by_output(family, p) else (1, outputs * p, outputs * p)
        return Preconditioner(xp.zeros(shape, rows.weight.dtype), xp.int32(2**30))


class _Memory(NamedTuple):
    kept: Preconditioner
    inverses: Array
    reach: Array


def _by_output(family: Family, p: int) -> bool:
    return family.outputs > 1 and (not family.shift_invariant or family.outputs * p > LARGEST_WHOLE)


def weakly_penalised(objective: LinearObjective) -> Array:
    """The columns whose ridge is too weak to make their optimum unique, shape `(p - 1,)`."""
    least = _LEAST_RIDGE[objective.rows.weight.dtype.itemsize] * first_curvature(objective).max()
    weak = ~(objective.penalty.ridge > least) & objective.free
    return namespace(weak).any(weak[0, :, 1:], axis=0)


def minimize(
    objective: LinearObjective, start: Array, kept: Preconditioner
) -> tuple[State, Preconditioner]:
    """Preconditioned Newton-CG, over the coefficients of standardised columns."""
    family, rows, penalty, free = objective[:4]
    xp, (blocks, m, _) = namespace(start), kept.matrices.shape
    by_output, eps = _by_output(family, start.shape[-1]), float(np.finfo(start.dtype).eps)
    patience = 2 + (rows.design.per_row * m // start.shape[-1]) // _PER_PRODUCT + 30 * by_output

    def inverses(matrices: Array) -> Array:
        return Hessians(matrices).plus(penalty.blocks.dense()).inverses(penalty.ridge, free)

    def propose(point: Evaluation, memory: _Memory) -> Proposal:
        def anew() -> Array:
            return anchored(point.curvature.hessian(rows, by_output), objective).matrices

        stale = memory.kept.products > patience
        matrices = cond(stale, anew, lambda: memory.kept.matrices)
        first = memory.reach == np.inf
        inverse = cond(stale | first, lambda: inverses(matrices), lambda: memory.inverses)
        share = 1e-8 if family.least_squares else xp.clip(memory.reach, 1e-3, 0.1)
        solved = conjugate_gradients.newton_step(
            objective,
            point.gradient,
            objective.hessian_product(point.curvature),
            lambda residual: (residual.reshape(blocks, 1, m) @ inverse).reshape(residual.shape),
            xp.maximum(share, eps**0.5),
        )
        move = Move.of(objective, solved.step, point.z)
        last = (move.reach < _LAST_STEP) | newton.is_last(move.reach, memory.reach)
        done = cond(last, lambda: is_stationary(objective, point), lambda: last)
        memory = _Memory(Preconditioner(matrices, solved.products), inverse, move.reach)
        status = newton.status_of((done, Status.CONVERGED))
        return Proposal(point.theta + solved.step, move, status, memory)

    memory = _Memory(kept, kept.matrices, xp.full((), np.inf, start.dtype))
    last = newton.minimize(objective, propose, start, memory, _MAX_STEPS)
    return last, last.memory.kept
