"""The group lasso meets its optimality conditions, which are sufficient, on real tables."""

import jax
import numpy as np
import pandas as pd
import pytest
from datasets import credit, simulate
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import MultiTaskLasso, Ridge

import jaxml as jm
from jaxml import models, penalties, plot, preprocessing

TABLE, STATUS = credit(500)
PRICE, TABLE = TABLE["Price"].to_numpy(float), TABLE[["Job", "Age", "Marital", "Time", "Home"]]
FOLDS = np.arange(len(TABLE)) % 3
X, Y = simulate("linear")


def dummies(table):
    """The design that is penalised, and each term's column."""
    parts = [
        ((column - column.mean()) / column.std(ddof=0)).to_frame()
        if column.dtype.kind in "if"
        else pd.get_dummies(column.astype(object).fillna("~"))
        for _, column in table.items()
    ]
    return np.hstack(parts).astype(float), np.repeat(table.columns, [a.shape[1] for a in parts])


@pytest.mark.parametrize("l1", [None, 1.0])
@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_each_fold_is_optimal_on_its_own_rows(family, l1, namespace):
    y = PRICE / 500 if family == "linear" else np.float64(STATUS == "good")

    def model(strength):
        return getattr(models, family)(0.5, l1, penalty=penalties.group(strength))

    cv = jm.cross_validate(model, TABLE, y, FOLDS, grid={"strength": [1.0, 8.0]}, keep="fits")
    dropped = set()
    for place, fold in np.ndindex(2, 3):
        fit, rows, strength = cv.fits[place, fold], fold != FOLDS, cv.grid["strength"][place]
        design, columns = dummies(TABLE[rows])
        table = fit.to_frame()[1:][fit.predictor.features.encoding.estimated()]
        units = [TABLE[rows][c].std(ddof=0) if TABLE[c].dtype.kind in "if" else 1 for c in columns]
        coef = table["coef"].to_numpy() * units
        slope = design.T @ (jm.predict(fit, TABLE[rows]) - y[rows]) + 0.5 * coef
        for column in TABLE:
            own, limit = columns == column, strength * np.sum(columns == column) ** 0.5
            excess = np.maximum(abs(slope[own]) - (l1 or 0), 0)
            if not coef[own].any():
                assert np.linalg.norm(excess) <= limit
                dropped.add(column)
                continue
            pull = limit * coef[own] / np.linalg.norm(coef[own]) + (l1 or 0) * np.sign(coef[own])
            assert_allclose(np.where(coef[own] == 0, excess, slope[own] + pull), 0, atol=1e-4)
    assert dropped and not cv.status.any()


def test_several_targets_share_their_columns():
    y, model = (
        np.c_[Y, X[:, 0] - Y],
        models.linear(penalty=penalties.group(20.0), standardize=False),
    )
    theirs = MultiTaskLasso(20 / len(y), tol=1e-14).fit(X, y)
    assert_allclose(jm.fit(model, X, y).params.coef, theirs.coef_.T, atol=1e-7)


def test_groups_of_one_column_are_the_lasso_in_float32_too():
    x = np.float32(X * [1, 100, 0.01, 1])
    ours, lasso = (
        jm.fit(models.linear(standardize=False, **options), x, Y).params.coef
        for options in ({"penalty": penalties.group(3.0)}, {"l1": 3.0})
    )
    assert_allclose(ours, lasso, 1e-3)


@pytest.mark.parametrize("groups", [None, ["a", "b", "a", "b", "c"], [["Job", 1], ["Home"]]])
def test_an_automatic_grid_starts_where_the_first_group_enters(groups):
    def model(strength):
        return models.logistic(1.0, penalty=penalties.group(strength, groups))

    y = PRICE > 1400
    path = jm.coefficient_path(model, TABLE, y, grid={"strength": "auto"})
    free = ("Marital", "Time") if groups and isinstance(groups[0], list) else ("none",)
    penalised = [not term.startswith(free) for term in path.terms]
    just_below = jm.fit(model(0.999 * path.grid["strength"][0]), TABLE, y).params.coef
    assert (
        not path.coef[0, penalised].any() and just_below[penalised].any() and not path.status.any()
    )
    assert plot.coefficient_path(path, ax=Figure().subplots()).lines


@pytest.mark.parametrize("l1", [None, 2.0])
def test_the_derivative_in_the_strength(l1):
    def loss(strength):
        model = models.linear(l1=l1, penalty=penalties.group(strength, [0, 0, 1, 1]))
        return jm.cross_validate(model, X * [1, 1, 0, 1], Y, np.arange(len(Y)) % 2).mean["loss"]

    with jax.enable_x64(True):
        assert_allclose(jax.grad(loss)(9.0), (loss(9.001) - loss(8.999)) / 0.002, 1e-4)


def test_a_held_out_level_changes_no_fit():
    model, other = models.linear(penalty=penalties.group(2e3)), TABLE.astype({"Job": object})
    other.loc[other.index[FOLDS == 0][:20], "Job"] = "new"
    one, two = (
        jm.cross_validate(model, x, PRICE, FOLDS, keep="fits").fits[0] for x in (TABLE, other)
    )
    rows = TABLE[FOLDS > 0]
    assert_allclose(jm.predict(one, rows), jm.predict(two, rows), 1e-7)
    assert_array_equal(one.status, 0)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([[0, 1], [1, 2]], "must not overlap, but column 1"),
        ([["Job"], ["job"]], "names 'job'"),
        ([0, 1], "2 labels, but there are 5 columns"),
        ([0, [1]], "not both"),
        ([0, 0, 1, 1, None], "missing label"),
    ],
)
def test_bad_groups_are_named(groups, message):
    with pytest.raises(ValueError, match=message):
        jm.fit(models.linear(penalty=penalties.group(1.0, groups)), TABLE, PRICE)


@pytest.mark.parametrize("l1", [None, 1e-9])
def test_a_group_of_mixed_units_is_a_ridge_of_its_own_norm(l1, namespace):
    x = (X + X[:, :1]) * [1e5, 1e3, 1, 0.1]
    fit = jm.fit(
        models.linear(l1=l1, penalty=penalties.group(1.0, [0] * 4), standardize=False), x, Y
    )
    ridge = Ridge(2 / np.linalg.norm(fit.params.coef), solver="svd").fit(x, Y)
    assert_allclose(fit.params.coef, ridge.coef_, 1e-5)


def test_a_formulas_terms_are_its_groups():
    steps = preprocessing.formula("bs(Age, df=4) + Job + Time")
    rows = TABLE["Job"].notna().to_numpy()

    def coef(groups):
        model = models.linear(penalty=penalties.group(9e3, groups), preprocess=steps)
        return jm.fit(model, TABLE[rows], PRICE[rows]).params.coef

    assert_allclose(coef(None), coef([["Job"], ["bs(Age, df=4)"], ["Time"]]))
    assert sorted(np.unique(coef(None)[:4] != 0)) in ([False], [True]) and coef(None).any()
