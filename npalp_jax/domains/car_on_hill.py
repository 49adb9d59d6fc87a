"""The car on the hill of Ernst, Geurts and Wehenkel (2005)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax._util.arrays import ArrayInput
from npalp_jax._util.pytrees import pytree
from npalp_jax.data.transitions import Notes, Transitions
from npalp_jax.domains.domain import Domain, Step, components, uniform_within
from npalp_jax.metric import Metric

EULER_STEPS = 100


@pytree
class CarOnHill(Domain):
    """State (position, velocity); action a force of -4 or 4. Reward 1 at the top, -1 out of bounds.

    The fields are the physical constants, in SI units.

    >>> state, reward, ended = npalp.domains.CarOnHill().step(jax.random.key(0), [0.99, 1.0], 4.0)
    >>> state.shape, float(reward), bool(ended)
    ((2,), 1.0, True)
    """

    gravity: float | jax.Array = 9.81
    mass: float | jax.Array = 1.0
    force: float | jax.Array = 4.0
    max_speed: float | jax.Array = 3.0
    time_step: float | jax.Array = 0.1

    notes: ClassVar[Notes] = Notes(state_names=("position", "velocity"), action_names=("force",))
    lipschitz: ClassVar[float] = 1.0
    training_steps: ClassVar[int] = 200
    evaluation_steps: ClassVar[int] = 200
    random_episode_length: ClassVar[tuple[float, float]] = (50.0, 40.0)

    def step(self, key: jax.Array, state: ArrayInput, action: ArrayInput) -> Step:
        position, velocity = components(state, 2, "state")
        (force,) = components(action, 1, "action")
        interval = self.time_step / EULER_STEPS

        def euler(_: int, moved: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            # Summing the change apart from the state keeps float32 rounding from adding up.
            p, v = position + moved[0], velocity + moved[1]
            return moved[0] + interval * v, moved[1] + interval * self._acceleration(p, v, force)

        still = jnp.zeros_like(interval * self._acceleration(position, velocity, force))
        moved = lax.fori_loop(0, EULER_STEPS, euler, (still, still))
        p, v = position + moved[0], velocity + moved[1]
        lost, won = (p < -1) | (abs(v) > self.max_speed), p > 1
        return jnp.stack([p, v]), jnp.where(lost, -1, won.astype(p.dtype)), lost | won

    def _acceleration(self, p: jax.Array, v: jax.Array, force: jax.Array) -> jax.Array:
        # The hill is p^2 + p left of 0, and p / sqrt(1 + 5 p^2) right of it.
        stretch = 1 + 5 * p**2
        right_slope = 1 / (stretch * jnp.sqrt(stretch))
        slope = jnp.where(p < 0, 2 * p + 1, right_slope)
        curvature = jnp.where(p < 0, 2, -15 * p * right_slope / stretch)
        return (force / self.mass - self.gravity * slope - v**2 * slope * curvature) / (1 + slope**2)

    def start(self, key: jax.Array) -> jax.Array:
        return self.evaluation_start(key) + uniform_within(key, [0.5, 0.5])

    def evaluation_start(self, key: jax.Array) -> jax.Array:
        return jnp.array([-0.5, 0.0])

    def random_action(self, key: jax.Array) -> jax.Array:
        return self.force * jax.random.rademacher(key, (), float)

    def metric(self, data: Transitions) -> Metric:
        return Metric.scaled([1.0, 1 / self.max_speed])
