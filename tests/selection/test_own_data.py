"""Each candidate has its own data, and each result its own values and classes."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from datasets import FOLDS, N, simulate
from numpy.testing import assert_allclose, assert_array_equal

import jaxml as jm
from jaxml import families, metrics, models
from jaxml._core.contracts import Model
from jaxml._runtime.trees import frozen, static
from jaxml.fitting import _training
from jaxml.models._groups import Candidate, bind

KEY = jax.random.key(0)
X, Y = simulate("linear")
COUNTS = np.random.default_rng(0).binomial(9, 1 / (1 + np.exp(-Y)))


def binomial(trials, l2=1.0):
    return models.glm(families.binomial(trials), l2)


@frozen
class Reweighted(Model):
    power: float = static()

    def bind(self, inputs, init=None):
        bound, data, predictor = models.linear(1.0).bind(inputs, init)
        return bound, data.weighted(data.weight * (1.0 + FOLDS + COUNTS) ** self.power), predictor


def test_a_grid_over_trials_equals_its_candidates_alone():
    grid, own = {"trials": [30.0, 9.0]}, {"failures": lambda p, y: y[:, 1].mean()}
    together = jm.cross_validate(binomial, X, COUNTS, FOLDS, grid=grid, metrics=own)
    alone = [jm.cross_validate(binomial(t), X, COUNTS, FOLDS, metrics=own) for t in grid["trials"]]
    nested = jm.cross_validate(jm.tune(binomial, FOLDS, grid=grid), X, COUNTS, FOLDS, metrics=own)
    for name in together.scores:
        assert_allclose(together.scores[name], [cv.scores[name] for cv in alone], 1e-6)
    assert_allclose(nested.scores["failures"], alone[together.winner()].scores["failures"])
    path = jm.coefficient_path(binomial, X, COUNTS, grid=grid)
    assert_allclose(path.coef[1], jm.fit(binomial(9.0), X, COUNTS).params.coef, 1e-6)


def test_candidates_with_their_own_weights():
    grid = {"power": [2.0, -1.0]}
    cv = jm.cross_validate(Reweighted, X, Y, FOLDS, grid=grid)
    weights = [(1.0 + FOLDS + COUNTS) ** power for power in grid["power"]]
    alone = [jm.cross_validate(models.linear(1.0), X, Y, FOLDS, weight=w) for w in weights]
    assert_allclose(cv.mean["loss"], [each.mean["loss"] for each in alone])
    assert_allclose(cv.se["loss"], [each.se["loss"] for each in alone])
    fit = jm.fit(jm.tune(Reweighted, FOLDS, grid=grid), X, Y)
    expected = jm.fit(models.linear(1.0), X, Y, weight=weights[cv.winner()])
    assert_allclose(fit.params.coef, expected.params.coef)


@pytest.mark.parametrize("transform", [lambda f: f, jax.make_jaxpr, jax.jacfwd])
def test_penalties_share_a_batch_even_if_the_data_are_traced(transform):
    def sizes(make, y, **grid):
        candidates = [
            Candidate(make, dict(zip(grid, p, strict=True)))
            for p in zip(*grid.values(), strict=True)
        ]
        with _training.reading(X, y, offset=y * 0.0) as inputs:
            return [len(group.members) for group in bind(candidates, inputs)]

    def check(y, l2, trials):
        l2, (few, many) = list(l2), trials
        assert sizes(models.poisson, y.astype(int)[:, None], l2=l2) == [4]
        assert sizes(lambda l2: binomial(few * 2, l2), y, l2=l2) == [4]
        assert sizes(binomial, y, l2=l2, trials=[few, many, few, few]) == [3, 1]
        assert sizes(binomial, y, l2=l2, trials=[9.0, 9.0, 11.0, 11.0]) == [2, 2]
        return y

    transform(check)(1.0 * COUNTS, np.arange(4.0), np.array([9.0, 30.0]))


def test_results_ignore_later_changes_to_their_arguments():
    penalties, folds, truth = np.ones((2, 4)), jm.kfold(None, N, 4), np.zeros(())
    cv = jm.cross_validate(models.linear, X, Y, folds, grid={"l2": penalties})
    ids, listed = FOLDS.copy(), [[1.0] * 4, [500.0] * 4]
    tuned = jm.tune(models.linear, ids, grid={"l2": listed})
    result = jm.bias_variance(jnp.mean, Y, truth, key=KEY, repeats=20)
    penalties[:], folds.ids[:], ids[:], truth[()], listed[0][0] = 7, 0, 0, 7, 7.0
    assert_array_equal(cv.best["l2"], 1)
    assert_array_equal(cv.folds.ids, jm.kfold(None, N, 4).ids)
    assert jm.fit(tuned, X, Y).hyper == {"l2": [1.0] * 4}
    assert result.truth == 0


def test_a_bootstrap_of_a_tuned_model_reads_its_metric_afresh():
    def error(prediction, y, weight):
        return sign * jnp.average((prediction - y) ** 2, weights=weight)

    tuned = jm.tune(
        models.linear, FOLDS % 2, grid={"l2": [1, 1e9]}, metric=error, higher_is_better=False
    )
    spreads = []
    for sign in 1, -1:  # noqa: B007
        result = jm.bias_variance(tuned, (X, Y), at=X[:5], key=KEY, repeats=2)
        spreads.append(result.mean.std())
    assert spreads[1] < 1e-3 < spreads[0]


def test_rows_without_weight_get_their_own_predictions():
    weight = 1.0 * (np.arange(N) % 7 > 0)
    cv = jm.cross_validate(
        models.linear(), X, Y, FOLDS, weight=weight, keep=("predictions", "fits")
    )
    assert_allclose(cv.predictions[FOLDS == 0], jm.predict(cv.fits[0], X[FOLDS == 0]))


def test_results_name_the_positive_class_and_are_paired_by_it():
    labels, model = np.where(Y > 0, "up", "down"), models.logistic(1.0)
    macro = functools.partial(metrics.f1, average="macro")
    run = functools.partial(
        jm.cross_validate, model, X, folds=FOLDS, metrics=[metrics.recall, macro]
    )
    cv = run(labels)
    for result in (
        cv,
        jm.compare(cv, run(Y > 0), metric="recall"),
        jm.learning_curve(model, X, labels, FOLDS, key=KEY, sizes=[1.0]).train,
        jm.coefficient_path(models.logistic, X, labels, grid={"l2": [1.0]}),
        jm.bias_variance(model, (X, labels), at=X[:1], key=KEY, repeats=2),
    ):
        assert result.positive_class == "up"
        assert "positive class up" in repr(result)
    reordered = dataclasses.replace(cv, classes=("up", "down"))
    with pytest.raises(ValueError, match="positive class"):
        jm.compare(cv, reordered, metric="recall")
    for metric in "loss", "f1":
        assert jm.compare(cv, reordered, metric=metric).positive_class is None


@pytest.mark.parametrize("family", ["linear", "softmax"])
@pytest.mark.parametrize("factors", [[0.1, 1, 5, 2], [0, 3, 0, 0.5]])
def test_the_lasso_grid_starts_where_the_first_penalised_column_enters(family, factors):
    (x, y), factors = simulate(family), np.array(factors)

    def make(l1):
        return getattr(models, family)(l2=2.0, l1=l1 * factors)

    grid = jm.l1_grid(make, x, y, 2, ratio=0.999)
    coef = jm.coefficient_path(make, x, y, grid={"l1": grid}).coef
    assert not coef[0, factors > 0].any()
    assert coef[1, factors > 0].any()
    assert_allclose(jm.l1_grid(make(1.0), x, y)[0], grid[0])


def test_the_lasso_grid_of_other_penalties():
    factors = np.array([0, 3, 0, 0.5])

    def top(factors):
        return jm.l1_grid(lambda l1: models.linear(l1=l1 * factors), X, Y, 2)[0]

    assert_allclose(jax.jit(top)(factors), top(factors), 1e-3)
    assert_allclose(top(4.0), jm.l1_grid(models.linear(l1=9.0), X, Y)[0] / 4)
    with pytest.raises(ValueError, match="proportional"):
        jm.l1_grid(lambda l1: models.linear(l1=l1 + factors), X, Y)
    with pytest.raises(ValueError, match="above 0 for some column"):
        top(0 * factors)


def test_undefined_samples_are_counted_and_spoil_their_own_entry_only():
    with pytest.warns(jm.FitWarning, match="of 400 samples") as caught:
        result = jm.bootstrap(
            lambda a: (a.mean(), a.std() / a.std()), [0.0, 1.0], key=KEY, repeats=400
        )
    count = np.sum(result.estimates[0] != 0.5)
    assert result.undefined == count
    assert str(caught[0].message).startswith(f"{count} of")
    assert f"{count} of them undefined" in repr(result)
    assert_array_equal(np.isnan([result.se, *result.interval()]), [[False, True]] * 3)


def test_summaries_of_jax_results_compile_nothing(compilations):
    cv = jm.cross_validate(models.linear(), jnp.asarray(X), Y, FOLDS)
    result = jm.bootstrap(jnp.mean, jnp.asarray(Y), key=KEY, repeats=23)
    compilations.clear()
    summaries = cv.mean["loss"], cv.se["loss"], result.mse, *result.interval()
    assert all(isinstance(summary, jax.Array) for summary in summaries)
    assert not compilations
