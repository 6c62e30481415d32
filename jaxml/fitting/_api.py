"""Fitting one model, and using it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml import models
from jaxml._core.contracts import Bound, Model, Solver
from jaxml._core.fit import Batched, Fit, check_fit, for_each
from jaxml._data.folds import Folds
from jaxml._data.inputs import Inputs, numbered
from jaxml._data.read_inputs import read_inputs
from jaxml._data.rows import Data
from jaxml._input.checks import is_traced, require_parameters
from jaxml._input.unboxing import exact
from jaxml._math.arrays import Array, namespace, portable
from jaxml._math.output import Kind, Output
from jaxml._programs import jit
from jaxml._runtime import devices
from jaxml._runtime.copies import like, own_copy
from jaxml._runtime.failures import nan_if_invalid
from jaxml._runtime.keys import fixed_key
from jaxml._runtime.params import with_floats_for_integers
from jaxml._runtime.precision import in_float64, precision_for, to_device
from jaxml._runtime.trees import host, is_float, take
from jaxml.fitting import _going_on, _training
from jaxml.fitting._warnings import warn_of_failures
from jaxml.models._groups import all_in_float32, bind


def fit(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    weight: Any = None,
    offset: Any = None,
    init: Any = None,
    key: jax.Array | None = None,
    mesh: jax.sharding.Mesh | None = None,
    groups: Any = None,
    labelled: Any = None,
) -> Fit:
    """Minimises `sum(weight * loss) - log_prior`.

    A failed fit is returned with its status, and a `FitWarning` names the failure.

    Args:
        model: From `jaxml.models`.
        x: An `(n, d)` array or table. For a custom model, also a tuple or dict of arrays.
        y: Targets or class labels.
        weight: One per row. An integer equals repeating the row, and 0 equals deleting it.
        offset: Added to each row's raw output, such as the log of an exposure.
        init: The first parameters, for an iterative solver. Or an earlier `Fit`, from which
            `solvers.descent` goes on with its optimiser's state and its count of steps. Its
            preprocessing is kept, and not learnt anew.
        key: A random key, if the fit is random.
        mesh: Devices over which to spread the rows. Each process passes only its own. By default,
            those that `x` is split over.
        groups: Labels of rows that early stopping must keep together.
        labelled: False for the rows whose `y` is unknown. Only a semi-supervised model uses them.

    Examples:
        >>> line = fit(models.linear(), [0, 1, 2], [1, 3, 5])
        >>> predict(line, [10]).round(6)
        array([21.])
    """
    earlier = init if isinstance(init, Fit) else None
    init = _going_on.start_of(init)
    float32 = functools.partial(all_in_float32, [model], init)
    rows = x, y, weight, offset, labelled
    with (
        devices.using(mesh, devices.ROWS, x),
        _training.reading(*rows, float32, models=[model], groups=groups) as inputs,
    ):
        return _fit(model, inputs, init, key, groups, earlier)


def _fit(
    model: Model,
    inputs: Inputs,
    init: Any,
    key: Any,
    groups: Any = None,
    earlier: Fit | None = None,
) -> Fit:
    if not inputs.n:
        raise ValueError("x has no rows.")
    n = inputs.real_n
    folds = inputs.padded(
        Folds.everything(n, None if groups is None else numbered("groups", groups, n))
    )
    inputs = inputs.using(key=key, groups=folds.groups)
    if earlier is not None:
        model = _going_on.model_from(earlier, model, inputs)
    (batch,) = bind([model], inputs, init)
    keys, predictor = _training.seed_keys(key, 1, [batch]), batch.predictors[0]
    start = earlier and _going_on.checkpoint_of(earlier, predictor, inputs)
    trained = _training.train(batch, folds, keys, inputs.valid, keep_fits=True, checkpoint=start)
    solution = host(_training.with_objective(*trained))
    warn_of_failures(solution.status[0], [""], [batch], folds)
    solution = take(solution, (0, 0, 0))
    solution = solution if earlier is None else _going_on.joined(earlier, solution, inputs)
    solution = inputs.precision.deliver(solution)
    return Fit(solution, predictor, inputs.columns, inputs.offset is not None).settled()


def minimize(
    fun: Callable[[Any], Any],
    params: Any,
    solver: Solver | None = None,
    *,
    key: jax.Array | None = None,
) -> Fit:
    """Minimises any scalar function of a pytree. Precision follows `params`.

    Args:
        fun: A JAX function from the parameters to a scalar.
        params: The first parameters, whose floats and Python integers are fitted. Or an earlier
            `Fit` from which to go on.
        solver: By default, that of `models.custom`.
        key: A random key, if the solver is random.

    Examples:
        >>> float(minimize(lambda v: (v - 3) ** 2, 0.0).params)
        3.0
    """
    model = models.custom(_given, _Ignoring(fun), _output, solver=solver)
    earlier = params if isinstance(params, Fit) else None
    params = with_floats_for_integers(params) if earlier is None else _going_on.start_of(earlier)
    numbers = [a for a in jax.tree.leaves(params) if is_float(a)] or [np.zeros(())]
    with precision_for(numbers) as precision:
        return _fit(model, read_inputs(precision, np.zeros(1)), params, key, None, earlier)


def is_minimum(predictor: Any) -> bool:
    """Whether a fit's predictor came from `minimize`."""
    return isinstance(predictor.forward.predict, _Ignoring)


def _given(key: jax.Array) -> None:
    raise ValueError("params is None, so there is nothing to minimise over.")


def _output(output: Any, y: None) -> Any:
    if np.shape(output) != ():
        raise ValueError(f"fun must return a scalar, but it returned shape {np.shape(output)}.")
    return output


class _Ignoring:
    """A function of parameters as a function of parameters and a row."""

    def __init__(self, fun: Callable[[Any], Any]) -> None:
        self.fun = fun

    def __call__(self, params: Any, row: jax.Array) -> Any:
        return self.fun(params)


def predict(fit: Fit | Batched, x: Any, *, offset: Any = None) -> Any:
    """The mean or the class probabilities of new rows, or a custom model's own output.

    `logistic` gives the probability of the last class, shape `(n,)`. Other classifiers give
    `(n, classes)`. If the fit was given a table, a table's columns are matched by name.

    A batch of fits, such as `cv.fits[i]` or what `jax.vmap` returns, predicts with its own axes
    leading.
    """
    return for_each(fit, lambda one: from_output(one, x, offset, one.predictor.present))


def classify(fit: Fit | Batched, x: Any, *, offset: Any = None) -> Any:
    """The most probable class of each new row, as a label like those that the fit was given.

    When traced, labels must be numbers, and come back as floats, so that a bad row can be NaN.
    """
    return for_each(fit, lambda one: _labels(one, x, offset))


def _labels(fit: Fit, x: Any, offset: Any) -> Any:
    codes = from_output(fit, x, offset, lambda raw: _codes(fit.predictor.kind, raw))
    if fit.classes is None:
        raise ValueError("The fit was not given one class label per row. Use predict.")
    labels = exact(np.asarray(fit.classes), fit.classes)
    if is_traced(codes):
        if labels.dtype.kind not in "biuf" or _changes_integers(labels, codes.dtype):
            raise ValueError(
                f"Traced labels must be numbers that {codes.dtype} can hold. Use predict and "
                "fit.classes."
            )
        return jnp.where(jnp.isnan(codes), codes, jnp.asarray(labels)[codes.astype(int)])
    if np.isnan(host(codes)).any():
        raise ValueError(f"The fit predicts NaN, so it has no classes. Its status: {fit.status}.")
    chosen = labels[np.asarray(codes, int)]
    dtype = jax.dtypes.canonicalize_dtype(int)
    suits_jax = labels.dtype.kind in "bi" and not _changes_integers(labels, dtype)
    return like(codes, chosen) if suits_jax else chosen


def _changes_integers(labels: np.ndarray, dtype: np.dtype) -> bool:
    return labels.dtype.kind in "iu" and labels.astype(dtype).tolist() != labels.tolist()


@portable(static="kind")
def _codes(kind: Kind, raw: Array) -> Array:
    output = Output(kind, raw[:, 0] if kind == "logit" and raw.shape[1:] == (1,) else raw)
    xp = namespace(raw)
    return xp.where(xp.isnan(output.logits).any(axis=-1), np.nan, output.labels)


def reading_new(fit: Fit, x: Any, offset: Any) -> AbstractContextManager[Inputs]:
    """Reads rows to predict, at no less than the fit's width."""
    params = fit.solution.params
    float32 = functools.partial(fit.predictor.has_float32_params, params)
    x = fit.columns_of(x)
    return _training.reading(x, offset=offset, float32=float32, float64=in_float64(params))


def from_output(fit: Fit, x: Any, offset: Any, convert: Callable[[Array], Any]) -> Any:
    """Checks new rows, and returns a function of the fit's raw output for them."""
    check_fit(fit, offset)
    with reading_new(fit, x, offset) as inputs:
        raw = fit.predictor.predict(inputs.precision.cast(fit.solution.params), inputs)
        if is_traced(inputs.valid):
            raw = nan_if_invalid(inputs.valid, inputs.floats(raw))
        return inputs.precision.deliver(convert(raw))


def objective(
    model: Model, x: Any, y: Any = None, *, weight: Any = None, offset: Any = None
) -> Callable[[Any], Any]:
    """The function of the parameters that `fit` minimises, for `jax.grad`, `jit` and `vmap`.

    The arguments are those of `fit`.

    Examples:
        >>> cost = objective(models.linear(), [1.0, 2.0], [2.0, 4.0])
        >>> jax.grad(cost)((jnp.zeros(1), 0.0))[0].tolist()
        [-10.0]
    """
    read = functools.partial(_training.reading, *own_copy((x, y, weight, offset)))
    with read(float32=functools.partial(all_in_float32, [model])) as inputs:
        model = getattr(bind([model], inputs)[0].predictors[0], "model", None) or model
    float32 = inputs.precision.dtype == np.float32

    def evaluate(params: Any) -> Any:
        require_parameters(params)
        with read(float32=lambda: float32) as inputs:
            bound, data, _ = model.bind(inputs, params)
            absent = data.weight == 0 if is_traced(data.weight) else None
            value = _objective(*to_device((bound, data, absent)))
            return inputs.deliver(value)

    return evaluate


@jit
def _objective(model: Bound, data: Data, absent: Any) -> Array:
    data = model.revealing(model.initial(data, fixed_key()), data, absent)
    return model.objective(model.initial(data, fixed_key()), data)
