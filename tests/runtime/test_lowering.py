"""Every compiled path lowers for accelerators, and pins the precision that its answer needs."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from datasets import simulate

import jaxml as jm
from jaxml import losses, metrics, models, solvers

# No other test has this many rows, so no program traced for a CPU is reused.
N = 37
FOLDS = jm.kfold(None, N, 3)
KEY = np.zeros(2, np.uint32)
ADAM = solvers.descent(optax.adam(0.1), epochs=2, batch_size=8, holdout=0.2, patience=1)
MIXING = np.ones((4, 4), "f4")
PROJECT = jm.preprocessing.Preprocessor(lambda x, w: x.T @ (w[:, None] * x), jnp.dot)


def cv(model, folds=FOLDS, **options):
    return lambda x, y: jm.cross_validate(model, x, y, folds, key=KEY, **options)


def own(solver, **options):
    return models.custom(
        lambda key: jnp.zeros(4), jnp.dot, losses.squared_error, solver=solver, **options
    )


def fit_and_predict(model):
    return lambda x, y: jm.predict(jm.fit(model, x, y, key=KEY), x)


PATHS = {
    "ridge": cv(
        models.linear,
        grid={"l2": [1, 2]},
        metrics=[metrics.r2],
        keep=("fits", "predictions", "train"),
    ),
    "leave one out": cv(models.linear(1), jm.leave_one_out(N)),
    "logistic": cv(models.logistic(1), metrics=[metrics.roc_auc, metrics.f1]),
    "softmax": fit_and_predict(models.softmax(1, classes=2)),
    "lasso": cv(models.linear(l1=1)),
    "sparse poisson": cv(models.poisson(l1=1)),
    "wide": lambda x, y: jm.fit(models.linear(1), x.T, y[:4]),
    "tune": fit_and_predict(jm.tune(models.linear, FOLDS, grid={"l2": [1, 2]})),
    "gradient": jax.grad(lambda x, y: cv(models.linear(1))(x, y).mean["loss"]),
    "newton": cv(own(solvers.newton())),
    "lbfgs": fit_and_predict(own(solvers.lbfgs())),
    "families": cv(models.glm(jm.families.probit(), l2=1)),
    "laplace": lambda x, y: jm.laplace(jm.fit(models.logistic(1), x, y), x, y, robust=True).se,
    "discriminant": cv(models.discriminant(classes=2)),
    "naive bayes": cv(models.naive_bayes(classes=2)),
    "k-means": fit_and_predict(models.kmeans(2)),
    "mixture": cv(models.gaussian_mixture(2)),
    "bootstrap": lambda x, y: jm.bootstrap(jnp.mean, x, key=KEY, repeats=4),
    "cox": lambda x, y: jm.fit(models.cox(1), x, (x[:, 0] ** 2, y)),
    "ordinal": fit_and_predict(models.ordinal(1, classes=2)),
    "quantile": fit_and_predict(models.quantile(0.3)),
    "steps": fit_and_predict(models.linear(1, preprocess=[PROJECT, lambda row: row @ MIXING])),
    "own steps": fit_and_predict(own(solvers.newton(), preprocess=PROJECT)),
    "network": cv(models.mlp(4, task="regression", dropout=0.1, solver=ADAM)),
}
# Stochastic training is noisier than TF32, so it follows JAX's own setting.
UNPINNED = {"network"}


@pytest.mark.parametrize("name", PATHS)
def test_lowers_for_cuda_and_tpu(name, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    x, y = simulate("logistic", n=N)
    exported = jax.export.export(jax.jit(PATHS[name]), platforms=["cuda", "tpu"])(np.float32(x), y)
    products = re.findall(r"stablehlo\.dot_general.*", exported.mlir_module())
    assert exported.platforms == ("cuda", "tpu")
    if name not in UNPINNED:
        assert [line for line in products if "HIGHEST" not in line] == []
