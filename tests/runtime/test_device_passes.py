"""Linear models as an accelerator runs them: loops on the host, and small programs for the rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from datasets import simulate
from numpy.testing import assert_allclose

import jaxml as jm
from jaxml import families, models, penalties
from jaxml._core.status import usable
from jaxml._math.arrays import beside_device
from jaxml._programs import cache
from jaxml._runtime import placement
from jaxml.solvers._glm import routes

# More rows than one product may sum over, and a prime, so that no blocks divide them.
TALL, N = 9001, 211


class OnDevice(jax.Array):
    """An array that only a program can compute with, and that tells when it is fetched."""

    def __init__(self, array, fetched):
        self.array, self.fetched = array, fetched

    shape, dtype, ndim, size = (
        property(lambda self, name=name: getattr(self.array, name))
        for name in ("shape", "dtype", "ndim", "size")
    )

    def __len__(self):
        return len(self.array)

    def __array__(self, *args, **options):
        self.fetched.append(self.shape)
        return np.asarray(self.array)

    def block_until_ready(self):
        return self

    def copy_to_host_async(self):
        pass

    is_fully_addressable = True


@pytest.fixture
def accelerator(monkeypatch):
    """A function that turns it on, and gives a list of the shapes that the solver fetches."""
    fetched, call, resident = [], cache.Jitted.__call__, placement.resident

    def wrapped(tree):
        return jax.tree.map(lambda array: OnDevice(array, fetched), tree)

    def launch(self, *args, **options):
        args = jax.tree.map(lambda a: a.array if isinstance(a, OnDevice) else a, args)
        results = call(self, *args, **options)
        return wrapped(results) if beside_device() else results

    def turn_on():
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr(placement, "suits_host", lambda data, fits: False)
        monkeypatch.setattr(placement, "resident", lambda *a, **k: wrapped(resident(*a, **k)))
        monkeypatch.setattr(cache.Jitted, "__call__", launch)
        return fetched

    return turn_on


def table(x, levels=6):
    rng = np.random.default_rng(0)
    return pd.DataFrame(x).assign(
        a=pd.Categorical(rng.integers(levels, size=len(x))), b=rng.choice(["u", "v"], len(x))
    )


def sparse(x, columns=12, share=0.1):
    noise = scipy.sparse.random_array((len(x), columns), density=share, rng=0)
    return scipy.sparse.hstack([x * (x > np.quantile(x, 0.7, axis=0)), noise], format="csr")


DESIGNS = {
    "dense": lambda x: x,
    "table": table,
    "factors": lambda x: table(x)[["a", "b"]].assign(c=pd.qcut(x[:, 0], 3, list("xyz"))),
    "sparse": sparse,
    "collinear": lambda x: np.c_[x, x[:, 0] - x[:, 1]],
    "wide": lambda x: np.c_[x, np.random.default_rng(0).normal(size=(len(x), N + 20))],
    "long and sparse": lambda x: sparse(x, 12_000, 0.002),
    "many levels": lambda x: table(x, 300),
}
SMOOTH = penalties.quadratic(np.eye(4) - np.eye(4, k=1) / 2 - np.eye(4, k=-1) / 2)
OWN = families.custom(lambda z, y: jnp.exp(z) - y * z)
MODELS = {
    "linear": ("linear", models.linear),
    "logistic": ("logistic", models.logistic),
    "probit": ("logistic", functools.partial(models.glm, "probit")),
    "poisson": ("poisson", models.poisson),
    "softmax": ("softmax", models.softmax),
    "ordinal": ("softmax", models.ordinal),
    "cox": ("survival", models.cox),
    "quantile": ("linear", functools.partial(models.quantile, 0.3)),
    "negative binomial": ("poisson", functools.partial(models.glm, families.negative_binomial())),
    "tweedie": ("poisson", functools.partial(models.glm, families.tweedie(1.5))),
    "own": ("poisson", functools.partial(models.glm, OWN)),
    "weighted": ("logistic", functools.partial(models.logistic, class_weight={0: 1, 1: 3})),
    "separated": ("separated", models.logistic),
    "groups": ("logistic", lambda l2: models.logistic(penalty=penalties.group(l2, [0, 0, 1, 1]))),
    "bounds": ("poisson", functools.partial(models.poisson, penalty=penalties.bounds(0, 0.5))),
    "form": ("logistic", functools.partial(models.logistic, penalty=SMOOTH)),
}
RIDGE, LASSO, NONE = {"l2": [0.5, 20.0]}, {"l1": [2.0, 9.0]}, {"l2": [0.0]}
KINDS = "dense", "table", "factors", "sparse"

# The route that must take the fits, the model, the grid, the design, and the number of rows.
CASES = [
    *(("gram", "linear", RIDGE, kind, TALL if kind == "dense" else N) for kind in KINDS),
    *(("gram", "linear", LASSO, kind, N) for kind in ("dense", "table")),
    *(("lockstep", "logistic", RIDGE, kind, TALL if kind == "dense" else N) for kind in KINDS),
    *(("lockstep", "poisson", LASSO, kind, N) for kind in ("dense", "factors", "sparse")),
    *(("lockstep", name, RIDGE, "dense", N) for name in ("softmax", "ordinal", "cox", "own")),
    *(("lockstep", name, RIDGE, "dense", N) for name in ("tweedie", "weighted", "probit")),
    *(("lockstep", name, RIDGE, "dense", N) for name in ("groups", "bounds", "form")),
    ("lockstep", "logistic", NONE, "table", N),
    *(("leave_one_out", "linear", RIDGE, kind, N) for kind in ("dense", "table", "sparse")),
    *(("solve_ridge", "logistic", RIDGE, kind, N) for kind in ("dense", "table")),
    ("solve_ridge", "cox", RIDGE, "dense", N),
    *(("solve_ridge", name, RIDGE, "long and sparse", N) for name in ("linear", "logistic")),
    *(("solve_qr", name, NONE, "collinear", N) for name in ("linear", "softmax")),
    *(("solve_qr", name, RIDGE, "wide", N) for name in ("linear", "logistic")),
    ("solve_qr", "separated", NONE, "dense", N),
    ("solve_qr", "linear", NONE, "many levels", TALL),
    ("solve_ridge", "negative binomial", RIDGE, "dense", N),
    *(("solve_nonsmooth", "linear", LASSO, kind, N) for kind in ("wide", "table", "sparse")),
    *(("solve_nonsmooth", name, LASSO, "dense", N) for name in ("softmax", "cox")),
    ("solve_nonsmooth", "groups", RIDGE, "dense", N),
    *(("interior_point", "quantile", RIDGE, kind, N) for kind in ("dense", "table")),
    ("interior_point", "quantile", LASSO, "sparse", N),
]


def data(family, n):
    x, y = simulate({"survival": "poisson", "separated": "logistic"}.get(family, family), n=n)
    if family == "survival":
        return x, (np.random.default_rng(0).exponential(1 / (1 + y)).round(2), np.arange(n) % 4 > 0)
    return x, x[:, 0] > np.median(x[:, 0]) if family == "separated" else y


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
@pytest.mark.parametrize(("route", "name", "grid", "design", "n"), CASES, ids=str)
def test_the_hosts_result_with_no_row_fetched(
    route, name, grid, design, n, accelerator, monkeypatch
):
    (family, make), taken = MODELS[name], set()
    x, y = data(family, n)
    x, weight = DESIGNS[design](x), (np.arange(n) % 5).astype(float)
    folds = jm.leave_one_out(n) if route == "leave_one_out" else np.arange(n) % 3
    if route.startswith("solve"):
        monkeypatch.setattr(routes, "shared_route", lambda problems: None)

    def noting(function, place):
        def noted(*args):
            taken.update([args[place].__name__, args[place].__module__.rpartition(".")[2]])
            return function(*args)

        return noted

    def run():
        cv = jm.cross_validate(make, x, y, folds, grid=grid, weight=weight, keep="fits")
        return cv.status, cv.scores["loss"], cv.fits.params.coef

    expected, fetched = run(), accelerator()
    monkeypatch.setattr(routes, "_shared", noting(routes._shared, 0))
    monkeypatch.setattr(routes, "_replaced", noting(routes._replaced, 1))
    status, loss, coef = run()
    assert route in taken
    assert (status == expected[0]).all()
    assert usable(status).all() == (name != "separated")
    assert_allclose(loss, expected[1], 1e-6)
    if name != "separated":
        assert_allclose(coef, expected[2], 1e-4, 1e-6)
    # Leave-one-out has a fit for each row, and a wide ridge a direction.
    if route != "leave_one_out" and (route, design) != ("solve_qr", "wide"):
        assert fetched
        assert [shape for shape in fetched if n in shape] == []
