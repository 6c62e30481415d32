"""The steps of a model that goes on from an earlier fit, and so learn nothing new."""

import dataclasses

import numpy as np

from jaxml._core.contracts import Predictor
from jaxml._data.inputs import Inputs
from jaxml._input.checks import is_traced
from jaxml._input.frames import Frame
from jaxml._input.tables import names_or_positions
from jaxml._runtime.trees import host
from jaxml.preprocessing._features import Features, Steps
from jaxml.preprocessing._step import Learnt, Step

OTHER_STEPS = (
    "init was fitted with other preprocessing, which gives its parameters their meaning. Give the "
    "model the same steps, or pass init=fit.params to learn these anew."
)


@dataclasses.dataclass(frozen=True, eq=False)
class _Kept(Step):
    """Stands for a `step` that has already `learnt`."""

    step: Step
    learnt: Learnt

    def learn(self, frame: Frame, inputs: Inputs) -> tuple[Learnt, Frame]:
        features, unseen, notes = self.learnt.read(frame, inputs)
        if np.any(unseen & (is_traced(inputs.weight) or host(inputs.weight) > 0)):
            raise ValueError(f"init has no term for {notes[0]}, which its rows lacked.")
        # Only by running it can one tell that it is no other formula, and that no level is absent.
        old, new = _names(features), _names(self.step.learn(frame, inputs)[1])
        if old != new:
            raise ValueError(
                "init was fitted with other preprocessing, or to rows with other levels or gaps: "
                f"only it or these rows have the terms {sorted(old ^ new)!r:.200}. Use the same "
                "steps, and rows that have every level."
            )
        return self.learnt, features


def _names(features: Frame) -> set[str]:
    return set(names_or_positions(features.names, features.width))


def kept_steps(steps: Steps, earlier: Predictor) -> Steps:
    """The steps, of which those that learn give what they learnt for the `earlier` fit."""
    features = getattr(earlier, "features", None)
    if not isinstance(features, Features):
        return steps
    if len(steps) != len(features.steps):
        raise ValueError(OTHER_STEPS)
    pairs = zip(steps, features.steps, strict=True)
    return tuple(_Kept(step, learnt) if step.learns else step for step, learnt in pairs)
