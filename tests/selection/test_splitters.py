"""scikit-learn's splitters as `folds`, and the bits from which folds are drawn."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection as ms
from sklearn.linear_model import Ridge

import jaxml as jm
from jaxml import models
from jaxml.selection._splits import draws
from jaxml.sklearn import Regressor

N = 60
_rng = np.random.default_rng(0)
X = _rng.normal(size=(N, 3))
Y = X @ [1, -1, 0] + 2 * _rng.normal(size=N)
GROUPS = np.array(list("lkjihgfedcba"))[np.arange(N) % 12]
L2 = [0.1, 3.0, 10.0, 30.0]


def ridge(l2):
    return models.linear(l2, standardize=False)


@pytest.mark.parametrize(
    ("splitter", "groups"),
    [
        (ms.RepeatedStratifiedKFold(n_splits=3, n_repeats=2, random_state=0), None),
        (ms.TimeSeriesSplit(3, gap=2), None),
        (ms.PredefinedSplit(np.arange(N) % 3 - 1), None),
        (ms.GroupShuffleSplit(3, random_state=0), GROUPS),
    ],
)
def test_a_splitter_gives_its_own_splits(splitter, groups):
    labels = np.where(Y > 0, "up", "down")
    cv = jm.cross_validate(models.logistic(1.0), X, labels, splitter, groups=groups)
    for ours, theirs in zip(cv.folds, splitter.split(X, labels, groups), strict=True):
        assert list(map(set, ours)) == list(map(set, theirs))


@pytest.mark.parametrize("inner", [ms.KFold(3), ms.TimeSeriesSplit(3), ms.LeaveOneOut()])
def test_an_inner_splitter_splits_the_training_rows(inner):
    search = ms.GridSearchCV(Ridge(), {"alpha": L2}, cv=inner, scoring="neg_mean_squared_error")
    outer = ms.ShuffleSplit(2, test_size=0.7, random_state=0)
    pairs = [tuple(map(np.sort, pair)) for pair in outer.split(X)]
    tuned = jm.tune(ridge, inner, grid={"l2": L2})
    fits = jm.cross_validate(tuned, X, Y, outer, keep="fits").fits
    for fold, (train, _) in enumerate(pairs):
        assert_allclose(
            fits[fold].params.coef, search.fit(X[train], Y[train]).best_estimator_.coef_
        )


def test_a_splitter_sees_the_table():
    class ByYear:
        def split(self, x, y, groups):
            yield np.flatnonzero(x["year"] < 2), np.flatnonzero(x["year"] == 2)

    table = pd.DataFrame({"a": X[:, 0], "year": np.arange(N) % 3})
    cv = jm.cross_validate(ridge(1.0), table, Y, ByYear())
    assert_array_equal(cv.folds.tests(0), table["year"] == 2)


def test_curves_and_estimators_take_a_splitter_or_a_list():
    ids = [row // 20 for row in range(N)]
    forms = ids, ms.KFold(3), list(ms.KFold(3).split(X))
    curves = [jm.learning_curve(ridge(1.0), X, Y, f, key=jax.random.key(0)) for f in forms]
    tuned = [Regressor(ridge, grid={"l2": L2}, folds=f).fit(X, Y).fit_.cv for f in forms]
    for first, *others in (curves, tuned):
        for other in others:
            assert_allclose(other.scores["loss"], first.scores["loss"])


@pytest.mark.parametrize("partitionable", [True, False])
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (2, 40_000)])
def test_draws_are_the_bits_of_jax(shape, partitionable):
    key = jax.random.wrap_key_data(np.array([2**32 - 1, 12345], np.uint32))
    with jax.threefry_partitionable(partitionable):
        wanted = jax.random.bits(jax.random.fold_in(key, 5), shape, "uint32")
        assert_array_equal(draws(key, *shape, 5), wanted)


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_drawing_folds_compiles_nothing(make, compilations):
    key = make(3)
    compilations.clear()
    jm.kfold(key, N, 3, stratify=Y, repeats=2)
    jm.split(key, N, groups=GROUPS)
    jm.learning_curve(jm.tune(ridge, 2, grid={"l2": L2}), X, Y, 3, key=key, sizes=[0.5])
    assert not compilations
