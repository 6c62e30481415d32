"""Tuning, comparing and scoring across the different kinds of model."""

import jax
import numpy as np
import pandas as pd
import pytest
from datasets import FOLDS, N, simulate
from numpy.testing import assert_allclose
from sklearn.metrics import mean_poisson_deviance

import jaxml as jm
from jaxml import families, metrics, models

X, Y = simulate("logistic")


def test_tuning_finds_the_number_of_clusters():
    x = np.random.default_rng(0).normal(size=N) + 9 * (np.arange(N) < 50)
    tuned = jm.tune(models.gaussian_mixture, FOLDS, grid={"k": [1, 2]})
    cv = jm.cross_validate(
        tuned, x, None, FOLDS, key=jax.random.key(0), keep=("fits", "predictions")
    )
    assert cv.fits.hyper["k"].tolist() == [2] * 4
    assert_allclose(cv.predictions[::4], jm.predict(cv.fits[0], x[::4]), atol=1e-12)


def test_a_bayes_classifier_compares_and_differentiates_like_any_other():
    def cv(shrinkage):
        return jm.cross_validate(models.discriminant(shrinkage=shrinkage), X, Y, FOLDS)

    other = jm.cross_validate(models.logistic(1), X, Y, FOLDS)
    assert_allclose(
        jm.compare(cv(0.3), other).difference, cv(0.3).mean["loss"] - other.mean["loss"]
    )
    slope = (cv(0.301).mean["loss"] - cv(0.299).mean["loss"]) / 0.002
    assert_allclose(jax.grad(lambda s: cv(s).mean["loss"])(0.3), slope, 1e-2)


def test_deviance_follows_the_family():
    y = np.exp(simulate("linear")[1] / 3)
    cv = jm.cross_validate(
        models.glm("gamma"), X, y, FOLDS, metrics=[metrics.deviance], keep="predictions"
    )
    ratio = y / cv.predictions
    assert_allclose(cv.mean["deviance"], 2 * np.mean(ratio - np.log(ratio) - 1))


def test_named_values_are_never_read_by_position():
    priors = pd.Series({1: 0.9, 0: 0.1})
    assert_allclose(jm.fit(models.discriminant(priors=priors), X, Y).params.weights, [0.1, 0.9])
    with pytest.raises(ValueError, match="l2 is read by position"):
        models.linear(l2=pd.Series({"b": 0.0, "a": 1.0}))


def test_shares_are_not_taken_for_counts():
    with pytest.raises(ValueError, match="multiply shares by trials"):
        jm.fit(models.glm(families.binomial(trials=4)), X, FOLDS / 4)


def test_an_unlabelled_loss_has_no_posterior():
    model = models.custom(
        lambda key: np.zeros(4), jax.numpy.dot, jm.losses.mse, unlabelled_loss=abs
    )
    with pytest.raises(ValueError, match="not a likelihood"):
        jm.log_posterior(model, X, Y, labelled=FOLDS > 0)


def test_deviance_follows_the_family_of_a_tuned_model():
    y = np.round(np.exp(X[:, 0]))
    options = {"metrics": [metrics.deviance], "keep": "predictions"}
    tuned = jm.tune(models.poisson, FOLDS, grid={"l2": [1.0]})
    cv = jm.cross_validate(tuned, X, y, FOLDS, **options)
    assert_allclose(cv.mean["deviance"], mean_poisson_deviance(y, cv.predictions))
