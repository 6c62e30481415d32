"""How a metric says what it needs from a model, and is given it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._input import domains
from jaxml._input.checks import callables, contrasted, one_of
from jaxml._math.arrays import Array, namespace, portable
from jaxml._math.output import Kind, Output
from jaxml.metrics._kernels import all_rows, masked, valid_if, widened, within, working

F = TypeVar("F", bound=Callable[..., Any])
Needs = Literal["labels", "scores", "probabilities", "logits", "mean"]


@dataclasses.dataclass(frozen=True)
class Numbered:
    """A family of `jaxml.families` that has numbers of its own, as an option that can be hashed."""

    kind: type
    numbers: tuple[float, ...]
    family: Any = dataclasses.field(compare=False)


def named(family: Any) -> Any:
    """A family as the name of its deviance, or as `Numbered`. Anything else is left as it is."""
    if isinstance(family, str):
        return {"gaussian": "normal", "binomial": "bernoulli"}.get(family, family)
    if not hasattr(family, "least_loss"):
        return family
    if family.deviance is not None:
        return family.deviance
    if not (family.portable and jax.tree.leaves(family)) or family.couples_rows:
        raise ValueError(
            f"The {family.name} family has no deviance of its own. It must be built in, with any "
            "concentration given."
        )
    return Numbered(type(family), tuple(map(float, jax.tree.leaves(family))), family)


@dataclasses.dataclass(frozen=True)
class Scoring:
    """What a metric has declared. A built-in one is also a hashable function of a model's output.

    Attributes:
        scorer: A built-in metric's kernel, as a function of `(output, y, weight, **options)`.
        options: Its keywords, as sorted pairs.
        target_columns: How many columns its target may have for one of predictions, if not one.
    """

    metric: Callable[..., Any]
    needs: Needs | Literal["clusters"]
    higher_is_better: bool | None
    scorer: Callable[..., Array] | None = None
    options: tuple[tuple[str, Any], ...] = ()
    target_columns: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        """The metric's name in messages."""
        return f"metrics.{self.metric.__name__}" if self.scorer else self.metric.__name__

    @property
    def takes_x(self) -> bool:
        """Whether its target is the rows of `x`, in place of `y`."""
        return self.scorer is not None and "x" in _parameters(self.metric)

    @property
    def keywords(self) -> dict[str, Any]:
        """A built-in metric's options, with the defaults of those not given."""
        options = list(_parameters(self.metric).values())[2:] if self.scorer else []
        defaults = {p.name: p.default for p in options if p.name not in ("weight", "classes")}
        return defaults | dict(self.options)

    def with_family(self, family: Any) -> "Scoring":
        """Tells a metric that takes a family or a quantile the model's, unless the user has."""
        options = dict(self.options)
        if "quantile" in self.keywords and hasattr(family, "quantile"):
            options.setdefault("quantile", float(family.quantile))
        if "family" in self.keywords and options.setdefault("family", named(family)) is None:
            raise ValueError(
                f"{self.name} cannot tell this model's family. "
                f"Name it with functools.partial({self.name}, family=...)."
            )
        needs = "logits" if options.get("family") == "categorical" else self.needs
        return dataclasses.replace(self, needs=needs, options=tuple(options.items()))

    def __call__(self, output: Output, y: Array, weight: Array) -> Array:
        """Scores `output` against class indices or targets, ignoring rows of zero weight.

        The arrays may have leading axes, as a kernel's do. Bad values give NaN, and never raise.
        """
        return _score(self, output.kind, output.raw, y, weight)

    def checked(self, output: Output, y: Array, weight: Array) -> tuple[Array, Array]:
        """The target as the metric takes it, and whether it and the output can be scored.

        Raises:
            ValueError: If the metric does not suit the output's kind or shape.
        """
        self._require_kind(output)
        raw, rows, xp = output.raw, weight.ndim - 1, namespace(y)
        if self.needs != "mean" and raw.ndim - rows != (1 if output.kind == "logit" else 2):
            raise ValueError(
                f"{self.name} scores one label per row, but the model's {output.kind!r} output "
                f"has shape {raw.shape[rows:]}."
            )
        shape = raw.shape[rows:] if self.needs == "mean" else raw.shape[rows : rows + 1]
        if self.target_columns and y.shape[rows:] not in [(*shape, k) for k in self.target_columns]:
            raise ValueError(f"{self.name} needs one output, and a y of (time, event).")
        if y.shape[rows:] != shape and not self.target_columns and not self.takes_x:
            shapes = contrasted({"prediction": shape, "target": y.shape[rows:]})
            raise ValueError(f"{shapes}; they must match.")
        if self.needs == "clusters" or output.kind not in ("logit", "logits"):
            return y, within(domains.NUMBER, raw, weight)
        # argmax names a class even for a row of NaN or -inf, and XLA's max may pass over a NaN.
        sound = raw == raw
        if output.kind == "logits":
            sound = sound.all(axis=-1) & (raw.max(axis=-1) > -np.inf)
        known = domains.labels_below(output.class_count).contains(y)
        return xp.where(known, y, 0).astype("int32"), all_rows(sound & known, weight)

    def _require_kind(self, output: Output) -> None:
        name, options, kind = self.name, self.keywords, output.kind
        if self.needs == "clusters":
            _ = output.class_count  # Raises for a regression.
        elif kind == "clusters":
            raise ValueError(
                f"{name} cannot score clusters, whose numbering is "
                "arbitrary. Use adjusted_rand, normalized_mutual_information or silhouette."
            )
        elif self.needs == "mean":
            if kind == "logits" or (kind == "logit" and options.get("family") != "bernoulli"):
                raise ValueError(
                    f"{name} scores a regression, but the model is a classifier. "
                    "Use metrics.brier or metrics.log_loss to score its probabilities."
                )
        elif kind not in ("logit", "logits"):
            raise ValueError(
                f"{name} scores a classifier, but the model predicts a mean. If a custom "
                "model's predict returns logits, say so with models.custom(..., output='logits')."
            )
        elif options.get("average") == "binary" and output.class_count != 2:
            raise ValueError(
                f"{name} scores two classes, but the model has {output.class_count}. Choose an "
                f"average, as in functools.partial({name}, average='macro')."
            )


@portable(static=("scoring", "kind"))
def _score(scoring: Scoring, kind: Kind, raw: Array, y: Array, weight: Array) -> Array:
    assert scoring.scorer is not None
    xp, weight = namespace(raw), widened(weight)
    dtype = raw.dtype if jnp.issubdtype(raw.dtype, jnp.floating) else xp.result_type(float)
    output = Output(kind, masked(*working(raw), weight))
    y, ok = scoring.checked(output, y, weight)
    ok = ok & within(domains.NONNEGATIVE, weight, weight)
    ok = ok & domains.POSITIVE.contains(weight.sum(axis=-1))
    return valid_if(ok, scoring.scorer(output, y, weight, **scoring.keywords)).astype(dtype)


@functools.cache
def _parameters(metric: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(metric).parameters)


def scoring(needs: Needs, *, higher_is_better: bool) -> Callable[[F], F]:
    """Declares what a metric `f(prediction, target, *, weight=None)` needs from a model.

    `cross_validate` and `tune` then give it that form of the prediction, and know which way it
    improves. A classifier's `target` holds class indices. Called directly, it is unchanged.

    Args:
        needs: `"labels"` are class indices. `"scores"` are log-odds against the other classes.
            They and `"probabilities"` have shape `(n,)` for the last of two classes, and otherwise
            `(n, classes)`. `"logits"` always have shape `(n, classes)`. `"mean"` is a regression's
            prediction.
        higher_is_better: The direction in which to select.

    Examples:
        >>> @scoring("mean", higher_is_better=False)
        ... def worst_error(prediction, target, *, weight=None):
        ...     return abs(prediction - target).max()
        >>> float(worst_error(np.array([1.0, 4.0]), np.array([2.0, 2.0])))
        2.0
    """
    one_of("needs", needs, get_args(Needs))
    if not isinstance(higher_is_better, bool | np.bool_):
        raise ValueError(f"higher_is_better must be True or False, but it is {higher_is_better!r}.")

    def declare(function: F) -> F:
        callables(metric=function)

        @functools.wraps(function, updated=())
        def metric(*args: Any, **options: Any) -> Any:
            return function(*args, **options)

        inner = function.func if isinstance(function, functools.partial) else function
        metric.__name__ = getattr(inner, "__name__", type(inner).__name__)
        vars(metric)["_scoring"] = Scoring(metric, needs, bool(higher_is_better))
        return cast(F, metric)

    return declare


def built_in(
    needs: Needs | Literal["clusters"],
    scorer: Callable[..., Array],
    *,
    higher_is_better: bool | None,
    target_columns: tuple[int, ...] = (),
) -> Callable[[F], F]:
    """`scoring` for a metric whose `scorer` can be compiled, and scores many fits at once."""

    def declare(metric: F) -> F:
        vars(metric)["_scoring"] = Scoring(
            metric, needs, higher_is_better, scorer, (), target_columns
        )
        return metric

    return declare


def gives_array(metric: F) -> F:
    """Marks a built-in function that cannot score a model."""
    vars(metric)["_gives_array"] = metric
    return metric


def declared(function: Any) -> Scoring | None:
    """What a metric, or the one in a `functools.partial`, has declared, if anything."""
    bound = False
    while isinstance(function, functools.partial):
        bound, function = bound or bool(function.args), function.func
    declaration = getattr(function, "_scoring", None)
    if not isinstance(declaration, Scoring):
        return None
    # A wrapper inherits the attribute, but may not compute what a built-in scorer does.
    wrapped = bound or declaration.metric is not function
    return None if declaration.scorer and wrapped else declaration


def scoring_of(function: Any) -> Scoring | None:
    """The `Scoring` of a built-in metric or of a keyword `functools.partial` of one, else None.

    Raises:
        ValueError: If it is built in, but gives no single score or has an option that cannot apply.
    """
    declaration, options = declared(function), dict[str, Any]()
    while isinstance(function, functools.partial) and not function.args:
        options, function = function.keywords | options, function.func
    declaration = declaration if declaration and declaration.scorer else None
    by_class = declaration and options.get("average", "") is None
    if by_class or (callable(function) and getattr(function, "_gives_array", None) is function):
        raise ValueError(
            f"metrics.{function.__name__} gives an array here, not one score. "
            "Keep the predictions and call it on those."
        )
    if declaration is None:
        return None
    for name, value in options.items():
        if name not in declaration.keywords or np.ndim(value):
            raise ValueError(
                f"{declaration.name} cannot take {name}={value!r} when it scores a model; "
                f"its options there are the scalars {sorted(declaration.keywords)}."
            )
    plain = {name: named(np.asarray(value).item()) for name, value in options.items()}
    # NaN is the default of `undefined`, and would make equal options compare unequal.
    pairs = [(k, v) for k, v in sorted(plain.items()) if k != "undefined" or v == v]
    return dataclasses.replace(declaration, options=tuple(pairs))
