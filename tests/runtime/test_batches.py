"""A batch of results gives what each member would, with the batch's axes first, or is refused."""

import dataclasses
import functools
import inspect
import math
import re

import jax
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal

import jaxml as jm
from jaxml import conjugate, models, priors
from jaxml._runtime.vmapped import Batchable

# Batches, parameters, candidates, folds, classes and new rows all number 3, so that mistaking one
# axis for another raises no error.
RNG = np.random.default_rng(0)
Y = RNG.normal(size=12)
XS = RNG.normal(size=(9, 12, 2)) + Y[:, None]
FOLDS, GRID, KEY = np.arange(12) % 3, {"l2": [0.1, 3.0, 30.0]}, jax.random.key(0)
# What to pass for a method's required parameter, by its name.
ARGUMENTS = {
    "x": XS[0, :3],
    "y": np.array([0, 1, 1]),
    "key": KEY,
    "draws": 3,
    "metric": "loss",
    "function": lambda params: params.coef**2,
    "fold": 1,
    "values": Y,
    "flags": Y > 0,
    "counted": Y > 0,
}


def errors(x):
    return jm.laplace(jm.fit(models.linear(), x, Y), x, Y)


def validated(x, grid=GRID, **options):
    return jm.cross_validate(models.linear, x, Y, FOLDS, grid=grid, **options)


MAKERS = {
    "fit": lambda x: jm.fit(models.linear(1.0), x, Y),
    "laplace": errors,
    "laplace of targets": lambda x: jm.laplace(
        jm.fit(models.linear(), x, XS[0] ** 2), x, XS[0] ** 2
    ),
    "wald": lambda x: errors(x).wald(),
    "delta": lambda x: errors(x).delta(ARGUMENTS["function"]),
    "anova": lambda x: errors(x).anova(),
    "influence": lambda x: errors(x).influence(x, Y),
    "conformal": lambda x: jm.conformal(models.linear(), x, Y, FOLDS, level=0.8),
    "loo": lambda x: jm.loo(jm.fit(models.logistic(1.0), x, Y > 0), x, Y > 0),
    "prediction": lambda x: errors(x).predict(x[:3]),
    "bayesian linear": lambda x: jm.bayesian_linear(x, Y),
    "cv": lambda x: validated(x, keep=("train", "predictions")),
    "fits": lambda x: validated(x, keep="fits").fits,
    "folds": lambda x: jm.Folds(np.argsort(x[:, 0])[None] % 3, 3),
    "comparison": lambda x: jm.compare(validated(x), validated(x**2)),
    "path": lambda x: jm.coefficient_path(models.linear, x, Y, grid=GRID),
    "bias and variance": lambda x: jm.BiasVariance(x.reshape(-1, 3)[:3], x[:3, 0], 1),
    "beta": lambda x: conjugate.beta(*np.exp(x[0])),
    "dirichlet": lambda x: conjugate.dirichlet(1 + np.exp(x[:3, 0])),
    "gamma": lambda x: conjugate.gamma(*np.exp(x[0])),
    "normal": lambda x: conjugate.normal(*np.exp(x[0])),
}


@functools.cache
def members(kind):
    return [MAKERS[kind](x) for x in XS]


def stacked(results, shape):
    """What `jax.vmap` would return, without the cost of compiling it."""
    results = results[: math.prod(shape)]
    return jax.tree.map(lambda *a: np.reshape(a, shape + np.shape(a[0])), *results)


def readers(result):
    """For each public property and method, a function that reads or calls it on a result."""
    for name, attribute in inspect.getmembers_static(type(result)):
        if name.startswith("_") or name in vars(result):
            continue
        if inspect.isfunction(attribute):
            parameters = list(inspect.signature(attribute).parameters.values())[1:]
            required = [
                p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD
            ]
            if not set(required) <= set(ARGUMENTS):
                assert name not in result._batch_aware, f"Add {required} to ARGUMENTS."
                continue
            keywords = {key: ARGUMENTS[key] for key in required}
            yield name, lambda r, name=name, keywords=keywords: getattr(r, name)(**keywords)
        elif not isinstance(attribute, staticmethod):
            yield name, lambda r, name=name: getattr(r, name)


def assert_holds(got, expected, shape, name, rtol=1e-9):
    """`got` has each of `expected` at its index or, if that is one description, is that."""
    if all(each is got for each in expected):
        return
    leaves = jax.tree.leaves(expected[0])
    if not any(hasattr(a, "dtype") for a in leaves + jax.tree.leaves(got)):
        assert all(str(got) == str(each) for each in expected), name
        return
    for index, each in zip(np.ndindex(shape), expected, strict=False):
        member = jax.tree.map(lambda a, index=index: np.asarray(a)[index], got)
        for a, b in zip(jax.tree.leaves(member), jax.tree.leaves(each), strict=True):
            assert np.shape(a) == np.shape(b), name
            if np.asarray(b).dtype.kind == "f":
                assert_allclose(a, b, rtol, rtol, err_msg=name)
            else:
                assert_array_equal(a, b, name)


def follow_advice(error, **names):
    assert "batch" in str(error.value)
    return eval(
        re.search(r"(jax\.tree\.map\(.*\)|\w+\[[\d, ]+\])\.$", str(error.value))[1],
        {"jax": jax} | names,
    )


def test_every_class_of_result_is_tried():
    def subclasses(cls):
        return {each for child in cls.__subclasses__() for each in (child, *subclasses(child))}

    public = [getattr(module, name) for module in (jm, conjugate) for name in module.__all__]
    results = {cls for cls in public if dataclasses.is_dataclass(cls)}
    assert all(issubclass(cls, Batchable) for cls in results)
    tried = {type(members(kind)[0]) for kind in MAKERS} | {jm.Posterior}
    # `jm.sample` cannot be traced, so no batch of its results comes out of `vmap`.
    assert set(filter(dataclasses.is_dataclass, subclasses(Batchable))) - {jm.Draws} == tried


@pytest.mark.parametrize("shape", [(3,), (3, 3)])
@pytest.mark.parametrize("kind", MAKERS)
def test_every_public_member(kind, shape):
    results = members(kind)[: math.prod(shape)]
    batch = stacked(results, shape)
    for name, read in readers(batch):
        try:
            expected = list(map(read, results))
        except ValueError:
            with pytest.raises(ValueError, match="batch"):
                read(batch)
            continue
        if name == "to_frame":
            with pytest.raises(ValueError, match="batch") as error:
                read(batch)
            assert read(follow_advice(error, result=batch)).equals(expected[0])
        elif name == "shape":
            assert read(batch) == shape + expected[0]
        else:
            assert_holds(read(batch), expected, shape, name)


@pytest.mark.parametrize("shape", [(3,), (3, 3)])
def test_functions_of_results(shape):
    def check(function, *results):
        batches = [stacked(each, shape) for each in results]
        assert_holds(function(*batches), list(map(function, *results)), shape, "")

    baseline = jm.cross_validate(models.linear(), XS[0] ** 2, Y, FOLDS)
    cvs, fits = members("cv"), members("fits")
    check(jm.compare, cvs, cvs[::-1])
    check(lambda cv: jm.compare(baseline, cv), cvs)
    check(jm.likelihood_ratio, [errors(x[:, :1]) for x in XS], members("laplace"))
    check(lambda fit: jm.predict(fit, XS[0, :3]), members("fit"))
    check(lambda fits: (jm.predict(fits, XS[0, :3]), fits.params), fits)
    check(lambda prior: prior(0.3), members("beta"))
    with pytest.raises(ValueError, match="batch has shape"):
        jm.compare(stacked(cvs, shape), stacked(cvs, (2,)))


def test_the_advice_of_a_refusal_works(tmp_path):
    x, shape = XS[0], (3, 3)
    fit, cv, fits = (stacked(members(kind), shape) for kind in ("fit", "cv", "fits"))
    cases = [
        ("fit", fit, lambda fit: jm.laplace(fit, x, Y)),
        ("fit", members("fits")[0], lambda fit: jm.laplace(fit, x, Y, weight=FOLDS != 0)),
        ("init", fit, lambda init: jm.fit(models.linear(1.0), x, Y, init=init)),
        ("result", cv, lambda result: jm.save(result, tmp_path / "saved")),
        ("result", members("fits")[0], lambda result: jm.save(result, tmp_path / "saved")),
        ("cv", cv, jm.plot.curve),
        ("fits", fits, lambda fits: fits[0]),
        ("folds", stacked(members("folds"), shape), list),
        (
            "folds",
            stacked(members("folds"), shape),
            lambda f: jm.cross_validate(models.linear(), x, Y, f),
        ),
    ]
    for name, batch, function in cases:
        with pytest.raises(ValueError, match=f"{name} is a batch") as error:
            function(batch)
        function(follow_advice(error, **{name: batch}))
    pyplot.close("all")


def test_a_member_that_raises_is_named():
    cv = stacked(members("cv"), (3,))
    cv.scores["loss"][1] = np.nan
    with pytest.raises(ValueError, match=r"member \[1\] of the batch: No candidate wins"):
        cv.best_by("loss")


def test_a_grid_keeps_its_own_values():
    grid = {"l2": [(0.0, 9.0), (9.0, 0.0)], "intercept": [True]}
    results = [validated(x, grid) for x in XS[:3]]
    assert list(stacked(results, (3,)).best["l2"]) == [cv.best["l2"] for cv in results]


def test_a_traced_batch():
    read = lambda errors: (errors.se, errors.cov, errors.r_squared)  # noqa: E731
    got = jax.jit(read)(stacked(members("laplace"), (3, 3)))
    assert_holds(got, list(map(read, members("laplace"))), (3, 3), "", 1e-4)


def test_tuned_fits_with_a_grid_each():
    def fit(l2):
        return jm.fit(jm.tune(models.linear, FOLDS, grid={"l2": l2}), XS[0], Y)

    grids = np.array([[1.0, 50, 900], [900, 2, 50], [900, 50, 3]])
    batch, fits = jax.jit(jax.vmap(fit))(grids), list(map(fit, grids))
    for read in (lambda f: (f.hyper, f.params, f.cv.best, f.cv.se), lambda f: jm.predict(f, XS[1])):
        assert_holds(read(batch), list(map(read, fits)), (3,), "", 1e-4)
    assert isinstance(batch.hyper["l2"], jax.Array)
    member = jax.tree.map(lambda a: a[1], batch)
    assert_allclose(jm.laplace(member, XS[0], Y).cov, jm.laplace(fits[1], XS[0], Y).cov, 1e-3, 1e-6)


def test_tuned_fits_of_several_structures():
    tuned = jm.tune(models.linear, FOLDS, grid={"intercept": [True, False]})
    fits = jm.cross_validate(tuned, XS[0], Y, np.arange(12) // 4, keep="fits").fits
    (kept,) = fits.parts
    # A cross-validation keeps them as `jit` or `vmap` would return them.
    batch = stacked([kept.one(0, fold, 0) for fold in range(3)], (3,))
    with pytest.raises(ValueError, match="a batch"):
        _ = batch.params
    assert_array_equal(jax.tree.map(lambda a: a[1], batch).params.coef, fits[1].params.coef)
    assert list(batch.hyper["intercept"]) == [fit.hyper["intercept"] for fit in fits]


def test_posteriors():
    def posterior(x, width):
        return jm.log_posterior(models.linear(1.0), x, Y, scale=priors.half_normal(width))

    arguments = np.float32(XS[:3]), np.float32([1, 2, 3])
    batch, posteriors = jax.vmap(posterior)(*arguments), list(map(posterior, *arguments))
    params = jm.Scaled(members("fit")[0].params, 0.3)
    position = posteriors[0].unconstrain(params)
    for read in (lambda p: p.logdensity(position), lambda p: p.log_likelihood(params)):
        assert_holds(read(batch), list(map(read, posteriors)), (3,), "", 1e-4)
