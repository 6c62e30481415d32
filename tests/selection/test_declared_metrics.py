"""Metrics from outside the package that say what they need."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn import metrics as sk

import jaxml as jm
from jaxml import metrics, models
from jaxml.metrics._scoring import declared, scoring, scoring_of

N = 60
RNG = np.random.default_rng(0)
X, FOLDS, WEIGHT = RNG.normal(size=(N, 2)), np.arange(N) // 25, RNG.integers(3, size=N) / 2
LATENT = X[:, 0] + RNG.normal(size=N)
TWO, THREE = np.where(LATENT > 0, "yes", "no"), np.digitize(LATENT, [-0.5, 0.5])
GRID = {"l2": [0.1, 1e3]}


def spy(needs, seen):
    @scoring(needs, higher_is_better=True)
    def record(prediction, target, *, weight=None):
        seen.append((prediction, target, weight))
        return 0

    return record


@pytest.mark.parametrize(("model", "y"), [(models.logistic, TWO), (models.softmax, THREE)])
def test_each_form_of_a_classifier_on_exactly_the_folds_rows(model, y):
    seen = {needs: [] for needs in ("labels", "scores", "probabilities", "logits")}
    spies = {needs: spy(needs, calls) for needs, calls in seen.items()}
    cv = jm.cross_validate(model(1), X, y, FOLDS, weight=WEIGHT, metrics=spies, keep="predictions")
    for fold in range(3):
        rows = (fold == FOLDS) & (WEIGHT > 0)
        p = cv.predictions[rows]
        every = p if p.ndim == 2 else np.c_[1 - p, p]
        assert_array_equal(seen["labels"][fold][0], every.argmax(axis=1))
        assert_allclose(seen["scores"][fold][0], special.logit(p))
        assert_allclose(seen["probabilities"][fold][0], p)
        assert_allclose(special.softmax(seen["logits"][fold][0], axis=1), every)
        for prediction, target, weight in (calls[fold] for calls in seen.values()):
            assert type(prediction) is np.ndarray
            assert target.dtype.kind == "i"
            assert_array_equal(target, np.unique(y, return_inverse=True)[1][rows])
            assert_array_equal(weight, WEIGHT[rows])


def test_the_direction_is_known_and_nothing_is_stale():
    sign = [1]

    @scoring("mean", higher_is_better=True)
    def explained(prediction, target, *, weight=None, scale=1):
        return sign[0] * scale * sk.r2_score(target, prediction, sample_weight=weight)

    tuned = jm.tune(models.linear, FOLDS, grid=GRID, metric=functools.partial(explained, scale=2))
    for sign[0], best in (1, 0.1), (-1, 1e3):
        both = [explained, metrics.r2]
        cv = jm.cross_validate(models.linear, X, LATENT, FOLDS, grid=GRID, metrics=both)
        assert_allclose(cv.scores["explained"], sign[0] * cv.scores["r2"])
        assert cv.best_by("explained") == jm.fit(tuned, X, LATENT).hyper == {"l2": best}


def test_traced_values_and_derivatives_equal_the_built_in_ones():
    @scoring("probabilities", higher_is_better=False)
    def squares(p, target, *, weight=None):
        return jnp.average((p - target) ** 2, weights=weight)

    def means(l2, weight):
        both = [squares, metrics.brier]
        cv = jm.cross_validate(models.logistic(l2), X, TWO, FOLDS, weight=weight, metrics=both)
        return (jnp.stack([cv.mean["squares"], cv.mean["brier"]]),) * 2

    with jax.enable_x64():
        for ours, theirs in jax.jit(jax.jacfwd(means, has_aux=True))(1.0, WEIGHT):
            assert np.isfinite(ours)
            assert_allclose(ours, theirs)


def test_declaring_leaves_the_function_as_it_is():
    negated = scoring("labels", higher_is_better=False)(metrics.accuracy)
    assert negated([0, 1], [0, 0], weight=[3, 1]) == 0.75
    assert negated.__name__ == "accuracy"
    assert scoring_of(negated) is None
    assert not declared(negated).higher_is_better
    assert declared(metrics.accuracy).higher_is_better


def test_a_wrapper_of_a_built_in_metric_is_not_built_in():
    for metric in metrics.mse, metrics.roc_curve:
        wrapper = functools.wraps(metric)(lambda prediction, target: 0)
        assert declared(wrapper) is None
        assert scoring_of(wrapper) is None


def test_bad_declarations():
    with pytest.raises(ValueError, match="needs must be one of"):
        scoring("probability", higher_is_better=True)
    with pytest.raises(ValueError, match="higher_is_better must be True or False"):
        scoring("mean", higher_is_better="no")
    with pytest.raises(ValueError, match="record scores a classifier"):
        jm.cross_validate(models.linear(1), X, LATENT, FOLDS, metrics=[spy("labels", [])])
