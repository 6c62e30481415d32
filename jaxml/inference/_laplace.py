"""Standard errors and evidence from the curvature at a fit."""

import contextlib
import dataclasses
import functools
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxml._core.contracts import Model
from jaxml._core.fit import Fit, check_fit
from jaxml._core.status import Status, usable
from jaxml._data.inputs import Inputs
from jaxml._input.checks import is_traced, one_of
from jaxml._input.indexes import require_one_order
from jaxml._math import threads
from jaxml._math.arrays import Array, Flag, namespace, running
from jaxml._runtime.copies import copied
from jaxml._runtime.failures import blanked
from jaxml._runtime.precision import in_float64
from jaxml._runtime.trees import host
from jaxml.constraints import OutsideError
from jaxml.families._kinked import AtKink
from jaxml.fitting import _training
from jaxml.inference._approximation import Laplace
from jaxml.inference._bindings import Bindings, bound_to, given_scale, require_likelihood
from jaxml.inference._curvature import MOST_PARAMETERS, Expansion, Soundness, expand
from jaxml.inference._density import fitted
from jaxml.inference._expansion import mode_for, placed_for
from jaxml.inference._sample import encoded
from jaxml.inference._sandwich import cluster_codes, sandwich_kind, with_bias, with_sandwich
from jaxml.inference._weights import observations, read_kind
from jaxml.models._custom.distribution import Distribution
from jaxml.models._custom.staged import BoundCustom
from jaxml.models._linear.model import GLM
from jaxml.penalties._effects import Effects

# With more parameters, factorising the Hessian repays BLAS's own threads.
_MOST_ON_ONE_THREAD = 1000
_DISPERSED = "normal", "gamma", "quasi"
# A negative log-likelihood's sandwich errors are taken to be within this factor of its plain ones.
_MOST_MISFIT = 10
# With fewer spare rows than this, the residuals may all be that small by chance.
_FEWEST_SPARE_ROWS = 3
_TIED = (
    "The residuals are tied, or too few lie near 0, so their density there cannot be estimated, "
    "and the quantile has no standard errors."
)
_KINKED = (
    "The fit has an L1 penalty or a Laplace prior, so its posterior is not near a normal one. "
    "Use jm.sample instead."
)
NOT_SMOOTH = (
    "The fit's penalty is not smooth, so its posterior is not near a normal one. Use "
    "jm.sample instead, if the penalty has a log_prior."
)
_REFUSALS = Soundness(
    same_data="The objective here is not the fit's. Pass the same x, y, weight and offset as to "
    "jm.fit. A step such as TargetEncoder, which treats its training rows apart, has no errors.",
    smooth=_KINKED,
    interior="The fit is on the edge of a constraint, where a normal approximation does not hold. "
    "Add a prior, or use jm.sample.",
    regular="The Hessian at the fit is singular or not positive definite: the loss has no "
    "curvature, some parameters are nearly redundant, or one is on the edge of a constraint. Drop "
    "a parameter or add a prior.",
    spare_rows="The data have no more rows than the fit has parameters, so the noise cannot be "
    "estimated.",
    stationary="The fit is not at the mode for these data. Pass the same x, y, weight and offset "
    "as to jm.fit, and let its solver converge.",
)


def laplace(
    fit: Fit,
    x: Any,
    y: Any = None,
    *,
    weight: Any = None,
    weight_kind: str | None = None,
    offset: Any = None,
    robust: bool | str = False,
    clusters: Any = None,
    scale: ArrayLike | None = None,
    information: str = "observed",
    labelled: Any = None,
) -> Laplace:
    """The normal approximation at a fit: standard errors, intervals and evidence.

    A parameter that the data do not determine has a NaN error, and the others keep theirs. It
    raises where the approximation does not hold: for a failed fit, an L1 penalty, a loss with no
    curvature, or a mode on the edge of a constraint. When traced, the results are then NaN.

    Args:
        fit: Of a generalised linear model, a distribution or a custom model. Unless the errors are
            robust, as a quantile's always are, a custom model's loss must be a negative
            log-likelihood or `losses.squared_error`, and a custom family needs `scale`.
        x: The features that it was fitted to.
        y: The targets that it was fitted to.
        weight: The fit's weights.
        weight_kind: Needed for weights other than 0 and 1. `"frequency"` for repeats of a row,
            `"precision"` for inverse variances or exposures, or `"sampling"` for survey weights,
            which give HC1 sandwich errors.
        offset: The fit's offsets.
        robust: True or `"HC0"` for sandwich errors; `"HC1"` scales them by `n / (n - k)`.
            `"HC2"` and `"HC3"` divide each squared residual by `1 - leverage` and by its square.
        clusters: A label per row. Gives sandwich errors that allow any dependence within each of
            the `G` clusters, scaled by `G / (G - 1) * (n - 1) / (n - k)`. Tests and intervals
            use Student's t on `G - 1` degrees of freedom. With two columns of labels, rows
            may depend on those that share either, and `G` is the smaller number.
        scale: The square root of the dispersion, or `"pearson"` to estimate it. By default it is
            estimated for least squares and the gamma and Tweedie families, and is 1 otherwise. For
            a loss of your own, `loss / scale**2` must be a negative log-likelihood. Without
            `scale`, a custom model is refused if its sandwich errors are typically over ten times
            its plain ones, or under a tenth. Traced data are not checked for that.
        information: `"observed"` uses the Hessian. `"expected"` uses Fisher's information, which
            differs for a link that is not canonical and for nonlinear least squares.
        labelled: False for the rows whose `y` is unknown.

    Examples:
        >>> import jaxml as jm
        >>> x, y = [1, 2, 3, 4, 5], [1, 3, 4, 8, 13]
        >>> laplace(jm.fit(jm.models.linear(), x, y), x, y).se.coef.round(4)
        array([0.4726])
    """
    one_of("robust", robust, (False, True, "HC0", "HC1", "HC2", "HC3"))
    one_of("information", information, ("observed", "expected"))
    if isinstance(scale, str):
        one_of("scale", scale, ("pearson",))
    require_one_order(x=x, y=y, weight=weight, offset=offset, labelled=labelled, clusters=clusters)
    check_fit(fit, offset)
    fit = dataclasses.replace(fit, solution=copied(fit.solution)).settled()
    model = _model_of(fit)
    sandwich = sandwich_kind(robust, clusters, weight_kind)
    if kinked := isinstance(model, GLM) and model.family.kinked:
        sandwich = sandwich or "HC0"
    x = encoded(model, fit.columns_of(x))
    float32 = functools.partial(fit.predictor.has_float32_params, fit.solution.params)
    float64 = in_float64(fit.solution.params)
    if (size := _size(fit, model, sandwich)) > MOST_PARAMETERS:
        raise ValueError(f"The fit has {size} parameters, and the limit is {MOST_PARAMETERS}.")
    small = size <= _MOST_ON_ONE_THREAD
    with (
        threads.one_blas_thread() if small else contextlib.nullcontext(),
        _training.reading(x, y, weight, offset, labelled, float32, float64) as inputs,
    ):
        kind, inputs = read_kind(weight_kind, inputs, sandwich=True)
        try:
            bindings, _ = bound_to(model, inputs, fit.params, kind)
        except OutsideError as error:
            raise ValueError(_REFUSALS.interior) from error
        if sandwich is None:
            _require_posterior(bindings, scale)
        noise = bindings.likelihood.noise
        pearson = isinstance(scale, str) or (scale is None and noise in _DISPERSED)
        known, residual_df = given_scale(None if pearson else scale, bindings, inputs), pearson
        if (effects := host(fit.predictor.effects)) is not None:
            _require_strengths(effects, bindings, sandwich, scale)
            if pearson and noise != "normal":  # The priors are in the units of this dispersion.
                known, pearson = inputs.floats(effects.dispersion**0.5), False
        codes = [] if clusters is None else cluster_codes(clusters, bindings, inputs)
        # With `l1`, even of 0, a solver's rank counts the coefficients that are not 0.
        rank = fit.rank if model is fit.predictor.model else None  # type: ignore[attr-defined]
        mode = mode_for(bindings, sandwich)
        arrays = placed_for(mode, bindings, inputs.floats(fit.objective), known, rank)
        # Only its author can vouch that a custom model's loss is a likelihood.
        presumed = getattr(bindings.model, "meaning", None) == "unknown" and scale is None
        presumed &= not (sandwich or isinstance(model, Distribution) or is_traced(arrays))
        expected, scored = information == "expected", "HC0" if presumed else sandwich
        with running(mode):
            expansion = expand(*arrays, expected=expected, pearson=pearson, sandwich=scored)
        expansion = expansion if mode else host(expansion)
        estimates, soundness = expansion.estimates, expansion.soundness
        if sandwich:
            soundness = soundness._replace(spare_rows=estimates.df > 1e-3)
        if kinked:
            _require_rows(bindings, estimates.n, inputs)
        _require(soundness, _REFUSALS._replace(regular=_TIED) if kinked else _REFUSALS, fit)
        if presumed and not is_traced(expansion):
            _require_units(expansion, host(bindings.data.weight), kind)
        if sandwich:
            with running(mode):
                estimates = with_sandwich(expansion, bindings, sandwich, codes, inputs)
            if effects is not None:
                estimates = with_bias(estimates, expansion)
        elif not residual_df:
            df = namespace(estimates.df).full_like(estimates.df, np.inf)
            estimates = estimates._replace(df=df)
        complete = _has_likelihood(bindings, scale, known)
        estimates = estimates._replace(
            log_likelihood=blanked(complete, estimates.log_likelihood),
            log_evidence=blanked(complete, estimates.log_evidence),
        )
        flags = [*soundness, usable(host(fit.solution.status)), inputs.valid]
        valid = functools.reduce(operator.and_, flags)
        kept = estimates, valid, expansion.span, _events(bindings)
        estimates, valid, span, events = inputs.deliver(kept, valid)
    if noise == "fixed" and scale is not None and (is_traced(complete) or not complete):
        noise = "none"
    space = getattr(bindings.model, "space", None)
    sandwich = "two-way" if len(codes) > 1 else sandwich
    sandwich = "Powell" if kinked and sandwich == "HC0" else sandwich
    weight_kind = None if weight is None else kind
    return Laplace(fit, estimates, valid, space, span, events, sandwich, noise, weight_kind)


def _model_of(fit: Fit) -> Model:
    """The model that a fit remembers, unless the fit alone shows that there is no approximation."""
    model = getattr(fit.predictor, "model", None)
    if model is None:
        raise ValueError(
            "fit must be of a generalised linear model, a custom model or a distribution."
        )
    if not getattr(getattr(model, "penalty", None), "smooth", True):
        raise ValueError(NOT_SMOOTH)
    if getattr(model, "l1", None) is not None:
        if is_traced(model.l1) or np.any(model.l1):
            raise ValueError(_KINKED)
        model = dataclasses.replace(model, l1=None)
    # Of two classes, an absent one leaves nothing to estimate.
    several = fit.predictor.kind == "logits" and not getattr(fit.predictor, "extra_names", None)
    worst = Status.CLASS_ABSENT if several else Status.RANK_DEFICIENT
    if not is_traced(fit.status) and fit.status > worst:
        raise ValueError(f"The fit has no standard errors, since its status is: {fit.status}.")
    return model


def _size(fit: Fit, model: Model, sandwich: str | None) -> int:
    """That of the Hessian. The targets of least squares share one, but not a sandwich's meat."""
    sizes = list(map(np.size, fitted(fit.solution.params)))
    shared = isinstance(model, GLM) and model.family.least_squares and not sandwich
    return sum(sizes) // (sizes[1] if shared else 1)


def _require_posterior(bindings: Bindings, scale: object) -> None:
    """Raises unless the fit is the mode of a posterior, as errors with no sandwich need."""
    require_likelihood(bindings, scale, "pass robust=True")
    model = bindings.model
    if bindings.likelihood.noise == "normal" and isinstance(model, BoundCustom):
        arrays = range(len(model.functions.start.shape.free))
        if any(map(model.functions.penalty.reads, arrays)):
            raise ValueError(
                "The fit weighs a prior against a squared error that has no noise scale, so it is "
                "not a posterior mode. Write the loss with likelihoods.normal, or pass robust=True."
            )


def _require_strengths(
    effects: Effects, bindings: Bindings, sandwich: str | None, scale: object
) -> None:
    """Raises if the options contradict the likelihood whose evidence set the strengths."""
    kind, weight = bindings.likelihood.weight_kind, host(bindings.data.weight)
    if sandwich and effects.random:
        raise ValueError(
            "Random effects take up the residuals that a sandwich measures, so their model has "
            "plain errors only. For robust, clustered or survey errors, drop those terms."
        )
    if scale is not None and (effects.dispersion is not None or scale != 1):
        raise ValueError(
            "The strengths of random effects and smooths rest on the fit's own dispersion, so "
            "leave scale out. For overdispersed counts, fit a negative binomial."
        )
    relative = kind == "sampling" or (kind == "precision" and effects.dispersion is not None)
    if relative and abs((mean := weight[weight > 0].mean()) - 1) > 0.01:
        raise ValueError(
            f"The weights have a mean of {mean:.4g}, and counted as repeats in the strengths of "
            f"the random effects and smooths. Divide {kind} weights by their mean, and fit again."
        )


def _require_units(expansion: Expansion, weight: Array, weight_kind: str) -> None:
    """Raises if the scores' variance is far from the curvature, as a likelihood's is not.

    A prior adds to neither, so it is left out of the plain errors here.
    """
    estimates = expansion.estimates
    assert expansion.scores is not None
    response = (estimates.jacobian @ expansion.inverse)[estimates.determined].astype(float)
    each = weight if weight_kind == "frequency" else weight**2
    sandwich = expansion.scores.times(response) ** 2 @ each
    whole = (response * estimates.jacobian[estimates.determined]).sum(axis=1)
    plain = whole - ((response @ expansion.prior) * response).sum(axis=1)
    if not (informed := plain > 100 * np.finfo(weight.dtype).eps * whole).any():
        return
    ratio = np.median(np.sqrt(sandwich[informed] / plain[informed]))
    if ratio > _MOST_MISFIT or (ratio < 1 / _MOST_MISFIT and estimates.df >= _FEWEST_SPARE_ROWS):
        raise ValueError(
            "The model's loss does not look like a negative log-likelihood of these data: its "
            f"sandwich errors are typically {ratio:.3g} times its plain ones. Use "
            "losses.squared_error for noise of unknown size, or pass robust=True. If it is one, "
            "pass scale=1."
        )


def _events(bindings: Bindings) -> Array | None:
    """How many survival times were not censored, if the family implies a baseline hazard."""
    if bindings.family is None or not bindings.family.extra.implicit:
        return None
    y, weight = host((bindings.data.y, bindings.data.weight))
    return (observations(bindings.likelihood.weight_kind, weight) * y[:, 1]).sum()


def _require_rows(bindings: Bindings, n: Array, inputs: Inputs) -> None:
    assert bindings.family is not None
    fewest = AtKink.of(*host((bindings.family, bindings.data.weight))).fewest_rows()
    least = "more" if is_traced(fewest) else f"at least {np.ceil(fewest):.0f}"
    rule = f"be {least} for this quantile to have standard errors"
    inputs.require(n >= fewest, "The number of observations", n, rule)


def _require(soundness: Soundness[Flag], refusals: Soundness[str], fit: Fit) -> None:
    for holds, refusal in zip(soundness, refusals, strict=True):
        if not is_traced(holds) and not holds:
            plain = is_traced(fit.status) or fit.status <= Status.FINISHED
            raise ValueError(refusal if plain else f"{refusal} The fit's status: {fit.status}.")


def _has_likelihood(bindings: Bindings, scale: object, known: Array) -> Flag:
    """Whether the weighted losses give a log-likelihood, constants included."""
    likelihood = bindings.likelihood
    if likelihood.noise in ("none", "quasi") or likelihood.weight_kind == "sampling":
        return False
    if likelihood.weight_kind == "precision" and not likelihood.takes_precisions:
        return False
    if likelihood.noise in ("normal", "gamma"):
        return True
    if scale is None:
        return likelihood.noise == "fixed"
    return not isinstance(scale, str) and known == 1
