"""A policy's memory: the last few actions and observations.

A window is one row of numbers: the observation, the h actions before it, and the h observations before it,
the latest first. The memory is the window without the present observation.
"""

import math

import numpy as np

from npalp_jax._util.arrays import Array, namespace
from npalp_jax._util.pytrees import pytree, static


@pytree
class Window:
    """Axis letters: n lanes, d numbers of an observation, m of an action."""

    usual_action: Array  # [d + 1, m]: an affine guess at the input, for a start at which it is not given
    steps: int = static()  # h
    observation_shape: tuple[int, ...] = static()

    @property
    def widths(self) -> tuple[int, int]:
        """Return d and m."""
        return math.prod(self.observation_shape), self.usual_action.shape[-1]

    @property
    def memory_size(self) -> int:
        return self.steps * sum(self.widths)

    def start(self, observation: Array, applied: Array | None) -> Array:
        """Return the memory of a plant that has long been at rest, at [n, d] under the input [n, m]."""
        xp = namespace(self, observation, applied)
        if applied is None:
            applied = observation @ xp.asarray(self.usual_action[:-1]) + self.usual_action[-1:]
        return xp.concatenate([xp.tile(applied, (1, self.steps)), xp.tile(observation, (1, self.steps))], 1)

    def advanced(self, memory: Array, observation: Array, action: Array) -> Array:
        """Return the memory after a step."""
        if not self.steps:
            return memory
        (d, m), split = self.widths, self.steps * self.widths[1]
        parts = [action, memory[:, : split - m], observation, memory[:, split:-d]]
        return namespace(parts).concatenate(parts, 1)


def window_columns(observations: int, actions: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the places in a window of the observations [h + 1, d] and of the actions [h, m], by age."""
    places = np.arange(observations + steps * (observations + actions))
    now, acted, seen = np.split(places, [observations, observations + steps * actions])
    return np.r_[now, seen].reshape(steps + 1, observations), acted.reshape(steps, actions)
