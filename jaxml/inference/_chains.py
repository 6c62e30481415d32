"""Markov chains for a batch of posteriors, by BlackJAX, and whether they can be trusted.

A posterior that Laplace's approximation whitens gets a few leapfrog steps of a known length. Any
other, and any whose chains then fail, gets NUTS with Stan's adaptation, and then NUTS with short steps.
"""

import collections
import importlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.status import Status
from jaxml._math.arrays import Array
from jaxml._programs import jit
from jaxml._runtime.keys import KIND
from jaxml._runtime.precision import exact_matmul, to_device
from jaxml._runtime.trees import Batch, host, signature, take
from jaxml.inference._joint import Whitened
from jaxml.inference._predictive import Drawn

# A little over a quarter of a standard normal's orbit, after which a draw forgets the last.
_TRAJECTORY = 1.7
_BURN_IN = 50
# With fewer acceptances than this, fixed steps may be too long for some part of the posterior.
_LEAST_ACCEPTANCE = 0.6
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


class Chains(NamedTuple):
    """One posterior's draws. The diagnostics have an entry for each number, and any scale's last.

    Attributes:
        arrays: The fitted arrays, which lead with `(chains, draws)`, as does `scale`.
        ess: The effective size for the bulk of the distribution, and `tail_ess` for its tails.
        divergences: How many transitions of each chain diverged.
    """

    arrays: list[Array]
    scale: Array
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
    starts, found = list(starts), {}

    def attempt(members: list[int], target: float | None) -> None:
        groups = collections.defaultdict(list)
        for member in members:
            groups[signature(starts[member])].append(member)
        for group in groups.values():
            first = starts[group[0]]
            rows, size = len(first.joint.bindings.data.weight), len(first.centre)
            most = max(1, _FLOATS_AT_ONCE // (rows * (size + 4 * chains) + size * chains * draws))
            width = math.ceil(len(group) / math.ceil(len(group) / most))
            for begin in range(0, len(group), width):
                some = group[begin : begin + width]
                batch = Batch.of([(starts[m], keys[m]) for m in np.resize(some, width)])
                aim = None if target is None else first.centre.dtype.type(target)
                runs = host(_run(*to_device((batch, aim)), chains=chains, draws=draws))
                for place, member in enumerate(some):
                    record(member, *take(runs, place), fixed_steps=target is None)

    def record(
        member: int, u: Array, point: Any, diverged: Array, accepted: Array, fixed_steps: bool
    ) -> None:
        result = _diagnosed(*point, diverged, starts[member].joint.sampled)
        poor = fixed_steps and (
            accepted.min() < _LEAST_ACCEPTANCE
            or np.nanmin(result.ess, initial=np.inf) < chains * draws / 4
        )
        if not poor:
            found[member] = result
        if not fixed_steps and np.isfinite(u).all():
            starts[member] = _whitened_by(starts[member], u)

    attempt([member for member, start in enumerate(starts) if start.spread == 1], None)
    for target in _ACCEPTANCE_TARGETS:
        attempt([m for m in range(len(starts)) if m not in found or found[m].status], target)
    return [found[member] for member in range(len(starts))]


def _whitened_by(start: Whitened, u: Array) -> Whitened:
    """In coordinates that earlier draws suggest, with their correlations shrunk."""
    u = u.reshape(-1, u.shape[-1]).astype(float)
    cov, shrink = np.atleast_2d(np.cov(u.T)), u.shape[1] / (u.shape[1] + len(u) / 40)
    cov = (1 - shrink) * cov + shrink * np.diag(cov.diagonal() + 1e-12)
    root = np.linalg.cholesky(
        np.where(start.idle[:, None] | start.idle[None], np.eye(len(cov)), cov)
    )
    centre, root = start.centre + start.root @ np.median(u, axis=0), start.root @ root
    dtype = start.root.dtype
    return start._replace(
        centre=centre.astype(dtype), root=root.astype(dtype), spread=dtype.type(0.3)
    )


@jit(static=("chains", "draws"))
@exact_matmul
def _run(
    starts: Batch[tuple[Whitened, Array]], target: Array | None, chains: int, draws: int
) -> Any:
    """By NUTS if there is a `target` for its acceptance rate. All lead with `(fits, chains)`."""
    blackjax = optional("blackjax")

    def of_fit(index: Array) -> Any:
        (joint, centre, root, idle, spread, _), key = starts[index]
        of_vector, ones = joint.log_density(), jnp.ones(len(idle), root.dtype)

        def density(u: Array) -> Array:
            return of_vector(centre + root @ u) - jnp.where(idle, u**2, 0).sum() / 2

        def leapfrog(key: jax.Array, state: Any) -> Any:
            steps, (key, jitter) = (
                max(3, math.ceil(_TRAJECTORY * len(idle) ** 0.25)),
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
            point = jax.vmap(lambda u: joint.point(centre + root @ u)[1:])(u)
            return u, point, diverged.sum(), accepted.mean()

        return jax.vmap(chain)(jax.random.split(jax.random.wrap_key_data(key, impl=KIND), chains))

    return jax.vmap(of_fit)(starts.indices)


def numbers_of(arrays: Sequence[Array]) -> np.ndarray:
    """Arrays that lead with `(chains, draws)` as one, of shape `(numbers, chains, draws)`."""
    return np.concatenate([np.moveaxis(a.reshape(*a.shape[:2], -1), 2, 0) for a in arrays])


@np.errstate(all="ignore")
def _diagnosed(arrays: list[Array], scale: Array, divergences: Array, with_scale: bool) -> Chains:
    stats = optional("arviz_stats.base").array_stats
    numbers = numbers_of(arrays + [scale] * with_scale).astype(float)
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
    return Chains(arrays, scale, *found, divergences)  # type: ignore[call-arg]
