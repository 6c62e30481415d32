"""Built-in linear models on host data compile nothing, and leave the process as they found it."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import threadpoolctl
from datasets import FOLDS, N, simulate
from jax.experimental.sparse import BCSR
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import families, metrics, models, preprocessing
from jaxml._math import threads

MAKERS = {
    "linear": ("linear", models.linear, [metrics.r2, metrics.mae]),
    "logistic": ("logistic", models.logistic, [metrics.roc_auc, metrics.f1]),
    "softmax": ("softmax", models.softmax, [metrics.accuracy, metrics.log_loss]),
    "poisson": ("poisson", models.poisson, [metrics.deviance]),
    "probit": ("logistic", functools.partial(models.glm, "probit"), [metrics.brier]),
    "counts": ("poisson", functools.partial(models.glm, families.negative_binomial(2.0)), []),
    "curve": (
        "linear",
        functools.partial(models.linear, preprocess=preprocessing.polynomial(2)),
        [],
    ),
}


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_whole_analysis_compiles_nothing(name, dtype, compilations):
    plt = pytest.importorskip("matplotlib.pyplot")
    family, make, scores = MAKERS[name]
    # No other test has this many rows, so no program could be reused.
    x, y = simulate(family, 0, N - 7, 2)
    x, folds, grid = pd.DataFrame(x.astype(dtype)), FOLDS[7:], {"l2": [0.1, 10.0]}
    weight = np.arange(len(y)) % 5
    fit = jm.fit(jm.tune(make, folds, grid=grid), x, y)
    keep = "fits", "predictions", "train"
    cv = jm.cross_validate(make, x, y, folds, grid=grid, metrics=scores, weight=weight, keep=keep)
    nested = jm.cross_validate(jm.tune(make, folds, grid=grid), x, y, np.arange(len(y)) % 3)
    plain = jm.cross_validate(make(1.0), x, y, np.arange(len(y)) % 3)
    path = jm.coefficient_path(make, x, y, grid={"l1": jm.l1_grid(make, x, y, 3)})
    curves = [
        jm.validation_curve(make, x, y, folds, grid=grid),
        jm.learning_curve(make(1.0), x, y, folds, key=None, sizes=[0.5, 1.0]),
    ]
    errors = jm.laplace(fit, x, y)
    for result in fit, cv, path, errors, errors.predict(x), jm.compare(nested, plain), *curves:
        assert len(repr(result)) > 50
        assert len(result.to_frame())
    assert jm.predict(fit, x).dtype == cv.mean["loss"].dtype == cv.predictions.dtype == dtype
    if fit.classes:
        assert set(jm.classify(fit, x)) <= set(y)
        jm.plot.decision_boundary(fit, x, y)
    (
        jm.plot.coefficient_path(path),
        jm.plot.coefficients(errors),
        [jm.plot.curve(curve) for curve in curves],
    )
    plt.close("all")
    assert compilations == []


@pytest.mark.parametrize("name", MAKERS)
def test_jax_arrays_on_a_cpu_compile_nothing_and_give_jax_arrays(name, compilations):
    family, make, scores = MAKERS[name]
    x, y = simulate(family, 0, N - 9, 2)
    key, grid = jax.random.key(0), np.float32([0.1, 10.0])
    given = x.astype("f4"), y, np.float32(1 + np.arange(len(y)) % 3), x[:, 0].astype("f4"), grid

    def analysis(x, y, weight, offset, grid):
        options = {"grid": {"l2": grid}, "key": key, "metrics": scores, "weight": weight}
        cv = jm.cross_validate(make, x, y, 10, keep=("fits", "predictions", "train"), **options)
        offset = None if family == "softmax" else offset
        fit = jm.fit(jm.tune(make, 3, grid={"l2": "auto"}), x, y, key=key, offset=offset)
        errors = jm.laplace(fit, x, y, offset=offset, robust=True)
        path = jm.coefficient_path(make, x, y)
        assert all(len(repr(result)) > 50 for result in (cv, fit, errors, path))
        predictions = jm.predict(fit, x, offset=offset), jm.predict(cv.fits[1, 2], x)
        labels = [jm.classify(fit, x, offset=offset)] if fit.classes else []
        return cv.mean["loss"], cv.predictions, errors.se.coef, path.coef, *predictions, *labels

    arrays = jax.device_put(given)
    compilations.clear()
    results = analysis(*arrays)
    assert compilations == []
    for result, expected in zip(results, analysis(*given), strict=True):
        assert isinstance(result, jax.Array)
        assert_allclose(result, expected, 1e-5, 1e-6)


@pytest.mark.parametrize("name", ["ordinal", "cox", "negative_binomial", "quantile"])
def test_families_with_extra_parameters_or_kinks_compile_nothing(name, compilations):
    x, y = simulate("poisson", 0, N - 13)
    model = (
        models.glm(name, l2=1.0) if name == "negative_binomial" else getattr(models, name)(l2=1.0)
    )
    y = (x[:, 0] ** 2, y > 0) if name == "cox" else np.minimum(y, 2) if name == "ordinal" else y
    x = BCSR.from_scipy_sparse(scipy.sparse.csr_array(np.float32(x)))
    compilations.clear()
    fit = jm.fit(model, x, y)
    assert fit.converged and fit.usable
    assert np.isfinite(jm.cross_validate(model, x, y, FOLDS[13:], keep="fits").fits.objective).all()
    assert compilations == []


def test_under_grad_alone_only_the_derivative_compiles(compilations):
    x, y = simulate("logistic", 0, N - 11)

    def loss(l2):
        return jm.cross_validate(models.logistic(l2), x, y, FOLDS[11:]).mean["loss"]

    slope = jax.grad(loss)(2.0)
    assert not [name for name in compilations if "_shared" in name or "_singly" in name]
    assert_allclose(slope, (loss(2.001) - loss(1.999)) / 0.002, 1e-3)


def test_calls_from_several_threads_agree_and_restore_the_threads_of_blas():
    x, y = simulate("logistic", 0, 20_000, 20)
    before, found = threadpoolctl.threadpool_info(), []

    def call():
        found.append(
            jm.cross_validate(models.logistic(1.0), x, y, np.arange(len(y)) % 5).mean["loss"]
        )

    callers = [threading.Thread(target=call) for _ in range(3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert found == [found[0]] * 3
    assert threadpoolctl.threadpool_info() == before


def test_blas_gets_its_threads_back_when_the_first_caller_leaves_first():
    def counts():
        libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        return [library["num_threads"] for library in libraries]

    before, limits = counts(), [threads.one_blas_thread() for _ in range(2)]
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(limits[0].__enter__).result()
        second.submit(limits[1].__enter__).result()
        first.submit(limits[0].__exit__, None, None, None).result()
        assert set(second.submit(counts).result()) <= {1}
        second.submit(limits[1].__exit__, None, None, None).result()
        assert counts() == before


@pytest.mark.parametrize(
    ("setting", "cores"), [("", 8), ("3", 3), ("2,4", 2), ("99", 8), ("0", 8), ("many", 8)]
)
def test_cores_keep_within_omp_num_threads(setting, cores, monkeypatch):
    monkeypatch.setattr(threads, "_cores_of", lambda process: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert threads.cores() == cores


def test_an_interrupt_stops_the_remaining_items():
    seen = []

    def work(item):
        seen.append(item)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        threads.parallel(work, range(1000))
    assert len(seen) <= threads.cores()
