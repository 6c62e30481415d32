"""The objective as one step of `descent` sees it."""

import jax
import jax.numpy as jnp

from jaxml._core.contracts import Problem
from jaxml._data.rows import Data
from jaxml._math.rows import by_rows
from jaxml._runtime.trees import frozen, static
from jaxml.solvers._privacy import GradientParts


@frozen
class Cost:
    """The objective over the total weight, as estimated from `rows`.

    Attributes:
        share: The fraction of the training rows that `rows` are, or None for all.
        coupled: Whether a row's loss depends on the other rows.
    """

    problem: Problem
    rows: Data
    share: jax.Array | None
    total: jax.Array
    key: jax.Array
    coupled: bool = static(default=False)

    def __call__(self, theta: list[jax.Array]) -> jax.Array:
        return self.with_state(theta)[0]

    def with_state(self, theta: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        """The cost, and the model's state once it has seen the rows."""
        losses, state = self.problem.step(theta, self.rows, self.key)
        value = jnp.sum(self.rows.weight * losses) + self.problem.penalty(theta)
        return value / (self.total * self.problem.unit), state

    def by_row(self, theta: list[jax.Array]) -> GradientParts:
        """The gradient, in its parts."""
        if self.coupled:
            raise ValueError("It needs one gradient per row, but this model's loss couples rows.")
        problem, share = self.problem, 1 if self.share is None else self.share

        def loss(theta: list[jax.Array], row: jax.Array, key: jax.Array) -> jax.Array:
            alone = by_rows(lambda leaf: leaf[row][None], self.rows)
            return problem.losses(theta, alone, key)[0] / problem.unit

        keys = jax.random.split(self.key, len(self.rows.weight))
        rows = jax.vmap(jax.grad(loss), (None, 0, 0))(theta, jnp.arange(len(keys)), keys)
        prior = jax.grad(lambda theta: problem.penalty(theta) / (self.total * problem.unit))(theta)
        return GradientParts(rows, self.rows.weight * share, self.total * share, prior)
