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
from sklearn.linear_model import LogisticRegression

import jaxml as jm
from jaxml import families, models, penalties
from jaxml._core.status import usable
from jaxml._math.arrays import beside_device
from jaxml._programs import cache, jaxprs, products
from jaxml._runtime import placement
from jaxml.solvers import _quasi_newton as quasi_newton
from jaxml.solvers._glm import routes, warm_start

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


CLUSTERS = {"clusters": np.arange(N) % 17}


@pytest.mark.parametrize(
    ("name", "design", "options"),
    [
        ("linear", "dense", {}),
        ("linear", "many levels", {"robust": "HC1"}),
        ("logistic", "table", {"robust": "HC3"}),
        ("poisson", "sparse", CLUSTERS),
        ("softmax", "dense", {"information": "expected"}),
        ("ordinal", "dense", {"robust": True}),
        ("cox", "dense", CLUSTERS),
        ("quantile", "dense", {}),
        ("negative binomial", "factors", {}),
        ("own", "dense", {"scale": 1}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_errors_and_predictions_are_the_hosts(name, design, options, accelerator):
    family, make = MODELS[name]
    x, y = data(family, N)
    x = DESIGNS[design](x)
    fit = jm.fit(make(l2=1.0 if design == "many levels" else 0.0), x, y)

    def run():
        errors = jm.laplace(fit, x, y, **options)
        return errors.se.coef, errors.log_likelihood, jm.predict(fit, x)

    expected, fetched = run(), accelerator()
    for result, value in zip(run(), expected, strict=True):
        assert_allclose(result, value, 1e-7)
    assert [shape for shape in fetched if N in shape and np.prod(shape) > 2 * N] == []


def test_a_large_state_stays_on_the_device(accelerator, monkeypatch):
    x, y = simulate("softmax", n=3 * N, d=150)

    def run():
        cv = jm.cross_validate(models.softmax, x, y, np.arange(len(y)) % 3, grid=RIDGE, keep="fits")
        return cv.fits.params.coef

    expected, fetched = run(), accelerator()
    monkeypatch.setattr(quasi_newton, "_LARGE", 2 * 3 * 3 * 151)
    monkeypatch.setattr(routes, "solve_rejected", lambda *_: pytest.fail("rejected"))
    assert_allclose(run(), expected, 1e-4, 1e-6)
    # The first gradients and the last coefficients come to the host, and nothing between.
    assert sum(np.prod(shape) == quasi_newton._LARGE for shape in fetched) == 2


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("kind", ["plain", "rare events", "rare column", "nearly separated"])
def test_a_sample_starts_the_folds_only_if_it_stands_for_the_rows(
    kind, on_device, accelerator, monkeypatch
):
    n, sizes, along_path = 45_000, [], warm_start._along_path
    x, y = simulate("logistic", n=n)
    noise = np.random.default_rng(0).logistic(size=n)
    if kind == "rare column":
        x[:, 3] = np.arange(n) == 7
    else:
        y = {"plain": y, "rare events": noise > 5}.get(kind, x[:, 0] + noise / 2000 > 0.1)

    def noted(shared, typical, rows, spectrum):
        sizes.append(len(rows.weight))
        return along_path(shared, typical, rows, spectrum)

    monkeypatch.setattr(warm_start, "_along_path", noted)
    if on_device:
        accelerator()
    cv = jm.cross_validate(models.logistic(0.1), x, y, np.arange(n) % 4, keep="fits")
    assert sizes == {"plain": [10_000], "nearly separated": [10_000, n]}.get(kind, [n])
    train = np.arange(n) % 4 != 3
    scale = np.where(x[train].std(axis=0) > 0, x[train].std(axis=0), 1)
    expected = LogisticRegression(C=10, tol=1e-12, solver="newton-cholesky")
    expected.fit(x[train] / scale, y[train])
    assert_allclose(cv.fits[3].params.coef * scale, expected.coef_[0], 1e-5, 1e-6)


def test_the_programs_are_few_and_small_and_their_sums_short(monkeypatch):
    x, y = simulate("logistic", n=50_021)
    programs, entry = [], cache._entry

    def noted(function, arrays, *options):
        programs.append((made := entry(function, arrays, *options)).function.trace(arrays).jaxpr)
        return made

    def run(x):
        return jm.cross_validate(models.logistic, x, y, np.arange(len(y)) % 5, grid=RIDGE)

    expected = run(x).mean["loss"]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(placement, "_WORTH_A_DEVICE", 1e6)
    monkeypatch.setattr(cache, "_entry", noted)
    assert_allclose(run(jnp.float32(x)).mean["loss"], expected, 1e-5)
    equations = [eqn for program in programs for eqn in jaxprs.equations(program)]
    assert 3 < len(programs) < 10
    assert len(equations) < 600
    assert max(map(products.summed_length, equations)) <= products.LONGEST_SUM
    programs.clear()
    run(jnp.float32(x[::-1]))
    assert not programs


def test_small_work_leaves_an_accelerator_for_the_host(monkeypatch, compilations):
    x, y = simulate("logistic", n=N + 2)
    x = jax.device_put(np.float32(x))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    cv = jm.cross_validate(models.logistic, x, y, np.arange(len(y)) % 5, grid=RIDGE)
    assert isinstance(cv.mean["loss"], jax.Array)
    assert compilations == ["jit(_all_finite)"]


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("rows", [3 * 4096, 3 * 5000, 3 * TALL])
@pytest.mark.parametrize(
    "formula", ["n,n->", "fn,np->fp", "np,nq->pq", "bfn,nbp->bfp", "nfb,pbn->fp", "np,p->n"]
)
def test_a_long_product_in_blocks_is_the_same_product(formula, rows, shards):
    rng, sizes = np.random.default_rng(0), {"n": rows, "f": 2, "p": 3, "q": 4, "b": 5}
    shapes = ([sizes[axis] for axis in axes] for axes in formula.split("->")[0].split(","))
    pair = [rng.integers(-9, 9, shape).astype("f4") for shape in shapes]
    blocked = products.with_short_sums(functools.partial(jnp.einsum, formula), shards)
    lengths = map(products.summed_length, jaxprs.equations(jax.make_jaxpr(blocked)(*pair)))
    assert max(lengths) <= products.LONGEST_SUM
    assert (jax.jit(blocked)(*pair) == np.einsum(formula, *pair)).all()
