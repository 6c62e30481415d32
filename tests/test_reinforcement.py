"""Returns and policy gradients, against dynamic programming on a small decision process."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxml as jm
from jaxml import models, reinforcement, solvers

KEY, STATES, HORIZON, DISCOUNT = jax.random.key(0), 4, 12, 0.8
# Action 0 takes a prize and ends the episode. Action 1 earns a little and tries to move on.
REWARD = np.array([[4.0, 0.5], [3.2, 0.5], [3.4, 0.5], [4.5, 0.5]])
MOVES = 0.8 * np.roll(np.eye(STATES), 1, axis=1) + 0.2 * np.eye(STATES)


def step(state, action, key):
    following = (state + jax.random.bernoulli(key, 0.8)) % STATES
    return following, jnp.asarray(REWARD)[state, action], action == 0


def action_values(values):
    return REWARD + DISCOUNT * np.c_[np.zeros(STATES), MOVES @ values]


def expected_return(logits):
    values = np.zeros(STATES)
    for _ in range(HORIZON):
        values = np.sum(special.softmax(logits, axis=1) * action_values(values), axis=1)
    return values.mean()


def agent(logits, solver, **options):
    options |= {"horizon": HORIZON, "discount": DISCOUNT, "solver": solver}
    return models.policy_gradient(lambda key: logits, lambda table, s: table[s], step, **options)


def test_the_estimate_matches_the_exact_gradient_and_the_baseline_narrows_it():
    logits = np.random.default_rng(0).normal(size=(STATES, 2))
    nudges = 1e-5 * np.eye(logits.size).reshape(-1, *logits.shape)
    exact = [(expected_return(logits + h) - expected_return(logits - h)) / 2e-5 for h in nudges]
    starts, spreads = np.arange(201) % STATES, []
    folds, options = [(np.arange(200), [200])], {"seeds": 16, "key": KEY, "keep": "fits"}
    for baseline in True, False:
        # One step at rate 1 moves the parameters by the estimate itself.
        model = agent(logits, solvers.descent(optax.sgd(1.0), steps=1), baseline=baseline)
        fits = jm.cross_validate(model, starts, None, folds, **options).fits
        estimates = fits.params.reshape(16, -1) - logits.ravel()
        error = stats.sem(estimates)
        assert np.all(np.abs(estimates.mean(axis=0) - exact) < 4 * error)
        assert error.max() < 0.1 * np.abs(exact).max()
        assert_allclose(-fits.history.mean(), expected_return(logits), 5e-3)
        spreads.append(np.linalg.norm(error))
    assert spreads[0] < spreads[1] / 2


def test_training_reaches_the_policy_of_value_iteration():
    values = np.zeros(STATES)
    for _ in range(200):
        values = action_values(values).max(axis=1)
    best = action_values(values).argmax(axis=1)
    assert 0 < best.sum() < STATES

    def make(entropy):
        solver = solvers.descent(optax.adam(0.1), steps=300)
        return agent(np.zeros((STATES, 2)), solver, entropy=entropy)

    starts, folds = np.arange(16) % STATES, np.arange(16) // 8
    options = {"grid": {"entropy": [0.0, 5.0]}, "key": KEY, "keep": "fits"}
    cv = jm.cross_validate(make, starts, None, folds, **options)
    assert cv.best == {"entropy": 0.0}
    assert_array_equal(jm.classify(cv.fits[0, 0], np.arange(STATES)), best)
    assert_allclose(expected_return(cv.fits[0, 0].params), values.mean(), 2e-3)
    assert_allclose(special.softmax(cv.fits[1, 0].params, axis=1), 0.5, atol=0.1)


def test_returns_equal_their_definition():
    rng = np.random.default_rng(0)
    rewards, done, last = rng.normal(size=(9, 5)), rng.random((9, 5)) < 0.2, rng.normal(size=5)
    found = np.asarray(reinforcement.discounted_returns(rewards, 0.9, done, bootstrap=last))
    for t, column in np.ndindex(9, 5):
        ahead = np.r_[rewards[t:, column], last[column]]
        ahead = ahead[: np.argmax(np.r_[done[t:, column], True]) + 1]
        assert_allclose(found[t, column], ahead @ 0.9 ** np.arange(len(ahead)), atol=1e-6)


def test_the_loss_and_its_constants():
    logits = np.array([0.5, -np.inf, 1.0])
    p = special.softmax(logits)

    def loss(logits, returns, baseline):
        return reinforcement.policy_gradient_loss(
            logits, 2, returns, baseline=baseline, entropy=0.1
        )

    value, slopes = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(logits, 3.0, 1.0)
    assert_allclose(value, -2 * np.log(p[2]) - 0.1 * stats.entropy(p), 1e-6)
    bonus = special.xlogy(p, p) + p * stats.entropy(p)
    assert_allclose(slopes[0], 2 * (p - [0, 0, 1]) + 0.1 * bonus, 1e-5)
    assert slopes[1:] == (0, 0)


def test_nothing_happens_after_an_episode_ends():
    def falling(height, action, key):
        return height - 1, jnp.log(height), height == 1

    episode = reinforcement.rollout(lambda height: jnp.zeros(2), falling, 2.0, KEY, 4)
    assert_allclose(episode.rewards, [np.log(2), 0, 0, 0])
    assert episode.states.tolist() == [2, 1, 1, 1]
    assert episode.active.tolist() == [True, True, False, False]


def play(step):
    return reinforcement.rollout(lambda state: jnp.zeros(2), step, 0, KEY, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: reinforcement.discounted_returns([1, 2], 1.5), "discount must be between"),
        (lambda: reinforcement.discounted_returns([1, 2], 1, [True]), "done has shape"),
        (lambda: reinforcement.policy_gradient_loss([0, 0], 2, 1), "actions must be"),
        (lambda: reinforcement.policy_gradient_loss([[0, 0]], [1], [[1]]), "have shapes"),
        (lambda: play(lambda s, a, key: (s, 1.0)), "must return .next_state, reward, done"),
        (lambda: play(lambda s, a, key: (s + 0.5, 1.0, False)), "a state like the first"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
