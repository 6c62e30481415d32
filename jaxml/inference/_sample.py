"""The distribution of a sample, in one call."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxml import fitting, likelihoods
from jaxml._core.contracts import Model
from jaxml._core.fit import Fit
from jaxml._data.inputs import column
from jaxml._input import tables
from jaxml._input.checks import require
from jaxml._input.indexes import require_one_order
from jaxml._input.labels import (
    categories_of,
    in_order,
    positions,
    require_one_spelling,
    require_own_order,
)
from jaxml._input.unboxing import comparable
from jaxml.models._custom.distribution import Distribution, distribution

_OF_LABELS = likelihoods.bernoulli, likelihoods.categorical, "bernoulli", "categorical"


def encoded(model: Model, sample: Any) -> Any:
    """A sample of a distribution's labels as their positions. Anything else is left alone."""
    if not isinstance(model, Distribution) or model.labels is None:
        return sample
    sample, labels = column("y", tables.read("y", sample)), comparable(model.labels)
    sample = comparable(sample) if isinstance(sample, np.ndarray) else sample
    require(np.isin(sample, labels), "y", sample, f"be one of {model.labels}")
    return positions(sample, labels)


def fit_distribution(
    family: Callable[..., jax.Array],
    y: Any,
    *,
    weight: Any = None,
    log_prior: Callable[[Any], Any] | None = None,
    classes: Any = None,
    **fixed: Any,
) -> Fit:
    """The maximum-likelihood estimate of a distribution or, with `log_prior`, the MAP.

    This is `jm.fit(models.distribution(family, ...), y)`, which lists the parameters' names. Here a
    Bernoulli or categorical sample may also hold text labels, which `fit.classes` puts in order.
    `jm.laplace(fit, y)` gives standard errors.

    Args:
        family: A function of `jaxml.likelihoods`, or its name.
        y: The sample, with one observation per row.
        weight: One per row, such as the counts of a histogram.
        log_prior: A function of the dict of the parameters that are fitted.
        classes: The labels or their number, if `y` does not show them all.
        **fixed: Parameters that are known, such as `df=4` or a binomial's `trials=10`.

    Examples:
        >>> fit = fit_distribution(likelihoods.normal, [1, 2, 6], weight=[2, 1, 1])
        >>> {name: float(value.round(4)) for name, value in fit.params.items()}
        {'loc': 2.5, 'scale': 2.0616}
    """
    require_one_order(y=y, weight=weight, trials=fixed.get("trials"))
    sample, categories = tables.read("y", y), categories_of("y", y)
    reordered = categories.ordered and list(categories.levels) != sorted(categories.levels)
    if family in _OF_LABELS and classes is None and (reordered or sample.dtype.kind in "USMm"):
        classes = in_order(comparable(np.unique(sample)).tolist(), [categories])
        require_one_spelling("y", classes, [categories], listable=True)
    model = distribution(family, log_prior=log_prior, classes=classes, **fixed)
    require_own_order(getattr(model, "labels", None) or (), categories)
    return fitting.fit(model, encoded(model, sample), weight=weight)
