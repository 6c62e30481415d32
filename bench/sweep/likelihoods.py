"""A user's likelihoods over 10 folds and 10 priors, beside Optax's L-BFGS under `vmap`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxml as jm
from bench.sweep.case import Case

COLUMNS, FOLDS, SCALES = 20, 10, np.geomspace(0.003, 3, 10)


def zero_inflated(z, y):
    poisson = jm.likelihoods.poisson(y, z[0])
    return jax.nn.softplus(z[1]) - jnp.where(y == 0, jnp.logaddexp(z[1], poisson), poisson)


def censored_weibull(z, y):
    arguments = y[0], jnp.exp(z[1]), jnp.exp(z[0])
    beyond = jm.likelihoods.log_survival(jm.likelihoods.weibull, *arguments)
    return -jnp.where(y[1] > 0, jm.likelihoods.weibull(*arguments), beyond)


def student(z, y):
    return -jm.likelihoods.student_t(y, z[0], jnp.exp(z[1]), 4.0)


def simulated(loss, n):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, COLUMNS)) + rng.normal(size=(n, 1)) / 2
    first, second = rng.normal(0, 0.1, (2, COLUMNS)) @ x.T
    if loss is zero_inflated:
        y = rng.poisson(np.exp(first + 0.7)) * (rng.logistic(size=n) > second - 0.8)
    elif loss is student:
        y = first + np.exp(second) * rng.standard_t(4, n)
    else:
        time, end = np.exp(first) * rng.weibull(np.exp(second / 2)), rng.uniform(0.1, 4, n)
        y = np.column_stack([np.minimum(time, end), time < end])
    return loss, np.float32(x), np.float32(y), np.arange(n) % FOLDS


def _start(key=None):
    return jnp.zeros((COLUMNS, 2)), jnp.zeros(2)


def _predict(params, row):
    return row @ params[0] + params[1]


def _log_prior(scale, params):
    return -jnp.sum(params[0] ** 2) / (2 * scale**2)


def as_model(loss, x, y, folds):
    def model(scale):
        return jm.models.custom(_start, _predict, loss, log_prior=partial(_log_prior, scale))

    return jm.cross_validate(model, x, y, folds, grid={"scale": SCALES}).mean["loss"]


def as_family(loss, x, y, folds):
    model = partial(jm.models.glm, jm.families.custom(loss, outputs=2), standardize=False)
    return jm.cross_validate(model, x, y, folds, grid={"l2": SCALES**-2}).mean["loss"]


@partial(jax.jit, static_argnums=0)
def plain_vmap(loss, x, y, folds):
    optimizer = optax.lbfgs()

    def held_out(scale, fold):
        def mean_loss(params, rows):
            return jnp.mean(jax.vmap(loss)(_predict(params, x), y), where=rows)

        def cost(params):
            return mean_loss(params, folds != fold) - _log_prior(scale, params) / (0.9 * len(x))

        def advance(carry):
            params, state, _ = carry
            value, grad = optax.value_and_grad_from_state(cost)(params, state=state)
            step, state = optimizer.update(
                grad, state, params, value=value, grad=grad, value_fn=cost
            )
            return optax.apply_updates(params, step), state, optax.tree.norm(grad, ord=jnp.inf)

        def going(carry):
            return (carry[2] > 2e-4) & (optax.tree.get(carry[1], "count") < 200)

        first = _start(), optimizer.init(_start()), jnp.float32(1)
        return mean_loss(jax.lax.while_loop(going, advance, first)[0], folds == fold)

    by_fold = jax.vmap(held_out, (None, 0))
    return jax.vmap(by_fold, (0, None))(jnp.float32(SCALES), jnp.arange(FOLDS)).mean(axis=1)


def _case(loss, n, way=as_model, target=None):
    return Case(partial(simulated, loss, n), way, plain_vmap, "plain `vmap`", target)


CASES = {
    "own-zero-inflated": _case(zero_inflated, 20_000, target=7),
    "own-zero-inflated-large": _case(zero_inflated, 100_000),
    "own-zero-inflated-small": _case(zero_inflated, 2_000),
    "own-family": _case(zero_inflated, 20_000, as_family),
    "own-weibull": _case(censored_weibull, 20_000),
    "own-student": _case(student, 20_000),
}
