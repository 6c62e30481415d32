"""What a fit keeps of a generalised linear model."""

import dataclasses
from typing import Any

import numpy as np

from jaxml._core.coefficients import Coefficients
from jaxml._core.contracts import Predictor
from jaxml._core.display import Columns, crossed, entries
from jaxml._data.encoding import Encoding
from jaxml._data.factors import unseen_effects, unseen_variances
from jaxml._data.inputs import Inputs
from jaxml._data.reading import shaped_offset
from jaxml._data.rows import Data
from jaxml._math.arrays import Array, namespace, portable
from jaxml._math.output import Kind
from jaxml._objective.model import linear_predictor
from jaxml._runtime.precision import exact_matmul
from jaxml._runtime.trees import frozen, host, static
from jaxml.families import Family
from jaxml.families._custom import Custom
from jaxml.penalties._effects import Effects
from jaxml.preprocessing._features import Features, NewRows


@portable
@exact_matmul
def _unknown_levels(encoding: Encoding, coef: Array, unknown: Array) -> Array:
    assert encoding.shares is not None
    return unknown.astype(coef.dtype) @ unseen_effects(encoding.factors, encoding.shares, coef)


@frozen
class LinearPredictor(Predictor):
    """Predicts for a generalised linear model.

    Attributes:
        model: Without its solver. It lets `jm.laplace` rebuild the objective.
        targets: The names of the columns of `y`, if it was a table.
    """

    kind: Kind = static()
    classes: tuple[Any, ...] | None = static()
    model: Any
    targets: tuple[Any, ...] | None = static(default=None)

    def predict(self, params: Coefficients, inputs: Inputs) -> Array:
        self.features.read(inputs).warn()
        return self.output(params, self.linear(params, inputs))

    def output(self, params: Coefficients, z: Array) -> Array:
        """The raw output, given the linear predictor."""
        return self.family(params).fitted_output(z, self.model.snapshots)

    def family(self, params: Any) -> Family:
        """The family of new rows."""
        return self.model.family.given(host(params))

    @property
    def has_intercept(self) -> bool:
        """Whether one was estimated."""
        return self.model.intercept and not self.model.family.extra.replaces_intercept

    @property
    def extra_names(self) -> list[str]:
        """The names of the family's extra parameters, which follow the intercept in `params`."""
        return self.model.family.extra.names(self.classes)

    @property
    def effects(self) -> Effects | None:  # type: ignore[override]
        return self.model.effects

    @property
    def features(self) -> Features:
        """What turns rows into the columns that the coefficients multiply."""
        return self.model.features

    def linear(self, params: Coefficients, inputs: Inputs) -> Array:
        """The linear predictor of new rows."""
        (x, unknown, *_), params = self.features.read(inputs), host(params)
        offset = shaped_offset(inputs, params.coef.shape[1:], self.classes, self.targets)
        z = linear_predictor(params, x, offset)
        if not unknown.any():
            return z
        encoding = inputs.precision.cast(self.features.encoding)
        return z + _unknown_levels(encoding, params.coef, unknown)

    def unseen_variances(self, rows: NewRows) -> Array:
        """The prior variance of each row's unseen levels: infinite, unless they have a ridge."""
        model, encoding, dtype = self.model, self.features.encoding, self.model.l2.dtype
        variances: Array = np.zeros(len(rows.unseen), dtype)
        if encoding.factors:
            plain = model.l2.ndim < 2 and not (model.penalty and model.penalty.blocks())
            ridge = model.per_term(model.l2) if plain else np.zeros((), dtype)
            variances = unseen_variances(
                *host((rows.design, ~encoding.present(), ridge, rows.unknown))
            )
        return namespace(variances).where(rows.unseen & (variances == 0), np.inf, variances)

    def for_unknown(
        self, params: Coefficients, rows: NewRows, offset: Array | None
    ) -> tuple[Array | None, Array | None]:
        """The offset with the effects of levels that have no term, and those levels' variances.

        A level with no prior gets the effect that a fit predicts, and no variance.
        """
        if not rows.notes:
            return offset, None
        if rows.unknown.any():
            effects = _unknown_levels(host(self.features.encoding), params.coef, rows.unknown)
            offset = (effects if offset is None else effects + offset).astype(params.coef.dtype)
        return offset, np.nan_to_num(self.unseen_variances(rows), posinf=0).astype(
            params.coef.dtype
        )

    def preprocessing(self, params: Coefficients) -> Any:
        return self.features.state

    def unused(self, columns: tuple[Any, ...]) -> set[Any]:
        return self.features.unused(columns)

    def seen(self, data: Data) -> Any:
        return self.features.seen(data)

    def having_seen(self, seen: Any) -> "LinearPredictor":
        model = dataclasses.replace(self.model, features=self.features.having_seen(seen))
        return dataclasses.replace(self, model=model)

    @property
    def terms(self) -> list[str]:
        return self.features.encoding.terms()

    def names(self, shape: tuple[int, ...]) -> list[str]:
        """A name for each number of the parameters, given the intercept's shape."""
        terms = [*self.terms, "intercept"]
        for _, outputs in self.outputs(shape):
            return [f"{term}[{output}]" for term in terms for output in outputs]
        return terms + self.extra_names

    def outputs(self, shape: tuple[int, ...]) -> Columns:
        """A column that names the classes or targets, given the intercept's shape. None for one."""
        name = "output" if isinstance(self.model.family, Custom) else "target"
        name = "class" if self.classes else name
        return [(name, self.classes or self.targets or range(*shape))] if shape else []

    def layout(self, params: Coefficients, estimated: bool = False) -> tuple[Columns, np.ndarray]:
        """The columns that name each row of a table, and those rows' places in the flat `params`.

        The intercept comes first, if it was fitted. `estimated` leaves out levels that were not.
        """
        encoding, intercept = self.features.encoding, self.has_intercept
        names = [*encoding.terms(beside_intercept=intercept), "intercept", *self.extra_names]
        shown = np.flatnonzero(encoding.estimated()) if estimated else np.arange(len(params.coef))
        if self.effects is not None:
            shown = np.setdiff1d(shown, self.effects.hidden(bases=estimated))
        extra = np.arange(len(params.coef) + 1, len(names) * (len(params) > 2))
        shown = np.concatenate([[len(params.coef)] * intercept, shown, extra]).astype(int)
        outputs, terms = np.size(params.intercept), [("term", [names[j] for j in shown])]
        order = (outputs * shown[:, None] + np.arange(outputs)[None]).ravel()
        return crossed(terms, self.outputs(np.shape(params.intercept))), order

    def tidy(self, params: Coefficients, columns: tuple[Any, ...] | None) -> Columns:
        names, order = self.layout(params)
        return [*names, ("coef", entries(params)[order])]

    def describe(self, params: Coefficients, columns: tuple[Any, ...] | None) -> Columns:
        tidy = self.tidy(params, columns)
        if not np.ndim(params.intercept):
            return tidy
        (_, terms), (_, outputs), (_, values) = tidy
        k = len(params.intercept)
        return [("term", terms[::k]), *((str(outputs[j]), values[j::k]) for j in range(k))]
