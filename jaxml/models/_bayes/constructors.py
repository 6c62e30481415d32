"""Classifiers that model each class's rows and apply Bayes' rule."""

from typing import Any

from jax.typing import ArrayLike

from jaxml._core.contracts import Model
from jaxml._data import classes as _classes
from jaxml._input import tables
from jaxml._input.checks import count, one_of
from jaxml._input.domains import NONNEGATIVE, POSITIVE, PROBABILITY
from jaxml._runtime.options import hyperparameter
from jaxml.models._bayes.counted_classes import CountedClasses
from jaxml.models._bayes.gaussian_classes import GaussianClasses

_OPTIONS = {
    "gaussian": ("shrinkage", "unlabelled_weight"),
    "categorical": ("smoothing", "categories"),
    "multinomial": ("smoothing",),
    "bernoulli": ("smoothing",),
}
_FORMS = {"linear": "tied", "quadratic": "full", "diagonal": "diagonal"}


def _named(priors: Any) -> Any:
    """A series that is indexed by class, such as `y.value_counts()`, as a dict."""
    keys = tables.keys_of(priors)
    return priors if keys is None else dict(zip(keys, priors, strict=True))


def discriminant(
    kind: str = "linear",
    *,
    shrinkage: ArrayLike = 0.0,
    priors: Any = None,
    classes: Any = None,
    unlabelled_weight: ArrayLike = 1.0,
    floor: ArrayLike = 1e-9,
    tol: ArrayLike = 1e-8,
    max_steps: int = 2000,
) -> Model:
    """Discriminant analysis: one Gaussian per class. Predictions do not depend on units.

    `fit.params` is a `Gaussians`, with weighted maximum-likelihood (ddof 0) covariances. A column
    that is constant in the training rows is ignored. Given `labelled=`, the fit goes on from the
    labelled rows' estimate to maximise the likelihood of all the rows by EM.

    Args:
        kind: `"linear"` pools the classes' covariances, and `"quadratic"` does not. `"diagonal"`
            is Gaussian naive Bayes.
        shrinkage: From 0 to 1: how far to move each covariance towards the diagonal matrix of the
            pooled variances.
        priors: The classes' probabilities, in their order or as a dict by label. They are
            normalised. By default, the classes' shares of the training weight.
        classes: The labels or their number, if `y` is traced or does not show them all.
        unlabelled_weight: Multiplies the weight of each unlabelled row.
        floor: The least variance, as a fraction of the pooled one. A fit that is on it is rank
            deficient, and will predict better with some shrinkage.
        tol: EM stops when a step changes the mean log-likelihood by less than this.
        max_steps: The limit on EM's steps.

    Examples:
        >>> import jaxml as jm
        >>> fit = jm.fit(discriminant(), [0, 2, 4, 6], ["low", "low", "high", "high"])
        >>> jm.predict(fit, [3]).round(6).tolist()
        [[0.5, 0.5]]
    """
    one_of("kind", kind, tuple(_FORMS))
    return GaussianClasses(
        hyperparameter("shrinkage", shrinkage, PROBABILITY),
        hyperparameter("unlabelled_weight", unlabelled_weight, NONNEGATIVE),
        hyperparameter("floor", floor, POSITIVE),
        hyperparameter("tol", tol, NONNEGATIVE),
        _named(priors),
        _FORMS[kind],
        count("max_steps", max_steps),
        _classes.declared(classes),
    )


def naive_bayes(
    family: str = "gaussian",
    *,
    smoothing: ArrayLike | None = None,
    shrinkage: ArrayLike | None = None,
    priors: Any = None,
    classes: Any = None,
    categories: int | None = None,
    unlabelled_weight: ArrayLike | None = None,
) -> Model:
    """Naive Bayes: the columns are independent within each class.

    The Gaussian family is `discriminant("diagonal")`, and learns from unlabelled rows too. The
    others leave such rows out, and their `fit.params` is a `Frequencies`.

    Args:
        family: `"gaussian"`; `"categorical"`, for codes from 0; `"multinomial"`, for counts; or
            `"bernoulli"`, for 0 and 1.
        smoothing: For the discrete families, what to add to every count. By default 1.
        shrinkage: For the Gaussian family, how far to move each variance towards the pooled one,
            from 0, the default, to 1.
        priors: The classes' probabilities, in their order or as a dict by label. By default,
            their shares of the training weight.
        classes: The labels or their number, if `y` is traced or does not show them all.
        categories: The number of codes in every column, which a traced `x` needs. By default a
            column's codes run up to the largest in the training rows. A larger code is ignored.
        unlabelled_weight: For the Gaussian family, multiplies each unlabelled row's weight.

    Examples:
        >>> import jaxml as jm
        >>> fit = jm.fit(naive_bayes("multinomial"), [[3, 0], [0, 3]], ["ham", "spam"])
        >>> jm.predict(fit, [[0, 1]]).round(6).tolist()
        [[0.2, 0.8]]
    """
    one_of("family", family, tuple(_OPTIONS))
    options: dict[str, Any] = {
        "smoothing": smoothing,
        "shrinkage": shrinkage,
        "categories": categories,
        "unlabelled_weight": unlabelled_weight,
    }
    options = {name: value for name, value in options.items() if value is not None}
    for name in options:
        if name not in _OPTIONS[family]:
            raise ValueError(
                f"{name} does not apply to the {family} family, which takes {_OPTIONS[family]}."
            )
    if family == "gaussian":
        return discriminant("diagonal", priors=priors, classes=classes, **options)
    return CountedClasses(
        hyperparameter("smoothing", options.get("smoothing", 1.0), NONNEGATIVE),
        _named(priors),
        family,
        None if categories is None else count("categories", categories),
        _classes.declared(classes),
    )
