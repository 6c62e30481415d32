"""Scores by seed and by epoch, and predictions from a batch of fits."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as reference
from sklearn.datasets import load_iris

import jaxml as jm
from jaxml import models, preprocessing, solvers

KEY = jax.random.key(0)
X, CODES = load_iris(return_X_y=True)
Y = load_iris().target_names[CODES]
FOLDS = np.minimum(np.arange(150) % 4, 2)


def network(rate=0.03, width=4, preprocess=None, **options):
    solver = solvers.descent(optax.adam(rate), **{"batch_size": 32} | options)
    return models.mlp(width, solver=solver, preprocess=preprocess)


def run(model, **options):
    return jm.cross_validate(model, X, Y, FOLDS, key=KEY, **options)


def kappa(probabilities, labels):
    return reference.cohen_kappa_score(probabilities.argmax(axis=1), labels)


@pytest.fixture(scope="module")
def cv():
    return run(
        network,
        grid={"epochs": [2, 4], "rate": [0.01, 0.1]},
        seeds=2,
        metrics=["accuracy", kappa],
        keep=("curves", "fits", "train"),
    )


def test_by_seed_holds_each_fits_own_score(cv):
    probabilities = jm.predict(cv.fits, X)
    assert probabilities.shape == (2, 2, 3, 2, 150, 3)
    for index in np.ndindex(cv.fits.shape):
        held = index[2] == FOLDS
        expected = reference.log_loss(CODES[held], probabilities[index][held])
        assert_allclose(cv.by_seed["loss"][index], expected)
    assert_allclose(cv.by_seed["kappa"].mean(axis=-1), cv.scores["kappa"])


def test_a_curve_passes_through_the_scores_of_shorter_fits(cv):
    plain = run(network, grid={"epochs": [4], "rate": [0.01, 0.1]}, seeds=2, keep="fits")
    assert plain.curves is None
    assert_allclose(cv.by_seed["loss"][1], plain.by_seed["loss"][0])
    assert_allclose(cv.fits[1].history, plain.fits[0].history)
    assert_allclose(cv.fits[1].objective, plain.fits[0].objective)
    for side in cv, cv.train:
        for name, curves in side.curves.items():
            assert curves.shape == (2, 2, 3, 2, 4)
            assert_allclose(curves[1, ..., [1, 3]], side.by_seed[name])
            assert np.isnan(curves[0, ..., 2:]).all()


@pytest.mark.parametrize(
    ("options", "epochs"),
    [
        ({"steps": 11}, 3),
        ({"steps": 3, "batch_size": None}, 3),
        ({"epochs": 9, "holdout": 0.2, "patience": 1, "rate": 1.0}, 9),
        ({"steps": 10, "preprocess": preprocessing.impute()}, 2),
    ],
)
def test_keeping_curves_changes_no_fit(options, epochs):
    kept, plain = (run(network(**options), keep=keep) for keep in (("curves", "fits"), "fits"))
    assert kept.curves["loss"].shape == (3, 1, epochs)
    assert_allclose(kept.curves["loss"][..., -1], plain.by_seed["loss"])
    assert_array_equal(kept.fits.steps, plain.fits.steps)
    assert_allclose(kept.fits.history, plain.fits.history)


def test_a_curve_shows_the_epochs_before_a_fit_diverged():
    def line(rate):
        return models.linear(solver=solvers.descent(optax.sgd(rate), epochs=30))

    with pytest.warns(jm.FitWarning, match="diverged"):
        cv = jm.cross_validate(
            line, np.float32(X), CODES, FOLDS, grid={"rate": [0.1, 99]}, keep="curves"
        )
    assert np.isfinite(cv.curves["loss"][0]).all() and np.isnan(cv.by_seed["loss"][1]).all()
    assert (
        np.isfinite(cv.curves["loss"][1, ..., 0]).all()
        and np.isnan(cv.curves["loss"][1, ..., -1]).all()
    )


def test_curves_have_derivatives():
    def curve(rate):
        model = models.linear(solver=solvers.descent(optax.sgd(rate), epochs=3))
        return jm.cross_validate(model, X, CODES, FOLDS, keep="curves").curves["loss"].mean((0, 1))

    assert_allclose(jax.jacobian(curve)(0.1), (curve(0.10001) - curve(0.09999)) / 2e-5, 1e-3)


def test_curves_need_epochs():
    with pytest.raises(ValueError, match="not trained in epochs"):
        run(models.softmax(1.0), keep="curves")


def test_part_of_the_fits_is_a_batch(cv):
    fits = cv.fits
    assert (fits[1].shape, fits[:, 0, 1:].shape, len(fits[0, 0])) == ((2, 3, 2), (2, 2, 2), 3)
    assert_array_equal(
        fits[..., -1, :, :][1, ::-1].params[0].weight, fits.params[0].weight[1, -1, ::-1]
    )
    labels = jm.classify(fits[1, 1, 2], X)
    assert_array_equal(labels, [jm.classify(fits[1, 1, 2, seed], X) for seed in range(2)])
    with pytest.raises(ValueError, match="batch of fits"):
        jm.fit(network(epochs=1), X, Y, init=fits[0], key=KEY)


def test_fits_of_different_shapes_predict_together():
    fits = run(network, grid={"width": [2, 3], "epochs": [1]}, keep="fits").fits
    assert fits[1].params[0].weight.shape == (1, 3, 4, 3)
    assert_array_equal(jm.predict(fits, X)[1, 0, 2], jm.predict(fits[1, 0, 2], X))


def test_the_fits_of_vmap_predict_together():
    fits = jax.vmap(lambda l2: jm.fit(models.linear(l2), X, CODES))(np.array([1.0, 99.0]))
    expected = [jm.predict(jm.fit(models.linear(l2), X, CODES), X) for l2 in (1.0, 99.0)]
    assert_allclose(jm.predict(fits, X), expected, atol=1e-4)
