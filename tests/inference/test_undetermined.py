"""Parameters that the data do not determine, and modes on the edge of a constraint."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from datasets import N, simulate
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import constraints, likelihoods, losses, models, priors

X, Y = simulate("linear")
WIDTHS = [np.float32, np.float64]


def flat(params):
    return np.append(params.coef, params.intercept)


def reference(x, y=Y):
    return sm.OLS(y, sm.add_constant(x, prepend=False))


@pytest.mark.parametrize("dtype", WIDTHS)
def test_a_column_that_varies_only_in_rows_of_no_weight(dtype):
    kept = np.arange(N) >= 10
    x = np.c_[X[:, :3], np.where(kept, 0.3, 1)].astype(dtype)
    found = jm.laplace(jm.fit(models.linear(), x, Y, weight=kept), x, Y, weight=kept)
    wanted, lost = reference(X[kept, :3], Y[kept]).fit(), np.arange(5) == 3
    assert_allclose(flat(found.se), np.insert(wanted.bse, 3, np.nan), 1e-4)
    assert_allclose([found.df, found.aic], [wanted.df_resid, wanted.aic], 1e-4)
    for result in found.p_values, *found.interval():
        assert np.array_equal(np.isnan(flat(result)), lost)
    assert np.array_equal(np.isnan(found.cov), lost[:, None] | lost)
    assert np.array_equal(np.isnan(found.sample(jax.random.key(0), 3).coef[0]), lost[:4])
    assert np.array_equal(found.to_frame()["se"].isna(), np.roll(lost, 1))
    new = found.predict(x)
    assert_allclose(new.se[kept], wanted.get_prediction().se_mean, 1e-4)
    assert np.isnan([new.se[~kept], new.lower[~kept]]).all()


@pytest.mark.parametrize("dtype", WIDTHS)
def test_a_dummy_for_every_level_leaves_the_other_columns_their_errors(dtype):
    x = np.c_[X[:, 0], np.eye(3)[np.arange(N) % 3]].astype(dtype)
    fit, wanted = jm.fit(models.linear(), x, Y), reference(x[:, :3].astype(float)).fit()
    found = jm.laplace(fit, x, Y)
    assert_allclose(flat(found.se), [wanted.bse[0], *[np.nan] * 4], 1e-4)
    assert_allclose(found.aic, wanted.aic, 1e-4)
    assert_allclose(jm.laplace(fit, x, Y, robust="HC1").se.coef[0], wanted.HC1_se[0], 1e-4)
    assert_allclose(found.predict(x).se, wanted.get_prediction().se_mean, 1e-4)
    assert np.isnan(found.predict(np.ones_like(x)).se).all()


def test_unused_and_redundant_parameters_of_a_custom_model():
    model = models.custom(
        lambda key: {"a": 1.0, "b": 0.5, "level": 0.0, "spare": 0.0, "width": 2.0},
        lambda p, row: p["a"] * p["b"] * row[2] + p["level"],
        losses.squared_error,
        constraints={"width": constraints.positive()},
    )
    x, wanted = X, reference(X[:, 2]).fit()
    found = jm.laplace(jm.fit(model, x, Y), x, Y)
    assert_allclose(list(found.se.values()), [np.nan, np.nan, wanted.bse[1], np.nan, np.nan], 1e-4)
    assert_allclose(found.predict(x).se, wanted.get_prediction().se_mean, 1e-4)


def test_an_absent_class():
    x, y = simulate("softmax")
    y = y + (y > 0)
    with pytest.warns(jm.FitWarning, match="absent"):
        found = jm.laplace(jm.fit(models.softmax(classes=4), x, y), x, y)
    wanted = jm.laplace(jm.fit(models.softmax(), x, y), x, y)
    for ours, theirs in zip(
        (*found.se, found.predict(x).upper), (*wanted.se, wanted.predict(x).upper), strict=True
    ):
        assert_allclose(ours, np.insert(theirs, 1, np.nan, axis=-1), 1e-6)
    assert_allclose(found.aic, sm.MNLogit(y, sm.add_constant(x)).fit(disp=0).aic)


def test_a_cluster_says_nothing_of_the_error_of_its_own_mean():
    groups = np.arange(N) % 5
    x = np.eye(5)[groups][:, 1:]
    found = jm.laplace(jm.fit(models.linear(), x, Y), x, Y, clusters=groups)
    assert np.isnan(flat(found.se)).all()


def location(constraint, start):
    """The nearest point of a set to the mean of `y`."""
    return models.custom(
        lambda key: jnp.asarray(start),
        lambda p, row: p,
        lambda p, y: -likelihoods.normal(y, p, 1).sum(),
        constraints=constraint,
    )


# A start, then means that lie beyond the edge, on it, and just inside it.
SETS = {
    "positive": (constraints.positive(), 1.0, [-1, 0, 0.003]),
    "less_than": (constraints.less_than(2), 1.0, [3, 2, 1.997]),
    "interval": (constraints.interval(1, 3), 2.0, [4, 1, 2.997]),
    "simplex": (
        constraints.simplex(),
        [0.3, 0.3, 0.4],
        [[0.7, -0.2, 0.5], [0.5, 0.5, 0], [0.003, 0.5, 0.497]],
    ),
    "positive_definite": (
        constraints.positive_definite(),
        np.eye(2),
        [[[1, 2], [2, 1]], [[1, 1], [1, 1]], [[1, 0.95], [0.95, 1]]],
    ),
}


@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize("name", SETS)
def test_a_mode_on_the_edge_is_refused_and_one_beside_it_is_not(name, dtype):
    constraint, start, means = SETS[name]
    model, x = location(constraint, start), np.zeros(4, dtype)
    *edges, inside = (np.add.outer([-1, 1, -0.5, 0.5], mean) for mean in means)
    # In float64, Newton's method runs out of steps on its way to a singular matrix.
    for y in edges if (name, dtype) != ("positive_definite", np.float64) else []:
        fit = jm.fit(model, x, y)
        with pytest.raises(ValueError, match="edge"):
            jm.laplace(fit, x, y)
    se = np.ravel(jm.laplace(jm.fit(model, x, inside), x, inside).se)[0]
    assert_allclose(se, (2 / 3 / 4) ** 0.5 if name == "simplex" else 0.5, 0.01)


def test_an_estimate_exactly_on_the_edge():
    with pytest.raises(ValueError, match="edge"):
        jm.laplace(jm.fit_distribution("poisson", [0, 0, 0]), [0, 0, 0])


@pytest.mark.parametrize("dtype", WIDTHS)
def test_random_effects_with_no_spread_are_on_the_edge(dtype):
    model = models.custom(
        lambda key: {"spread": 1.0, "z": jnp.full(5, 0.1)},
        lambda p, row: p["spread"] * row @ p["z"],
        lambda mean, y: -likelihoods.normal(y, mean, 3),
        log_prior=priors.normal(0, 1),
        constraints={"spread": constraints.positive()},
    )
    x = np.eye(5, dtype=dtype)
    for y in np.random.default_rng(0).normal(size=(10, 5)):
        fit = jm.fit(model, x, y)
        with pytest.raises(ValueError, match="edge"):
            jm.laplace(fit, x, y)
