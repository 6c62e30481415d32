"""Gives a custom model its rows as numbers, from a table or from series of labels."""

from typing import Any

import jax
import numpy as np

from jaxml._data.inputs import Inputs, SeriesLevels
from jaxml._input.checks import is_traced
from jaxml._input.frames import Frame
from jaxml._programs import memory
from jaxml._runtime.trees import Identical, frozen, host, static
from jaxml.preprocessing._features import Features, Steps, steps_of
from jaxml.preprocessing._rows import RowFunction, RowPreprocessor
from jaxml.preprocessing._traced import Preprocessor, as_preprocessor


def fixed_steps(preprocess: Any) -> Steps:
    """Reads `preprocess=` for a model that has no penalty to give random effects and smooths."""
    steps = steps_of(preprocess)
    if any(step.has_strengths for step in steps):
        raise ValueError(
            "Only a linear model takes a formula's random effects and smooths. Use models.glm, or "
            "write them as parameters, and name those in integrate=."
        )
    return steps


def split_steps(preprocess: Any) -> tuple[Steps, Preprocessor | None]:
    """The steps up to the last that needs a table, and those after it, which are traced."""
    steps = fixed_steps(preprocess)
    traced = [isinstance(step, RowFunction | RowPreprocessor) for step in steps]
    if all(traced):
        return (), as_preprocessor(preprocess)
    end = len(steps) - traced[::-1].index(False)
    rest = [getattr(step, "function", None) or step.preprocessor for step in steps[end:]]  # type: ignore[attr-defined]
    return steps[:end], as_preprocessor(rest or None)


@frozen
class Reader:
    """What a fit keeps in order to make numbers of new rows.

    Attributes:
        features: For a table, what its steps and its encoding learnt.
        levels: For a tuple or dict, those of each series of labels.
    """

    features: Features | None
    levels: SeriesLevels = static(default=())

    @staticmethod
    def learn(steps: Steps, inputs: Inputs) -> tuple["Reader | None", Inputs]:
        """The reader, or None if `x` is numbers already, and the inputs with those numbers."""
        x = inputs.features
        if steps or (isinstance(x, Frame) and (x.is_sparse or inputs.has_labels)):
            features, design = Features.learn(steps, inputs)
            return Reader(features), _with_dense(design, inputs)
        return Reader(None, inputs.levels) if inputs.levels else None, inputs

    def read(self, inputs: Inputs, fitted: bool = False) -> Inputs:
        """New rows or, if `fitted`, the fit's own, which can have no new level."""
        if self.features is None:
            return inputs if inputs.levels == self.levels else inputs.with_x(self._recoded(inputs))
        rows = self.features.read(inputs)
        if not fitted:
            rows.warn()
        elif (
            rows.unknown.any(axis=1) & (is_traced(inputs.weight) or host(inputs.weight) > 0)
        ).any():
            raise ValueError(f"These are not the fit's rows, which had no {rows.notes[0]}.")
        return _with_dense(rows.design, inputs)

    def _recoded(self, inputs: Inputs) -> Any:
        """Each label as its code in the fit. Numbers are codes, unless its levels were numbers."""
        known, given = dict(self.levels), dict(inputs.levels)

        def recode(path: jax.tree_util.KeyPath, codes: Any) -> Any:
            name = "x" + jax.tree_util.keystr(path)
            places = {level: code for code, level in enumerate(known.get(name, ()))}
            if (labels := given.get(name)) is None:
                if not any(isinstance(level, int | float) for level in places):
                    return codes
                values, codes = np.unique(codes, return_inverse=True)
                labels = tuple(values.tolist())
            new = np.array([places.get(level, -1) for level in labels], np.int32)[codes]
            if (new < 0).any():
                level = labels[codes[np.argmin(new)]]
                raise ValueError(
                    f"{name} holds {level!r:.60}, which had no code in the fit. Give the series a "
                    "categorical dtype that lists every level, and fit again."
                )
            return new.astype(np.int64 if inputs.precision.dtype == np.float64 else np.int32)

        return jax.tree.map_with_path(recode, inputs.x)


def _with_dense(design: Any, inputs: Inputs) -> Inputs:
    def dense() -> Any:
        (n, d), size = design.shape, inputs.precision.dtype.itemsize
        what, remedy = f"A dense x of {n:,} x {d:,}", "Pass its labels as series in a dict."
        memory.require_room(3 * n * d * size, memory.on_host(), what, remedy)
        return design.dense()

    return inputs.with_x(inputs.shared((Identical(design), "dense"), dense))
