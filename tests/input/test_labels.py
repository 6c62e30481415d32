"""The order and the spelling of labels."""

import decimal
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from datasets import N, simulate
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as sk

import jaxml as jm
from jaxml import metrics, models, probability

X, Y = simulate("logistic")
LEVELS = ["mild", "unused", "acute"]
WORDS = np.where(Y, "acute", "mild")
GUESSES = np.roll(WORDS, 1)
ORDERED = [
    pd.Categorical(WORDS, LEVELS, ordered=True),
    pd.Series(WORDS, dtype=pd.CategoricalDtype(LEVELS, ordered=True)),
    pd.DataFrame({"y": pd.Categorical(WORDS, LEVELS, ordered=True)}),
    pl.Series(WORDS, dtype=pl.Enum(LEVELS)),
    pl.DataFrame({"y": pl.Series(WORDS, dtype=pl.Enum(LEVELS))}),
]
TWINS = ["Größe 1", "größe 1 ", "größe1", "größe\u00a01", "gro\u0308ße 1", "\ufeffgröße 1"]


@pytest.mark.parametrize("y", ORDERED)
@pytest.mark.parametrize("model", [models.logistic(1.0), models.discriminant()])
def test_a_model_keeps_the_order_of_a_categorical(model, y):
    fit, coded = jm.fit(model, X, y), jm.fit(model, X, Y)
    assert fit.classes == ("mild", "acute")
    assert_allclose(jm.predict(fit, X), jm.predict(coded, X), 1e-12)
    assert_array_equal(jm.classify(fit, X) == "acute", jm.classify(coded, X))


def test_a_fit_names_its_positive_class_and_remembers_the_order():
    fit, coded = (jm.fit(models.logistic(1.0), X, y) for y in (ORDERED[1], Y))
    assert "positive class acute" in repr(fit)
    assert_allclose(jm.laplace(fit, X, WORDS).se.coef, jm.laplace(coded, X, Y).se.coef, 1e-10)


@pytest.mark.parametrize("y", [ORDERED[0], ORDERED[1], ORDERED[3]])
def test_a_metric_keeps_the_order_of_a_categorical(y):
    p = 1 / (1 + np.exp(-X[:, 1]))
    assert_allclose(metrics.recall(GUESSES, y), sk.recall_score(Y, np.roll(Y, 1)), 1e-6)
    assert_allclose(metrics.precision(y, GUESSES), sk.precision_score(np.roll(Y, 1), Y), 1e-6)
    assert_allclose(metrics.roc_auc(p, y), sk.roc_auc_score(Y, p), 1e-6)
    assert_allclose(metrics.brier(p, y), sk.brier_score_loss(Y, p), 1e-5)
    assert_allclose(metrics.log_loss(np.full((N, 3), 1 / 3), y), np.log(3), 1e-5)
    assert_allclose(probability.from_samples(y), [1 - Y.mean(), Y.mean()], 1e-6)
    chosen = metrics.recall(GUESSES, y, classes=["acute", "mild"])
    assert_allclose(chosen, sk.recall_score(WORDS, GUESSES, pos_label="mild"), 1e-6)


def test_two_orders_are_refused():
    with pytest.raises(ValueError, match="different orders"):
        metrics.recall(ORDERED[0].reorder_categories(LEVELS[::-1]), ORDERED[3])
    for classes, y in (["mild", "acute"], WORDS), (["acute", "mild"], ORDERED[3]), ([1, 0], Y):
        for model in models.logistic, models.naive_bayes, models.mlp:
            with pytest.raises(ValueError, match="own order"):
                jm.fit(model(classes=classes), X, y)
    assert jm.fit(models.logistic(1.0, classes=LEVELS[::2]), X, ORDERED[3]).classes[-1] == "acute"


@pytest.mark.parametrize("twin", TWINS)
def test_two_spellings_of_a_label_are_refused(twin):
    labels, plain = ["größe 1", twin, "other"] * (N // 3), ["größe 1"] * N
    for call in [
        lambda: jm.fit(models.logistic(), X, labels),
        lambda: jm.fit(models.kmeans(1), X, labels),
        lambda: jm.kfold(None, N, 2, groups=labels),
        lambda: metrics.accuracy(plain, labels),
        lambda: metrics.accuracy(pd.Categorical(plain), pd.Categorical([twin] * N)),
        lambda: metrics.confusion_matrix(plain, labels),
        lambda: metrics.adjusted_rand(Y, labels),
        lambda: probability.from_samples(labels),
    ]:
        with pytest.raises(ValueError, match="differ only in case, spacing or Unicode form"):
            call()


def test_two_spellings_may_be_meant():
    labels, both = np.where(Y, "a", "A"), ("A", "a")
    assert jm.fit(models.logistic(1.0, classes=both), X, labels).classes == both
    assert metrics.recall(labels, labels, classes=both) == 1
    assert metrics.accuracy(["a", "b"], ["A", "b"], weight=[0, 1]) == 1
    for y in pd.Series(labels, dtype="category"), pl.Series(labels, dtype=pl.Categorical):
        assert jm.fit(models.logistic(1.0), X, y).classes == both
        assert_allclose(metrics.accuracy(["a"] * N, y), Y.mean(), 1e-6)
        assert len(jm.kfold(None, N, 2, groups=y)) == 2


@pytest.mark.parametrize(
    "ids",
    [
        [1.0, 2**60, 2**60 + 1],
        [-1, 2**63, 2**63 + 1],
        [1, 10**30, 10**30 + 1],
        [decimal.Decimal(10**20 + k) for k in range(3)],
    ],
)
def test_long_ids_stay_apart(ids):
    expected = jm.kfold(None, 6, 3, groups=[0, 1, 2] * 2).ids
    for groups in ids * 2, pd.Series(ids * 2, dtype=object):
        assert_array_equal(jm.kfold(None, 6, 3, groups=groups).ids, expected)
    assert jm.fit(models.softmax(1.0), X, ids * (N // 3)).classes == tuple(ids)
    assert_allclose(jm.fit(models.linear(), X[:3, :0], ids).params.intercept, float(sum(ids) / 3))


def test_long_ids_stay_apart_in_a_metric():
    assert metrics.adjusted_rand([0, 1, 2] * 2, [1.0, 2**60, 2**60 + 1] * 2) == 1


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("mark", ";\t|")
@pytest.mark.parametrize("model", [models.softmax(1.0), models.linear()])
def test_a_file_read_with_the_wrong_separator_is_named(library, mark, model):
    table = library.read_csv(io.StringIO(("dose,y\n" + "1,0\n2,1\n" * 5).replace(",", mark)))
    for x, y in (np.empty((10, 0)), table[table.columns[0]]), (table, np.arange(10) % 2):
        with pytest.raises(ValueError, match="read it with the separator"):
            jm.fit(model, x, y)


def test_decimal_commas_read_as_separators_are_named():
    table = pd.read_csv(io.StringIO("a;b\n1,5;2,5\n3,5;4,25\n"))
    for x, y in (table, [0, 1]), (table.iloc[:, :-1], table.iloc[:, -1]):
        with pytest.raises(ValueError, match="separator ';'"):
            jm.fit(models.linear(), x, y)


def test_labels_alone_can_be_fitted():
    fit = jm.fit(models.softmax(), np.empty((3, 0)), list("abc"), weight=[1, 1, 2])
    assert_allclose(jm.predict(fit, np.empty((1, 0))), [[0.25, 0.25, 0.5]], 1e-6)
    assert jm.fit(models.softmax(), np.empty((4, 0)), list("abca")).usable
