"""Episodes, discounted returns and the policy-gradient loss, for discrete actions.

Time is the first axis of every array. An environment is a pure function,
`step(state, action, key) -> (next_state, reward, done)`, where the state is any pytree of arrays.
`models.policy_gradient` puts these parts together for `jm.fit`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxml import losses
from jaxml._input import domains
from jaxml._input.arguments import matched
from jaxml._input.checks import count, same_shape
from jaxml._input.domains import aligned, as_array, floats, nan_unless, shape_of

__all__ = ["Episode", "discounted_returns", "policy_gradient_loss", "rollout"]


class Episode(NamedTuple):
    """What happened at each of `horizon` steps.

    Attributes:
        states: The state in which the action was chosen.
        logits: The policy's output there.
        actions: The action that was drawn.
        rewards: The reward that followed, and 0 after the end.
        done: Whether the episode has ended, with this step or before it.
        active: Whether the step is part of the episode. The others repeat its last state.
    """

    states: Any
    logits: jax.Array
    actions: jax.Array
    rewards: jax.Array
    done: jax.Array
    active: jax.Array


def rollout(
    policy: Callable[[Any], jax.Array],
    step: Callable[[Any, jax.Array, jax.Array], tuple[Any, Any, Any]],
    start: Any,
    key: jax.Array,
    horizon: int,
) -> Episode:
    """Plays one episode. Gradients reach the logits, and never pass through the environment.

    Args:
        policy: `policy(state)` gives the logits of the actions. `-inf` forbids one.
        step: The environment.
        start: The first state.
        key: A random key. Map over keys with `jax.vmap` for several episodes.
        horizon: The most steps to take.

    Examples:
        >>> walk = lambda state, action, key: (state + 1, 1.0, state == 1)
        >>> rollout(lambda state: jnp.zeros(2), walk, 0, jax.random.key(0), 3).rewards.tolist()
        [1.0, 1.0, 0.0]
    """

    def kept(done: jax.Array, old: jax.Array, new: Any) -> jax.Array:
        whole = not jnp.issubdtype(old.dtype, jnp.inexact)
        if jnp.shape(new) != old.shape or (whole and jnp.result_type(new).kind == "f"):
            raise ValueError(
                f"step must return a state like the first, but it turns {old.dtype}{old.shape} "
                f"into {jnp.result_type(new)}{jnp.shape(new)}."
            )
        return jnp.where(done, old, jax.lax.stop_gradient(jnp.asarray(new, old.dtype)))

    def advance(carry: tuple[Any, jax.Array], key: jax.Array) -> tuple[Any, Episode]:
        (state, over), (action_key, step_key) = carry, jax.random.split(key)
        (logits,) = floats(policy(state))
        if logits.ndim != 1 or len(logits) < 2:
            raise ValueError(f"policy must return one logit per action, not shape {logits.shape}.")
        action = jax.random.categorical(action_key, logits)
        result = step(state, action, step_key)
        triple = isinstance(result, tuple | list) and len(result) == 3
        if not triple or jnp.shape(result[1]) or jnp.shape(result[2]):
            raise ValueError(
                "step must return (next_state, reward, done), the last two as scalars."
            )
        reward = jax.lax.stop_gradient(jnp.where(over, 0, jnp.asarray(result[1], logits.dtype)))
        done = over | jnp.asarray(result[2], bool)
        following = jax.tree.map(lambda old, new: kept(done, old, new), state, result[0])
        return (following, done), Episode(state, logits, action, reward, done, ~over)

    keys = jax.random.split(key, count("horizon", horizon))
    return jax.lax.scan(advance, (jax.tree.map(jnp.asarray, start), jnp.bool_(False)), keys)[1]


@matched
def discounted_returns(
    rewards: ArrayLike,
    discount: ArrayLike = 1.0,
    done: ArrayLike | None = None,
    *,
    bootstrap: ArrayLike = 0.0,
) -> jax.Array:
    """`G[t] = rewards[t] + discount * G[t + 1]`, where nothing carries over the end of an episode.

    Args:
        rewards: Shape `(steps, ...)`.
        discount: A scalar between 0 and 1.
        done: The same shape as `rewards`: true where a step is the last of its episode.
        bootstrap: The value of the state after the last step, a scalar or shape `(...)`.

    Returns:
        The return from each step, in the shape of `rewards`.

    Examples:
        >>> discounted_returns([1, 2, 4], 0.5, done=[False, True, False]).tolist()
        [2.0, 2.0, 4.0]
    """
    shape = shape_of(rewards)
    if not shape or shape_of(discount) or shape_of(bootstrap) not in ((), shape[1:]):
        raise ValueError(
            f"rewards has shape {shape}, discount {shape_of(discount)} and bootstrap "
            f"{shape_of(bootstrap)}; they must be (steps, ...), a scalar, and a scalar or (...)."
        )
    ends = jnp.zeros(shape, bool) if done is None else as_array(done)
    same_shape(rewards=as_array(rewards), done=ends)
    checks = (
        domains.PROBABILITY("discount", discount),
        domains.FINITE("bootstrap", bootstrap),
        domains.all_along(domains.FINITE("rewards", rewards) & domains.FLAG("done", ends), 0),
    )
    rewards, discount, last = floats(rewards, discount, bootstrap)

    def back(later: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        total = now[0] + jnp.where(now[1], 0, discount * later)
        return total, total

    steps = rewards, jnp.asarray(ends != 0)
    returns = jax.lax.scan(back, jnp.broadcast_to(last, shape[1:]), steps, reverse=True)[1]
    return nan_unless(returns, *checks)


@matched
def policy_gradient_loss(
    logits: ArrayLike,
    actions: ArrayLike,
    returns: ArrayLike,
    *,
    baseline: ArrayLike = 0.0,
    entropy: ArrayLike = 0.0,
) -> jax.Array:
    """`-(returns - baseline) * log(p[action]) - entropy * H(p)`, where `p = softmax(logits)`.

    The returns and the baseline are constants to differentiation. Summed over an episode with
    weights `discount**t`, its gradient estimates that of minus the expected return, without bias.

    Args:
        logits: Shape `(..., actions)`.
        actions: The actions taken, shape `(...)`.
        returns: From `discounted_returns`, shape `(...)`.
        baseline: A scalar or shape `(...)`. It must not depend on the action that was taken.
        entropy: The weight of the bonus for keeping the policy random.

    Returns:
        One value per step, shape `(...)`.

    Examples:
        >>> jax.grad(policy_gradient_loss)(jnp.zeros(2), 0, 3.0, baseline=1.0).tolist()
        [-1.0, 1.0]
    """
    shapes = shape_of(logits), shape_of(actions), shape_of(returns), shape_of(baseline)
    if not shapes[0][:-1] == shapes[1] == shapes[2] or shapes[3] not in ((), shapes[2]):
        raise ValueError(
            "logits, actions, returns and baseline have shapes {}, {}, {} and {}; they must be "
            "(..., actions), (...), (...), and a scalar or (...).".format(*shapes)
        )
    checks = (
        domains.labels_below((shapes[0] or (0,))[-1])("actions", actions),
        domains.FINITE("returns", returns),
        domains.FINITE("baseline", baseline),
        domains.NONNEGATIVE("entropy", entropy),
    )
    returns, baseline, entropy = aligned(returns=returns, baseline=baseline, entropy=entropy)
    advantage = jax.lax.stop_gradient(returns - baseline)
    loss = advantage * losses.cross_entropy(logits, actions) - entropy * losses.entropy(logits)
    return nan_unless(loss, *checks)
