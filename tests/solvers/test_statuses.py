"""A fit's status is true, and its held-out rows never touch it."""

import numpy as np
import pytest
from datasets import FOLDS, N, simulate
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import jaxml as jm
from jaxml import Status, models

pytestmark = [
    pytest.mark.usefixtures("namespace"),
    pytest.mark.filterwarnings("ignore::jaxml.FitWarning"),
]


def has_no_optimum(family, x, y):
    """Whether a linear program finds a way to lower some row's loss for ever, and raise none."""
    design = np.c_[np.ones(len(x)), x / np.maximum(np.abs(x).max(axis=0), 1e-30)]
    ties = None
    if family == "poisson":
        margins, ties = -design[y == 0], design[y > 0]
    else:
        eye = np.eye(y.max() + 1)
        margins = np.einsum("nlk,np->nlkp", eye[y][:, None] - eye[None], design)
        margins = margins.reshape(len(y) * len(eye), -1)
    equal = {} if ties is None else {"A_eq": ties, "b_eq": np.zeros(len(ties))}
    best = linprog(-margins.sum(0), -margins, np.zeros(len(margins)), bounds=(-1, 1), **equal)
    return best.fun < -1e-6


def table(family, seed):
    """Rare levels, skewed amounts and a signal that is at times strong enough to separate."""
    rng = np.random.default_rng(seed)
    level = rng.integers(2, 5, N)
    level[: 1 + seed % 4], level[10 : 11 + seed % 5] = 0, 1
    amounts = rng.lognormal(0, [0.3, 1.5, 2.0][seed % 3], (N, 2))
    x = np.c_[np.eye(5)[level][:, 1:], amounts].astype("f4").astype(float)
    z = amounts @ [1, -1] * [1, 1, 5, 40][seed // 3 % 4]
    if family == "poisson":
        return x, rng.poisson(np.exp(np.tanh(z) - 1))
    y = (z + rng.logistic(size=N) > 0).astype(int)
    return x, y if family == "logistic" else np.where(rng.random(N) < 0.3, 2, y)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("family", ["logistic", "poisson", "softmax"])
def test_separation_is_reported_exactly_when_a_linear_program_finds_it(family, dtype):
    verdicts = {}
    for seed in range(72):
        x, y = table(family, seed)
        status = jm.fit(getattr(models, family)(), x.astype(dtype), y).status
        verdicts.setdefault((has_no_optimum(family, x, y), status), []).append(seed)
    assert set(verdicts) == {(True, Status.NO_OPTIMUM), (False, Status.CONVERGED)}, verdicts


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_fold_has_its_own_verdict_and_only_unpenalised_columns_count(dtype):
    def make(l2):
        return models.logistic(l2 * np.array([0, 0, 0, 0, 1, 1.0]))

    for seed in range(24):
        x, y = table("logistic", seed)
        status = jm.cross_validate(make, x.astype(dtype), y, FOLDS, grid={"l2": [0, 1]}).status
        for (penalised, fold), found in np.ndenumerate(status):
            rows, columns = fold != FOLDS, slice(4 if penalised else 6)
            expected = has_no_optimum("logistic", x[rows, columns], y[rows])
            assert (found == Status.NO_OPTIMUM) == expected, (seed, penalised, fold)
            assert expected or found <= Status.RANK_DEFICIENT


@pytest.mark.parametrize("family", ["linear", "logistic"])
@pytest.mark.parametrize("sizes", [[1e6], [1e10, 1e5, 1e3], np.logspace(-4, 6, 300)])
def test_a_wide_ridge_with_columns_of_very_different_sizes(family, sizes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 300))
    y = x[:, :5].sum(axis=1) + rng.normal(size=100)
    x[:, : len(sizes)] *= sizes
    y = y > 0 if family == "logistic" else y
    model = getattr(models, family)(1.0, standardize=False)
    narrow, wide = (jm.fit(model, x.astype(dtype), y) for dtype in ("f4", "f8"))
    assert narrow.status == wide.status == Status.CONVERGED
    assert_allclose(narrow.objective, wide.objective, 1e-3, 1e-6)
    if family == "linear":
        centred, norm = x - x.mean(0), np.sqrt(1 + 100 * x.var(0))
        stacked, target = np.r_[centred, np.eye(300)] / norm, np.r_[y - y.mean(), np.zeros(300)]
        assert_allclose(wide.objective, np.linalg.lstsq(stacked, target)[1] / 2, 1e-6)


@pytest.mark.parametrize(("dtype", "huge"), [("f4", 1e10), ("f8", 1e20)])
@pytest.mark.parametrize(
    ("family", "options", "folds"),
    [
        ("linear", {"l2": 1.0}, FOLDS),
        ("linear", {"l1": 1.0}, FOLDS),
        ("linear", {"l2": 1.0}, np.arange(N)),
        ("poisson", {"l2": 1.0}, FOLDS),
    ],
)
def test_no_held_out_value_moves_a_fit(family, options, folds, dtype, huge):
    x, y = simulate(family)
    model = getattr(models, family)(**options)

    def coef(x, y):
        return jm.cross_validate(model, x.astype(dtype), y, folds, keep="fits").fits[0].params.coef

    first, tolerance = np.arange(N) == 0, 2e-4 if dtype == "f4" else 1e-6
    for size in 1e3, huge:
        assert_allclose(coef(x, y + size * first), coef(x, y), tolerance)
        assert_allclose(coef(x + size * np.outer(first, [0, 1, 0, 0]), y), coef(x, y), tolerance)


@pytest.mark.parametrize(("dtype", "outlier"), [("f4", 1e4), ("f8", 1e6), ("f8", 1e10)])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_outlier_is_not_taken_for_separation(dtype, outlier, sign):
    """On the side of its own class it has no effect. On the other, it holds its column near 0."""
    x, y = simulate("logistic")
    others = jm.fit(models.logistic(), x[1:], y[1:])
    x[0, 1] = sign * outlier * np.sign(others.params.coef[1]) * (2 * y[0] - 1)
    expected = others if sign > 0 else jm.fit(models.logistic(), x[1:, [0, 2, 3]], y[1:])
    fit = jm.fit(models.logistic(), x.astype(dtype), y)
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.objective, expected.objective, 1e-3 if dtype == "f4" else 1e-5)
