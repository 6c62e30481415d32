"""The contracts between models, solvers and the functions that use them."""

import abc
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.display import Columns, entries, entry_names, path_name
from jaxml._data.folds import Blocks, Folds
from jaxml._data.inputs import Inputs
from jaxml._data.rows import Data
from jaxml._math.arrays import Array, namespace, portable, vmap
from jaxml._math.output import Kind, Output
from jaxml._math.rows import by_rows
from jaxml._programs.staging import Staged
from jaxml._runtime.keys import KIND
from jaxml._runtime.trees import Batch, frozen, is_float, static, take

LOG_LOSS = "log loss"
_FITS_AT_ONCE = 256


class Model(abc.ABC):
    """A predictor, a loss, a prior and a solver: what the functions of `jaxml.models` return.

    A model holds no data and no fitted state. Pass it to `jm.fit` or `jm.cross_validate`.
    """

    @abc.abstractmethod
    def bind(self, inputs: Inputs, init: Any = None) -> tuple["Bound", Data, "Predictor"]:
        """Checks the model against the data.

        Returns:
            The model in the form that compiled code takes, the data as that form takes it, and
            what a fit must remember in order to predict.
        """

    def going_on(self, earlier: "Predictor", params: Any) -> "Model":
        """The model with the preprocessing of an earlier fit, given its solver's parameters."""
        return self

    def has_float32_params(self, init: Any = None) -> bool:
        """Whether the user chose that width. It then holds for an `x` of integers too."""
        return False

    def needs_float64(self) -> bool:
        """Whether float32 would round away something of the model's own."""
        return False

    def learns(self, inputs: Inputs) -> bool:
        """Whether `bind` learns from the training rows, so that each fold needs its own."""
        return False

    def class_codes(self, inputs: Inputs) -> Array | None:
        """For a classifier, each row's place among the classes. It must learn nothing."""
        _, data, predictor = self.bind(inputs)
        labels = predictor.classes and predictor.kind != "clusters" and np.ndim(data.y) == 1
        return data.y.astype("int32") if labels else None


class Predictor(abc.ABC):
    """What a fit keeps of its model: no solver and no data.

    Attributes:
        classes: The labels in order, or None for a regression.
        kind: What the raw output means.
        effects: The priors of any random effects and smooths.
    """

    classes: tuple[Any, ...] | None
    kind: Kind
    effects: Any = None

    @abc.abstractmethod
    def predict(self, params: Any, inputs: Inputs) -> Array:
        """The raw output for new rows."""

    def has_float32_params(self, params: Any) -> bool:
        """As for a `Model`."""
        return False

    def present(self, raw: Array) -> Array:
        """What `jm.predict` returns, given the raw output."""
        return raw if self.kind == "mean" else _mean(self.kind, raw)

    def unpack(self, params: Any) -> Any:
        """A solver's parameters as the user should see them."""
        return params

    def state(self, params: Any) -> Any:
        """What the model carries beside its parameters."""
        return None

    def as_init(self, params: Any) -> Any:
        """What `Model.bind` takes in order to start from a solver's parameters."""
        return self.unpack(params)

    @property
    def terms(self) -> list[str] | None:
        """The names of the features that the model made of `x`, if it has made any."""
        return None

    def preprocessing(self, params: Any) -> Any:
        """What preprocessing learnt from the training rows."""
        return None

    def unused(self, columns: tuple[Any, ...]) -> set[Any]:
        """Which of the columns of the fit's table new rows need not have."""
        return set()

    def seen(self, data: Data) -> Any:
        """What it must know of a fold's training rows, if it was bound for several folds."""
        return None

    def having_seen(self, seen: Any) -> "Predictor":
        """The predictor of the fold whose rows were `seen`."""
        return self

    def chosen(self, params: Any) -> tuple["Predictor", Any]:
        """The predictor and the parameters that a single, concrete fit came down to."""
        return self, params

    def hyper(self, params: Any) -> dict[str, Any]:
        """The hyperparameters that fitting chose."""
        return {}

    def describe(self, params: Any, columns: tuple[Any, ...] | None) -> Columns:
        """The parameters as a table to read, given the names of the columns of `x`."""
        paths, arrays = zip(*jax.tree.leaves_with_path(self._floats(params)), strict=True)
        names = [path_name(p, "params") for p in paths]
        return [("parameter", names), ("shape", [a.shape for a in arrays]), ("value", arrays)]

    def tidy(self, params: Any, columns: tuple[Any, ...] | None) -> Columns:
        """The same with a row for each number."""
        floats = self._floats(params)
        return [("term", entry_names(floats, "params")), ("estimate", entries(floats))]

    def _floats(self, params: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, self.unpack(params))


@portable(static="kind")
def _mean(kind: Kind, raw: Array) -> Array:
    return Output(kind, raw).mean


class Bound(abc.ABC):
    """A model as a pytree of arrays. Those that differ only in numbers are solved as one batch.

    Attributes:
        solver: Minimises the objective.
        kind: What the raw output means.
    """

    solver: "Solver"
    kind: Kind

    @abc.abstractmethod
    def evaluate(self, params: Any, data: Data) -> tuple[Any, Array]:
        """The raw output of each row, and its loss, shape `(n,)`."""

    def outputs(self, params: Any, data: Data) -> Any:
        """The raw output of each row."""
        return self.evaluate(params, data)[0]

    def evaluate_blocks(
        self, models: Batch[Any], which: Array, params: Any, rows: Data
    ) -> tuple[Any, Array]:
        """`evaluate` for several fits on each of several blocks of rows.

        Args:
            models: Like this one.
            which: Each fit's model.
            params: They lead with `(blocks, fits)`.
            rows: They lead with `(blocks, rows)`.

        Returns:
            Outputs and losses that lead with `(blocks, fits, rows)`.
        """

        def of_block(block: tuple[Array | int, Any]) -> Any:
            block_rows, fits = by_rows(lambda leaf: leaf[block[0]], rows), (which, block[1])
            return vmap(
                lambda fit: models[fit[0]].evaluate(fit[1], block_rows), fits, _FITS_AT_ONCE
            )

        if len(rows.weight) == 1:
            return take(of_block((0, take(params, 0))), None)
        return vmap(of_block, (np.arange(len(rows.weight), dtype=np.int32), params))

    def objectives(self, models: Batch[Any], params: Any, data: Data, absent: Any) -> Array:
        """The `objective` of parameters that lead with `(models, seeds)`, given `Work.absent`."""

        def of_model(fits: tuple[Array, Any]) -> Array:
            model = models[fits[0]]
            return vmap(
                lambda one: model.objective(one, model.revealing(one, data, absent)), fits[1]
            )

        return vmap(of_model, (models.indices, params), 32)

    def baselines(self, work: "Work", params: Any) -> Any:
        """What concrete fits keep of their rows to give survival curves, if anything."""
        return None

    def for_scoring(self) -> "Bound":
        """The model without what only training takes, such as the classes' weights."""
        return self

    def problem(self, data: Data, key: jax.Array) -> "Problem":
        """One fit, to the rows that have weight, for a solver that knows nothing of the model."""
        raise ValueError("This model can be fitted by its own solver only.")

    def initial(self, data: Data, key: jax.Array) -> Any:
        """The parameters that were bound as `init`, or else the model's own first ones."""
        raise ValueError("This model has no objective that is a function of its parameters.")

    def penalty(self, params: Any, data: Data) -> Array:
        """The negative log-prior, which may depend on the training rows' scale."""
        return np.zeros((), data.weight.dtype)

    def objective(self, params: Any, data: Data) -> Array:
        """The negative log-posterior."""
        data = data.masked()
        losses = self.evaluate(params, data)[1]
        return (data.weight * losses).sum() + self.penalty(params, data)

    def revealing(self, params: Any, data: Data, absent: Any) -> Data:
        """The data for differentiating at `params`, given the `Work.absent` rows."""
        if absent is None:
            return data
        losses = self.evaluate(*jax.lax.stop_gradient((params, data)))[1]
        return data.revealing(absent, jnp.isfinite(losses))

    @property
    @abc.abstractmethod
    def loss_name(self) -> str | None:
        """Equal for two models only if their losses are on one scale."""

    @property
    def loss_identity(self) -> Any:
        """For a loss that the user wrote, a pytree that such models must share as well."""
        return None

    @property
    def deviance(self) -> Any:
        """The `family=` of `metrics.deviance` that matches the loss, if one does."""
        return None

    @property
    def couples_rows(self) -> bool:
        """Whether a row's loss in training depends on the other rows of its batch."""
        return False

    @property
    def couples_scores(self) -> bool:
        """Whether only a whole set of rows has a loss, even at known parameters."""
        return False

    @property
    def scored_beside_training(self) -> bool:
        """If it `couples_scores`, whether held-out rows count by what they add to the others."""
        return False

    @property
    def full_batches(self) -> bool:
        """Whether a training batch must have no padding."""
        return False

    @property
    def random(self) -> bool:
        """Whether a fit depends on a key."""
        return self.solver.random

    @property
    def portable(self) -> bool:
        """Whether it can be fitted and evaluated on NumPy."""
        return False


class RowWise(Bound):
    """A model whose losses follow from its raw outputs."""

    @abc.abstractmethod
    def outputs(self, params: Any, data: Data) -> Array:
        """The raw output of each row."""

    @abc.abstractmethod
    def losses(self, outputs: Any, data: Data) -> Array:
        """The loss of each row, shape `(n,)`."""

    def evaluate(self, params: Any, data: Data) -> tuple[Any, Array]:
        outputs = self.outputs(params, data)
        return outputs, self.losses(outputs, data)


class Problem(abc.ABC):
    """One objective over a list of float arrays `theta`, in the coordinates best for solving it.

    Attributes:
        start: The first `theta`.
    """

    start: list[jax.Array]

    @abc.abstractmethod
    def losses(self, theta: list[jax.Array], data: Data, key: jax.Array | None) -> jax.Array:
        """The loss of each row. A key asks for the random form, such as dropout."""

    @abc.abstractmethod
    def penalty(self, theta: list[jax.Array]) -> jax.Array:
        """The negative log-prior."""

    @abc.abstractmethod
    def params(self, theta: list[jax.Array]) -> Any:
        """The parameters that `Bound.outputs` takes."""

    @property
    def constrained(self) -> list[bool]:
        """Which arrays of `theta` stand for constrained ones, as logarithms or log-odds."""
        return [False] * len(self.start)

    def constrain(self, theta: list[jax.Array]) -> list[jax.Array]:
        """The arrays for which `theta` stands."""
        return theta

    def unconstrain(self, values: list[jax.Array]) -> list[jax.Array]:
        """The inverse of `constrain`."""
        return values

    @property
    def unit(self) -> Any:
        """The natural size of a row's loss, by which `descent` divides its gradients."""
        return 1

    @property
    def state(self) -> list[jax.Array]:
        """The arrays that training steps carry, and that no gradient changes."""
        return []

    def smoothed(self, width: jax.Array) -> "Problem":
        """The problem with its loss's kink, if that is known, rounded off over this width."""
        return self

    def with_state(self, state: list[jax.Array]) -> "Problem":
        """The problem at another state."""
        return self

    def step(
        self, theta: list[jax.Array], data: Data, key: jax.Array
    ) -> tuple[jax.Array, list[jax.Array]]:
        """The `losses` of a training batch, and the state after it."""
        return self.losses(theta, data, key), []

    def loss(self, theta: list[jax.Array], data: Data, key: jax.Array | None = None) -> jax.Array:
        """The weighted sum of the losses, given `masked` data."""
        return jnp.sum(data.weight * self.losses(theta, data, key))

    def objective(self, theta: list[jax.Array], data: Data) -> jax.Array:
        """The negative log-posterior, given `masked` data."""
        return self.loss(theta, data) + self.penalty(theta)


@frozen
class Work:
    """The data, once, and a batch of fits to it: models x folds x seeds.

    Attributes:
        keys: The raw data of one random key per seed.
        absent: If the weights are traced, the rows whose own weight is 0. No value depends on
            them, but the derivatives in their weights do.
        checkpoint: That of the `Solution` from which to go on, if any.
        keep_fits: Whether the fits outlive the call, so that a later one may go on from them.
    """

    models: Batch[Any]
    data: Data
    folds: Folds
    keys: Any
    absent: Any = None
    checkpoint: Any = None
    keep_fits: bool = static(default=False)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of models, folds and seeds."""
        return self.models.size, len(self.folds), len(self.keys)

    def key(self, seed: Any) -> jax.Array:
        """One seed's random key."""
        return jax.random.wrap_key_data(self.keys[seed], impl=KIND)

    def training(self, fold: Any) -> Data:
        """The data with weight 0 outside a fold's training rows."""
        if (counts := self.folds.counts) is not None:
            return self.data.weighted(self.data.weight * counts[fold])
        return self.data.weighted(
            namespace(self, fold).where(self.folds.trains(fold), self.data.weight, 0)
        )


@frozen
class Solution:
    """What a solver found. For a `Work`, every leaf leads with `Work.shape`.

    `objective` may be None, if the solver had no need of it. It is then computed on demand.
    `selection` is the `CrossValidation` by which a tuned model chose, `checkpoint` what the solver
    needs in order to go on, and `curves` what was watched after each epoch. A Cox fit that is kept
    has a `baseline` hazard.
    """

    params: Any
    status: Any
    steps: Any
    objective: Any
    history: Any = None
    rank: Any = None
    validation: Any = None
    selection: Any = None
    checkpoint: Any = None
    curves: Any = None
    baseline: Any = None


class Solver(abc.ABC):
    """Minimises a batch of objectives.

    Attributes:
        portable: Whether it takes NumPy arrays as well as JAX's.
    """

    portable: ClassVar[bool] = False

    @abc.abstractmethod
    def solve(self, work: Work) -> Solution:
        """Fits everything. Options that are arrays must be read from `work.models`."""

    def held_out(self, work: Work, blocks: Blocks) -> Iterator[tuple[Array, np.ndarray]] | None:
        """Each model's outputs and statuses, if that is quicker without any parameters.

        The outputs lead with the `(blocks, rows)` that are held out, and the statuses the folds.
        """
        return None

    def solve_by_epoch(self, work: Work, watch: Callable[[Solution], Any]) -> Solution:
        """`solve`, with `curves` of what `watch` gives for the solution after each epoch."""
        raise ValueError(
            "keep has 'curves', but this model is not trained in epochs. Give it "
            "solver=solvers.descent(...), and do not tune it."
        )

    def bind(self, model: Bound, data: Data, structure: Any) -> "Solver":
        """The solver as a pytree of arrays.

        Args:
            model: The model that it will solve.
            data: The data.
            structure: Turns the list `theta` into the pytree that the user would recognise.
        """
        return self

    @property
    def random(self) -> bool:
        """Whether the result depends on a key."""
        return False


def custom_loss_name(loss: Staged) -> str:
    """The `Bound.loss_name` of a loss that the user wrote."""
    return f"custom loss {loss.digest()}"


def checked_solver(solver: Any) -> Solver | None:
    """Returns a `solver=` option, or says what is wrong with it."""
    if solver is None or isinstance(solver, Solver):
        return solver
    hint = " Wrap an Optax optimiser in solvers.descent." if hasattr(solver, "update") else ""
    raise ValueError(f"solver must come from jaxml.solvers, but it is {solver!r:.60}.{hint}")
