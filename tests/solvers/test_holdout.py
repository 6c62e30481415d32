"""The rows that early stopping sets aside."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import jaxml as jm
from jaxml import losses, models, solvers

N, SEEDS = 40, 12
ROWS = np.arange(N)
CODES = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 3], [28, 8, 3, 1]))
RARE = (CODES == 1).astype(float)


def own_rows(loss, shape=(), holdout=0.25):
    """Each row has parameters of its own, which move only if it is trained on."""
    solver = solvers.descent(optax.sgd(1.0), steps=1, holdout=holdout)
    return models.custom(
        lambda key: jnp.zeros((N, *shape)), lambda params, row: params[row], loss, solver=solver
    )


def set_aside(model, y, **options):
    """Which rows did not move, for each seed."""
    fits = [jm.fit(model, ROWS, y, key=jax.random.key(seed), **options) for seed in range(SEEDS)]
    return np.array([~fit.params.reshape(N, -1).any(axis=1) for fit in fits])


@pytest.mark.parametrize(
    ("loss", "shape", "y", "classes"),
    [
        (losses.cross_entropy, (4,), CODES, CODES),
        (losses.cross_entropy, (4,), np.eye(4)[CODES], CODES),
        (losses.binary_cross_entropy, (), RARE, RARE),
        (lambda z, y: jax.nn.logsumexp(z) - z[y], (4,), CODES, CODES),
        (optax.hinge_loss, (), 2 * RARE - 1, RARE),
    ],
    ids=["positions", "one-hot", "binary", "own loss", "hinge"],
)
def test_each_class_gives_its_share(loss, shape, y, classes):
    aside = set_aside(own_rows(loss, shape), y)
    members = classes[:, None] == np.unique(classes)
    taken, sizes = aside.astype(int) @ members, members.sum(axis=0)
    assert_array_equal(aside.sum(axis=1), 10)
    assert np.all(abs(taken - sizes / 4) < 1)
    assert np.all(taken < sizes)
    assert len(np.unique(aside, axis=0)) == SEEDS


@pytest.mark.parametrize("seed", range(4))
def test_every_class_keeps_a_row_and_groups_stay_whole(seed):
    rng = np.random.default_rng(seed)
    groups, weight = rng.permutation(ROWS // 4), (rng.random(N) > 0.2) | (CODES == 3)
    aside = set_aside(
        own_rows(losses.cross_entropy, (4,), 0.9), CODES, groups=groups, weight=weight
    )
    for rows in aside:
        assert set(CODES[~rows]) == set(CODES[weight])
        assert not set(groups[rows & weight]) & set(groups[~rows])
        assert (rows & weight).any()


def test_the_labels_of_rows_without_weight_are_not_read():
    model, weight = own_rows(losses.cross_entropy, (4,)), (ROWS % 3 > 0) | (CODES == 3)
    other = np.where(weight, CODES, 3 - CODES)
    assert_array_equal(
        set_aside(model, CODES, weight=weight), set_aside(model, other, weight=weight)
    )


def test_measurements_are_drawn_at_random():
    model = own_rows(optax.huber_loss)
    assert_array_equal(set_aside(model, ROWS + 1.5), set_aside(model, CODES - 0.5))


def test_a_fit_with_no_row_to_spare_fails():
    model = own_rows(losses.cross_entropy, (4,), 0.9)
    with pytest.warns(jm.FitWarning, match="bad input"):
        assert not jm.fit(model, ROWS, CODES, groups=CODES, key=jax.random.key(0)).usable
