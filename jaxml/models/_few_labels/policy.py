"""A policy that learns from the rewards of an environment."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxml._core.contracts import Model, Solver
from jaxml._input.checks import callables, count, one_of
from jaxml._input.domains import NONNEGATIVE, PROBABILITY
from jaxml._runtime.options import hyperparameter
from jaxml.models._custom.coupled import random_task
from jaxml.reinforcement import discounted_returns, policy_gradient_loss, rollout


@dataclasses.dataclass(frozen=True, eq=False)
class _Playing:
    """The policy's logits in a state or, given a key, its loss over some episodes from there."""

    policy: Any
    step: Any
    horizon: int
    episodes: int
    discount: Any
    entropy: Any
    baseline: bool

    def __call__(self, params: Any, start: Any, key: jax.Array | None) -> jax.Array:
        if key is None:
            return self.policy(params, start)

        def play(key: jax.Array) -> Any:
            return rollout(lambda s: self.policy(params, s), self.step, start, key, self.horizon)

        played = jax.vmap(play, out_axes=1)(jax.random.split(key, self.episodes))
        dtype, active = played.rewards.dtype, played.active
        discount, entropy = self.discount.astype(dtype), self.entropy.astype(dtype)
        returns = discounted_returns(played.rewards, discount, played.done)
        baseline = jnp.zeros_like(returns)
        if self.baseline:
            others = active.sum(axis=1, keepdims=True, dtype=dtype) - 1
            baseline = (returns.sum(axis=1, keepdims=True) - returns) / jnp.maximum(others, 1)
        steps = policy_gradient_loss(
            played.logits, played.actions, returns, baseline=baseline, entropy=entropy
        )
        decay = discount ** jnp.arange(self.horizon, dtype=dtype)
        surrogate = jnp.sum(jnp.where(active, decay[:, None] * steps, 0)) / self.episodes
        # The surrogate's value means nothing, so the loss takes only its gradient.
        return surrogate - jax.lax.stop_gradient(surrogate) - returns[0].mean()


def policy_gradient(
    init: Callable[[jax.Array], Any],
    policy: Callable[[Any, Any], jax.Array],
    step: Callable[[Any, jax.Array, jax.Array], tuple[Any, Any, Any]],
    *,
    horizon: int,
    solver: Solver,
    discount: ArrayLike = 1.0,
    entropy: ArrayLike = 0.0,
    episodes: int = 8,
    baseline: bool = True,
    log_prior: Callable[[Any], Any] | None = None,
) -> Model:
    """REINFORCE. The rows of `x` are first states, and a row's loss is minus the return from it.

    `jm.predict` gives the logits of the actions in each state, and `jm.classify` the best action.

    Args:
        init: `init(key)` gives the first parameters.
        policy: `policy(params, state)` gives one logit per action.
        step: The environment: `step(state, action, key)` gives `(next_state, reward, done)`.
        horizon: The most steps in an episode.
        solver: From `solvers.descent`.
        discount: What a reward is worth for each step that it is delayed.
        entropy: The weight of a bonus for random actions. It steers the gradient, and is left out
            of the loss that is reported.
        episodes: How many to play from each first state at each step of the solver.
        baseline: Measures a return against the mean of those other episodes at the same time
            step, which lowers the gradient's variance and adds no bias.
        log_prior: `log_prior(params)` is taken from the weighted sum of the losses.

    Examples:
        >>> import jaxml as jm, optax
        >>> bandit = policy_gradient(
        ...     lambda key: jnp.zeros(3),
        ...     lambda logits, state: logits,
        ...     lambda state, action, key: (state, action == 2, True),
        ...     horizon=1,
        ...     solver=jm.solvers.descent(optax.sgd(1.0), steps=20),
        ... )
        >>> jm.classify(jm.fit(bandit, [0], key=jax.random.key(0)), [0]).tolist()
        [2]
    """
    callables(policy=policy, step=step)
    one_of("baseline", baseline, (True, False))
    sizes = count("horizon", horizon), count("episodes", episodes)
    discount = hyperparameter("discount", discount, PROBABILITY)
    entropy = hyperparameter("entropy", entropy, NONNEGATIVE)
    return random_task(
        init,
        _Playing(policy, step, *sizes, discount, entropy, baseline),
        lambda values, y, mask: values,
        lambda state, key: (step(state, jnp.zeros((), int), key), discount, horizon),
        kind="logits",
        solver=solver,
        log_prior=log_prior,
    )
