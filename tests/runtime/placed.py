"""Fits under each of JAX's ways to place data, on four virtual devices. Prints JSON."""

import contextlib
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from datasets import simulate

import jaxml as jm
from jaxml import losses, models, solvers

X, LABELS = simulate("logistic", n=44)
X, Y, FOLDS = X.astype("f4"), X[:, 0] * 9 + LABELS, np.arange(44) % 2
ADAM = solvers.descent(optax.adam(0.1), epochs=2, batch_size=8)
MODELS = {
    "ridge": (models.linear(1.0), Y),
    "custom": (models.custom(lambda key: jnp.zeros(4), jnp.dot, losses.squared_error), Y),
    "least squares": (models.linear(), Y),
    "logistic": (models.logistic(1.0), LABELS),
    "lasso": (models.logistic(l1=1.0), LABELS),
    "cox": (models.cox(1.0), (Y**2, LABELS)),
    "ordinal": (models.ordinal(1.0), LABELS + (Y > 1)),
    "quantile": (models.quantile(0.3), Y),
    "network": (models.mlp(3, solver=ADAM), Y),
    "discriminant": (models.discriminant(), LABELS),
    "k-means": (models.kmeans(2, restarts=2), None),
    "mixture": (models.gaussian_mixture(2, restarts=2), None),
    "tuned": (jm.tune(models.linear, np.arange(44) // 11, grid={"l2": [0.1, 9.0]}), Y),
}


def results(name, x, mesh=None):
    (model, y), key = MODELS[name], np.zeros(2, np.uint32)
    loss = jm.cross_validate(model, x, y, FOLDS, key=key, mesh=mesh).scores["loss"]
    return loss, jm.predict(jm.fit(model, x, y, key=key, mesh=mesh), x)


def placements():
    """By name: a context, and a function of a model's name to call in it."""
    second, free = jax.devices()[1], contextlib.nullcontext
    data, both = jax.make_mesh((4,), ("data",)), jax.make_mesh((2, 2), ("rows", "fits"))
    thirds = jax.make_mesh((3,), ("rows",), devices=jax.devices()[:3])
    sharded = jax.device_put(X, jax.NamedSharding(data, jax.P("data")))

    def on_second(name, x):
        found, derived = results(name, x), []
        if name == "ridge":
            errors = jm.laplace(jm.fit(MODELS[name][0], x, Y), x, Y)
            derived = [errors.cov, errors.se.coef]
        assert all(array.devices() == {second} for array in (*found, *derived))
        return found

    def jitted(x, mesh=None):
        return lambda name: jax.jit(lambda x: results(name, x, mesh))(x)

    def used_in_place(name):
        return [array + jnp.zeros(()) for array in results(name, jnp.asarray(X))]

    return {
        "plain": (free, lambda name: results(name, jnp.asarray(X))),
        "committed": (free, lambda name: on_second(name, jax.device_put(X, second))),
        "committed, mesh": (free, lambda name: results(name, jax.device_put(X, second), both)),
        "committed, rows": (free, lambda name: results(name, jax.device_put(X, second), thirds)),
        "default_device": (
            lambda: jax.default_device(second),
            lambda n: on_second(n, jnp.array(X)),
        ),
        "sharded": (free, lambda name: results(name, sharded)),
        "set_mesh": (lambda: jax.set_mesh(data), used_in_place),
        "set_mesh, sharded": (lambda: jax.set_mesh(data), lambda name: results(name, sharded)),
        "both axes": (lambda: jax.set_mesh(both), lambda name: results(name, X)),
        "jit, both axes": (free, jitted(X, both)),
        "jit, uneven rows": (free, jitted(X, thirds)),
        "jit, sharded": (free, jitted(sharded)),
        "jit, set_mesh": (lambda: jax.set_mesh(data), jitted(sharded, data)),
    }


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    found = []
    for name, *wanted in (argument.split(":") for argument in sys.argv[1:]):
        found.append([])
        for way, (context, run) in placements().items():
            if not wanted or way in ("plain", *wanted):
                with context():
                    arrays = run(name)
                found[-1].append(np.concatenate([np.ravel(array) for array in arrays]).tolist())
    print(json.dumps(found))
