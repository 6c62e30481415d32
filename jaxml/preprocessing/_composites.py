"""Looks inside scikit-learn's `Pipeline`, `FeatureUnion` and `ColumnTransformer`."""

from collections.abc import Callable
from typing import Any

from jaxml._math.arrays import Array


def first_step(transformer: Any) -> Any:
    """The part that reads `x`: in a `Pipeline`, the first that does anything."""
    from sklearn.frozen import FrozenEstimator
    from sklearn.pipeline import Pipeline

    if isinstance(transformer, FrozenEstimator):
        return first_step(transformer.estimator)
    steps = transformer.steps if isinstance(transformer, Pipeline) else ()
    active = (first_step(step) for _, step in steps if step not in (None, "passthrough"))
    return next(active, transformer)


def columns_read(transformer: Any, names: tuple[Any, ...]) -> set[Any]:
    """Which of its columns a fitted transformer reads."""
    first = first_step(transformer)
    if places := getattr(first, "_transformer_to_input_indices", None):
        parts = [(part, [names[j] for j in places[name]]) for name, part, _ in first.transformers_]
    elif hasattr(first, "transformer_list"):
        parts = [(part, list(names)) for _, part in first.transformer_list]
    else:
        return set() if first == "drop" else set(names)
    return {name for part, columns in parts for name in columns_read(part, tuple(columns))}


def fit_transform(transformer: Any, x: Any, y: Any, weight: Array) -> Any:
    """Fits it in place, and gives the weights to each part that takes them.

    Metadata routing would do that only if it were on for every part, and some fail under it:
    `TargetEncoder` does in scikit-learn 1.9.
    """
    from sklearn import config_context

    def weighted(part: Any) -> Any:
        routed = _requests_weights(part)
        return _Weighted(part, weight, routed) if routed or _takes_weights(part) else part

    wrapped = _with_parts(transformer, weighted) if (weight != 1).any() else transformer
    with config_context(enable_metadata_routing=False):
        features = _fit_transform(wrapped, x, y)
    _with_parts(wrapped, lambda part: part.part if isinstance(part, _Weighted) else part)
    return features


def _fit_transform(transformer: Any, x: Any, y: Any, **options: Any) -> Any:
    if not hasattr(transformer, "fit_transform"):
        transformer.fit(x, y, **options)
        return transformer.transform(x)
    # A target encoder gives its training rows other values than `transform` would.
    features = transformer.fit_transform(x, y, **options)
    # Partial least squares also gives the scores of y.
    return features[0] if isinstance(features, tuple) else features


def _with_parts(transformer: Any, replace: Callable[[Any], Any]) -> Any:
    """Replaces the innermost parts of a composite in place, or else the transformer itself."""
    from sklearn.compose import ColumnTransformer
    from sklearn.pipeline import FeatureUnion, Pipeline

    if not isinstance(transformer, Pipeline | FeatureUnion | ColumnTransformer):
        return replace(transformer) if hasattr(transformer, "fit") else transformer
    held = vars(transformer)
    for name in held.keys() & {"steps", "transformer_list", "transformers", "transformers_"}:
        held[name] = [(key, _with_parts(part, replace), *rest) for key, part, *rest in held[name]]
    if "remainder" in held:
        held["remainder"] = _with_parts(held["remainder"], replace)
    return transformer


def _requests_weights(part: Any) -> bool:
    """Whether the user has turned metadata routing on, and has asked it for the weights."""
    from sklearn import get_config
    from sklearn.utils.metadata_routing import get_routing_for_object

    enabled = get_config()["enable_metadata_routing"]
    return enabled and bool(get_routing_for_object(part).consumes("fit", ["sample_weight"]))


def _takes_weights(part: Any) -> bool:
    """Whether it takes them without routing, and has not declined them."""
    from sklearn.feature_selection import RFE, SelectFromModel
    from sklearn.utils.validation import has_fit_parameter

    part = part.estimator if type(part) in (RFE, SelectFromModel) else part
    requests = getattr(getattr(part, "_metadata_request", None), "fit", None)
    declined = getattr(requests, "requests", {}).get("sample_weight") is False
    return has_fit_parameter(part, "sample_weight") and not declined


class _Weighted:
    """Stands for a part while its composite is fitted, and adds the weights to its `fit`."""

    def __init__(self, part: Any, weight: Array, routed: bool) -> None:
        self.part, self.weight, self.routed = part, weight, routed

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("part"), name)

    def __sklearn_clone__(self) -> "_Weighted":
        from sklearn.base import clone

        return _Weighted(clone(self.part, safe=False), self.weight, self.routed)

    def fit_transform(self, x: Any, y: Any = None) -> Any:
        from sklearn import config_context

        with config_context(enable_metadata_routing=self.routed):
            return _fit_transform(self.part, x, y, sample_weight=self.weight)
