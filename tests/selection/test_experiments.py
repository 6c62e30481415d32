"""Curves, resampling, comparison and the progress bar."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from datasets import FOLDS, N, pairs, simulate
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import model_selection
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import jaxml as jm
from jaxml import metrics, models, preprocessing

KEY = jax.random.key(0)
X, Y = simulate("linear")


def test_validation_curve_over_degree_equals_scikit_learns():
    make = lambda degree: models.linear(1, preprocess=preprocessing.polynomial(degree))  # noqa: E731
    curve = jm.validation_curve(make, X, Y, FOLDS, grid={"degree": [1, 2]}, metrics=[metrics.r2])
    pipeline = make_pipeline(PolynomialFeatures(include_bias=False), StandardScaler(), Ridge(1))
    train, test = model_selection.validation_curve(
        pipeline, X, Y, param_name="polynomialfeatures__degree", param_range=[1, 2], cv=pairs(FOLDS)
    )
    assert_allclose([curve.train.scores["r2"], curve.scores["r2"]], [train, test])
    assert "train r2" in repr(curve)


def test_learning_curve():
    curve = jm.learning_curve(models.linear(), X, Y, FOLDS, key=KEY, sizes=[5, 30, 90])
    assert curve.grid == {"size": (5, 30, 90)}
    assert_allclose(curve.train.mean["loss"][0], 0, atol=1e-15)
    assert curve.mean["loss"][0] > curve.mean["loss"][1] > curve.train.mean["loss"][1]
    assert_allclose(
        curve.scores["loss"][2], jm.cross_validate(models.linear(), X, Y, FOLDS).scores["loss"]
    )


def test_the_variance_mle_is_biased_by_one_part_in_n():
    draw = lambda key: 2 * jax.random.normal(key, (5,))  # noqa: E731
    estimator = lambda v: {"mle": v.var(), "unbiased": v.var(ddof=1)}  # noqa: E731
    result = jm.bias_variance(estimator, draw, {"mle": 4, "unbiased": 4}, key=KEY, repeats=40_000)
    assert_allclose([result.bias["mle"], result.bias["unbiased"]], [-4 / 5, 0], atol=0.04)
    assert_allclose(result.variance["unbiased"], 2 * 16 / 4, 0.04)
    assert_allclose(result.mse["mle"], result.variance["mle"] + result.bias["mle"] ** 2, 1e-4)
    assert "mle" in repr(result)


def test_bias_and_variance_of_ridge_match_their_closed_forms():
    x, at = np.linspace(-1, 1, 20), np.array([0.0, 2.0])
    draw = lambda key: (jnp.asarray(x), 3 * x + jax.random.normal(key, (20,)))  # noqa: E731
    result = jm.bias_variance(
        models.linear(5, standardize=False), draw, 3 * at, key=KEY, repeats=4000, at=at
    )
    spread = x @ x
    assert_allclose(result.bias, -3 * at * 5 / (spread + 5), atol=0.03)
    assert_allclose(result.variance, 1 / 20 + at**2 * spread / (spread + 5) ** 2, 0.07)


def test_bootstrap_equals_scipys():
    result = jm.bootstrap(jnp.mean, Y.tolist(), key=KEY, repeats=10_000)
    expected = stats.bootstrap((Y,), np.mean, method="percentile", rng=0)
    assert_allclose(result.interval(), expected.confidence_interval, atol=0.015)
    assert_allclose(result.se, Y.std() / N**0.5, 0.03)
    model = jm.bias_variance(models.linear(), (np.zeros(N), Y), key=KEY, repeats=2000, at=[0])
    assert_allclose([model.truth[0], model.se[0]], [Y.mean(), result.se], 0.06)


def test_compare_applies_the_correction():
    a, b = (jm.cross_validate(models.linear(l2), X, Y, FOLDS) for l2 in (1, 300))
    gaps = a.scores["loss"] - b.scores["loss"]
    se = np.sqrt(gaps.var(ddof=1) * (1 / 4 + 1 / 3))
    result = jm.compare(a, b)
    assert_allclose(result.interval, stats.t.interval(0.95, 3, gaps.mean(), se))
    assert_allclose(result.p_value, 2 * stats.t.sf(abs(gaps.mean()) / se, 3))
    assert jm.compare(a, a).p_value == 1
    with pytest.raises(ValueError, match="different folds"):
        jm.compare(a, jm.cross_validate(models.linear(), X, Y, np.sort(FOLDS)))
    with pytest.raises(ValueError, match="different losses"):
        half = lambda p, t: (p - t) ** 2 / 2  # noqa: E731
        own = [
            models.custom(lambda key: jnp.zeros(4), jnp.dot, f)
            for f in (jm.losses.squared_error, half)
        ]
        jm.compare(*(jm.cross_validate(model, X, Y, FOLDS) for model in own))
    with pytest.raises(ValueError, match="different targets"):
        jm.compare(a, jm.cross_validate(models.linear(), X, Y / 2, FOLDS))


def test_compare_keeps_its_level_where_the_plain_test_does_not():
    rng, folds = np.random.default_rng(0), jm.kfold(KEY, N, 10, repeats=10)
    found = []
    for _ in range(150):
        x = rng.normal(size=(N, 2))
        y = x.sum(axis=1) + rng.normal(size=N)
        a, b = (jm.cross_validate(models.linear(), column, y, folds) for column in x.T)
        found.append(
            [jm.compare(a, b).p_value, stats.ttest_rel(a.scores["loss"], b.scores["loss"]).pvalue]
        )
    corrected, plain = np.mean(np.array(found) < 0.05, axis=0)
    assert corrected < 0.1 < 0.4 < plain


def test_progress_shows_only_when_asked_or_watched(capsys):
    jm.cross_validate(models.linear(1), X, Y, FOLDS)
    jax.eval_shape(lambda y: jm.cross_validate(models.linear(1), X, y, FOLDS, progress=True), Y)
    assert capsys.readouterr().err == ""
    jm.cross_validate(models.linear(1), X, Y, FOLDS, progress=True)
    assert "100%" in capsys.readouterr().err


def test_a_learning_curve_takes_a_traced_key():
    def curve(key):
        result = jm.learning_curve(models.linear(1.0), X, Y, 2, key=key, sizes=[20])
        return result.mean["loss"]

    keys = jax.random.split(KEY)
    assert_allclose(jax.jit(jax.vmap(curve))(keys), [curve(key) for key in keys], 1e-4)
