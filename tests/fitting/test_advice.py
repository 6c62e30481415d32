"""A warning's advice suits the solver and the model."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxml as jm
from jaxml import models, penalties

RNG = np.random.default_rng(0)
Y = np.arange(90) % 3
TABLE = pd.DataFrame({"age": RNG.normal(size=90), "pay": 1e4 * RNG.normal(size=90)})
TABLE["flag"] = 1.0 * ((Y == 0) & (np.arange(90) < 12))


def warning(model, x, y):
    with pytest.warns(jm.FitWarning) as caught:
        jm.fit(model, x, y)
    return str(caught[0].message)


@pytest.mark.parametrize(
    ("make", "y"),
    [
        (models.logistic, Y > 0),
        (models.softmax, Y),
        (models.poisson, Y),
        (models.ordinal, Y),
        (models.cox, (RNG.exponential(size=90), Y > 0)),
    ],
)
def test_the_separating_column_is_named(make, y):
    text = warning(make(), TABLE, y)
    assert "for column 'flag' always" in text and "add a penalty" in text
    text = warning(make([1.0, 1.0, 0]), TABLE, y)
    assert "for column 'flag' always" in text and "add a penalty" not in text


def test_a_column_that_separates_every_row_is_named_alone():
    model = models.logistic(standardize=False)
    assert "for column 'pay' always" in warning(model, TABLE[["age", "pay"]], TABLE["pay"] > 0)


def test_no_penalty_is_advised_for_counts_that_are_all_zero():
    text = warning(models.poisson(1.0), TABLE, 0 * Y)
    assert "no y above 0" in text and "penalty" not in text


def test_the_engine_is_not_told_to_change_a_solver():
    penalty = penalties.quadratic(1e30 * np.ones((3, 3))) + penalties.bounds(-1)
    assert "too stiff" in warning(models.linear(penalty=penalty), TABLE, Y)


def test_newton_has_no_learning_rate():
    model = models.custom(lambda key: -1.0, lambda a, row: jnp.log(a), jm.losses.squared_error)
    text = warning(model, np.zeros(90), Y)
    assert "first parameters" in text and "learning rate" not in text
