"""Each peer's way to do a task. All return the result that the task's kind describes.

A peer is a function of the task and a tolerance. `PEERS` lists the tolerances to try, loosest
first, so that it is timed at the cheapest one that is accurate enough.
"""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial, singledispatch
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench import families, networks, tables
from bench.tasks import CollinearLasso, SoftmaxFit, Timed, timed

# jaxml is a contender twice: with `x` as a NumPy array, and as a JAX array.
PATHS = ON_NUMPY, ON_JAX = "jaxml", "jaxml on JAX"


@singledispatch
def sklearn_logistic(task, tol, solver):
    from sklearn.linear_model import LogisticRegressionCV

    options = {"scoring": "neg_log_loss", "refit": False, "use_legacy_attributes": False}
    model = LogisticRegressionCV(
        Cs=1 / task.grid, l1_ratios=[0], cv=task.pairs(), solver=solver, tol=tol, **options
    )
    scores = model.set_params(n_jobs=-1, max_iter=10_000).fit(task.x, task.y).scores_[:, 0]
    return -np.average(scores, axis=0, weights=np.bincount(task.folds))


@sklearn_logistic.register(SoftmaxFit)
def _sklearn_softmax_fit(task, tol, solver):
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(C=1 / task.l2, solver=solver, tol=tol, max_iter=10_000)
    model.fit(task.x, task.y)
    return np.vstack([model.intercept_, model.coef_.T])


def statsmodels_ols(task, _):
    from statsmodels.api import OLS, add_constant

    fits = (OLS(task.y, add_constant(x)).fit() for x in task.designs)
    return np.hstack([part for fit in fits for part in (fit.params, fit.bse)])


@singledispatch
def sklearn_lasso(task, tol):
    from sklearn.linear_model import LassoCV

    model = LassoCV(
        alphas=task.grid / task.n_train, cv=task.pairs(), tol=tol, max_iter=100_000, n_jobs=-1
    )
    # In float32 it misses the accuracy at every tolerance.
    return (
        np.average(model.fit(task.x.astype(float), task.y).mse_path_, 1, np.bincount(task.folds))
        / 2
    )


@sklearn_lasso.register(CollinearLasso)
def _sklearn_collinear_lasso(task, tol):
    seconds = timed(partial(sklearn_lasso.dispatch(object), task, tol)).seconds
    return Timed(task.coordinate_descent(tol), seconds)


def _glum_fold(task, train, test, tol):
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(
        family={"logistic": "binomial", "tweedie": f"tweedie({families.POWER})"}.get(
            task.family, task.family
        ),
        alpha=list((task.grid / len(train)).astype(task.x.dtype)),
        alpha_search=True,
        l1_ratio=float(task.penalty == "l1"),
        gradient_tol=tol,
    ).fit(task.x[train], task.y[train])
    return task.loss(test, model.coef_path_, model.intercept_path_.astype(float))


def glum(task, tol):
    from joblib import Parallel, delayed

    sums = Parallel(-1)(delayed(_glum_fold)(task, *pair, tol) for pair in task.pairs())
    return sum(sums) / len(task.y)


def cvmatrix(task, _):
    from cvmatrix.cvmatrix import CVMatrix

    matrices = CVMatrix(center_X=True, center_Y=True, scale_X=False, scale_Y=False, copy=False)
    matrices.fit(task.x, task.y)
    total = 0
    for fold in range(task.folds.max() + 1):
        test = np.flatnonzero(task.folds == fold)
        (gram, moment), (x_mean, _, y_mean, _) = matrices.training_XTX_XTY(test)
        values, vectors = np.linalg.eigh(gram)
        coef = ((moment.T @ vectors) / (values + task.grid[:, None])) @ vectors.T
        total += task.loss(test, coef, y_mean.item() - coef @ x_mean.ravel())
    return total / len(task.y)


def glmnet(task, tol):
    n, d = task.x.shape
    family = {"logistic": "binomial", "linear": "gaussian"}.get(task.family, task.family)
    script = Path(__file__).with_name("glmnet.R")
    with tempfile.TemporaryDirectory() as folder:
        values = [task.x.ravel("F"), task.y.ravel("F"), task.folds, task.grid]
        np.concatenate(values, dtype=float).tofile(f"{folder}/in")
        options = folder, n, d, len(task.grid), family, int(task.penalty == "l1"), tol
        subprocess.run(["Rscript", script, *map(str, options)], check=True, capture_output=True)
        out = np.fromfile(f"{folder}/out")
    paths = out[1:].reshape(-1, len(task.grid), d + 1)
    return Timed(task.score((path[:, 1:], path[:, 0]) for path in paths), out[0])


def _has_glmnet():
    command = ["Rscript", "-e", "library(glmnet)"]
    return shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode


def plain_vmap(task, tol):
    """What a JAX user would write: Optax's L-BFGS under `vmap`."""
    import jax
    import jax.numpy as jnp
    import optax

    loss, outputs = optax.sigmoid_binary_cross_entropy, ()
    if task.family == "softmax":
        loss, outputs = optax.softmax_cross_entropy_with_integer_labels, (task.y.max() + 1,)

    def score(x, y, train, l2, tol):
        def losses(params):
            return loss(x @ params[1:] + params[0], y)

        def cost(params):
            return (train @ losses(params) + l2 * jnp.sum(params[1:] ** 2) / 2) / train.sum()

        def step(carry):
            params, state, _, count = carry
            value, grad = optax.value_and_grad_from_state(cost)(params, state=state)
            change, state = solver.update(
                grad, state, params, value=value, grad=grad, value_fn=cost
            )
            return params + change, state, jnp.abs(grad).max(), count + 1

        solver, start = optax.lbfgs(), jnp.zeros((x.shape[1] + 1, *outputs))
        first = start, solver.init(start), jnp.inf, 0
        last = jax.lax.while_loop(lambda c: (c[2] > tol) & (c[3] < 500), step, first)
        return (1 - train) @ losses(last[0])

    over_grid = jax.vmap(score, (None, None, None, 0, None))
    run = _COMPILED.setdefault("vmap", jax.jit(jax.vmap(over_grid, (None, None, 0, None, None))))
    trains = (task.folds != np.arange(task.folds.max() + 1)[:, None]).astype(task.x.dtype)
    with jax.default_matmul_precision("highest"):
        return np.asarray(run(task.x, task.y, trains, task.grid, tol)).sum(axis=0) / len(task.y)


_COMPILED = {}


class Peer(NamedTuple):
    """`one_thread` says that it is fastest with one BLAS thread, as with a process per core.

    A peer that is `on_jax` gets `x` on JAX's device, and its first call is timed too.
    """

    run: Callable
    tolerances: tuple[float, ...]
    installed: Callable[[], object]
    one_thread: bool = True
    on_jax: bool = False


_LADDER = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8)

PEERS = {
    **{
        name: Peer(partial(families.by_folds, path), tolerances, partial(find_spec, package))
        for name, path, package, tolerances in (
            ("scikit-survival", families.coxnet, "sksurv", (1e-5, 1e-7, 1e-9)),
            ("skglm Cox", families.skglm_cox, "skglm", (1e-3, 1e-4, 1e-6)),
            ("skglm GroupLasso", families.skglm_group_lasso, "skglm", (1e-2, 1e-3, 1e-4, 1e-6)),
        )
    },
    **{
        f"scikit-learn {solver}": Peer(
            partial(sklearn_logistic, solver=solver), _LADDER, partial(find_spec, "sklearn")
        )
        for solver in ("lbfgs", "newton-cg", "newton-cholesky")
    },
    **{
        f"scikit-learn pipeline, {solver}": Peer(
            partial(tables.sklearn_pipeline, solver=solver), _LADDER, partial(find_spec, "sklearn")
        )
        for solver in ("lbfgs", "newton-cg", "newton-cholesky", "sparse_cg", "lsqr")
    },
    "glum on a table": Peer(tables.glum, _LADDER, partial(find_spec, "glum")),
    "scikit-learn LassoCV": Peer(sklearn_lasso, _LADDER, partial(find_spec, "sklearn")),
    "scikit-learn MLP": Peer(networks.sklearn, (0,), partial(find_spec, "sklearn")),
    "plain vmap MLP": Peer(networks.plain_vmap, (0,), lambda: True, False, on_jax=True),
    "statsmodels OLS": Peer(statsmodels_ols, (0,), partial(find_spec, "statsmodels")),
    "glum": Peer(glum, _LADDER, partial(find_spec, "glum")),
    "glmnet": Peer(glmnet, (1e-7, 1e-9, 1e-11, 1e-13, 1e-15), _has_glmnet),
    "cvmatrix": Peer(cvmatrix, (0,), partial(find_spec, "cvmatrix"), one_thread=False),
    "plain vmap": Peer(plain_vmap, _LADDER[1:4], lambda: True, False, on_jax=True),
}
