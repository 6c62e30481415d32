"""`l1` and `l2` as dicts by column, and proportions given to a binomial."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import families, models
from jaxml.preprocessing import formula
from jaxml.sklearn import Regressor

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"a": RNG.normal(size=40), "site": list("pqrs") * 10, "b": RNG.normal(size=40)}
)
Y = TABLE["a"] - 2 * TABLE["b"] + (TABLE["site"] == "q") + RNG.normal(size=40)
FOLDS = np.arange(40) % 3


def coef(model, x=TABLE):
    return jm.fit(model, x, Y).params.coef


def test_a_dict_gives_the_closed_form_ridge_with_other_columns_unpenalised():
    design = np.c_[TABLE["a"], pd.get_dummies(TABLE["site"]), TABLE["b"], np.ones(40)]
    ridge = np.diag([0, 3, 3, 3, 3, 7, 0])
    expected = np.linalg.solve(design.T @ design + ridge, design.T @ Y)[:-1]
    assert_allclose(coef(models.linear({"b": 7, "site": 3}, standardize=False)), expected)


@pytest.mark.parametrize("name", ["l1", "l2"])
def test_a_dict_takes_names_positions_and_terms(name):
    def model(strength, **options):
        return models.linear(**{name: strength}, **options)

    assert_allclose(coef(model({"b": 4, 1: 2})), coef(model([0, 2, 4])))
    assert_allclose(coef(model({})), coef(model(0.0)))
    array = TABLE[["a", "b"]].to_numpy()
    assert_allclose(coef(model({1: 4}), array), coef(model([0, 4]), array))
    steps = formula("a + bs(b, df=4)")
    named, listed = {"bs(b, df=4)": 2}, [0, 2, 2, 2, 2]
    assert_allclose(coef(model(named, preprocess=steps)), coef(model(listed, preprocess=steps)))


def test_grids_take_dicts():
    def mean(make, grid):
        return jm.cross_validate(make, TABLE, Y, FOLDS, grid=grid).mean["loss"]

    listed = mean(models.linear, {"l2": [(0, 1, 0), (0, 0, 9)]})
    assert_allclose(mean(models.linear, {"l2": [{"site": 1}, {"b": 9}]}), listed)
    assert_allclose(
        mean(lambda l2: models.linear({"site": l2}), {"l2": "auto"}),
        mean(lambda l2: models.linear([0, l2, 0]), {"l2": "auto"}),
    )
    assert_allclose(
        jm.l1_grid(models.linear(l1={"b": 2}), TABLE, Y),
        jm.l1_grid(models.linear(l1=[0, 0, 2]), TABLE, Y),
    )


def test_estimators_and_files_take_dicts(tmp_path):
    expected = jm.predict(jm.fit(models.linear([0, 2, 0]), TABLE, Y), TABLE)
    assert_allclose(Regressor(models.linear, l2={"site": 2}).fit(TABLE, Y).predict(TABLE), expected)
    tuned = jm.tune(models.linear, FOLDS, grid={"l2": [{"site": 2}, {"b": 1e6}]})
    jm.save(jm.fit(tuned, TABLE, Y), tmp_path / "fit.jaxml")
    loaded = jm.load(tmp_path / "fit.jaxml")
    assert loaded.hyper == {"l2": {"site": 2}}
    assert_allclose(jm.predict(loaded, TABLE), expected)


def test_a_dict_may_hold_a_traced_number():
    x, y = np.float32(TABLE[["a", "b"]]), np.float32(Y)
    traced = jax.jit(lambda l2: jm.fit(models.linear({1: l2, 0: 1}), x, y).params.coef)(4.0)
    assert_allclose(traced, coef(models.linear([1, 4]), x), rtol=1e-4)


@pytest.mark.parametrize(
    ("l2", "message"),
    [
        ({"c": 1}, "l2 names 'c', but the columns are"),
        ({"a": -1}, r"l2\['a'\] must"),
        ({"site": [1, 2]}, r"l2\['site'\] must be one number"),
    ],
)
def test_a_bad_dict_is_refused(l2, message):
    with pytest.raises(ValueError, match=message):
        coef(models.linear(l2))


def test_an_option_that_takes_no_dict_says_so():
    with pytest.raises(ValueError, match="l2 must hold real numbers"):
        models.mlp((3,), l2={"a": 1})
    with pytest.raises(ValueError, match=r"start\['l2'\] must hold real numbers"):
        jm.tune(models.linear, FOLDS, start={"l2": {"a": 1}})


@pytest.mark.parametrize("shares", [[0.2, 0.5, 1.0, 0.0], [0.2, 0.7, 0.7, 0.2]])
@pytest.mark.parametrize("family", ["binomial", "probit"])
def test_proportions_point_to_trials(family, shares):
    with pytest.raises(ValueError, match="trials=n"):
        jm.fit(models.glm(family), [0, 0, 1, 1], shares, weight=[10] * 4)
    model = models.glm(getattr(families, family)(trials=10))
    fit = jm.fit(model, [0, 0, 1, 1], np.multiply(shares, 10))
    assert_allclose(jm.predict(fit, [0, 1]), np.reshape(shares, (2, 2)).mean(axis=1))
