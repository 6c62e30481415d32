"""The penalties of linear models, beside their own `l1` and `l2`. They add together with `+`."""

from typing import Any

from jax.typing import ArrayLike

from jaxml._input.domains import NONNEGATIVE
from jaxml._input.tables import by_position
from jaxml._runtime.options import hyperparameter
from jaxml.penalties._bounds import Bounds
from jaxml.penalties._group import Group, read_groups
from jaxml.penalties._penalty import Penalty
from jaxml.penalties._quadratic import QuadraticForm

__all__ = ["Penalty", "bounds", "group", "quadratic"]


def group(strength: ArrayLike, groups: Any = None) -> Penalty:
    """The group lasso, `strength * sum(sqrt(size) * norm(coef))`, which drops whole groups.

    A group's size is its number of terms in the training rows. Its norm is over all their outputs.
    Columns of numbers are standardised, and levels are not, as with `l1`.

    Args:
        strength: A number.
        groups: A label for each column. Or a list of groups, each a list of columns by name or
            position; a column in none is not penalised. By default each column is a group, so a
            categorical one keeps or loses all its levels.
            A formula's terms count as columns.

    Examples:
        >>> import jaxml as jm
        >>> x, y = [[1, 0, 1], [-1, 0, 1], [0, 1, -1], [0, -1, -1]], [3, -3, 4, -4]
        >>> model = jm.models.linear(penalty=group(2**0.5, [0, 0, 1]), standardize=False)
        >>> jm.fit(model, x, y).params.coef.round(6)
        array([2.4, 3.2, 0. ])
    """
    strength = hyperparameter("strength", strength, NONNEGATIVE)
    return Group(strength, read_groups(by_position("groups", groups)))


def quadratic(matrix: ArrayLike, columns: Any = None) -> Penalty:
    """`coef @ matrix @ coef / 2`, in the user's units, such as the roughness of a spline.

    Args:
        matrix: Symmetric and positive semi-definite, with a row for each term.
        columns: The column, or the list of columns, whose terms those are. By default, all.
            A formula's terms count as columns.

    Examples:
        >>> import jaxml as jm
        >>> apart = quadratic([[1, -1], [-1, 1]])
        >>> model = jm.models.linear(penalty=apart, intercept=False)
        >>> jm.fit(model, [[1, 0], [0, 1]], [0, 3]).params.coef.round(6)
        array([1., 2.])
    """
    return QuadraticForm.of(matrix, columns)


def bounds(low: Any = None, high: Any = None) -> Penalty:
    """Keeps the coefficients from `low` to `high`, in the user's units. The intercept is free.

    Args:
        low: A number, one per column or per term, or a dict by column. None is no bound. A
            categorical column's bound holds for each of its levels.
        high: The upper bounds, in any form that `low` takes.

    Examples:
        >>> import jaxml as jm
        >>> x, y = [[1, 0], [0, 1], [0, 0]], [4, -1, 1]
        >>> jm.fit(jm.models.linear(penalty=bounds(0)), x, y).params.coef.round(6)
        array([4., 0.])
    """
    return Bounds.of(low, high)
