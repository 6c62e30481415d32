"""The programs by which `Lockstep` sees a batch of fits: on samples, and on all the rows."""

import dataclasses
import functools
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxml._core.contracts import Problem, Work
from jaxml._data.folds import Folds
from jaxml._data.rows import Data
from jaxml._math.arrays import Array, Mode, on_cpu, padded_range, running
from jaxml._math.rows import Block, by_rows, sum_blocks, take_rows
from jaxml._programs import Jitted, jit
from jaxml._programs.staging import abstract
from jaxml._runtime import devices
from jaxml._runtime.batching import in_chunks
from jaxml._runtime.placement import resident
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import Batch, host, room_for, take
from jaxml.solvers._generic import padded
from jaxml.solvers._sample_newton import Expansion, draw

T = TypeVar("T")

# The rows of a block, and the most candidates that are vectorised over it.
_BLOCK, _TOGETHER = 1024, 16
# The fits whose samples a CPU expands in one call, and the most that an accelerator does.
_FEW_FITS, _MANY_FITS = 2, 128


class _Shared(NamedTuple):
    """What every program takes. The problems lead with `(candidates, folds)`, or with axes of 1.

    Attributes:
        samples: Each fold's rows, shape `(folds, rows)`.
        totals: Each fold's training weight.
    """

    problems: Problem
    data: Data
    folds: Folds
    samples: Array
    totals: Array

    def problem(self, candidate: Array, fold: Array) -> Problem:
        return Batch(Batch(self.problems, 0)[candidate], 0)[fold]


class SharedPasses:
    """Points are in float64, and lead with `(candidates, folds)`. A seed is another candidate."""

    def __init__(self, work: Work, rows: int) -> None:
        self.shape, self.dtype = work.shape, work.data.weight.dtype
        (models, count, seeds), (weight, folds) = work.shape, host((work.data.weight, work.folds))
        weights = (weight * folds.trains(fold) for fold in range(count))
        samples, totals = map(
            np.array, zip(*((draw(w, rows), w.sum()) for w in weights), strict=True)
        )
        self.totals, self.room = totals, room_for(models * seeds)
        self.at_once = _FEW_FITS if on_cpu() else min(self.room * count, _MANY_FITS)
        problems = self._by_group(_problems, padded(work), np.arange(models * seeds))
        self.parts = take(problems.start, (0, 0))
        flat = [leaf.reshape(models * seeds, count, -1) for leaf in problems.start]
        self.start = np.concatenate(flat, axis=-1, dtype=float)
        problems = jax.tree.map(self._compact, problems)
        rest = _Shared(problems, dataclasses.replace(work.data, x=None), folds, samples, totals)
        rest, x = resident(rest), resident(work.data.x, folds.n)
        self.shared = rest._replace(data=dataclasses.replace(rest.data, x=x))

    @staticmethod
    def shapes(work: Work) -> Any:
        """The shapes and dtypes of one fit's problem."""
        room = room_for(work.shape[0] * work.shape[2])
        groups = np.zeros(room, np.int32).reshape(-(-room // _TOGETHER), -1)
        indices = np.zeros(1 if on_cpu() else work.shape[1], np.int32)
        return abstract(_problems.eval_shape((padded(work), groups), indices), 2)

    def on_samples(self, theta: np.ndarray, fits: np.ndarray) -> Expansion:
        """Some of the fits, given all the points as `(fits, p)`."""
        return Expansion(*(part.astype(float) for part in self._expanded(theta, fits)[0]))

    def at_ends(self, theta: np.ndarray) -> tuple[np.ndarray, Any]:
        """Each sample's Hessian, and the parameters by candidate and fold."""
        expansion, params = self._expanded(theta, np.arange(len(theta)))
        lead = self.start.shape[:2]
        return expansion.hessian, jax.tree.map(lambda a: a.reshape(*lead, *a.shape[1:]), params)

    def on_all_rows(self, theta: Array, candidates: Array) -> tuple[np.ndarray, ...]:
        """Some candidates' objectives, the sums of their terms' sizes, and their gradients."""
        return self._by_group(_on_all_rows, self.shared, candidates, theta.astype(self.dtype))

    def unraveled(self, theta: Array) -> list[Array]:
        """The arrays of a problem's `start`, with the same leading axes as the points."""
        ends = np.cumsum([part.size for part in self.parts])[:-1]
        pairs = zip(np.split(np.asarray(theta), ends, axis=-1), self.parts, strict=True)
        return [a.reshape(a.shape[:-1] + part.shape).astype(part.dtype) for a, part in pairs]

    def by_seed(self, tree: T) -> T:
        """From leaves that lead with `(candidates, folds)` to those of a `Solution`."""
        models, _, seeds = self.shape
        return jax.tree.map(lambda a: a.reshape(models, seeds, *a.shape[1:]).swapaxes(1, 2), tree)

    def _compact(self, leaf: np.ndarray) -> np.ndarray:
        """Stores once what the candidates or the folds share, so that it is computed with once."""
        leaf = leaf[:, :1] if np.array_equal(leaf[:, 1:], leaf[:, :-1]) else leaf
        same = np.array_equal(leaf[1:], leaf[:-1])
        return leaf[:1] if same else leaf[padded_range(len(leaf), self.room)]

    def _expanded(self, theta: np.ndarray, fits: np.ndarray) -> tuple[Expansion, Any]:
        points = theta.astype(self.dtype)[padded_range(len(theta), self.room * self.shape[1])]
        with running(Mode.JAX):
            return in_chunks(_on_samples, (self.shared, points), fits, self.at_once)

    def _by_group(self, program: Jitted, shared: Any, candidates: Array, *more: Array) -> Any:
        """Runs a program on each fold for groups of some candidates, with which `more` lead."""
        count, folds = len(candidates), self.shape[1]
        index = padded_range(count, self.room).reshape(-(-self.room // _TOGETHER), -1)
        groups = [np.asarray(a)[index] for a in (candidates.astype(np.int32), *more)]
        used = -(-count // index.shape[1])
        with running(Mode.JAX):
            results = in_chunks(program, (shared, *groups), used * folds, 1 if on_cpu() else folds)

        def by_candidate(leaf: np.ndarray) -> np.ndarray:
            leaf = leaf.reshape(used, folds, *leaf.shape[1:]).swapaxes(1, 2)
            return leaf.reshape(used * index.shape[1], *leaf.shape[2:])[:count]

        return jax.tree.map(by_candidate, results)


def _divided(index: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    return jax.lax.div(index, np.int32(count)), jax.lax.rem(index, np.int32(count))


def _flattened(problem: Problem, data: Data, point: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weighted losses' sum, and that of their sizes."""
    losses = data.weight * problem.losses(ravel_pytree(problem.start)[1](point), data, None)
    return losses.sum(), jnp.abs(losses).sum()


def _penalty(problem: Problem, point: jax.Array) -> jax.Array:
    return problem.penalty(ravel_pytree(problem.start)[1](point))


@jit(small=True)
@exact_matmul
def _problems(given: tuple[Work, jax.Array], indices: jax.Array) -> Problem:
    """An index is of a group of candidates and a fold. What they learn alike is learnt once."""
    (work, candidates), (_, count, seeds) = given, given[0].shape

    def one(index: jax.Array) -> Problem:
        group, fold = _divided(index, count)

        def of_candidate(candidate: jax.Array) -> Problem:
            model, seed = _divided(candidate, seeds)
            return work.models[model].problem(
                work.training(fold), jax.random.split(work.key(seed))[0]
            )

        return jax.vmap(of_candidate)(candidates[group])

    return jax.lax.map(one, indices)


@jit(small=True)
@exact_matmul
def _on_samples(given: tuple[_Shared, jax.Array], indices: jax.Array) -> tuple[Expansion, Any]:
    shared, points = given
    count, size = shared.samples.shape

    def one(index: jax.Array) -> tuple[Expansion, Any]:
        candidate, fold = _divided(index, count)
        problem, point = shared.problem(candidate, fold), points[index]
        rows = by_rows(lambda leaf: take_rows(leaf, shared.samples[fold]), shared.data)
        rows = rows.weighted(jnp.full(size, shared.totals[fold] / size))

        def objective(point: jax.Array) -> tuple[jax.Array, jax.Array]:
            (loss, bulk), penalty = _flattened(problem, rows, point), _penalty(problem, point)
            return loss + penalty, bulk + jnp.abs(penalty)

        def gradient(point: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
            sums, slope = jax.value_and_grad(objective, has_aux=True)(point)
            return slope, (*sums, slope)

        hessian, (value, bulk, slope) = jax.jacfwd(gradient, has_aux=True)(point)
        params = problem.params(ravel_pytree(problem.start)[1](point))
        return Expansion(value, bulk, slope, hessian), params

    return jax.lax.map(one, indices) if on_cpu() else jax.vmap(one)(indices)


@jit(small=True)
@exact_matmul
def _on_all_rows(
    given: tuple[_Shared, jax.Array, jax.Array], indices: jax.Array
) -> tuple[jax.Array, ...]:
    """An index is of a group of candidates and a fold."""
    shared, candidates, points = given

    def one(index: jax.Array) -> tuple[jax.Array, ...]:
        group, fold = _divided(index, len(shared.totals))
        fits = points[group, :, fold], candidates[group]
        weight = jnp.where(shared.folds.trains(fold), shared.data.weight, 0)

        def of_block(block: Block) -> Any:
            rows = by_rows(block.take, shared.data).weighted(block.weigh(weight)).masked()

            def of_fit(point: jax.Array, candidate: jax.Array) -> Any:
                loss = functools.partial(_flattened, shared.problem(candidate, fold), rows)
                return jax.value_and_grad(loss, has_aux=True)(point)

            # A block with no weight has only held-out rows to evaluate, which may overflow.
            counts = rows.weight.any()
            return jax.tree.map(lambda a: jnp.where(counts, a, 0), jax.vmap(of_fit)(*fits))

        def of_prior(point: jax.Array, candidate: jax.Array) -> Any:
            return jax.value_and_grad(_penalty, 1)(shared.problem(candidate, fold), point)

        (loss, size), slope = sum_blocks(of_block, len(weight), _BLOCK, devices.row_shards())
        penalty, pull = jax.vmap(of_prior)(*fits)
        return loss + penalty, size + jnp.abs(penalty), slope + pull

    return jax.lax.map(one, indices)
