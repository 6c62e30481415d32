"""The centre and the spread of the columns of some weighted rows."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._runtime.trees import frozen


def differ(a: jax.Array, b: jax.Array) -> jax.Array:
    """Whether values differ by more than a few float64 roundings, as `0.1 + 0.2` and 0.3 do not."""
    return jnp.abs(a - b) > 4 * float(np.finfo(float).eps) * jnp.abs(b)


@frozen
class Scaling:
    """Maps the user's columns to working ones, `(x - center) / scale`.

    Attributes:
        varies: False for a column that the training rows cannot tell from the intercept.
    """

    center: jax.Array
    scale: jax.Array
    varies: jax.Array

    @staticmethod
    def of(x: jax.Array, weight: jax.Array, intercept: bool) -> "Scaling":
        """The weighted mean and standard deviation, or 0 and the root mean square."""
        counts, share = (weight > 0)[:, None], weight / weight.sum()
        fixed = jax.lax.stop_gradient(x)
        low = jnp.min(fixed, axis=0, where=counts, initial=jnp.inf)
        high = jnp.max(fixed, axis=0, where=counts, initial=-jnp.inf)
        if intercept:
            varies, center = differ(low, high), jnp.clip(share @ x, low, high)
        else:
            varies, center = (low != 0) | (high != 0), jnp.zeros_like(low)
        reach = jax.lax.stop_gradient(
            jnp.where(varies, jnp.maximum(high - center, center - low), 1)
        )
        # A row of weight 0 stays, for the derivative in its weight, unless it would overflow.
        apart = x - center[None]
        unit = jnp.where(jnp.isfinite((apart / reach[None]) ** 2), apart, 0) / reach[None]
        variance = share @ unit**2 - intercept * (share @ unit) ** 2
        return Scaling(center, reach * jnp.sqrt(jnp.where(varies, variance, 1)), varies)

    def columns(self, x: jax.Array) -> jax.Array:
        """The working columns."""
        return jnp.where(self.varies[None], (x - self.center[None]) / self.scale[None], 0)

    def metric(self, standardize: bool) -> jax.Array:
        """What each squared working coefficient adds to the squared norm that is penalised."""
        return jnp.where(
            self.varies, 1 if standardize else self.scale**-2, jnp.ones_like(self.scale)
        )
