"""A walk over mixed ground, with a small reward near the start and a large one far away."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax._util.arrays import Array, ArrayInput, as_float
from npalp_jax._util.pytrees import pytree
from npalp_jax.data.transitions import Notes
from npalp_jax.domains.linear import Box, LinearlyParameterized


@pytree
class Terrain(LinearlyParameterized):
    """State a position in [-1, 1]^2, action a heading in [-1, 1]^2. A step moves by speed times the action.

    `speed` and `payoff` are tables over a grid of nodes, x first, interpolated in between. The features are
    each node's interpolation weight times (1, action), so one position tells nothing about a distant one.

    >>> state, _, _ = npalp.domains.Terrain(noise=0.0).step(jax.random.key(0), [0.0, 0.0], [1.0, 0.0])
    >>> state.shape, bool(state[0] > 0)
    ((2,), True)
    """

    speed: Array | Sequence[Any] = ((0.3, 0.25, 0.3), (0.15, 0.05, 0.25), (0.1, 0.15, 0.3))
    payoff: Array | Sequence[Any] = ((0.2, 0.0, 0.0), (0.0, 0.0, 0.0), (0.0, 0.0, 1.0))
    noise: ArrayInput = 0.02

    notes: ClassVar[Notes] = Notes(state_names=("x", "y"), action_names=("heading_x", "heading_y"))
    lipschitz: ClassVar[float] = 8.0
    state_range: ClassVar[Box] = (-1.0, -1.0), (1.0, 1.0)
    start_range: ClassVar[Box] = (-0.9, -0.9), (-0.7, -0.7)
    action_range: ClassVar[Box] = (-1.0, -1.0), (1.0, 1.0)

    @property
    def matrix(self) -> jax.Array:
        speed = as_float(self.speed)
        x, y = np.meshgrid(*self._nodes(), indexing="ij")
        rows = jnp.array([[x, speed, 0 * speed], [y, 0 * speed, speed]])
        return 3**0.5 * rows.reshape(2, -1)

    def features(self, state: jax.Array, action: jax.Array) -> jax.Array:
        return jnp.outer(jnp.append(jnp.ones(1), action), self._weights(state)).reshape(-1) / 3**0.5

    def reward(self, state: jax.Array, action: jax.Array) -> jax.Array:
        return (as_float(self.payoff) * self._weights(state)).sum()

    def _nodes(self) -> list[np.ndarray]:
        return [as_float(np.linspace(-1, 1, count)) for count in as_float(self.speed).shape]

    def _weights(self, state: jax.Array) -> jax.Array:
        x, y = (
            jnp.maximum(1 - abs(position - nodes) / (nodes[1] - nodes[0]), 0)
            for position, nodes in zip(jnp.clip(state, -1, 1), self._nodes(), strict=True)
        )
        return jnp.outer(x, y)
