"""The parameters that a family fits beside the coefficients, such as thresholds."""

from typing import NamedTuple

import numpy as np

from jaxml._core.coefficients import Coefficients, LinearParams
from jaxml._data.classes import Classes
from jaxml._math.arrays import Array


class ExtraDerivatives(NamedTuple):
    """The loss's derivatives, in coordinates for `k` extra parameters.

    Attributes:
        scores: Each row's first derivatives, shape `(k, n)`.
        mixed: The derivatives of `scores` in the row's `z`.
        hessian: The weighted sum of the second derivatives.
    """

    scores: Array
    mixed: Array
    hessian: Array


class Extra:
    """A family's extra parameters. This class has none, and a subclass describes some.

    Solvers see the profile loss, which `Family.on` gives: that at the best extra parameters for
    each linear predictor. It couples the rows. `Family.given` fixes them at a fit's.

    Attributes:
        params: The type of a fit's parameters, in which they follow the intercept.
        shape: The extra parameters' shape, or None if a fit keeps none.
        positive: Whether the extra parameters are positive, and so fitted as logarithms.
        replaces_intercept: Whether they take up any shift of the linear predictor.
        implicit: Whether they are found anew on any rows, as Cox's baseline hazard is. Held-out
            rows are then scored by what they add to the training rows' loss.
    """

    params: type[LinearParams] = Coefficients
    shape: tuple[int, ...] | None = None
    positive = False
    replaces_intercept = False
    implicit = False

    def names(self, classes: Classes | None) -> list[str]:
        """What a table calls them."""
        return []

    def derivatives(
        self, params: LinearParams, z: Array, y: Array, weight: Array
    ) -> ExtraDerivatives:
        """The loss's derivatives at a fit, given its linear predictor, shape `(n,)`."""
        none = np.zeros((0, len(z)), z.dtype)
        return ExtraDerivatives(none, none, none[:, :0])

    def log_prior(self, params: LinearParams) -> Array | float:
        """Their prior when they are sampled. A fit has none."""
        return 0.0

    def fitted(self, fit: Coefficients, z: Array, y: Array, weight: Array) -> LinearParams:
        """The `params` at an optimum of the profile loss, given its linear predictor."""
        return fit

    def judged(
        self, params: LinearParams, status: Array, shrinks: Array
    ) -> tuple[LinearParams, Array]:
        """Some fits and their true statuses, given whether their penalty `shrinks` every term."""
        return params, status
