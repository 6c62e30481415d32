"""An Optax optimiser as a pytree of traced functions, so that a fresh one compiles nothing."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.user_losses import returned_scalar
from jaxml._input.checks import is_traced
from jaxml._programs.draws import with_verbatim_draws
from jaxml._programs.staging import Staged, stage
from jaxml._runtime.keys import abstract_key
from jaxml._runtime.trees import frozen, is_float, is_plain, static
from jaxml.solvers._protocols import Optimizer, is_random, reseeded


class State(NamedTuple):
    """The parameters at which gradients are taken, and the leaves of the optimiser's state."""

    theta: list[jax.Array]
    optimizer: list[jax.Array]


@frozen
class Stepper:
    """A traced optimiser.

    Attributes:
        init: From `theta` to the leaves of the first state.
        update: From a `State`, the cost's value and gradient, the cost, and the schedule's time, to
            the next `State`.
        reseed: For an optimiser that draws, from its state's leaves and a key to other leaves.
        evaluate: From a `State` to the parameters to predict with, unless those are its `theta`.
        periodic: Whether these move only every few steps.
        layout: The path and the shape of each leaf of the optimiser's state.
    """

    init: Staged
    update: Staged
    reseed: Staged | None
    evaluate: Staged | None
    periodic: bool = static()
    layout: tuple[str, ...] = static()

    @property
    def random(self) -> bool:
        """Whether the optimiser draws random numbers."""
        return self.reseed is not None

    def first(self, theta: list[jax.Array], key: jax.Array) -> State:
        """The first state. A key of zeros leaves the optimiser the draws of its own key."""
        leaves = self.init(theta)
        return State(theta, leaves if self.reseed is None else self.reseed(leaves, key))

    def evaluation(self, state: State) -> list[jax.Array]:
        """The parameters to predict with."""
        return state.theta if self.evaluate is None else self.evaluate(state)

    @staticmethod
    def raw(leaves: list[jax.Array]) -> list[jax.Array]:
        """The leaves of the optimiser's state, with integers in place of random keys."""
        return [leaf if is_plain(leaf) else jax.random.key_data(leaf) for leaf in leaves]

    def restored(self, raw: list[jax.Array], theta: list[jax.Array]) -> list[jax.Array]:
        """Undoes `raw`. What `inject_hyperparams` holds is this optimiser's own."""

        def restore(path: str, old: jax.Array, new: jax.Array) -> jax.Array:
            if not is_plain(new):
                return jax.random.wrap_key_data(old, impl=jax.random.key_impl(new))
            return jnp.asarray(new if ".hyperparams[" in path else old, new.dtype)

        return list(map(restore, self.layout, raw, self.init(theta)))

    def moved_to(self, state: State, theta: list[jax.Array]) -> State:
        """With other parameters, which any copy of them in the optimiser's state follows."""

        def follow(leaf: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
            return leaf + jnp.where(jnp.isfinite(new), new - old, 0) if is_float(leaf) else leaf

        firsts = self.init(state.theta), self.init(theta)
        return State(theta, list(map(follow, state.optimizer, *firsts)))


def staged_optimizer(
    given: Any,
    schedule: Callable[[Any], Any] | None,
    structure: Callable[[Any], Any],
    theta: list[Any],
    cost: Any,
    time: Any,
) -> Stepper:
    """Traces an Optax optimiser, whose updates a `schedule` may scale.

    `structure` turns the list `theta` into the pytree that the optimiser should see. The last three
    arguments are shapes: of the parameters, a scalar function of them and the schedule's argument.
    """
    optimizer, layouts = Optimizer(given), []

    def init(theta: list[jax.Array]) -> list[jax.Array]:
        leaves, layout = jax.tree.flatten(optimizer.init(structure(theta)))
        layouts.append(layout)
        return [jnp.asarray(leaf) for leaf in leaves]

    def tree(leaves: list[jax.Array]) -> Any:
        return jax.tree.unflatten(layouts[0], leaves)

    def update(state: State, value: Any, slope: list[jax.Array], cost: Any, time: Any) -> State:
        params, grad = structure(state.theta), structure(slope)
        factor = schedule and returned_scalar("schedule", schedule(time), value.dtype)
        new = optimizer.step(params, tree(state.optimizer), value, grad, cost, factor)
        return jax.tree.map(_carried, State(*map(jax.tree.leaves, new)), state)

    def reseed(leaves: list[jax.Array], key: jax.Array) -> list[jax.Array]:
        high, low = jax.random.key_data(key)
        return jax.tree.leaves(reseeded(tree(leaves), high ^ low))

    def evaluate(state: State) -> list[jax.Array]:
        params = optimizer.evaluation(structure(state.theta), tree(state.optimizer))
        return jax.tree.map(_carried, jax.tree.leaves(params), state.theta)

    value = jax.ShapeDtypeStruct((), theta[0].dtype)
    start = stage(init, theta)
    state = State(theta, start.shape)
    if schedule is not None and (apart := [p.name for p in optimizer.protocols if p.evaluation]):
        raise ValueError(
            f"schedule cannot scale the updates of {apart[0]}, which also move the parameters "
            "between its own sequences. Give a schedule to that optimiser's learning rate."
        )
    draws = is_random(tree(state.optimizer))
    # Its key is its own, so its noise is that of a loop written by hand.
    take_step = with_verbatim_draws(update) if draws else update
    step = stage(take_step, state, value, theta, cost, time)
    if (grown := step.shape) != state:
        # A sum may start as the number 0, but a compiled loop carries arrays of one type.
        start = stage(lambda theta: list(map(_grown, init(theta), grown.optimizer)), theta)
        state, step = grown, stage(take_step, grown, value, theta, cost, time)
    protocols, paths = optimizer.protocols, jax.tree.leaves_with_path(tree(state.optimizer))
    return Stepper(
        _with_raw_keys(start, theta),
        step,
        stage(reseed, state.optimizer, abstract_key()) if draws else None,
        stage(evaluate, state) if any(protocol.evaluation for protocol in protocols) else None,
        any(protocol.periodic for protocol in protocols),
        tuple(f"{jax.tree_util.keystr(path)} {leaf.shape}" for path, leaf in paths),
    )


def _carried(new: Any, old: jax.Array) -> jax.Array:
    """A new array in the type of the old one, unless that would drop its fraction."""
    return new if is_float(new) and not is_float(old) else jnp.asarray(new, old.dtype)


def _grown(leaf: jax.Array, like: Any) -> jax.Array:
    return jnp.broadcast_to(jnp.asarray(leaf, like.dtype), like.shape)


def _with_raw_keys(function: Staged, *args: Any) -> Staged:
    """The same function, holding integers in place of random keys, which NumPy cannot stack."""
    keys = {i: c for i, c in enumerate(function.consts) if not (is_plain(c) or is_traced(c))}
    if not keys:
        return function
    raw: Any = {i: np.asarray(jax.random.key_data(key)) for i, key in keys.items()}

    def wrapping(*args: Any) -> Any:
        consts = list(function.consts)
        for i, key in keys.items():
            consts[i] = jax.random.wrap_key_data(raw[i], impl=jax.random.key_impl(key))
        return dataclasses.replace(function, consts=consts)(*args)

    return stage(wrapping, *args)
