"""Reads the `metrics=` option."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

Metrics = dict[str, Callable[..., Any]]


def named_metrics(metrics: Any) -> Metrics:
    """The metrics by name, given a dict of functions, a list of them, or one."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        functions = list(metrics) if isinstance(metrics, list | tuple) else [metrics]
        metrics = {getattr(getattr(f, "func", f), "__name__", f): f for f in functions}
        if len(metrics) < len(functions):
            raise ValueError("metrics holds two functions of one name. Name them in a dict.")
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
