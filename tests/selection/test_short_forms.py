"""A number of folds, grids that suit the data, metrics by name, one offset, and class weights."""

import jax
import numpy as np
import pytest
from datasets import credit, pairs, pipeline, simulate
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_validate

import jaxml as jm
from jaxml import metrics, models, plot

KEY = jax.random.key(3)
X, Y = simulate("logistic", 0, 200, 6)


def test_a_number_of_folds_shuffles_by_the_key_and_stratifies_a_classifier():
    groups = np.arange(200) // 4
    for model, options in (
        (models.linear(), {}),
        (models.logistic(1.0), {"stratify": Y}),
        (models.naive_bayes(), {"stratify": Y}),
        (models.softmax(1.0), {"stratify": Y, "groups": groups}),
    ):
        cv = jm.cross_validate(model, X, Y, 4, key=KEY, groups=options.get("groups"))
        assert_array_equal(cv.folds.ids, jm.kfold(KEY, 200, 4, **options).ids)
    curve = jm.learning_curve(models.logistic(1.0), X, Y, 4, key=KEY, sizes=[1.0])
    assert_array_equal(curve.folds.ids, jm.kfold(KEY, 200, 4, stratify=Y).ids)
    with pytest.raises(ValueError, match="key is missing, and 4 folds"):
        jm.cross_validate(models.linear(), X, Y, 4)


def test_a_number_of_folds_takes_a_traced_key():
    def score(key):
        return jm.cross_validate(models.linear(1.0), X.astype("f4"), Y, 3, key=key).scores["loss"]

    assert_allclose(jax.jit(score)(KEY), score(KEY), 1e-4)


def test_a_tuned_fit_keeps_its_cross_validation():
    fit = jm.fit(jm.tune(models.logistic, 4, grid={"l2": "auto"}, metric="roc_auc"), X, Y, key=KEY)
    cv = jm.cross_validate(
        models.logistic, X, Y, 4, key=KEY, grid={"l2": "auto"}, metrics="roc_auc"
    )
    assert_allclose(fit.cv.scores["roc_auc"], cv.scores["roc_auc"])
    assert fit.hyper == cv.best_by("roc_auc")
    assert_allclose(plot.curve(fit).lines[0].get_ydata()[::-1], cv.mean["loss"])


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_no_held_out_row_moves_the_folds_or_the_grid_of_a_tuned_model(penalty):
    tuned, folds = jm.tune(models.logistic, 3, grid={penalty: "auto"}), np.arange(200) % 2
    x, y = np.where(folds[:, None] == 0, 50 * X, X), np.where(folds == 0, 1, Y)
    first, second = (
        jm.cross_validate(tuned, *data, folds, key=KEY, keep="fits").fits[0]
        for data in ((X, Y), (x, np.where(np.arange(200) % 6, y, 0)))
    )
    assert_allclose(first.cv.grid[penalty], second.cv.grid[penalty])
    assert_allclose(first.cv.scores["loss"], second.cv.scores["loss"], 1e-6)
    assert_allclose(first.params.coef, second.params.coef, 1e-6)


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson", "softmax"])
@pytest.mark.parametrize(("unit", "standardize"), [(1, True), (1e4, False)])
def test_an_automatic_ridge_runs_from_no_model_to_no_penalty(family, unit, standardize):
    x, y = simulate(family, 1, 200, 6)

    def make(alpha):
        return getattr(models, family)(l2=3 * alpha, standardize=standardize)

    path = jm.coefficient_path(make, unit * x, y, grid={"alpha": "auto"})
    sizes = np.linalg.norm(path.coef.reshape(20, -1), axis=1)
    sizes /= np.linalg.norm(jm.fit(make(0.0), unit * x, y).params.coef)
    assert sizes[0] < 0.15 and sizes[-1] > 0.95


def test_an_automatic_lasso_is_l1_grid_for_the_widest_setting_of_the_other_axes():
    def make(l1, degree):
        return models.logistic(l1=l1, preprocess=jm.preprocessing.polynomial(degree))

    cv = jm.cross_validate(make, X, Y, 3, key=KEY, grid={"degree": [1], "l1": "auto"})
    assert_allclose(cv.grid["l1"], jm.l1_grid(models.logistic, X, Y))
    for model, name in (models.mlp, "l2"), (lambda other: models.linear(), "other"):
        with pytest.raises(ValueError, match=r"'auto' needs.*Give the grid yourself"):
            jm.cross_validate(model, X, Y, 3, key=KEY, grid={name: "auto"})


def test_a_winner_at_the_edge_of_its_grid_is_pointed_out():
    for values, note in ([1e3, 1e4, 1e5], "smallest l2"), ([0, 1e4], None), ([1e-3, 1, 1e4], None):
        cv = jm.cross_validate(models.logistic, X, Y, 3, key=KEY, grid={"l2": values})
        fit = jm.fit(jm.tune(models.logistic, 3, grid={"l2": values}), X, Y, key=KEY)
        for text in repr(cv), repr(fit), fit._repr_html_():
            assert (f"edge of the grid, with the {note}" in text) if note else "edge" not in text


def test_metrics_by_name():
    def scores(chosen):
        return jm.cross_validate(models.logistic(1.0), X, Y, 3, key=KEY, metrics=chosen).scores

    expected = scores([metrics.roc_auc, metrics.f1])
    assert_array_equal(scores(["loss", "roc_auc", metrics.f1])["roc_auc"], expected["roc_auc"])
    assert_array_equal(scores({"mine": "f1"})["mine"], expected["f1"])
    with pytest.raises(ValueError, match=r"one of .*'roc_auc'.* but it is 'auc'"):
        scores("auc")


@pytest.mark.parametrize("family", ["poisson", "softmax"])
def test_one_offset_serves_every_row(family):
    x, y = simulate(family)
    model = getattr(models, family)(1.0)
    fit, plain = jm.fit(model, x, y, offset=np.log(2)), jm.fit(model, x, y)
    assert_allclose(jm.predict(fit, x, offset=np.log(2)), jm.predict(plain, x), 1e-7)
    ratio = jm.predict(fit, x, offset=0) / jm.predict(plain, x)
    assert_allclose(ratio, 0.5 if family == "poisson" else 1, 1e-7)


@pytest.mark.parametrize("class_weight", ["balanced", {"bad": 5}])
@pytest.mark.parametrize("family", ["logistic", "softmax"])
def test_class_weights_change_training_only(class_weight, family, namespace):
    (x, y), folds = credit(500), np.arange(500) % 3
    y = y if family == "logistic" else y.where(x["Time"] > 30, "brief")
    step = jm.preprocessing.impute(0)
    model = getattr(models, family)(2.0, class_weight=class_weight, preprocess=step)
    theirs = LogisticRegression(
        C=0.5, class_weight=class_weight, solver="newton-cholesky", tol=1e-12
    )
    theirs = pipeline(x, theirs, SimpleImputer(strategy="constant"))
    expected = cross_validate(theirs, x, y, cv=pairs(folds), scoring=["neg_log_loss", "accuracy"])
    cv = jm.cross_validate(model, x, y, folds, metrics="accuracy")
    assert_allclose(cv.scores["loss"], -expected["test_neg_log_loss"], 1e-6)
    assert_allclose(cv.scores["accuracy"], expected["test_accuracy"])


def test_class_weights_are_in_the_objective_and_need_sandwich_errors():
    weight = np.where(Y == 1, 3.0, 1.0)
    fit, expected = (
        jm.fit(models.logistic(class_weight={1: 3}), X, Y),
        jm.fit(models.logistic(), X, Y, weight=weight),
    )
    assert_allclose(fit.objective, expected.objective)
    errors = jm.laplace(expected, X, Y, weight=weight, weight_kind="sampling")
    assert_allclose(jm.laplace(fit, X, Y, robust="HC1").se.coef, errors.se.coef, 1e-6)
    with pytest.raises(ValueError, match=r"With class_weight.*robust=True"):
        jm.laplace(fit, X, Y)
    with pytest.raises(ValueError, match="class_weight names 'yes', but the classes"):
        jm.fit(models.logistic(class_weight={"yes": 3}), X, Y)
