"""`Policy`, and `load`, which reads one back."""

import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax import envelope
from npalp_jax._util.arrays import Array, ArrayInput, is_traced
from npalp_jax._util.pytrees import host_only, pytree, static
from npalp_jax.data.transitions import Notes
from npalp_jax.envelope import Cones
from npalp_jax.errors import ConvergenceError, InputError
from npalp_jax.metric import Metric, distance
from npalp_jax.policy import file
from npalp_jax.policy.acting import Controller, Memory, Observation
from npalp_jax.policy.basic import basic_cones
from npalp_jax.policy.greedy import action_at, cone_at, take_or_fill, usable_cone, value_at
from npalp_jax.policy.named_states import in_policy_order
from npalp_jax.policy.numpy_search import NumpySearch
from npalp_jax.policy.report import Convergence, Report


@pytree
class Explanation:
    """Why a policy acts as it does. Each field leads with the batch axes of the states asked about."""

    action: Array
    value: jax.Array
    row: jax.Array  # the row of the transitions whose action this is
    logged_state: jax.Array  # that row's state
    distance: jax.Array  # from the state to that row, in the policy's metric
    distance_to_data: jax.Array  # from the state to the nearest logged one


@pytree
class Policy:
    """V(x) = offset + max over cones of [height - slope d(x, apex)], and the action of the cone that wins.

    States are arrays, or else a frame, a Series or a mapping, whose columns are taken by name.
    """

    metric: Metric
    cones: Cones  # [b]: the samples that are kept
    row: jax.Array  # [b]: each cone's row in the transitions
    action: Array  # [b, ...]
    offset: jax.Array  # kept apart from the heights, so that a large common reward costs no digits
    lipschitz: Array
    discount: Array
    centered_state: jax.Array  # [n, ...]: every logged state, less the metric's centre
    valid: jax.Array  # [n]
    notes: Notes = static(Notes())
    report: Report | None = host_only()  # what `fit` tried and chose
    convergence: Convergence | None = host_only()  # of `fit`'s solve

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The shape of one state."""
        return self.centered_state.shape[self.valid.ndim :]

    def value(self, states: Observation) -> jax.Array:
        """Return the value of one state, or of states with any leading batch axes."""
        return value_at(self.metric, self.cones, self.offset, *self._queries(states))

    def act(self, states: Observation) -> Array:
        """Return the logged action of the winning sample, with its logged dtype and shape.

        A state that is not finite or whose distance overflows raises, as does a failed solve. Inside a trace
        they give NaN, or the dtype's extreme value for integers.
        """
        action, _ = self.step(self.start(states), states)
        return action

    def start(self, observation: Observation) -> Memory:
        """Return the memory for an episode that begins at this observation, or at one in each lane.

        The memory is a pytree of fixed shape, to hand to `step` with the same observation. It is empty for a
        policy that acts on the present observation alone.
        """
        return ()

    def step(self, memory: Memory, observation: Observation) -> tuple[Array, Memory]:
        """Return the action, as `act` does, and the memory for the episode's next step.

        `start` and `step` are pure functions, so they compose with jit, vmap, scan and grad.
        """
        if self._numpy_search is not None and (cone := self._numpy_search.winner(observation)) is not None:
            return self.action.take(cone, axis=0), memory
        return action_at(self.action, cone_at(self.metric, self.cones, *self._queries(observation))), memory

    def with_applied(self, memory: Memory, action: ArrayInput) -> Memory:
        """Return the memory as it would be if the last `step` had given this action."""
        return memory

    def controller(self) -> Controller:
        """Return a function from each observation to its action, which keeps the memory between calls.

        Call it as `control(observation)`, or `control(observation, applied=last)` if the actuator did not do
        as it was told. `control.reset()` begins a new episode.
        """
        self.require_solved()
        return Controller(self)

    def explain(self, states: Observation) -> Explanation:
        """Return the logged row behind each action, and how far each state is from the data."""
        # The actions stay off the device, which might round them.
        cone, fields = _explain(dataclasses.replace(self, action=np.zeros(0)), *self._queries(states))
        return Explanation(action=action_at(self.action, cone), **fields)

    def basic(self) -> jax.Array:
        """Mark the cones [b] that the envelope needs. Unlike `sparsify`, this works inside a trace."""
        return basic_cones(self.cones)

    def sparsify(self) -> "Policy":
        """Drop the samples whose cones lie under another's. No value changes, and acting gets faster."""
        self.require_solved()
        keep = np.asarray(self.basic())
        cones, row, action = jax.tree.map(
            lambda field: np.asarray(field)[keep], (self.cones, self.row, self.action)
        )
        return dataclasses.replace(self, cones=jax.device_put(cones), row=jax.device_put(row), action=action)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one .npz file, atomically and with no pickle. `npalp.load` reads it."""
        self.require_solved()
        file.write(path, vars(self))

    def require_solved(self) -> None:
        """Raise unless this is the policy of one solve that gave values."""
        self._require_single()
        if np.isnan(np.asarray(self.offset)):
            raise ConvergenceError("this policy comes from a failed solve; solution.check() names the cause")

    @functools.cached_property
    def _numpy_search(self) -> NumpySearch | None:
        if is_traced(self) or self.valid.ndim != 1 or np.isnan(np.asarray(self.offset)):
            return None
        return NumpySearch.of(self.metric, self.cones, self.state_shape)

    def _require_single(self) -> None:
        if self.valid.ndim != 1:
            raise InputError("this is a batch of policies: use jax.vmap, or pick one with jax.tree.map")

    def _queries(self, states: Observation) -> tuple[Array, tuple[int, ...]]:
        """Return the states centred and as rows, and their batch shape."""
        self._require_single()
        states = in_policy_order(states, self)
        if not is_traced(states, self.offset):
            self.require_solved()
        return self.metric.as_rows(states, self.state_shape)


def load(path: str | os.PathLike[str], *, metric: Metric | None = None) -> Policy:
    """Read a saved policy. A metric that is a function is code, which no file holds: pass it again."""
    return Policy(**file.read(path, metric))


@functools.partial(jax.jit, static_argnames="batch")
def _explain(policy: Policy, states: jax.Array, batch: tuple) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Return the highest cones, and every field of an `Explanation` but the action."""
    metric = policy.metric
    points = metric.embed_centered(states)
    cone, height = usable_cone(policy.cones, points)
    logged = metric.embed_centered(policy.centered_state)
    nearest = envelope.nearest(logged, policy.valid, points, 1, metric.norm)[0]
    row = policy.row.at[cone].get(mode="fill", fill_value=-1)
    state = take_or_fill(policy.centered_state, jnp.where(row < 0, len(logged), row))
    fields = {
        "value": policy.offset + height,
        "row": row,
        "logged_state": metric.uncentered(state),
        "distance": distance(points, take_or_fill(policy.cones.apex, cone), metric.norm),
        "distance_to_data": distance(points, logged[nearest], metric.norm),
    }
    return jax.tree.map(lambda field: field.reshape(batch + field.shape[1:]), (cone, fields))
