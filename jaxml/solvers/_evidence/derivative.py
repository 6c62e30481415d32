"""The first derivatives of the strengths that maximise the evidence, in the model and the offset.

The implicit function theorem needs the criterion's second derivatives, and so the loss's fourth,
which take minutes to compile. The strengths are few, so central differences in them give one order.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.lax import stop_gradient

from jaxml._core.coefficients import Coefficients
from jaxml._core.status import usable
from jaxml._data.designs import prepend_intercept
from jaxml._data.rows import Data
from jaxml._math import linalg
from jaxml._math.arrays import Array
from jaxml._math.special import with_slope_of
from jaxml._objective.hessians import on_free
from jaxml._objective.linear import LinearObjective
from jaxml._objective.model import PenalizedLoss
from jaxml._programs import jit
from jaxml._runtime.failures import once_differentiable, undefined_unless
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import is_float
from jaxml.penalties._effects import Effects, Span, covered
from jaxml.solvers._evidence.criterion import COLLINEAR, degrees_of_freedom, dispersed
from jaxml.solvers._glm.problem import FitResults

MOST_COEFFICIENTS = 2000
# The relative change in a strength, and the steps that find the mode after it.
_NUDGE, _MODE_STEPS = 1e-3, 4


class _Whitened(NamedTuple):
    """The objective at some strengths, in coefficients `u` whose prior is standard normal."""

    objective: LinearObjective
    spans: list[Span]
    factors: list[Array]

    @property
    def random(self) -> np.ndarray:
        """Which of `u` have that prior."""
        outputs, p = self.objective.free.shape[1:]
        return np.tile(prepend_intercept(False, covered(self.spans, p - 1, lines=False)), outputs)

    @property
    def free(self) -> Array:
        return self.objective.free.ravel() | self.random

    def theta(self, u: Array) -> Array:
        """The working coefficients."""
        assert self.objective.scaling is not None
        theta = jnp.where(self.free, u, 0).reshape(self.objective.free.shape)
        for span, factor in zip(self.spans, self.factors, strict=True):
            draws, scale = theta[..., 1 + span.index], self.objective.scaling.scale[span.index]
            theta = theta.at[..., 1 + span.index].set(draws @ factor.T * scale[None, None])
        return theta

    def change(self) -> Array:
        """`theta` as a matrix."""
        return jax.vmap(lambda u: self.theta(u).ravel(), out_axes=1)(jnp.eye(self.random.size))

    def of_user(self, params: Coefficients) -> Array:
        theta = self.objective.from_user(params).ravel()
        return jnp.linalg.solve(on_free(self.change(), np.zeros(()), self.free), theta)

    def value(self, u: Array) -> Array:
        return self.objective.value(self.theta(u)) + (u[self.random] ** 2).sum() / 2

    def gradient(self, u: Array) -> Array:
        theta, pull_back = jax.vjp(self.theta, u)
        return pull_back(self.objective.gradient(theta))[0] + self.random * u

    def hessian(self, u: Array) -> Array:
        matrices = self.objective.hessian(self.objective.curvature(self.theta(u))).matrices
        change = self.change()
        return change.T @ jax.scipy.linalg.block_diag(*matrices) @ change + np.diag(self.random)


@jit
@exact_matmul
def attach(
    effects: Effects, fit: FitResults, freedom: Array, model: PenalizedLoss, data: Data
) -> Effects:
    """The `effects`, as functions of the model and the data whose evidence they maximise.

    As in the search, a factor moves to `factor @ (I + triangle)`, so that a boundary is an ordinary
    minimum. A `move` holds those triangles and the change in the dispersion's logarithm.
    """
    family, objective = model.family, LinearObjective.of(model, data.masked())
    spans, factors = [e.span for e in effects.each], [e.factor for e in effects.each]
    triangles = [factor[np.tril_indices(len(factor))] for factor in factors]
    zero, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, (triangles, effects.dispersion)))
    here = _Whitened(stop_gradient(objective), spans, factors)
    start = here.of_user(fit.params)
    filler = _null_space(first := here.hessian(start))
    chord = jnp.linalg.inv(first + filler)

    def measured(objective: LinearObjective, move: jax.Array) -> tuple[Array, Effects]:
        """The criterion and the effects after a move, with exact first derivatives."""
        triangles, log = unravel(move)
        moved = list(map(_moved, factors, triangles))
        at = _Whitened(objective, spans, moved)
        fixed = _Whitened(here.objective, spans, stop_gradient(moved))
        u = jax.lax.fori_loop(0, _MODE_STEPS, lambda _, u: u - chord @ fixed.gradient(u), start)
        mode = u - jnp.linalg.inv(fixed.hessian(u) + filler) @ at.gradient(u)
        lower = jnp.linalg.cholesky(at.hessian(mode) + filler)
        value, dispersion = family.loss_factor * at.value(u), None
        if effects.dispersion is not None:
            dispersion = effects.dispersion * jnp.exp(log)
            value = dispersed(family.noise, value, jnp.log(dispersion), data.weight.sum(), freedom)
        value += jnp.log(lower.diagonal()).sum()
        root = linalg.inverse_of_lower(lower)
        return value, _effects_at(effects, at, root.T @ root, dispersion)

    def differenced(array: Array) -> Array:
        return jnp.subtract(*jnp.split(array, 2)) / (2 * _NUDGE)

    nudges = _NUDGE * jnp.vstack([jnp.eye(zero.size), -jnp.eye(zero.size)])
    slope = jax.grad(lambda move: measured(here.objective, move)[0])
    bend = differenced(jax.lax.map(slope, nudges))
    values, nearby = jax.lax.map(jax.checkpoint(lambda move: measured(objective, move)), nudges)
    unit = jnp.abs(bend.diagonal()) ** -0.5
    best = -unit * jnp.linalg.solve(bend * jnp.outer(unit, unit), unit * differenced(values))

    def followed(value: Array, nearby: Array) -> Array:
        if not is_float(value):
            return value
        twin = nearby.mean(axis=0) + jnp.tensordot(best, differenced(stop_gradient(nearby)), 1)
        return with_slope_of(value, once_differentiable(undefined_unless(usable(fit.status), twin)))

    return jax.tree.map(followed, effects, nearby)


def _moved(factor: Array, triangle: Array) -> Array:
    return factor + factor @ jnp.zeros_like(factor).at[np.tril_indices(len(factor))].set(triangle)


def _null_space(hessian: Array) -> Array:
    """What makes a Hessian regular, and leaves it alone in the directions that are not flat."""
    unit = jnp.sqrt(jnp.where(hessian.diagonal() > 0, hessian.diagonal(), 1))
    values, axes = jnp.linalg.eigh(hessian / jnp.outer(unit, unit))
    flat = unit[:, None] * axes * (jnp.abs(values) < COLLINEAR * len(values))[None]
    return flat @ flat.T


def _effects_at(
    effects: Effects, at: _Whitened, inverse: Array, dispersion: Array | None
) -> Effects:
    """At other strengths, given the inverse Hessian there."""
    family, each = at.objective.family, []
    starts = 1 + np.arange(0, len(inverse), 1 + effects.size)[:, None]
    noise = 1 if dispersion is None else dispersion / family.loss_factor
    for effect, factor in zip(effects.each, at.factors, strict=True):
        index = (starts + effect.span.index.ravel()[None]).ravel()
        shrinkage = inverse[np.ix_(index, index)]
        edf, reference = degrees_of_freedom(
            effect.span, family, index.size - shrinkage.trace(), shrinkage
        )
        covariance = (effect.rank > 0) * noise * factor @ factor.T
        each.append(
            dataclasses.replace(
                effect, factor=factor, covariance=covariance, edf=edf, reference_df=reference
            )
        )
    return dataclasses.replace(effects, each=tuple(each), dispersion=dispersion)
