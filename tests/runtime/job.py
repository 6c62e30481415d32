"""Fits on meshes of virtual devices, in one process or as one of several. Prints JSON."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from datasets import simulate

import jaxml as jm
from jaxml import losses, metrics, models, solvers

N = 203
KEY = np.array([0, 7], np.uint32)


def line(rate):
    solver = solvers.descent(optax.sgd(rate), steps=20)
    return models.custom(
        lambda key: jax.random.normal(key, (4,), jnp.float32) / 9,
        jnp.dot,
        losses.squared_error,
        solver=solver,
    )


def results(mesh, own=slice(None)):
    x, y = simulate("logistic", n=N)
    labels, target, weight = np.where(y, "yes", "no"), x[:, 0] + y, 1.0 + np.arange(N) % 3
    folds = jm.kfold(None, N, 3, stratify=y)
    shared = {"mesh": mesh, "weight": weight[own]}
    glm = jm.cross_validate(
        models.logistic,
        x[own],
        labels[own],
        folds,
        grid={"l2": [0.1, 1.0, 9.0]},
        metrics=[metrics.roc_auc],
        keep="predictions",
        **shared,
    )
    own_model = jm.cross_validate(
        line, x[own], target[own], folds, grid={"rate": [1e-4, 1e-3]}, seeds=2, key=KEY, **shared
    )
    found = (
        glm.scores["roc_auc"],
        glm.predictions,
        own_model.scores["loss"],
        jm.fit(models.linear(), x[own], target[own], **shared).params.coef,
    )
    return np.concatenate([np.ravel(array) for array in found]).tolist()


def passes_from_a_sample(mesh):
    x, y = simulate("logistic", n=60_000, d=60)
    cv = jm.cross_validate(
        models.logistic(1.0), x, y, np.arange(len(y)) % 2, mesh=mesh, keep="fits"
    )
    return cv.fits.steps.tolist()


def mesh(size, axis):
    return jax.make_mesh((size,), (axis,), devices=jax.devices()[:size])


if __name__ == "__main__":
    if len(sys.argv) == 1:
        jax.config.update("jax_num_cpu_devices", 8)
        found = [results(mesh(*shape)) for shape in [(2, "fits"), (8, "fits"), (8, "rows")]]
        print(json.dumps([*found, passes_from_a_sample(mesh(3, "rows"))]))
    else:
        address, process = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
        jax.distributed.initialize(
            address,
            2,
            process,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        own = slice(90, None) if process else slice(90)
        print(json.dumps([results(mesh(2, axis), own) for axis in ("fits", "rows")]))
