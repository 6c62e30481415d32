"""A small network on the digits data, over folds, learning rates and seeds.

Each contender returns the mean held-out accuracy for each learning rate.
"""

import functools
import itertools
import warnings

import numpy as np

SEEDS, EPOCHS, BATCH, WIDTHS = 3, 30, 64, (64, 64, 10)


def _init(key, widths=WIDTHS):
    import jax
    import jax.numpy as jnp

    shapes, draw = list(itertools.pairwise(widths)), jax.nn.initializers.glorot_uniform()
    keys = jax.random.split(key, len(shapes))
    return [(draw(k, shape), jnp.zeros(shape[1])) for k, shape in zip(keys, shapes, strict=True)]


def _apply(layers, x):
    import jax

    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def jaxml(task, seeds=SEEDS, **options):
    import jax
    import optax

    import jaxml as jm

    def network(learning_rate):
        solver = jm.solvers.descent(optax.adam(learning_rate), epochs=EPOCHS, batch_size=BATCH)
        return jm.models.custom(_init, _apply, jm.losses.cross_entropy, solver=solver)

    options |= {"metrics": [jm.metrics.accuracy], "seeds": seeds, "key": jax.random.key(0)}
    grid = {"learning_rate": task.grid}
    return jm.cross_validate(network, task.x, task.y, task.folds, grid=grid, **options).mean[
        "accuracy"
    ]


def _sklearn_fit(task, rate, pair, seed):
    from sklearn.neural_network import MLPClassifier

    warnings.simplefilter("ignore")
    model = MLPClassifier(WIDTHS[1:-1], alpha=0, batch_size=BATCH, learning_rate_init=rate)
    model.set_params(max_iter=EPOCHS, n_iter_no_change=EPOCHS, random_state=seed)
    return model.fit(task.x[pair[0]], task.y[pair[0]]).score(task.x[pair[1]], task.y[pair[1]])


def sklearn(task, _):
    from joblib import Parallel, delayed

    fits = itertools.product(task.grid, task.pairs(), range(SEEDS))
    scores = Parallel(-1)(delayed(_sklearn_fit)(task, *fit) for fit in fits)
    return np.reshape(scores, (len(task.grid), -1)).mean(axis=1)


def large_network(rows=8192, epochs=10, batch=128, widths=(784, 768, 512, 10)):
    """One network of a million parameters: by jaxml, and by a jitted loop. Each gives its loss."""
    import jax
    import optax

    import jaxml as jm

    rng, optimizer, key = np.random.default_rng(0), optax.adam(1e-4), jax.random.key(0)
    x = rng.normal(size=(rows, widths[0])).astype("float32")
    y, init = x[:, : widths[-1]].argmax(axis=1), functools.partial(_init, widths=widths)

    def by_jaxml(epochs=epochs, **options):
        solver = jm.solvers.descent(optimizer, epochs=epochs, batch_size=batch)
        model = jm.models.custom(init, _apply, jm.losses.cross_entropy, solver=solver)
        if options:
            return jm.cross_validate(model, x, y, 2, key=key, **options).mean["loss"]
        return jm.fit(model, x, y, key=key).history[-1]

    @functools.partial(jax.jit, donate_argnums=0)
    def epoch(carry, x, y, key):
        def cost(params, rows):
            logits = _apply(params, x[rows])
            return optax.softmax_cross_entropy_with_integer_labels(logits, y[rows]).mean()

        def step(carry, rows):
            value, slope = jax.value_and_grad(cost)(carry[0], rows)
            change, state = optimizer.update(slope, carry[1])
            return (optax.apply_updates(carry[0], change), state), value

        return jax.lax.scan(step, carry, jax.random.permutation(key, rows).reshape(-1, batch))

    def by_hand():
        params, data = init(key), jax.device_put((x, y))
        carry = params, optimizer.init(params)
        for epoch_key in jax.random.split(key, epochs):
            carry, values = epoch(carry, *data, epoch_key)
        return float(values.mean())

    return by_jaxml, by_hand


@functools.cache
def _plain_program():
    import jax
    import jax.numpy as jnp
    import optax

    def fit(x, y, rate, train, test, key):
        optimizer, (init_key, key) = optax.adam(rate), jax.random.split(key)

        def cost(params, rows):
            logits = _apply(params, x[rows])
            return optax.softmax_cross_entropy_with_integer_labels(logits, y[rows]).mean()

        def step(carry, rows):
            change, state = optimizer.update(jax.grad(cost)(carry[0], rows), carry[1])
            return (optax.apply_updates(carry[0], change), state), None

        def epoch(carry, key):
            rows = jax.random.permutation(key, train)[: len(train) // BATCH * BATCH]
            return jax.lax.scan(step, carry, rows.reshape(-1, BATCH))

        params = _init(init_key)
        first = params, optimizer.init(params)
        (params, _), _ = jax.lax.scan(epoch, first, jax.random.split(key, EPOCHS))
        return jnp.mean(_apply(params, x[test]).argmax(axis=1) == y[test])

    over_seeds = jax.vmap(fit, (None, None, None, None, None, 0))
    over_folds = jax.vmap(over_seeds, (None, None, None, 0, 0, None))
    return jax.jit(jax.vmap(over_folds, (None, None, 0, None, None, None)))


def plain_vmap(task, _):
    """What a JAX user would write. It trims the folds to one size."""
    import jax

    sides = zip(*task.pairs(), strict=True)
    train, test = (np.stack([rows[: min(map(len, side))] for rows in side]) for side in sides)
    keys = jax.random.split(jax.random.key(0), SEEDS)
    return np.asarray(_plain_program()(task.x, task.y, task.grid, train, test, keys)).mean((1, 2))
