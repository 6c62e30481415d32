"""Tables as an analysis leaves them: cut, split, shuffled and indexed by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics as reference

import jaxml as jm
from jaxml import likelihoods, losses, metrics, models

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(40, 2)), columns=["a", "b"])
Y = 2 * X.a + RNG.normal(size=40)
KEY = jax.random.key(0)


def test_numbers_in_an_order_of_their_own():
    labels = pd.Series(pd.Categorical((Y > 0) * 1, [1, 0], ordered=True))
    chance = jm.predict(jm.fit(models.logistic(1.0), X, labels), X)
    expected = 2 * reference.log_loss(Y <= 0, chance)
    assert_allclose(metrics.deviance(chance, labels, family="bernoulli"), expected, 1e-5)
    assert_allclose(jm.fit_distribution("bernoulli", labels).params["probability"], np.mean(Y <= 0))
    for function in losses.binary_cross_entropy, lambda z, y: likelihoods.bernoulli(y, z):
        with pytest.raises(ValueError, match="codes"):
            function(chance, labels)


def test_metrics_take_the_intervals_of_cut():
    labels = pd.cut(Y, [-99, 0, 99])
    fit = jm.fit(models.logistic(1.0), X, labels)
    chance, guess = jm.predict(fit, X), jm.classify(fit, X)
    assert_allclose(metrics.roc_auc(chance, labels), reference.roc_auc_score(Y > 0, chance), 1e-6)
    assert_allclose(metrics.f1(guess, labels), reference.f1_score(Y > 0, chance > 0.5), 1e-6)
    assert_allclose(metrics.accuracy(guess, labels), np.mean((chance > 0.5) == (Y > 0)), 1e-6)
    with pytest.raises(ValueError, match="real numbers"):
        metrics.mse(chance, labels)


def test_a_table_of_one_column_is_a_metrics_target():
    assert metrics.mse(X.a.to_numpy(), Y.to_frame()) == metrics.mse(X.a, Y)
    assert metrics.roc_auc(X.a, (Y > 0).to_frame()) == metrics.roc_auc(X.a, Y > 0)


def test_rows_that_were_sampled_apart_are_refused():
    x, y = X.sample(30, random_state=0), Y.sample(30, random_state=1)
    with pytest.raises(ValueError, match="different orders"):
        jm.fit(models.linear(), x, y)


def test_a_lag_and_a_fresh_counter_are_not():
    def slope(x, y):
        return jm.fit(models.linear(), x, y).params.coef

    rows = X.sample(30, random_state=0)
    for x, y in (X[1:-1], Y[2:]), (rows.reset_index(drop=True), Y[rows.index]):
        assert_allclose(slope(x, y), slope(x.to_numpy(), y.to_numpy()))


def test_folds_remember_the_index_of_their_groups():
    groups = pd.Series(np.arange(40) // 4).sample(frac=1, random_state=0)
    folds = jm.kfold(KEY, 40, 5, groups=groups)
    with pytest.raises(ValueError, match="different orders"):
        jm.cross_validate(models.linear(), X, Y, folds)
    with pytest.raises(ValueError, match="different orders"):
        jm.fit(jm.tune(models.linear, folds, grid={"l2": [1.0, 2.0]}), X, Y)
    cv = jm.cross_validate(models.linear(), X.loc[groups.index], Y[groups.index], folds)
    assert np.isfinite(cv.mean["loss"])


def test_named_options_are_not_read_by_position():
    with pytest.raises(ValueError, match="position"):
        jm.bayesian_linear(X, Y, prior_scale=pd.Series({"b": 100.0, "a": 0.01}))
    fits = [jm.fit(models.kmeans(3), X, init=X[names][:3]) for names in (["a", "b"], ["b", "a"])]
    assert_allclose(*(fit.params.means for fit in fits))
    with pytest.raises(ValueError, match="different orders"):
        jm.bias_variance(models.linear(), (X, Y), Y[:3][::-1], at=X[:3], key=KEY)


def test_overflow_in_a_statistic_or_a_loss_is_refused():
    counts = np.arange(1, 41) * 10**5
    with pytest.raises(ValueError, match="data holds integers"):
        jm.bootstrap(lambda v: jnp.mean(v * v), jnp.asarray(counts), key=KEY)
    model = models.custom(lambda key: 0.0, lambda p, row: p, lambda p, y: (p - y * y / 1e10) ** 2)
    with pytest.raises(ValueError, match="y holds integers"):
        jm.fit(model, X.astype("float32"), counts)
