"""However labels are held, they give the result of their integer codes."""

import datetime
import enum

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxml as jm
from jaxml import metrics, models
from jaxml.sklearn import Classifier

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 2))
CODES = np.digitize(X[:, 0] + RNG.normal(size=60), [-0.5, 0.5])
Y = X[:, 1] + CODES**2 + RNG.normal(size=60)
EACH = np.arange(3)
DAYS = [datetime.date(2020 + k, 1, 1) for k in range(3)]
SIZES = ["small", "medium", "large"]
Stage = enum.Enum("Stage", {"STEP_A": "a", "STEP_B": "b", "STEP_C": "c"}, type=str)
Plain = enum.Enum("Plain", {"A": "a", "B": "b", "C": "c"})


def listed(values):
    return lambda codes: [values[k] for k in codes]


def typed(values, dtype):
    return lambda codes: np.array(values, dtype)[codes]


def dictionary(values, ordered=True):
    return lambda codes: pa.DictionaryArray.from_arrays(codes, values, ordered=ordered)


def categorical(values):
    return lambda codes: pd.Categorical.from_codes(codes, values, ordered=True)


def arrow_backed(make):
    return lambda codes: pd.Series(pd.arrays.ArrowExtensionArray(make(codes)))


CATEGORICAL = {
    "arrow": dictionary(SIZES),
    "arrow integers": dictionary([9, 10, 2]),
    "arrow dates": dictionary(DAYS[::-1]),
    "pandas on arrow": arrow_backed(dictionary(SIZES)),
    "pandas on arrow, unordered": arrow_backed(dictionary([2, 9, 10], ordered=False)),
    "ordered nanoseconds": categorical(np.array(DAYS[::-1], "M8[ns]")),
    "ordered enums": categorical(pd.Index(list(Stage)[::-1], dtype=object)),
    "string enums": listed(list(Stage)),
    "other enums": listed(list(Plain)),
}
FORMS = CATEGORICAL | {
    "tuple of enums": lambda codes: tuple(listed(list(Stage))(codes)),
    "dates": listed(DAYS),
    "nanoseconds": typed(DAYS, "M8[ns]"),
    "a nanosecond apart": typed(10**18 + EACH, "M8[ns]"),
    "durations": typed(1000 * EACH, "m8[ns]"),
    "time zone": lambda codes: pd.Series(typed(DAYS, "M8[ns]")(codes)).dt.tz_localize("Asia/Tokyo"),
    "unsigned": typed([1, 2**63 + 1, 2**63 + 2], "uint64"),
    "unsigned that fit": typed(2**62 + EACH, "uint64"),
    "long integers": listed([1, 2**63 + 1, 2**63 + 2]),
}


def over(forms):
    return pytest.mark.parametrize("form", forms.values(), ids=list(forms))


@over(FORMS)
def test_labels_give_the_fit_of_their_codes(form, tmp_path):
    wanted = jm.fit(models.softmax(1.0), X, CODES)
    for classes in None, form(EACH):
        jm.save(jm.fit(models.softmax(1.0, classes=classes), X, form(CODES)), tmp_path / "fit")
        fit = jm.load(tmp_path / "fit")
        assert_allclose(jm.predict(fit, X), jm.predict(wanted, X))
    assert_allclose(jm.laplace(fit, X, form(CODES)).se.coef, jm.laplace(wanted, X, CODES).se.coef)
    right = np.mean(jm.classify(wanted, X) == CODES)
    assert_allclose(metrics.accuracy(jm.classify(fit, X), form(CODES)), right, 1e-6)


@over(FORMS)
def test_metrics_put_labels_in_the_order_of_their_codes(form):
    chances = np.random.default_rng(1).dirichlet(np.ones(3), 60)
    wanted = -np.log(chances[np.arange(60), CODES]).mean()
    for classes in None, form(EACH):
        assert_allclose(metrics.log_loss(chances, form(CODES), classes=classes), wanted, 1e-5)


@over(FORMS)
def test_folds_groups_and_clusters_are_those_of_the_codes(form):
    scores, wanted = (
        sorted(jm.cross_validate(models.linear(), X, Y, each, groups=each).scores["loss"])
        for each in (form(CODES), CODES)
    )
    assert_allclose(scores, wanted)
    fit = jm.fit(models.linear(), X, Y)
    errors, wanted = (jm.laplace(fit, X, Y, clusters=each) for each in (form(CODES), CODES))
    assert_allclose(errors.se.coef, wanted.se.coef)


@pytest.mark.parametrize("name", ["string enums", "other enums", "dates", "nanoseconds"])
def test_class_weight_names_a_label_as_y_holds_it(name):
    fit, wanted = (
        jm.fit(models.softmax(1.0, class_weight={form(EACH)[1]: 3.0}), X, form(CODES))
        for form in (FORMS[name], np.asarray)
    )
    assert_allclose(fit.params.coef, wanted.params.coef)


@pytest.mark.parametrize("name", ["string enums", "nanoseconds", "unsigned"])
def test_a_classifier_predicts_its_own_labels(name):
    estimator, y = Classifier(models.softmax, l2=1.0), FORMS[name](CODES)
    wanted = estimator.fit(X, CODES).score(X, CODES)
    assert_allclose(metrics.accuracy(estimator.fit(X, y).predict(X), y), wanted, 1e-6)
    assert estimator.score(X, y) == wanted


def group_means(codes):
    return np.array([Y[k == CODES].mean() for k in codes])


@over(CATEGORICAL)
def test_a_column_of_x_has_the_levels_of_its_codes(form, tmp_path):
    def table(codes):
        column = form(codes)
        return (pa.table if isinstance(column, pa.Array) else pd.DataFrame)({"size": column})

    jm.save(jm.fit(models.linear(), table(CODES), Y), tmp_path / "fit")
    fit = jm.load(tmp_path / "fit")
    assert_allclose(fit.params.intercept, group_means([0])[0])
    assert_allclose(jm.predict(fit, table(EACH[1:])), group_means([1, 2]))


@pytest.mark.parametrize("preprocess", [None, jm.preprocessing.impute()])
@pytest.mark.parametrize("first", [2**40, 2**62, 2**63])
def test_new_rows_may_give_long_ids_as_plain_integers(first, preprocess):
    table = pd.DataFrame({"id": typed([first + k for k in range(3)], "uint64")(CODES), "one": 1.0})
    fit = jm.fit(models.linear(preprocess=preprocess), table.astype({"id": "category"}), Y)
    assert_allclose(jm.predict(fit, table), group_means(CODES))


@pytest.mark.parametrize("kind", [pl.String, pl.Categorical, pl.Enum(SIZES)])
@pytest.mark.parametrize(
    "convert",
    [pl.DataFrame, pl.DataFrame.to_arrow, lambda t: t.to_pandas(use_pyarrow_extension_array=True)],
    ids=["polars", "arrow", "pandas"],
)
def test_a_lone_row_may_be_null(convert, kind):
    table = pl.DataFrame({"size": listed([*SIZES[:2], None])(CODES)}, {"size": kind})
    fit = jm.fit(models.linear(), convert(table), Y)
    lone = convert(table.filter(CODES == 2).head(1))
    assert_allclose(jm.predict(fit, lone), group_means([2]))


def test_a_lone_null_is_imputed_whatever_its_dtype():
    fit = jm.fit(models.linear(preprocess=jm.preprocessing.impute()), pl.Series("a", X[:, 0]), Y)
    for kind in pl.String, pl.Null, pl.Boolean:
        assert_allclose(jm.predict(fit, pl.DataFrame({"a": [None]}, {"a": kind})), [Y.mean()])


def test_classify_keeps_integers_that_jax_cannot_hold():
    fit = jm.fit(models.softmax(1.0), X, 2**40 + CODES)
    assert_array_equal(jm.classify(fit, jnp.asarray(X)), 2**40 + jm.predict(fit, X).argmax(axis=1))
    with pytest.raises(ValueError, match="numbers that float32 can hold"):
        jax.eval_shape(lambda x: jm.classify(fit, x), X)


def test_a_missing_date_is_no_class():
    with pytest.raises(ValueError, match="no missing values"):
        jm.fit(models.softmax(1.0), X, typed([*DAYS[:2], "NaT"], "M8[D]")(CODES))


def test_repeated_entries_of_a_boolean_matrix_are_true_once():
    words = RNG.integers(0, 9, (60, 3))
    x = scipy.sparse.csr_array((np.ones(180, bool), words.ravel(), 3 * np.arange(61)))
    dense = (words[:, :, None] == np.arange(9)).any(axis=1)
    wanted = np.linalg.lstsq(np.c_[dense, np.ones(60)], Y)[0][:9]
    assert_allclose(jm.fit(models.linear(), x, Y).params.coef, wanted)
    assert x.nnz == 180
