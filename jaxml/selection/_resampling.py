"""How an estimate varies from one sample to the next."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.contracts import Model, Work
from jaxml._core.display import Table, Tabular, entries, entry_names
from jaxml._core.status import Status, usable, warn
from jaxml._data.folds import Folds
from jaxml._data.integers import check_integers
from jaxml._data.read_inputs import read_features, read_inputs, read_tree, series_levels
from jaxml._input import tables
from jaxml._input.checks import count, is_traced
from jaxml._input.indexes import require_one_order
from jaxml._math.arrays import namespace
from jaxml._math.quantiles import tail_of
from jaxml._programs import jit
from jaxml._programs.staging import Staged, abstract, stage
from jaxml._runtime.batching import in_chunks
from jaxml._runtime.copies import like
from jaxml._runtime.failures import blanked
from jaxml._runtime.keys import checked_key
from jaxml._runtime.precision import Precision, precision_for, to_device
from jaxml._runtime.trees import frozen, host, static, take
from jaxml._runtime.vmapped import leading
from jaxml.fitting import _training
from jaxml.models._groups import bind, checked_model
from jaxml.selection._classes import Classes, classes_of, positive_of, titled
from jaxml.selection._scores import presented
from jaxml.selection._selecting import with_fresh_metrics


@frozen
class BiasVariance(Tabular):
    """Estimates from many samples, on the leading axis, and what they estimate.

    Every summary has the structure of one estimate, and `mse == variance + bias**2`. A summary is
    of all the samples, so it is NaN for an entry that any of them leaves undefined.

    Attributes:
        classes: The labels, if the estimates are a classifier's probabilities.
    """

    estimates: Any
    truth: Any
    unbatched_rank: int | None = static(default=None)
    classes: Classes = static(default=None)

    _batch_aware = ("positive_class",)

    @property
    def positive_class(self) -> Any:
        """The class whose probability a binary classifier's estimates are, or None."""
        return positive_of(self.classes)

    @property
    def undefined(self) -> Any:
        """How many samples gave an estimate with a NaN or infinite entry."""
        leaves = jax.tree.leaves(host(self.estimates))
        xp = namespace(leaves)
        finite = [xp.isfinite(a).all(axis=tuple(range(1, a.ndim))) for a in leaves]
        return (~xp.stack(finite).all(axis=0)).sum()

    @property
    def mean(self) -> Any:
        """The mean of the estimates."""
        return self._summary(lambda a, _: a.mean(axis=0))

    @property
    def bias(self) -> Any:
        """That mean less the truth."""
        return self._summary(lambda a, truth: a.mean(axis=0) - truth)

    @property
    def variance(self) -> Any:
        """The estimates' variance, with ddof 0."""
        return self._summary(lambda a, _: a.var(axis=0))

    @property
    def se(self) -> Any:
        """The estimates' standard deviation."""
        return self._summary(lambda a, _: a.std(axis=0, ddof=1))

    @property
    def mse(self) -> Any:
        """Their mean squared distance from the truth."""
        return self._summary(lambda a, truth: ((a - truth[None]) ** 2).mean(axis=0))

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The central range of the estimates: for a bootstrap, the percentile interval."""
        tail = tail_of(level)

        def quantile(q: float) -> Any:
            return self._summary(lambda a, _: namespace(a).quantile(a, q, axis=0))

        return quantile(tail), quantile(1 - tail)

    def _summary(self, function: Callable[[Any, Any], Any]) -> Any:
        def of(estimates: Any, truth: Any) -> Any:
            # NumPy adds along this axis one by one, which float32 does not bear.
            wide = estimates if is_traced(estimates, truth) else estimates.astype(float)
            with np.errstate(invalid="ignore", over="ignore"):
                return function(wide, truth).astype(estimates.dtype)

        return like(self.estimates, jax.tree.map(of, *host((self.estimates, self.truth))))

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        rank = self.unbatched_rank
        return () if rank is None else leading(jax.tree.leaves(self.truth)[0], rank)

    def _table(self) -> Table:
        plain = host(self)
        trees = plain.truth, plain.bias, plain.variance, plain.mse, *plain.interval()
        names = "truth", "bias", "variance", "mse", "2.5%", "97.5%"
        terms = ("term", entry_names(plain.truth, "estimate"))
        title = f"BiasVariance: {len(jax.tree.leaves(self.estimates)[0])} samples"
        title += f", {plain.undefined} of them undefined" if plain.undefined else ""
        return Table(
            titled(title, self.classes), [terms, *zip(names, map(entries, trees), strict=True)]
        )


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
    return _resample(estimator, "sample", sample, truth, key, repeats, at)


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
    if callable(data) or isinstance(statistic, Model):
        raise ValueError("bootstrap takes a function and data. For the rest, use jm.bias_variance.")
    return _resample(statistic, "data", data, None, key, repeats, None)


def _resample(
    estimator: Any, name: str, sample: Any, truth: Any, key: Any, repeats: int, at: Any
) -> BiasVariance:
    require_one_order(**{name: sample})
    require_one_order(at=at, truth=truth)
    keys, first = _split(checked_key(key), count("repeats", repeats, 2))
    if isinstance(estimator, Model):
        result, cause = _of_model(estimator, sample, truth, keys, first, at)
    else:
        data = None if callable(sample) else read_tree(name, sample)
        result, cause = _of_function(estimator, sample, data, truth, keys), ""
    if not is_traced(result.estimates) and (undefined := result.undefined):
        warn(
            f"{undefined} of {repeats} samples gave a NaN or infinite estimate{cause}. Leaving "
            "them out would bias the summaries, so a NaN makes those of its entry NaN. "
            "See .estimates for the rest."
        )
    return result


def _of_function(estimator: Any, sample: Any, data: Any, truth: Any, keys: Any) -> BiasVariance:
    with precision_for(jnp.zeros(()) if data is None else data) as precision:
        one = abstract(keys, 1)
        if data is None:
            function = stage(lambda key, _: estimator(sample(key)), one, None)
        else:
            inputs = read_inputs(precision, data)
            data = to_device(inputs.x)
            function = stage(lambda key, data: estimator(take(data, _rows(key, data))), one, data)
            whole = stage(estimator, data)
            check_integers(inputs, "data", whole, (data,))
            if truth is None:
                truth = _call(to_device(whole), data)
        return _result(_repeat(function, keys, data), truth, precision)


@jit(static="repeats")
def _split(key: jax.Array, repeats: int) -> tuple[jax.Array, jax.Array]:
    keys = jax.random.split(key, repeats)
    return keys, keys[0]


@jit
def _call(function: Staged, data: Any) -> Any:
    return function(data)


def _rows(key: jax.Array, data: Any) -> jax.Array:
    n = len(jax.tree.leaves(data)[0])
    return jax.random.randint(key, (n,), 0, n, jnp.int32)


def _repeat(function: Staged, keys: jax.Array, data: Any) -> Any:
    """`function(key, data)` for each key."""
    shared = to_device((function, keys, data))
    return in_chunks(_some_repeats, shared, len(keys), min(len(keys), _at_once(data)))


def _at_once(data: Any) -> int:
    return int(np.clip(2**22 // (1 + sum(leaf.size for leaf in jax.tree.leaves(data))), 1, 64))


@jit
def _some_repeats(shared: tuple[Staged, jax.Array, Any], indices: jax.Array) -> Any:
    function, keys, data = shared
    return jax.lax.map(lambda key: function(key, data), keys[indices], batch_size=_at_once(data))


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


def _of_model(
    model: Model, sample: Any, truth: Any, keys: jax.Array, first: jax.Array, at: Any
) -> tuple[BiasVariance, str]:
    """The result, and a clause that tells of failed fits."""
    simulated = callable(sample)
    drawn = (
        _repeat(stage(lambda key, _: sample(key), first, None), keys, None) if simulated else sample
    )
    if not isinstance(drawn, tuple | list) or len(drawn) != 2:
        raise ValueError("A model's sample must be a pair, (x, y).")
    repeats = len(keys)
    with _training.reading(*(take(drawn, 0) if simulated else drawn)) as inputs:
        if checked_model(model).learns(inputs):
            raise ValueError(
                "The model learns before it fits, by a step, balanced classes or folds of its own, "
                "and all the samples are fitted at once. Call jm.fit on each sample instead."
            )
        (batch,) = bind([model], inputs)
        n, precision, predictor = inputs.n, inputs.precision, batch.predictors[0]
        samples, valid = None, inputs.valid
        if simulated:
            # Binding all samples as one data set checks and encodes them in one go.
            joined = jax.tree.map(lambda a: a.reshape(repeats * n, *a.shape[2:]), drawn)
            together = read_inputs(precision, *joined)
            _, rows, overall = model.bind(together)
            valid = together.valid
            if overall.classes != predictor.classes:
                raise ValueError("The samples hold different classes. Give the model classes=.")
            samples = jax.tree.map(lambda a: a.reshape(repeats, n, *a.shape[1:]), rows)
        models = with_fresh_metrics(batch.models)
        work = Work(models, batch.data, Folds.everything(n), np.zeros((1, 2), np.uint32))
        params, status = in_chunks(_refit, to_device((work, samples, keys)), repeats)
        at = tables.with_columns(at, inputs.columns)
        new = read_inputs(precision, read_features(at, "at"), levels=series_levels(at))

        def predict(params: Any, status: Any) -> Any:
            raw = jax.vmap(lambda params: predictor.predict(params, new))(to_device(params))
            values, ok = presented(predictor, raw), usable(status) & valid & new.valid
            ok = namespace(ok).broadcast_to(ok.reshape(-1, *[1] * (values.ndim - 1)), values.shape)
            return blanked(ok, values)

        if truth is None:
            seeds = _training.seed_keys(first, 1, [batch])
            whole = take(host(_training.train(batch, work.folds, seeds)[1]), (0, 0))
            truth = predict(whole.params, whole.status)[0]
        result = _result(predict(params, status), truth, precision)
    cause = ""
    if not is_traced(status) and (failed := np.sum(~usable(status))):
        cause = f" ({failed} of {repeats} fits failed: {Status(status.max())})"
    return dataclasses.replace(result, classes=classes_of([predictor])), cause


@jit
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
