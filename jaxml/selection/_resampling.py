"""How an estimate varies from one sample to the next."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml import _training
from jaxml._checks import count, is_traced
from jaxml._quantiles import tail_of
from jaxml._runtime import tables
from jaxml._runtime.batching import in_chunks
from jaxml._runtime.folds import Folds
from jaxml._runtime.inputs import Inputs, read_tree
from jaxml._runtime.keys import checked_key
from jaxml._runtime.precision import Precision, following, to_device
from jaxml._runtime.staging import stage
from jaxml._runtime.trees import frozen, host, namespace, static, take
from jaxml._table import Table, Tabular, entries, entry_names
from jaxml.model import Model, Work
from jaxml.status import FitWarning, Status, usable


@frozen
class BiasVariance(Tabular):
    """Estimates from many samples, on the leading axis, and what they estimate.

    Every summary has the structure of one estimate, and `mse == variance + bias**2`.
    """

    estimates: Any
    truth: Any
    unbatched_rank: int | None = static(default=None)

    @property
    def mean(self) -> Any:
        """The mean of the estimates."""
        return jax.tree.map(lambda a: a.mean(axis=0), self.estimates)

    @property
    def bias(self) -> Any:
        """That mean less the truth."""
        return jax.tree.map(lambda mean, truth: mean - truth, self.mean, self.truth)

    @property
    def variance(self) -> Any:
        """The estimates' variance, with ddof 0."""
        return jax.tree.map(lambda a: a.var(axis=0), self.estimates)

    @property
    def se(self) -> Any:
        """The estimates' standard deviation."""
        return jax.tree.map(lambda a: a.std(axis=0, ddof=1), self.estimates)

    @property
    def mse(self) -> Any:
        """Their mean squared distance from the truth."""
        return jax.tree.map(
            lambda a, truth: ((a - truth[None]) ** 2).mean(axis=0), self.estimates, self.truth
        )

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The central range of the estimates: for a bootstrap, the percentile interval."""
        tail = tail_of(level)

        def quantile(q: float) -> Any:
            return jax.tree.map(lambda a: namespace(a).quantile(a, q, axis=0), self.estimates)

        return quantile(tail), quantile(1 - tail)

    @property
    def _batched(self) -> bool:
        return self.unbatched_rank not in (None, np.ndim(jax.tree.leaves(self.truth)[0]))

    def _table(self) -> Table:
        plain = host(self)
        trees = plain.truth, plain.bias, plain.variance, plain.mse, *plain.interval()
        names = "truth", "bias", "variance", "mse", "2.5%", "97.5%"
        terms = ("term", entry_names(plain.truth, "estimate"))
        title = f"BiasVariance: {len(jax.tree.leaves(self.estimates)[0])} samples"
        return Table(title, [terms, *zip(names, map(entries, trees), strict=True)])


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
        estimator: A JAX function from a sample to any pytree of estimates. Or a model, whose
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
        raise ValueError("at gives the features where a model predicts: pass it with a model only.")
    keys = jax.random.split(checked_key(key), count("repeats", repeats, 2))
    if isinstance(estimator, Model):
        return _of_model(estimator, sample, truth, keys, at)
    data = None if callable(sample) else read_tree("sample", sample)
    with following(jnp.zeros(()) if data is None else data) as precision:
        if data is None:
            function = stage(lambda key, _: estimator(sample(key)), keys[0], None)
        else:
            data = to_device(Inputs(precision, data).x)
            function = stage(
                lambda key, data: estimator(take(data, _rows(key, data))), keys[0], data
            )
            truth = estimator(data) if truth is None else truth
        return _result(_repeat(*to_device((function, keys, data))), truth, precision)


def bootstrap(
    statistic: Callable[[Any], Any], data: Any, *, key: jax.Array, repeats: int = 2000
) -> BiasVariance:
    """Recomputes a statistic on rows drawn with replacement. See `.se` and `.interval()`.

    Args:
        statistic: A JAX function from the data to any pytree of estimates.
        data: An array, or a tuple or dict of arrays with the same rows.
        key: A random key.
        repeats: How many samples.
    """
    return bias_variance(statistic, data, key=key, repeats=repeats)


def _rows(key: jax.Array, data: Any) -> jax.Array:
    n = len(jax.tree.leaves(data)[0])
    return jax.random.randint(key, (n,), 0, n, jnp.int32)


@jax.jit
def _repeat(function: Any, keys: jax.Array, data: Any) -> Any:
    size = sum(leaf.size for leaf in jax.tree.leaves(data))
    return jax.lax.map(
        lambda key: function(key, data), keys, batch_size=int(np.clip(2**22 // (size + 1), 1, 64))
    )


def _result(estimates: Any, truth: Any, precision: Precision) -> BiasVariance:
    def shaped(estimate: Any, value: Any) -> Any:
        value, shape = host(tables.numbers("truth", value)), estimate.shape[1:]
        if value.shape not in ((), shape, (*shape, 1)):
            raise ValueError(f"truth has shape {value.shape} but an estimate has shape {shape}.")
        value = value.reshape(shape) if value.ndim else value
        return namespace(value).broadcast_to(value, shape).astype(precision.dtype)

    estimates = jax.tree.map(lambda a: a.astype(precision.dtype), host(estimates))
    if np.isscalar(truth):
        truth = jax.tree.map(lambda _: truth, estimates)
    truth = jax.tree.map(shaped, estimates, truth)
    return precision.deliver(BiasVariance(estimates, truth, jax.tree.leaves(truth)[0].ndim))


def _of_model(model: Model, sample: Any, truth: Any, keys: jax.Array, at: Any) -> BiasVariance:
    simulated = callable(sample)
    drawn = (
        host(_repeat(*to_device((stage(lambda key, _: sample(key), keys[0], None), keys, None))))
        if simulated
        else sample
    )
    if not isinstance(drawn, tuple | list) or len(drawn) != 2:
        raise ValueError("A model's sample must be a pair, (x, y).")
    repeats = len(keys)
    with _training.reading(*(take(drawn, 0) if simulated else drawn)) as inputs:
        (group,) = _training.bind([model], inputs)
        n, precision, predictor = inputs.n, inputs.precision, group.predictors[0]
        samples = None
        if simulated:
            # Binding all samples as one data set checks and encodes them in one go.
            joined = jax.tree.map(lambda a: a.reshape(repeats * n, *a.shape[2:]), drawn)
            _, rows, overall = model.bind(Inputs(precision, *joined))
            if overall.classes != predictor.classes:
                raise ValueError("The samples hold different classes. Give the model classes=.")
            samples = jax.tree.map(lambda a: a.reshape(repeats, n, *a.shape[1:]), rows)
        work = Work(group.models, group.data, Folds.everything(n), np.zeros((1, 2), np.uint32))
        params, status = in_chunks(_refit, to_device((work, samples, keys)), repeats)
        new = Inputs(precision, read_tree("at", tables.with_columns(at, inputs.columns)))

        def predict(params: Any) -> Any:
            return predictor.present(predictor.predict(params, new))

        estimates = host(jax.vmap(predict)(to_device(params)))
        ok = usable(status).reshape(-1, *[1] * (estimates.ndim - 1))
        if not is_traced(ok) and not ok.all():
            message = f"{np.sum(~ok)} of {repeats} fits failed: {Status(status.max())}."
            warnings.warn(message, FitWarning, stacklevel=3)
        if truth is None:
            seeds = _training.seed_keys(keys[0], 1, [group])
            truth = predict(
                take(host(_training.train(group, work.folds, seeds)[1].params), (0, 0, 0))
            )
        return _result(namespace(estimates, ok).where(ok, estimates, np.nan), truth, precision)


@jax.jit
def _refit(shared: tuple[Work, Any, jax.Array], indices: jax.Array) -> tuple[Any, jax.Array]:
    work, samples, keys = shared

    def one(index: jax.Array) -> Any:
        if samples is None:
            counts = jnp.bincount(_rows(keys[index], work.data), length=work.folds.n)
            data = work.data.weighted(counts.astype(work.data.weight.dtype))
        else:
            data = take(samples, index)
        seeds = jax.random.bits(jax.random.fold_in(keys[index], 1), (1, 2), jnp.uint32)
        found = work.models[0].solver.solve(Work(work.models, data, work.folds, seeds))
        return take((found.params, found.status), (0, 0, 0))

    return jax.lax.map(one, indices)
