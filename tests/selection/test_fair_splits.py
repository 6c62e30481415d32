"""Groups stay whole, measurements are binned, and errors do not shrink with more splits."""

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from datasets import FOLDS, N, pairs, simulate
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import RepeatedKFold, ShuffleSplit

import jaxml as jm
from jaxml import models
from jaxml.selection import Folds
from jaxml.selection._leaks import Counted, keep_together

KEY = jax.random.key(0)
X, Y = simulate("linear")
RUNS, GRID = np.arange(N) // 7, {"l2": [1.0, 10.0]}
FORMS = {
    "ids": lambda: FOLDS,
    "pairs": lambda: pairs(FOLDS)[:2],
    "masks": lambda: [(FOLDS != 0, FOLDS == 0)],
    "repeats": lambda: jm.kfold(KEY, N, 4, repeats=2),
    "time series": lambda: jm.time_series_folds(N, 3),
    "leave-one-out": lambda: jm.leave_one_out(N),
    "other groups": lambda: jm.kfold(KEY, N, 4, groups=FOLDS),
}


@pytest.mark.parametrize("form", FORMS)
def test_folds_that_split_a_group_are_refused_everywhere(form):
    folds, whole = FORMS[form](), jm.kfold(KEY, N, 4, groups=RUNS)
    tuned = jm.tune(models.linear, folds, grid=GRID)
    for call in (
        lambda: jm.cross_validate(models.linear(), X, Y, folds, groups=RUNS),
        lambda: jm.validation_curve(models.linear, X, Y, folds, grid=GRID, groups=RUNS),
        lambda: jm.learning_curve(models.linear(), X, Y, folds, key=KEY, sizes=[1], groups=RUNS),
        lambda: jm.fit(tuned, X, Y, groups=RUNS),
        lambda: jm.cross_validate(tuned, X, Y, whole),
        lambda: jm.cross_validate(jm.tune(models.linear, whole, grid=GRID), X, Y, folds),
    ):
        with pytest.raises(ValueError, match="split a group"):
            call()


@pytest.mark.parametrize("masks", [False, True])
def test_the_check_of_groups_equals_a_loop(masks):
    rng, seen = np.random.default_rng(0), set()
    traced = jax.jit(lambda *arrays: keep_together("folds", *arrays))
    for _ in range(200):
        groups, trained = rng.integers(0, 8, 8), rng.random(8) < 0.7
        counted = Counted(trained, trained & (rng.random(8) < 0.7))
        ids = rng.integers(-1, 1 if masks else 3, (2, 8))
        folds = Folds(ids, 1, (ids < 0) & (rng.random((2, 8)) < 0.7)) if masks else Folds(ids, 3)
        split = any(
            set(groups[a[counted.trained[a]]]) & set(groups[b[counted.scored[b]]]) for a, b in folds
        )
        assert traced(folds, groups, counted) != split
        if split:
            with pytest.raises(ValueError, match="split a group"):
                keep_together("folds", folds, groups, counted)
        else:
            assert keep_together("folds", folds, groups, counted)
        seen.add(split)
    assert len(seen) == 2


def test_rows_without_weight_split_no_group_and_traced_folds_give_nan():
    groups = np.where(np.arange(N) == 0, 1, FOLDS)

    def run(weight):
        return jm.cross_validate(models.linear(), X, Y, FOLDS, groups=groups, weight=weight)

    weight, traced = 1.0 * (np.arange(N) > 0), jax.jit(run)
    assert_allclose(traced(weight).mean["loss"], run(weight).mean["loss"], 1e-4)
    assert (traced(weight + 1).status == jm.Status.BAD_INPUT).all()
    assert np.isnan(traced(weight + 1).mean["loss"])


def test_two_kinds_of_group_are_both_kept():
    folds = jm.kfold(None, N, 4, groups=FOLDS)
    cv = jm.cross_validate(models.linear(), X, Y, folds, groups=np.arange(N) % 8)
    assert_array_equal(cv.folds.groups, FOLDS)


@pytest.mark.parametrize("prices", [np.arange(40) * 7, np.arange(40) / 3, np.arange(40) // 2])
@pytest.mark.parametrize("groups", [None, np.arange(40) // 2])
def test_measurements_are_spread_evenly_and_at_random(prices, groups):
    keys, options = jax.random.split(KEY, 100), {"stratify": prices, "groups": groups}
    tests = [jm.split(key, 40, (0.8, 0.2), **options)[1] for key in keys]
    folds = [np.flatnonzero(jm.kfold(key, 40, 5, **options).ids[0] == 0) for key in keys]
    for parts in tests, folds:
        means = [part.mean() for part in parts]
        assert abs(np.mean(means) - 19.5) < 1.5
        assert {len(part) for part in parts} == {8}
        assert len(set(np.concatenate(parts))) == 40
        assert groups is not None or np.std(means) < 2  # Unstratified, it is 3.7.


def test_labels_are_never_binned_and_traced_numbers_are():
    rare = np.arange(12) // 2
    expected = jm.kfold(KEY, 12, 5, stratify=rare.astype(str)).ids
    categorical, arrow = pd.Categorical(rare), pa.array(rare).dictionary_encode()
    tables = pd.Series(categorical), pd.DataFrame({"y": categorical}), pa.chunked_array([arrow])
    for labels in (categorical, *tables):
        assert_array_equal(jm.kfold(KEY, 12, 5, stratify=labels).ids, expected)
    traced = jax.jit(lambda y: jm.kfold(KEY, 12, 3, stratify=y).ids)
    for numbers in Y[:12], 1.0 * (Y[:12] > 0):
        assert_array_equal(traced(numbers), jm.kfold(KEY, 12, 3, stratify=numbers).ids)


def both(folds):
    return [jm.cross_validate(models.linear(l2), X, Y, folds) for l2 in (1, 300)]


def test_copies_of_the_folds_change_no_error():
    once, thrice = both(FOLDS), both(sorted(pairs(FOLDS) * 3, key=lambda pair: pair[1][0]))
    assert_allclose(thrice[0].se["loss"], once[0].se["loss"])
    assert_allclose(jm.compare(*thrice).interval, jm.compare(*once).interval)
    copies = both(pairs(FOLDS)[:1] * 3)
    assert np.isnan(copies[0].se["loss"])
    with pytest.raises(ValueError, match="different rows"):
        jm.compare(*copies)


@pytest.mark.parametrize(
    "splitter",
    [ShuffleSplit(200, test_size=0.25, random_state=0), RepeatedKFold(n_splits=4, n_repeats=50)],
)
def test_many_splits_give_the_error_of_a_mean_of_the_rows(splitter):
    splitter.random_state = 0
    folds = list(splitter.split(X))
    zero = models.linear(intercept=False)
    a, b = (jm.cross_validate(zero, np.zeros(N), Y, folds, offset=s * X[:, 0]) for s in (0, 1))
    assert_allclose(a.effective_folds, 4, 0.03)
    assert_allclose(a.se["loss"], np.std(Y**2 / 2) / N**0.5, 0.15)
    assert jm.compare(a, b).se > np.std(Y**2 / 2 - (Y - X[:, 0]) ** 2 / 2) / N**0.5


def test_a_learning_curve_counts_repeats_as_cross_validation_does():
    folds = jm.kfold(KEY, N, 4, repeats=3)
    curve = jm.learning_curve(models.linear(1), X, Y, folds, key=KEY, sizes=[0.5, 1.0])
    assert_allclose(curve.se["loss"], curve.scores["loss"].std(axis=1) / 3**0.5)
