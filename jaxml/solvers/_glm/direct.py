"""Plain Newton steps on a centred design: the quickest way to compile, and to fit small data.

There is no line search and no rank test here. A fit counts only if it settles at a regular Hessian,
which makes it the one optimum whatever its start, so a neighbour's solution is a safe start.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxml.model import Solution, Work
from jaxml.solvers._glm.design import Scaling, differ, hessian, rows_last, with_first
from jaxml.solvers._glm.families import Family

_MAX_STEPS = 25


class Rows(NamedTuple):
    """Training rows. `design` is `(n, p)`, `y` and `offset` have the rows last."""

    design: jax.Array
    y: jax.Array
    offset: jax.Array
    weight: jax.Array
    free: jax.Array


class Memo(NamedTuple):
    """The rows' curvatures, scaled to a trace of 1, and the Hessian that they give."""

    profile: jax.Array
    matrix: jax.Array


class Settled(NamedTuple):
    """Where Newton's method stopped, with the Cholesky factor and total curvature of its last step."""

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
    fitted, ridge = jnp.tile(free, outputs), jnp.tile(penalty, outputs)
    identity = jnp.eye(size, dtype=bool)
    floor = 1e-4 if theta.dtype == jnp.float32 else 1e-9

    def advance(state: Settled) -> Settled:
        theta, z, memo = state.theta, state.z, state.memo
        gradient = (weight[None] * family.slope(z, y)) @ design + penalty[None] * theta
        curvature, mass = weight[None, None] * family.curvature(z, y), state.mass
        if memo is None:
            matrix = hessian(design, curvature)
        else:
            mass = jnp.einsum("kkn->", curvature)
            profile = curvature / mass
            alike = jnp.abs(profile - memo.profile).sum() < 0.15
            memo = jax.lax.cond(alike, lambda: memo, lambda: Memo(profile, hessian(design, profile)))
            matrix = mass * memo.matrix
        matrix = jnp.where(fitted[:, None] & fitted[None], matrix + identity * ridge[None], identity)
        factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
        step = jax.scipy.linalg.cho_solve((factor, True), jnp.where(fitted, gradient.ravel(), 0))
        step = step.reshape(theta.shape)
        move = step @ design.T
        reach = jnp.max(jnp.where(weight[None] > 0, jnp.abs(move) / (1 + jnp.abs(z) / 4), 0))
        length = jnp.minimum(1, 4 / reach)
        theta, z = theta - length * step, z - length * move
        return Settled(theta, z, factor, mass, state.steps + 1, ~(reach > tol), memo)

    zero, blank = jnp.zeros((), theta.dtype), jnp.zeros((size, size), theta.dtype)
    first = Settled(theta, theta @ design.T + offset, blank, zero, jnp.int32(0), False, memo)  # type: ignore[arg-type]
    last = jax.lax.while_loop(lambda s: ~s.done & (s.steps < _MAX_STEPS), advance, first)
    # A pivot that is small beside its row means collinear columns. NaN fails the test too.
    squares = last.factor**2
    regular = jnp.sum(jnp.where(identity, 1, -floor) * squares, axis=1) + 0 * last.theta.ravel() > 0
    return last._replace(done=last.done & regular.all())


def solve(work: Work) -> tuple[Solution, jax.Array]:
    """Returns the fits, shape `(models, folds)`, and which of them converged."""
    first, x = work.models[0], work.data.x
    family, tol = first.family, 1e-2 if x.dtype == jnp.float32 else 5e-5
    y, offset = rows_last(work.data, family)

    def of_fold(neighbours: jax.Array, fold: jax.Array) -> Any:
        weight = work.training(fold).weight
        counts, share = weight > 0, weight / weight.sum()
        center, reference = share @ x, x[jnp.argmax(counts)]
        if not first.intercept:
            center = reference = jnp.zeros_like(center)
        columns = jnp.where(counts[:, None], x - center[None], 0)
        varies = share @ differ(x, reference[None]).astype(x.dtype) > 0
        metric = jnp.ones_like(center)
        if first.standardize:
            metric = share @ columns**2 - first.intercept * (share @ columns) ** 2
        free = with_first(first.intercept, varies)
        rows = Rows(with_first(1, columns), y, jnp.where(counts[None], offset, 0), weight, free)
        level = family.baseline(y, share, offset) * first.intercept
        baseline = level[:, None] * (jnp.arange(len(free)) == 0)[None]
        scaling = Scaling(center, jnp.ones_like(center), varies)

        def of_model(previous: jax.Array, item: tuple[jax.Array, jax.Array]) -> Any:
            # The last fold shows how the solution changes from one model to the next.
            (index, change), model = item, work.models[item[0]]
            start = jnp.where(free[None], baseline + previous + change, 0)
            found = settle(model.family, rows, with_first(0, model.l2 * metric), start, tol, None)
            reached = jnp.where(found.done, found.theta - baseline, 0)
            params = scaling.coefficients(found.theta, family.shape)
            rank = free.sum(dtype=jnp.int32)
            solution = Solution(params, jnp.zeros_like(index), found.steps, None, rank=rank)
            return reached, (reached - previous, solution, found.done)

        items = jnp.arange(work.models.size, dtype=jnp.int32), neighbours
        changes, *results = jax.lax.scan(of_model, jnp.zeros_like(baseline), items)[1]
        return changes, tuple(results)

    none = jnp.zeros((work.models.size, family.outputs, 1 + x.shape[1]), x.dtype)
    results = jax.lax.scan(of_fold, none, jnp.arange(len(work.folds)))[1]
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), results)
