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
from jaxml._input.subsets import rows_of, targets_of
from jaxml._runtime.trees import Identical, frozen, host, static
from jaxml.preprocessing._composites import columns_read, first_step, fit_transform
from jaxml.preprocessing._step import Learnt, Step, require_concrete, training_rows


def is_transformer(step: Any) -> bool:
    """Whether an object follows scikit-learn's conventions for one."""
    return not isinstance(step, type) and hasattr(step, "fit") and hasattr(step, "transform")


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
    first = first_step(transformer)
    if hasattr(first, "__sklearn_tags__") and not get_tags(first).input_tags.two_d_array:
        x = table[:, 0].to_native() if isinstance(table, nw.DataFrame) else x
        return x.ravel() if isinstance(x, np.ndarray) else x
    if isinstance(table, nw.Series):
        return table.to_frame().to_native()
    return x.reshape(len(x), 1) if isinstance(x, np.ndarray) else x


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
        return set(names) - columns_read(self.state, names)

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
        features = fit_transform(fitted, rows_of(x, train), y, weight)
        learnt = Transformed(Identical(fitted), _names(fitted, frame.names))
        if len(others):
            learnt.framed(features, len(train))
            features = _stacked(features, fitted.transform(rows_of(x, others)))
            features = rows_of(features, np.argsort(np.concatenate([train, others])))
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
