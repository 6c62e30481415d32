"""Plain Newton steps on a centred design: the quickest way to compile, and to fit small data.

There is no line search and no rank test here. A fit counts only if it settles at a regular Hessian,
which makes it the one optimum whatever its start, so a neighbour's solution is a safe start.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._runtime.inputs import first_row
from jaxml._runtime.scaling import Scaling, differ
from jaxml.model import Solution, Work
from jaxml.solvers._glm.design import hessian, in_user_units, rows_last, with_first
from jaxml.solvers._glm.families import Family

_MAX_STEPS = 25


class Rows(NamedTuple):
    """Training rows, on the last axis. `free` says which of the `p` coefficients are fitted."""

    design: jax.Array
    y: jax.Array
    offset: jax.Array
    weight: jax.Array
    free: jax.Array

    @property
    def reach(self) -> jax.Array:
        """The most that a unit change in each coefficient moves any row's linear predictor."""
        return jnp.maximum(self.design.max(axis=1), -self.design.min(axis=1))


class Memo(NamedTuple):
    """The rows' curvatures, scaled to a trace of 1, and the Hessian that they give."""

    profile: jax.Array
    matrix: jax.Array

    @staticmethod
    def blank(design: jax.Array, outputs: int) -> "Memo":
        (p, n), dtype = design.shape, design.dtype
        return Memo(jnp.zeros((outputs, outputs, n), dtype), jnp.zeros((outputs * p,) * 2, dtype))

    def refreshed(self, design: jax.Array, curvature: jax.Array) -> tuple["Memo", jax.Array]:
        """A memo that is close to these curvatures, and the trace by which to multiply it."""
        mass = jnp.einsum("kkn->", curvature)
        profile = curvature / mass
        alike = jnp.abs(profile - self.profile).sum() < 0.15
        memo = jax.lax.cond(alike, lambda: self, lambda: Memo(profile, hessian(design, profile)))
        return memo, mass


class Settled(NamedTuple):
    """Where Newton's method stopped, with its last upper Cholesky factor and total curvature."""

    theta: jax.Array
    z: jax.Array
    factor: jax.Array
    mass: jax.Array
    steps: jax.Array
    done: jax.Array
    memo: Memo | None


def settle(
    family: Family, rows: Rows, penalty: jax.Array, theta: jax.Array, tol: float, memo: Memo | None
) -> Settled:
    """Takes Newton steps, the last of which moves no linear predictor by much more than `tol`.

    With a `memo`, a Hessian is reused for as long as the rows' curvatures stay close to its own.
    """
    design, y, offset, weight, free = rows
    outputs, size = len(theta), theta.size
    fitted = jnp.tile(free, outputs)
    identity, both = np.eye(size, dtype=bool), fitted[:, None] & fitted[None]
    ridge = jnp.where(identity, jnp.where(fitted, jnp.tile(penalty, outputs), 1)[None], 0)
    floor = 1e-4 if theta.dtype == jnp.float32 else 1e-9

    def advance(state: Settled) -> Settled:
        theta, z, memo = state.theta, state.z, state.memo
        gradient = (design @ (weight[None] * family.slope(z, y)).T).T + penalty[None] * theta
        curvature, mass = weight[None, None] * family.curvature(z, y), state.mass
        if memo is None:
            matrix = hessian(design, curvature)
        else:
            memo, mass = memo.refreshed(design, curvature)
            matrix = mass * memo.matrix
        # LAPACK stores by columns, so transposing a symmetric matrix saves a copy.
        factor = jax.lax.linalg.cholesky(
            (jnp.where(both, matrix, 0) + ridge).T, symmetrize_input=False
        )
        step = jax.scipy.linalg.cho_solve((factor, True), jnp.where(fitted, gradient.ravel(), 0))
        step = step.reshape(theta.shape)
        move = step @ design
        reach = jnp.max(jnp.where(weight[None] > 0, jnp.abs(move) / (1 + jnp.abs(z) / 4), 0))
        length = jnp.minimum(1, 2 / reach)
        theta, z = theta - length * step, z - length * move
        return Settled(theta, z, factor.T, mass, state.steps + 1, ~(reach > tol), memo)

    zero, blank = jnp.zeros((), theta.dtype), jnp.zeros((size, size), theta.dtype)
    first = Settled(theta, theta @ design + offset, blank, zero, jnp.int32(0), False, memo)  # type: ignore[arg-type]
    last = jax.lax.while_loop(lambda s: ~s.done & (s.steps < _MAX_STEPS), advance, first)
    # A pivot that is small beside its row means collinear columns. NaN fails the test too.
    signs = np.where(identity, 1, -floor).astype(theta.dtype)
    regular = jnp.sum(signs * last.factor**2, axis=0) + 0 * last.theta.ravel() > 0
    return last._replace(done=last.done & regular.all())


def solve(work: Work) -> tuple[Solution, jax.Array]:
    """Returns the fits, shape `(models, folds)`, and which of them converged."""
    first, x = work.models[0], work.data.x
    family, tol = first.family, 1e-2 if x.dtype == jnp.float32 else 1e-5
    y, offset = rows_last(work.data, family)

    def of_fold(neighbours: jax.Array, fold: Any) -> Any:
        weight = work.training(fold).weight
        counts, share = weight > 0, weight / weight.sum()
        center, reference = share @ x, first_row(x, counts)[0]
        if not first.intercept:
            center = reference = jnp.zeros_like(center)
        columns = jnp.where(counts[:, None], x - center[None], 0)
        varies = share @ differ(x, reference[None]).astype(x.dtype) > 0
        metric = jnp.ones_like(center)
        if first.standardize:
            metric = share @ columns**2 - first.intercept * (share @ columns) ** 2
        free = with_first(first.intercept, varies)
        rows = Rows(with_first(1, columns).T, y, jnp.where(counts[None], offset, 0), weight, free)
        level = family.baseline(y, share, offset) * first.intercept
        baseline = level[:, None] * np.eye(1, len(free), dtype=x.dtype)
        scaling = Scaling(center, jnp.ones_like(center), varies)

        def of_model(previous: jax.Array, item: Any) -> Any:
            # The earlier folds show how the solution changes from one model to the next.
            model, change = work.models[item[0]], item[1]
            start = jnp.where(free[None], baseline + previous + change, 0)
            found = settle(model.family, rows, with_first(0, model.l2 * metric), start, tol, None)
            reached = jnp.where(found.done, found.theta - baseline, 0)
            return reached, (reached - previous, found.theta, jnp.where(found.done, found.steps, 0))

        items = np.arange(work.models.size, dtype=np.uint32), neighbours
        changes, theta, steps = jax.lax.scan(of_model, jnp.zeros_like(baseline), items)[1]
        return neighbours + (changes - neighbours) / (fold + 1), (scaling, theta, steps)

    none = jnp.zeros((work.models.size, family.outputs, 1 + x.shape[1]), x.dtype)
    scalings, theta, steps = jax.lax.scan(
        of_fold, none, np.arange(len(work.folds), dtype=np.int32)
    )[1]
    over_folds = jax.vmap(lambda scaling, theta: in_user_units(scaling, theta, family.shape))
    params, steps = jax.vmap(over_folds, (None, 1))(scalings, theta), steps.T
    rank = jnp.broadcast_to(first.intercept + scalings.varies.sum(1, jnp.int32), steps.shape)
    return Solution(params, np.zeros(steps.shape, np.int32), steps, None, rank=rank), steps > 0
