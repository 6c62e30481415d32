"""Semi-supervised losses, batch-level losses and self-supervised encoders."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml as jm
from jaxml import losses, models, solvers

KEY, N = jax.random.key(0), 60
FOLDS = np.arange(N) % 3
ADAM = solvers.descent(optax.adam(0.05), steps=200, batch_size=16)


def init(key):
    return jax.random.normal(key, (4, 2)) / 2


def encode(w, row):
    return row @ w


def drown_the_last_two(row, key):
    return row + jnp.array([0.0, 0.0, 3.0, 3.0]) * jax.random.normal(key, (4,))


@pytest.mark.parametrize("unlabelled_loss", [losses.entropy, losses.pseudo_label])
def test_unlabelled_rows_turn_the_boundary_into_the_gap(unlabelled_loss):
    y, labelled = np.arange(N) % 2, np.arange(N) < 2
    x = np.random.default_rng(0).normal(size=(N, 2)) * [0.1, 0.8] + np.c_[2 * y - 1, 0 * y]
    x[:2] = [[-1, -1.2], [1, 1.2]]
    model = models.custom(
        lambda key: jnp.zeros(2),
        encode,
        losses.binary_cross_entropy,
        unlabelled_loss=unlabelled_loss,
        log_prior=jm.priors.normal(0, 10),
        solver=solvers.descent(optax.adam(0.1), steps=300),
    )
    accuracies = [
        np.mean(jm.classify(jm.fit(model, x, y * labelled, weight=w, labelled=labelled), x) == y)
        for w in (labelled, np.ones(N))
    ]
    assert accuracies[0] < 0.9 < 0.98 < accuracies[1]


def test_a_batch_never_mixes_training_rows_with_held_out_ones():
    def loss(outputs, y, mask):
        # Each fold is a bit of y, so this is the set of folds that the batch holds, with padding.
        return outputs * jnp.bitwise_or.reduce(y) + 0 * mask

    solver = solvers.descent(optax.sgd(1.0), epochs=2, batch_size=16)
    model = models.coupled(lambda key: 0.0, lambda w, row: w, loss, solver=solver)
    cv = jm.cross_validate(
        model, np.ones(N), 2**FOLDS, FOLDS, key=KEY, keep=("fits", "predictions")
    )
    assert_allclose(cv.fits.params, -6 * np.array([6, 5, 3]))
    assert_allclose(cv.scores["loss"], cv.fits.params * [1, 2, 4])
    assert_allclose(cv.predictions, cv.fits.params[FOLDS])


def centred(outputs, y, mask):
    return ((outputs - y) - jnp.mean(outputs - y, where=mask)) ** 2


def test_a_coupled_fit_equals_its_closed_form():
    x, y = np.random.default_rng(0).normal(size=(2, N))
    model = models.coupled(lambda key: 0.0, jnp.multiply, centred)
    fit = jm.fit(model, x, y, weight=FOLDS > 0)
    assert_allclose(fit.params, np.polyfit(x[FOLDS > 0], y[FOLDS > 0], 1)[0], 1e-6)


def test_a_coupled_fit_reaches_the_kink_of_a_laplace_prior():
    x, y = np.random.default_rng(0).normal(size=(2, N))
    model = models.coupled(
        lambda key: 1.0, jnp.multiply, centred, log_prior=jm.priors.laplace(0, 0.01)
    )
    fit = jm.fit(model, x, y)
    assert (fit.status, fit.params) == (jm.Status.CONVERGED, 0)


def test_every_step_draws_afresh():
    solver = solvers.descent(optax.sgd(0.0), steps=20)
    model = models.coupled(
        lambda key: 1.0,
        lambda w, row, key: w if key is None else w * jax.random.uniform(key),
        lambda outputs, y, mask: (outputs - outputs.mean()) ** 2,
        solver=solver,
        stochastic=True,
    )
    history = jm.fit(model, np.ones(N), key=KEY).history
    assert len(set(history)) == 20
    assert_allclose(history.mean(), 1 / 12, 0.15)


def test_contrastive_learning_keeps_what_the_views_share(compilations):
    def run(x, temperatures):
        def make(temperature):
            options = {"solver": ADAM, "temperature": temperature}
            return models.contrastive(init, encode, drown_the_last_two, **options)

        grid = {"temperature": temperatures}
        return jm.cross_validate(make, x, None, FOLDS, grid=grid, key=KEY, keep="fits")

    x = np.random.default_rng(0).normal(size=(N, 4))
    cv = run(x, [0.2, 5.0])
    assert cv.best == {"temperature": 0.2}
    fit = pickle.loads(pickle.dumps(cv.fits[0, 0]))
    assert np.abs(fit.params[2:]).max() < 0.1 * np.abs(fit.params[:2]).max()
    compilations.clear()
    spoilt = run(np.where(FOLDS[:, None] == 0, 100 * x, x), [0.2, 1.0])
    assert not compilations
    assert_array_equal(spoilt.fits[0, 0].params, fit.params)
    assert_allclose(jm.predict(fit, x), x @ fit.params)


def test_masked_reconstruction_learns_which_columns_agree():
    def run(rates):
        def make(rate):
            return models.masked_autoencoder(
                lambda key: jnp.zeros((4, 4)), encode, lambda w, code: code, solver=ADAM, rate=rate
            )

        return jm.cross_validate(make, x, None, FOLDS, grid={"rate": rates}, key=KEY, keep="fits")

    x = np.random.default_rng(0).normal(size=(N, 2)).repeat(2, axis=1)
    cv = run([0.25, 0.5])
    # The visible twin arrives divided by 1 - rate, and no column ever sees itself.
    for fits, rate in zip(cv.fits.params, [0.25, 0.5], strict=True):
        assert_allclose(fits.mean(axis=0), (1 - rate) * np.eye(4)[[1, 0, 3, 2]], atol=0.12)
    with pytest.raises(ValueError, match="changes the loss"):
        cv.best  # noqa: B018


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: models.coupled(init, encode, lambda o, y, mask: o.sum()), "one value for each"),
        (lambda: models.contrastive(init, encode, encode, solver=solvers.lbfgs()), "descent"),
        (lambda: models.contrastive(init, encode, None, solver=ADAM), "augment must be a function"),
        (lambda: models.masked_autoencoder(init, encode, encode, solver=ADAM, rate=1), "rate must"),
        (
            lambda: models.masked_autoencoder(init, encode, lambda w, code: code, solver=ADAM),
            "decode's result has shape",
        ),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        jm.fit(make(), np.ones((N, 4)), key=KEY)
