"""Changing a fold's held-out rows does not move its fit."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from datasets import FOLDS, simulate

import jaxml as jm
from jaxml import losses, models, preprocessing, solvers

# Ignores the weights, as a careless step would.
CLIP = preprocessing.Preprocessor(lambda x, weight: jnp.abs(x).max(0), lambda top, row: row / top)
STOPPING = solvers.descent(optax.adam(0.05), epochs=30, batch_size=32, holdout=0.2, patience=3)
MODELS = {
    "scaling": models.linear(l2=5),
    "lasso": models.linear(l1=5),
    "preprocessing": models.custom(
        lambda key: jnp.zeros(4),
        jnp.dot,
        losses.squared_error,
        log_prior=jm.priors.normal(0, 0.1),
        preprocess=[preprocessing.standardize(), CLIP],
    ),
    "early stopping": models.mlp(8, solver=STOPPING),
    "tuning": jm.tune(models.linear, FOLDS, grid={"l2": [0.1, 3.0, 10.0, 30.0, 100.0]}),
}


@pytest.mark.parametrize("name", MODELS)
def test_held_out_rows_do_not_move_the_fit(name):
    x, y = simulate("linear")
    other_x, other_y = x.copy(), y.copy()
    other_x[FOLDS == 0], other_y[FOLDS == 0] = 3 * x[FOLDS == 0] + 1, 2 - y[FOLDS == 0]
    before, after = (
        jm.cross_validate(MODELS[name], *data, FOLDS, keep="fits", key=jax.random.key(0)).fits
        for data in ((x, y), (other_x, other_y))
    )
    chex.assert_trees_all_close(
        *((f[0].params, f[0].preprocessing) for f in (before, after)), rtol=1e-9, atol=1e-12
    )
    assert not np.isclose(before[1].objective, after[1].objective)
