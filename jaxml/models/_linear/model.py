"""A generalised linear model, and how it binds to data."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxml._core.coefficients import Coefficients, LinearParams
from jaxml._core.contracts import Bound, Model, Predictor, Solver
from jaxml._data.classes import Classes
from jaxml._data.designs import Design
from jaxml._data.encoding import Encoding
from jaxml._data.factors import levels
from jaxml._data.inputs import Inputs
from jaxml._data.reading import shaped, shaped_offset
from jaxml._data.rows import Data
from jaxml._data.stager import Stager
from jaxml._input.checks import is_traced
from jaxml._input.tables import names_or_positions
from jaxml._math.arrays import Array
from jaxml._objective.model import PenalizedLoss
from jaxml._runtime.copies import copied
from jaxml._runtime.rounding import is_wide
from jaxml._runtime.snapshots import Snapshots
from jaxml._runtime.trees import Identical, frozen, host, static
from jaxml.families import Family
from jaxml.families._cox import Cox
from jaxml.families._custom import Custom
from jaxml.families._overdispersed import Overdispersed
from jaxml.families._weighted import ClassWeight, ClassWeighted
from jaxml.models._linear.absorbed import require_informed
from jaxml.models._linear.bound import BoundLinear
from jaxml.models._linear.predictor import LinearPredictor
from jaxml.penalties import Penalty
from jaxml.penalties._blocks import QuadraticBlocks
from jaxml.penalties._bounds import by_term
from jaxml.penalties._effects import Effects, Span, covered
from jaxml.penalties._group import Group
from jaxml.penalties._norms import L1, L2
from jaxml.penalties._quadratic import QuadraticForm
from jaxml.preprocessing._features import Features, Steps
from jaxml.preprocessing._kept import kept_steps
from jaxml.solvers._evidence.solver import Eliminating, estimated
from jaxml.solvers._glm.by_target import ByTarget
from jaxml.solvers._glm.concentration import BestConcentration
from jaxml.solvers._glm.exact import Exact
from jaxml.solvers._glm.rescaled import Rescaled


@frozen
class NamedStrengths:
    """An `l1` or `l2` that was given as a dict by column. Any other column gets 0."""

    names: tuple[Hashable, ...] = static()
    values: Array


@frozen
class GLM(Model):
    """A generalised linear model, whose leaves are its hyperparameters.

    Attributes:
        features: If a fit keeps it, what its steps and its encoding learnt. Its classes then have
            their order, whatever holds `y`.
        snapshots: If a fit keeps it, the user's functions as they were at the fit.
        effects: If a fit keeps it, the priors of its formula's random effects and smooths.
    """

    l2: Array
    l1: Array | None
    penalty: Penalty | None
    solver: Solver | None
    family: Family
    class_weight: ClassWeight | None
    standardize: bool = static()
    intercept: bool = static()
    classes: Classes | None = static()
    steps: Steps = static()
    features: Features | None = None
    snapshots: Snapshots = dataclasses.field(default_factory=dict, repr=False)
    effects: Effects | None = None

    def learns(self, inputs: Inputs) -> bool:
        balanced = self.class_weight is not None and self.class_weight.weights is None
        sized = getattr(self.penalty, "counts_levels", False) and inputs.has_labels
        return balanced or sized or any(step.learns for step in self.steps)

    def needs_float64(self) -> bool:
        parts = self.penalty.parts if self.penalty else ()
        blocks = (part.blocks()[0] for part in parts if isinstance(part, QuadraticForm))
        wide = any(is_wide(block.matrix) and not block.survives(np.float32) for block in blocks)
        wide |= getattr(self.family, "strata", None) is not None
        return wide or any(step.has_strengths for step in self.steps)

    def going_on(self, earlier: Predictor, params: Any) -> Model:
        return dataclasses.replace(self, steps=kept_steps(self.steps, earlier))

    def class_codes(self, inputs: Inputs) -> Array | None:
        _, y, classes = self.family.bind(inputs, self.classes, Stager(inputs, self.snapshots))
        return None if classes is None else y.astype("int32")

    def bind(self, inputs: Inputs, init: Any = None) -> tuple[Bound, Data, Predictor]:
        features, x = self._design(inputs)
        if self.features is not None and self.classes is not None:
            inputs = inputs.with_classes(self.classes)
        stage = Stager(inputs, self.snapshots)
        family, y, classes = self.family.bind(inputs, self.classes, stage)
        targets = family.names if isinstance(family, Custom) and family.shape else inputs.targets
        offset = shaped_offset(inputs, family.shape, classes, targets)
        class_weight = self.class_weight and self.class_weight.resolved(y, classes, inputs)
        if class_weight is not None and class_weight.weights is not None:
            family = ClassWeighted(family, class_weight.weights)
        if by_target := getattr(self.l2, "ndim", 0) == 2:
            l2 = self._by_target(family, inputs)
        else:
            l2 = _strength("l2", self.l2, inputs, features)
        l1 = None if self.l1 is None else _strength("l1", self.l1, inputs, features)
        user_penalty = self.penalty and copied(inputs.numbers_of(self.penalty))
        user_penalty = user_penalty and user_penalty.bind(features.sources(), _present(x, inputs))
        options = self.standardize, self.intercept, classes, (), features, stage.snapshots
        unbound = jax.tree.map(
            lambda a: a if hasattr(a, "dtype") else inputs.numbers_of(a), self.family
        )
        kept = GLM(l2, l1, user_penalty, None, unbound, class_weight, *options)
        if x.factors and not is_traced(l2):
            features, x = _coded(kept, features, x, inputs)
            kept = dataclasses.replace(kept, features=features)
        spans = features.steps[-1].spans if features.steps else ()
        penalty: Penalty = L2(l2 * ~covered(spans, x.shape[1]) if spans else kept.per_term(l2))
        penalty = penalty if l1 is None else penalty + L1(kept.per_term(l1))
        penalty = penalty if user_penalty is None else penalty + user_penalty
        start = None if init is None else _start(init, inputs, x.shape[1], family)
        linear = PenalizedLoss(
            family, penalty, self.standardize, self.intercept, inputs.precision.widened
        )
        bound = BoundLinear(linear, ByTarget() if by_target else _default_solver(family), start)
        data = Data(x, y, inputs.weight, offset)
        if isinstance(family, Cox) and not is_traced(data, penalty):
            confined = host(penalty).confines() | covered(spans, x.shape[1], lines=False)
            require_informed(linear, data, ~np.asarray(confined), features.sources())
        if spans:
            effects, solver = self._with_effects(linear, data, spans, inputs)
            bound = dataclasses.replace(bound.having(penalty=penalty + effects), solver=solver)
            kept = dataclasses.replace(kept, effects=effects)
        elif self.solver is not None:
            solver = self.solver.bind(bound, data, lambda theta: Coefficients(*theta))
            bound = dataclasses.replace(bound, solver=solver)
        return bound, data, LinearPredictor(family.kind, classes, kept, targets)

    @property
    def group_lasso(self) -> Group | None:
        """The group lasso among the penalties, if there is one."""
        parts = self.penalty.parts if self.penalty else ()
        return next((part for part in parts if isinstance(part, Group)), None)

    @property
    def group(self) -> Array | None:
        """The strength of the group lasso."""
        return None if self.group_lasso is None else self.group_lasso.strength

    def per_term(self, strength: Array) -> Array:
        """One number, or one for each column of a fit, as one for each of its terms."""
        assert self.features is not None
        encoding = self.features.encoding
        if not (strength.ndim == 1 and encoding.levels):
            return strength
        return strength[np.arange(encoding.width).repeat(encoding.sizes)]

    def _with_effects(
        self, linear: PenalizedLoss, data: Data, spans: Sequence[Span], inputs: Inputs
    ) -> tuple[Effects, Solver]:
        """The priors that a fit kept, or else those that the training rows' evidence sets."""
        if self.effects is not None:
            return inputs.precision.cast(self.effects), Eliminating()
        if self.solver is not None:
            raise ValueError("Random effects and smooths have their own solver. Leave solver out.")
        return estimated(linear, data.weighted(inputs.training_weight), spans)

    def _by_target(self, family: Family, inputs: Inputs) -> Array:
        """An `l2` of two axes."""
        if not (family.least_squares and self.l1 is None and self.penalty is None):
            raise ValueError("An l2 for each target is for models.linear, with no other penalty.")
        if self.l2.shape != (1, family.outputs):
            raise ValueError(
                f"An l2 for each target must have shape {(1, family.outputs)}, but it has shape "
                f"{self.l2.shape}."
            )
        return inputs.floats(self.l2)

    def _design(self, inputs: Inputs) -> tuple[Features, Design]:
        if self.features is None:
            return Features.learn(self.steps, inputs)
        rows = self.features.read(inputs)
        if inputs.context.new_rows:
            rows.warn()
        elif (
            rows.unknown.any(axis=1) & (is_traced(inputs.weight) or host(inputs.weight) > 0)
        ).any():
            raise ValueError(f"These are not the fit's rows, which had no {rows.notes[0]}.")
        return self.features, rows.design


def _default_solver(family: Family) -> Exact:
    if isinstance(family, Overdispersed):
        return BestConcentration()
    return Exact() if family.convex or family.log_scale else Rescaled()


def _present(x: Design, inputs: Inputs) -> Array:
    """Which terms are not levels that the training rows lack."""
    if not x.factors:
        return np.ones(x.shape[1], bool)
    return ~levels(x.factors, x.shape[1]) | (host(x).shares(host(inputs.training_weight)) > 0)


def _strength(name: str, value: Array, inputs: Inputs, features: Features) -> Array:
    value, columns = inputs.floats(value), (features.encoding.width,)
    if isinstance(value, NamedStrengths):
        sizes = features.encoding.sizes
        terms = by_term(name, value.values, value.names, 0, features.sources())
        return terms[sizes.cumsum() - sizes]
    if value.shape not in ((), columns):
        raise ValueError(
            f"{name} must be a dict by column, a number or one per column, {columns}, but it has "
            f"shape {value.shape}. To try several values, pass them to cross_validate as a grid."
        )
    return value


def _coded(model: GLM, features: Features, x: Design, inputs: Inputs) -> tuple[Features, Design]:
    """With reference levels where there is no penalty. Candidates that agree share one design."""
    l2, l1, penalty, intercept = model.l2, model.l1, host(model.penalty), model.intercept
    unridged = np.broadcast_to(
        (l2 == 0).all() if l2.ndim == 2 else l2 == 0, (features.encoding.width,)
    )
    lasso = unridged & (l1 is not None and (is_traced(l1) or l1 > 0))
    floating = unpenalised = unridged & ~lasso
    if penalty is not None:
        unpenalised, floating = unpenalised & _left_alone(penalty, features.encoding.sizes)
        lasso = np.zeros_like(lasso)

    def make() -> tuple[Features, Design]:
        encoding = features.encoding.coded(unpenalised, floating, lasso, intercept)
        return dataclasses.replace(features, encoding=encoding), x.with_factors(encoding.factors)

    flags = np.r_[unpenalised, floating, lasso].tobytes()
    features, x = inputs.shared((Identical(x), flags, intercept), make)
    if penalty is not None and penalty.restricts and not is_traced(penalty):
        _require_zero_allowed(penalty, features.encoding, l2.dtype)
    return features, x


def _left_alone(penalty: Penalty, sizes: np.ndarray) -> np.ndarray:
    """Two flags for each column: a penalty ignores its terms, or their overall level."""
    starts, shrinks, d = sizes.cumsum() - sizes, penalty.shrinks(), int(sizes.sum())
    if is_traced(shrinks, blocks := QuadraticBlocks(d, penalty.blocks())):
        return np.zeros((2, len(sizes)), bool)
    free = ~np.logical_or.reduceat(np.broadcast_to(shrinks, d), starts)
    size, pull = np.maximum.reduceat(blocks.diagonal(), starts), np.zeros(len(sizes))
    for column in np.flatnonzero(size):
        pull[column] = np.abs(blocks.times(np.arange(len(sizes)).repeat(sizes) == column)).max()
    return free & np.stack([size == 0, pull <= 1e-5 * size])


def _require_zero_allowed(penalty: Penalty, encoding: Encoding, dtype: np.dtype) -> None:
    zero = np.zeros((encoding.sizes.sum(), 1, 1), dtype)
    nearest = np.ravel(penalty.prox(zero, zero[:1]))
    for column, factor in zip(encoding.levels, encoding.factors, strict=True):
        if factor.referenced and nearest[factor.start]:
            name = names_or_positions(encoding.names, encoding.width)[column.place]
            raise ValueError(
                f"The bounds of column {name!r} exclude 0, at which its first level is held. Give "
                "bounds for the other columns alone, or for each term."
            )


def _start(init: Any, inputs: Inputs, width: int, family: Family) -> LinearParams:
    kind = family.extra.params
    if not isinstance(init, tuple | list) or len(init) != len(kind._fields):
        pair = "a pair, " * (len(kind._fields) == 2)
        raise ValueError(f"The parameters must be {pair}({', '.join(kind._fields)}).")
    shapes = (width, *family.shape), family.shape, family.extra.shape or ()
    return kind(*(shaped(*each, inputs) for each in zip(kind._fields, init, shapes, strict=False)))
