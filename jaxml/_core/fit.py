"""A fitted model."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxml._core.baseline import Baseline
from jaxml._core.contracts import Predictor, Solution
from jaxml._core.display import Columns, Table, Tabular, cell
from jaxml._core.status import Status, usable
from jaxml._input.checks import is_traced
from jaxml._input.tables import with_columns
from jaxml._runtime.copies import like
from jaxml._runtime.trees import Opaque, frozen, host, static, take
from jaxml._runtime.vmapped import Batchable, map_indices, map_members


@frozen
class Fit(Tabular):
    """The result of `jm.fit` or `jm.minimize`. It holds no data.

    Attributes:
        columns: The names of the columns of `x`, if it was a table or held any.
        has_offset: Whether predictions need an offset.
    """

    solution: Solution
    predictor: Predictor
    columns: tuple[Any, ...] | None = static()
    has_offset: bool = static()
    choice: Opaque | None = None

    _batch_aware = (
        *("params", "state", "status", "usable", "converged", "steps", "objective", "history"),
        *("validation", "rank", "classes", "cv", "columns_of"),
    )

    def settled(self) -> "Fit":
        """A tuned fit as one of the model that it chose, if that is known."""
        if is_traced(self.solution) or not (hyper := self.hyper):
            return self
        predictor, params = self.predictor.chosen(self.solution.params)
        solution = dataclasses.replace(self.solution, params=params)
        return Fit(solution, predictor, self.columns, self.has_offset, Opaque(tuple(hyper.items())))

    @property
    def params(self) -> Any:
        """The parameters. For a generalised linear model, `.coef` and `.intercept`."""
        return self.predictor.unpack(self.solution.params)

    @property
    def state(self) -> Any:
        """The state of a model from `models.stateful`, such as its running statistics."""
        return self.predictor.state(self.solution.params)

    @property
    def status(self) -> Any:
        """A `Status`, or an array of its codes if the fit is traced or batched."""
        code = self.solution.status
        return code if is_traced(code) or np.ndim(code) else Status(int(code))

    @property
    def usable(self) -> Any:
        """Whether the status is not a failure."""
        return like(self.solution.status, usable(host(self.solution.status)))

    @property
    def converged(self) -> Any:
        """Whether the parameters are at an optimum. A fixed number of steps does not show that."""
        status = host(self.solution.status)
        return like(self.solution.status, usable(status) & (status != int(Status.FINISHED)))

    @property
    def steps(self) -> Any:
        """How many steps the solver took, with those of any fit from which it went on."""
        return self.solution.steps

    @property
    def objective(self) -> Any:
        """The negative log-posterior at `params`."""
        return self.solution.objective

    @property
    def history(self) -> Any:
        """The objective over the total weight as a generic solver went, else None.

        When traced or batched, it is padded with NaN up to the solver's limit.
        """
        return self._trimmed(self.solution.history)

    @property
    def validation(self) -> Any:
        """With early stopping, the mean loss of the rows set aside, after each step or epoch."""
        return self._trimmed(self.solution.validation)

    def _trimmed(self, curve: Any) -> Any:
        if curve is None or is_traced(curve) or np.ndim(self.steps):
            return curve
        return curve[: np.max(np.flatnonzero(~np.isnan(curve)), initial=-1) + 1]

    @property
    def rank(self) -> Any:
        """How many coefficients per output, the intercept included, an exact solver determined."""
        return self.solution.rank

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """A classifier's labels, in the order of its probabilities."""
        return self.predictor.classes

    @property
    def preprocessing(self) -> Any:
        """What `preprocess` learnt from the training rows: for several steps, a list."""
        fit = self.settled()
        return fit.predictor.preprocessing(fit.solution.params)

    @property
    def hyper(self) -> dict[str, Any]:
        """The hyperparameters that `jm.tune` chose."""
        if self.choice is not None:
            return dict(self.choice.items)
        return self.predictor.hyper(self.solution.params)

    @property
    def baseline(self) -> Baseline:
        """A Cox fit's cumulative baseline hazard: its `strata`, `times` and `hazards`."""
        if self.solution.baseline is None:
            raise ValueError(
                "The fit has no baseline hazard. Only a Cox fit has one, and not if it was traced, "
                "or came from a file of version 1. Fit it again."
            )
        return like(self.solution.status, host(self.solution.baseline).steps())

    @property
    def variances(self) -> dict[str, Any]:
        """Each grouping's covariance matrix of random effects, and any `"residual"` variance."""
        effects = self.predictor.effects
        return {} if effects is None else like(self.solution.status, host(effects).variances())

    @property
    def edf(self) -> dict[str, Any]:
        """The effective degrees of freedom of each smooth, and of each grouping's effects."""
        effects = self.predictor.effects
        return {} if effects is None else like(self.solution.status, host(effects).edf())

    @property
    def cv(self) -> Any:
        """The `CrossValidation` by which `jm.tune` chose, or None."""
        return self.solution.selection

    def columns_of(self, x: Any) -> Any:
        """The columns of new rows that the fit takes."""
        unused = self.predictor.unused(self.columns) if self.columns else ()
        return with_columns(x, self.columns, unused=unused)

    def _table(self) -> Table:
        title = f"Fit: {self.status}; {self.steps} steps; objective {self.objective:.6g}"
        if self.status == Status.RANK_DEFICIENT and self.rank is not None:
            title += f"; rank {self.rank}"
        title += "".join(f"; {name}={cell(value)}" for name, value in self.hyper.items())
        note = "" if self.cv is None else self.cv.axes.edge_note(self.hyper)
        effects = host(self.predictor.effects)
        note = "\n".join(filter(None, [note, *(effects.summary() if effects else ())]))
        columns = self.predictor.describe(self.solution.params, self.columns)
        return Table("; ".join(filter(None, [title, positive_class(self)])), columns, note)

    def _tidy(self) -> Columns:
        return self.predictor.tidy(self.solution.params, self.columns)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.solution.status)

    def _member(self, index: tuple[int, ...]) -> "Fit":
        return take(self, index).settled()


def positive_class(result: Any) -> str:
    """Names the class that a binary fit's or path's parameters favour. Otherwise it is empty."""
    predictor = getattr(result, "predictor", None)
    if predictor is None or not predictor.classes:
        return ""
    coin = getattr(getattr(predictor, "model", None), "name", None) == "bernoulli"
    return f"positive class {cell(predictor.classes[-1])}" * (predictor.kind == "logit" or coin)


class Batched(Batchable):
    """An array of fits, which need not share one structure."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Its axes."""

    @abc.abstractmethod
    def __getitem__(self, index: Any) -> Any:
        """With a whole index, one `Fit`."""

    def _apply(self, function: Callable[[Fit], Any]) -> Any:
        """A function of each fit, with the axes leading."""
        return map_indices(lambda index: function(self[index]), self.shape, "Index the fits.")


def for_each(fit: Any, function: Callable[[Fit], Any]) -> Any:
    """A function of a fit or, for a batch, its results with the batch's axes leading."""

    def of_member(member: Any) -> Any:
        return function(member) if isinstance(member, Fit) else member._apply(function)

    return map_members(of_member, fit if isinstance(fit, Batched) else _checked(fit))


def require_single(name: str, result: Any) -> None:
    """Raises if an argument is a batch, from `jax.vmap` or of a cross-validation's fits."""
    if isinstance(result, Batchable):
        result._require_single(name)
    if isinstance(result, Batched):
        index = [0] * len(result.shape)
        raise ValueError(f"{name} is a batch of fits. Take one by its index, as in {name}{index}.")


def _checked(fit: Any) -> Fit:
    if not isinstance(fit, Fit):
        raise ValueError(f"fit must be a result of jm.fit, but it is a {type(fit).__name__}.")
    return fit


def check_fit(fit: Any, offset: Any) -> None:
    """Raises unless `fit` is a single `Fit`, with an offset just if it was fitted with one."""
    require_single("fit", fit)
    if _checked(fit).has_offset != (offset is not None):
        had = "had an offset, so it needs one" if fit.has_offset else "had none, so it takes none"
        raise ValueError(f"offset does not match: the fit {had}.")
