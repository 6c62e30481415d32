"""Formulas, against formulaic's own designs and R's splines."""

import datetime
import json
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import stored_formulas
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import jaxml as jm
from jaxml import models, penalties
from jaxml.preprocessing import formula, impute, polynomial

ROW, RNG = np.arange(72), np.random.default_rng(5)
SIZES = ["small", "medium", "large"]
X = pd.DataFrame(
    {
        "a": RNG.normal(size=72),
        "body.mass": RNG.uniform(1, 9, 72),
        "body mass": RNG.uniform(20, 90, 72),
        "visits": RNG.integers(1, 5, 72),
        "dose": RNG.choice([0, 0.25, 1, 4], 72),
        "smokes": RNG.random(72) < 0.5,
        "drinks": RNG.random(72) < 0.5,
        "size": pd.Categorical(RNG.choice(SIZES, 72), SIZES, ordered=True),
        "town": RNG.choice(["Ayr [2]", "Bath", "Cork"], 72),
        "id": 2**61 + RNG.integers(0, 3, 72),
        "day": pd.date_range("2021-11-03", periods=72, freq="2D"),
    }
)
Y, FOLDS = X["a"].to_numpy() + RNG.normal(size=72), ROW % 3
LIBRARIES = {
    "pandas": lambda x: x.set_axis(x.index[::-1]),
    "nullable": lambda x: x.astype({"id": "Int64", "smokes": "boolean", "town": "string"}),
    "polars": lambda x: pl.from_pandas(x).cast({"size": pl.Enum(SIZES), "day": pl.Date}),
    "arrow": lambda x: pa.Table.from_pandas(x, preserve_index=False),
}
TEXTS = [
    "`body.mass` + np.log(`body mass`) + Q('body.mass'):a",
    "visits + C(visits):a + C(dose, Treatment(1))",
    "I(smokes | ~drinks) + smokes:a + C(drinks)",
    "I(size >= 'medium') + size:a + I(size.cat.codes * dose)",
    "C(id) + I(id % 2):a",
    "C(day.dt.quarter) + I((day - np.datetime64('2021-01-01')).dt.days)",
    "town * a + I(town.str.len() * dose) + C(visits, contr.sum)",
    "poly(a, 2) + cr(dose, df=3, constraints='center') + hashed(town, levels=2):visits",
    "a.apply(lambda v: max(v, 0)) + C(visits.map({1: 'x', 2: 'y', 3: 'y', 4: 'z'}))",
]


def fitted(text, x=X, y=Y, **options):
    return jm.fit(models.linear(1.0, preprocess=formula(text), **options), x, y)


def design(text, x, new=None):
    """What the step after a formula gets for the `new` rows."""
    given = []
    spy = FunctionTransformer(lambda rows: given.append(rows) or rows)
    fit = jm.fit(models.linear(1.0, preprocess=[formula(text), spy]), x, Y[: len(x)])
    jm.predict(fit, x if new is None else new)
    return given[-1]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("text", TEXTS)
def test_a_formula_gives_formulaics_design(text, library):
    expected, x = formulaic.model_matrix(text, X).iloc[:, 1:], LIBRARIES[library](X)
    assert_allclose(design(text, x), expected.to_numpy(float), atol=1e-12)
    assert list(fitted(text, x).to_frame()["term"][1:]) == list(expected)


@pytest.mark.parametrize("text", [*TEXTS, "ns(a, 3) + factor(dose)", ". - day - id + a:dose"])
def test_a_row_predicts_the_same_alone_in_any_library_and_from_a_file(text, tmp_path):
    model = models.linear(1.0, preprocess=[impute(), formula(text)])
    fit, expected = jm.fit(model, X, Y), jm.predict(fitted(text), X)
    jm.save(fit, tmp_path / "fit")
    loaded = jm.load(tmp_path / "fit", like=model)
    assert_allclose(jm.predict(pickle.loads(pickle.dumps(fit)), X), expected)
    for row, convert in enumerate([*LIBRARIES.values(), lambda x: pd.DataFrame(x.to_dict("list"))]):
        assert_allclose(jm.predict(loaded, convert(X[row : row + 1])), expected[row])


def test_a_dot_is_every_column():
    x = X[["a", "body mass", "town", "dose"]]
    expected = design("a + `body mass` + town + np.sqrt(dose)", x)
    assert_array_equal(design(". - dose + np.sqrt(dose)", x), expected)
    assert_array_equal(design(".", x[["a", "dose"]].to_numpy()), x[["a", "dose"]])
    assert_array_equal(design(".", pd.DataFrame(np.c_[Y, ROW])), np.c_[Y, ROW])
    assert_array_equal(design(".", x, x.to_numpy()), design(".", x))
    with pytest.raises(ValueError, match=r"'day'\) holds Timestamp values"):
        fitted(".")


def test_integers_neither_overflow_nor_round():
    x = pd.DataFrame({"n": np.int8(50 + ROW), "pay": 10**6 + ROW})
    n, pay = x.to_numpy(float).T
    expected = np.c_[np.log(n), 2 * n, pay**4, pay**-1, pay**5]
    text = "np.log(n) + I(n + n) + I(pay**4) + I(pay**-1) + np.power(pay, 5)"
    assert_allclose(design(text, x), expected)
    ids = [None, 2**61, 2**61 + 1] * 24
    for x in pl.DataFrame({"id": ids}), pd.DataFrame({"id": ids}, dtype=object):
        assert_array_equal(design("C(id)", x), np.c_[FOLDS == 2, FOLDS == 0])
    after_impute = models.linear(preprocess=[impute(), formula("C(id)")])
    assert len(jm.fit(after_impute, X["id"], Y).params.coef) == 2
    with pytest.raises(ValueError, match=r"Write \*\*"):
        fitted("I(visits^2)")


def test_each_call_keeps_its_own_state():
    text = "I(center(a) * center(a)) + center(`body.mass`) + center(Q('body mass'))"
    centred = X[["a", "body.mass", "body mass"]].pipe(lambda x: x - x.mean())
    assert_allclose(design(text, X, X[:3]), centred[:3] ** [2, 1, 1])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "ns(x, 3)",
            [
                [0.377573641504, -0.889995012117, 0.512421370613],
                [0.425343996919, 0.433210999857, -0.143477830175],
                [-0.730255164034, 0.435601458080, 1.294653705954],
            ],
        ),
        (
            "ns(x, knots=[5], lower_bound=2, upper_bound=12, intercept=True)",
            [
                [-1.877193060111, 0.890261285879, -0.523683109341],
                [0.182792588208, 0.362451373174, 0.440574822503],
                [-2.449204326388, 0.499495436586, 3.000296802008],
            ],
        ),
        ("ns(x)", [[-0.1687965738394], [0.3797922911387], [1.0127794430366]]),
    ],
)
def test_natural_splines_equal_those_of_r(text, expected):
    """The values are those of `predict(splines::ns(x, ...), c(-3, 10, 25))` in R 4.2.2."""
    x = pd.DataFrame({"x": [1, 2, 4, 4.5, 7, 9, 12, 20]})
    assert_allclose(design(text, x, pd.DataFrame({"x": [-3, 10, 25]})), expected, 1e-10)


def test_a_knot_that_ties_with_an_end_moves_inside():
    x = pd.DataFrame({"x": [0, 0, 0, 0, 0, 1, 2, 3, 4, 9]})
    assert_allclose(design("ns(x, 4)", x), design("ns(x, knots=[0.0625, 0.5, 2.75])", x))


@pytest.mark.parametrize(
    ("text", "change"),
    [
        ("factor(dose)", {"dose": 3.0}),
        ("C(visits // 2, contr.helmert)", {"visits": 40}),
        ("C(day.dt.month)", {"day": datetime.date(2022, 7, 1)}),
        ("town.str[0]", {"town": "Derby"}),
        ("np.where(a > 9, 'far', np.where(a > 0, 'up', 'down'))", {"a": 10.0}),
        ("C(town, levels=['Cork', 'Bath', 'Ayr [2]', 'Derby'])", {"town": "Derby"}),
        ("I(size > 'small')", {"size": "tiny"}),
        ("C(smokes)", {"smokes": None}),
    ],
)
def test_an_unseen_level_of_any_factor_is_reported_and_has_the_mean_effect(text, change):
    with pytest.warns(jm.FitWarning, match="No training row had"):
        assert_allclose(jm.predict(fitted(text), X[:1].assign(**change)), Y.mean())


def test_levels_that_leave_out_a_value_are_reported():
    with pytest.warns(jm.FitWarning, match="leave out 'Bath'"):
        fitted("C(town, levels=['Cork', 'Ayr [2]'])")


@pytest.mark.parametrize(
    "term",
    [
        "visits.mask(visits == 2, visits.mean())",
        "np.where(abs(a) < 0.2, np.median(a), a)",
        "a.clip(upper=a.quantile(0.99))",
        "C(town.duplicated())",
        "I(town.astype('category').cat.codes)",
        "I(a + np.random.rand(72))",
        "center(a.cumsum())",
        "I((day - day.min()).dt.days)",
        "town.map(town.value_counts())",
        "lag(a)",
        "C(town, levels=town.unique())",
        "C(town, contr.treatment(town.mode()[0]))",
        "a.where(a > 0, np.mean)",
        "I(a * np.arange(72))",
    ],
)
def test_a_term_that_reads_any_other_row_is_refused(term):
    with pytest.raises(ValueError, match="depends on the other rows"):
        fitted(term)


def test_an_unknown_function_is_checked_on_many_rows():
    x = pd.DataFrame(RNG.normal(size=(2500, 2)), columns=["a", "b"])
    expected = fitted("np.maximum(a, b)", x, x["a"]).params.coef
    assert_allclose(fitted("np.max([a, b], axis=0)", x, x["a"]).params.coef, expected)
    with pytest.raises(ValueError, match="depends on the other rows"):
        fitted("np.where(b == 0, a.median(), a)", x.assign(b=np.arange(2500)), x["a"])


def test_new_rows_cannot_read_each_other():
    fit = fitted("np.where(a == 99, a.mean(), a)")
    with pytest.raises(ValueError, match="depends on the other rows"):
        jm.predict(fit, X[:2].assign(a=[99, 1]))


def test_a_fold_equals_the_fit_to_its_rows():
    text = "ns(a, 3) + C(np.round(dose)) + bs(visits, knots=[visits.mean()], degree=1) + size"
    other = X.copy()
    other.loc[FOLDS == 0, ["a", "dose", "visits"]] *= 50
    cv = jm.cross_validate(
        models.linear(1.0, preprocess=formula(text)), other, Y, FOLDS, keep="fits"
    )
    assert_allclose(cv.fits[0].params.coef, fitted(text, X[FOLDS > 0], Y[FOLDS > 0]).params.coef)


@pytest.mark.parametrize("step", [StandardScaler(), polynomial(2)])
def test_a_later_step_treats_a_row_the_same_in_any_company(step):
    fit = jm.fit(models.linear(1.0, preprocess=[formula("town + C(dose)"), step]), X, Y)
    alone = [jm.predict(fit, X[row : row + 1])[0] for row in range(12)]
    assert_allclose(alone, jm.predict(fit, X)[:12])


def test_a_formula_may_say_what_a_gap_means():
    x = X[["a"]].mask(X[["a"]] > 1)
    assert_array_equal(design("a.fillna(0) + a.isna()", x), np.c_[x.fillna(0), x.isna()])
    flags = pl.DataFrame({"p": [True, None, False] * 24})
    assert_array_equal(design("I(~p.fillna(False))", flags).ravel(), FOLDS > 0)
    with pytest.raises(ValueError, match="has a missing value"):
        fitted("I(a > 0)", x)


@pytest.mark.parametrize(
    "typed",
    [
        "ns(a,df = 3)",
        "I((dose)**2)",
        'C(town,Treatment("Bath"))',
        "`body mass`",
        "size : np.log( `body.mass` )",
        "{dose*.5+a**2}",
    ],
)
def test_a_term_is_found_as_it_was_typed(typed):
    text = f"visits + {typed}"
    fit = jm.fit(models.linear(preprocess=formula(text)), X, Y)
    errors = jm.laplace(fit, X, Y)
    assert errors.wald(typed).statistic == errors.wald(list(fit.to_frame()["term"][2:])).statistic
    for options in (
        {"penalty": penalties.bounds({typed: 0}, {typed: 0})},
        {"penalty": penalties.group(1e6, [[typed]])},
        {"l1": {typed: 1e6}},
    ):
        coef = fitted(text, **options).params.coef
        assert coef[0] and not coef[1:].any()


def test_a_term_is_found_with_its_factors_in_either_order():
    errors = jm.laplace(jm.fit(models.linear(preprocess=formula("size * a")), X, Y), X, Y)
    assert errors.wald("a:size").statistic == errors.wald("size:a").statistic
    assert errors.wald("a : size[T.large]").df == 1


def test_threads_never_touch_the_warning_filters():
    fit, before = fitted("bs(a, df=4) + town + C(dose)"), list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        predictions = list(pool.map(lambda _: jm.predict(fit, X), range(40)))
    assert warnings.filters == before
    assert_array_equal(predictions, [jm.predict(fit, X)] * 40)


@pytest.mark.parametrize("name", stored_formulas.FORMULAS)
def test_a_file_of_version_1_keeps_its_reading(name, tmp_path):
    folder, model = Path(__file__).parents[1] / "saving/version_1/formulas", stored_formulas.model
    old = jm.load(folder / f"{name}.jaxml", like=model(name))
    jm.save(old, tmp_path / "again")
    expected = json.loads((folder / "expected.json").read_text())[name]
    for fit in old, jm.load(tmp_path / "again", like=model(name)):
        assert_allclose(stored_formulas.predicted(fit), expected, 1e-10)
    for path in folder / f"{name}.jaxml", tmp_path / "again":
        with pytest.raises(ValueError, match="the formula's terms"):
            jm.load(path, like=models.linear(preprocess=formula("a")))
