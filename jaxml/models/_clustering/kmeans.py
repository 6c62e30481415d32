"""k-means clustering."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxml._core.contracts import Bound, Model, Predictor, Solution
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._input.checks import count
from jaxml._input.domains import NONNEGATIVE
from jaxml._math.arrays import (
    Array,
    loop_map,
    namespace,
    portable,
)
from jaxml._math.logits import one_hot
from jaxml._math.rows import map_blocks
from jaxml._runtime.failures import undefined_unless
from jaxml._runtime.options import hyperparameter
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import frozen, static, take
from jaxml.models._clustering.clusters import Clusters, clustered, given_means
from jaxml.models._estimated import LogitsPredictor, cast
from jaxml.solvers._clustering.lloyd import lloyd
from jaxml.solvers._clustering.seeding import Points, plus_plus

_SCREEN = 1e-4
_IN_CACHE = 2**17


class Centres(NamedTuple):
    """The parameters of k-means.

    Attributes:
        means: Shape `(k, d)`.
        weights: Each cluster's share of the training weight.
    """

    means: Any
    weights: Any

    @portable
    @exact_matmul
    def logits(self, x: Array) -> Array:
        """Minus the squared distance from each row to each centre, shape `(n, k)`."""

        def of_block(take: Callable[[Array], Array]) -> Array:
            rows = take(x)
            return -loop_map(
                lambda mean: namespace(self, x).vecdot(apart := rows - mean[None], apart),
                self.means,
            ).T

        return map_blocks(of_block, len(x), _IN_CACHE // x.shape[1])


@frozen
class Memberships(LogitsPredictor):
    def present(self, raw: Array) -> Array:
        return _nearest(raw)


@portable
def _nearest(logits: Array) -> Array:
    xp = namespace(logits)
    nearest = one_hot(xp.argmax(logits, axis=-1), logits.shape[-1]).astype(logits.dtype)
    return xp.where(xp.isnan(logits), logits, nearest)


@frozen
class KMeans(Clusters):
    """See `kmeans`."""

    tol: Any
    k: int = static()
    restarts: int = static()
    max_steps: int = static()
    start: Any = None

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        data, width = clustered(inputs, self.k), inputs.matrix.shape[1]
        start = None if init is None else given_means(init, self.k, inputs)
        bound = dataclasses.replace(self, start=start, **cast(inputs, self, "tol"))
        return bound, data, Memberships("clusters", tuple(range(self.k)), width)

    @property
    def loss_name(self) -> str:
        return f"squared distance from the nearest of {self.k} centres"

    def losses(self, outputs: Array, data: Data) -> Array:
        return -outputs.max(axis=-1)

    def initial(self, data: Data, key: Array) -> Centres:
        return Centres(self.start, None)

    def estimate(self, data: Data, key: Array) -> Solution:
        xp = namespace(self, data)
        points = Points.of(data, self.k * self.restarts)
        if self.start is None:
            starts, costs = plus_plus(points, self.k, self.restarts, key)
        else:
            starts = ((self.start - points.origin[None]) / points.scale)[None]
            costs = xp.zeros(1, starts.dtype)
        run = take(*lloyd(points, starts, costs, _SCREEN, self.tol, self.max_steps))
        means, weights = run.state
        centres = Centres(points.origin[None] + means * points.scale, weights)
        # Squared distances that underflow would put every row in the first cluster.
        objective = xp.where(points.scale**2 > 0, self.objective(centres, data), np.nan)
        status = run._replace(cost=objective).status(self.tol, xp.any(weights == 0))
        return Solution(centres, status, run.steps, objective, run.history * points.scale**2)

    def follow(self, params: Centres, data: Data) -> tuple[Centres, Array]:
        """A small change leaves each row in its cluster. An empty cluster could be anywhere."""
        data = data.masked()
        members = _nearest(params.logits(jax.lax.stop_gradient(data.x)))
        held, apart = members.T * data.weight[None], data.x - members @ params.means
        mass = held.sum(axis=1)
        shift = held @ apart / jnp.where(mass > 0, mass, 1)[:, None]
        means = params.means + undefined_unless(mass > 0, shift)
        objective = data.weight @ jnp.sum((apart - members @ shift) ** 2, axis=1)
        return Centres(means, mass / mass.sum()), objective


def kmeans(k: int, *, restarts: int = 10, tol: ArrayLike = 1e-7, max_steps: int = 1000) -> Model:
    """k-means. A row's loss is its squared distance from the nearest of `fit.params.means`.

    `jm.classify` gives the cluster, and `jm.predict` the same as one-hot rows. The fit needs a key,
    unless `init=` gives the first centres. An empty cluster moves to the row that is farthest from
    its centre. With fewer distinct rows than `k` it stays empty, and the fit is rank deficient.

    Args:
        k: The number of clusters.
        restarts: How many k-means++ starts to try.
        tol: Stops when moving the centres lowers the objective by less than this fraction.
        max_steps: The limit on the steps of each restart.

    Examples:
        >>> import jaxml as jm
        >>> fit = jm.fit(kmeans(2), [0, 1, 10, 11], init=[0, 1])
        >>> fit.params.means.ravel().tolist()
        [0.5, 10.5]
    """
    sizes = count("k", k), count("restarts", restarts), count("max_steps", max_steps)
    return KMeans(hyperparameter("tol", tol, NONNEGATIVE), *sizes)
