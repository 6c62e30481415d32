"""Any smooth objective, for every fold and candidate at once, with the loop on the host.

An objective may have several optima, so each fit starts where a sample of its own training rows
leads, and that sample's Hessian preconditions its quasi-Newton steps. The passes over all the rows
give only gradients. With candidates vectorised inside a block, `row @ theta` is a matrix product.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._core.contracts import Problem, Solution, Work
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced
from jaxml._math import linalg
from jaxml._math.arrays import Array, Mode, running, stop_gradient, take_last
from jaxml._programs import memory, transforming
from jaxml._runtime import devices, progress
from jaxml._runtime.trees import frozen, host, is_plain, select, static, take
from jaxml.solvers import _quasi_newton, _sample_newton
from jaxml.solvers._generic import Converging
from jaxml.solvers._shared_passes import SharedPasses

# A sample has this many rows for each parameter, and a fit needs this many samples' worth.
_ROWS_PER_PARAMETER, _LEAST_SAMPLE, _LEAST_SAMPLES = 30, 2000, 3
# Beyond this, the samples' Hessians cost more than L-BFGS does with none.
_MOST_PARAMETERS = 256
_MOST_BYTES = 2**29
_MAX_PASSES = 40
# Newton's method takes one more exact step once its gain is rounding. These steps are not exact.
_STRICTNESS = 100
# The factor by which the curvature may differ between a fit's start and its end.
_DRIFT = 4


class _Reached(NamedTuple):
    """The optima that the shared passes reached, and which of them are accepted."""

    theta: list[Array]
    accepted: Array


@frozen
class Lockstep(Converging):
    """Shares passes over many rows. The `inner` solver takes few rows, and any fit that fails.

    Attributes:
        reached: One fit's optimum, from which a derivative's own solve sets out.
    """

    inner: Converging
    reached: _Reached | None = None

    def minimize(self, problem: Problem, data: Data) -> Solution:
        if self.reached is not None:
            start = select(self.reached.accepted, self.reached.theta, problem.start)
            problem = dataclasses.replace(problem, start=start)  # type: ignore[type-var]
        return self.inner.minimize(problem, data)

    def for_fit(self, work: Work, place: tuple[Any, ...]) -> "Lockstep":
        known = isinstance(work.checkpoint, _Reached)
        return Lockstep(self.inner, take(work.checkpoint, place)) if known else self

    def solve(self, work: Work) -> Solution:
        fixed, mesh = stop_gradient(dataclasses.replace(work, checkpoint=None)), devices.current()
        if is_traced(fixed) or (mesh is not None and (mesh.is_multi_process or transforming())):
            return super().solve(work)
        with jax.core.eval_context(), progress.silenced():
            shared = _solved_together(fixed, self.inner.max_steps)  # type: ignore[attr-defined]
        if shared is None:
            return super().solve(work)
        solution, reached = shared
        if is_traced(work):
            return super().solve(dataclasses.replace(work, checkpoint=reached))
        if len(rejected := np.flatnonzero(~reached.accepted)):
            with jax.core.eval_context():
                return self.replaced(work, solution, rejected)
        return solution


class _Fits(NamedTuple):
    """Some candidates' inverse Hessians on each fold, and their positions among all."""

    inverses: Array
    indices: Array


@frozen
class _Preconditioned(_quasi_newton.Method):
    """A fit passes, as in Newton's method, when rounding would hide the gain of a further step.

    A sample's Hessian may overstate the whole one by as much as the rows outnumber it, so that
    gain must be smaller by the `share`, for each fold.
    """

    share: Array
    limit: int = static(default=_MAX_PASSES)
    rough: bool = static(default=False)

    def examine(self, theta: Array, sums: Any, fixed: _Fits, steps: Array) -> tuple[Array, Array]:
        value, size, gradient = sums
        gradient = np.where(np.isfinite(value)[..., None], gradient, np.nan)
        decrement = np.vecdot(gradient, self.precondition(gradient, fixed))
        return gradient, decrement <= self.share * size

    def precondition(self, gradient: Array, fixed: _Fits) -> Array:
        return (fixed.inverses @ gradient[..., None])[..., 0]

    def is_last(self, theta: Array, step: Array) -> Array:
        return np.ones(theta.shape[:2], bool)


def _solved_together(work: Work, max_steps: int) -> tuple[Solution, _Reached] | None:
    """None if the shared passes do not suit the work."""
    counts = host(work.folds).training_counts(host(work.data.weight) > 0)
    if counts.max() < _LEAST_SAMPLES * _LEAST_SAMPLE:
        return None
    shapes = SharedPasses.shapes(work)
    p = sum(leaf.size for leaf in shapes.start)
    rows = max(_ROWS_PER_PARAMETER * p, _LEAST_SAMPLE)
    held = math.prod(work.shape) * (memory.size_of(shapes) + 32 * p**2 + 4 * rows)
    suits = p <= _MOST_PARAMETERS and held <= _MOST_BYTES and counts.max() >= _LEAST_SAMPLES * rows
    if not (suits and all(map(is_plain, jax.tree.leaves(shapes)))):
        return None
    passes = SharedPasses(work, rows)
    shape, wanted = passes.start.shape[:2], counts >= _LEAST_SAMPLES * rows
    with running(Mode.NUMPY):
        start, wanted = passes.start.reshape(-1, p), np.broadcast_to(wanted, shape).ravel()
        theta, hessians, ok = _sample_newton.minimize(passes.on_samples, start, wanted, rows)
        inverses = np.array([*map(linalg.inverse, hessians)]).reshape(*shape, p, p)
        share = np.minimum(1 / _STRICTNESS, rows / counts / _DRIFT) * np.finfo(passes.dtype).eps
        last, values = _descend(
            passes, share, theta.reshape(*shape, p), inverses, ok.reshape(shape)
        )
        theta, solved = np.reshape(last.theta, (-1, p)), np.flatnonzero(last.solved)
        ends, params = passes.at_ends(theta)
    accepted = np.zeros(len(theta), bool)
    accepted[solved] = [linalg.are_within(hessians[fit], ends[fit], _DRIFT) for fit in solved]
    objective = take_last(values, last.steps[..., None] - 1)[..., 0]
    history = np.full((*shape, max_steps), np.nan, passes.dtype)
    taken = np.arange(values.shape[-1]) < last.steps[..., None]
    history[..., : values.shape[-1]] = np.where(taken, np.fmin.accumulate(values, -1), np.nan)
    history /= passes.totals[:, None]
    solution = Solution(params, np.zeros(shape, np.int32), last.steps, objective, history)
    reached = _Reached(passes.unraveled(last.theta), accepted.reshape(shape))
    return passes.by_seed((solution, reached))


def _descend(
    passes: SharedPasses, share: Array, start: Array, inverses: Array, wanted: Array
) -> tuple[_quasi_newton.Iterates, np.ndarray]:
    """The quasi-Newton steps, and each fit's objective at each pass."""
    values: list[np.ndarray] = []

    def one_pass(theta: Array, fits: _Fits) -> Any:
        sums = passes.on_all_rows(theta, fits.indices)
        values.append(np.full(wanted.shape, np.nan, passes.dtype))
        values[-1][fits.indices] = sums[0]
        return sums

    fits, method = _Fits(inverses, np.arange(len(start))), _Preconditioned(share)
    last = _quasi_newton.descend(method, one_pass, start, one_pass(start, fits), wanted, fits)
    return last, np.stack(values, axis=-1)
