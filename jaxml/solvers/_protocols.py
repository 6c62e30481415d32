"""Gives every Optax optimiser one interface, whatever its documentation asks of a training loop.

An optimiser is a pair of closures, so its parts are known only by the types in its state. They are
found at any depth of `chain`, `partition`, `inject_hyperparams` and the other wrappers.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from optax import contrib

from jaxml._programs.jaxprs import ignore_stop_gradient, rewriting
from jaxml._runtime.trees import is_plain, select
from jaxml.solvers._privacy import with_row_gradients

Transformation: TypeAlias = optax.GradientTransformationExtraArgs


class Protocol(NamedTuple):
    """What one part of an optimiser asks of the loop.

    Attributes:
        name: Its name in Optax.
        adapt: Makes an optimiser with this part take a gradient, `value`, `grad` and `value_fn`.
        evaluation: From its state and the parameters that are stepped, those to predict with.
        periodic: Whether the evaluation parameters move only every few steps.
        barred: The fields of other parts' states in which it has no meaning.
    """

    name: str
    adapt: Callable[[Transformation], Transformation] | None = None
    evaluation: Callable[[Any, Any], Any] | None = None
    periodic: bool = False
    barred: tuple[str, ...] = ()


def _whole(part: Any, params: Any) -> Any:
    """`params`, overwritten by the part of them that `masked` or `flatten` shows an optimiser."""
    if getattr(part, "shape", None) == (optax.tree.size(params),):
        return ravel_pytree(params)[1](part)

    def fill(new: Any, old: Any) -> Any:
        if isinstance(new, optax.MaskedNode):
            return old
        if new.shape != getattr(old, "shape", None):
            raise ValueError("A wrapper hides which of the parameters it works on.")
        return new

    return jax.tree.map(fill, part, params, is_leaf=lambda node: isinstance(node, optax.MaskedNode))


def _with_grad_fn(optimizer: Transformation) -> Transformation:
    def update(grads: Any, state: Any, params: Any, *, value_fn: Any, **_: Any) -> Any:
        grad_fn = jax.grad(lambda params, _: value_fn(params))
        return optimizer.update(grads, state, params, grad_fn=grad_fn)

    return Transformation(optimizer.init, update)


def _with_obj_fn(optimizer: Transformation) -> Transformation:
    def update(grads: Any, state: Any, params: Any, **extra: Any) -> Any:
        return optimizer.update(grads, state, params, obj_fn=extra["value_fn"], **extra)

    return Transformation(optimizer.init, update)


class _SlowState(NamedTuple):
    slow: Any
    inner_state: Any


def _with_slow_params(optimizer: Transformation) -> Transformation:
    def update(grads: Any, state: _SlowState, params: Any, **extra: Any) -> Any:
        both = optax.LookaheadParams(fast=params, slow=state.slow)
        change, inner = optimizer.update(grads, state.inner_state, both, **extra)
        return change.fast, _SlowState(optax.apply_updates(state.slow, change.slow), inner)

    return Transformation(lambda params: _SlowState(params, optimizer.init(params)), update)


def _without_measurements(optimizer: Transformation) -> Transformation:
    """A monitor's state gains entries in its first step, which a compiled loop cannot carry."""

    def is_monitor(node: Any) -> bool:
        return isinstance(node, optax.MonitorState)

    def forget(node: Any) -> Any:
        return node._replace(measurements={}) if is_monitor(node) else node

    def update(grads: Any, state: Any, params: Any, **extra: Any) -> Any:
        change, state = optimizer.update(grads, state, params, **extra)
        return change, jax.tree.map(forget, state, is_leaf=is_monitor)

    return Transformation(optimizer.init, update)


def _without_stop_gradient(optimizer: Transformation) -> Transformation:
    """L-BFGS hides the length of its first step from differentiation, which would then be wrong."""

    def update(*args: Any, **extra: Any) -> Any:
        return rewriting(lambda: optimizer.update(*args, **extra), ignore_stop_gradient)()

    return Transformation(optimizer.init, update)


def _unperturbed(state: contrib.SAMState, params: Any) -> Any:
    """Between its own steps, transparent SAM leaves the parameters at an adversarial point."""
    if state.cache is None:
        return params
    return select(state.steps_since_sync == 0, params, _whole(state.cache, params))


def _averaged(state: contrib.ScheduleFreeState, params: Any) -> Any:
    """`schedule_free_eval_params`, arranged to leave alone what a mask hides."""
    ratio = (1 - state.b1) / state.b1
    return jax.tree.map(lambda y, z: y + ratio * (y - z), params, _whole(state.z, params))


# Adapters wrap one another, and evaluations follow one another, in this order.
PROTOCOLS: dict[type, Protocol] = {
    optax.MonitorState: Protocol("monitor", _without_measurements),
    optax.MultiStepsState: Protocol("MultiSteps", periodic=True),
    optax.ApplyEvery: Protocol("apply_every", periodic=True),
    contrib.MechanicState: Protocol("mechanize"),
    contrib.SAMState: Protocol(
        "sam",
        _with_grad_fn,
        _unperturbed,
        periodic=True,
        barred=("adv_state", "opt_state", "base_optimizer_state"),
    ),
    contrib.SophiaState: Protocol("sophia", _with_obj_fn),
    contrib.HutchinsonState: Protocol("hutchinson_estimator_diag_hessian", _with_obj_fn),
    contrib.ScheduleFreeState: Protocol(
        "schedule_free",
        evaluation=_averaged,
        barred=("adv_state", "fast_state", "base_optimizer_state"),
    ),
    optax.LookaheadState: Protocol("lookahead", _with_slow_params, periodic=True),
    _SlowState: Protocol("lookahead", evaluation=lambda state, params: state.slow),
    contrib.DifferentiallyPrivateAggregateState: Protocol(
        "dpsgd (differentially_private_aggregate)",
        with_row_gradients,
        barred=("adv_state", "opt_state", "inner_opt_state"),
    ),
    optax.ScaleByLBFGSState: Protocol("lbfgs", _without_stop_gradient),
}


def _parts(state: Any) -> list[Any]:
    """The states within a state that have a protocol, in the order of `PROTOCOLS`."""
    parts = []
    for outer in jax.tree.leaves(state, is_leaf=lambda node: type(node) in PROTOCOLS):
        if type(outer) not in PROTOCOLS:
            continue
        parts.append(outer)
        for field, value in outer._asdict().items():
            for inner in _parts(value):
                if field in PROTOCOLS[type(inner)].barred:
                    names = (PROTOCOLS[type(part)].name for part in (inner, outer))
                    raise ValueError("{} has no meaning inside {}.".format(*names))
                parts.append(inner)
    return sorted(parts, key=lambda part: list(PROTOCOLS).index(type(part)))


@contextlib.contextmanager
def _without_lookahead_warning() -> Iterator[None]:
    """Lookahead logs that it was started from its fast parameters alone, which it allows."""

    def keep(record: logging.LogRecord) -> bool:
        return record.module != "lookahead"

    logging.getLogger("absl").addFilter(keep)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(keep)


class _ValueFn(NamedTuple):
    """A cost of the list of arrays, as a function of the parameters that an optimiser holds."""

    cost: Any
    params: Any

    def __call__(self, params: Any) -> jax.Array:
        return self.cost(jax.tree.leaves(_whole(params, self.params)))


class Optimizer:
    """An Optax optimiser while it is traced. `init` finds its protocols, and so comes first."""

    def __init__(self, given: Any) -> None:
        # MultiSteps passes extra arguments on, but its type does not say so.
        forwards = isinstance(getattr(given.update, "__self__", None), optax.MultiSteps)
        given = Transformation(given.init, given.update) if forwards else given
        self.given = self.adapted = optax.with_extra_args_support(given)
        self.protocols: list[Protocol] = []

    def init(self, params: Any) -> Any:
        """The first state."""
        with self._refusing(), _without_lookahead_warning():
            state, self.adapted = self.given.init(params), self.given
            self.protocols = [PROTOCOLS[type(part)] for part in _parts(state)]
            for adapt in dict.fromkeys(p.adapt for p in self.protocols if p.adapt):
                self.adapted = adapt(self.adapted)
            if self.adapted.init is not self.given.init:
                state = self.adapted.init(params)
                self.protocols = [PROTOCOLS[type(part)] for part in _parts(state)]
        return state

    def step(self, params: Any, state: Any, value: Any, grad: Any, cost: Any, factor: Any) -> Any:
        """The next parameters and state, given the `cost` of the leaves, its value and gradient.

        The update is multiplied by `factor`, unless that is None.
        """
        with self._refusing():
            change, new = self.adapted.update(
                grad, state, params, value=value, grad=grad, value_fn=_ValueFn(cost, params)
            )
            if (jax.tree.structure(new),) != (jax.tree.structure(state),):
                raise ValueError("Its state changes in structure from step to step.")
            change = jax.tree.map(lambda a, like: jnp.reshape(a, like.shape), change, params)
            change = change if factor is None else optax.tree.scale(factor, change)
            return optax.apply_updates(params, change), new

    def evaluation(self, params: Any, state: Any) -> Any:
        """The parameters to predict with, which need not be those where gradients are taken."""
        with self._refusing():
            for part in _parts(state):
                if evaluation := PROTOCOLS[type(part)].evaluation:
                    params = evaluation(part, params)
        return params

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, AttributeError) as error:
            names = " and ".join(dict.fromkeys(protocol.name for protocol in self.protocols))
            raise ValueError(
                f"optimizer{names and f', which holds {names},'} cannot run as it is put together. "
                "Use fewer wrappers or another order, and give inject_hyperparams the integer "
                f"options as static_args. The cause: {error}"
            ) from error


def is_random(state: Any) -> bool:
    """Whether an optimiser's state holds a random key."""
    return any(map(_is_key, jax.tree.leaves(state, is_leaf=_is_hutchinson)))


def reseeded(state: Any, salt: jax.Array) -> Any:
    """A state with a number folded into its random keys. With 0 they stay as they are."""

    def fold(node: Any) -> Any:
        if not _is_key(node):
            return node
        return select(salt == 0, node, jax.tree.map(lambda k: jax.random.fold_in(k, salt), node))

    return jax.tree.map(fold, state, is_leaf=_is_hutchinson)


def _is_hutchinson(node: Any) -> bool:
    return isinstance(node, contrib.HutchinsonState)


def _is_key(node: Any) -> bool:
    """Hutchinson's estimator keeps its key as raw integers."""
    return _is_hutchinson(node) or (getattr(node, "shape", None) == () and not is_plain(node))
