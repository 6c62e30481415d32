"""How an estimate varies from one sample to the next."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.contracts import Model
from jaxml._core.status import warn
from jaxml._data.integers import check_integers
from jaxml._data.read_inputs import read_inputs, read_tree
from jaxml._input.checks import count, is_traced
from jaxml._input.indexes import require_one_order
from jaxml._math import threads
from jaxml._math.arrays import Array
from jaxml._programs import jit
from jaxml._programs.staging import Staged, abstract, stage
from jaxml._runtime.keys import checked_key
from jaxml._runtime.precision import precision_for, to_device
from jaxml._runtime.trees import host, stack, take
from jaxml.selection._bias_variance import BiasVariance, summarised
from jaxml.selection._refits import of_model
from jaxml.selection._samples import drawn_rows, repeated, secrets, split

_IN_CACHE = 2**16


def bias_variance(
    estimator: Model | Callable[[Any], Any],
    sample: Any,
    truth: Any = None,
    *,
    key: jax.Array,
    repeats: int = 1000,
    at: Any = None,
) -> BiasVariance:
    """The bias, variance and mean squared error of an estimator, over many samples in one batch.

    Args:
        estimator: A function from a sample to any pytree of estimates. Or a model, whose
            samples are `(x, y)` and whose estimates are its predictions for `at`.
        sample: A JAX function from a key to a simulated sample. Or the data, an array or a tuple
            or dict of them, whose rows are then drawn with replacement.
        truth: What is being estimated, shaped like an estimate or one number for all of it. With
            data, by default the estimate from all of them.
        key: A random key.
        repeats: How many samples.
        at: The features at which a model predicts.

    Examples:
        >>> draw = lambda key: jax.random.normal(key, (5,))
        >>> result = bias_variance(jnp.var, draw, 1.0, key=jax.random.key(0), repeats=20_000)
        >>> round(float(result.bias), 1)
        -0.2
    """
    if truth is None and callable(sample):
        raise ValueError("truth is missing. A simulation needs the value that is being estimated.")
    if isinstance(estimator, Model) == (at is None):
        raise ValueError(
            "at gives the features where a model predicts. It is for models, which need it."
        )
    return _resample(estimator, "sample", sample, truth, key, repeats, at)


def bootstrap(
    statistic: Model | Callable[[Any], Any], data: Any, *, key: jax.Array, repeats: int = 2000
) -> BiasVariance:
    """Recomputes a statistic on rows drawn with replacement. See `.se` and `.interval()`.

    Args:
        statistic: A JAX or NumPy function from the data to any pytree of estimates. Or a model,
            whose estimates are its parameters. Its steps learn once, so those keep their meaning.
        data: An array, or a tuple or dict of arrays with the same rows. For a model, `(x, y)`.
        key: A random key.
        repeats: How many samples.

    Examples:
        >>> import jaxml as jm
        >>> data = np.arange(20.0), np.arange(20.0) + np.tile([1, -1], 10)
        >>> bootstrap(jm.models.linear(), data, key=jax.random.key(0)).se.coef.round(2)
        array([0.04])
    """
    if callable(data):
        raise ValueError("bootstrap takes data. For a simulation, use jm.bias_variance.")
    return _resample(statistic, "data", data, None, key, repeats, None)


def _resample(
    estimator: Any, name: str, sample: Any, truth: Any, key: Any, repeats: int, at: Any
) -> BiasVariance:
    require_one_order(**{name: sample})
    require_one_order(at=at, truth=truth)
    key, repeats, cause = checked_key(key), count("repeats", repeats, 2), ""
    if isinstance(estimator, Model):
        result, cause = of_model(estimator, sample, truth, key, repeats, at)
    elif callable(sample):
        with precision_for(jnp.zeros(())) as precision:
            keys = split(key, repeats)
            function = stage(lambda key, _: estimator(sample(key)), abstract(keys, 1), None)
            result = summarised(repeated(function, keys, None), truth, precision)
    else:
        result = _of_data(estimator, read_tree(name, sample), truth, secrets(key, repeats)[:, 0])
    if not is_traced(result.estimates) and (undefined := result.undefined):
        warn(
            f"{undefined} of {repeats} samples gave a NaN or infinite estimate{cause}. Leaving "
            "them out would bias the summaries, so a NaN makes those of its entry NaN. "
            "See .estimates for the rest."
        )
    return result


def _of_data(statistic: Callable[..., Any], data: Any, truth: Any, hidden: Array) -> BiasVariance:
    with precision_for(data) as precision:
        inputs = read_inputs(precision, data)
        if (whole := _staged(statistic, inputs.x, is_traced(data, hidden))) is None:
            own, estimates = _on_numpy(statistic, host(inputs.x), np.asarray(hidden), inputs.n)
            return summarised(estimates, own if truth is None else truth, precision)
        check_integers(inputs, "data", whole, (data := to_device(inputs.x),))

        def of_sample(secret: Array, data: Any) -> Any:
            return statistic(take(data, drawn_rows(secret, inputs.n)))

        estimates = repeated(stage(of_sample, abstract(hidden, 1), data), hidden, data)
        truth = _call(to_device(whole), data) if truth is None else truth
        return summarised(estimates, truth, precision)


def _staged(statistic: Callable[..., Any], data: Any, traced: bool) -> Staged | None:
    """None for a statistic that is NumPy's or SciPy's, or that JAX cannot trace."""
    if traced:
        return stage(statistic, data)
    try:
        staged = None if _is_numpys(statistic) else stage(statistic, data)
    except (TypeError, IndexError, AttributeError):
        return None
    return None if staged is None or _writes_to(statistic, data) else staged


def _writes_to(statistic: Callable[..., Any], data: Any) -> bool:
    """Whether it changes a NumPy sample in place, as `sort` does. On JAX's that does nothing."""
    if not all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(data)):
        return False
    try:
        locked = jax.tree.map(lambda a: np.broadcast_to(a, a.shape), data)
        jax.eval_shape(lambda: statistic(locked))
    except (TypeError, IndexError, AttributeError, ValueError) as error:
        return "read-only" in str(error)
    return False


def _is_numpys(statistic: Callable[..., Any]) -> bool:
    module = getattr(getattr(statistic, "func", statistic), "__module__", None) or ""
    return module.partition(".")[0] in ("numpy", "scipy")


def _on_numpy(statistic: Callable[..., Any], data: Any, hidden: np.ndarray, n: int) -> Any:
    """The statistic of the data, and of each sample. One with an `axis` takes many at once."""

    def of(sample: Any) -> Any:
        value = statistic(sample)
        # SciPy's results pass for named tuples, but cannot be rebuilt from their items.
        value = (
            dict(zip(value._fields, value, strict=True))
            if hasattr(value, "_extra_fields")
            else value
        )
        return jax.tree.map(np.asarray, value)

    try:
        own = of(jax.tree.map(np.array, data))
    except (IndexError, AttributeError) as error:
        raise ValueError(
            f"The statistic failed on arrays: {error}. It is given an array in place of a table. "
            "To use the columns' names, pass dict(table)."
        ) from error
    vector = isinstance(data, np.ndarray) and data.ndim == 1 and getattr(own, "shape", None) == ()
    chunks = np.array_split(hidden, min(len(hidden), -(-len(hidden) * n // _IN_CACHE)))
    if vector and _is_numpys(statistic) and "axis" in inspect.signature(statistic).parameters:
        parts = threads.parallel(
            lambda some: statistic(data.take(drawn_rows(some, n)), axis=1), chunks
        )
        return own, np.concatenate(parts)
    return own, stack([of(take(data, rows)) for some in chunks for rows in drawn_rows(some, n)])


@jit
def _call(function: Staged, data: Any) -> Any:
    return function(data)
