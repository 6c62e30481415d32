"""Each route alone, with nothing to repair its mistakes, in each of its three ways."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from datasets import pairs, simulate
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn.linear_model import Ridge

import jaxml as jm
from jaxml import models
from jaxml.solvers._glm import gram, leave_one_out, lockstep, routes, single

pytestmark = pytest.mark.usefixtures("namespace")

MEANS = {
    "linear": lambda z: z,
    "logistic": expit,
    "poisson": np.exp,
    "softmax": lambda z: softmax(z, axis=1),
}


@pytest.fixture
def only(monkeypatch):
    """Insists on a shared route with no fallback or, given None, on the single route."""

    def choose(route):
        natural = routes.shared_route

        def checked(problems):
            assert route is None or natural(problems) is route.solve
            return route and route.solve

        monkeypatch.setattr(routes, "shared_route", checked)
        if route is not None:
            monkeypatch.setattr(routes, "solve_rejected", lambda *_: pytest.fail("rejected"))

    return choose


def violation(family, params, x, y, weight, offset=0, l2=0, l1=0):
    """The worst breach of the optimality conditions per row, on standardised columns."""
    x, mean = x.astype(float), np.average(x.astype(float), 0, weight)
    scale = np.sqrt(np.average((x - mean) ** 2, 0, weight))[:, None]
    coef = np.asarray(params.coef, float).reshape(len(scale), -1)
    z = x @ coef + np.asarray(params.intercept, float) + np.reshape(offset, (-1, 1))
    target = y[:, None] == np.arange(z.shape[1]) if family == "softmax" else y.reshape(z.shape)
    residual = weight[:, None] * (MEANS[family](z) - target)
    slope = (x - mean).T @ residual / np.where(scale > 0, scale, 1) + l2 * coef * scale
    breach = np.where(coef == 0, np.abs(slope) - l1, np.abs(slope + l1 * np.sign(coef)))
    return max(breach.max(), np.abs(residual.sum(0)).max()) / weight.sum()


def check(family, x, y, folds, grid, tolerance, weight=None, offset=None):
    make, extra = getattr(models, family), {"weight": weight, "offset": offset}
    cv = jm.cross_validate(make, x, y, folds, grid=grid, keep="fits", **extra)
    assert (cv.status == jm.Status.CONVERGED).all()
    ((name, values),) = grid.items()
    for i, value in enumerate(values):
        for fold, (train, _) in enumerate(cv.folds):
            rows = np.isin(np.arange(len(y)), train) * (1.0 if weight is None else weight)
            params, shift = cv.fits[i, fold].params, 0 if offset is None else offset
            assert violation(family, params, x, y, rows, shift, **{name: value}) < tolerance
    return cv


CASES = [
    ("linear", "l2", gram),
    ("linear", "l1", gram),
    ("logistic", "l2", lockstep),
    ("softmax", "l2", lockstep),
    ("poisson", "l1", lockstep),
    ("poisson", "l2", None),
    ("linear", "l1", None),
    ("softmax", "l1", None),
]


@pytest.mark.parametrize(("family", "penalty", "route"), CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-5), ("f8", 1e-8)])
def test_every_fold_is_optimal(family, penalty, route, dtype, tolerance, only, namespace):
    if namespace != "numpy" and dtype == "f8" and route is not gram:
        pytest.skip("Other tests compile these in float64.")
    only(route)
    for seed in range(3):
        rng, (x, y) = np.random.default_rng(seed), simulate(family, seed, 200, 6)
        x[:, 5] = 7 if seed == 1 else x[:, 5]
        weight = rng.uniform(0.5, 2, 200) * (rng.random(200) > 0.1)
        offset = None if family == "softmax" else rng.normal(size=200) / 3
        grid = {penalty: rng.permutation([0.0 if penalty == "l2" else 0.1, 1.0, 3.0, 10.0, 300.0])}
        check(family, x.astype(dtype), y, np.arange(200) % 4, grid, tolerance, weight, offset)


@pytest.mark.parametrize("family", ["linear", "softmax"])
def test_a_ridge_on_the_single_route_needs_no_factors_of_its_rows(family, only, monkeypatch):
    only(None)
    monkeypatch.setattr(single, "solve_qr", lambda *_: pytest.fail("factorised"))
    x, y = simulate(family, 0, 200, 6)
    x[:, 4], x[:, 5] = x[:, 0] + x[:, 1], np.arange(200) < 2
    check(family, x, y, np.arange(200) % 4, {"l2": [0.01, 100.0, 1.0]}, 1e-10)


@pytest.mark.parametrize(("family", "route"), [("linear", gram), ("logistic", lockstep)])
def test_rows_in_many_uneven_blocks(family, route, only):
    only(route)
    x, y = simulate(family, 0, 30_001, 20)
    folds = np.random.default_rng(0).choice(3, len(y), p=[0.6, 0.3, 0.1])
    cv = check(family, x.astype("f4"), y, folds, {"l2": [1e4, 100.0, 0.0]}, 2e-5)
    test, fit = folds == 1, cv.fits[2, 1]
    z = x[test] @ fit.params.coef + fit.params.intercept
    loss = (z - y[test]) ** 2 / 2 if family == "linear" else np.logaddexp(0, z) - y[test] * z
    assert_allclose(cv.scores["loss"][2, 1], loss.mean(), 1e-5)


@pytest.mark.parametrize("folds", ["series", "repeats", "many"])
def test_folds_of_every_layout(folds, only):
    only(gram)
    x, y = simulate("linear", 0, 700, 3)
    folds = {
        "series": jm.time_series_folds(700, 3, gap=5),
        "repeats": jm.kfold(jax.random.key(0), 700, 3, repeats=2),
        "many": np.arange(700) % 301,
    }[folds]
    check("linear", x, y, folds, {"l1": [20.0]}, 1e-9)


def test_the_lasso_on_collinear_dummies_with_rare_levels(only):
    rng = np.random.default_rng(0)
    levels = np.minimum(rng.geometric(0.25, (4, 600)), 20) - 1
    x = np.hstack([np.eye(20)[codes] for codes in (*levels, levels[0] // 2)])
    y = x @ rng.normal(size=100) + rng.normal(size=600)
    grid = {"l1": jm.l1_grid(models.linear, x, y, 15)}
    only(gram)
    check("linear", x, y, np.arange(600) % 5, grid, 1e-8)


def test_a_wide_lasso_grows_its_working_set(only):
    only(None)
    x, y = simulate("linear", 0, 150, 600)
    cv = check("linear", x, y, np.arange(150) % 2, {"l1": [30.0, 3.0, 0.1]}, 1e-8)
    assert np.count_nonzero(cv.fits[2, 0].params.coef) > 64


def test_a_softmax_with_a_thousand_classes(only):
    only(lockstep)
    rng = np.random.default_rng(0)
    y = np.arange(2000) % 1000
    x = rng.normal(size=(1000, 3))[y] + rng.normal(size=(2000, 3))
    fit = jm.fit(models.softmax(1.0), x.astype("f4"), y)
    assert fit.status == jm.Status.CONVERGED
    assert violation("softmax", fit.params, x, y, np.ones(2000), l2=1) < 1e-6


@pytest.mark.parametrize(("family", "route"), [("linear", gram), ("poisson", lockstep)])
def test_one_large_unpenalised_fit_needs_no_factors_of_its_rows(family, route, only):
    only(route)
    x, y = simulate(family, 0, 20_000, 25)
    fit = jm.fit(getattr(models, family)(), x, y)
    assert (fit.status, fit.rank) == (jm.Status.CONVERGED, 26)
    assert violation(family, fit.params, x, y, np.ones(len(y))) < 1e-10


@pytest.mark.parametrize(("shape", "standardize"), [((40, 4), True), ((12, 30), False)])
def test_leave_one_out(shape, standardize, only):
    only(leave_one_out)
    x, y = simulate("linear", 0, *shape)
    model = models.linear(2.0, standardize=standardize)
    cv = jm.cross_validate(model, x, y, jm.leave_one_out(len(y)), keep="fits")
    for row, (train, _) in enumerate(pairs(np.arange(len(y)))):
        scale = x[train].std(0) if standardize else 1
        expected = Ridge(2.0).fit(x[train] / scale, y[train]).coef_ / scale
        assert_allclose(cv.fits[row].params.coef, expected, 1e-7, 1e-10)


def test_with_the_optimiser_of_xla_on(namespace):
    if namespace != "jax":
        pytest.skip("One process runs both of the ways that compile.")
    chosen = "not numpy and (uneven_blocks or collinear_dummies)"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        chosen,
    ]
    done = subprocess.run(
        command, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True
    )
    assert "6 passed" in done.stdout, done.stdout
