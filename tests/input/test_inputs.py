"""Data as users hold it, and the errors for data that is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from datasets import FOLDS, N, simulate
from numpy.testing import assert_allclose, assert_array_equal

import jaxml as jm
from jaxml import models
from jaxml.fitting._training import reading

X, Y = simulate("logistic")
TABLE = pd.DataFrame(X, columns=list("abcd"), index=2 * np.arange(N))
MODEL = models.logistic(l2=1)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X.tolist(), Y.tolist()),
        (tuple(map(tuple, X)), tuple(Y)),
        (np.asfortranarray(X), Y[:, None]),
        (X.astype(object), Y.astype(bool)),
        (X, 2.0 * Y - 1),
        (X, Y + 2**40),
        (TABLE, pd.Series(np.where(Y, "yes", "no"))),
        (TABLE.convert_dtypes(), pd.DataFrame({"y": pd.Categorical(np.where(Y, "b", "a"))})),
    ],
)
def test_any_container_gives_the_same_fit(x, y):
    fit, clean = jm.fit(MODEL, x, y), jm.fit(MODEL, X, Y)
    assert_allclose(jm.predict(fit, x), jm.predict(clean, X), 1e-12)
    assert_array_equal(jm.classify(fit, x), np.unique(np.asarray(y))[jm.classify(clean, X)])


def spoil(array, value, index=3):
    array = np.array(array, object if value is None else float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": spoil(X, np.nan, (3, 2))}, "x must be finite, but row 3 holds nan in column 2"),
        ({"x": spoil(X, np.inf)}, "x must be finite, but row 3"),
        ({"x": spoil(X, None)}, "row 3 holds nan.*preprocessing.impute"),
        ({"x": X[:, :, None]}, r"x must have shape \(rows, columns\)"),
        ({"x": [[1, 2], [3]]}, "x must be rectangular"),
        ({"x": X * 1j}, "x must hold real numbers"),
        ({"y": None}, "y is missing"),
        ({"y": Y[1:]}, "y has 119 rows but x has 120"),
        ({"y": spoil(Y, np.nan)}, "y must be finite, but row 3"),
        ({"y": ["a", "b", np.nan] * 40}, "y must .* nothing missing, but row 2"),
        ({"y": spoil(Y, 2)}, "Use models.softmax"),
        ({"y": X[:, 0]}, "not measurements"),
        ({"y": np.c_[Y, Y]}, "y must be a single column"),
        ({"y": 0 * Y}, "single class"),
        ({"weight": spoil(np.ones(N), -1)}, "weight must not be negative, but row 3"),
        ({"weight": np.zeros(N)}, "weight's sum must be positive"),
        ({"weight": FOLDS != 2}, "no held-out row with weight in fold 2"),
        ({"offset": np.ones((N, 2))}, "offset must have shape"),
        ({"model": models.poisson(), "y": spoil(Y, -1)}, "y must not be negative, but row 3"),
        ({"model": models.logistic}, "Call it"),
        ({"model": models.logistic([1, 2])}, "as a grid"),
        ({"grid": {"l2": [1]}}, "must be a function"),
        ({"model": models.logistic, "grid": {"l2": [1, -1]}}, "l2 must be finite and not negative"),
        ({"model": models.logistic, "grid": {"l2": 1.0}}, "must be a list"),
        ({"folds": 5}, r"jm\.kfold"),
        ({"folds": np.zeros(N, int)}, "no training row"),
        ({"folds": jm.kfold(None, 50, 2)}, "splits 50 rows"),
        ({"folds": [([0, 1], [1, 2])]}, "trains and tests on row 1"),
        ({"folds": [([0, 1], [N])]}, r"lie in 0\.\.119"),
        ({"metrics": [0.5]}, "must be a function"),
        ({"metrics": [lambda y_true, y_pred: 0]}, "takes the target first"),
    ],
)
def test_errors_name_the_argument_and_the_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        jm.cross_validate(**{"model": MODEL, "x": X, "y": Y, "folds": FOLDS} | changes)


def test_binding_leaves_the_inputs_as_they_were():
    x, y = np.arange(12.0).reshape(6, 2) ** 0.5, np.array(["b", "a", "a", "b", "a", "b"])
    kept = jm.fit(models.logistic(l2=1.0), x, y).predictor.model
    with reading(x, y) as inputs:
        before = dict(vars(inputs))
        fold = inputs.within(np.arange(6) < 4)
        kept.bind(fold)
        kept.bind(inputs)
    assert vars(inputs).keys() == before.keys()
    assert all(getattr(inputs, name) is value for name, value in before.items())
    assert (inputs.training_weight.sum(), fold.training_weight.sum()) == (6, 4)
    assert fold.labels is inputs.labels
    with pytest.raises(AttributeError, match="cannot assign"):
        inputs.weight = None


def test_a_traced_check_counts_for_every_fold_but_not_beyond_an_inner_trace():
    def valid(value):
        with reading(np.ones(3)) as inputs:
            jax.eval_shape(lambda a: inputs.isolated().holds(a < 0), value)
            inputs.within(np.arange(3) < 2).require(value > 0, "value", value, "be positive")
            return inputs.valid

    assert jax.vmap(valid)(jnp.array([1.0, -1.0])).tolist() == [True, False]
