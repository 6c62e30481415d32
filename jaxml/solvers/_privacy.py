"""DP-SGD on weighted rows, with Optax's own clipping and noise.

`differentially_private_aggregate` takes one gradient per row and divides by the length of that
axis. Here rows have weights, which are 0 for padding and held-out rows, so the step must be

    (sum(weight * clipped gradient) + noise) / sum(weight) + the prior's gradient.

The aggregate is sealed in a chain with what follows it, and so are its clipping norm and its noise
level. But it rebuilds the pytree that it is given, and `_PerRow` takes that moment to read its
result and to put another in its place.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

Arrays = list[jax.Array]


class GradientParts(NamedTuple):
    """The parts of a batch's gradient, which is `weight @ rows / total + prior`."""

    rows: Arrays
    weight: jax.Array
    total: jax.Array
    prior: Arrays


@jax.tree_util.register_pytree_node_class
class _PerRow:
    """Gradients that lead with the rows. Rebuilt from other arrays, it is `rebuild` of those."""

    def __init__(self, grads: Arrays, rebuild: Callable[[Arrays], Any]) -> None:
        self.grads, self.rebuild = grads, rebuild

    def tree_flatten(self) -> tuple[Arrays, Any]:
        return self.grads, self.rebuild

    @classmethod
    def tree_unflatten(cls, rebuild: Any, arrays: Any) -> Any:
        return rebuild(list(arrays))


def with_row_gradients(
    optimizer: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """Adapts an optimiser that begins with `differentially_private_aggregate`."""

    def update(grads: Any, state: Any, params: Any, **extra: Any) -> Any:
        theta, structure = jax.tree.flatten(params)
        kind = optax.contrib.DifferentiallyPrivateAggregateState
        nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
        alone = sum(isinstance(node, kind) for node in nodes) == 1

        def run(rows: Arrays, replacement: Any) -> tuple[Arrays, Any]:
            """The aggregate of `rows`, and the update had the aggregate been `replacement`."""
            seen = []

            def rebuild(arrays: Arrays) -> Any:
                if not alone or list(map(jnp.shape, arrays)) != list(map(jnp.shape, theta)):
                    raise ValueError("The aggregate must come first, once, for all parameters.")
                seen.append(arrays)
                return replacement

            result = optimizer.update(_PerRow(rows, rebuild), state, params, **extra)
            return seen[0], result

        cost = extra["value_fn"].cost
        if not hasattr(cost, "by_row"):
            raise ValueError("It needs one gradient per row, and there are no rows.")
        rows, weight, total, prior = cost.by_row(theta)
        # Opposite rows cancel, and leave the noise. Zeros would too, but their norm has no slope.
        opposite = [jnp.stack([jnp.ones_like(a), -jnp.ones_like(a)]) for a in theta]
        noise = [2 * half for half in run(opposite, grads)[0]]
        noisy = jax.vmap(lambda row: run([a[None] for a in row], grads)[0])(rows)
        private = [
            (jnp.tensordot(weight, each - z[None], 1) + z) / total + slope
            for each, z, slope in zip(noisy, noise, prior, strict=True)
        ]
        return run(opposite, jax.tree.unflatten(structure, private))[1]

    return optax.GradientTransformationExtraArgs(optimizer.init, update)
