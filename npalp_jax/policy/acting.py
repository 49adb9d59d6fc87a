"""The one way to act: `start` gives an episode's first memory, and `step` an action and the next memory."""

import copy
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np
from jax.tree_util import Partial

from npalp_jax._util.arrays import Array, ArrayInput, as_array, namespace, trailing
from npalp_jax._util.pytrees import pytree
from npalp_jax.errors import InputError

# A pytree of arrays that lead with the observation's batch axes. Its structure and shapes never change.
Memory: TypeAlias = Any
Observation: TypeAlias = Any  # numbers; or a frame, a Series or a mapping, whose columns are taken by name


class Actor(Protocol):
    """What a rollout asks of a policy."""

    def start(self, observation: Observation) -> Memory: ...

    def step(self, memory: Memory, observation: Observation) -> tuple[Array, Memory]: ...


class _Controllable(Actor, Protocol):
    def start(self, observation: Observation, applied: ArrayInput | None = None) -> Memory: ...

    def outside(self, states: Observation) -> Array: ...

    def with_applied(self, memory: Memory, action: ArrayInput) -> Memory: ...


@pytree
class Memoryless:
    """A function from one observation to an action, as an `Actor`."""

    function: Partial

    def start(self, observation: Observation) -> Memory:
        return ()

    def step(self, memory: Memory, observation: Observation) -> tuple[Array, Memory]:
        return self.function(observation), memory


class Controller:
    """A policy that keeps its own memory, for a loop on the host. `policy.controller()` makes one.

    >>> data = npalp.read({"obs": [0.0, 1.0, 0.0], "action": [1, 0, 1], "reward": [1, 1, 1]})
    >>> policy = npalp.fit(data, 0.9, lipschitz=10.0, neighbors=1)
    >>> control = policy.controller()
    >>> int(control(0.1)), bool(control.outside)
    (1, False)
    """

    def __init__(self, policy: _Controllable) -> None:
        self._policy = policy
        self._memory: Memory = None
        self._observation: Observation = None
        self._restarts: bool | np.ndarray = True  # the lanes whose next call begins an episode

    def __call__(self, observation: Observation, *, applied: ArrayInput | None = None) -> Array:
        """Return the action for one observation, or for one in each of several lanes.

        applied: what the actuator really did after the last call, if that was not the action returned.
        At the first call it is the input that the plant has just now.
        """
        memory = self._memory
        if self._restarts is True:
            memory = self._policy.start(observation, applied)
        else:
            if applied is not None:
                memory = self._policy.with_applied(memory, applied)
            if isinstance(restarts := self._restarts, np.ndarray):
                memory = jax.tree.map(
                    lambda new, old: namespace(new, old).where(trailing(restarts, np.ndim(new)), new, old),
                    self._policy.start(observation),
                    memory,
                )
        action, memory = self._policy.step(memory, observation)
        if isinstance(action, jax.core.Tracer):
            raise InputError("a controller runs on the host: in a trace, use policy.start and policy.step")
        self._memory, self._restarts, self._observation = memory, False, copy.copy(observation)
        return action

    @property
    def outside(self) -> Array:
        """Whether the last observation lay outside the data, in each lane."""
        if self._observation is None:
            raise InputError("the controller has seen no observation yet")
        return self._policy.outside(self._observation)

    def reset(self, lanes: ArrayInput | None = None) -> None:
        """Begin a new episode at the next call: in every lane, or in those where `lanes` is true."""
        if lanes is None:
            self._restarts = True
            return
        mask = np.asarray(as_array(lanes, "lanes"))
        if mask.dtype != bool:
            raise InputError(f"lanes must be true or false for each lane, not {mask.dtype} numbers")
        if self._restarts is not True:
            self._restarts = np.asarray(mask | self._restarts)


def require_no_controller(policy: object) -> None:
    """A rollout would take a controller for a function, and its episodes would share one memory."""
    if isinstance(policy, Controller):
        raise InputError("pass the policy, not its controller: each episode needs a memory of its own")
