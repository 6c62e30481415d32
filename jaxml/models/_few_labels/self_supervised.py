"""Encoders that learn from the rows alone."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxml import losses
from jaxml._core.contracts import Model, Solver
from jaxml._input.checks import callables, one_of, same_shape
from jaxml._input.domains import FRACTION, POSITIVE
from jaxml._math.arrays import Array
from jaxml._runtime.options import hyperparameter
from jaxml.models._custom.coupled import random_task

_FORMS: dict[str, Any] = {"nt_xent": losses.nt_xent, "info_nce": losses.info_nce}


def contrastive(
    init: Callable[[jax.Array], Any],
    encode: Callable[[Any, Any], jax.Array],
    augment: Callable[[Any, jax.Array], Any],
    *,
    solver: Solver,
    temperature: ArrayLike = 0.2,
    form: str = "nt_xent",
    project: Callable[[Any, jax.Array], jax.Array] | None = None,
    log_prior: Callable[[Any], Any] | None = None,
    preprocess: Any = None,
) -> Model:
    """Learns to tell two random views of a row from the views of the other rows in its batch.

    `jm.predict` gives the encoding of each row as it is. The held-out loss can choose between
    encoders and temperatures, but not between augmentations or batch sizes, which set the task.

    Args:
        init: `init(key)` gives the first parameters.
        encode: `encode(params, x_row)` gives a vector.
        augment: `augment(x_row, key)` gives a random view of a row, after any preprocessing.
        solver: From `solvers.descent`. Its `batch_size` sets the number of negatives.
        temperature: Divides the cosine similarities.
        form: `"nt_xent"`, or `"info_nce"` for the symmetric loss of that name.
        project: `project(params, encoding)` is a head that only the loss sees.
        log_prior: `log_prior(params)` is taken from the weighted sum of the losses.
        preprocess: From `jaxml.preprocessing`, or a list of such steps.

    Examples:
        >>> import jaxml as jm, optax
        >>> model = contrastive(
        ...     lambda key: jax.random.normal(key, (4, 2)),
        ...     lambda w, row: row @ w,
        ...     lambda row, key: row + 0.1 * jax.random.normal(key, row.shape),
        ...     solver=jm.solvers.descent(optax.adam(0.1), steps=20),
        ... )
        >>> jm.predict(jm.fit(model, np.eye(4), key=jax.random.key(0)), np.eye(4)).shape
        (4, 2)
    """
    callables(encode=encode, augment=augment)
    one_of("form", form, tuple(_FORMS))
    temperature = hyperparameter("temperature", temperature, POSITIVE)
    size = getattr(solver, "batch_size", None) or 0
    if size == 1:
        raise ValueError("batch_size must be at least 2, or no row has a negative.")

    def loss(views: Any, y: None, mask: jax.Array) -> jax.Array:
        return _FORMS[form](*views, temperature, mask=mask)

    def task(row: Any, key: jax.Array) -> Any:
        return augment(row, key), list(_FORMS).index(form), size

    views = functools.partial(_views, encode, augment, project)
    return random_task(
        init, views, loss, task, solver=solver, log_prior=log_prior, preprocess=preprocess
    )


def _views(
    encode: Callable, augment: Callable, project: Callable | None, params: Any, row: Any, key: Any
) -> Any:
    """A row's encoding or, given a key, the embeddings of two views of it."""
    if key is None:
        return encode(params, row)
    codes = [encode(params, augment(row, each)) for each in jax.random.split(key)]
    return [code if project is None else project(params, code) for code in codes]


def masked_autoencoder(
    init: Callable[[jax.Array], Any],
    encode: Callable[[Any, jax.Array], Any],
    decode: Callable[[Any, Any], jax.Array],
    *,
    solver: Solver,
    rate: ArrayLike = 0.5,
    log_prior: Callable[[Any], Any] | None = None,
    preprocess: Any = None,
) -> Model:
    """Learns to fill in randomly hidden entries of a row, by `losses.masked_reconstruction`.

    Hidden entries are set to 0 and the rest are divided by `1 - rate`, so the encoder's input has
    the same mean as the whole row, whose encoding `jm.predict` gives.

    Args:
        init: `init(key)` gives the first parameters.
        encode: `encode(params, x_row)` gives the encoding of an array.
        decode: `decode(params, encoding)` gives an array shaped like the row.
        solver: From `solvers.descent`.
        rate: The probability that an entry is hidden. It sets the task, so the held-out loss
            cannot choose it.
        log_prior: `log_prior(params)` is taken from the weighted sum of the losses.
        preprocess: From `jaxml.preprocessing`. Its result is what is hidden and reconstructed.

    Examples:
        >>> import jaxml as jm, optax
        >>> model = masked_autoencoder(
        ...     lambda key: jax.random.normal(key, (4, 2)),
        ...     lambda w, row: row @ w,
        ...     lambda w, code: w @ code,
        ...     solver=jm.solvers.descent(optax.adam(0.1), steps=20),
        ... )
        >>> jm.predict(jm.fit(model, np.eye(4), key=jax.random.key(0)), np.eye(4)).shape
        (4, 2)
    """
    callables(encode=encode, decode=decode)
    share = hyperparameter("rate", rate, FRACTION)
    return random_task(
        init,
        functools.partial(_filling_error, encode, decode, share),
        lambda errors, y, mask: errors,
        lambda row, key: share,
        solver=solver,
        log_prior=log_prior,
        preprocess=preprocess,
    )


def _filling_error(
    encode: Callable, decode: Callable, rate: Array, params: Any, row: Array, key: jax.Array | None
) -> Any:
    """A row's encoding or, given a key, the error in filling in some of its entries."""
    if key is None:
        return encode(params, row)
    if not hasattr(row, "shape"):
        raise ValueError("x must be one array, for its entries to be hidden.")
    rate = jnp.asarray(rate.astype(np.result_type(row.dtype, np.float32)))
    hidden = jax.random.bernoulli(key, rate, row.shape)
    filled = decode(params, encode(params, jnp.where(hidden, 0, row / (1 - rate))))
    same_shape(**{"decode's result": filled, "a row of x": row})
    return losses.masked_reconstruction(filled.ravel(), row.ravel(), hidden.ravel())
