"""Accuracy on the digits with 50 labels, with and without the other rows.

Run `python -m bench.few_labels`. Each seed draws its own split: 5 labelled images of each digit,
1,247 unlabelled ones and 500 for testing. The settings are the same for every seed.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxml as jm
from jaxml import losses, models, solvers

WIDTH, TESTS = 128, 500


def layers(key, **shapes):
    keys = jax.random.split(key, len(shapes))
    return {
        name: (jax.random.normal(key, shape) * (2 / shape[0]) ** 0.5, jnp.zeros(shape[1]))
        for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }


def dense(layer, row):
    return row @ layer[0] + layer[1]


def network(outputs):
    return functools.partial(layers, a=(64, WIDTH), b=(WIDTH, WIDTH), head=(WIDTH, outputs))


def encode(params, row):
    return jax.nn.relu(dense(params["b"], jax.nn.relu(dense(params["a"], row))))


def head(params, code):
    return dense(params["head"], code)


def augment(row, key):
    """A small random affine warp of the image, and some noise."""
    warp, shift, noise = jax.random.split(key, 3)
    grid = jnp.indices((8, 8)).reshape(2, 64) - 3.5
    matrix = jnp.eye(2) + 0.12 * jax.random.normal(warp, (2, 2))
    places = matrix @ grid + 3.5 + 0.4 * jax.random.normal(shift, (2, 1))
    warped = jax.scipy.ndimage.map_coordinates(row.reshape(8, 8), list(places), order=1)
    return warped + 0.1 * jax.random.normal(noise, (64,))


def split(y, seed):
    order = np.random.default_rng(seed).permutation(len(y))
    train, test = order[TESTS:], order[:TESTS]
    labelled = np.zeros(len(train), bool)
    for digit in range(10):
        labelled[np.flatnonzero(y[train] == digit)[:5]] = True
    return train, test, labelled


def softmax_with(unlabelled_loss):
    return models.custom(
        lambda key: (jnp.zeros((64, 10)), jnp.zeros(10)),
        lambda params, row: dense(params, row - 0.3),
        losses.cross_entropy,
        unlabelled_loss=unlabelled_loss,
        log_prior=lambda params: -0.05 * jnp.sum(params[0] ** 2),
        solver=solvers.descent(optax.adam(0.05), steps=500),
    )


def accuracies(x, y, seed):
    """Each method's accuracy without the unlabelled rows, and with them."""
    train, test, labelled = split(y, seed)
    key = jax.random.key(seed)

    def score(model, weight):
        hidden = np.where(labelled, y[train], None)
        fit = jm.fit(model, x[train], hidden, weight=weight, labelled=labelled)
        return np.mean(jm.classify(fit, x[test]) == y[test])

    # The unlabelled rows together weigh as much as the labelled ones.
    balanced = np.where(labelled, 1, labelled.sum() / (~labelled).sum())
    semi_supervised = {
        "naive Bayes, EM": (models.naive_bayes(shrinkage=0.5), None),
        "linear discriminant, EM": (models.discriminant(shrinkage=0.5), None),
        "quadratic discriminant, EM": (models.discriminant("quadratic", shrinkage=0.5), None),
        "softmax, entropy": (softmax_with(losses.entropy), balanced),
        "softmax, pseudo-labels": (softmax_with(losses.pseudo_label), balanced),
    }
    results = {
        name: (score(model, labelled), score(model, weight))
        for name, (model, weight) in semi_supervised.items()
    }
    adam = solvers.descent(optax.adam(3e-3), epochs=100, batch_size=128)
    encoders = {
        "contrastive": models.contrastive(network(32), encode, augment, project=head, solver=adam),
        "masked": models.masked_autoencoder(network(64), encode, head, solver=adam),
    }

    def probe(features):
        rows = train[labelled]
        fit = jm.fit(models.softmax(0.1, standardize=False), features[rows], y[rows])
        return np.mean(jm.classify(fit, features[test]) == y[test])

    on_pixels = probe(x)
    for name, model in encoders.items():
        codes = jm.predict(jm.fit(model, x[train], key=key), x)
        results[f"probe on {name} pre-training"] = on_pixels, probe(codes)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.few_labels", description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    pixels, digits = load_digits(return_X_y=True)
    seeds = range(parser.parse_args().seeds)
    runs = [accuracies(np.float32(pixels / 16), digits, seed) for seed in seeds]
    print(f"{'accuracy in %, mean (s.d.)':36}{'labels only':>14}{'all rows':>14}{'gain':>14}")
    for name in runs[0]:
        table = 100 * np.array([[*run[name], run[name][1] - run[name][0]] for run in runs])
        cells = (f"{c.mean():.1f} ({c.std(ddof=len(c) > 1):.1f})" for c in table.T)
        print(f"{name:36}" + "".join(f"{cell:>14}" for cell in cells))
