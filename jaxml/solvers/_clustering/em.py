"""Expectation-maximisation for Gaussians, on rows whose components may be unknown."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._core.contracts import Solution
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml._math.arrays import Array, namespace, put, vmap
from jaxml._runtime.trees import frozen, select, static, take
from jaxml.solvers._clustering.gaussians import Densities, Estimator, Moments, deviations
from jaxml.solvers._clustering.restarts import Run, lowest, race
from jaxml.solvers._clustering.row_blocks import block_size, cut, summed
from jaxml.solvers._implicit import at_fixed_point

_SCREEN = 1e-4


@frozen
class Sample:
    """The training rows in blocks.

    Attributes:
        share: Weights that sum to 1.
        total: The sum of the weights as they were given.
        factor: The reciprocal of each column's standard deviation, or 0 if it is constant.
    """

    x: Array
    share: Array
    total: Array
    center: Array
    factor: Array
    k: int = static()
    form: str = static()

    @staticmethod
    def of(data: Data, k: int, form: str, labelled: bool = False) -> "Sample":
        """Lays out `masked` data for `k` Gaussians. A `labelled` row meets only one of them."""
        xp = namespace(data)
        scaling, total = Scaling.of(data.x, data.weight, True), data.weight.sum()
        spread = xp.where(scaling.varies, scaling.scale, 0)
        scale = spread.max() if form == "spherical" else scaling.scale
        factor = xp.where(scaling.varies, 1 / scale, 0)
        alone, d = labelled and form == "diagonal", data.x.shape[1]
        size = block_size(len(data.x), k + d if alone else k * d)
        share = cut(data.weight / total, size, "constant")
        return Sample(cut(data.x, size), share, total, scaling.center, factor, k, form)

    def laid_out(self, labels: Array) -> Array:
        """Each row's component, or -1 if that is unknown, in blocks."""
        return cut(labels, self.x.shape[-1])

    def means(self, labels: Array) -> Array:
        """Those of the rows that have each label, shape `(k, d)`. With none, it is the centre."""
        xp = namespace(self, labels)

        def of_block(block: tuple[Any, ...]) -> tuple[Array, Array]:
            x, share, labels = block
            held = xp.where(labels[None] == xp.arange(self.k)[:, None], share[None], 0)
            return held.sum(axis=1)[:, None], held @ (x - self.center[:, None]).T

        mass, sums = summed(of_block, (self.x, self.share, labels))
        return sums / xp.where(mass > 0, mass, 1) + self.center[None]

    def moments(self, about: Array, labels: Array | None = None) -> Moments:
        """The moments of rows that go by their labels, or else to the nearest point of `about`."""
        xp = namespace(self, about)

        def of_block(block: tuple[Any, ...]) -> Moments:
            x, share, labels = block
            if labels is None:
                apart = deviations(x, about, xp.full_like(self.factor, self.factor.max()))
                labels = xp.argmin(xp.sum(apart**2, axis=1), axis=0)
            held = xp.where(labels[None] == xp.arange(self.k)[:, None], share[None], 0)
            own = xp.take(about.T, labels, axis=1, mode="clip")
            return Moments.of(((x - own) * self.factor[:, None])[None], held, self.form)

        return summed(of_block, (self.x, self.share, labels))

    def floor(self, moments: Moments, relative: Any) -> Array:
        """The least variances, as a fraction of those within the components of a start.

        The total variance would not do: a fraction of it can exceed that of distant clusters.
        """
        xp = namespace(self, moments)
        within, varies = moments.within, self.factor > 0
        if self.form == "spherical":
            within = xp.full_like(within, xp.min(within, where=varies, initial=1))
        if moments.second.ndim == 3:  # Smaller eigenvalues than this are rounding.
            relative = xp.maximum(relative, 4 * len(within) * np.finfo(within.dtype).eps)
        return relative * within

    def expect(self, densities: Densities, labels: Array | None) -> tuple[Moments, Array]:
        """The expected moments about the means, and the mean negative log-likelihood."""
        xp = namespace(self, densities)

        def of_block(block: tuple[Any, ...]) -> tuple[Moments, Array]:
            x, share, labels = block
            apart = deviations(x, densities.gaussians.means, self.factor)
            logs = densities.log_joint(apart)
            if labels is not None:
                allowed = (labels[None] == xp.arange(self.k)[:, None]) | (labels[None] < 0)
                logs = xp.where(allowed, logs, -np.inf)
            top = logs.max(axis=0)
            masses = xp.exp(logs - top[None])
            total = masses.sum(axis=0)
            held = masses * (share / total)[None]
            return Moments.of(apart, held, self.form), -share @ (top + xp.log(total))

        return summed(of_block, (self.x, self.share, labels))


class _State(NamedTuple):
    """Where a run of EM stands.

    Attributes:
        moments: What the E-step expects under `densities`, about the points `about`.
        before: What the previous E-step expected, about the same points.
        streak: How many steps in a row have made slow progress.
    """

    densities: Densities
    about: Array
    moments: Moments
    before: Moments
    streak: Array

    def ahead(self) -> Moments:
        """The moments, carried on in the direction of their last change as in Nesterov's method."""
        momentum = (self.streak / (self.streak + 3.0)).astype(self.about.dtype)
        now, then = self.moments, self.before
        return jax.tree.map(lambda now, then: now + momentum * (now - then), now, then)


def em(
    sample: Sample,
    estimator: Estimator,
    starts: tuple[Array, Moments],
    tol: Array,
    max_steps: int,
    labels: Array | None = None,
    accelerate: bool = False,
) -> Solution:
    """Runs EM from a batch of points and moments about them, and returns the best result.

    A start with no mass is skipped. A run with a variance on its floor wins only if all have one,
    since a component that has collapsed onto a few rows has a likelihood that means nothing.

    With `accelerate`, slow progress gathers momentum, which crosses a plateau in about the square
    root of the steps. A step with momentum is kept only if it helps, and never ends the run.
    """
    xp = namespace(sample, estimator)
    blank = jax.tree.map(xp.zeros_like, estimator(*take(starts, 0)))
    far = xp.full_like(sample.total, np.inf)

    def begin(start: tuple[Array, Moments]) -> Run:
        about, moments = start
        # Step -1 only evaluates the start.
        run = Run.start(_State(blank, about, moments, moments, xp.int32(0)), far, max_steps, -1)
        return run._replace(gain=xp.where(moments.mass.any(), run.gain, 0))

    def step(run: Run) -> Run:
        old = run.state
        densities = estimator(old.about, old.ahead() if accelerate else old.moments)
        moments, cost = sample.expect(densities, labels)
        # Only shrinkage can raise the cost. Without it, a rise shows that rounding has taken over.
        gain = xp.where(estimator.shrinkage > 0, xp.abs(run.cost - cost), run.cost - cost)
        gain = gain - np.finfo(cost.dtype).eps * (xp.abs(cost) + len(sample.factor))
        history = put(run.history, xp.maximum(run.steps, 0), run.cost)
        new = old._replace(densities=densities, about=densities.gaussians.means, moments=moments)
        if accelerate:
            before = old.moments.moved((new.about - old.about) * sample.factor[None])
            slow = (gain < _SCREEN) | (old.streak > 0)
            new = new._replace(before=before, streak=xp.where(slow, old.streak + 1, 0))
            helped = (gain > tol) & (densities.floored <= old.densities.floored)
            back = old._replace(streak=xp.int32(0)), run.cost, run.gain
            new, cost, gain = select((old.streak > 0) & ~helped, back, (new, cost, gain))
        return Run(new, cost, gain, run.steps + 1, history)

    def choose(runs: Run) -> Array:
        sound = ~runs.state.densities.floored & xp.isfinite(runs.cost)
        return lowest(runs._replace(cost=xp.where(sound | ~sound.any(), runs.cost, np.inf)))

    run = take(*race(step, vmap(begin, starts), _SCREEN, tol, choose))
    densities = run.state.densities
    cost, history = (each - densities.log_jacobian for each in (run.cost, run.history))
    status = run.status(tol, densities.floored)
    return Solution(densities, status, run.steps, cost * sample.total, history)


def follow(
    sample: Sample, estimator: Estimator, fitted: Densities, labels: Array | None = None
) -> tuple[Densities, Array]:
    """The `fitted` fixed point of EM, and its objective, as functions of the sample."""
    about = fitted.gaussians.means

    def step(moments: Moments) -> Moments:
        densities = estimator(about, moments)
        back = (about - densities.gaussians.means) * sample.factor[None]
        return sample.expect(densities, labels)[0].moved(back)

    densities = estimator(about, at_fixed_point(step, sample.expect(fitted, labels)[0]))
    cost = sample.expect(densities, labels)[1] - densities.log_jacobian
    return densities, cost * sample.total
