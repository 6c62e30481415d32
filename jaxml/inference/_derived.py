"""Any function of the parameters, with its error by the delta method."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.display import Table, Tabular, entry_names
from jaxml._core.fit import Fit
from jaxml._input.checks import callables
from jaxml._math.arrays import Array
from jaxml._math.quantiles import t_critical, t_tail
from jaxml._programs import jit
from jaxml._programs.staging import Staged, stage
from jaxml._runtime.copies import like
from jaxml._runtime.failures import blanked
from jaxml._runtime.precision import exact_matmul, precision_for, to_device
from jaxml._runtime.trees import frozen, host, static
from jaxml.inference._curvature import Estimates
from jaxml.inference._density import fitted, raveled, refilled, unraveled
from jaxml.inference._inverse import square_root


@frozen
class Derived(Tabular):
    """The result of `Laplace.delta`, `marginal_effects` or `contrast`.

    Attributes:
        estimate: What the function gives at the fit.
        se: Its standard error, shaped like it. NaN where the data do not determine it.
        df: The degrees of freedom of intervals and tests.
        order: If the estimate is a dict, its keys in the order of the table.
        is_ratio: Whether intervals and tests are those of its logarithm.
    """

    estimate: Any
    se: Any
    df: Array
    title: str = static(default="Delta method")
    order: tuple[str, ...] = static(default=())
    is_ratio: bool = static(default=False)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and the upper ends, each shaped like `estimate`."""
        critical, pair = t_critical(level, host(self.df)), host((self.estimate, self.se))
        if self.is_ratio:
            factor = np.exp(critical * pair[1] / pair[0])
            return like(self.df, (pair[0] / factor, pair[0] * factor))
        lower = jax.tree.map(lambda value, se: value - critical * se, *pair)
        return like(self.df, (lower, jax.tree.map(lambda value, se: value + critical * se, *pair)))

    @property
    @np.errstate(all="ignore")
    def p_values(self) -> Any:
        """Two-sided tests that each entry is 0, or that a ratio is 1, shaped like `estimate`."""
        estimate, se, df = host((self.estimate, self.se, self.df))
        if self.is_ratio:
            estimate, se = np.log(estimate), se / estimate
        return like(self.df, jax.tree.map(lambda a, b: 2 * t_tail(a / b, df), estimate, se))

    def _table(self) -> Table:
        parts = self.estimate, self.se, self.p_values, *self.interval()
        leaves = (
            [part[name] for name in self.order] or jax.tree.leaves(part) for part in host(parts)
        )
        numbers, names = (
            map(raveled, leaves),
            list(self.order) or entry_names(self.estimate, "value"),
        )
        columns = zip(("estimate", "se", "p", "2.5%", "97.5%"), numbers, strict=True)
        return Table(self.title, [("term", names), *columns])

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.df)


def derived(fit: Fit, estimates: Estimates, function: Callable[[Any], Any]) -> Derived:
    """See `Laplace.delta`."""
    callables(function=function)
    params = fit.solution.params

    def of_arrays(arrays: list[jax.Array]) -> Any:
        value = function(fit.predictor.unpack(refilled(params, arrays)))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, arrays[0].dtype), value)

    with precision_for(fitted(params)) as precision:
        arrays, estimates = precision.cast((fitted(params), estimates))
        staged = exact_matmul(stage)(of_arrays, arrays)
        if not jax.tree.leaves(staged.shape):
            raise ValueError("function must return arrays, but it returned none.")
        return precision.deliver(_derived(*to_device((staged, arrays, estimates))))


@jit
@exact_matmul
def _derived(function: Staged, arrays: list[jax.Array], estimates: Estimates) -> Derived:
    def flat(point: Array) -> Array:
        return raveled(jax.tree.leaves(function(unraveled(point, arrays))))

    estimate, point = function(arrays), raveled(arrays)
    values, structure = jax.tree.flatten(estimate)
    slopes = (jax.jacrev if raveled(values).size <= point.size else jax.jacfwd)(flat)(point)
    working = slopes @ estimates.jacobian
    variance = ((working @ estimates.working_cov) * working).sum(axis=1)
    # A combination of collinear coefficients may be determined, though none of them is.
    lost = estimates.without_errors()
    known = ~estimates.null_space.moves(working.T) & ~((slopes != 0) & lost[None]).any(axis=1)
    se = blanked(known & (variance >= 0), square_root(variance))
    return Derived(estimate, jax.tree.unflatten(structure, unraveled(se, values)), estimates.df)
