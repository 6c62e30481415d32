"""Tuning and nested cross-validation."""

import pickle

import jax
import numpy as np
import pytest
from datasets import FOLDS, N, pairs, simulate
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import jaxml as jm
from jaxml import metrics, models, preprocessing

L2 = [0.1, 3.0, 10.0, 30.0, 100.0]


@pytest.mark.parametrize(
    ("metric", "scoring"), [("loss", "neg_log_loss"), (metrics.roc_auc, "roc_auc")]
)
def test_nested_scores_equal_scikit_learns(metric, scoring):
    x, y = simulate("logistic", 3)
    folds = jm.kfold(None, N, 4)
    tuned = jm.tune(models.logistic, folds, grid={"l2": L2}, metric=metric)
    cv = jm.cross_validate(tuned, x, y, folds, keep="fits", metrics=[metrics.accuracy])
    pipeline = make_pipeline(
        StandardScaler(), LogisticRegression(solver="newton-cholesky", tol=1e-12)
    )
    search = GridSearchCV(
        pipeline, {"logisticregression__C": 1 / np.array(L2)}, cv=KFold(3), scoring=scoring
    )
    expected = cross_validate(
        search, x, y, cv=KFold(4), scoring=["neg_log_loss", "accuracy"], return_estimator=True
    )
    assert_allclose(cv.scores["loss"], -expected["test_neg_log_loss"], 1e-7)
    assert_allclose(cv.scores["accuracy"], expected["test_accuracy"])
    assert_allclose(
        cv.fits.hyper["l2"], [1 / fit.best_estimator_[-1].C for fit in expected["estimator"]]
    )


def polynomial(degree, l2):
    return models.linear(l2, preprocess=preprocessing.polynomial(degree))


def test_outer_folds_may_choose_different_shapes():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(N, 1))
    y = x[:, 0] + 0.12 * x[:, 0] ** 2 + rng.normal(size=N)
    folds, grid = jm.kfold(None, N, 4), {"degree": [1, 2], "l2": [0.1, 10.0]}
    cv = jm.cross_validate(
        jm.tune(polynomial, folds, grid=grid), x, y, folds, keep="fits", metrics=[metrics.mse]
    )
    pipeline = make_pipeline(PolynomialFeatures(include_bias=False), StandardScaler(), Ridge())
    options = {"scoring": "neg_mean_squared_error"}
    search = GridSearchCV(
        pipeline, {"polynomialfeatures__degree": [1, 2], "ridge__alpha": [0.1, 10]}, cv=3, **options
    )
    assert_allclose(cv.scores["mse"], -cross_validate(search, x, y, cv=4, **options)["test_score"])
    assert {len(cv.fits[fold].params.coef) for fold in range(4)} == {1, 2}
    fit = pickle.loads(pickle.dumps(cv.fits[0]))
    assert_allclose(np.mean((jm.predict(fit, x[:30]) - y[:30]) ** 2), cv.scores["mse"][0])


def test_one_standard_error_rule():
    x, y = simulate("linear")
    cv = jm.cross_validate(models.linear, x, y, FOLDS, grid={"l2": L2})
    best = np.argmin(cv.mean["loss"])
    simplest = max(np.array(L2)[cv.mean["loss"] <= cv.mean["loss"][best] + cv.se["loss"][best]])
    assert simplest > L2[best]
    tuned = jm.tune(models.linear, iter(pairs(FOLDS)), grid={"l2": L2}, one_se="l2")
    fit = jm.fit(tuned, x, y)
    assert fit.hyper == cv.best_by("loss", one_se="l2") == {"l2": simplest}
    assert cv.best_by("loss", one_se="-l2") == {"l2": 0.1}
    assert_allclose(fit.params.coef, jm.fit(models.linear(simplest), x, y).params.coef)
    traced = jax.jit(lambda y: jm.fit(tuned, x, y))(y)
    assert traced.hyper == fit.hyper
    assert_allclose(jm.predict(traced, x), jm.predict(fit, x), atol=1e-4)


def test_failed_candidates_are_named_and_passed_over():
    x, _ = simulate("logistic")
    with pytest.warns(jm.FitWarning, match=r"l2=0 \(no finite optimum\)"):
        fit = jm.fit(jm.tune(models.logistic, FOLDS, grid={"l2": [0, 1]}), x, x[:, 0] > 0.1)
    assert fit.hyper == {"l2": 1}
    with pytest.warns(jm.FitWarning):
        assert not jm.fit(
            jm.tune(models.logistic, FOLDS, grid={"l2": [0, 0]}), x, x[:, 0] > 0.1
        ).usable


def test_inner_folds_that_score_nothing_are_dropped():
    x, y = simulate("logistic")
    y[FOLDS == 2] = 0
    scores = jm.cross_validate(
        models.logistic, x, y, FOLDS, grid={"l2": L2}, metrics=[metrics.roc_auc]
    ).scores
    fit = jm.fit(jm.tune(models.logistic, FOLDS, grid={"l2": L2}, metric="roc_auc"), x, y)
    assert fit.hyper == {"l2": L2[np.argmax(np.nanmean(scores["roc_auc"], axis=1))]}


def test_a_tuned_model_in_curves_and_time_series():
    x, y = simulate("linear")
    key, grid = jax.random.key(0), {"l2": L2}
    folds, past = jm.kfold(key, N, 4), jm.time_series_folds(N, 3)
    curve = jm.learning_curve(
        jm.tune(models.linear, folds, grid=grid), x, y, folds, key=key, sizes=[15]
    )
    assert np.isfinite(curve.mean["loss"]).all()
    with pytest.raises(ValueError, match="some must test earlier"):
        jm.cross_validate(jm.tune(models.linear, past, grid=grid), x, y, past)
    with pytest.raises(ValueError, match="split a group"):
        jm.fit(jm.tune(models.linear, folds, grid=grid), x, y, groups=np.arange(N) // 4)
