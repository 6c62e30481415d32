"""Traces a model's functions for one call, and gathers the snapshots that its fit will keep."""

from collections.abc import Callable
from typing import Any

from jaxml._data.inputs import Inputs
from jaxml._programs.staging import Staged
from jaxml._runtime.snapshots import Snapshots, recall


class Stager:
    """`stage` for named functions. Those with earlier `snapshots` stay as they were."""

    def __init__(self, inputs: Inputs, snapshots: Snapshots) -> None:
        self.inputs, self.snapshots = inputs, dict(snapshots)

    def __call__(self, name: str, function: Callable[..., Any], *args: Any) -> Staged:
        if name not in self.snapshots:
            self.snapshots[name] = self.inputs.snapshot(function, *args)
        return recall(self.snapshots[name], function, *args)
