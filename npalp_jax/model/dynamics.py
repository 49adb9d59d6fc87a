"""What every kind of learned dynamics provides."""

from typing import Protocol

import jax

from npalp_jax._util.arrays import Array
from npalp_jax._util.pytrees import pytree
from npalp_jax.model.encoding import Encoding


@pytree
class ModelStep:
    """One step of a batch of rollouts."""

    state: Array  # [n, ...], less the encoding's centre
    reward: Array  # [n]: expected
    termination: Array  # [n]: the probability that the episode ends
    unknown: Array  # [n]: the probability that the step counts as having left the data


class Dynamics(Protocol):
    """A pytree."""

    @property
    def encoding(self) -> Encoding: ...

    def step(self, state: jax.Array, action: jax.Array, time: jax.Array, noise_seed: jax.Array) -> ModelStep:
        """Step centred states [n, ...] by actions [n, ...] in the log's units.

        Each rollout's noise follows from its `noise_seed` [n] and the `time`, so that policies can share it.
        """
