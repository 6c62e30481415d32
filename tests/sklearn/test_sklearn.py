"""The estimators follow scikit-learn's conventions, and give its numbers."""

import warnings

import numpy as np
import optax
import pandas as pd
import pytest
import sklearn
from datasets import credit, simulate
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LassoCV, LogisticRegression, LogisticRegressionCV, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxml as jm
from jaxml import models, preprocessing
from jaxml.sklearn import Classifier, Regressor

X, Y = simulate("linear")
_, CLASSES = simulate("softmax")


@pytest.mark.parametrize(
    "estimator",
    [
        Classifier(models.softmax),
        Classifier(models.softmax, l2=1.0),
        Classifier(models.logistic, l2=1.0),
        Regressor(models.linear),
        Regressor(models.poisson, l2=1.0),
    ],
    ids=["softmax", "penalised", "logistic", "linear", "poisson"],
)
def test_scikit_learns_own_checks(estimator):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = check_estimator(estimator, on_fail=None)
    assert len(results) > 50
    assert not {a["check_name"]: a["exception"] for a in results if a["status"] == "failed"}


@pytest.mark.parametrize("make", [models.logistic, models.softmax])
def test_two_classes_have_one_row_of_coefficients(make):
    y, weight = np.where(Y > 0, "b", "a"), 1 + np.arange(len(Y)) % 3
    ours = Classifier(make, l2=1.0 + (make is models.softmax), standardize=False).fit(X, y, weight)
    theirs = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y, weight)
    for name in "coef_", "intercept_":
        assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-6, strict=True)
    for name in "decision_function", "predict_proba":
        assert_allclose(getattr(ours, name)(X), getattr(theirs, name)(X), 1e-6)


def test_a_grid_replaces_the_estimators_that_cross_validate(compilations):
    strengths = np.logspace(-2, 3, 6)
    ours = Classifier(models.softmax, grid={"l2": strengths}, standardize=False).fit(X, CLASSES)
    options = {"scoring": "neg_log_loss", "use_legacy_attributes": False, "l1_ratios": [0]}
    theirs = LogisticRegressionCV(Cs=1 / strengths, solver="newton-cg", tol=1e-10, **options)
    assert_allclose(ours.coef_, theirs.fit(X, CLASSES).coef_, 1e-5)
    assert ours.best_params_["l2"] == strengths[theirs.scores_.mean(axis=(0, 1)).argmax()]
    ours = Regressor(models.linear, grid={"l1": strengths}, standardize=False).fit(X, Y)
    theirs = LassoCV(alphas=strengths / 96, tol=1e-12).fit(X, Y)
    assert_allclose(2 * ours.fit_.cv.scores["loss"][::-1], theirs.mse_path_, 1e-7)
    assert not compilations


def test_every_keyword_is_a_parameter():
    estimator = Regressor(models.linear, standardize=False)
    assert (
        estimator.get_params()["l2"] == 0
        and repr(clone(estimator)) == "Regressor(linear, standardize=False)"
    )
    search = GridSearchCV(make_pipeline(StandardScaler(), estimator), {"regressor__l2": [3, 900]})
    theirs = make_pipeline(StandardScaler(), Ridge(3)).fit(X, Y)
    assert_allclose(search.fit(X, Y).predict(X), theirs.predict(X))
    other = clone(clone(Regressor(models.linear)).set_params(model=models.quantile, quantile=0.9))
    assert np.mean(other.fit(X, Y).predict(X) > Y) > 0.85
    nested = Regressor(models.linear, preprocess=StandardScaler())
    assert not nested.set_params(preprocess__with_std=False).preprocess.with_std
    with pytest.raises(ValueError, match="Invalid parameter 'alpha'"):
        estimator.set_params(alpha=1)


def test_a_raw_table_in_other_processes_and_in_permutations():
    x, y = credit(300)
    estimator = Classifier(models.logistic, l2=5.0, preprocess=preprocessing.impute())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jm.FitWarning)
        scores = [
            cross_val_score(estimator, x, y, cv=2, n_jobs=n, scoring="roc_auc") for n in (1, 2)
        ]
    assert_allclose(*scores)
    assert_array_equal(estimator.fit(x, y).feature_names_in_, x.columns)
    found = permutation_importance(estimator, x, y, n_repeats=1, random_state=0)
    assert found.importances_mean.max() > 0.01


def test_metadata_is_routed():
    groups, weight = np.arange(len(Y)) // 10, 1 + np.arange(len(Y)) % 3
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = Regressor(models.linear, grid={"l2": [1.0, 9.0]}, folds=3)
        estimator.set_fit_request(sample_weight=True, groups=True).set_score_request(
            sample_weight=False
        )
        params = {"groups": groups, "sample_weight": weight}
        found = cross_validate(
            estimator, X, Y, cv=GroupKFold(2), params=params, return_estimator=True
        )
    inner = found["estimator"][0].fit_.cv
    assert inner.weight.sum() > 100 and np.ptp(inner.folds.ids.reshape(-1, 10), axis=1).max() == 0


def test_ordered_levels_come_in_sorted_order():
    levels = pd.Series(pd.cut(Y, 3, labels=["low", "mid", "high"]))
    estimator = Classifier(models.ordinal).fit(X, levels)
    assert estimator.classes_.tolist() == ["high", "low", "mid"]
    expected = jm.predict(jm.fit(models.ordinal(), X, levels), X)
    assert_allclose(estimator.predict_proba(X), expected[:, [2, 0, 1]])
    assert Regressor(models.cox).fit(X, y := np.c_[np.exp(Y), Y < 2]).score(X, y) > 0.7


def test_a_network_follows_its_random_state():
    solver = jm.solvers.descent(optax.adam(0.1), steps=5)
    a, b, c = (
        Regressor(models.mlp, hidden=3, solver=solver, random_state=seed).fit(X, CLASSES)
        for seed in (0, 0, 1)
    )
    assert (a.predict(X) == b.predict(X)).all() and (a.predict(X) != c.predict(X)).any()
    assert not hasattr(a, "coef_")


def test_the_wrong_kind_of_model_is_named():
    with pytest.raises(ValueError, match=r"Use jaxml\.sklearn\.Regressor"):
        Classifier(models.linear).fit(X, CLASSES)
    with pytest.raises(ValueError, match="without the call"):
        Regressor(models.linear(), l2=1.0).fit(X, Y)


def test_coefficients_follow_classes_whatever_their_order():
    y = pd.Series(pd.Categorical(np.where(Y > 0, "high", "low"), ["low", "high"], ordered=True))
    found = Classifier(models.ordinal).fit(X, y)
    assert_allclose(found.coef_, Classifier(models.logistic).fit(X, y).coef_, 1e-6)


def test_a_keyword_is_set_or_tuned_but_not_both():
    with pytest.raises(ValueError, match="l2 is both"):
        Regressor(models.linear, l2=1.0, grid={"l2": [1, 2]}).fit(X, Y)


def test_targets_of_two_columns_and_offsets():
    time, event = np.exp(-Y), np.arange(len(Y)) % 3 > 0
    forms = (time, event), np.c_[time, event], np.rec.fromarrays([event, time])
    assert len({Regressor(models.cox).fit(X, y).score(X, y) for y in forms}) == 1
    counts = Regressor(models.glm(jm.families.binomial(2))).fit(X, CLASSES % 3)
    assert counts.predict(X).shape == Y.shape
    shifted = Regressor(models.linear).fit(X, Y, offset=X[:, 0]).score(X, Y, offset=X[:, 0])
    assert_allclose(shifted, Regressor(models.linear).fit(X, Y).score(X, Y))


def ridge_with_odd_keywords(predict, lambda_=1.0, **options):
    return models.linear(predict * lambda_, **options)


def test_a_search_supplies_any_keyword():
    grid = {"predict": [1.0, 50.0], "lambda_": [2.0], "standardize": [False]}
    ours = GridSearchCV(Regressor(ridge_with_odd_keywords), grid, error_score="raise").fit(X, Y)
    theirs = GridSearchCV(Ridge(), {"alpha": [2.0, 100.0]}).fit(X, Y)
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    assert_allclose(clone(ours.best_estimator_).fit(X, Y).predict(X), theirs.predict(X))


@pytest.mark.parametrize("weight", [2.0, 1 + np.arange(len(Y))[:, None] % 3])
def test_score_takes_the_arguments_of_fit(weight):
    options = {"sample_weight": weight, "offset": X[:, 0] ** 2, "groups": np.arange(len(Y)) % 4}
    estimator = Classifier(models.logistic, l2=1.0).fit(X, Y > 0, **options)
    logits = X @ estimator.coef_[0] + estimator.intercept_ + options["offset"]
    wanted = np.average((logits > 0) == (Y > 0), weights=np.ravel(weight) * np.ones(len(Y)))
    assert_allclose(estimator.score(X, Y > 0, **options), wanted)


@pytest.mark.parametrize(
    "pair, dtype",
    [
        ([1, 2**63 + 1], None),
        ([-1, 2**64 + 1], None),
        ([2**63 + 1, 2**63 + 2], "UInt64"),
        ([2**63 + 1, 2**63 + 2], "uint64[pyarrow]"),
        ([2**62 + 1, 2**62 + 2], "Int64"),
        ([False, True], "boolean"),
    ],
)
def test_labels_keep_their_digits_and_their_type(pair, dtype):
    codes = (np.median(Y) < Y).astype(int)
    labels = [pair[code] for code in codes]
    labels = labels if dtype is None else pd.Series(labels, dtype=dtype)
    ours, plain = (Classifier(models.logistic, l2=1.0).fit(X, y) for y in (labels, codes))
    assert repr(ours.classes_.tolist()) == repr(pair)
    assert ours.predict(X).tolist() == [pair[code] for code in plain.predict(X)]
    assert ours.score(X, labels) == plain.score(X, codes)


def test_labels_that_are_objects():
    text = np.array(["no", "yes"], object)[np.arange(len(X)) % 2]
    estimator = Classifier(models.logistic).fit(X, pd.Series(text))
    assert estimator.predict(X).dtype == object
    with pytest.raises(ValueError, match="string and number"):
        estimator.score(X, np.arange(len(X)) % 2)
    with pytest.raises(ValueError, match="only text or only numbers"):
        Classifier(models.logistic).fit(X, np.where(text == "no", 0, text))
