"""The paper's features for RALP."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from npalp_jax._util.arrays import Array, ArrayInput, as_array, as_float, is_traced
from npalp_jax._util.checks import positive_count
from npalp_jax._util.pytrees import pytree
from npalp_jax.errors import InputError
from npalp_jax.metric import Metric, coordinates, separation

MAX_FEATURES = 100_000


@pytree
class GaussianFeatures:
    """exp(-|k(s) - c|^2 / (2 sigma^2)) for each of `centers` [f, e], where k is the metric's map.

    >>> features = npalp.parametric.GaussianFeatures.grid(0.0, 1.0, count=2, sigma=1.0)
    >>> np.allclose(features([0.0]), [1, np.exp(-0.5)])
    True
    """

    centers: Array
    sigma: Array
    metric: Metric

    @classmethod
    def grid(
        cls, low: Array, high: Array, count: int, sigma: ArrayLike, metric: Metric | None = None
    ) -> "GaussianFeatures":
        """Space `count` centres evenly along each axis of the box from `low` [e] to `high` [e]."""
        low, high = (np.ravel(as_array(corner, "a corner of the grid")) for corner in (low, high))
        if low.shape != high.shape or not low.size or not np.isfinite([low, high]).all():
            raise InputError(f"low and high must be equally many finite numbers, not {low} and {high}")
        if positive_count(count, "count") ** len(low) > MAX_FEATURES:
            raise InputError(f"{count}^{len(low)} features are more than the limit of {MAX_FEATURES:,}")
        sigma = as_float(as_array(sigma, "sigma"))
        if sigma.ndim or not (is_traced(sigma) or 0 < sigma < np.inf):
            raise InputError(f"sigma must be one positive number, not {sigma}")
        axes = np.meshgrid(*np.linspace(low, high, count).T, indexing="ij")
        centers = np.stack(axes, axis=-1).reshape(-1, len(low))
        return cls(centers=as_float(centers), sigma=sigma, metric=metric or Metric())

    def __call__(self, state: ArrayInput) -> jax.Array:
        """Return the features [f] of one state."""
        point, centers = self.metric.embed(as_array(state, "state")[None]), jnp.asarray(self.centers)
        if point.shape[1:] != centers.shape[1:]:
            raise InputError(
                f"the centres have shape {centers.shape}, but an embedded state has {point.shape[1]} numbers"
            )
        return jnp.exp(separation(coordinates(point), coordinates(centers), 2) / (-2 * self.sigma**2))
