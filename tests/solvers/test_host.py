"""Built-in linear models on host data compile nothing, and leave the process as they found it."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import threadpoolctl
from datasets import FOLDS, N, simulate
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


def test_a_jax_array_is_solved_by_jax(compilations):
    x, y = simulate("linear", 0, N - 9)
    fit = jm.fit(models.linear(1.0), jnp.asarray(x), y)
    assert "_singly" in " ".join(compilations)
    assert_allclose(fit.params.coef, jm.fit(models.linear(1.0), x, y).params.coef, 1e-4)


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
