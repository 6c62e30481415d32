"""Reads the `metrics=` option."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jaxml import metrics as built_in
from jaxml._input.checks import one_of

Metrics = dict[str, Callable[..., Any]]


def by_name(metric: Any) -> Any:
    """The score of `jm.metrics` that has this name. Anything but text is left alone."""
    if not isinstance(metric, str):
        return metric
    one_of("A metric's name", metric, tuple(filter(str.islower, built_in.__all__)))
    return getattr(built_in, metric)


def named_metrics(metrics: Any) -> Metrics:
    """The metrics by name, given a dict of functions or their names, a list of them, or one."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        given = metrics if isinstance(metrics, list | tuple) else [metrics]
        functions = [by_name(f) for f in given if not (isinstance(f, str) and f == "loss")]
        metrics = {getattr(getattr(f, "func", f), "__name__", f): f for f in functions}
        if len(metrics) < len(functions):
            raise ValueError("metrics holds two functions of one name. Name them in a dict.")
    metrics = {name: by_name(function) for name, function in metrics.items()}
    for name, function in metrics.items():
        if not callable(function):
            raise ValueError(f"metrics[{name!r}] must be a function, such as jm.metrics.accuracy.")
        if next(iter(inspect.signature(function).parameters), "") == "y_true":
            raise ValueError(
                f"metrics[{name!r}] takes the target first, but jaxml passes (prediction, target). "
                "Use jm.metrics, or swap the arguments in a lambda."
            )
        if name == "loss":
            raise ValueError("metrics cannot use the name 'loss', which is the model's own.")
    return dict(metrics)
