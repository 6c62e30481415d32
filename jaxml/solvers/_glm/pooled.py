"""One design for all folds, and what can be learnt of each fold without a pass over its rows.

A fold's training Gram matrix is the total less that of its held-out rows. The subtraction is exact
enough only when the training rows resemble the whole, which `Fold.resembles` certifies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxml._core.contracts import Solution, Work
from jaxml._data.folds import Blocks
from jaxml._data.rows import first_row
from jaxml._data.scaling import Scaling, differ
from jaxml._runtime.trees import take
from jaxml.solvers._glm.design import (
    Linear,
    Rows,
    centred_targets,
    in_user_units,
    rows_last,
    with_first,
)

_BLOCK = 1024
_FITS_AT_ONCE = 512
_FLOATS_AT_ONCE = 2**24


class Pool:
    """All rows that have weight, as a design of ones, centred columns and then any targets.

    Attributes:
        center: What is taken from the columns.
        whole: The moments of all rows.
    """

    def __init__(self, work: Work, blocks: Blocks, targets: jax.Array | None = None) -> None:
        self.model, self.data, self.folds = work.models[0], work.data, work.folds
        self.blocks, self.targets = blocks, targets
        x, weight = work.data.x, work.data.weight
        # A column is constant in a fold if no training row differs from the reference row.
        self.center, self.reference = (weight / weight.sum()) @ x, first_row(x, weight > 0)[0]
        if not self.model.intercept:
            self.center = self.reference = jnp.zeros_like(self.center)
        self.parts, (n, d), folds = None, x.shape, work.folds
        if folds.k > 1 and len(folds) * d**2 <= _FLOATS_AT_ONCE:
            # The folds of a partition add up to the whole, which saves a pass.
            self.parts = jax.lax.map(self._held_out, jnp.arange(len(folds)))
            moments = jax.tree.map(lambda a: a[: folds.k].sum(0, a.dtype), self.parts)
        else:
            size = min(n, _BLOCK)
            rows = jnp.arange(-(-n // size) * size).reshape(-1, size)
            moments = self._moments(jnp.where(rows < n, rows, -1), 0, len(rows))
        self.moments = moments
        self.whole = Fold.of(self.model, *moments)

    @staticmethod
    def with_targets(work: Work, blocks: Blocks) -> tuple["Pool", jax.Array]:
        """A pool for least squares, and the mean that was taken from its targets."""
        targets, level = centred_targets(work.data, work.models[0])
        return Pool(work, blocks, targets), level

    def rows(self) -> Rows:
        """All rows, with a typical fold's total weight, so that a penalty matters as much."""
        weight = self.data.weight
        share = 1 - self.blocks.sizes.astype(weight.dtype).mean() / len(weight)
        columns = jnp.pad(self.data.x.T - self.center[:, None], [(1, 0), (0, 0)], constant_values=1)
        design = jnp.where(weight[None] > 0, columns, 0)
        y, offset = rows_last(self.data, self.model.family)
        return Rows(design, y, offset, share * weight, self.whole.free)

    def weights(self, layer: jax.Array, members: jax.Array) -> jax.Array:
        """The training weights of some folds of a layer, shape `(members, n)`."""
        trains = self.folds.ids[layer][None] != members[:, None]
        return jnp.where(trains, self.data.weight[None], 0)

    def _design(self, rows: jax.Array) -> jax.Array:
        """Some rows of the design, with zeros in those of weight 0."""
        design = with_first(1, self.data.x[rows] - self.center[None])
        if self.targets is not None:
            design = jnp.hstack([design, self.targets[rows]])
        return jnp.where(self.data.weight[rows][:, None] > 0, design, 0)

    def fold(self, index: jax.Array) -> "Fold":
        """The training rows of one fold."""
        part = self._held_out(index) if self.parts is None else take(self.parts, index)
        return Fold.of(self.model, *jax.tree.map(jnp.subtract, self.moments, part))

    def _held_out(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows, first = self.blocks.rows, self.blocks.first[index]
        return self._moments(rows, first, first - (-self.blocks.sizes[index] // rows.shape[1]))

    def _moments(self, blocks: jax.Array, first: Any, stop: Any) -> tuple[jax.Array, jax.Array]:
        """The Gram matrix of some blocks of rows, and how many differ from the reference."""
        x = self.data.x

        def add(block: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            rows = blocks[block]
            weight = jnp.where(rows >= 0, self.data.weight[rows], 0)
            root = self._design(rows) * jnp.sqrt(weight)[:, None]
            differs = differ(x[rows], self.reference[None]).astype(x.dtype)
            odd = (weight > 0).astype(x.dtype) @ differs
            return sums[0] + root.T @ root, sums[1] + odd.astype(jnp.int32)

        size = 1 + x.shape[1] + (0 if self.targets is None else self.targets.shape[1])
        zeros = jnp.zeros((size, size), x.dtype), jnp.zeros(x.shape[1], jnp.int32)
        return jax.lax.fori_loop(first, stop, add, zeros)


class Fold(NamedTuple):
    """One fold's training rows, in the pool's coordinates.

    Attributes:
        gram: Their Gram matrix.
        free: Which of the intercept and the coefficients are fitted.
        metric: What each squared coefficient adds to the squared norm that is penalised.
    """

    gram: jax.Array
    free: jax.Array
    metric: jax.Array

    @staticmethod
    def of(model: Linear, gram: jax.Array, differing: jax.Array) -> "Fold":
        p = 1 + len(differing)
        metric = jnp.ones(p - 1, gram.dtype)
        if model.standardize:
            mean = model.intercept * gram[0, 1:p] / gram[0, 0]
            metric = jnp.diag(gram)[1:p] / gram[0, 0] - mean**2
        return Fold(gram, with_first(model.intercept, differing > 0), with_first(0, metric))

    def penalty(self, l2: jax.Array) -> jax.Array:
        """The diagonal of the penalty's Hessian."""
        return self.metric * (with_first(0, l2) if l2.ndim else l2)

    def restricted(self, matrix: jax.Array) -> jax.Array:
        """A matrix with the identity in place of the coefficients that are not fitted."""
        both = self.free[:, None] & self.free[None]
        return jnp.where(both, matrix, jnp.eye(len(matrix), dtype=matrix.dtype))

    def resembles(self, pool: Pool, penalty: jax.Array, floor: float) -> jax.Array:
        """Whether no direction has much less curvature here than in the pool, or below `floor`."""
        p = len(self.free)
        own, whole = self.gram[:p, :p], pool.whole.gram[:p, :p]
        margin = own - whole / 50 + jnp.diag(penalty - floor * jnp.diag(whole))
        factor = jax.lax.linalg.cholesky(self.restricted(margin), symmetrize_input=False)
        spread = jnp.diag(self.gram) >= jnp.diag(pool.whole.gram) / 1000
        return jnp.isfinite(factor[-1, -1]) & (spread[:p] | ~self.free).all() & spread[p:].all()

    def solution(self, pool: Pool, theta: jax.Array, steps: jax.Array) -> Solution:
        """A converged fit, from its working coefficients."""
        scaling = Scaling(pool.center, jnp.ones_like(pool.center), self.free[1:])
        params = in_user_units(scaling, theta, pool.model.family.shape)
        return Solution(params, jnp.int32(0), steps, None, rank=self.free.sum(dtype=jnp.int32))


def by_chunks_of_folds(work: Work, solve: Callable[[jax.Array, jax.Array], Any]) -> Any:
    """Calls `solve(layer, folds in that layer)` on few enough folds at once to bound memory.

    Its results lead with `(folds, models)`, and come back leading with `(models, all folds)`.
    """
    layers, k, models = len(work.folds.ids), work.folds.k, work.models.size
    matrix = (work.data.x.shape[1] + 1) ** 2
    most = min(
        min(_FITS_AT_ONCE, _FLOATS_AT_ONCE // matrix) // models, _FLOATS_AT_ONCE // work.folds.n
    )
    chunks = -(-k // max(1, most))
    size = -(-k // chunks)

    def chunk(index: jax.Array) -> Any:
        folds = index % chunks * size + jnp.arange(size, dtype=jnp.int32)
        return solve(index // chunks, jnp.minimum(folds, k - 1))

    def arrange(leaf: jax.Array) -> jax.Array:
        rest = leaf.shape[2:]
        by_layer = leaf.reshape(layers, chunks * size, *rest)[:, :k]
        return by_layer.reshape(layers * k, *rest).swapaxes(0, 1)

    return jax.tree.map(arrange, jax.lax.map(chunk, jnp.arange(layers * chunks, dtype=jnp.int32)))
