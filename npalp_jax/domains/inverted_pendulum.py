"""The inverted pendulum on a cart, after Lagoudakis and Parr (2003)."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax._util.arrays import ArrayInput
from npalp_jax._util.pytrees import pytree, static
from npalp_jax._util.trigonometry import sine_and_cosine
from npalp_jax.data.transitions import Notes
from npalp_jax.domains.domain import Domain, Step, components, noise, uniform_within

RUNGE_KUTTA_STEPS = 10


@pytree
class InvertedPendulum(Domain):
    """State (angle, its rate); action a force in [-50, 50]. Reward 1 - (force/50)^2 until it falls.

    The fields are the physical constants, in SI units. force_noise: the half-width of uniform noise on the
    force. force_levels: how many forces a random policy chooses among, if not all. effort_cost: multiplies
    the reward's second term.

    >>> state, reward, fell = npalp.domains.InvertedPendulum().step(jax.random.key(0), [0.0, 0.0], 25.0)
    >>> state.shape, float(reward), bool(fell)
    ((2,), 0.75, False)
    """

    gravity: float | jax.Array = 9.8
    pole_mass: float | jax.Array = 2.0
    cart_mass: float | jax.Array = 8.0
    half_length: float | jax.Array = 0.5
    max_force: float | jax.Array = 50.0
    force_noise: float | jax.Array = 0.0  # U[-force_noise, force_noise] is added to the force
    effort_cost: float | jax.Array = 1.0  # at 0 the reward is 1 until the pole falls
    time_step: float | jax.Array = 0.1
    force_levels: int | None = static(None)  # train on this many evenly spaced forces, or on any

    notes: ClassVar[Notes] = Notes(state_names=("angle", "angular_velocity"), action_names=("force",))
    lipschitz: ClassVar[float] = 10.0
    training_steps: ClassVar[int] = 3000
    evaluation_steps: ClassVar[int] = 3000
    random_episode_length: ClassVar[tuple[float, float]] = (9.2, 2.6)

    def step(self, key: jax.Array, state: ArrayInput, action: ArrayInput) -> Step:
        angle, rate = components(state, 2, "state")
        (force,) = components(action, 1, "action")
        push = force + noise(key, self.force_noise)
        h = self.time_step / RUNGE_KUTTA_STEPS

        def runge_kutta(_: int, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            th, w1 = now
            a1 = self._acceleration(th, w1, push)
            w2 = w1 + h / 2 * a1
            a2 = self._acceleration(th + h / 2 * w1, w2, push)
            w3 = w1 + h / 2 * a2
            a3 = self._acceleration(th + h / 2 * w2, w3, push)
            w4 = w1 + h * a3
            a4 = self._acceleration(th + h * w3, w4, push)
            return th + h / 6 * (w1 + 2 * w2 + 2 * w3 + w4), w1 + h / 6 * (a1 + 2 * a2 + 2 * a3 + a4)

        # Under shard_map a loop's carry must vary over every axis that its result does.
        still = jnp.zeros_like(h * self._acceleration(angle, rate, push))
        angle, rate = lax.fori_loop(0, RUNGE_KUTTA_STEPS, runge_kutta, (angle + still, rate + still))
        fallen = abs(angle) > math.pi / 2
        reward = jnp.where(fallen, 0, 1 - self.effort_cost * (force / self.max_force) ** 2)
        return jnp.stack([angle, rate]), reward, fallen

    def _acceleration(self, angle: jax.Array, rate: jax.Array, force: jax.Array) -> jax.Array:
        sin, cos = sine_and_cosine(angle)
        total_mass = self.pole_mass + self.cart_mass
        share = self.pole_mass / total_mass
        torque = self.gravity * sin - cos * (share * self.half_length * rate**2 * sin + force / total_mass)
        return torque / (self.half_length * (4 / 3 - share * cos**2))

    def start(self, key: jax.Array) -> jax.Array:
        return uniform_within(key, [0.2, 0.2])

    def random_action(self, key: jax.Array) -> jax.Array:
        if self.force_levels is None:
            return uniform_within(key, self.max_force)
        return self.max_force * jax.random.choice(key, jnp.linspace(-1, 1, self.force_levels))
