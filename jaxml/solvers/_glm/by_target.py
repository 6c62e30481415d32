"""Least squares with a ridge of its own for each target."""

import dataclasses

import jax
import numpy as np

from jaxml._core.contracts import Solution, Work
from jaxml._input.checks import is_traced
from jaxml._math.arrays import Array, namespace
from jaxml._programs import transforming
from jaxml._runtime import devices
from jaxml._runtime.precision import to_device
from jaxml._runtime.trees import Batch, frozen, host, stack, take
from jaxml.families._continuous import Gaussian
from jaxml.penalties._norms import L2
from jaxml.solvers._glm import spectral
from jaxml.solvers._glm.exact import Exact
from jaxml.solvers._glm.problem import Problems


@frozen
class ByTarget(Exact):
    """One eigendecomposition serves all the targets, if that is accurate enough.

    Otherwise those that share a strength are one fit, and the worst status holds for all.
    """

    def fits(self, work: Work) -> Solution:
        return stack([_at_once(work, i) or _by_strength(work, i) for i in work.models.indices])


def _at_once(work: Work, index: int) -> Solution | None:
    model = work.models[index].linear
    if (
        transforming()
        or devices.current()
        or not (model.family.shape and spectral.takes(work.data.x))
    ):
        return None
    problems = Problems(Batch.of([model]), work.data, work.folds.exclusions(), 0)
    folds, strengths = np.arange(len(work.folds), dtype=np.int32), model.penalty.strength[0]
    fits, accepted = stack([host(spectral.coefficients(problems, f, strengths)) for f in folds])
    return (
        Solution(fits.params, fits.status, fits.steps, None, rank=fits.rank)
        if accepted.all()
        else None
    )


def _by_strength(work: Work, index: int) -> Solution:
    model, data = work.models[index], work.data
    strengths, rows = host(model.linear.penalty.strength)[0], (data.y, data.offset)
    rows = jax.tree.map(lambda a: a.reshape(len(a), -1), host(rows))

    def solve(strength: Array, y: Array, offset: Array | None) -> Solution:
        """For some targets, which then lead the parameters."""
        alike = model.having(family=Gaussian(y.shape[1:]), penalty=L2(strength))
        some = dataclasses.replace(data, y=y, offset=offset)
        fits = Exact().fits(dataclasses.replace(work, models=Batch.of([alike]), data=some))
        params = jax.tree.map(lambda a: namespace(a).moveaxis(a[0], -1, 0), host(fits.params))
        return dataclasses.replace(take(host(fits), 0), params=params)

    if is_traced(strengths):
        columns = jax.tree.map(lambda a: a.T[..., None], rows)
        parts = jax.lax.map(lambda each: solve(*each), to_device((strengths, *columns)))
        params = take(parts.params, np.s_[:, 0])
    else:
        values, groups = np.unique(strengths, return_inverse=True)
        each = [solve(v, *take(rows, np.s_[:, groups == g])) for g, v in enumerate(values)]
        order = np.argsort(np.argsort(groups, stable=True))
        parts = stack([dataclasses.replace(fit, params=None) for fit in each])
        params = jax.tree.map(
            lambda *leaves: namespace(leaves).concatenate(leaves)[order], *(f.params for f in each)
        )

    def targets_last(leaf: Array) -> Array:
        return namespace(leaf).moveaxis(leaf, 0, -1).reshape(*leaf.shape[1:], *model.family.shape)

    status, steps, rank = parts.status.max(axis=0), parts.steps.max(axis=0), parts.rank.min(axis=0)
    return Solution(jax.tree.map(targets_last, params), status, steps, None, rank=rank)
