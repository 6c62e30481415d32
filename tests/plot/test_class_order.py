"""Pictures keep the order of the classes, and name the positive one."""

import numpy as np
import pandas as pd
from datasets import simulate
from numpy.testing import assert_allclose
from sklearn import metrics as sk

import jaxml as jm
from jaxml import models, plot

X, Y = simulate("logistic")
WORDS = np.where(Y, "acute", "mild")
ORDERED = pd.Series(pd.Categorical(WORDS, ["mild", "acute"], ordered=True))


def test_pictures_of_metrics():
    ax = plot.confusion_matrix(np.roll(WORDS, 1), ORDERED)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["mild", "acute"]
    assert_allclose(ax.images[0].get_array(), sk.confusion_matrix(Y, np.roll(Y, 1)))
    ax = plot.roc(pd.DataFrame({"acute": X[:, 0], "mild": -X[:, 0]}), ORDERED)
    assert "positive: acute" in ax.get_ylabel()
    assert ax.lines[0].get_label() == f"AUC {sk.roc_auc_score(Y, X[:, 0]):.3f}"


def test_pictures_of_coefficients():
    x = pd.DataFrame(X, columns=["intercept", "b", "c", "d"])
    fits = {"own": jm.fit(models.logistic(1.0), x, ORDERED)}
    fits["sorted"] = jm.fit(models.logistic(1.0), x, WORDS)
    ax = plot.coefficients(fits, x=x, intercept=True)
    assert [t.get_text() for t in ax.get_yticklabels()[:2]] == ["intercept", "intercept (column)"]
    named = ["own (positive class acute)", "sorted (positive class mild)"]
    assert ax.get_legend_handles_labels()[1] == named
    path = jm.coefficient_path(models.logistic, x, ORDERED, grid={"l2": [1.0, 10.0]})
    assert "positive class acute" in plot.coefficient_path(path, x=x).get_ylabel()
