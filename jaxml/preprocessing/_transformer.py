"""scikit-learn's transformers as steps."""

import copy
import dataclasses
import inspect
from collections.abc import Hashable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse

from jaxml._data.inputs import Inputs
from jaxml._input.arrays import wrap
from jaxml._input.frames import Frame, is_jax_sparse
from jaxml._input.subsets import rows_of, targets_of
from jaxml._runtime.trees import Identical, frozen, host, static
from jaxml.preprocessing._step import Learnt, Step, require_concrete, training_rows


def is_transformer(step: Any) -> bool:
    """Whether an object follows scikit-learn's conventions for one."""
    return not isinstance(step, type) and hasattr(step, "fit") and hasattr(step, "transform")


def _first_step(transformer: Any) -> Any:
    """The part that reads `x`: in a `Pipeline`, the first that does anything."""
    steps = [s for _, s in getattr(transformer, "steps", ()) if s not in (None, "passthrough")]
    return _first_step(steps[0]) if steps else transformer


def _given(frame: Frame, transformer: Any) -> Any:
    """The features in a form that has rows to take, and with the axes that the step wants."""
    from sklearn.utils import get_tags

    x = frame.native
    if is_jax_sparse(x):
        raise ValueError("scikit-learn cannot take JAX's sparse arrays. Pass one of SciPy's.")
    if frame.is_sparse:
        return scipy.sparse.csr_array(x)
    table = wrap("x", x)
    x = x if isinstance(table, nw.Series | nw.DataFrame) else np.asarray(x)
    if frame.width != 1:
        return x
    first = _first_step(transformer)
    if hasattr(first, "__sklearn_tags__") and not get_tags(first).input_tags.two_d_array:
        return table[:, 0].to_native() if isinstance(table, nw.DataFrame) else _vector(x)
    if isinstance(table, nw.Series):
        return table.to_frame().to_native()
    return x.reshape(len(x), 1) if isinstance(x, np.ndarray) else x


def _vector(x: Any) -> Any:
    return x.ravel() if isinstance(x, np.ndarray) else x


def _stacked(first: Any, second: Any) -> Any:
    if scipy.sparse.issparse(first) or scipy.sparse.issparse(second):
        return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, (first, second))), "csr")
    if isinstance(table := wrap("x", first), nw.DataFrame):
        return nw.concat([table, wrap("x", second)]).to_native()
    return np.concatenate([first, second])


@frozen
class Transformed(Learnt):
    """It holds the fitted clone, and the names of its features if it gives any."""

    clone: Identical = static()
    names: tuple[str, ...] | None = static()

    def apply(self, frame: Frame, inputs: Inputs) -> Frame:
        require_concrete(type(self.state).__name__, frame.native)
        return self.framed(self.state.transform(_given(frame, self.state)), len(frame))

    def framed(self, features: Any, n: int) -> Frame:
        """Its output for `n` rows."""
        frame = Frame(np.asarray(features) if isinstance(features, np.matrix) else features)
        if len(frame) != n:
            raise ValueError(f"{type(self.state).__name__} made {len(frame)} rows of {n}.")
        if frame.names is None:
            named = self.names is not None and len(self.names) == frame.width
            frame.names = self.names if named else tuple(f"feature {j}" for j in range(frame.width))
        return frame

    def unused(self, names: tuple[Any, ...]) -> set[Any]:
        """Those that a `ColumnTransformer` drops."""
        return set(names) - _columns_read(self.state, names)

    @property
    def state(self) -> Any:
        return self.clone.value


@dataclasses.dataclass(frozen=True)
class Transformer(Step):
    """A clone is fitted as a `Pipeline` would fit it. Each part that takes weights gets them.

    Attributes:
        description: Equal for transformers that are alike.
    """

    transformer: Identical = dataclasses.field(compare=False)
    description: Hashable

    @staticmethod
    def of(transformer: Any) -> "Transformer":
        """The step as the transformer is now, whatever its parameters become."""
        from sklearn.base import clone

        return Transformer(Identical(clone(transformer, safe=False)), _described(transformer))

    def learn(self, frame: Frame, inputs: Inputs) -> tuple[Learnt, Frame]:
        from sklearn.base import clone

        fitted = clone(self.transformer.value, safe=False)
        trains, x = training_rows(type(fitted).__name__, frame, inputs), _given(frame, fitted)
        train, others = np.flatnonzero(trains), np.flatnonzero(~trains)
        weight, y = host(inputs.training_weight)[train], targets_of(inputs.raw_y, train)
        if (weight != 1).any():
            # Requests for weights must not reach the user's frozen parts, which a clone shares.
            fitted = copy.deepcopy(fitted)
        features = _fit_transform(fitted, rows_of(x, train), y, weight)
        learnt = Transformed(Identical(fitted), _names(fitted, frame.names))
        if len(others):
            learnt.framed(features, len(train))
            features = _stacked(features, fitted.transform(rows_of(x, others)))
            features = rows_of(features, np.argsort(np.concatenate([train, others])))
        return learnt, learnt.framed(features, len(frame))


def _fit_transform(transformer: Any, x: Any, y: Any, weight: np.ndarray) -> Any:
    """Fits it in place. Only metadata routing takes weights into a `ColumnTransformer`."""
    from sklearn import config_context

    weighted = (weight != 1).any() and _request_weights(transformer)
    options = {"sample_weight": weight} if weighted else {}
    with config_context(enable_metadata_routing=weighted or None):
        if not hasattr(transformer, "fit_transform"):
            transformer.fit(x, y, **options)
            return transformer.transform(x)
        # A target encoder gives its training rows other values than `transform` would.
        features = transformer.fit_transform(x, y, **options)
    # Partial least squares also gives the scores of y.
    return features[0] if isinstance(features, tuple) else features


def _request_weights(transformer: Any) -> bool:
    """Has each part that can take weights ask for them, unless it declines. True if any asks."""
    from sklearn import config_context
    from sklearn.metrics import get_scorer
    from sklearn.utils.metadata_routing import get_routing_for_object
    from sklearn.utils.validation import has_fit_parameter

    if not hasattr(transformer, "get_metadata_routing"):
        return has_fit_parameter(transformer, "sample_weight")
    with config_context(enable_metadata_routing=True):
        parts = [transformer, *transformer.get_params().values()]
        for part in parts:
            if isinstance(part, type):
                continue
            if isinstance(getattr(part, "scoring", None), str):
                part.scoring = get_scorer(part.scoring)
                parts.append(part.scoring)
            for method in ("fit", "score"):
                request = getattr(part, f"set_{method}_request", None)
                if request and _leaves_open(part, method, request):
                    request(sample_weight=True)
        return bool(
            get_routing_for_object(transformer).consumes("fit_transform", ["sample_weight"])
        )


def _leaves_open(part: Any, method: str, request: Any) -> bool:
    requests = getattr(getattr(part.get_metadata_routing(), method, None), "requests", {})
    takes = "sample_weight" in {*requests, *inspect.signature(request).parameters}
    return takes and requests.get("sample_weight") is None


def _columns_read(transformer: Any, names: tuple[Any, ...]) -> set[Any]:
    """Which of its columns a fitted transformer reads."""
    first = _first_step(transformer)
    if hasattr(first, "transformers_"):
        places = first._transformer_to_input_indices
        parts = [(part, [names[j] for j in places[name]]) for name, part, _ in first.transformers_]
    elif hasattr(first, "transformer_list"):
        parts = [(part, names) for _, part in first.transformer_list]
    else:
        return set() if first == "drop" else set(names)
    return {name for part, columns in parts for name in _columns_read(part, tuple(columns))}


def _names(transformer: Any, given: tuple[Any, ...] | None) -> tuple[str, ...] | None:
    known = hasattr(transformer, "feature_names_in_") or given is None
    try:
        return tuple(map(str, transformer.get_feature_names_out(None if known else given)))
    except AttributeError:  # It names no features, or one of its parts does not.
        return None


def _described(value: Any) -> Any:
    """Equal for two transformers whose clones would be alike."""
    if isinstance(value, list | tuple):
        return type(value), *map(_described, value)
    if isinstance(value, dict):
        return dict, *map(_described, value.items())
    if isinstance(value, str | int | float | None):
        return type(value), value
    fitted = any(name.endswith("_") for name in getattr(value, "__dict__", ()))
    if hasattr(value, "get_params") and not isinstance(value, type) and not fitted:
        return type(value), _described(vars(value))
    return Identical(value)
