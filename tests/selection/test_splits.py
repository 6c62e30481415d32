import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import KFold, TimeSeriesSplit

import jaxml as jm


def test_unshuffled_folds_equal_scikit_learns():
    for ours, theirs in zip(jm.kfold(None, 23, 5), KFold(5).split(np.arange(23)), strict=True):
        assert_array_equal(np.concatenate(ours), np.concatenate(theirs))


@pytest.mark.parametrize("seed", range(8))
def test_stratified_repeats_are_even_partitions(seed):
    rng = np.random.default_rng(seed)
    k, labels = int(rng.integers(2, 9)), rng.choice(list("abc"), 53, p=[0.7, 0.2, 0.1])
    folds = jm.kfold(jax.random.key(seed), 53, k, stratify=labels, repeats=2)
    tests = [test for _, test in folds.indices()]
    for repeat in tests[:k], tests[k:]:
        assert sorted(np.concatenate(repeat)) == list(range(53))
        for members in [np.ones(53), *(labels == label for label in "abc")]:
            assert np.ptp([members[test].sum() for test in repeat]) <= 1
    assert not np.array_equal(tests[0], tests[k])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("stratified", [False, True])
def test_groups_stay_together(seed, stratified):
    groups = np.random.default_rng(seed).integers(0, 40, 400)
    rare = groups < 8
    folds = jm.kfold(
        jax.random.key(seed),
        400,
        4,
        groups=groups.astype(str),
        stratify=rare if stratified else None,
    )
    for train, test in folds:
        assert not set(groups[train]) & set(groups[test])
        assert 80 <= len(test) <= 120
        assert not stratified or 0.1 < rare[test].mean() < 0.3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jm.kfold(None, 4, 3, groups=[0, 0, 1, 1]), "2 groups, too few to fill 3 folds"),
        (lambda: jm.kfold(None, 4, 5), "only 4 rows"),
        (lambda: jm.kfold(None, 4, 2, repeats=2), "repeats would be the same"),
        (lambda: jm.kfold(0, 4, 2), "key must be one key"),
        (lambda: jm.kfold(None, 4, 2, stratify=[0, 1]), "stratify has 2 rows"),
        (lambda: jm.kfold(None, 3, 2, groups=[0, np.nan, 1]), "groups .* row 1"),
    ],
)
def test_bad_splits(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_time_series_folds_equal_scikit_learns():
    expected = TimeSeriesSplit(4, gap=2).split(np.arange(23))
    for ours, theirs in zip(jm.time_series_folds(23, 4, gap=2), expected, strict=True):
        assert [part.tolist() for part in ours] == [part.tolist() for part in theirs]


@pytest.mark.parametrize("seed", range(4))
def test_split_honours_fractions_classes_and_groups(seed):
    key, rare, groups = jax.random.key(seed), np.arange(200) < 20, np.arange(200) // 4
    parts = jm.split(key, 200, (0.7, 0.2, 0.1), stratify=rare)
    assert [(len(part), rare[part].sum()) for part in parts] == [(140, 14), (40, 4), (20, 2)]
    parts = jm.split(key, 200, (0.7, 0.2, 0.1), groups=groups)
    assert [len(set(groups[part])) for part in parts] == [35, 10, 5]
    assert sorted(np.concatenate(parts)) == list(range(200))
