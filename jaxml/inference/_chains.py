"""Markov chains for a batch of posteriors, by BlackJAX, and whether they can be trusted.

A posterior that Laplace's approximation whitens gets a few leapfrog steps of a known length. Any
other, and any whose chains then fail, gets NUTS with Stan's adaptation. If that fails too, it gets
NUTS with short steps, in coordinates that the earlier draws whiten.
"""

import collections
import importlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.status import Status
from jaxml._math import threads
from jaxml._math.arrays import Array, on_cpu
from jaxml._programs import jit
from jaxml._runtime.keys import KIND
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import Batch, frozen, host, signature, static, take
from jaxml.inference._joint import Whitened, from_scratch
from jaxml.inference._predictive import Drawn

# A third of a standard normal's orbit, so that a draw is a little opposed to the last.
_TRAJECTORY = 2.1
_BURN_IN = 50
# With fewer acceptances than this, fixed steps may be too long for some part of the posterior.
_LEAST_ACCEPTANCE = 0.6
# With fewer than this, the mode is no guide to the posterior, as in a hierarchical model.
_MISLEADING = 0.1
_ACCEPTANCE_TARGETS = 0.85, 0.99
_MOST_RHAT = 1.05
# Bounds on the effective size that is needed, which is otherwise a tenth of the draws.
_ENOUGH = 100, 400
_FLOATS_AT_ONCE = 2**26


def optional(module: str) -> Any:
    """A module of the `bayes` extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            "This needs the bayes extra. Run: pip install blackjax 'arviz-stats[xarray]'"
        ) from error


@frozen
class Chains:
    """One posterior's draws. The diagnostics have an entry for each number, the `others` last.

    Attributes:
        arrays: The fitted arrays, which lead with `(chains, draws)`, as does `scale`.
        others: Any sampled scales and strengths, which have these `names`.
        ess: The effective size for the bulk of the distribution, and `tail_ess` for its tails.
        divergences: How many transitions of each chain diverged.
    """

    arrays: list[Array]
    scale: Array
    others: Array
    names: tuple[str, ...] = static()
    rhat: Array
    ess: Array
    tail_ess: Array
    divergences: Array

    def drawn(self, params: Any) -> Drawn:
        """With one axis for all the draws."""
        parts = host((self.arrays, self.scale))
        size = math.prod(self.scale.shape[:2])
        return Drawn(params, *jax.tree.map(lambda a: a.reshape(size, *a.shape[2:]), parts))

    @property
    def status(self) -> Status:
        """A number that never moves has no diagnostics, but some number must."""
        least = np.clip(math.prod(self.scale.shape[:2]) / 10, *_ENOUGH)
        poor = (self.rhat > _MOST_RHAT) | (np.minimum(self.ess, self.tail_ess) < least)
        failed = poor.any() or np.isnan(self.rhat).all() or self.divergences.any()
        return Status.NOT_MIXED if failed else Status.CONVERGED


def sampled(
    starts: Sequence[Whitened], keys: Sequence[Array], chains: int, draws: int
) -> list[Chains]:
    """Runs so many chains for each posterior, given the raw data of its key."""
    starts = list(starts)
    found: dict[int, Chains] = {}
    for target in None, *_ACCEPTANCE_TARGETS:
        waiting = [m for m in range(len(starts)) if m not in found or found[m].status]
        members = [m for m in waiting if target or starts[m].spread == 1]
        runs = _in_batches([(starts[m], keys[m]) for m in members], target, chains, draws)
        for member, (u, point, divergences, accepted) in zip(members, runs, strict=True):
            start = starts[member]
            if target is None and accepted.min() < _LEAST_ACCEPTANCE:
                misleads = accepted.mean() < _MISLEADING and start.joint.bindings.family is None
                starts[member] = from_scratch(start.joint) if misleads else start
                continue
            result = _diagnosed(point, start.joint.other_names, divergences)
            if target or not (result.ess < chains * draws / 4).any():
                found[member] = result
            if target and result.status and np.isfinite(u).all():
                starts[member] = _whitened_by(start, u)
    return [found[member] for member in range(len(starts))]


def _in_batches(
    starts: list[tuple[Whitened, Array]], target: float | None, chains: int, draws: int
) -> list[Any]:
    """Each one's `_run`. NUTS in a batch waits for its longest path, so a CPU gives each a core."""
    groups, batches = collections.defaultdict(list), []
    for member, start in enumerate(starts):
        groups[signature(start)].append(member)
    for group in groups.values():
        first = starts[group[0]][0]
        rows, size = len(first.joint.bindings.data.weight), len(first.centre)
        most = max(1, _FLOATS_AT_ONCE // (rows * (size + 4 * chains) + size * chains * draws))
        width = 1 if on_cpu() else math.ceil(len(group) / math.ceil(len(group) / most))
        batches += [np.resize(group[a : a + width], width) for a in range(0, len(group), width)]
    x64, device = jax.enable_x64.value, jax.default_device.value

    def run(members: np.ndarray) -> dict[int, Any]:
        batch = Batch.of([starts[member] for member in members])
        aim = target and starts[members[0]][0].centre.dtype.type(target)
        with jax.enable_x64(x64), jax.default_device(device):
            runs = host(_run(*to_device((batch, aim)), chains=chains, draws=draws))
        return {member: take(runs, place) for place, member in enumerate(members)}

    # The first compiles for the rest.
    rest = threads.parallel if on_cpu() else map
    runs = collections.ChainMap(*map(run, batches[:1]), *rest(run, batches[1:]))
    return [runs[member] for member in range(len(starts))]


def _whitened_by(start: Whitened, u: np.ndarray) -> Whitened:
    """In coordinates that earlier draws suggest, with their correlations shrunk."""
    u = u.reshape(-1, u.shape[-1]).astype(float)
    cov, shrink = np.atleast_2d(np.cov(u.T)), u.shape[1] / (u.shape[1] + len(u) / 40)
    cov = (1 - shrink) * cov + shrink * np.diag(cov.diagonal() + 1e-12)
    root = np.linalg.cholesky(
        np.where(start.idle[:, None] | start.idle[None], np.eye(len(cov)), cov)
    )
    centre, root = start.centre + start.root @ np.median(u, axis=0), np.asarray(start.root @ root)
    dtype = start.root.dtype
    return start._replace(
        centre=centre.astype(dtype), root=root.astype(dtype), spread=dtype.type(0.3)
    )


@jit(static=("chains", "draws"))
@exact_matmul
def _run(starts: Batch[tuple[Whitened, Any]], target: Array | None, chains: int, draws: int) -> Any:
    """By NUTS if there is a `target` for its acceptance rate. All lead with `(fits, chains)`."""
    blackjax = optional("blackjax")

    def of_fit(index: Array) -> Any:
        (joint, centre, root, idle, spread, _), key = starts[index]
        of_vector, ones = joint.log_density(), jnp.ones(len(idle), root.dtype)

        def density(u: Array) -> Array:
            return of_vector(centre + root @ u) - jnp.where(idle, u**2, 0).sum() / 2

        def leapfrog(key: jax.Array, state: Any) -> Any:
            steps, (key, jitter) = (
                max(4, math.ceil(_TRAJECTORY * len(idle) ** 0.25)),
                jax.random.split(key),
            )
            size = _TRAJECTORY / steps * jax.random.uniform(jitter, (), root.dtype, 0.75, 1.25)
            return blackjax.hmc(density, size, ones, steps).step(key, state)

        def chain(key: jax.Array) -> Any:
            first, warming, key = jax.random.split(key, 3)
            u, skipped = spread * jax.random.normal(first, ones.shape, root.dtype), 0
            if target is None:
                state, step, skipped = blackjax.hmc.init(u, density), leapfrog, _BURN_IN
            else:
                adaptation = blackjax.window_adaptation(
                    blackjax.nuts,
                    density,
                    target_acceptance_rate=target,
                    adaptation_info_fn=lambda *_: None,
                )
                state, tuned = adaptation.run(warming, u, max(500, draws // 2))[0]
                step = blackjax.nuts(density, **tuned).step

            def advance(state: Any, key: jax.Array) -> Any:
                state, info = step(key, state)
                return state, (state.position, info.is_divergent, info.acceptance_rate)

            trace = jax.lax.scan(advance, state, jax.random.split(key, skipped + draws))[1]
            u, diverged, accepted = take(trace, np.s_[skipped:])
            point = jax.vmap(lambda u: joint.point(centre + root @ u)[2:5])(u)
            return u, point, diverged.sum(), accepted.mean()

        return jax.vmap(chain)(jax.random.split(jax.random.wrap_key_data(key, impl=KIND), chains))

    return jax.vmap(of_fit)(starts.indices)


def numbers_of(arrays: Sequence[Array]) -> np.ndarray:
    """Arrays that lead with `(chains, draws)` as one, of shape `(numbers, chains, draws)`."""
    return np.concatenate(
        [a.reshape(*a.shape[:2], math.prod(a.shape[2:])).transpose(2, 0, 1) for a in arrays]
    )


@np.errstate(all="ignore")
def _diagnosed(
    point: tuple[list[Array], Array, Array], names: tuple[str, ...], divergences: Array
) -> Chains:
    stats = optional("arviz_stats.base").array_stats
    numbers = numbers_of([*point[0], point[2]]).astype(float)
    found, finite = np.full((3, len(numbers)), np.nan), np.isfinite(numbers).all(axis=(1, 2))
    moves = finite & (np.ptp(numbers, axis=(1, 2)) > 0)
    if moves.any():
        some = numbers[moves]
        # R-hat splits each chain, but wants two to begin with.
        halves = (
            some if some.shape[1] > 1 else some[:, 0, some.shape[2] % 2 :].reshape(len(some), 2, -1)
        )
        tails = stats.ess(some, method="tail", prob=(0.05, 0.95))
        found[:, moves] = np.nan_to_num(stats.rhat(halves), nan=np.inf), stats.ess(some), tails
    found[0, ~finite] = np.inf
    return Chains(*point, names, *found, divergences)  # type: ignore[call-arg]
