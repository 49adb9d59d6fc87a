"""Bicycle balancing, after Ernst, Geurts and Wehenkel (2005)."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp

from npalp_jax._util.arrays import ArrayInput
from npalp_jax._util.pytrees import pytree
from npalp_jax.data.transitions import Notes
from npalp_jax.domains.domain import Domain, Step, components, noise, uniform_within


@pytree
class Bicycle(Domain):
    """State (handlebar angle, its rate, tilt, its rate); action (torque, displacement of the rider).

    The reward falls from 1 when upright to 0 at `max_tilt`, where the episode ends.

    The fields are the physical constants, in SI units and radians.

    >>> state, reward, fell = npalp.domains.Bicycle().step(jax.random.key(0), np.zeros(4), np.zeros(2))
    >>> state.shape, float(reward), bool(fell)
    ((4,), 1.0, False)
    """

    speed: float | jax.Array = 10 / 3.6
    gravity: float | jax.Array = 9.82
    height: float | jax.Array = 0.94  # of the centre of mass
    front_to_center: float | jax.Array = 0.66
    wheelbase: float | jax.Array = 1.11
    wheel_radius: float | jax.Array = 0.34
    rider_height: float | jax.Array = 0.3  # above the bicycle's centre of mass
    bicycle_mass: float | jax.Array = 15.0
    rider_mass: float | jax.Array = 60.0
    wheel_mass: float | jax.Array = 1.7
    max_torque: float | jax.Array = 2.0
    max_displacement: float | jax.Array = 0.02
    displacement_noise: float | jax.Array = 0.0  # U[-noise, noise] is added to the displacement
    max_handlebar: float | jax.Array = math.radians(80)
    max_tilt: float | jax.Array = math.pi / 15
    time_step: float | jax.Array = 0.01

    notes: ClassVar[Notes] = Notes(
        state_names=("handlebar", "handlebar_rate", "tilt", "tilt_rate"),
        action_names=("torque", "displacement"),
    )
    lipschitz: ClassVar[float] = 0.01
    training_steps: ClassVar[int] = 20
    evaluation_steps: ClassVar[int] = 30_000
    random_episode_length: ClassVar[tuple[float, float]] = (20.0, 0.0)

    def step(self, key: jax.Array, state: ArrayInput, action: ArrayInput) -> Step:
        steer, steer_rate, tilt, tilt_rate = components(state, 4, "state")
        torque, displacement = components(action, 2, "action")
        displacement += noise(key, self.displacement_noise)

        mass = self.bicycle_mass + self.rider_mass
        inertia = (
            13 / 3 * self.bicycle_mass * self.height**2
            + self.rider_mass * (self.height + self.rider_height) ** 2
        )
        wheel_inertia = self.wheel_mass * self.wheel_radius**2
        spin = self.speed / self.wheel_radius
        lean = tilt + jnp.arctan(displacement) / self.height
        # Moments of the turn, written with no sign(steer) so that they are smooth at 0.
        tan = jnp.tan(steer)
        wheels = self.wheel_mass * self.wheel_radius * (jnp.sin(steer) + tan) / self.wheelbase
        rear_to_center = self.wheelbase - self.front_to_center
        body = mass * self.height * tan / jnp.sqrt(self.wheelbase**2 + (rear_to_center * tan) ** 2)
        righting = wheel_inertia * spin * steer_rate + self.speed**2 * (wheels + body)
        toppling = mass * self.height * self.gravity * jnp.sin(lean)
        tilt_acceleration = (toppling - jnp.cos(lean) * righting) / inertia
        steer_acceleration = (torque - 1.5 * wheel_inertia * spin * tilt_rate) / (0.5 * wheel_inertia)

        steer, tilt = steer + self.time_step * steer_rate, tilt + self.time_step * tilt_rate
        at_stop = abs(steer) > self.max_handlebar
        steer = jnp.clip(steer, -self.max_handlebar, self.max_handlebar)
        steer_rate = jnp.where(at_stop, 0, steer_rate + self.time_step * steer_acceleration)
        tilt_rate += self.time_step * tilt_acceleration
        fallen = abs(tilt) > self.max_tilt
        reward = jnp.where(fallen, 0, 1 - abs(tilt) / self.max_tilt)
        return jnp.stack([steer, steer_rate, tilt, tilt_rate]), reward, fallen

    def start(self, key: jax.Array) -> jax.Array:
        return uniform_within(key, [math.pi / 100, 0.1, math.pi / 1200, 0.05])

    def random_action(self, key: jax.Array) -> jax.Array:
        return uniform_within(key, [self.max_torque, self.max_displacement])
