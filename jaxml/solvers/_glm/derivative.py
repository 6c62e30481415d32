"""Makes exact solutions of generalised linear models differentiable."""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxml._core.coefficients import Coefficients
from jaxml._core.contracts import Work
from jaxml._core.status import Status, usable
from jaxml._data.designs import Design, prepend_intercept
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling, differ
from jaxml._math import linalg
from jaxml._math.arrays import Array
from jaxml._math.special import with_slope_of
from jaxml._objective.linear import LinearObjective, to_user
from jaxml._objective.model import PenalizedLoss
from jaxml._objective.penalty import ScaledPenalty
from jaxml._objective.rows import Rows
from jaxml._programs import jit
from jaxml._runtime.failures import differentiable_where, undefined_unless
from jaxml._runtime.precision import exact_matmul
from jaxml.solvers._glm.vertex import at_vertex
from jaxml.solvers._implicit import at_optimum


@jit
def attach(work: Work, optima: Coefficients, statuses: Array) -> Coefficients:
    """The `optima`, shape `(models, folds)`, as functions of `work`."""
    return _attached(work, optima, statuses)


@jax.custom_jvp
def _attached(work: Work, optima: Coefficients, statuses: Array) -> Coefficients:
    """As a rule, the derivative is traced only in a program that takes it."""
    return optima


@functools.partial(_attached.defjvp, symbolic_zeros=True)
def _slopes(
    primals: tuple[Work, Coefficients, Array], tangents: tuple[Work, ...]
) -> tuple[Coefficients, Coefficients]:
    (leaves, structure), changes = jax.tree.flatten(primals[0]), jax.tree.leaves(tangents[0])
    moving = {i: change for i, change in enumerate(changes) if type(change) is not SymbolicZero}

    def optima(values: dict[int, Array]) -> Coefficients:
        work = jax.tree.unflatten(structure, [values.get(i, leaf) for i, leaf in enumerate(leaves)])
        return _followed(work, *primals[1:])

    return jax.jvp(optima, ({i: leaves[i] for i in moving},), (moving,))


@jit
@exact_matmul
def _followed(work: Work, optima: Coefficients, statuses: Array) -> Coefficients:
    shape = work.shape[:2]

    @jax.checkpoint
    def one(index: Array) -> Coefficients:
        place = jnp.unravel_index(index, shape)
        bound, data, status = work.models[place[0]], work.training(place[1]), statuses[place]
        model, family = bound.linear, bound.family
        params = jax.tree.map(lambda a: jnp.where(usable(status), a[place], 0), optima)
        if work.absent is not None:  # A row that makes a constant column vary adds a coefficient.
            same = _adds_no_term(*jax.lax.stop_gradient((data.x, model.scaling(data))))
            data = bound.revealing(params, data, work.absent)
            data = data.revealing(work.absent, data.revealed & same)
        moments = model.scaling(data := data.masked())
        scaling = jax.lax.stop_gradient(moments)
        objective = LinearObjective.in_user_units(model, data, moments)
        params, held = _on_kinks(objective.penalty, params)
        live = jnp.isfinite(params.intercept).reshape(-1, 1)
        free = prepend_intercept(model.intercept, ~held.T & scaling.varies[None]) & live

        def moved(step: Array) -> Coefficients:
            step = jnp.where(free, step, 0)
            if family.shift_invariant:
                # The solution sums to 0 over the classes, except where kinks decide otherwise.
                gauged = (jnp.arange(step.shape[1]) == 0) | model.penalty.smooth
                step -= jnp.where(gauged[None] & free, step.sum(0, keepdims=True) / live.sum(), 0)
            return _moved(params, scaling, step)

        def theta(step: Array) -> Array:
            return objective.from_user(moved(step))

        zero = jnp.zeros(free.shape, params.coef.dtype)
        collinear = status == int(Status.RANK_DEFICIENT)
        if family.kinked:
            return moved(at_vertex(objective, theta, free, Rows.standardized(data, scaling)))
        best = moved(at_optimum(lambda step: objective.value(theta(step)), zero, collinear))
        if not data.x.can_be_dense:
            return jax.tree.map(lambda a: undefined_unless(~collinear, a), best)
        return jax.lax.cond(
            collinear, _least_norm, lambda best, *_: best, best, model, data, moments
        )

    params = jax.lax.map(one, jnp.arange(shape[0] * shape[1]))
    penalty, zeros = work.models[0].linear.penalty, jnp.zeros((work.data.x.shape[1], 1, 1))
    if not (penalty.smooth or penalty.piecewise_linear) and penalty.kinks(zeros) is None:
        params = jax.tree.map(lambda a: undefined_unless(jnp.array(False), a), params)
    return jax.tree.map(lambda a, b: with_slope_of(b, a.reshape(b.shape)), params, optima)


def _adds_no_term(design: Design, scaling: Scaling) -> Array:
    """Which rows have the value of each column that does not vary. The probe cannot cancel."""
    constant = (~scaling.varies & ~scaling.held).astype(scaling.center.dtype)
    probe = jnp.sqrt(jnp.arange(2, 2 + len(constant), dtype=constant.dtype)) * constant
    probes = prepend_intercept(0, probe)[:, None]
    apart = design.standardized(scaling.center, constant).times(probes)
    size = jnp.abs(scaling.center) @ probe
    return ~differ(apart[:, 0] + size, size)


def _moved(params: Coefficients, scaling: Scaling, step: Array) -> Coefficients:
    """The parameters after a step in working coefficients."""
    change = to_user(step, scaling.center, scaling.factor, params.intercept.shape)
    return jax.tree.map(jnp.add, params, change)


def _on_kinks(scaled: ScaledPenalty, params: Coefficients) -> tuple[Coefficients, Array]:
    """Ties the coefficients on the penalty's kinks to them, as a small change leaves them there.

    With the parameters comes a mask of those coefficients, shape `(columns, outputs)`.
    """
    coef = params.coef.reshape(len(params.coef), params.intercept.size)
    if scaled.smooth:
        return params, jnp.zeros(coef.shape, bool)
    penalty, unit = scaled.unscaled, scaled.unit[0].T
    point = jax.lax.stop_gradient(coef * unit)[..., None]
    if not penalty.piecewise_linear:
        held = penalty.kinks(point)
        return params, jnp.zeros(coef.shape, bool) if held is None else held[..., 0]
    face = penalty.face(point, jnp.zeros_like(point))
    held = (face.low == face.high)[..., 0]
    tied = jnp.where(held, jnp.where(held, face.low[..., 0], 0) / unit, coef)
    return params._replace(coef=tied.reshape(params.coef.shape)), held


def _least_norm(
    params: Coefficients, model: PenalizedLoss, data: Data, scaling: Scaling
) -> Coefficients:
    """Projects an optimum onto that of least norm, whose place depends on the columns' scales.

    The optimum is there already, so this changes its derivatives alone.
    """
    columns, metric = scaling.columns(data.x.dense()), scaling.metric(model.standardize)
    varies = scaling.varies[:, None] & scaling.varies[None]
    penalty = ScaledPenalty.standardized(model, scaling).matrix()[1:, 1:]
    gram = linalg.gram(columns, data.weight) + penalty * varies
    identity, eps = jnp.eye(len(gram), dtype=gram.dtype), jnp.finfo(gram.dtype).eps
    null = identity - jnp.linalg.pinv(gram, rtol=10 * len(gram) * eps, hermitian=True) @ gram
    coef = params.coef.reshape(len(gram), model.family.outputs) * scaling.scale[:, None]
    weighted = null * metric[None] / jnp.max(metric, initial=0)
    excess = jnp.linalg.solve(weighted @ null + identity - null, weighted @ coef)
    # The solver tells small singular values from 0 better than a Gram matrix can.
    agrees = jnp.linalg.norm(excess) <= eps**0.25 * jnp.linalg.norm(coef)
    # A row of weight 0 outside the others' span would end the collinearity, with a jump.
    outside = jnp.linalg.norm(columns @ null, axis=1) > eps**0.25 * jnp.linalg.norm(columns, axis=1)
    jumps = outside & (data.weight == 0)
    excess += differentiable_where(~jumps, jnp.where(jumps, data.weight, 0)).sum()
    step = prepend_intercept(0, -undefined_unless(agrees, excess).T)
    return _moved(params, scaling, step)
