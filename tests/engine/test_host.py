"""Built-in linear models on host data compile nothing, and leave the process as they found it."""

import functools
import threading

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


def test_an_interrupt_stops_the_remaining_items():
    seen = []

    def work(item):
        seen.append(item)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        threads.parallel(work, range(1000))
    assert len(seen) <= threads.cores()
