"""Curves, coefficient paths and forest plots."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from datasets import FOLDS, pairs, simulate
from matplotlib.colors import to_rgba
from scipy import stats
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import cross_validate

import jaxml as jm
from jaxml import models, plot

NAMES = ["$x$", "a_b", "_hidden", r"<b>\frac \$"]
X, Y = simulate("linear")
TABLE = pd.DataFrame(X, columns=NAMES)
PENALTIES = [10.0, 0.0, 0.1, 1.0, 1000.0, 100.0]
ridge = functools.partial(models.linear, standardize=False)


@pytest.fixture(scope="module")
def cv():
    return jm.validation_curve(ridge, X, Y, FOLDS, grid={"l2": PENALTIES})


@pytest.fixture(scope="module")
def path():
    return jm.coefficient_path(ridge, TABLE, Y, grid={"l2": PENALTIES})


def regridded(result, **grid):
    """The same numbers, as if they came from another grid."""
    axes = type(result.axes).of(grid)
    scores, status = jax.tree.map(
        lambda a: a.reshape(*axes.shape, -1), (result.scores, result.status)
    )
    numbers = {"scores": scores, "status": status, "reuse": result.reuse.reshape(axes.shape)}
    return dataclasses.replace(result, axes=axes, train=None, **numbers)


def test_a_curve_shows_scikit_learns_scores(cv, line):
    options = {"cv": pairs(FOLDS), "scoring": "neg_mean_squared_error", "return_train_score": True}
    found = [cross_validate(Ridge(alpha), X, Y, **options) for alpha in sorted(PENALTIES)]
    held, train = (-np.array([f[k] for f in found]) / 2 for k in ("test_score", "train_score"))
    ax = plot.curve(cv)
    np.testing.assert_allclose(line(ax, "held out"), [sorted(PENALTIES), held.mean(axis=1)])
    np.testing.assert_allclose(line(ax, "training")[1], train.mean(axis=1))
    band = ax.collections[0].get_paths()[0].vertices
    for penalty, scores in zip(sorted(PENALTIES), held, strict=True):
        edges = np.unique(band[band[:, 0] == penalty, 1])
        np.testing.assert_allclose(edges, scores.mean() + np.array([-1, 1]) * stats.sem(scores))
    best = held.mean(axis=1).argmin()
    np.testing.assert_allclose(line(ax, "best")[:, 0], [sorted(PENALTIES)[best], held[best].mean()])
    assert ax.get_xscale() == "symlog"
    assert -0.1 < ax.get_xlim()[0] < 0


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        (range(1, 7), "linear"),
        ([1, 2, 4, 8, 16, 32], "log"),
        (np.linspace(0.01, 1, 6), "linear"),
        ([-1, 0, 1, 10, 100, 1000], "linear"),
    ],
)
def test_the_scale_follows_the_spacing_of_the_grid(cv, values, scale):
    assert plot.curve(regridded(cv, a=values)).get_xscale() == scale


def test_a_second_keyword_gives_a_line_for_each_value(cv, line, rendered):
    result = regridded(cv, _kind=NAMES[:2], l2=[1.0, 2.0, 3.0])
    ax = plot.curve(result)
    np.testing.assert_allclose(line(ax, " _kind = a_b"), [[1, 2, 3], cv.mean["loss"][3:]])
    assert "_kind = $x$" in rendered(ax)
    ax = plot.curve(result, along="_kind")
    np.testing.assert_allclose(line(ax, "l2 = 2")[1], cv.mean["loss"][[1, 4]])
    assert {*NAMES[:2], "_kind"} <= set(rendered(ax))


def test_labelled_curves_share_an_axes(cv, line, rendered):
    doubled = dataclasses.replace(cv, scores={"loss": 2 * cv.scores["loss"]})
    ax = plot.curve(doubled, label="b", one_se="l2", ax=plot.curve(cv, label="_a"))
    first = line(ax, " _a")[1]
    (second,) = [each.get_ydata() for each in ax.lines if each.get_label() == "b"]
    np.testing.assert_allclose(second, 2 * first)
    assert rendered(ax)[-5:] == ["_a", "b", "training", "best", "simplest within 1 se"]


def test_a_failed_candidate_is_marked_and_never_best(cv, line, rendered):
    scores, status, winner = cv.scores["loss"].copy(), cv.status.copy(), cv.winner()
    scores[winner, 0], status[winner, 0] = np.nan, jm.Status.DIVERGED
    ax = plot.curve(dataclasses.replace(cv, scores={"loss": scores}, status=status))
    crosses = [x for each in ax.lines if each.get_marker() == "x" for x in each.get_xdata()]
    assert crosses == [PENALTIES[winner]] != line(ax, "best")[0].tolist()
    assert "a fit failed" in rendered(ax)
    ax = plot.curve(dataclasses.replace(cv, scores={"loss": scores * np.nan}))
    assert not any(text.startswith("best") for text in rendered(ax))


def test_only_a_learning_curve_counts_rows_and_has_no_best(cv, rendered):
    curve = jm.learning_curve(ridge(1.0), X, Y, FOLDS, sizes=[20, 60], key=jax.random.key(0))
    texts = rendered(plot.curve(curve))
    assert "training rows" in texts
    assert not any(text.startswith("best") for text in texts)
    assert plot.curve(regridded(cv, size=range(6))).get_xlabel() == "size"


def test_a_path_shows_scikit_learns_coefficients(path, line, rendered):
    expected = np.array([Ridge(alpha).fit(X, Y).coef_ for alpha in sorted(PENALTIES)])
    ax = plot.coefficient_path(path)
    np.testing.assert_allclose(line(ax, "a_b"), [sorted(PENALTIES), expected[:, 1]])
    assert set(NAMES) <= set(rendered(ax))
    reordered = pl.from_pandas(TABLE[NAMES[::-1]])
    ax = plot.coefficient_path(path, x=reordered, top=1, at={"l2": 10.0})
    (named,) = [each for each in ax.lines if each.get_color() == to_rgba("C0")]
    scaled = expected * X.std(axis=0)[None]
    leading = (abs(scaled) / abs(scaled).sum(axis=1, keepdims=True)).sum(axis=0).argmax()
    np.testing.assert_allclose(named.get_ydata(), scaled[:, leading])
    assert {NAMES[leading], "3 others", "l2 = 10"} <= set(rendered(ax))


def test_at_picks_one_path_from_a_grid_of_two_keywords(line):
    grid = {"factor": [1.0, 5.0], "l2": [1.0, 2.0, 3.0]}
    path = jm.coefficient_path(lambda factor, l2: ridge(factor * l2), X, Y, grid=grid)
    expected = [Ridge(5 * l2).fit(X, Y).coef_[0] for l2 in grid["l2"]]
    ax = plot.coefficient_path(path, at={"factor": 5.0})
    np.testing.assert_allclose(line(ax, "x0"), [grid["l2"], expected])
    with pytest.raises(ValueError, match="varies 'factor'"):
        plot.coefficient_path(path)


def test_classes_are_named_in_paths_and_forests(line, rendered):
    labels = np.array(["$a$", "_b", "c"])[simulate("softmax")[1]]
    softmax = functools.partial(models.softmax, standardize=False)
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(X, labels).coef_
    path = jm.coefficient_path(softmax, X, labels, grid={"l2": [1.0]})
    assert set(labels) <= set(rendered(plot.coefficient_path(path)))
    ax = plot.coefficient_path(path, output="_b")
    np.testing.assert_allclose(line(ax, "x2")[1], expected[1, 2], rtol=1e-5)
    ax = plot.coefficients(jm.fit(softmax(1.0), X, labels))
    np.testing.assert_allclose(line(ax, "c")[0], expected[2], rtol=1e-5)


def test_a_forest_shows_the_intervals_of_least_squares(line, rendered):
    design = np.column_stack([np.ones(len(X)), X])
    beta, (misfit,) = np.linalg.lstsq(design, Y)[:2]
    df = len(X) - 5
    width = stats.t.ppf(0.95, df) * np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * misfit / df)
    results = {
        "a": jm.laplace(jm.fit(ridge(), TABLE, Y), TABLE, Y),
        "b": jm.bayesian_linear(TABLE, Y),
    }
    ax = plot.coefficients(results, level=0.9, intercept=True)
    for name, bars in zip(results, ax.collections, strict=True):
        np.testing.assert_allclose(line(ax, name)[0], beta)
        np.testing.assert_allclose(
            np.array(bars.get_segments())[..., 0].T, [beta - width, beta + width]
        )
    assert [t for t in rendered(ax) if t in [*NAMES, "intercept"]] == ["intercept", *NAMES]


def test_a_forest_of_a_tuned_fit_keeps_the_largest_terms(rendered):
    fit = jm.fit(jm.tune(ridge, FOLDS, grid={"l2": PENALTIES}), TABLE, Y)
    scaled = Ridge(fit.hyper["l2"]).fit(X, Y).coef_ * X.std(axis=0)
    order = np.argsort(-abs(scaled))[:3]
    ax = plot.coefficients(fit, x=X.tolist(), top=3, sort=True)
    np.testing.assert_allclose(ax.lines[1].get_xdata(), scaled[order])
    texts = rendered(ax)
    assert [text for text in texts if text in NAMES] == [NAMES[j] for j in order]
    assert "the largest 3 of 4 terms" in texts


def test_bad_input_is_named(cv, path):
    fit = jm.fit(ridge(), X, Y)
    failed = dataclasses.replace(fit.solution, status=np.int32(jm.Status.NO_OPTIMUM))
    for call, message in [
        (
            lambda: plot.curve(fit),
            "must come from jm.cross_validate, or .* tuned model, but it is a Fit",
        ),
        (lambda: plot.curve(cv, "auc"), "metric must be one of"),
        (lambda: plot.curve(cv, along="l1"), "along must be one of"),
        (lambda: plot.curve(cv, ax=[1, 2]), "one Matplotlib Axes"),
        (lambda: plot.curve(jm.cross_validate(ridge(), X, Y, FOLDS)), "no grid"),
        (lambda: jax.jit(plot.curve)(cv), "traced"),
        (lambda: plot.coefficient_path(path, x=TABLE[NAMES[:3]]), "lacks"),
        (lambda: plot.coefficient_path(path, at={"l1": 1.0}), "keyword of at"),
        (lambda: plot.coefficients(fit, x=X[:, :2]), "each of the 4 terms"),
        (lambda: plot.coefficients(dataclasses.replace(fit, solution=failed)), "no finite optimum"),
        (lambda: plot.history(fit), "no history"),
        (lambda: plot.decision_boundary(fit, X), "not of a classifier"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_listed_candidates_are_points_unless_one_keyword_varies():
    listed = [{"l2": 10.0, "l1": 1.0}, {"l2": 1.0, "l1": 2.0}, {"l2": 100.0, "l1": 1.0}]
    for grid, style in (listed, "None"), (listed[::2], "-"):
        cv = jm.cross_validate(ridge, X, Y, FOLDS, grid=grid)
        drawn, order = plot.curve(cv).lines[0], np.argsort(cv.grid["l2"])
        assert drawn.get_linestyle() == style
        np.testing.assert_allclose(drawn.get_xdata(), np.take(cv.grid["l2"], order))
        np.testing.assert_allclose(drawn.get_ydata(), cv.mean["loss"][order])


def test_curves_show_the_mean_and_spread_over_folds_and_seeds(rendered):
    def model(name):
        return models.linear(solver=jm.solvers.descent(optax.sgd(0.1), epochs=3, batch_size=16))

    options = {"seeds": 2, "key": jax.random.key(0), "keep": ("curves", "train")}
    cv = jm.cross_validate(model, X, Y, np.arange(len(Y)) % 2, grid={"name": ["$a$"]}, **options)
    ax, scores = plot.curves(cv), cv.curves["loss"].reshape(4, 3)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), np.c_[1:4, scores.mean(axis=0)])
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    np.testing.assert_allclose(top, (scores.mean(axis=0) + scores.std(axis=0)).max())
    np.testing.assert_allclose(ax.lines[1].get_ydata()[-1], cv.train.mean["loss"][0])
    assert "name = $a$" in rendered(ax)
    with pytest.raises(ValueError, match="keep="):
        plot.curves(dataclasses.replace(cv, curves=None))
