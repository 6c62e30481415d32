"""The classes behind a result, and which scores depend on their order."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from jaxml import metrics
from jaxml._core.contracts import Predictor
from jaxml._core.display import cell
from jaxml.metrics._scoring import scoring_of

Classes = tuple[Any, ...] | None


def classes_of(predictors: Iterable[Predictor]) -> Classes:
    """The labels that all the classifiers among these have, in order, or None."""
    found = {p.classes for p in predictors if p.kind in ("logit", "logits")} - {None}
    return found.pop() if len(found) == 1 else None


def positive_of(classes: Classes) -> Any:
    """The last of two classes, and otherwise None."""
    return classes[-1] if classes is not None and len(classes) == 2 else None


def titled(title: str, classes: Classes) -> str:
    """A table's title, with the positive class if there is one."""
    positive = positive_of(classes)
    return title if positive is None else f"{title}; positive class {cell(positive)}"


def ranks(classes: Classes) -> list[int]:
    """Each class's position among the sorted labels."""
    position = {label: rank for rank, label in enumerate(sorted(classes or ()))}
    return [position[label] for label in classes or ()]


def is_symmetric(metric: Callable[..., Any], classes: Classes) -> bool:
    """Whether a metric is known to be the same in any order of the classes."""
    scoring = scoring_of(metric)
    if scoring is None:
        return False
    if scoring.metric is metrics.average_precision:
        return positive_of(classes) is None
    default = getattr(inspect.signature(scoring.metric).parameters.get("average"), "default", None)
    average = dict(scoring.options).get("average", default)
    return average != "binary" or scoring.metric is metrics.matthews
