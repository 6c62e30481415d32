"""An "auto" grid and a fold's score depend on the rows that take part, and on no others."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import models, penalties

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
Y = RNG.poisson(np.exp(1 + X[:, 0] / 2))
# The last 20 rows train in no fold, and the last 10 are not tested either.
FORWARD = [(np.arange(30), np.arange(30, 40)), (np.arange(40), np.arange(40, 50))]


def penalised(l2=0.0, l1=None, group=None):
    return models.poisson(l2, l1=l1, penalty=group and penalties.group(group), standardize=False)


@pytest.mark.parametrize("name", ["l2", "l1", "group"])
def test_rows_that_never_train_leave_the_grid_alone(name):
    x, y, grid = np.r_[X[:40], 3 * X[40:]], np.r_[Y[:40], 50 * Y[40:]], {name: "auto"}
    alone = jm.cross_validate(penalised, X[:40], Y[:40], np.arange(40) % 2, grid=grid)
    for cv in (
        jm.cross_validate(penalised, x, y, FORWARD, grid=grid),
        jm.fit(jm.tune(penalised, FORWARD, grid=grid), x, y).cv,
    ):
        assert_allclose(cv.grid[name], alone.grid[name])


def test_a_class_that_never_trains_leaves_the_grid_alone():
    labels = np.arange(60) % 3
    plain = jm.cross_validate(models.softmax, X, labels, FORWARD, grid={"l2": "auto"})
    with pytest.warns(jm.FitWarning, match="absent"):
        more = jm.cross_validate(
            models.softmax, X, np.r_[labels[:-1], 3], FORWARD, grid={"l2": "auto"}
        )
    assert_allclose(more.grid["l2"], plain.grid["l2"])


def test_rows_on_neither_side_leave_a_cox_score_alone():
    time, event = np.random.default_rng(1).exponential(size=60), Y > 1
    whole = jm.cross_validate(models.cox(1.0), X, (time, event), FORWARD)
    cut = jm.cross_validate(models.cox(1.0), X[:40], (time[:40], event[:40]), FORWARD[:1])
    assert_allclose(whole.scores["loss"][0], cut.scores["loss"][0])


@pytest.mark.parametrize("name", ["l2", "l1"])
def test_the_range_reaches_the_optimum_for_large_counts(name):
    y, folds = np.random.default_rng(2).poisson(np.exp(14 + X @ [1, 0.5, -0.3])), np.arange(60) % 3
    auto = jm.cross_validate(models.poisson, X, y, folds, grid={name: "auto"})
    plain = jm.cross_validate(models.poisson(), X, y, folds)
    assert auto.mean["loss"].min() <= 1.005 * plain.mean["loss"]
