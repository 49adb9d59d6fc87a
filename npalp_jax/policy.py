"""Values and actions from the solved samples, with no model (the paper's section 4)."""

import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npalp_jax import envelope
from npalp_jax.arrays import (
    AnyArray,
    is_traced,
    pytree,
    static,
    varying_like,
)
from npalp_jax.data.transitions import Notes
from npalp_jax.envelope import Cones
from npalp_jax.errors import ConvergenceError, InputError
from npalp_jax.metric import Metric, distance
from npalp_jax.named_states import in_policy_order
from npalp_jax.report import Report
from npalp_jax.shortcut import Shortcut


@pytree
class Explanation:
    """Why a policy acts as it does. Each field leads with the batch axes of the states asked about."""

    action: AnyArray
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
    action: AnyArray  # [b, ...]
    offset: jax.Array  # kept apart from the heights, so that a large common reward costs no digits
    lipschitz: jax.Array
    discount: jax.Array
    centered_state: jax.Array  # [n, ...]: every logged state, less the metric's centre
    valid: jax.Array  # [n]
    notes: Notes = static(Notes())
    report: Report | None = static(None)  # what `fit` tried and chose

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The shape of one state."""
        return self.centered_state.shape[self.valid.ndim :]

    def value(self, states: AnyArray) -> jax.Array:
        """Return the value of one state, or of states with any leading batch axes."""
        return _value(self.metric, self.cones, self.offset, *self._queries(states))

    def act(self, states: AnyArray) -> AnyArray:
        """Return the logged action of the winning sample, with its logged dtype and shape.

        A state that is not finite or whose distance overflows raises, as does a failed solve. Inside a trace
        they give NaN, or the dtype's extreme value for integers.
        """
        if self._shortcut is not None and (winner := self._shortcut.winner(states)) is not None:
            return self.action.take(winner, axis=0)
        return action_at(self.action, _winner(self.metric, self.cones, *self._queries(states)))

    def explain(self, states: AnyArray) -> Explanation:
        """Return the logged row behind each action, and how far each state is from the data."""
        winner, explanation = _explain(dataclasses.replace(self, action=None), *self._queries(states))
        return dataclasses.replace(explanation, action=action_at(self.action, winner))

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
        from npalp_jax.policy_file import save

        save(self, path)

    def require_solved(self) -> None:
        """Raise unless this is the policy of one solve that gave values."""
        self._require_single()
        if np.isnan(np.asarray(self.offset)):
            raise ConvergenceError("this policy comes from a failed solve; solution.check() names the cause")

    @functools.cached_property
    def _shortcut(self) -> Shortcut | None:
        if is_traced(self) or self.valid.ndim != 1 or np.isnan(np.asarray(self.offset)):
            return None
        return Shortcut.of(self.metric, self.cones, self.state_shape)

    def _require_single(self) -> None:
        if self.valid.ndim != 1:
            raise InputError("this is a batch of policies: use jax.vmap, or pick one with jax.tree.map")

    def _queries(self, states: AnyArray) -> tuple[AnyArray, tuple[int, ...]]:
        """Return the states centred and as rows, and their batch shape."""
        self._require_single()
        states = in_policy_order(states, self)
        if not is_traced(states, self.offset):
            self.require_solved()
        return self.metric.as_rows(states, self.state_shape)


def action_at(action: AnyArray, place: jax.Array) -> AnyArray:
    """Look actions up, keeping their dtype. A place past the last stands for no answer."""
    if not is_traced(place):
        # On the host, since with float64 off the device would round 64-bit actions.
        places = np.asarray(place)
        if (places == len(action)).any():
            raise InputError("a state is too far from the data for its distance to be finite")
        return action[places] if isinstance(action, np.ndarray) else _take(action, place)
    narrow = action.astype(jax.dtypes.canonicalize_dtype(action.dtype))
    if narrow.dtype != action.dtype and np.issubdtype(narrow.dtype, np.integer) and (narrow != action).any():
        raise InputError("these actions need 64 bits inside a trace: turn on jax_enable_x64")
    return _take(narrow, place)


@jax.jit
def basic_cones(cones: Cones) -> jax.Array:
    """Keep, for each cone, the highest one at its apex among those that are no steeper.

    That cone covers it everywhere. The paper's test, a zero dual, would drop cones that win off the data.
    """
    cones = lax.stop_gradient(cones)
    present = cones.height > -jnp.inf

    def next_slope(above: AnyArray) -> jax.Array:
        return jnp.where(present & (cones.slope > above), cones.slope, jnp.inf).min()

    def cover(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        slope, keep = carry
        gentler = cones.with_height(jnp.where(cones.slope <= slope, cones.height, -jnp.inf))
        winner = envelope.highest(gentler, cones.apex)
        winner = jnp.where(present & (cones.slope == slope), winner, len(keep))
        return next_slope(slope), keep.at[winner].set(True, mode="drop")

    start = varying_like((next_slope(-jnp.inf), jnp.zeros_like(present)), cones)
    return lax.while_loop(lambda carry: carry[0] < jnp.inf, cover, start)[1]


@jax.jit
def _take(action: AnyArray, winner: jax.Array) -> jax.Array:
    return jnp.take(action, winner, axis=0, mode="fill")


def _find(metric: Metric, cones: Cones, states: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the embedded states, each one's winning cone (past the last if none), and its height there."""
    points = metric.embed_centered(states)
    winner = envelope.highest(cones, points)
    height = cones.at(points, winner)
    return points, jnp.where(jnp.isfinite(height), winner, len(cones.height)), height


@functools.partial(jax.jit, static_argnames="batch")
def _value(metric: Metric, cones: Cones, offset: jax.Array, states: jax.Array, batch: tuple) -> jax.Array:
    return (offset + _find(metric, cones, states)[2]).reshape(batch)


@functools.partial(jax.jit, static_argnames="batch")
def _winner(metric: Metric, cones: Cones, states: jax.Array, batch: tuple) -> jax.Array:
    return _find(metric, cones, states)[1].reshape(batch)


@functools.partial(jax.jit, static_argnames="batch")
def _explain(policy: Policy, states: jax.Array, batch: tuple) -> tuple[jax.Array, Explanation]:
    metric = policy.metric
    points, winner, height = _find(metric, policy.cones, states)
    logged = metric.embed_centered(policy.centered_state)
    nearest = envelope.nearest(logged, policy.valid, points, 1, metric.norm)[0]
    row = policy.row.at[winner].get(mode="fill", fill_value=-1)
    state = _take(policy.centered_state, jnp.where(row < 0, len(logged), row))
    explanation = Explanation(
        action=None,
        value=policy.offset + height,
        row=row,
        logged_state=state if metric.center is None else state + metric.center.reshape(1, *state.shape[1:]),
        distance=distance(points, _take(policy.cones.apex, winner), metric.norm),
        distance_to_data=distance(points, logged[nearest], metric.norm),
    )
    return jax.tree.map(lambda field: field.reshape(batch + field.shape[1:]), (winner, explanation))
