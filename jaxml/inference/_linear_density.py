"""The density of a generalised linear model, in the coefficients of standardised columns."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxml._core.coefficients import Coefficients, LinearParams
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml._math.arrays import Array, namespace, on_host, put, stop_gradient
from jaxml._math.output import Output
from jaxml._math.row_passes import row_map, row_sum
from jaxml._math.special import HALF_LOG_TWO_PI
from jaxml._objective.elimination import Levels
from jaxml._objective.hessians import Curvature, Hessians
from jaxml._objective.linear import LinearObjective, RowGradients, as_theta
from jaxml._objective.rows import Rows
from jaxml._runtime.trees import frozen, host, static
from jaxml.families._extra import ExtraDerivatives
from jaxml.families._kinked import AtKink
from jaxml.inference._density import NO_FISHER, Density, Derivatives, Likelihood, Theta, raveled
from jaxml.inference._null_model import null_losses
from jaxml.inference._span import Span, gram_inverse, span_of
from jaxml.inference._weights import observations
from jaxml.models._linear.bound import BoundLinear
from jaxml.penalties._blocks import QuadraticBlock, QuadraticBlocks, RepeatedBlock
from jaxml.penalties._norms import L2

# A logit this far below the others has probability 0 and, unlike -inf, finite derivatives.
_UNDERFLOW = 1000


class _Basis(NamedTuple):
    """What turns coordinates into outputs.

    Attributes:
        rows: Each coordinate's outputs, or None if each is an output itself.
        live: Which coordinates have any effect.
    """

    rows: Array | None
    live: Array

    def outputs(self, coordinates: Array) -> Array:
        """Along the last axis."""
        return coordinates if self.rows is None else coordinates @ self.rows

    def coordinates(self, outputs: Array) -> Array:
        """Along the last axis."""
        return outputs if self.rows is None else outputs @ self.rows.T


def _bases(model: BoundLinear, present: Array, dtype: np.dtype) -> tuple[_Basis, _Basis]:
    """Identities or, for a softmax, Helmert's orthonormal contrasts of the present classes.

    Each absent class leaves a row of zeros.
    """
    xp, classes, identity = (
        namespace(present),
        len(present),
        _Basis(None, np.ones(len(present), bool)),
    )
    if not model.family.shift_invariant:
        return identity, identity
    earlier = np.tri(classes - 1, classes, dtype=dtype) * present[None]
    latest = np.eye(classes - 1, classes, 1, dtype=dtype) * earlier.sum(axis=1, keepdims=True)
    rows = (earlier - latest) * present[1:, None]
    squares = (rows**2).sum(axis=1)
    contrasts = _Basis(rows / xp.sqrt(xp.maximum(squares, 1))[:, None], squares > 0)
    # Unlike a normal prior, a Laplace prior does not factor into contrasts and their mean.
    return contrasts if model.linear.penalty.smooth else identity, contrasts


@row_map
def _shifted(rows: Rows, level: Array) -> Rows:
    return rows._replace(offset=rows.offset + level)


@row_map
def _without_absent(rows: Rows, present: Array) -> Rows:
    xp, far = namespace(rows, present), stop_gradient(rows.offset.min()) - _UNDERFLOW
    return rows._replace(offset=xp.where(present[:, None], rows.offset, far))


@frozen
class LinearDensity(Density[LinearParams]):
    """`theta` is a matrix of coefficients, any intercepts, and a step from any extra parameters.

    The step is always 0. Softmax logits sum to 0, so their coordinates are contrasts. The
    derivatives are for a smooth penalty, with which coefficients and intercepts share one basis.

    Attributes:
        objective: With the family's extra parameters fixed at those of `model.init`.
        present: False for each class of a softmax that has probability 0.
        bases: Those of the coefficients and of the intercepts.
        order: The design's columns in the order of `theta`.
        extra: The extra parameters, as one vector.
    """

    model: BoundLinear
    data: Data
    start: LinearParams
    objective: LinearObjective
    present: Array
    bases: tuple[_Basis, _Basis]
    order: np.ndarray
    extra: Array
    has_intercept: bool = static()
    likelihood: Likelihood = static()
    levels: Levels = static(default=Levels())
    copies: int = static(default=1)

    @staticmethod
    def of(model: BoundLinear, data: Data, likelihood: Likelihood) -> "LinearDensity":
        """The density, on either namespace."""
        linear = model.linear if model.init is None else model.linear.given(model.init)
        scaling = linear.scaling(data)
        data = data if on_host(data) and data.weight.all() else data.masked()
        objective = LinearObjective.of(linear, data, scaling)
        if isinstance(family := objective.family, AtKink):
            count = observations(likelihood.weight_kind, host(data.weight)).sum()
            objective = objective._replace(family=dataclasses.replace(family, count=count))
        shape, dtype, d = model.family.shape, data.weight.dtype, data.x.shape[1]
        start = model.init or Coefficients(np.zeros((d, *shape), dtype), np.zeros(shape, dtype))
        present = np.ones(model.family.outputs, bool)
        intercept = linear.intercept and not model.family.extra.replaces_intercept
        order = np.arange(1, 1 + d + intercept) % (1 + d)
        extra = raveled([np.zeros(0, dtype), *start[2:]])
        layout = present, _bases(model, present, dtype), order, extra, intercept
        return LinearDensity(model, data, start, objective, *layout, likelihood)

    def at(self, params: LinearParams, once: bool = False) -> "LinearDensity":
        xp, objective, present = namespace(self, params), self.objective, self.present
        copies = len(present) if once and objective.family.least_squares else 1
        width, levels = len(self.bases[0].live) // copies, Levels()
        if not objective.family.couples_rows:
            levels = Levels.of(self.data.x.factors, self.model.linear.penalty, width)
        rows, scaling = objective.rows, self.scaling
        if levels.stop:  # Centring a factor's levels would fill in their block of the Hessian.
            terms = np.arange(len(scaling.center)) * width
            inside = (levels.start <= terms) & (terms < levels.stop) & scaling.varies
            scaling = dataclasses.replace(scaling, center=xp.where(inside, 0, scaling.center))
            rows = Rows.standardized(self.data, scaling)
            objective = objective._replace(scaling=scaling)
        if self.model.family.extra.replaces_intercept:
            rows = _shifted(rows, objective.from_user(params)[0, :, :1])
        if self.model.family.shift_invariant:
            present = params.intercept != -np.inf
            rows = _without_absent(rows, present)
        objective = objective._replace(rows=rows)
        bases = _bases(self.model, present, self.data.weight.dtype)
        return dataclasses.replace(
            self, objective=objective, present=present, bases=bases, levels=levels, copies=copies
        )

    def params(self, theta: Theta) -> Coefficients:
        return self.objective.to_user(self._working(theta))

    def coordinates(self, params: LinearParams) -> Theta:
        present = self.present.reshape(params.intercept.shape)
        level = namespace(present, params).where(present, params.intercept, 0)
        working = self.objective.from_user(Coefficients(params.coef, level))[0].T
        slopes, levels = self.bases
        theta = [slopes.coordinates(working[1:]), levels.coordinates(working[0])][
            : 1 + self.has_intercept
        ]
        return theta + [np.zeros(a.size, a.dtype) for a in params[2:]]

    def jacobian(self, theta: Theta) -> Array:
        xp, factor, dtype = namespace(theta), self.scaling.factor, self.data.weight.dtype
        coef = np.eye(len(factor), len(self.order), dtype=dtype) * factor[:, None]
        level = np.eye(1, len(self.order), len(factor), dtype=dtype)
        linear = xp.concatenate([coef, level - self.scaling.center[None] @ coef])
        if (outputs := len(self.present) // self.copies) > 1:
            linear = xp.kron(linear, self.bases[0].coordinates(np.eye(outputs, dtype=dtype)))
        if not (k := self.extra.size):
            return linear
        absorbed = self.model.family.extra.replaces_intercept * linear[-1:]
        linear = xp.concatenate([linear[:-1], linear[-1:] - absorbed, -absorbed.repeat(k, 0)])
        of_extra = xp.pad(xp.diag(self._extra_units), [(len(linear) - k, 0), (0, 0)])
        return xp.hstack([linear, of_extra])

    def log_jacobian(self, theta: Theta) -> Array:
        xp = namespace(self.scaling, self.extra)
        logs = self.live(theta)[0] * xp.log(self.scaling.scale)[:, None]
        return xp.log(self._extra_units).sum() - logs.sum()

    def losses(self, theta: Theta) -> Array:
        losses = self.likelihood.factor * self.objective.row_losses(self._working(theta))
        return losses.T if self.likelihood.scale_shape else losses.sum(axis=0)

    def derivatives(self, theta: Theta, expected: bool) -> Derivatives:
        xp, objective, working = namespace(self, theta), self.objective, self._working(theta)
        gradient = self.bases[0].coordinates(objective.gradient(working)[0].T)[self.order].ravel()
        # A kinked loss has a subgradient of 0 at its optimum.
        gradient = gradient * (self.likelihood.factor * (not objective.family.kinked))
        curvature, family = self._curvature(working, expected), self.model.family
        curvature = curvature if self.copies == 1 else Curvature(curvature.diagonal[:1])
        hessian = self._in_coordinates(objective.hessian(curvature))
        prior = self._in_coordinates(Hessians(objective.penalty.matrix()[None]))
        if not (k := self.extra.size):
            alike = family.outputs == 1 or family.least_squares
            is_gram = alike and not (family.couples_rows or family.kinked)
            return Derivatives(gradient, hessian, prior, curvature if is_gram else None)
        extra, weight = self._extra_derivatives(working), self.data.weight
        mixed = objective.rows.transpose_times(weight[None] * extra.mixed)[:, self.order]
        gradient = xp.append(gradient, extra.scores @ weight)
        hessian = xp.block([[hessian, mixed.T], [mixed, extra.hessian]])
        return Derivatives(gradient, hessian, xp.pad(prior, (0, k)))

    @row_map
    def scores(self, theta: Theta) -> RowGradients:
        working = self._working(theta)
        scores = self.objective.row_gradients(working, self.order)
        if scores.slopes is None:
            return scores
        slopes = self.likelihood.factor * self.bases[0].coordinates(scores.slopes.T).T
        return scores._replace(slopes=slopes, dense=self._extra_derivatives(working).scores)

    def penalty(self, theta: Theta) -> Array:
        return self.likelihood.factor * self.objective.penalty.value(self._working(theta))[0]

    def log_prior(self, theta: Theta, scale: Array) -> Array:
        """The penalty over the dispersion, normalised. At any scale, its mode is the fit's."""
        xp, scaled, live = (
            namespace(theta, scale, self.model),
            self.objective.penalty,
            self.live(theta)[0],
        )
        model, coef = self.model.linear, xp.where(live, theta[0], 0)
        penalty = (
            L2(xp.asarray(model.penalty.ridge(), coef.dtype)) if scaled.smooth else model.penalty
        )
        precision = xp.broadcast_to(self.likelihood.factor / scale**2, coef.shape)
        logs = penalty.log_prior((coef * scaled.unit[0].T)[..., None], precision[..., None])[..., 0]
        if model.standardize:
            logs = (
                logs + (xp.atleast_2d(penalty.confines()) * xp.log(self.scaling.unit(True))[None]).T
            )
        total = xp.where(put(live, scaled.blocks.terms - 1, False), logs, 0).sum()
        plain = tuple(block for block in scaled.blocks.blocks if isinstance(block, QuadraticBlock))
        if plain:
            total += self._log_prior_of_blocks(
                QuadraticBlocks(scaled.blocks.size, plain), coef, precision[0]
            )
        for block in scaled.blocks.blocks:
            if isinstance(block, RepeatedBlock):
                total += self._log_prior_of_effect(block, coef[block.index - 1].T, precision[0])
        return total

    def _log_prior_of_effect(self, block: RepeatedBlock, coef: Array, precision: Array) -> Array:
        xp = namespace(self, coef, precision)
        log_det = (
            xp.linalg.slogdet(block.cells)[1].sum()
            + 2 * xp.log(self.scaling.scale[block.index - 1]).sum()
        )
        logs = log_det / 2 + len(block.terms) * (xp.log(precision) / 2 - HALF_LOG_TWO_PI)
        squares = (coef * block.times(coef)).sum(axis=1)
        return xp.where(self.bases[0].live, logs, 0).sum() - squares @ precision / 2

    def _log_prior_of_blocks(self, blocks: QuadraticBlocks, coef: Array, precision: Array) -> Array:
        """A normal prior, which is flat in the directions that the blocks and the ridge miss."""
        xp, penalty, terms = (
            namespace(self, coef, precision),
            self.objective.penalty,
            blocks.terms - 1,
        )
        coef = coef[terms]
        matrix = blocks.restricted(terms + 1) + xp.diag(penalty.ridge[0, 0, terms + 1])
        scale = (self.scaling.scale * self.scaling.varies)[terms]
        values = xp.linalg.eigvalsh(matrix * xp.outer(scale, scale))
        proper = values > len(values) * xp.finfo(values.dtype).eps * values[-1]
        logs = xp.log(xp.outer(xp.where(proper, values, 1), precision)) / 2 - HALF_LOG_TWO_PI
        counted = proper[:, None] & self.bases[0].live[None]
        squares = (coef * (matrix @ coef)).sum(axis=0)
        return xp.where(counted, logs, 0).sum() - squares @ precision / 2

    @row_sum
    def leverages(self, curvature: Curvature | None, inverse: Array) -> Array:
        if curvature is None:
            return super().leverages(curvature, inverse)
        return self.objective.leverages(curvature, self._by_column(inverse))

    @row_map
    def span(self, curvature: Curvature | None, inverse: Array) -> Span:
        # `at` has moved other terms into the objective's offset.
        rows, free = Rows.of(self.objective.rows.design, self.data), self.objective.free[0, 0]
        if curvature is not None:
            weight = rows.weight * curvature.diagonal[0]
            return span_of(rows, free, weight, self._by_column(inverse))
        weight = (rows.weight > 0).astype(inverse.dtype)
        return span_of(rows, free, weight, gram_inverse(stop_gradient(rows.design), free, weight))

    def deviances(self, losses: Array) -> Array | None:
        weight, shape = self.data.weight, self.likelihood.scale_shape
        if (least := self.objective.family.least_loss(self.objective.rows.y)) is None:
            return None
        null = null_losses(self.model.linear, self.data) @ weight
        null = null.reshape(shape) if shape else null.sum()
        both = namespace(null, losses).stack([weight @ losses, null])
        return 2 * (both - weight @ least[0].astype(weight.dtype))

    def pearson(self, theta: Theta, losses: Array) -> Array:
        family, working = self.objective.family, self._working(theta)
        if family.noise == "normal" or family.outputs > 1:
            return super().pearson(theta, losses)
        z = self.objective.predictor(working)[0]
        if family.noise == "gamma":
            return (self.data.y / Output(family.kind, family.output(z[0])).mean - 1) ** 2
        if (variance := family.information(z, self.objective.rows.y)) is None:
            return super().pearson(theta, losses)
        slope = self.objective.slopes(working)
        return (slope**2 / namespace(slope).where(slope == 0, 1, variance))[0]

    def live(self, theta: Theta) -> Theta:
        slopes, levels = (basis.live for basis in self.bases)
        linear = [self.scaling.varies[:, None] & slopes[None], levels][: 1 + self.has_intercept]
        return [*linear, self.extra < np.inf][: len(theta)]

    def nullity(self, rank: Array | None) -> Array | None:
        if rank is None:
            return None
        outputs = self.bases[1].live.sum() // self.copies
        return (self.has_intercept + self.scaling.varies.sum() - rank) * outputs

    def undetermined(self) -> Array:
        outputs = self.present & self.bases[1].live.any()
        coef = (self.scaling.varies | self.scaling.held)[:, None] & outputs[None]
        return ~raveled([coef, outputs | (not self.has_intercept), self.extra < np.inf])

    @property
    def constants(self) -> Array:
        scaling = stop_gradient(self.scaling)
        return namespace(scaling).where(scaling.varies | scaling.held, np.nan, scaling.center)

    @property
    def scaling(self) -> Scaling:
        """The centres and scales of the objective's columns."""
        assert self.objective.scaling is not None
        return self.objective.scaling

    def _by_column(self, inverse: Array) -> Array:
        """The first output's part of an inverse Hessian, for the design's `p` columns."""
        outputs, p = self.model.family.outputs // self.copies, self.objective.rows.design.shape[1]
        first = self.likelihood.factor * inverse[::outputs, ::outputs]
        return put(np.zeros((p, p), inverse.dtype), (self.order[:, None], self.order), first)

    @property
    def _extra_units(self) -> Array:
        """The extra parameters' derivatives in their coordinates."""
        extra = self.extra
        return namespace(extra).where((extra < np.inf) & self.model.family.extra.positive, extra, 1)

    def _extra_derivatives(self, working: Array) -> ExtraDerivatives:
        z, rows = self.objective.predictor(working)[0, 0], self.objective.rows
        return self.model.family.extra.derivatives(self.start, z, rows.y, rows.weight)

    def _curvature(self, working: Array, expected: bool) -> Curvature:
        """The loss's curvature. A kinked family estimates the expected one in any case."""
        family, y = self.objective.family, self.objective.rows.y
        if not expected or family.kinked:
            return self.objective.curvature(working)
        if self.model.family.couples_rows:
            raise ValueError("This model has no information='expected'. Use 'observed'.")
        z = self.objective.predictor(working)[0]
        if (information := family.information(z, y)) is None:
            raise ValueError(NO_FISHER)
        return Curvature(information, family.coupling(z, y))

    def _in_coordinates(self, hessians: Hessians) -> Array:
        """A Hessian in the working coefficients, as one in the linear part of `theta`."""
        matrices, (basis, live) = hessians.matrices, self.bases[0]
        size, outputs = len(live) // self.copies, len(self.present) // self.copies
        p, terms = self.objective.rows.design.shape[1], len(self.order)
        if matrices.shape[-1] == outputs * p:
            blocks = matrices.reshape(outputs, p, outputs, p).transpose(1, 3, 0, 2)
        else:
            same = np.eye(outputs, dtype=bool)[None, None]
            blocks = matrices.transpose(1, 2, 0)[..., None] * same
        blocks = blocks.take(self.order, 0).take(self.order, 1)
        if basis is not None:
            blocks = basis[None, None] @ blocks @ basis.T[None, None]
        return self.likelihood.factor * blocks.swapaxes(1, 2).reshape(terms * size, terms * size)

    def _working(self, theta: Theta) -> Array:
        """The objective's coefficients."""
        xp, (slopes, levels) = namespace(self.scaling, theta), self.bases
        level = (
            levels.outputs(theta[1])
            if self.has_intercept
            else xp.zeros(len(self.present), theta[0].dtype)
        )
        coef = slopes.outputs(xp.where(self.scaling.varies[:, None], theta[0], 0))
        return as_theta(Coefficients(coef, level))
