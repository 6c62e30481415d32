"""pandas and Polars tables as input."""

import datetime

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from datasets import FOLDS, N, simulate
from numpy.testing import assert_allclose, assert_array_equal

import jaxml as jm
from jaxml import models

X, Y = simulate("logistic")
COLUMNS = dict(zip("abcd", X.T, strict=True))
NUMBERS_ONLY = models.naive_bayes()
MODEL = models.logistic(l2=1)
WORDS = np.where(Y, "yes", "no").tolist()
GROUPS = [f"site {row % 7}" for row in range(N)]
LIBRARIES = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


@pytest.mark.parametrize(
    "y",
    [
        pd.Series(WORDS, dtype=object),
        pd.Series(WORDS, dtype="string"),
        pd.Series(pd.Categorical(WORDS, ["yes", "unused", "no"])),
        pd.Categorical(WORDS),
        pd.Series(Y == 1, dtype="boolean"),
        pd.Series(Y, dtype="category"),
        pl.Series(WORDS),
        pl.Series(WORDS, dtype=pl.Categorical),
        pl.Series(WORDS, dtype=pl.Enum(["no", "unused", "yes"])),
        pl.Series(Y == 1),
        pl.DataFrame({"y": WORDS}),
    ],
)
def test_labels_of_any_type_fit_stratify_and_come_back(y):
    fit, clean = jm.fit(MODEL, pl.DataFrame(COLUMNS), y), jm.fit(MODEL, X, Y)
    assert_allclose(fit.params.coef, clean.params.coef, 1e-12)
    assert_array_equal(jm.classify(fit, X), np.unique(y.to_numpy())[jm.classify(clean, X)])
    assert_array_equal(jm.kfold(None, N, 3, stratify=y).ids, jm.kfold(None, N, 3, stratify=Y).ids)


@pytest.mark.parametrize(
    "groups",
    [
        pd.Series(GROUPS, dtype="category"),
        pl.Series(GROUPS),
        pl.Series(GROUPS, dtype=pl.Categorical),
        pl.Series([datetime.date(2020, 1, 1 + row % 7) for row in range(N)]),
    ],
)
def test_groups_of_any_type(groups):
    expected = jm.kfold(None, N, 3, groups=np.arange(N) % 7)
    assert_array_equal(jm.kfold(None, N, 3, groups=groups).ids, expected.ids)


@LIBRARIES
def test_columns_are_matched_by_name(library):
    cv = jm.cross_validate(MODEL, library.DataFrame(COLUMNS), WORDS, FOLDS, keep="fits")
    new = library.DataFrame({"note": GROUPS} | dict(reversed(COLUMNS.items())))
    for fit in cv.fits[0], jm.fit(MODEL, library.DataFrame(COLUMNS), WORDS):
        assert_allclose(jm.predict(fit, new), jm.predict(fit, X), 1e-14)
        with pytest.raises(ValueError, match=r"lacks the columns \['c'\]"):
            jm.predict(fit, new[["a", "b", "d"]])


@LIBRARIES
def test_a_series_keeps_its_name(library):
    table = library.DataFrame(COLUMNS)
    fit = jm.fit(MODEL, table["c"], Y)
    assert list(fit.to_frame()["term"]) == ["intercept", "c"]
    assert "positive class 1" in repr(fit)
    assert_array_equal(jm.predict(fit, table), jm.predict(fit, X[:, 2]))


@LIBRARIES
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1.0] * 3 + [None] * (N - 3), "missing value in row 3. Drop or fill"),
        ([1.0] * 3 + [np.nan] * (N - 3), "missing value in row 3. Drop or fill"),
        ([1.0] * 3 + [np.inf] * (N - 3), "row 3 holds inf. Drop or fill"),
        ([None] * N, "missing value|Drop the column"),
        (["1.5", "-2e3", "#DIV/0!"] * (N // 3), "such as '#DIV/0!' in row 2.* convert it"),
        (GROUPS, "not numbers. Drop the column, or encode it"),
        ([datetime.datetime(2020, 1, 1)] * N, "not numbers. Drop the column, or encode it"),
    ],
)
def test_a_bad_column_is_named_with_the_remedy(library, values, message):
    with pytest.raises(ValueError, match=rf"x \(column 'b'\).*({message})"):
        jm.fit(NUMBERS_ONLY, library.DataFrame(COLUMNS | {"b": values}), Y)


def test_numbers_mixed_with_text_and_further_text_columns_are_named():
    with pytest.raises(ValueError, match=r"column 'b'.* such as 'n/a' in row 2, not numbers"):
        jm.fit(NUMBERS_ONLY, pd.DataFrame(COLUMNS | {"b": [1.5, 2, "n/a"] * (N // 3)}), Y)
    with pytest.raises(ValueError, match=r"column 'e'.* same goes for \['f'\]. Only linear"):
        jm.fit(NUMBERS_ONLY, pl.DataFrame(COLUMNS | {"e": GROUPS, "f": WORDS}), Y)


def test_a_table_sorted_apart_from_its_labels_is_refused():
    table = pd.DataFrame(COLUMNS | {"y": Y}, index=np.arange(N) + 100)
    x = table.sort_values("a").drop(columns="y")
    with pytest.raises(ValueError, match=r"different orders.*y\.loc\[x\.index\]"):
        jm.fit(MODEL, x, table["y"])
    fit = jm.fit(MODEL, x, table["y"].loc[x.index])
    assert_allclose(fit.params.coef, jm.fit(MODEL, X, Y).params.coef, 1e-8)


def test_every_argument_with_rows_is_checked_for_order():
    x = pd.DataFrame(COLUMNS, index=np.arange(N) + 100)
    y, other = pd.Series(Y, x.index), pd.Series(FOLDS, x.index)[::-1]
    fit = jm.fit(MODEL, x, y)
    for call in [
        lambda: jm.fit(MODEL, x, y, groups=other),
        lambda: jm.cross_validate(MODEL, x, y, other),
        lambda: jm.kfold(None, N, 2, stratify=y, groups=other),
        lambda: jm.laplace(fit, x, y, clusters=other),
        lambda: jm.metrics.accuracy(y, y[::-1]),
        lambda: jm.metrics.roc_auc(x["a"], y[::-1]),
        lambda: jm.metrics.mse(x["a"], x["b"][::-1]),
        lambda: jm.plot.roc(x["a"], y[::-1]),
        lambda: jm.plot.confusion_matrix(y, y[::-1]),
        lambda: jm.plot.decision_boundary(fit, x, y[::-1]),
    ]:
        with pytest.raises(ValueError, match="different orders"):
            call()


def test_an_index_that_only_counts_is_checked_too():
    x = pd.DataFrame(COLUMNS, index=np.arange(N)[::-1])
    with pytest.raises(ValueError, match="different orders"):
        jm.fit(MODEL, x, pd.Series(Y))
    fit = jm.fit(MODEL, x, Y)
    assert_allclose(fit.params.coef, jm.fit(MODEL, X, Y).params.coef, 1e-12)
    with pytest.raises(ValueError, match=r"x\.iloc\[\[row\]\]"):
        jm.predict(fit, x.iloc[0])


def test_a_formula_gives_the_fit_of_statsmodels():
    table = pd.DataFrame(COLUMNS | {"y": Y, "site": [f"s{row % 3}" for row in range(N)]})
    y, x = formulaic.model_matrix("y ~ a + I(b**2) + site", table)
    fit = jm.fit(models.logistic(), x.drop(columns="Intercept"), y)
    reference = smf.logit("y ~ a + I(b**2) + site", table).fit(disp=False)
    found = jm.laplace(fit, x, y).to_frame().set_index("term").rename({"intercept": "Intercept"})
    assert_allclose(found["estimate"][reference.params.index], reference.params, 1e-6)
    assert_allclose(found["se"][reference.params.index], reference.bse, 1e-6)
    new = x.model_spec.get_model_matrix(table[:2])
    assert_allclose(jm.predict(fit, new), reference.predict(table[:2]), 1e-6)
