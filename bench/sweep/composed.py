"""Small programs under `jit`, and Optax's descent, beside the same written by hand."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxml as jm
from bench.sweep.case import Case

PENALTIES = np.geomspace(0.01, 10, 5)


def simulated(*shape, folds=5):
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape)
    y = rng.logistic(size=shape[:-1]) < x[..., 0]
    return np.float32(x), np.float32(y), np.arange(shape[-2]) % folds


def _standardized(x, weight):
    centred = x - jnp.average(x, 0, weight)
    return centred / jnp.sqrt(jnp.average(centred**2, 0, weight))


def _with_ones(x):
    return jnp.column_stack([jnp.ones(len(x)), x])


def _newton(design, y, weight, l2):
    """Ten whole steps of logistic regression, with no check. Gives the last Hessian too."""

    def cost(theta):
        losses = optax.sigmoid_binary_cross_entropy(design @ theta, y)
        return weight @ losses + l2 * jnp.sum(theta[1:] ** 2) / 2

    def advance(theta, _):
        return theta - jnp.linalg.solve(jax.hessian(cost)(theta), jax.grad(cost)(theta)), None

    theta = jax.lax.scan(advance, jnp.full(design.shape[1], 1e-6), length=10)[0]
    return theta, jax.hessian(cost)(theta)


@jax.jit
def cross_validation(x, y):
    folds = np.arange(len(x)) % 5
    return jm.cross_validate(jm.models.logistic, x, y, folds, grid={"l2": PENALTIES}).mean["loss"]


@jax.jit
def cross_validation_by_hand(x, y, folds):
    def held_out(l2, weight):
        design = _with_ones(_standardized(x, weight))
        z = design @ _newton(design, y, weight, l2)[0]
        return jnp.average(optax.sigmoid_binary_cross_entropy(z, y), weights=1 - weight)

    weights = jnp.float32(folds != jnp.arange(5)[:, None])
    return jax.vmap(jax.vmap(held_out, (None, 0)), (0, None))(PENALTIES, weights).mean(axis=1)


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, None))
def study(x, y, _):
    return jm.laplace(jm.fit(jm.models.logistic(), x, y), x, y).se.coef


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, None))
def study_by_hand(x, y, _):
    hessian = _newton(_with_ones(x), y, jnp.ones(len(y)), 0)[1]
    return jnp.sqrt(jnp.linalg.inv(hessian).diagonal()[1:])


@jax.jit
@jax.grad
def bilevel(l2, x, y):
    return jm.cross_validate(jm.models.linear(l2), x, y, np.arange(len(x)) % 5).mean["loss"]


@jax.jit
@jax.grad
def bilevel_by_hand(l2, x, y, folds):
    def held_out(weight):
        design = _with_ones(_standardized(x, weight))
        ridge = jnp.diag(l2 * (jnp.arange(design.shape[1]) > 0))
        theta = jnp.linalg.solve((design.T * weight) @ design + ridge, design.T @ (weight * y))
        return jnp.average((design @ theta - y) ** 2, weights=1 - weight) / 2

    return jax.vmap(held_out)(jnp.float32(folds != jnp.arange(5)[:, None])).mean()


def descent(hidden, batch, x, y, folds):
    length = {"epochs": 5, "batch_size": batch} if batch else {"steps": 200}
    solver = jm.solvers.descent(optax.adam(0.01) if hidden else optax.sgd(0.5), **length)
    model = jm.models.mlp(hidden, solver=solver) if hidden else jm.models.logistic(solver=solver)
    return jm.cross_validate(model, x, y > 0, folds, key=jax.random.key(0)).mean["loss"]


@partial(jax.jit, static_argnums=(0, 1))
def descent_by_hand(hidden, batch, x, y, folds):
    optimizer = optax.adam(0.01) if hidden else optax.sgd(0.5)
    keys = jax.random.split(jax.random.key(0), 7)

    def cost(params, x, y, weight):
        *first, coef, level = params
        z = (jax.nn.relu(x @ first[0] + first[1]) if hidden else x) @ coef + level
        return jnp.average(optax.sigmoid_binary_cross_entropy(z, y), weights=weight)

    def held_out(weight):
        rows, params = (_standardized(x, weight), y, weight), [jnp.zeros(x.shape[1]), 0.0]
        if hidden:
            first = jax.random.normal(keys[0], (x.shape[1], hidden)), jnp.zeros(hidden)
            params = [*first, jax.random.normal(keys[1], (hidden,)) / hidden**0.5, 0.0]

        def step(carry, index):
            some = rows if index is None else [part[index] for part in rows]
            change, state = optimizer.update(jax.grad(cost)(carry[0], *some), carry[1])
            return (optax.apply_updates(carry[0], change), state), None

        def epoch(carry, key):
            return jax.lax.scan(step, carry, jax.random.permutation(key, len(y)).reshape(-1, batch))

        start = params, optimizer.init(params)
        end = (
            jax.lax.scan(epoch, start, keys[2:]) if batch else jax.lax.scan(step, start, length=200)
        )
        return cost(end[0][0], *rows[:2], 1 - weight)

    return jax.vmap(held_out)(jnp.float32(folds != jnp.arange(10)[:, None])).mean()


def _descent(*options):
    ways = partial(descent, *options), partial(descent_by_hand, *options)
    return Case(partial(simulated, 10_000, 3, folds=10), *ways, "by hand", 1 / 1.5, 0.01)


CASES = {
    "jit-cross-validation": Case(
        partial(simulated, 100, 5),
        lambda x, y, _: cross_validation(x, y),
        cross_validation_by_hand,
        "by hand",
    ),
    "jit-study": Case(partial(simulated, 1000, 200, 5), study, study_by_hand, "by hand", 1 / 1.5),
    "jit-bilevel": Case(
        partial(simulated, 100, 5),
        lambda x, y, _: bilevel(1.0, x, y),
        partial(bilevel_by_hand, 1.0),
        "by hand",
        1 / 3,
        1e-3,
    ),
    "descent-whole": _descent(None, None),
    "descent-minibatch": _descent(None, 100),
    "descent-network": _descent(32, 100),
}
