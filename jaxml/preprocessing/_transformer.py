"""scikit-learn's transformers as steps."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse

from jaxml._data.inputs import Inputs
from jaxml._input.arrays import wrap
from jaxml._input.frames import Frame, is_jax_sparse
from jaxml._runtime.trees import Identical, frozen, host, static
from jaxml.preprocessing._step import Learnt, Step, require_concrete, training_rows


def is_transformer(step: Any) -> bool:
    """Whether an object follows scikit-learn's conventions for one."""
    methods = "fit", "transform", "get_params"
    return not isinstance(step, type) and all(hasattr(step, name) for name in methods)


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
    first = transformer
    while getattr(first, "steps", None):
        first = first.steps[0][1]
    if hasattr(first, "__sklearn_tags__") and not get_tags(first).input_tags.two_d_array:
        return table[:, 0].to_native() if isinstance(table, nw.DataFrame) else _vector(x)
    if isinstance(table, nw.Series):
        return table.to_frame().to_native()
    return x.reshape(len(x), 1) if isinstance(x, np.ndarray) else x


def _vector(x: Any) -> Any:
    return x.ravel() if isinstance(x, np.ndarray) else x


def _rows(x: Any, index: np.ndarray) -> Any:
    table = wrap("x", x)
    return table[index].to_native() if isinstance(table, nw.Series | nw.DataFrame) else x[index]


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
        dropped = [
            c for _, part, c in getattr(self.state, "transformers_", ())[-1:] if part == "drop"
        ]
        rest = self.state.transformers_[-1][0] == "remainder" if dropped else False
        return {c if c in names else names[c] for c in dropped[0]} if rest else set()

    @property
    def state(self) -> Any:
        return self.clone.value


@dataclasses.dataclass(frozen=True)
class Transformer(Step):
    """A clone is fitted as a `Pipeline` would fit it, with the weights if it takes any.

    Attributes:
        description: Equal for transformers that are alike.
    """

    transformer: Identical = dataclasses.field(compare=False)
    description: Hashable

    @staticmethod
    def of(transformer: Any) -> "Transformer":
        """The step as the transformer is now, whatever its parameters become."""
        from sklearn.base import clone

        return Transformer(Identical(clone(transformer)), _described(transformer))

    def learn(self, frame: Frame, inputs: Inputs) -> tuple[Learnt, Frame]:
        from sklearn.base import clone
        from sklearn.utils.validation import has_fit_parameter

        own = clone(self.transformer.value)
        trains, x = training_rows(type(own).__name__, frame, inputs), _given(frame, own)
        train, others = np.flatnonzero(trains), np.flatnonzero(~trains)
        weight, y = host(inputs.training_weight)[train], inputs.raw_y
        y = None if y is None else np.asarray(y)[train]
        y = y.ravel() if y is not None and y.shape[1:] == (1,) else y
        weighted = (weight != 1).any() and has_fit_parameter(own, "sample_weight")
        seen, options = _rows(x, train), {"sample_weight": weight} if weighted else {}
        # A target encoder gives its training rows other values than `transform` would.
        if hasattr(own, "fit_transform"):
            features = own.fit_transform(seen, y, **options)
        else:
            features = own.fit(seen, y, **options).transform(seen)
        learnt = Transformed(Identical(own), _names(own, frame.names))
        if len(others):
            learnt.framed(features, len(train))
            features = _stacked(features, own.transform(_rows(x, others)))
            features = _rows(features, np.argsort(np.concatenate([train, others])))
        return learnt, learnt.framed(features, len(frame))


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
