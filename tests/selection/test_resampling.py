"""The bootstrap of a model or of a NumPy statistic, against fits to the same rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxml as jm
from jaxml import models, preprocessing
from jaxml.selection._samples import drawn_rows, secrets

KEY, N, RNG = jax.random.key(0), 120, np.random.default_rng(0)
TABLE = pd.DataFrame({"a": RNG.normal(size=N), "b": RNG.normal(size=N), "c": [*"uvw"] * 40})
Z = TABLE.a.to_numpy() + RNG.logistic(size=N)


def samples(repeats):
    return drawn_rows(secrets(KEY, repeats)[:, 0], N)


def test_the_rows_are_uniform_and_independent():
    rows = samples(5000)
    pairs = (rows[:, :-1], rows[:, 1:]), (rows[:-1], rows[1:]), (rows[:, :60], rows[:, 60:])
    for first, second in pairs:
        assert stats.chisquare(np.bincount((first * N + second).ravel())).pvalue > 1e-3
    distinct = np.array([len(set(each)) for each in rows])
    assert_allclose(distinct.mean(), N * (1 - (1 - 1 / N) ** N), 2e-3)
    assert (jax.jit(lambda key: drawn_rows(secrets(key, 3)[:, 0], N))(KEY) == samples(3)).all()


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (models.linear(), Z),
        (models.linear(2.0, 5.0), np.column_stack([Z, Z**2])),
        (models.logistic(1.0), np.where(Z > 0, "yes", "no")),
        (models.logistic(preprocess=preprocessing.formula("a * c")), Z > 0),
        (models.softmax(1.0), np.digitize(Z, [-1, 1])),
        (models.ordinal(1.0), np.digitize(Z, [-1, 1])),
        (models.cox(1.0), np.column_stack([np.exp(Z), Z < 2])),
        (models.quantile(0.3, 1.0), Z),
        (models.glm("negative_binomial", 1.0), np.exp(Z / 2).round()),
    ],
)
@pytest.mark.parametrize("repeats", [5, N])
def test_each_estimate_is_the_fit_to_its_rows(model, y, repeats, compilations):
    result = jm.bootstrap(model, (TABLE, y), key=KEY, repeats=repeats)
    assert compilations == []
    for place in (0, 4):
        counts = np.bincount(samples(repeats)[place], minlength=N)
        expected = jm.fit(model, TABLE, y, weight=counts).params
        for ours, theirs in zip(result.estimates, expected, strict=True):
            assert_allclose(ours[place], theirs, 1e-5, 1e-6)
    assert_allclose(result.truth.coef, jm.fit(model, TABLE, y).params.coef)
    assert "intercept" in str(result)


def test_a_traced_bootstrap_draws_the_same_rows():
    def errors(y):
        return jm.bootstrap(models.linear(), (TABLE[["a"]], y), key=KEY, repeats=9).se.coef

    with jax.enable_x64(True):
        assert_allclose(jax.jit(errors)(Z), errors(Z), 1e-8)


def test_a_sample_that_lacks_a_level_has_no_unpenalised_estimate():
    table = TABLE.assign(c=["z", *TABLE.c[1:]])
    with pytest.warns(jm.FitWarning, match="lack a class, a level"):
        result = jm.bootstrap(models.linear(), (table, Z), key=KEY, repeats=20)
    assert (np.isnan(result.estimates.intercept) == (samples(20) != 0).all(axis=1)).all()


def test_steps_learn_from_each_sample_for_predictions():
    table = TABLE.assign(a=TABLE.a.mask(Z > 2))
    model = models.linear(1.0, preprocess=preprocessing.impute("median"))
    result = jm.bias_variance(model, (table, Z), at=table[:30], key=KEY, repeats=3)
    for estimate, rows in zip(result.estimates, samples(3), strict=True):
        fit = jm.fit(model, table.iloc[rows].reset_index(drop=True), Z[rows])
        assert_allclose(estimate, jm.predict(fit, table[:30]), 1e-8)


@pytest.mark.parametrize("statistic", [np.median, lambda a: np.percentile(a, 50), jnp.median])
def test_a_numpy_statistic_runs_on_numpy(statistic, compilations):
    result = jm.bootstrap(statistic, Z, key=KEY, repeats=50)
    assert bool(compilations) == (statistic is jnp.median)
    assert_allclose(result.estimates, np.median(Z[samples(50)], axis=1))
    assert_allclose(result.truth, np.median(Z))


def test_a_sample_may_lack_a_penalised_columns_spread():
    x = np.column_stack([TABLE.a, np.arange(N) == 0])
    assert not jm.bootstrap(models.linear([0.0, 1.0]), (x, Z), key=KEY, repeats=20).undefined


@pytest.mark.parametrize("model", [models.kmeans(2), models.mlp(3)])
def test_parameters_in_any_order_are_refused(model):
    with pytest.raises(ValueError, match="any order"):
        jm.bootstrap(model, (TABLE[["a"]], Z), key=KEY)


def test_a_statistic_may_sort_in_place_or_return_scipys_result():
    def third(sample):
        sample.sort()
        return sample[2]

    result = jm.bootstrap(third, Z, key=KEY, repeats=9)
    assert_allclose(result.estimates, np.sort(Z[samples(9)])[:, 2])
    a = TABLE.a.to_numpy()
    result = jm.bootstrap(lambda pair: stats.pearsonr(*pair), (a, Z), key=KEY, repeats=9)
    expected = [np.corrcoef(a[rows], Z[rows])[0, 1] for rows in samples(9)]
    assert_allclose(result.estimates["statistic"], expected)


def test_a_statistic_that_names_columns_is_told_to_take_a_dict():
    with pytest.raises(ValueError, match=r"dict\(table\)"):
        jm.bootstrap(lambda table: table["a"].mean(), TABLE[["a", "b"]], key=KEY)
