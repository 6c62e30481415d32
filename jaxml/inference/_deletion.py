"""Each row's density when it is left out, without a refit, and where that is in doubt."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxml._math.arrays import Array, Mode, running
from jaxml._objective.hessians import Curvature
from jaxml._objective.linear import LinearObjective
from jaxml._programs import jit
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import take
from jaxml.families._family import rows_last
from jaxml.inference._bindings import Bindings
from jaxml.inference._chains import optional
from jaxml.inference._curvature import MOST_PARAMETERS
from jaxml.inference._joint import Joint, Whitened, whitened
from jaxml.inference._predictive import (
    Drawn,
    in_blocks,
    likeliest_scale,
    log_likelihoods,
    losses_by_draw,
    placed,
)
from jaxml.inference._weights import observations
from jaxml.models._linear.bound import BoundLinear

# The longest Newton step that is trusted, as its squared length in standard errors.
_LONGEST_STEP = 0.5
_MOST_LEVERAGE = 0.9
# A row with more of a column's variance than this changes the units of that column's penalty.
_MOST_SPREAD = 0.1
# The most, in nats, that terms may change a row's density by entering or leaving the active set.
_MOST_SWITCHING = 0.02
_CONJUGATE_STEPS = 8


class _Steps(NamedTuple):
    """For each target and row: its loss after its step, and that step's squared length."""

    losses: Array
    lengths: Array
    doubtful: Array


@np.errstate(all="ignore")
def by_importance(bindings: Bindings, drawn: Drawn, rows: np.ndarray) -> tuple[Array, Array, Array]:
    """By Pareto-smoothed importance sampling: log-densities, doubts, and the Pareto shapes."""
    stats, size = optional("arviz_stats.base").array_stats, len(drawn.scale)

    def of_block(some: Bindings, _: np.ndarray) -> tuple[Array, Array]:
        logs = log_likelihoods(some, drawn).T.astype(float)
        weights, shapes = np.full_like(logs, -np.log(size)), np.zeros(len(logs))
        if (varies := np.ptp(logs, axis=1) > 1e-4).any():
            weights[varies], shapes[varies] = stats.psislw(logs[varies])
        counts = observations(some.likelihood.weight_kind, some.data.weight)
        return scipy.special.logsumexp(weights + logs / counts[:, None], axis=1), shapes

    logs, shapes = in_blocks(of_block, bindings, rows, 8 * size)
    return logs, ~(np.isfinite(logs) & (shapes <= min(0.7, 1 - 1 / np.log10(size)))), shapes


@np.errstate(all="ignore")
def by_newton(bindings: Bindings, rank: Array | None, rows: np.ndarray) -> tuple[Array, Array]:
    """By one Newton step from the mode that the bindings start at: log-densities and doubts."""
    likelihood, scale = bindings.likelihood, likeliest_scale(bindings, bindings.start)
    if (steps := _steps(bindings, rank, scale, rows)) is None:
        return np.full(len(rows), np.nan), np.ones(len(rows), bool)
    data, scales = bindings.data.rows(rows), scale.reshape(-1, 1)
    if likelihood.noise in ("normal", "gamma"):
        point, n = Drawn.at(bindings.start, scale), likelihood.size(data.weight)
        own = in_blocks(lambda some, _: losses_by_draw(*placed(some, point)), bindings, rows, 8)[0]
        total = (own @ data.weight)[:, None]
        left = total + steps.lengths * scales**2 / 2 - steps.losses * data.weight[None]
        others = n - likelihood.per_row * observations(likelihood.weight_kind, data.weight)
        scales = scales * np.sqrt(left / total * n / others[None])
    logs = likelihood.log_likelihoods(steps.losses[None], scales[None], data)[0]
    logs = logs / observations(likelihood.weight_kind, data.weight)
    return logs, steps.doubtful | ~np.isfinite(logs)


def _steps(bindings: Bindings, rank: Array | None, scale: Array, rows: np.ndarray) -> _Steps | None:
    """None if the objective has no curvature to go by."""
    if isinstance(model := bindings.model, BoundLinear):
        family, penalty = model.family, model.linear.penalty
        if family.portable and penalty.portable and family.extra.shape is None:
            lasso = penalty.piecewise_linear and family.outputs == 1
            if lasso or (penalty.smooth and (family.least_squares or family.outputs == 1)):
                return _of_linear(bindings, model, scale, rows)
        if not penalty.smooth:
            return None
    start = whitened(Joint(bindings, scale), np.zeros((), np.int32), rank)
    if not isinstance(start, Whitened) or start.spread != 1:
        return None
    bare = start._replace(joint=Joint(start.joint.bindings.on(None), scale))
    cost = 50 * len(start.centre)
    return in_blocks(lambda some, _: _of_any(*to_device((bare, some.data))), bindings, rows, cost)


@jit
@exact_matmul
def _of_any(start: Whitened, data: object) -> _Steps:
    """The whole Hessian is the identity, and a row's has a low rank, so a few products solve it."""
    joint, bindings = start.joint, start.joint.bindings

    def of_row(row: object) -> _Steps:
        one, origin = bindings.on(row), jnp.zeros(len(start.idle), start.root.dtype)

        def losses(u: Array) -> Array:
            arrays = joint.point(start.centre + start.root @ u).arrays
            return losses_by_draw(
                one, Drawn(bindings.start, take(arrays, None), joint.scale[None])
            )[0, :, 0]

        weighted = jax.grad(
            lambda u: one.data.weight[0] * (losses(u) / joint.scale.ravel() ** 2).sum()
        )
        slope, bend = jax.linearize(weighted, origin)
        u = jax.scipy.sparse.linalg.cg(lambda v: v - bend(v), slope, maxiter=_CONJUGATE_STEPS)[0]
        length, error = u @ u, jnp.linalg.norm(u - bend(u) - slope)
        sound = (
            (length <= _LONGEST_STEP) & (error <= 0.01) & (u @ bend(u) <= _MOST_LEVERAGE * length)
        )
        return _Steps(losses(u), length[None], ~sound)

    count = len(jax.tree.leaves(data)[-1])
    return jax.vmap(lambda index: of_row(data.rows(index[None])), out_axes=-1)(jnp.arange(count))  # type: ignore[attr-defined]


@running(Mode.NUMPY)
def _of_linear(bindings: Bindings, model: BoundLinear, scale: Array, rows: np.ndarray) -> _Steps:
    """On the terms that no kink holds. Each other may then enter, and each of these leave."""
    if (size := bindings.data.x.shape[1]) > MOST_PARAMETERS:
        raise ValueError(
            f"The fit has {size} terms, and the limit is {MOST_PARAMETERS}. Use jm.cross_validate "
            "with posterior='mode'."
        )
    scaling = model.linear.scaling(bindings.data)
    objective = LinearObjective.of(model.linear, bindings.data, scaling)
    theta, penalty, family = (
        objective.from_user(bindings.start),
        objective.penalty,
        objective.family,
    )
    z, slopes, bends = (
        objective.predictor(theta)[0],
        objective.slopes(theta),
        objective.curvature(theta).diagonal[:1],
    )
    hessian = objective.hessian(Curvature(bends)).matrices[0].astype(float)
    active, inverse = (objective.free & ~penalty.held(theta))[0, 0], np.zeros_like(hessian)
    cells, eps = np.ix_(active, active), np.finfo(z.dtype).eps
    inverse[cells] = np.linalg.pinv(hessian[cells], hermitian=True, rtol=10 * eps)
    dispersion, total = scale.reshape(-1, 1) ** 2, bindings.data.weight.sum()
    rescales = model.linear.standardize and bool(penalty.value(theta)[0]) and ~scaling.levels
    if not penalty.smooth:
        explained, gradient = inverse @ hessian, objective.gradient(theta)[0]
        left = np.maximum(hessian.diagonal() - (hessian * explained).sum(axis=0), eps * total)
        rates = np.where(active, inverse.diagonal(), 1 / left)

    def of_block(some: Bindings, index: np.ndarray) -> _Steps:
        x, weight = objective.rows.design.rows(lambda a: a[index]).dense(), some.data.weight[None]
        along = x @ inverse
        variance = (along * x).sum(axis=1)[None]
        leverage = weight * bends[:, index] * variance
        step = weight * slopes[:, index] / (1 - leverage)
        ahead, lengths = z[:, index] + step * variance, step**2 * variance / dispersion
        doubtful = ~(leverage[0] <= _MOST_LEVERAGE)
        doubtful |= (x[:, 1:] ** 2 * np.atleast_2d(rescales) * weight.T > _MOST_SPREAD * total).any(
            axis=1
        )
        if not family.least_squares:
            doubtful |= lengths[0] > _LONGEST_STEP
        if not penalty.smooth:
            moved = theta[0] + step.T * along
            target = moved - rates[None] * (gradient + step.T * (along @ hessian - x))
            change = penalty.prox(target[:, None], rates[None, None])[:, 0] - moved
            effects = change * np.where(active[None], along / rates[None], x - x @ explained)
            effects = np.where(objective.free[0], effects, 0) / (1 - leverage.T)
            ahead, reach = ahead + effects.sum(axis=1)[None], abs(effects).sum(axis=1)[None]
            nats = (abs(step) + weight * bends[:, index] * reach) * reach / dispersion
            doubtful |= nats[0] > _MOST_SWITCHING
        return _Steps(family.loss(ahead, rows_last(some.data.y)), lengths, doubtful)

    return in_blocks(of_block, bindings, rows, 4 * len(hessian))
