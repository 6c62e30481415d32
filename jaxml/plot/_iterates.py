"""Evaluates a function of one or two numbers, and runs an optimiser on it."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxml._core.display import path_name
from jaxml._input import tables
from jaxml._input.checks import callables, require
from jaxml._programs import jit
from jaxml._programs.staging import Staged, stage
from jaxml._runtime.precision import exact_matmul, precision_for, to_device
from jaxml.inference._density import unraveled


class Landscape:
    """A function of a pytree, as one of the vector of that pytree's numbers.

    Attributes:
        names: What the pytree calls each number.
    """

    def __init__(self, fun: Callable[[Any], Any], params: Any, argument: str) -> None:
        callables(fun=fun)
        self.fun, self.argument = fun, argument
        self.keys = list(params) if type(params) is dict else None
        placed, self.structure = jax.tree.flatten_with_path(self._ordered(params))
        self.leaves = [tables.numbers(argument, leaf) for _, leaf in placed]
        size = sum(leaf.size for leaf in self.leaves)
        if size not in (1, 2):
            raise ValueError(
                f"The parameters must be one or two numbers, but {argument} has {size}. Fix the "
                "others inside fun."
            )
        keys = [path_name(path, "") for path, _ in placed]
        named = len(keys) == size and all(key and not key[0].isdigit() for key in keys)
        plain = ["parameter"] if size == 1 else ["first parameter", "second parameter"]
        self.names = keys if named else plain

    def flat(self, params: Any) -> np.ndarray:
        """The numbers of a pytree like the first."""
        leaves = jax.tree.leaves(self._ordered(params))
        point = np.concatenate([[], *(np.ravel(tables.numbers(self.argument, a)) for a in leaves)])
        if len(point) != len(self.names):
            raise ValueError(f"The entries of {self.argument} must all have one shape.")
        return point

    def values(self, points: np.ndarray) -> np.ndarray:
        """The function at each row."""
        with precision_for(self.leaves) as precision:
            points = precision.cast(points)
            function = stage(lambda point: self._value(self._tree(point)), points[0])
            return np.asarray(_each(*to_device((function, points))), float)

    def descend(self, start: Any, optimizer: Any, steps: int) -> np.ndarray:
        """The start and the point after each step, as rows."""
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise ValueError("optimizer must be an Optax optimiser, such as optax.sgd(0.1).")
        optimizer, first = optax.with_extra_args_support(optimizer), self.flat(start)
        require(np.isfinite(first), "start", first, "be finite")

        def step(point: jax.Array, state: Any) -> Any:
            params = self._tree(point)
            value, grad = jax.value_and_grad(self._value)(params)
            change, memory = optimizer.update(
                grad, state, params, value=value, grad=grad, value_fn=self._value
            )
            new = point + jnp.concatenate([jnp.ravel(a) for a in jax.tree.leaves(change)]), memory
            return jax.tree.map(lambda a, like: jnp.asarray(a, like.dtype), new, (point, state))

        with precision_for(self.leaves) as precision:
            first = precision.cast(first)
            init = stage(lambda point: optimizer.init(self._tree(point)), first)
            rest = _run(*to_device((init, stage(step, first, init.shape), first)), steps)
            return np.vstack([first, rest]).astype(float)

    def _ordered(self, params: Any) -> Any:
        """JAX would sort a dict's keys, but the axes follow the order that the user wrote."""
        return params if self.keys is None else OrderedDict((k, params[k]) for k in self.keys)

    def _tree(self, point: jax.Array) -> Any:
        return jax.tree.unflatten(self.structure, unraveled(point, self.leaves))

    def _value(self, params: Any) -> jax.Array:
        value = jnp.asarray(self.fun(params), jax.tree.leaves(params)[0].dtype)
        if value.size != 1:
            raise ValueError(f"fun must return a scalar, but it returned shape {value.shape}.")
        return value.reshape(())


@jit
@exact_matmul
def _each(function: Staged, points: jax.Array) -> jax.Array:
    # One at a time: the function may hold much data, or a factorisation, which must not be batched.
    return jax.lax.map(lambda point: function(point), points)


@jit(static="steps")
@exact_matmul
def _run(init: Staged, step: Staged, first: jax.Array, steps: int) -> jax.Array:
    def advance(carry: Any, _: None) -> Any:
        carry = step(*carry)
        return carry, carry[0]

    return jax.lax.scan(advance, (first, init(first)), length=steps)[1]
