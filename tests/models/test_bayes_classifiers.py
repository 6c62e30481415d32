"""Naive Bayes and discriminant analysis, with and without unlabelled rows."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats
from sklearn import discriminant_analysis as da
from sklearn import naive_bayes as nb
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import jaxml as jm
from jaxml import metrics, models

X, Y = load_iris(return_X_y=True)
FOLDS, WEIGHT = np.arange(150) % 5, np.random.default_rng(0).integers(4, size=150)
KINDS = ["linear", "quadratic", "diagonal"]
DISCRETE = {
    "multinomial": (nb.MultinomialNB, X.round()),
    "bernoulli": (nb.BernoulliNB, (np.median(X, axis=0) < X) * 1.0),
    "categorical": (nb.CategoricalNB, X.round()),
}


def peer(kind, shrinkage=None):
    if kind == "diagonal":
        return nb.GaussianNB(var_smoothing=0)
    if kind == "linear":
        return da.LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage)
    return da.QuadraticDiscriminantAnalysis(reg_param=shrinkage or 0.0)


def probabilities(model, x, y=Y, at=None, **options):
    return jm.predict(jm.fit(model, x, y, **options), x if at is None else at)


@pytest.mark.parametrize("kind", KINDS)
def test_iris_equals_scikit_learn_on_repeated_rows_in_any_units(kind):
    expected = peer(kind).fit(X.repeat(WEIGHT, 0), Y.repeat(WEIGHT)).predict_proba(X)
    for x in X, (X + np.array([1e4, 0, -3, 0])) * [1e-9, 1, 1e12, -5]:
        spoilt = np.where(WEIGHT[:, None] > 0, x, 1e200)
        found = probabilities(models.discriminant(kind), spoilt, at=x, weight=WEIGHT)
        assert_allclose(found, expected, atol=1e-9)
    assert np.mean(found.argmax(1) == Y) > 0.95


@pytest.mark.parametrize("kind", KINDS[:2])
def test_shrinkage_is_scikit_learns_on_columns_of_unit_pooled_variance(kind):
    scaled = X / np.sqrt(np.mean([X[c == Y].var(0) for c in range(3)], axis=0))
    expected = peer(kind, 0.3).fit(scaled, Y).predict_proba(scaled)
    assert_allclose(probabilities(models.discriminant(kind, shrinkage=0.3), X), expected, atol=1e-9)


def test_iris_by_softmax_regression():
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, Y).predict_proba(X)
    found = probabilities(models.softmax(1.0, standardize=False), X)
    assert_allclose(found, expected, atol=1e-6)
    assert np.sum(found.argmax(1) == Y) == 146


@pytest.mark.parametrize("family", DISCRETE)
def test_discrete_families_equal_scikit_learn(family):
    (make, x), priors = DISCRETE[family], [0.5, 0.3, 0.2]
    reference = make(alpha=0.5, class_prior=priors).fit(x.repeat(WEIGHT, 0), Y.repeat(WEIGHT))
    fit = jm.fit(models.naive_bayes(family, smoothing=0.5, priors=priors), x, Y, weight=WEIGHT)
    assert_allclose(jm.predict(fit, x), reference.predict_proba(x), atol=1e-12)
    first = np.exp(reference.feature_log_prob_[0])
    table = fit.params.probabilities
    assert_allclose(table[:, 0, : first.shape[1]] if table.ndim == 3 else table[0], first)


def test_a_category_that_training_never_saw_is_ignored():
    x = X.round()
    beyond = np.c_[x[:, :3], np.full(150, 1e12)]
    expected = nb.CategoricalNB().fit(x[:, :3], Y).predict_proba(x[:, :3])
    assert_allclose(probabilities(models.naive_bayes("categorical"), x, at=beyond), expected)


def test_tables_text_labels_and_named_priors():
    table, names = pd.DataFrame(X, columns=list("abcd")), np.array(["x", "y", "z"])[Y]
    model = models.naive_bayes(priors={"z": 2, "x": 7, "y": 1})
    fit = pickle.loads(pickle.dumps(jm.fit(model, table, names[:, None])))
    reference = nb.GaussianNB(priors=[0.7, 0.1, 0.2], var_smoothing=0).fit(X, names)
    assert_array_equal(jm.classify(fit, table[list("dcba")]), reference.predict(X))
    assert_allclose(fit.params.covariances, reference.var_)
    assert_allclose(fit.objective, -reference.predict_joint_log_proba(X)[np.arange(150), Y].sum())
    assert "means" in repr(fit)


def test_apples_and_pears():
    grams, counts = np.tile(np.arange(150, 600, 100), 2), [20, 40, 20, 15, 5, 5, 10, 20, 45, 20]
    fit = jm.fit(models.naive_bayes(), grams, ["apple"] * 5 + ["pear"] * 5, weight=counts)
    assert_allclose(fit.params.means.ravel(), [295, 415])
    assert_allclose(fit.params.covariances.ravel(), [12475, 11275])
    boundary = optimize.brentq(lambda g: jm.predict(fit, [g])[0, 0] - 0.5, 295, 415)
    assert_allclose(boundary, 351.529, atol=5e-4)


@pytest.mark.parametrize("kind", ["diagonal", "linear"])
def test_a_huge_noise_column_and_a_constant_one(kind):
    signal, noise, y = [0, 0.2, 1, 1.2], [1e6, -1e6, -1e6, 1e6], [0, 0, 1, 1]

    def first_class(columns, at, **options):
        x, at = np.float32(np.transpose(columns)), np.float32([at])
        return probabilities(models.discriminant(kind), x, y, at, **options)[0, 0]

    assert first_class([signal, [7] * 4], [0.1, 9]) == 1
    assert first_class([signal, noise], [0.1, 0]) == 1
    assert first_class([y, noise], [0.1, 0]) == 1
    assert_allclose(first_class([[0.1] * 4] * 2, [5, 5], weight=[3, 3, 1, 1]), 0.75, 1e-6)


def test_a_copied_column_changes_nothing_but_the_status():
    fit = jm.fit(models.discriminant(), X[:, [0, 1, 2, 2]], Y)
    expected = peer("linear").fit(X[:, :3], Y).predict_proba(X[:, :3])
    assert_allclose(jm.predict(fit, X[:, [0, 1, 2, 2]]), expected, atol=1e-6)
    assert fit.status == jm.Status.RANK_DEFICIENT


def test_an_absent_class_has_probability_zero():
    with pytest.warns(jm.FitWarning, match="Class 2 is absent"):
        fit = jm.fit(models.discriminant("quadratic", classes=3), X, Y, weight=Y < 2)
    assert fit.status == jm.Status.CLASS_ABSENT
    assert_array_equal(jm.predict(fit, X)[:, 2], 0)


def test_cross_validation_and_its_gradient(compilations):
    def run(values):
        grid, options = {"shrinkage": values}, {"metrics": metrics.accuracy, "keep": "predictions"}
        return jm.cross_validate(models.discriminant, X, Y, FOLDS, grid=grid, **options)

    cv = run([0.0, 0.5])
    split = PredefinedSplit(FOLDS)
    expected = cross_val_predict(peer("linear"), X, Y, cv=split, method="predict_proba")
    assert_allclose(cv.predictions[0], expected, atol=1e-9)
    assert_allclose(cv.mean["loss"][0], -np.log(expected[np.arange(150), Y]).mean())
    assert_allclose(cv.mean["accuracy"][0], np.mean(expected.argmax(1) == Y))
    compilations.clear()
    slope = np.diff(run([0.4999, 0.5001]).mean["loss"]) / 0.0002
    assert not compilations

    def loss(shrinkage):
        return jm.cross_validate(models.discriminant(shrinkage=shrinkage), X, Y, FOLDS).mean["loss"]

    assert_allclose(jax.jit(jax.grad(loss))(0.5), slope[0], 1e-3)


def test_traced_bad_values_fail():
    def fit(smoothing, x):
        return jm.fit(models.naive_bayes("multinomial", smoothing=smoothing), x, Y)

    fits = jax.jit(jax.vmap(fit))(np.array([1.0, -1.0, 1.0]), np.stack([X, X, -X]))
    assert fits.status.tolist() == [jm.Status.CONVERGED] + [jm.Status.BAD_INPUT] * 2
    assert np.isnan(fits.params.weights[1:]).all()


def test_unlabelled_rows_help_on_separated_gaussians():
    def draw(rng):
        return rng.normal(size=(150, 4)) * [1, 2, 3, 1] + np.eye(3, 4)[Y] * [5, 10, 15, 0]

    labelled, errors = np.arange(150) % 50 < 2, []
    for rng in map(np.random.default_rng, range(8)):
        x, fresh = draw(rng), draw(rng)
        alone = jm.fit(models.naive_bayes(), x, Y, weight=labelled)
        helped = jm.fit(models.naive_bayes(), x, np.where(labelled, Y, None), labelled=labelled)
        assert helped.converged
        assert np.all(np.diff(helped.history) < 1e-12)
        errors.append([np.mean(jm.classify(fit, fresh) != Y) for fit in (alone, helped)])
    alone, helped = np.mean(errors, axis=0)
    assert helped < 0.01 < 0.1 < alone


def test_semi_supervised_em_ends_at_a_fixed_point_and_scores_labelled_rows_only():
    labelled = np.arange(150) % 3 == 0
    model = models.discriminant("quadratic", unlabelled_weight=0.5, tol=1e-14)
    hidden = np.where(labelled, Y, np.nan)
    cv = jm.cross_validate(model, X, hidden, FOLDS, labelled=labelled, keep="fits")
    params, held = cv.fits[0].params, FOLDS == 0
    parts = zip(*params, strict=True)
    logs = np.transpose(
        [np.log(w) + stats.multivariate_normal(m, c).logpdf(X) for w, m, c in parts]
    )
    p = special.softmax(logs, axis=1)
    shares = np.where(labelled[:, None], np.eye(3)[Y], p / 2)[~held]
    assert_allclose(params.means, shares.T @ X[~held] / shares.sum(0)[:, None], 1e-6)
    assert_allclose(params.covariances[1], np.cov(X[~held].T, aweights=shares[:, 1], ddof=0), 1e-5)
    assert_allclose(cv.scores["loss"][0], -np.log(p[np.arange(150), Y])[held & labelled].mean())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: models.naive_bayes("poisson"), "family must be one of"),
        (lambda: models.naive_bayes(smoothing=1), "smoothing does not apply"),
        (lambda: models.discriminant(shrinkage=2), "shrinkage must be between 0 and 1"),
        (lambda: models.discriminant(priors=[1, 1]), "priors has shape"),
        (lambda: models.discriminant(priors=[1, 1, -1]), "priors must be positive"),
        (lambda: models.naive_bayes("bernoulli"), "x must hold 0 and 1 .* row 0 holds 5.1"),
        (lambda: models.naive_bayes("categorical"), "x must hold category codes"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        jm.fit(make(), X, Y)
