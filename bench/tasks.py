"""The kinds of work that are timed: how jaxml does each, and how a result is judged."""

import time
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import gammaln, log_softmax

from bench import networks


class Timed(NamedTuple):
    """A result with its time. A contender returns one if only part of its work counts."""

    result: object
    seconds: float


def timed(run):
    start = time.perf_counter()
    result = run()
    seconds = time.perf_counter() - start
    return result if isinstance(result, Timed) else Timed(result, seconds)


@dataclass(frozen=True)
class Task:
    """Data, and work to do on them.

    Each kind has `run(standardize)`, which is jaxml's way to a result on the host, and
    `reference()`, the float64 values that every contender's `error` is measured from.
    """

    x: np.ndarray
    y: np.ndarray

    limit = 2e-5
    may_standardize = True

    def astype(self, dtype):
        return replace(self, x=np.asarray(self.x, dtype))

    def on_jax(self):
        """With `x` as a JAX array. Turns on x64 if `x` needs it."""
        import jax

        jax.config.update("jax_enable_x64", self.x.dtype == np.float64)
        return replace(self, x=jax.device_put(self.x).block_until_ready())

    def error(self, result, reference):
        return np.max(np.abs(result / reference - 1))

    def work(self):
        """Roughly the flops of the passes over the data and the bytes they read, where known.

        `products` says which of the machine's matmul peaks they are a share of.
        """
        return {}


@dataclass(frozen=True)
class CrossValidation(Task):
    """A linear model over folds and a grid. The result is the mean held-out loss per penalty.

    `penalty` names the grid's keyword, on jaxml's summed scale.
    """

    family: str
    folds: np.ndarray
    penalty: str
    grid: np.ndarray

    def pairs(self):
        ids = range(self.folds.max() + 1)
        return [(np.flatnonzero(self.folds != k), np.flatnonzero(self.folds == k)) for k in ids]

    @property
    def n_train(self):
        return len(self.y) * (1 - 1 / (self.folds.max() + 1))

    def model(self, **keywords):
        import jaxml as jm

        return getattr(jm.models, self.family)(**keywords)

    def cross_validate(self, standardize, **options):
        import jaxml as jm

        model, grid = partial(self.model, standardize=standardize), {self.penalty: self.grid}
        return jm.cross_validate(model, self.x, self.y, self.folds, grid=grid, **options)

    def run(self, standardize=False):
        return np.asarray(self.cross_validate(standardize).mean["loss"])

    def reference(self):
        return self.astype(float).run()

    def loss(self, rows, coef, intercept):
        """Summed over the rows, for coefficients of shape (penalties, columns)."""
        z, y = (self.x[rows] @ coef.T.astype(self.x.dtype)) + intercept, self.y[rows, None]
        if self.family == "logistic":
            return np.sum(np.logaddexp(0, z) - y * z, axis=0)
        if self.family == "poisson":
            return np.sum(np.exp(z) - y * z + gammaln(y + 1), axis=0)
        return np.sum((z - y) ** 2, axis=0) / 2

    def score(self, paths):
        """The result, given each fold's coefficients and intercepts."""
        folds = zip(self.pairs(), paths, strict=True)
        return sum(self.loss(test, *path) for (_, test), path in folds) / len(self.y)

    def work(self):
        n, d = self.x.shape
        if self.family == "linear" and d < n:
            return {"flops": 2.0 * n * d * d, "bytes": self.x.nbytes, "products": self.x.dtype.name}
        fits = self.cross_validate(False, keep="fits").fits
        steps = np.asarray(fits.steps, float)
        flops = 4 * n * fits.params.coef[0, 0].size * steps.sum()
        return {"flops": flops, "bytes": self.x.nbytes * steps.max(), "products": self.x.dtype.name}


class CollinearLasso(CrossValidation):
    """A lasso with many solutions, whose held-out losses differ.

    The result is the mean training objective per penalty. It comes from fitting again, untimed.
    """

    def run(self, standardize=False):
        seconds = timed(partial(super().run, standardize)).seconds
        params = self.cross_validate(standardize, keep="fits").fits.params
        by_fold = (np.asarray(part).swapaxes(0, 1) for part in (params.coef, params.intercept))
        return Timed(self.astype(float).score(zip(*by_fold, strict=True)), seconds)

    def reference(self):
        return self.coordinate_descent(1e-10)

    def coordinate_descent(self, tol):
        """The result of the paths that `LassoCV` follows but does not keep."""
        from sklearn.linear_model import lasso_path

        paths = []
        for train, _ in self.pairs():
            x, y = self.x[train], self.y[train]
            centred, alphas = (x - x.mean(axis=0), y - y.mean()), self.grid / len(train)
            coef = lasso_path(*centred, alphas=alphas, tol=tol, max_iter=100_000)[1].T
            paths.append((coef, y.mean() - coef @ x.mean(axis=0)))
        return self.score(paths)

    def score(self, paths):
        objectives = [
            self.loss(train, coef, intercept) + self.grid * np.abs(coef).sum(axis=1)
            for (train, _), (coef, intercept) in zip(self.pairs(), paths, strict=True)
        ]
        return np.mean(objectives, axis=0)


class Network(CrossValidation):
    """The result is the mean held-out accuracy per learning rate, and its error is absolute."""

    limit = 0.01
    may_standardize = False

    def run(self, standardize=False):
        return np.asarray(networks.jaxml(self))

    def error(self, result, reference):
        return np.max(np.abs(result - reference))

    def work(self):
        fits = len(self.grid) * (self.folds.max() + 1)
        rows = fits * networks.SEEDS * networks.EPOCHS * self.n_train
        weights = np.dot(networks.WIDTHS[:-1], networks.WIDTHS[1:])
        return _training_work(self.x, rows, weights)


def _training_work(x, rows, weights):
    products = "default" if x.dtype == np.float32 else x.dtype.name
    return {"flops": 6 * weights * rows, "bytes": rows * x.nbytes / len(x), "products": products}


@dataclass(frozen=True)
class LargeNetwork(Task):
    """One `mlp`. The result is its last epoch's loss, which bfloat16 may change by the limit."""

    hidden: tuple[int, ...]
    narrow: bool = False

    limit, may_standardize, epochs, batch = 0.02, False, 4, 2048

    def astype(self, dtype):
        narrow = dtype == "bfloat16"
        return replace(super().astype("float32" if narrow else dtype), narrow=narrow)

    def run(self, standardize=False):
        import jax
        import optax

        import jaxml as jm

        solver = jm.solvers.descent(optax.adam(1e-4), epochs=self.epochs, batch_size=self.batch)
        dtype = "bfloat16" if self.narrow else None
        model = jm.models.mlp(self.hidden, solver=solver, compute_dtype=dtype)
        return np.asarray(jm.fit(model, self.x, self.y, key=jax.random.key(0)).history[-1])

    def reference(self):
        return self.astype(float).run()

    def work(self):
        widths = self.x.shape[1], *self.hidden, self.y.max() + 1
        weights = int(np.dot(widths[:-1], widths[1:]))
        work = _training_work(self.x, self.epochs * len(self.x), weights)
        return work | {"products": "bfloat16"} if self.narrow else work


@dataclass(frozen=True)
class SoftmaxFit(Task):
    """One fit. The result is the intercepts above the coefficients, judged by its objective."""

    l2: float

    def run(self, standardize=False):
        import jaxml as jm

        params = jm.fit(jm.models.softmax(self.l2, standardize=standardize), self.x, self.y).params
        return np.vstack([np.asarray(params.intercept), np.asarray(params.coef)])

    def objective(self, params):
        """Its value and its gradient."""
        params = params.reshape(self.x.shape[1] + 1, -1)
        coef, labels = params[1:], (np.arange(len(self.y)), self.y)
        log_p = log_softmax(self.x @ coef + params[0], axis=1)
        residual = np.exp(log_p)
        residual[labels] -= 1
        gradient = np.vstack([residual.sum(axis=0), self.x.T @ residual + self.l2 * coef])
        return self.l2 * np.sum(coef**2) / 2 - log_p[labels].sum(), gradient.ravel()

    def reference(self):
        start = np.zeros((self.x.shape[1] + 1) * (self.y.max() + 1))
        options = {"ftol": 1e-13, "gtol": 0, "maxcor": 30}
        return minimize(self.objective, start, jac=True, method="L-BFGS-B", options=options).fun

    def error(self, result, reference):
        return super().error(self.objective(result)[0], reference)


@dataclass(frozen=True)
class Stepwise(Task):
    """Least squares on the first column, the first two, and so on.

    The result is each fit's estimates and then their standard errors, with the intercept first.
    """

    def on_jax(self):
        """Slicing a JAX array compiles, so the designs are cut before the clock starts."""
        held = super().on_jax()
        _ = held.designs
        return held

    @cached_property
    def designs(self):
        return [self.x[:, : last + 1] for last in range(self.x.shape[1])]

    def run(self, standardize=False):
        import jaxml as jm

        parts = []
        for x in self.designs:
            fit = jm.fit(jm.models.linear(standardize=standardize), x, self.y)
            se = jm.laplace(fit, x, self.y).se
            parts += [fit.params.intercept, fit.params.coef, se.intercept, se.coef]
        return np.hstack([np.asarray(part) for part in parts])

    def reference(self):
        parts = []
        for x in self.designs:
            design = np.column_stack([np.ones(len(x)), x])
            inverse = np.linalg.pinv(design)
            estimates = inverse @ self.y
            variance = np.sum((self.y - design @ estimates) ** 2) / (len(x) - len(estimates))
            parts += [estimates, np.sqrt(variance * np.sum(inverse**2, axis=1))]
        return np.hstack(parts)
