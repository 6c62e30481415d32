"""Calibration, the pinball loss and families' deviances."""

import functools

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

import jaxml as jm
from jaxml import families, metrics, models

RNG, N = np.random.default_rng(0), 400
Z, IDS = RNG.normal(size=N) * 2, np.arange(N) % 2
P, Y, COUNTS = special.expit(Z), RNG.logistic(size=N) < Z / 2, RNG.poisson(np.exp(Z / 3))


def test_calibration():
    observed, predicted = calibration_curve(Y, P, n_bins=10, strategy="uniform")
    expected = np.histogram(P, 10, (0, 1))[0] @ abs(observed - predicted) / N
    slope = sm.Logit(Y, sm.add_constant(Z)).fit(disp=0).params[1]
    for metric, value in (metrics.calibration_error, expected), (metrics.calibration_slope, slope):
        assert_allclose(
            [metric(P, Y), metric(np.c_[1 - P, P], Y), jax.jit(metric)(P, Y)], value, 1e-4
        )
        weight = RNG.integers(0, 3, N)
        assert_allclose(
            metric(P, Y, weight=weight), metric(P.repeat(weight), Y.repeat(weight)), 1e-6
        )
    assert np.isnan(metrics.calibration_slope(P, Z > 0))


@pytest.mark.parametrize(
    ("model", "y", "name", "expected"),
    [
        (models.logistic(), Y, "calibration_slope", metrics.calibration_slope),
        (models.softmax(), COUNTS.clip(0, 2), "calibration_error", metrics.calibration_error),
        (
            models.softmax(),
            COUNTS.clip(0, 2),
            "deviance",
            lambda p, y: 2 * reference.log_loss(y, p),
        ),
        (
            models.quantile(0.8),
            Z * Y,
            "pinball",
            lambda p, y: reference.mean_pinball_loss(y, p, alpha=0.8),
        ),
        (
            models.glm(families.tweedie(1.3)),
            COUNTS,
            "deviance",
            lambda p, y: reference.mean_tweedie_deviance(y, p, power=1.3),
        ),
        (
            models.glm(families.negative_binomial(2.0)),
            COUNTS,
            "deviance",
            lambda p, y: sm.families.NegativeBinomial(alpha=0.5).deviance(y, p) / len(y),
        ),
    ],
)
def test_they_score_folds(model, y, name, expected):
    cv = jm.cross_validate(model, Z, y, IDS, metrics=[name], keep="predictions")
    assert_allclose(cv.scores[name][0], expected(cv.predictions[::2], y[::2]), 1e-5)


def test_a_family_may_be_named():
    metric = functools.partial(metrics.deviance, family=families.tweedie(1.5))
    cv = jm.cross_validate(models.poisson(), Z, COUNTS, IDS, metrics=[metric], keep="predictions")
    expected = reference.mean_tweedie_deviance(COUNTS, cv.predictions, power=1.5)
    assert_allclose([cv.mean["deviance"], metric(cv.predictions, COUNTS)], expected, 1e-6)
    with pytest.raises(ValueError, match="concentration given"):
        metrics.deviance(P, COUNTS, family=families.negative_binomial())
