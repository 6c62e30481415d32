"""Custom models on tables, and on series of labels."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxml as jm
from jaxml import losses, models, preprocessing

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"age": RNG.uniform(20, 70, 90), "job": RNG.choice([*"cab"], 90)})
Y = TABLE.age.to_numpy() / 10 + 2 * (TABLE.job == "b").to_numpy() + RNG.normal(size=90)
GAPS = TABLE.assign(age=TABLE.age.mask(np.arange(90) % 7 == 0))
FOLDS = np.arange(90) % 3


def regression(preprocess=None):
    return models.custom(
        lambda key, row: {"w": jnp.zeros_like(row), "b": 0.0},
        lambda params, row: row @ params["w"] + params["b"],
        losses.squared_error,
        preprocess=preprocess,
    )


CASES = {
    "text": (TABLE, None),
    "polars": (pl.from_pandas(TABLE), None),
    "sparse": (scipy.sparse.csr_array(pd.get_dummies(TABLE, drop_first=True, dtype=float)), None),
    "formula": (TABLE, preprocessing.formula("bs(age, df=4) + job")),
    "impute": (GAPS, preprocessing.impute("median", indicator=True)),
    "both": (GAPS, [preprocessing.impute("mean"), preprocessing.standardize()]),
}


@pytest.mark.parametrize("name", CASES)
def test_least_squares_by_hand_is_the_linear_model(name, tmp_path):
    x, steps = CASES[name]
    own, linear = regression(steps), models.linear(preprocess=steps[0] if name == "both" else steps)
    scores = [jm.cross_validate(model, x, Y, FOLDS).scores["loss"] for model in (own, linear)]
    assert_allclose(scores[0], 2 * scores[1], 1e-6)
    fit = jm.fit(own, x, Y)
    assert_allclose(jm.predict(fit, x[:4]), jm.predict(jm.fit(linear, x, Y), x[:4]), 1e-6)
    jm.save(fit, tmp_path / "fit")
    assert_array_equal(jm.predict(jm.load(tmp_path / "fit", like=own), x), jm.predict(fit, x))
    assert_allclose(jm.predict(jm.fit(own, x, Y, init=fit), x), jm.predict(fit, x), 1e-6)


def test_errors_through_a_formula():
    steps = preprocessing.formula("age + job")
    own, linear = (
        jm.laplace(jm.fit(model, TABLE, Y), TABLE, Y).se
        for model in (regression(steps), models.linear(preprocess=steps))
    )
    assert_allclose(own["w"], linear.coef, 1e-6)


def test_a_new_level_warns():
    fit = jm.fit(regression(), TABLE, Y)
    with pytest.warns(jm.FitWarning, match="z"):
        assert np.isfinite(jm.predict(fit, TABLE[:2].assign(job="z"))).all()


GROUP_MEANS = models.custom(
    lambda key: jnp.zeros(3), lambda means, row: means[row["job"]], losses.squared_error
)


@pytest.mark.parametrize(
    ("job", "order"),
    [
        (TABLE.job, "abc"),
        (list(TABLE.job), "abc"),
        (TABLE.job.to_numpy(str), "abc"),
        (pl.Series(list(TABLE.job)), "abc"),
        (TABLE.job.astype(pd.CategoricalDtype([*"cab"])), "cab"),
    ],
)
def test_a_series_of_labels_arrives_as_its_code(job, order, tmp_path):
    fit, means = jm.fit(GROUP_MEANS, {"job": job}, Y), pd.Series(Y).groupby(TABLE.job).mean()
    assert_allclose(fit.params, means[[*order]], 1e-7)
    jm.save(fit, tmp_path / "fit")
    for each in (fit, jm.load(tmp_path / "fit", like=GROUP_MEANS)):
        assert_allclose(jm.predict(each, {"job": ["c", "b"]}), means[["c", "b"]], 1e-7)
        with pytest.raises(ValueError, match="'z', which had no code"):
            jm.predict(each, {"job": ["c", "z"]})


def test_a_gap_in_a_series_of_labels_is_an_error():
    with pytest.raises(ValueError, match="missing"):
        jm.fit(GROUP_MEANS, {"job": TABLE.job.mask(FOLDS == 0)}, Y)


def test_levels_that_are_numbers_are_matched_by_value():
    fit = jm.fit(GROUP_MEANS, {"job": pd.Series(FOLDS + 1, dtype="category")}, 10.0 * FOLDS)
    assert_allclose(jm.predict(fit, {"job": np.array([3, 1])}), [20, 0], atol=1e-9)


def test_inference_and_resampling_read_labels_as_the_fit_did():
    x, new = {"job": TABLE.job}, {"job": ["c", "b"]}
    fit = jm.fit(GROUP_MEANS, x, Y)
    errors, expected = jm.laplace(fit, x, Y), fit.params[[2, 1]]
    assert_allclose(errors.predict(new).se, errors.se[[2, 1]], 1e-7)
    resampled = jm.bias_variance(GROUP_MEANS, (x, Y), at=new, key=jax.random.key(0), repeats=4)
    assert_allclose(resampled.truth, expected, 1e-7)
    posterior = jm.log_posterior(GROUP_MEANS, x, Y, scale=1.0)
    with jax.enable_x64(True):
        slope = jax.grad(posterior.logdensity)(posterior.unconstrain(fit.params))
    assert_allclose(jax.tree.leaves(slope)[0], 0, atol=1e-6)


def test_a_posterior_and_errors_of_predictions_from_a_table():
    steps = [preprocessing.impute("mean"), preprocessing.formula("age + job")]
    own, linear = (jm.fit(m, GAPS, Y) for m in (regression(steps), models.linear(preprocess=steps)))
    errors = [jm.laplace(fit, GAPS, Y).predict(GAPS[:8]).se for fit in (own, linear)]
    assert_allclose(*errors, 1e-6)
    posterior = jm.log_posterior(regression(steps), GAPS, Y, scale=1.0)
    with jax.enable_x64(True):
        slope = jax.grad(posterior.logdensity)(posterior.unconstrain(own.params))
    assert_allclose(np.hstack(jax.tree.leaves(slope)), 0, atol=1e-6)


def test_a_folds_fit_warns_of_a_level_that_it_never_saw():
    table = TABLE.assign(job=["z", *TABLE.job[1:]])
    fits = jm.cross_validate(regression(), table, Y, FOLDS, keep="fits").fits
    jm.predict(fits[1], table[:1])
    with pytest.warns(jm.FitWarning, match="z"):
        jm.predict(fits[0], table[:1])
