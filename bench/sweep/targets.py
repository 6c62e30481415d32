"""Ridge regression of many targets, and resampling."""

from functools import partial

import jax
import numpy as np

import jaxml as jm
from bench.sweep.case import Case

RIDGE = partial(jm.models.linear, standardize=False)


def encoding(n, d, targets, penalties=10, dtype=float):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, d)) @ (rng.normal(size=(d, d)) / np.arange(1, d + 1)[:, None] ** 0.5)
    y = x @ (rng.normal(size=(d, targets)) * rng.uniform(0, 0.3 / d**0.5, targets))
    y += rng.normal(size=y.shape)
    return x.astype(dtype), y.astype(dtype), np.geomspace(10, 1e6, penalties)


def leave_one_out(x, y, l2):
    return jm.cross_validate(RIDGE, x, y, jm.leave_one_out(len(x)), grid={"l2": l2}).mean["loss"]


def ridge_cv(x, y, l2):
    from sklearn.linear_model import RidgeCV

    return RidgeCV(l2, store_cv_results=True).fit(x, y).cv_results_.sum(axis=1).mean(axis=0) / 2


def per_target(x, y, l2):
    model = jm.tune(RIDGE, np.arange(len(x)) % 5, grid={"l2": l2}, per_target=True)
    return jm.predict(jm.fit(model, x, y), x[:5])


def himalaya(x, y, l2):
    from himalaya import kernel_ridge, ridge

    rows = np.arange(len(x))
    folds = [(rows[rows % 5 != fold], rows[rows % 5 == fold]) for fold in range(5)]
    kind = ridge.RidgeCV if len(x) > x.shape[1] else kernel_ridge.KernelRidgeCV
    model = kind(alphas=l2, cv=folds, fit_intercept=True, solver_params={"conservative": False})
    return model.fit(x, y).predict(x[:5])


def errors(x, y, _):
    return jm.laplace(jm.fit(jm.models.linear(), x, y), x, y).se.coef


def errors_in_a_loop(x, y, _):
    from statsmodels.api import OLS, add_constant

    design = add_constant(x)
    return np.array([OLS(column, design).fit().bse[1:] for column in y.T]).T


def line(n, d=1):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, d))
    return x, x.sum(axis=1) / d**0.5 + rng.logistic(size=n)


def bootstrap(model, x, y):
    return jm.bootstrap(model, (x, y), key=jax.random.key(0)).se.coef


def bootstrap_in_a_loop(kind, x, y):
    import statsmodels.api as sm

    design, draws = (
        sm.add_constant(x),
        np.random.default_rng(0).integers(len(y), size=(2000, len(y))),
    )
    options = {"disp": 0} if kind == "Logit" else {}
    fits = (getattr(sm, kind)(y[rows], design[rows]).fit(**options) for rows in draws)
    return np.std([fit.params[1:] for fit in fits], axis=0)


def median(_, y):
    return jm.bootstrap(np.median, y, key=jax.random.key(0)).se


def scipy_median(_, y):
    from scipy import stats

    options = {"n_resamples": 2000, "method": "percentile", "rng": 0}
    return stats.bootstrap((y,), np.median, **options).standard_error


_SKLEARN, _STATSMODELS = ("sklearn.linear_model",), ("statsmodels.api",)
_HIMALAYA = "himalaya", None, 0.02, ("himalaya.ridge", "himalaya.kernel_ridge")

CASES = {
    "targets-leave-one-out": Case(
        partial(encoding, 1797, 256, 200), leave_one_out, ridge_cv, "`RidgeCV`", 2, needs=_SKLEARN
    ),
    "targets-tall": Case(
        partial(encoding, 4000, 500, 2000, 20, "f4"), per_target, himalaya, *_HIMALAYA
    ),
    "targets-wide": Case(
        partial(encoding, 800, 3000, 1000, 20, "f4"), per_target, himalaya, *_HIMALAYA
    ),
    "targets-errors": Case(
        partial(encoding, 500, 20, 150),
        errors,
        errors_in_a_loop,
        "statsmodels",
        2,
        needs=_STATSMODELS,
    ),
    "bootstrap-line": Case(
        partial(line, 200),
        partial(bootstrap, jm.models.linear()),
        partial(bootstrap_in_a_loop, "OLS"),
        *("statsmodels", 5, 0.1, _STATSMODELS),
    ),
    "bootstrap-logistic": Case(
        partial(line, 1000, 10),
        lambda x, y: bootstrap(jm.models.logistic(), x, y > 0),
        lambda x, y: bootstrap_in_a_loop("Logit", x, 1.0 * (y > 0)),
        *("statsmodels", None, 0.1, _STATSMODELS),
    ),
    "bootstrap-median": Case(
        partial(line, 2000), median, scipy_median, "SciPy", 1, 0.1, ("scipy.stats",)
    ),
}
