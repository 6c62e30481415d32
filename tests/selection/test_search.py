"""Lists of candidates, and tuning by gradient."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.model_selection import ParameterSampler

import jaxml as jm
from jaxml import models, preprocessing

KEY = jax.random.key(0)
N, D = 80, 30
FOLDS = np.arange(N) % 4


def sparse_problem(n, seed, signal=3):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, D))
    return x, x[:, :3] @ [1, -1, 0.7] * signal + 2 * rng.normal(size=n)


X, Y = sparse_problem(N, 0)


def ridge(l2=2.0, intercept=True):
    return models.linear(l2, intercept=intercept, standardize=False)


def held_out(**options):
    fits = ((Ridge(**options).fit(X[k != FOLDS], Y[k != FOLDS]), k == FOLDS) for k in range(4))
    return np.mean([np.mean((fit.predict(X[rows]) - Y[rows]) ** 2) / 2 for fit, rows in fits])


def test_a_sampler_is_a_list_of_candidates():
    space = {"l2": stats.loguniform(0.1, 100), "intercept": [True, False]}
    sampler = ParameterSampler(space, 7, random_state=0)
    cv = jm.cross_validate(ridge, X, Y, FOLDS, grid=sampler, keep="fits")
    expected = [held_out(alpha=c["l2"], fit_intercept=c["intercept"]) for c in sampler]
    assert_allclose(cv.mean["loss"], expected)
    assert cv.best == list(sampler)[np.argmin(expected)]
    assert cv.fits.shape == (7, 4) and cv.to_frame()["l2"].tolist() == [c["l2"] for c in sampler]
    assert jm.fit(jm.tune(ridge, FOLDS, grid=iter(sampler)), X, Y).hyper == cv.best
    assert jm.compare(cv, jm.cross_validate(ridge(), X, Y, FOLDS)).to_frame().shape[0] == 7
    path = jm.coefficient_path(ridge, X, Y, grid=[{"l2": 1}, {"l2": 9}])
    assert_allclose(path.coef[1], Ridge(9).fit(X, Y).coef_)


def test_a_candidate_may_leave_a_keyword_out():
    cv = jm.cross_validate(ridge, X, Y, FOLDS, grid=[{"l2": 1e4}, {"intercept": False}, {}])
    expected = held_out(alpha=1e4), held_out(alpha=2, fit_intercept=False), held_out(alpha=2)
    assert_allclose(cv.mean["loss"], expected)
    assert cv.best == [{"intercept": False}, {}][np.argmin(expected[1:])] and "default" in str(cv)


def test_listed_values_may_be_traced():
    def losses(l2):
        cv = jm.cross_validate(ridge, X, Y, FOLDS, grid=[{"l2": l2}, {"l2": 1e3 * l2}])
        return cv.mean["loss"], cv.best

    found, best = jax.jit(losses)(3.0)
    assert_allclose(found, [held_out(alpha=3), held_out(alpha=3e3)], 1e-4)
    assert best == {"l2": 3}


@pytest.mark.parametrize("grid", [[], [1, 2], "l2", [{"l2": 1}, 2], 3, itertools.repeat({"l2": 1})])
def test_other_lists_are_refused(grid):
    with pytest.raises(ValueError, match=r"list candidates|the limit is"):
        jm.cross_validate(ridge, X, Y, FOLDS, grid=grid)


TUNED = jm.tune(ridge, FOLDS, start={"l2": np.ones(D)})


def fresh_errors(seed, signal):
    """That of the tuned fit, and that of the single penalty which is best for the fresh rows."""
    (x, y), (new_x, new_y) = sparse_problem(N, seed, signal), sparse_problem(4000, 99, signal)
    singles = [Ridge(l2).fit(x, y).predict(new_x) for l2 in np.logspace(-2, 5, 29)]
    errors = np.mean((np.array([jm.predict(jm.fit(TUNED, x, y), new_x), *singles]) - new_y) ** 2, 1)
    return errors[0], errors[1:].min()


def test_a_penalty_per_column_beats_the_best_single_one():
    ratios = [np.divide(*fresh_errors(seed, 3)) for seed in range(4)]
    assert max(ratios) < 1 and np.mean(ratios) < 0.9


def test_it_does_not_fit_the_noise_of_the_folds():
    assert np.mean([np.divide(*fresh_errors(seed, 0)) for seed in range(4)]) < 1.04


def test_the_fit_is_that_of_the_values_that_it_reports():
    fit = jm.fit(TUNED, X, Y)
    l2 = fit.hyper["l2"]
    assert np.median(l2[3:]) > 10 * l2[:3].max()
    assert_allclose(
        fit.params.coef, Ridge(1).fit(X / np.sqrt(l2), Y).coef_ / np.sqrt(l2), atol=1e-8
    )
    assert fit.cv.mean["loss"].shape == (51,) and "l2=" in str(fit)
    assert_allclose(fit.cv.mean["loss"][0], held_out(alpha=1))


def test_it_nests_and_never_sees_the_outer_fold():
    outer, changed = np.arange(N) // 4 % 2, Y.copy()
    changed[outer == 0] += 100 * X[outer == 0, 7]
    one, other = (jm.cross_validate(TUNED, X, y, outer, keep="fits").fits for y in (Y, changed))
    assert one.hyper["l2"].shape == (2, D)
    assert_allclose(one.hyper["l2"][0], other.hyper["l2"][0], 1e-9)
    assert not np.allclose(one.hyper["l2"][1], other.hyper["l2"][1])


def test_a_table_with_gaps_and_categories():
    table = pd.DataFrame(
        {"signal": X[:, 0], "noise": X[:, 9], "kind": np.where(X[:, 1] > 0, "a", "b")}
    )
    table.loc[::9, "signal"] = np.nan

    def model(l2):
        return models.linear(l2, preprocess=preprocessing.impute())

    fit = jm.fit(jm.tune(model, 3, start={"l2": [300, 300, 300]}, steps=20), table, Y, key=KEY)
    assert fit.hyper["l2"][[0, 2]].max() < 30
    assert_allclose(jm.predict(fit, table), jm.predict(jm.fit(model(**fit.hyper), table, Y), table))


@pytest.mark.parametrize(
    ("folds", "options", "message"),
    [
        (FOLDS, {"start": {"l2": 0.0}}, "be positive"),
        (FOLDS, {"start": [1.0]}, "must map keywords"),
        (FOLDS, {"start": {"l2": 1.0}, "grid": {"l2": [1]}}, "takes no grid"),
        (FOLDS % 2, {"start": {"l2": 1.0}}, "3 to 50 folds"),
    ],
)
def test_bad_starts_are_named(folds, options, message):
    with pytest.raises(ValueError, match=message):
        jm.fit(jm.tune(ridge, folds, **options), X, Y)


def test_a_list_of_grids_is_not_taken_for_candidates():
    with pytest.raises(ValueError, match="ParameterGrid"):
        jm.cross_validate(ridge, X[:, :3], Y, FOLDS, grid=[{"l2": [0.1, 1, 10]}])


def test_a_descent_that_is_stuck_says_so():
    def kinked(l2):
        return ridge(1 + (abs(l2 - 1) ** 2) ** 0.5)

    with pytest.warns(jm.FitWarning, match="beyond step 0"):
        jm.fit(jm.tune(kinked, FOLDS, start={"l2": 1.0}, steps=2), X[:, :2], Y)
