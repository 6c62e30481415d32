"""A user's own family, of which neither the units nor the convexity are known."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import cg

from jaxml._core.contracts import custom_loss_name
from jaxml._data.rows import Data
from jaxml._data.scaling import Scaling
from jaxml._runtime.staging import Staged
from jaxml._runtime.trees import frozen, static
from jaxml.solvers._glm.design import Coefficients, in_user_units, rows_last, with_first
from jaxml.solvers._glm.families import Family

_DECADES = 10.0 ** np.arange(-24, 24.1, 0.5)
_LEVELS = np.concatenate([-_DECADES[::-1], [0], _DECADES])


@frozen
class Own(Family):
    """The user's functions of one row, traced.

    Attributes:
        row: The shape of one row of `y`.
        meaning: What the loss is, as far as is known, from `meaning_of`.
    """

    takes_zeros = False
    row_loss: Staged
    inverse_link: Staged | None
    kind: Any = static()  # type: ignore[misc]
    row: tuple[int, ...] = static()
    meaning: str = static()

    @property
    def loss_name(self) -> str:  # type: ignore[override]
        return custom_loss_name(self.row_loss)

    @property
    def loss_identity(self) -> Any:  # type: ignore[override]
        return self.row_loss

    def output(self, z: jax.Array) -> jax.Array:
        return z if self.inverse_link is None else jax.vmap(self.inverse_link)(z)

    def output_loss(self, output: jax.Array, y: jax.Array) -> jax.Array:
        return jax.vmap(self.row_loss)(output, y)

    def loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return self.output_loss(self.output(z), y)

    def slope(self, z: jax.Array, y: jax.Array) -> jax.Array:
        def of_fit(z: jax.Array) -> jax.Array:
            value, pull_back = jax.vjp(lambda z: self.loss(z, y.T.reshape(-1, *self.row)), z)
            # A slope can be finite outside the loss's domain, as that of a logarithm is.
            return jnp.where(jnp.isnan(value), jnp.nan, pull_back(jnp.ones_like(value))[0])

        return jax.vmap(of_fit)(z.reshape(-1, z.shape[-1])).reshape(z.shape)

    def total(self, z: jax.Array, y: jax.Array, weight: jax.Array) -> jax.Array:
        """The weighted loss at `z` of shape `(1, n)`, which is infinite outside its domain."""
        losses = self.loss(z[0], y.T.reshape(-1, *self.row))
        value = jnp.sum(jnp.where(weight > 0, weight * losses, 0))
        return jnp.where(jnp.isfinite(value), value, jnp.inf)

    def baseline(self, y: jax.Array, weight: jax.Array, offset: jax.Array) -> jax.Array:
        """Scans every order of magnitude and the mean of `y`, then bisects beside the best."""

        def total(level: jax.Array) -> jax.Array:
            return self.total(level + offset, y, weight)

        def rising(level: jax.Array) -> jax.Array:
            return jnp.sum(jnp.where(weight > 0, weight * self.slope(level + offset, y)[0], 0))

        levels = jnp.sort(jnp.append(_LEVELS.astype(y.dtype), (y[0] - offset[0]) @ weight))
        values = jax.lax.map(total, levels)
        best = jnp.argmin(values)
        beside = levels[jnp.clip(jnp.where(rising(levels[best]) > 0, best - 1, best + 1), 0)]

        def halve(_: Any, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            near, far = ends
            middle = (near + far) / 2
            falling = rising(middle) * jnp.sign(far - near) < 0
            return jnp.where(falling, middle, near), jnp.where(falling, far, middle)

        level = jax.lax.fori_loop(0, 50, halve, (levels[best], beside))[0]
        level = jnp.where(total(level) <= values[best], level, levels[best])
        # If the loss falls all the way to one end, a solver must be left to find that out.
        return jnp.where(values[best] < jnp.minimum(values[0], values[-1]), level, 0)[None]


def first_coefficients(family: Own, data: Data, intercept: bool) -> Coefficients:
    """The best constant or, if its loss is less, least squares on the first column of `y`."""
    family, data = jax.lax.stop_gradient((family, data))
    share, scaling = data.weight / data.weight.sum(), Scaling.of(data.x, data.weight, intercept)
    y, offset = rows_last(data, family)
    columns = jnp.where(share[:, None] > 0, scaling.columns(data.x), 0)
    target = jnp.where(share > 0, y[0] - offset[0], 0)
    mean = intercept * (target @ share)
    unit = jnp.abs(target - mean).max()
    pull = (share * (target - mean) / unit) @ columns
    slopes = unit * cg(lambda v: (share * (columns @ v)) @ columns, pull, maxiter=100)[0]
    level = intercept * family.baseline(y, share, offset)
    line = (columns @ slopes + mean)[None]
    better = family.total(line + offset, y, share) < family.total(level[None] + offset, y, share)
    theta = with_first(jnp.where(better, mean, level[0]), jnp.where(better, slopes, 0))
    return in_user_units(scaling, theta[None], ())
