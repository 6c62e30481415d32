"""Distributions, conjugate priors and custom models read their data as `fit` does."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import conjugate, losses, models

SIZES = pd.Series(pd.Categorical(list("sssl"), ["s", "l"], ordered=True))


def test_a_sample_keeps_the_order_of_its_labels():
    fit = jm.fit_distribution("bernoulli", SIZES)
    assert_allclose(fit.params["probability"], 0.25)
    assert "positive class l" in repr(fit)
    assert_allclose(conjugate.dirichlet([1, 3], ["s", "l"]).update(list("sssl")).mean, 0.5)
    with pytest.raises(ValueError, match="own order"):
        jm.fit_distribution("bernoulli", list("sssl"), classes=["s", "l"])
    with pytest.raises(ValueError, match="differ only in case"):
        jm.fit_distribution("categorical", list("sSsl"))


def test_the_options_of_a_sample_are_checked_for_order():
    y, other = pd.Series([0, 1, 1]), pd.Series([4, 5, 6])[::-1]
    for call in [
        lambda: jm.fit_distribution("binomial", y, trials=other),
        lambda: jm.fit_distribution("poisson", y, weight=other),
        lambda: conjugate.beta(1, 1).update(y, trials=other),
        lambda: jm.fit(jm.tune(models.linear, other, grid={"l2": [1.0]}), y, y),
    ]:
        with pytest.raises(ValueError, match="different orders"):
            call()


def test_integers_that_cannot_be_widened_do_not_wrap():
    model = models.custom(lambda key: 0.0, lambda p, row: p * row**2, losses.squared_error)
    small, large, y = jnp.array([1, 2]), jnp.array([1, 70_000]), np.array([1.0, 4.0])
    for call in lambda: jm.fit(model, large, y), lambda: jm.predict(jm.fit(model, small, y), large):
        with pytest.raises(ValueError, match="row 1 overflows int32"):
            call()
