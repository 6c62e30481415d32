"""A sparse matrix gives the result of the dense one."""

import tracemalloc

import jax
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression

import jaxml as jm
from jaxml import models


def simulate(family, n=240, d=30, density=0.08, seed=0):
    """With an empty column, one that is nearly full and far from 0, and one of a single entry."""
    rng = np.random.default_rng(seed)
    x = rng.gamma(2, size=(n, d)) * (rng.random((n, d)) < density)
    x[:, 0], x[:, 1], x[:, 2] = 0, 1e6 + rng.normal(size=n), np.arange(n) == 5
    z = (x - x.mean(0)) @ rng.normal(size=(d, 3)) / (3 * d * density) ** 0.5
    labels = (z + rng.gumbel(size=z.shape)).argmax(1)
    y = {"linear": z[:, 0] + rng.normal(size=n), "logistic": labels == 0}.get(family, labels)
    return x, y, np.arange(n) % 3


@pytest.fixture
def never_dense(monkeypatch):
    """Treats every sparse design as a large one."""
    monkeypatch.setattr("jaxml._data.designs._SMALL", 0)


def assert_alike(x, y, folds, make, grid, tolerance, weight=None):
    ours, dense = (
        jm.cross_validate(make, each, y, folds, grid=grid, weight=weight, keep="fits")
        for each in (scipy.sparse.csr_array(x), x)
    )
    assert_array_equal(ours.status, dense.status)
    assert_allclose(ours.scores["loss"], dense.scores["loss"], tolerance)
    usable = dense.fits.usable
    assert_allclose(
        ours.fits.params.coef[usable], dense.fits.params.coef[usable], 0, 100 * tolerance
    )
    assert_allclose(ours.fits.objective[usable], dense.fits.objective[usable], tolerance)


@pytest.mark.parametrize("family", ["linear", "logistic", "softmax"])
@pytest.mark.parametrize("penalty", ["l1", "l2"])
@pytest.mark.parametrize(("d", "density"), [(30, 0.08), (600, 0.03)])
def test_sparse_equals_dense(family, penalty, d, density, never_dense):
    x, y, folds = simulate(family, d=d, density=density)
    weight = np.arange(len(y)) % 5

    def make(strength, standardize):
        # The ridge makes the lasso's optimum unique.
        strengths = {"l2": 1.0, penalty: strength}
        return getattr(models, family)(standardize=standardize, **strengths)

    assert_alike(
        x, y, folds, make, {"strength": [30.0, 8.0], "standardize": [True, False]}, 1e-6, weight
    )


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
@pytest.mark.parametrize("family", ["linear", "logistic", "softmax"])
def test_without_a_penalty_the_statuses_are_the_same_too(family, never_dense):
    for seed in range(6):
        x, y, folds = simulate(family, d=12, density=0.03 * (1 + seed), seed=seed)
        x[:, 2] = x[:, 3] - 2 * x[:, 4] if seed % 2 else 0
        assert_alike(x, y, folds, getattr(models, family), {"l2": [0.0]}, 1e-6)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "bsr"])
def test_every_format(form):
    x, y, _ = simulate("linear", d=8)
    expected = jm.fit(models.linear(1.0), x.round(), y)
    for kind in scipy.sparse.csr_array, scipy.sparse.csr_matrix:
        matrix = kind(x.round().astype(int)).asformat(form)
        fit = jm.fit(models.linear(1.0), matrix, y)
        assert_allclose(jm.predict(fit, matrix), jm.predict(expected, x.round()), 1e-6)
    assert_allclose(jm.laplace(fit, matrix, y).se.coef, jm.laplace(expected, x.round(), y).se.coef)


def test_a_matrix_may_be_empty_or_have_a_ridge_too_weak_to_count(never_dense, monkeypatch):
    monkeypatch.setattr("jaxml.solvers._glm.hessians._LARGEST_SPARSE", 0)
    x, y, _ = simulate("linear")
    x[:, 4] = x[:, 3] * (1 + 1e-9 * y)
    matrix = scipy.sparse.csr_array(x)
    fit = jm.fit(models.linear(1e-14), matrix, y)
    assert fit.status == jm.Status.RANK_DEFICIENT and jm.predict(fit, matrix[:0]).shape == (0,)
    assert_allclose(jm.fit(models.linear(), matrix[:, :0], y).params.intercept, y.mean())


def test_repeated_entries_add_up_and_the_matrix_is_left_alone():
    matrix = scipy.sparse.csr_array(([1.0, 2, 0, 5], [1, 1, 0, 0], [0, 2, 3, 4, 4, 4]), (5, 2))
    fit, dense = (jm.fit(models.linear(1.0), x, np.arange(5)) for x in (matrix, matrix.toarray()))
    assert_allclose(fit.params.coef, dense.params.coef)
    assert matrix.nnz == 4


@pytest.mark.parametrize(("penalty", "d"), [("l2", 30), ("l1", 30), ("l2", 400)])
def test_jax_sparse_arrays(penalty, d, never_dense, namespace):
    x, y, folds = simulate("logistic", d=d, density=0.05)
    x[:, 1] -= 1e6

    def score(x):
        return jm.cross_validate(models.logistic(**{penalty: 5.0}), x, y, folds).scores["loss"]

    found = score(BCOO.fromdense(x.astype("f4")))
    assert isinstance(found, jax.Array)
    assert_allclose(found, score(x), 1e-3)


def test_a_traced_sparse_array_has_derivatives():
    x, y, _ = simulate("linear", d=8, density=0.3)
    x[:, 1] -= 1e6

    def slope(x):
        return jm.fit(models.linear(1.0), x, y).params.coef[4]

    with jax.enable_x64(True):
        matrix, stored = BCOO.fromdense(x, nse=np.count_nonzero(x) + 3), x != 0
        zero = np.argmax(stored[:, 4])
        matrix.data, x[zero, 4] = jax.numpy.where(matrix.data == x[zero, 4], 0, matrix.data), 0
        found = jax.jit(jax.grad(lambda data: slope(BCOO((data, matrix.indices), shape=x.shape))))
        found, expected = found(matrix.data), jax.grad(slope)(x)
    assert_allclose(found[:-3], np.asarray(expected)[stored], 1e-6, 1e-10)


@pytest.mark.parametrize("options", [{"l2": 1.0}, {"l1": 1.0}])
def test_a_matrix_too_large_to_be_dense(options):
    rng = np.random.default_rng(0)
    n, d = 6000, 100_000
    places = np.arange(n).repeat(10), rng.zipf(1.3, 10 * n) % d
    x = scipy.sparse.csr_array((rng.random(10 * n), places), (n, d))
    y = (x @ rng.normal(size=(d, 3)) + rng.gumbel(size=(n, 3))).argmax(1)
    y = y if "l2" in options else y == 0
    make = models.softmax if "l2" in options else models.logistic
    tracemalloc.start()
    fit = jm.fit(make(standardize=False, **options), x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.status == jm.Status.CONVERGED and peak < 2e8
    if "l2" in options:
        expected = LogisticRegression(solver="newton-cg", tol=1e-10).fit(x, y)
        assert_allclose(fit.params.coef, expected.coef_.T, atol=1e-5)
    else:
        slope, used = x.T @ (jm.predict(fit, x) - y), fit.params.coef != 0
        assert_allclose(slope[used], -np.sign(fit.params.coef[used]), 1e-6)
        assert abs(slope).max() < 1 + 1e-6
    with pytest.raises(ValueError, match=r"100,000 terms, and the limit.*Give l2 or l1"):
        jm.fit(make(), x, y)


def test_what_a_sparse_matrix_cannot_do_is_named():
    x = scipy.sparse.csr_array(np.eye(4))
    for model, message in (
        (models.naive_bayes(), "Only linear models"),
        (models.linear(preprocess=jm.preprocessing.polynomial(2)), "takes dense numbers"),
        (models.linear(preprocess=jm.preprocessing.impute()), "SimpleImputer"),
    ):
        with pytest.raises(ValueError, match=message):
            jm.fit(model, x, [0, 1, 0, 1])
    x.data[2] = np.nan
    with pytest.raises(ValueError, match="row 2 holds nan in column 2"):
        jm.fit(models.linear(), x, [0, 1, 0, 1])
