"""Proximal Newton on a working set of columns, for one fit at a time.

Only the columns that are in the model, or nearest to entering it, get a Hessian. So wide data
need no matrix with a row and a column for every feature.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxml._core.contracts import Solution, Work
from jaxml._core.status import Status
from jaxml._data.scaling import Scaling
from jaxml._runtime.trees import take
from jaxml.solvers._glm.design import Rows, hessian, in_user_units, rows_last, with_first
from jaxml.solvers._glm.families import Family, Gaussian
from jaxml.solvers._glm.sparse import quadratic

_MAX_STEPS = 100
LARGEST_HESSIAN = 2048


class Penalty(NamedTuple):
    """Weights shaped like the working coefficients. An infinite `l1` holds one at 0."""

    l2: jax.Array
    l1: jax.Array


class State(NamedTuple):
    """A point, with its gradient and the largest violations of optimality that count as none."""

    theta: jax.Array
    z: jax.Array
    gradient: jax.Array
    tolerance: jax.Array
    error: jax.Array
    moved: jax.Array
    steps: jax.Array
    status: jax.Array


def curvature(family: Family, rows: Rows, z: jax.Array) -> jax.Array:
    """The weighted second derivatives. A shift of all logits, which L1 does notice, has none."""
    values = family.curvature(z, rows.y)
    if family.kind == "logits":
        live = jnp.isfinite(z).astype(z.dtype)
        shift = values.sum((0, 1)) / live.sum(0) ** 2
        values -= live[:, None] * live[None] * shift[None, None]
    return jnp.where(rows.weight[None, None] > 0, rows.weight[None, None] * values, 0)


def _reach(family: Family, move: jax.Array, z: jax.Array) -> jax.Array:
    """The most that a linear predictor moved. A shift of all a row's logits changes nothing."""
    if family.kind == "logits":
        live = jnp.isfinite(z)
        move = jnp.where(live, move - jnp.mean(move, axis=0, where=live, keepdims=True), 0)
    return jnp.max(jnp.abs(move))


def minimize(
    family: Family, rows: Rows, size: jax.Array, penalty: Penalty, theta: jax.Array, tol: float
) -> State:
    """Minimises from `theta`, given the root mean square `size` of each row of the design."""
    design, weight, (outputs, p) = rows.design, rows.weight[None], theta.shape
    running, eps = jnp.int32(Status.STEP_LIMIT), jnp.finfo(theta.dtype).eps
    limit = min(p, max(128, min(weight.size + 32, LARGEST_HESSIAN // outputs)))
    widths = [width for width in (96, 256) if width * 1.5 < limit] + [limit]

    def slope(z: jax.Array) -> jax.Array:
        return jnp.where(weight > 0, weight * family.slope(z, rows.y), 0)

    def examine(theta: jax.Array, z: jax.Array, last: State) -> State:
        residual = slope(z)
        gradient = (design @ residual.T).T + penalty.l2 * theta
        # The gradient is judged against the residuals, or against their rounding if that is more.
        bend = jnp.einsum("kkn->kn", curvature(family, rows, z))
        noise = tol * jnp.abs(residual) + 2 * eps * jnp.abs(bend * jnp.nan_to_num(z, neginf=0))
        spread = jnp.where(weight > 0, noise**2 / weight, 0)
        tolerance = jnp.sqrt(spread.sum() * weight.sum() / outputs) * size[None]
        excess = quadratic.violation(theta, gradient, penalty.l1)
        error = jnp.max(jnp.where(excess == 0, 0, excess / tolerance))
        met = (error <= 1) | ((error < 30) & (error > last.error / 2))
        steady = isinstance(family, Gaussian) | (last.moved < 0.05)
        # A long step between two points without slope means that the loss falls for ever.
        endless = (last.moved > 0.3) & (last.error < 0.2) & (last.steps > 1)
        status = jnp.select(
            [met & steady, met & endless, jnp.isnan(error)],
            jnp.int32([Status.CONVERGED, Status.NO_OPTIMUM, Status.DIVERGED]),
            running,
        )
        return State(theta, z, gradient, tolerance, error, last.moved, last.steps, status)

    def on_working_set(width: int, state: State, bend: jax.Array) -> tuple[jax.Array, jax.Array]:
        urgency = jnp.where(
            state.theta != 0, jnp.inf, jnp.abs(state.gradient) / (penalty.l1 + state.tolerance)
        )
        ranks = urgency.max(0).astype("float32")
        columns = slice(None) if width == p else jax.lax.top_k(ranks, width)[1]
        tolerance = jnp.broadcast_to(state.tolerance, theta.shape) / 4
        arrays = state.theta, state.gradient, penalty.l1, tolerance, penalty.l2
        *flat, l2 = (array[:, columns].ravel() for array in arrays)
        solved = quadratic.exact(hessian(design[columns], bend) + jnp.diag(l2), *flat)
        new = state.theta.at[:, columns].set(solved.reshape(outputs, width))
        return new, (new - state.theta)[:, columns] @ design[columns]

    def on_all(state: State, bend: jax.Array) -> tuple[jax.Array, jax.Array]:
        def product(v: jax.Array) -> jax.Array:
            v = v.reshape(theta.shape)
            return (jnp.sum(bend * (v @ design)[None], axis=1) @ design.T + penalty.l2 * v).ravel()

        diagonal = jnp.einsum("kkn->kn", bend) @ (design**2).T + penalty.l2
        slack = jnp.maximum(0.25, state.error / 100)
        tolerance = (jnp.broadcast_to(state.tolerance, theta.shape) * slack).ravel()
        arrays = diagonal, state.theta, state.gradient, penalty.l1
        problem = quadratic.Quadratic(product, *(array.ravel() for array in arrays))
        new = quadratic.accelerated(problem, problem.origin, problem.rates(), tolerance, 2000)[0]
        return new.reshape(theta.shape), (new.reshape(theta.shape) - state.theta) @ design

    def advance(state: State) -> State:
        needed = 1.05 * (state.theta != 0).any(axis=0).sum() + 16
        branches: list[Any] = [functools.partial(on_working_set, width) for width in widths]
        branches += [on_all] if limit < p else []
        choice = jnp.sum(needed > jnp.array(widths))
        new, move = jax.lax.switch(choice, branches, state, curvature(family, rows, state.z))
        step, length = new - state.theta, jnp.ones((), theta.dtype)
        if not isinstance(family, Gaussian):
            growth = penalty.l1 * (jnp.abs(new) - jnp.abs(state.theta))
            norms = jnp.where(step == 0, 0, growth).sum()
            expected = jnp.sum(state.gradient * step) + norms

            def along(t: jax.Array) -> jax.Array:
                ridge = jnp.sum(penalty.l2 * (state.theta + t * step) * step)
                return jnp.sum(slope(state.z + t * move) * move) + ridge + norms

            def too_far(t: jax.Array) -> jax.Array:
                short = t * jnp.max(jnp.abs(move)) < 0.01
                return ~(along(t / 2) + along(t) < expected / 10) & ~short & (t > 1e-20)

            length = jax.lax.while_loop(too_far, lambda t: t / 2, length)
        new = jnp.where(length == 1, new, state.theta + length * step)
        last = state._replace(moved=_reach(family, move, state.z), steps=state.steps + 1)
        return examine(new, state.z + length * move, last)

    zero = jnp.zeros((), theta.dtype)
    before = State(*[zero] * 4, zero + jnp.inf, zero, jnp.int32(0), running)  # type: ignore[call-arg,arg-type]
    first = examine(theta, theta @ design + rows.offset, before)
    return jax.lax.while_loop(
        lambda s: (s.status == running) & (s.steps < _MAX_STEPS), advance, first
    )


def strongest_first(work: Work) -> jax.Array:
    """The models in order of falling L1 penalty, in which each is a good start for the next."""
    return jnp.argsort(-work.models.map(lambda model: jnp.sum(model.l1)))


def complete(work: Work, found: Solution, todo: jax.Array, folds: jax.Array) -> Solution:
    """Solves the fits marked in `todo` for some folds. Returns `found` for those, folds first."""
    first, order = work.models[0], strongest_first(work)
    family, tol = first.family, 1e-5 if work.data.x.dtype == jnp.float32 else 1e-11
    squares, outputs = isinstance(family, Gaussian), family.outputs

    def of_fold(fold: jax.Array, found: Solution) -> Solution:
        data = work.training(fold)
        total, scaling = data.weight.sum(), Scaling.of(data.x, data.weight, first.intercept)
        share, free = data.weight / total, with_first(first.intercept, scaling.varies)
        design = jnp.where(share[None] > 0, with_first(1, scaling.columns(data.x)).T, 0)
        y, offset = rows_last(data, family)
        level = (y - offset) @ share if squares else family.baseline(y, share, offset)
        level = level if first.intercept else jnp.zeros_like(level)
        if squares:
            y, offset = y - offset - level[:, None], 0 * offset
        else:
            offset += level[:, None]
        rows, live = Rows(design, y, offset, share, free), jnp.isfinite(level)
        # With one class left, or no count above 0, the intercept alone is the answer.
        settled = live.sum() < min(2, outputs)
        fitted = free[None] & live[:, None]
        metric = with_first(0, scaling.metric(first.standardize))

        def of_model(carry: Any, index: jax.Array) -> Any:
            start, found = carry
            model = work.models[index]
            l2 = with_first(0, model.l2 * metric[1:] / total)
            l1 = with_first(0, model.l1 * metric[1:] ** 0.5 / total)
            penalty = Penalty(jnp.where(fitted, l2[None], 0), jnp.where(fitted, l1[None], jnp.inf))
            state = minimize(model.family, rows, jnp.ones_like(metric), penalty, start, tol)
            theta, status = jnp.where(settled, 0, state.theta), jnp.where(settled, 0, state.status)
            shift = jnp.mean(theta[:, 0], where=live) if family.kind == "logits" else 0
            params = in_user_units(scaling, theta.at[:, 0].add(level - shift), family.shape)
            status = jnp.maximum(status, int(family.limit_status) * ~live.all()).astype(jnp.int32)
            solution = Solution(params, status, state.steps, None, rank=free.sum(dtype=jnp.int32))
            found = jax.tree.map(lambda all_, one: all_.at[index].set(one), found, solution)
            return jnp.where(state.status == 0, theta, 0), found

        def maybe(carry: Any, index: jax.Array) -> Any:
            return jax.lax.cond(todo[index, fold], of_model, lambda c, _: c, carry, index), None

        return jax.lax.scan(maybe, (jnp.zeros(fitted.shape, share.dtype), found), order)[0][1]

    def maybe_fold(fold: jax.Array) -> Solution:
        known = take(found, (slice(None), fold))
        return jax.lax.cond(todo[:, fold].any(), of_fold, lambda _, known: known, fold, known)

    return jax.lax.map(maybe_fold, folds)
