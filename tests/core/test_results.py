"""Results as DataFrames and as HTML."""

import pickle
from xml.etree import ElementTree

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from datasets import FOLDS, simulate
from numpy.testing import assert_allclose, assert_array_equal

import jaxml as jm
from jaxml import conjugate, losses, metrics, models

X, Y = simulate("linear")
NAMES = ["<script>alert(1)</script>", "a & b", "$x$", "intercept"]
TABLE = pd.DataFrame(X, columns=NAMES)
LABELS = np.array(["<i>", "term", "z"])[simulate("softmax")[1] % 3]
GRID = {"l2": [0.1, 10.0, 1000.0]}


@pytest.fixture(scope="module")
def cv():
    named = {NAMES[0]: metrics.r2}
    return jm.validation_curve(models.linear, TABLE, Y, FOLDS, grid=GRID, metrics=named)


@pytest.fixture(scope="module")
def softmax():
    return jm.fit(models.softmax(1.0), TABLE, LABELS)


@pytest.fixture(scope="module")
def results(cv, softmax):
    errors = jm.laplace(softmax, TABLE, LABELS)
    return [
        cv,
        softmax,
        errors,
        errors.predict(TABLE),
        jm.compare(cv, jm.cross_validate(models.linear, X, Y, FOLDS, grid={"l2": [1.0] * 3})),
        jm.coefficient_path(models.linear, TABLE, Y, grid=GRID),
        jm.bayesian_linear(TABLE, Y),
        jm.BiasVariance({NAMES[0]: X}, {NAMES[0]: np.zeros(4)}, 1),
        conjugate.dirichlet(1, sorted(NAMES)),
        conjugate.beta(2, 3),
        jm.log_posterior(models.linear(), TABLE, Y),
    ]


def test_html_holds_the_printed_text_and_no_markup_of_the_users(results):
    for result in results:
        page = ElementTree.fromstring(result._repr_html_())
        tags = {element.tag for element in page.iter()}
        assert tags == {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
        assert " ".join(page.itertext()).split() == repr(result).split()
        assert "mathjax_ignore" in page.get("class")
    assert NAMES[0] in ElementTree.fromstring(results[1]._repr_html_()).itertext()


def test_pandas_and_polars_get_the_same_frame(results):
    for result in results:
        ours, theirs = result.to_frame(), pickle.loads(pickle.dumps(result)).to_frame("polars")
        assert isinstance(ours, pd.DataFrame)
        assert isinstance(theirs, pl.DataFrame)
        assert list(ours) == theirs.columns
        for name in ours:
            assert_array_equal(ours[name].to_numpy(), theirs[name].to_numpy())


def test_the_folds_average_to_the_summary(cv):
    summary, folds = cv.to_frame(), cv.to_frame(by_fold=True)
    assert list(summary["l2"]) == GRID["l2"]
    assert set(folds["status"]) == {"converged"}
    for name in "loss", NAMES[0], "train loss":
        wide = folds.pivot(index="l2", columns="fold", values=name)
        assert_allclose(np.average(wide, 1, cv.weight), summary[name])
    assert_array_equal(summary["loss se"], cv.se["loss"])


def test_each_coefficient_has_its_term_and_class(results, softmax):
    expected = np.vstack([softmax.params.intercept, softmax.params.coef])
    for frame, name in (softmax.to_frame(), "coef"), (results[2].to_frame(), "estimate"):
        assert list(frame["term"][::3]) == ["intercept", *NAMES[:-1], "intercept (column)"]
        assert tuple(frame["class"][:3]) == softmax.classes
        assert_array_equal(frame[name], expected.ravel())
    chances = results[3].to_frame().pivot(index="row", columns="class", values="mean")
    assert_array_equal(chances, jm.predict(softmax, TABLE))


def test_each_point_of_a_path_is_that_fit(results):
    path = results[5].to_frame().query("l2 == 10")
    alone = jm.fit(models.linear(10.0), TABLE, Y).to_frame()
    assert list(path["term"]) == list(alone["term"])
    assert_allclose(path["coef"], alone["coef"], 1e-8)


def test_targets_keep_their_names_and_no_intercept_has_no_row():
    fit = jm.fit(models.linear(intercept=False), TABLE, pd.DataFrame({"up": Y, "down": -Y}))
    wide = fit.to_frame().pivot(index="term", columns="target", values="coef")
    assert len(wide) == 4
    assert_allclose(wide["down"][NAMES], np.linalg.lstsq(X, -Y)[0])


def test_any_parameters_get_a_row_per_number():
    fit = jm.minimize(lambda p: ((p["w"] - np.arange(2)) ** 2).sum(), {"w": np.ones(2), "id": "a"})
    assert list(fit.to_frame()["term"]) == ["w[0]", "w[1]"]
    assert_allclose(fit.to_frame()["estimate"], [0, 1], atol=1e-9)


def test_a_grid_of_any_values_loses_no_column():
    grid = {"loss": [losses.huber, (1, 2)], "status": [None, 2]}
    cv = jm.cross_validate(lambda **_: models.linear(), X, Y, FOLDS, grid=grid)
    frame = cv.to_frame("polars")
    assert frame["loss"].to_list() == ["huber", "huber", "(1, 2)", "(1, 2)"]
    assert_array_equal(frame["status"], [np.nan, 2, np.nan, 2])
    assert_array_equal(frame["loss_"], cv.mean["loss"].ravel())


def test_a_comparison_names_both_grids_and_takes_jax_numbers(cv):
    other = jm.cross_validate(models.linear, X, Y, FOLDS, grid={"l2": list(jax.numpy.ones(3))})
    frame = jm.compare(cv, other, level=jax.numpy.asarray(0.9)).to_frame()
    assert (list(frame["a l2"]), list(frame["b l2"])) == (GRID["l2"], [1.0] * 3)


def test_a_batch_prints_but_has_no_table(results):
    for result in [r for r in results if not isinstance(r, jm.Posterior)]:
        batch = jax.tree.map(lambda leaf: np.stack([leaf] * 2), result)
        assert repr(batch).startswith(f"{type(result).__name__}(")
        assert batch._repr_html_() is None
        with pytest.raises(ValueError, match="one concrete result"):
            batch.to_frame()
