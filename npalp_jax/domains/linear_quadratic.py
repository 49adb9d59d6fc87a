"""A linear plant with a quadratic cost, for which the Riccati equation gives the best controller."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from npalp_jax._util.arrays import Array, ArrayInput, as_float
from npalp_jax._util.pytrees import pytree
from npalp_jax.domains.linear import Box, LinearlyParameterized, centered_box


@pytree
class LinearQuadratic(LinearlyParameterized):
    """x' = A x + B u + noise, with reward 1 - (x'Qx + u'Ru) / c. By default a double integrator.

    x and u saturate at -1 and 1, which bounds the features. c, the sum of |Q| and |R|, bounds the cost.

    a, q: [d, d]. b: [d, m]. r: [m, m]. noise: its deviation. start_limit: the most that |x| is at a start.

    >>> state, reward, _ = npalp.domains.LinearQuadratic(noise=0.0).step(jax.random.key(0), [0, 0], [0])
    >>> state.tolist(), float(reward)
    ([0.0, 0.0], 1.0)
    """

    a: Array | Sequence[Any] = ((1.0, 0.2), (0.0, 1.0))
    b: Array | Sequence[Any] = ((0.02,), (0.2,))
    q: Array | Sequence[Any] = ((1.0, 0.0), (0.0, 0.25))
    r: Array | Sequence[Any] = ((0.5,),)
    noise: ArrayInput = 0.02
    start_limit: ArrayLike = 0.5

    lipschitz: ClassVar[float] = 4.0
    planning_points: ClassVar[int] = 21

    @property
    def matrix(self) -> jax.Array:
        both = jnp.concatenate([as_float(self.a), as_float(self.b)], axis=1)
        return both * both.shape[1] ** 0.5

    @property
    def state_range(self) -> Box:
        return centered_box(len(self.a))

    @property
    def start_range(self) -> Box:
        return centered_box(len(self.a), self.start_limit)

    @property
    def action_range(self) -> Box:
        return centered_box(len(self.r))

    def features(self, state: jax.Array, action: jax.Array) -> jax.Array:
        both = jnp.clip(jnp.concatenate([state, action]), -1, 1)
        return both / len(both) ** 0.5

    def reward(self, state: jax.Array, action: jax.Array) -> jax.Array:
        terms: list[tuple[Any, jax.Array]] = [
            (as_float(self.q), jnp.clip(state, -1, 1)),
            (as_float(self.r), jnp.clip(action, -1, 1)),
        ]
        cost = sum((weight * jnp.outer(vector, vector)).sum() for weight, vector in terms)
        return 1 - jnp.divide(cost, sum(abs(weight).sum() for weight, _ in terms))

    def riccati_gain(self) -> np.ndarray:
        """Return K, for which u = -K x is optimal under `discount` as long as nothing saturates."""
        from scipy.linalg import solve_discrete_are

        a, b = (self.discount**0.5 * np.asarray(matrix, float) for matrix in (self.a, self.b))
        q, r = np.asarray(self.q, float), np.asarray(self.r, float)
        cost = solve_discrete_are(a, b, q, r)
        return np.linalg.solve(r + b.T @ cost @ b, b.T @ cost @ a)
