"""`Policy`, and `load`, which reads one back."""

import dataclasses
import functools
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax import envelope
from npalp_jax._util.arrays import Array, ArrayInput, as_array, as_float, is_traced, namespace
from npalp_jax._util.checks import batch_shape, require_finite
from npalp_jax._util.pytrees import host_only, pytree, static
from npalp_jax.data.transitions import Notes
from npalp_jax.envelope import Cones
from npalp_jax.errors import ConvergenceError, InputError
from npalp_jax.metric import Metric, distance
from npalp_jax.policy import file
from npalp_jax.policy.acting import Controller, Memory, Observation
from npalp_jax.policy.basic import basic_cones
from npalp_jax.policy.greedy import action_at, cone_at, take_or_fill, usable_cone, value_at
from npalp_jax.policy.guard import Guard
from npalp_jax.policy.law import Law
from npalp_jax.policy.named_states import in_policy_order
from npalp_jax.policy.numpy_search import NumpySearch
from npalp_jax.policy.report import Convergence, Report
from npalp_jax.policy.window import Window


@pytree
class Explanation:
    """Why a policy acts as it does. Each field leads with the batch axes of the states asked about.

    >>> data = npalp.read({"obs": [0.0, 1.0, 0.0], "action": [1, 0, 1], "reward": [1, 1, 1]})
    >>> policy = npalp.fit(data, 0.9, lipschitz=10.0, neighbors=1)
    >>> policy.explain([0.1, 0.9]).row.tolist()
    [0, 1]
    """

    action: Array
    value: jax.Array
    row: jax.Array  # the row of the transitions whose action this is
    logged_state: jax.Array  # that row's state
    distance: jax.Array  # from the state to that row, in the policy's metric
    distance_to_data: jax.Array  # from the state to the nearest logged one


@pytree
class Policy:
    """V(x) = offset + max over cones of [height - slope d(x, apex)], and the action of the cone that wins.

    A plant's policy acts by a linear law under the cones instead, and may have history; see docs/control.md.
    States are arrays [..., *state_shape], or a frame, a Series or a mapping, whose columns are taken by name.

    Attributes:
        metric: the distance d, which was given or chosen. `metric.embed(states)` gives its points.
        lipschitz: the slope L, in reward per unit of that distance; one number, or one for each action.
        notes, report: the log's names, and what `fit` tried.

    >>> data = npalp.read({"obs": [0.0, 1.0, 0.0], "action": [1, 0, 1], "reward": [1, 1, 1]})
    >>> policy = npalp.fit(data, 0.9, lipschitz=10.0, neighbors=1)
    >>> policy.act([0.1, 0.9]).tolist(), policy.outside([0.9, 50.0]).tolist()
    ([1, 0], [False, True])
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
    # None in a policy of the paper's form. With a window and no law, the cones' states are windows.
    window: Window | None = None
    law: Law | None = None
    guard: Guard | None = None
    notes: Notes = static(Notes())
    report: Report | None = host_only()  # what `fit` tried and chose
    settings: dict[str, Any] | None = (
        host_only()
    )  # what `fit(like=policy)` takes over, beside the fields above
    convergence: Convergence | None = host_only()  # of `fit`'s solve

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The shape of one state, as the log gave it."""
        return self._cone_shape if self.window is None else self.window.observation_shape

    @property
    def history(self) -> int:
        """How many past steps the policy uses."""
        return 0 if self.window is None else self.window.steps

    def value(self, states: Observation) -> jax.Array:
        """Return the LP's value of one state, or of states with any leading batch axes.

        For a policy with history, it is the value of having rested at that state.
        """
        if self.window is not None and self.law is None:
            states = self._windows(self.start(states), states)
        return value_at(self.metric, self.cones, self.offset, *self._queries(states))

    def act(self, states: Observation) -> Array:
        """Return the action, with its logged dtype and shape. A policy with history needs `controller()`.

        A state that is not finite or whose distance overflows raises, as does a failed solve. Inside a trace
        they give NaN, or the dtype's extreme value for integers.
        """
        self._require_no_history()
        action, _ = self.step(self.start(states), states)
        return action

    def outside(self, states: Observation) -> Array:
        """Mark the states that lie further from the log than all but 1 in 200 of its own would.

        There a linear law acts alone, and the cones' action is a guess.
        """
        rows, batch = self._observations(states)
        return ~(self.calibrated_guard.remoteness(rows) <= 1).reshape(batch)

    def start(self, observation: Observation, applied: ArrayInput | None = None) -> Memory:
        """Return the memory for an episode that begins at this observation, or at one in each lane.

        The memory has a fixed shape; hand it to `step` with the same observation. It is empty for a policy
        with no history. `applied` is the input that the plant has just now, from which the policy then moves
        on without a bump; by default it is the log's usual one for this observation.
        """
        if self.window is None:
            return ()
        rows, batch = self._observations(observation)
        memory = self.window.start(rows, None if applied is None else self._applied(applied, batch))
        return memory.reshape(*batch, self.window.memory_size)

    def step(self, memory: Memory, observation: Observation) -> tuple[Array, Memory]:
        """Return the action, and the memory for the episode's next step.

        `start` and `step` are pure functions, so they compose with jit, vmap, scan and grad.
        """
        if self.window is None:
            return self._highest_action(observation), memory
        rows, batch = self._observations(observation)
        if np.shape(memory) != (shape := (*batch, self.window.memory_size)):
            raise InputError(
                f"the memory must have shape {shape}, as `start` gives it for these observations"
            )
        past = memory.reshape(len(rows), shape[-1])
        if self.law is None:
            action = self._highest_action(self._windows(memory, observation))
            numbers = action.reshape(len(rows), -1).astype(past.dtype)
            return action, self.window.advanced(past, rows, numbers).reshape(shape)
        with jax.default_matmul_precision("highest"):
            action, past = self.law.step(self.window, self.guard, past, rows)
        if not is_traced(action) and self.action.dtype == np.float32:
            action = action.astype(np.float32)
        return action.reshape(batch + self.action.shape[1:]), past.reshape(shape)

    def with_applied(self, memory: Memory, action: ArrayInput) -> Memory:
        """Return the memory as it would be if the last `step` had given this action."""
        if not self.history:
            return memory
        applied = self._applied(action, memory.shape[:-1]).reshape(*memory.shape[:-1], -1)
        return namespace(memory, applied).concatenate([applied, memory[..., applied.shape[-1] :]], axis=-1)

    def controller(self) -> Controller:
        """Return a function from each observation to its action, which keeps the memory between calls.

        Call it as `control(observation)`, or `control(observation, applied=last)` if the actuator did not do
        as it was told, or on the first call to start from the present input.
        `control.outside` is the guard's sign, and `control.reset()` begins a new episode.
        """
        self.require_solved()
        return Controller(self)

    def explain(self, states: Observation) -> Explanation:
        """Return the logged row behind each action, and how far each state is from the data."""
        self._require_no_history()
        # The actions stay off the device, which might round them.
        cone, fields = _explain(dataclasses.replace(self, action=np.zeros(0)), *self._queries(states))
        return Explanation(action=self.act(states) if self.law else action_at(self.action, cone), **fields)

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
        file.write(path, vars(self) | {"guard": self.calibrated_guard})

    def require_solved(self) -> None:
        """Raise unless this is the policy of one solve that gave values."""
        self._require_single()
        if np.isnan(np.asarray(self.offset)):
            raise ConvergenceError("this policy comes from a failed solve; solution.check() names the cause")

    @functools.cached_property
    def calibrated_guard(self) -> Guard:
        """The policy's own guard, or else one that is made from its logged states."""
        if self.guard is not None:
            return self.guard
        if is_traced(self):
            raise InputError("a guard is calibrated on the host: close over the policy, and do not trace it")
        states = self.metric.uncentered(np.asarray(self.centered_state, float)[np.asarray(self.valid)])
        return Guard.of(np.asarray(states).reshape(len(states), -1), self.metric.wrapped_angles)

    @property
    def _cone_shape(self) -> tuple[int, ...]:
        return self.centered_state.shape[self.valid.ndim :]

    def _highest_action(self, states: Observation) -> Array:
        if self._numpy_search is not None and (cone := self._numpy_search.winner(states)) is not None:
            return self.action.take(cone, axis=0)
        return action_at(self.action, cone_at(self.metric, self.cones, *self._queries(states)))

    def _observations(self, states: Observation) -> tuple[Array, tuple[int, ...]]:
        """Return the observations as rows [n, d], in float64 on the host, and their batch shape."""
        self._require_single()
        return _as_rows(in_policy_order(states, self), self.state_shape, "state")

    def _applied(self, action: ArrayInput, batch: tuple[int, ...]) -> Array:
        shape = self.action.shape[1:]
        rows, own = _as_rows(action, shape, "applied input")
        if own not in ((), batch):
            raise InputError(
                f"the applied input has shape {np.shape(action)}, but actions have {batch + shape}"
            )
        return namespace(rows).broadcast_to(rows, (math.prod(batch), rows.shape[1]))

    def _windows(self, memory: Memory, observation: Observation) -> Array:
        rows, batch = self._observations(observation)
        return namespace(rows, memory).concatenate([rows.reshape(*batch, -1), memory], axis=-1)

    def _require_no_history(self) -> None:
        if self.history:
            raise InputError(
                f"this policy uses the last {self.history} steps, so one state is not enough: call "
                "policy.controller() and give it each observation in turn, or fit with history=0"
            )

    @functools.cached_property
    def _numpy_search(self) -> NumpySearch | None:
        if is_traced(self) or self.valid.ndim != 1 or np.isnan(np.asarray(self.offset)):
            return None
        return NumpySearch.of(self.metric, self.cones, self._cone_shape)

    def _require_single(self) -> None:
        if self.valid.ndim != 1:
            raise InputError("this is a batch of policies: use jax.vmap, or pick one with jax.tree.map")

    def _queries(self, states: Observation) -> tuple[Array, tuple[int, ...]]:
        """Return the states centred and as rows, and their batch shape."""
        self._require_single()
        states = in_policy_order(states, self) if self._cone_shape == self.state_shape else states
        if not is_traced(states, self.offset):
            self.require_solved()
        return self.metric.as_rows(states, self._cone_shape)


def _as_rows(values: ArrayInput, shape: tuple[int, ...], name: str) -> tuple[Array, tuple[int, ...]]:
    array = as_array(values, name)
    batch = batch_shape(array, shape, name)
    if is_traced(array):
        return as_float(array).reshape(math.prod(batch), math.prod(shape)), batch
    rows = np.asarray(array, float).reshape(math.prod(batch), math.prod(shape))
    require_finite(rows, name)
    return rows, batch


def load(path: str | os.PathLike[str], *, metric: Metric | None = None) -> Policy:
    """Read a saved policy, of any format version up to this release's.

    Args:
        path: a file from `policy.save`.
        metric: needed only if the policy's is a function, which is code that no file holds.

    >>> data = npalp.read({"obs": [0.0, 1.0, 0.0], "action": [1, 0, 1], "reward": [1, 1, 1]})
    >>> policy = npalp.fit(data, 0.9, lipschitz=10.0, neighbors=1)
    >>> policy.save("policy.npz")
    >>> int(npalp.load("policy.npz").act(0.1))
    1
    """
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
