"""Decision boundaries, confusion matrices and ranking curves."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from datasets import N, simulate
from sklearn import metrics
from sklearn.naive_bayes import BernoulliNB

import jaxml as jm
from jaxml import models, plot

NAMES = ["$x$", "a_b", "_hidden", r"<b>\frac \$"]
CLASSES = np.array(["$a$", "_b", "c\\"])
X, CODES = simulate("softmax")
LABELS, TABLE = CLASSES[CODES], pd.DataFrame(X, columns=NAMES)
TWO = np.where(simulate("logistic")[1], "yes", "_no")
SCORES, WEIGHT = X[:, :3].round(1), np.arange(N) % 3 / 2


def outlines(ax):
    """The points of all the boundaries that are drawn."""
    sets = [each for each in ax.collections if getattr(each, "filled", True) is False]
    return np.concatenate([path.vertices for each in sets for path in each.get_paths()])


def test_a_logistic_boundary_is_where_the_log_odds_are_zero(rendered):
    fit = jm.fit(models.logistic(1.0), TABLE, TWO)
    shuffled = pl.from_pandas(TABLE[NAMES[::-1]])
    options = {"columns": (NAMES[3], 0), "held": {"a_b": 0.25}, "resolution": 20}
    ax = plot.decision_boundary(fit, shuffled, TWO.tolist(), **options)
    (last, first), median = outlines(ax).T, np.sort(X[:, 2])[(N - 1) // 2]
    rows = np.column_stack(np.broadcast_arrays(first, 0.25, median, last))
    np.testing.assert_allclose(rows @ fit.params.coef + fit.params.intercept, 0, atol=1e-9)
    (points,) = [each for each in ax.collections if each.get_label() == "yes"]
    np.testing.assert_array_equal(points.get_offsets(), X[TWO == "yes"][:, [3, 0]])
    title = f"held at a_b = 0.25, _hidden = {median:.4g}"
    assert {NAMES[0], NAMES[3], "_no", title} <= set(rendered(ax))


def test_the_boundary_of_two_means_is_as_far_from_each(rendered):
    fit = jm.fit(models.kmeans(2), X[:, :2], init=X[:2, :2])
    ax = plot.decision_boundary(fit, X[:, :2], resolution=20)
    near, far = (np.linalg.norm(outlines(ax) - mean[None], axis=1) for mean in fit.params.means)
    np.testing.assert_allclose(near, far)
    assert "cluster 1" in rendered(ax)
    known = np.arange(N) < 30
    y = [label if flag else None for label, flag in zip(LABELS, known, strict=True)]
    ax = plot.decision_boundary(fit, X[:, :2], y, labelled=known, resolution=20)
    (grey,) = [each for each in ax.collections if each.get_label() == "unlabelled"]
    np.testing.assert_array_equal(grey.get_offsets(), X[~known, :2])
    assert set(CLASSES) <= set(rendered(ax))


def test_a_model_of_indicators_gets_a_cell_for_each_combination():
    x = (X[:, :2] > np.median(X[:, :2], axis=0)[None]) * 1
    y = x[:, 0] & x[:, 1]
    ax = plot.decision_boundary(jm.fit(models.naive_bayes("bernoulli"), x, y), x, y, resolution=20)
    regions = [each.get_paths()[0] for each in ax.collections if getattr(each, "filled", False)]
    corners = [[0, 0], [0, 1], [1, 0], [1, 1]]
    expected = BernoulliNB().fit(x, y).predict(corners)
    np.testing.assert_array_equal(regions[1].contains_points(corners), expected)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(None, None), ("true", "true"), ("predicted", "pred")]
)
def test_the_confusion_matrix_is_scikit_learns(ours, theirs, rendered):
    guess, order = CLASSES[SCORES.argmax(axis=1)], CLASSES[::-1]
    options = {"weight": WEIGHT, "classes": order, "normalize": ours}
    ax = plot.confusion_matrix(pl.Series(guess), pd.DataFrame({"y": LABELS}), **options)
    expected = metrics.confusion_matrix(
        LABELS, guess, labels=order, sample_weight=WEIGHT, normalize=theirs
    )
    np.testing.assert_allclose(ax.images[0].get_array(), expected, rtol=1e-6)
    written = [float(text.get_text()) for text in ax.texts]
    np.testing.assert_allclose(written, expected.ravel(), atol=0.0051)
    assert [text for text in rendered(ax) if text in order] == [*order, *order]


def test_roc_curves_are_scikit_learns(line, rendered):
    ax = plot.roc(
        SCORES[:, 0].tolist(), pd.Series(TWO, dtype="category"), weight=WEIGHT, label="_1"
    )
    plot.roc(SCORES[:, 1:], TWO, weight=WEIGHT, label="$2$", ax=ax)
    texts = rendered(ax)
    for label, start, scores in ("_1", " _1", SCORES[:, 0]), ("$2$", r"\$2", SCORES[:, 2]):
        arguments = {"y_true": TWO == "yes", "y_score": scores, "sample_weight": WEIGHT}
        expected = metrics.roc_curve(**arguments, drop_intermediate=False)[:2]
        np.testing.assert_allclose(line(ax, start), expected, atol=1e-6)
        assert f"{label} (AUC {metrics.roc_auc_score(**arguments):.3f})" in texts
    assert texts.count("chance") == 1
    assert "true positive rate (positive: yes)" in texts


def test_the_area_under_each_precision_curve_is_the_average_precision(rendered):
    ax = plot.precision_recall(SCORES, LABELS, weight=WEIGHT)
    texts = rendered(ax)
    for j, label in enumerate(CLASSES):
        expected = metrics.average_precision_score(j == CODES, SCORES[:, j], sample_weight=WEIGHT)
        recall, precision = ax.lines[2 * j].get_path().vertices.T
        assert np.trapezoid(precision, recall) == pytest.approx(expected, abs=1e-6)
        assert f"{label} (AP {expected:.3f})" in texts
        chance = np.average(j == CODES, weights=WEIGHT)
        np.testing.assert_allclose(ax.lines[2 * j + 1].get_ydata(), chance, rtol=1e-6)


def test_bad_input_is_named():
    fit = jm.fit(models.logistic(1.0), TABLE, TWO)
    for call, message in [
        (lambda: plot.decision_boundary(fit, TABLE, columns=("a_b", "z")), "names 'z'"),
        (lambda: plot.decision_boundary(fit, TABLE, columns=(1, "a_b")), "two different"),
        (lambda: plot.decision_boundary(fit, TABLE, held={0: 1.0}), "column that is drawn"),
        (lambda: plot.decision_boundary(fit, TABLE, TWO[:5]), "y has 5 rows"),
        (lambda: plot.decision_boundary(fit, TABLE, CODES), "the fit's classes are"),
        (lambda: plot.decision_boundary(fit, X[:, 0]), "two columns or more"),
        (lambda: plot.confusion_matrix(SCORES[:, 0], CODES), "class labels, not scores"),
        (lambda: plot.confusion_matrix(CODES, LABELS), "both hold strings"),
        (lambda: plot.confusion_matrix(CODES, CODES, normalize=True), "normalize must be one of"),
        (lambda: plot.roc(TWO, SCORES[:, 0]), "scores must hold real numbers"),
        (lambda: plot.roc(SCORES[:, 0], LABELS), "stand for 2 classes, but there are 3"),
        (lambda: plot.roc([0.1, 0.2], [1, 1]), "two classes"),
        (lambda: plot.roc([0.1, 0.2], [1, 1], classes=[0, 1]), r"no row of the classes \[0\]"),
        (lambda: plot.roc([0.1, 0.2], [0, 2], classes=[0, 1]), "target must be one of"),
        (lambda: plot.roc([0.1, np.nan], [0, 1]), "scores must"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
