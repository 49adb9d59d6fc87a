"""Run a policy in a plant's model, under the setpoints, disturbances and residuals of the log."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npalp_jax._util.arrays import Array, as_float
from npalp_jax._util.padding import pad_rows, padded_size
from npalp_jax._util.pytrees import pytree, static
from npalp_jax.model.plant.arx import Arx, Features
from npalp_jax.model.plant.record import Record
from npalp_jax.model.plant.reward import Reward
from npalp_jax.policy.acting import Memory
from npalp_jax.policy.window import Window

REACH = 3  # logged ranges beyond the log, at which an unstable run is held so that it stays finite

Step = Callable[[Memory, jax.Array], tuple[Array, Memory]]


class Run(NamedTuple):
    """[steps, lanes, ...]"""

    state: Array
    action: Array
    move: Array
    reward: Array
    next_state: Array


@pytree
class Simulator:
    """Lanes are shared evenly among several draws of the model. Time is an index into the fitted rows."""

    window: Window
    features: Features
    weights: Array  # [draws, p, k]
    reward: Reward
    windows: Array  # [n, w + m]: each row's window, and the action before it
    replayed: Array  # [n, d]: the residual of a steered column, and the next value of any other
    count: Array  # of those rows that are not padding
    low: Array  # [d]: the logged range
    high: Array
    steered: tuple[int, ...] = static()

    @classmethod
    def of(
        cls, record: Record, arx: Arx, weights: np.ndarray, reward: Reward, steered: np.ndarray
    ) -> "Simulator":
        (d, m), size, replayed = record.widths, padded_size(len(arx.rows)), record.next_state[arx.rows]
        replayed[:, steered] = arx.residual
        last = record.action[arx.rows - (record.age[arx.rows] > 0)]
        simulator = cls(
            window=Window(usual_action=np.zeros((d + 1, m)), steps=arx.steps, observation_shape=(d,)),
            features=arx.features,
            weights=weights,
            reward=reward,
            windows=pad_rows(np.c_[record.windows(arx.rows, arx.steps), last], size),
            replayed=pad_rows(replayed, size),
            count=np.asarray(len(arx.rows), np.int32),
            low=record.state.min(axis=0),
            high=record.state.max(axis=0),
            steered=tuple(steered.tolist()),
        )
        return jax.device_put(jax.tree.map(lambda x: x if x is simulator.count else as_float(x), simulator))

    def run(
        self, step: Step, memory: Memory, starts: Array, steps: int, lag: Array | int = 0, pace: int = 1
    ) -> Run:
        """Run from the windows at `starts` [lanes]. `step` and `memory` are a policy's.

        For runs that the log never had, take the residuals `lag` rows later, or replay at a `pace` of -1.
        """
        (d, m), draws = self.window.widths, len(self.weights)
        place = as_float(np.eye(d)[list(self.steered)])
        kept, margin = place.sum(axis=0)[None], REACH * (self.high - self.low)

        def advance(now: tuple, replayed: jax.Array) -> tuple[tuple, tuple]:
            state, past, memory = now
            action, memory = step(memory, state)
            action = as_float(action).reshape(len(state), m)
            features = self.features(jnp.concatenate([state, past], 1), action)
            change = features.reshape(draws, len(state) // draws, -1) @ self.weights
            reached = kept * state + change.reshape(len(state), -1) @ place + replayed
            reached = jnp.clip(reached, (self.low - margin)[None], (self.high + margin)[None])
            return (reached, self.window.advanced(past, state, action), memory), (action, reached)

        first = jnp.asarray(self.windows)[starts]
        times, table = pace * jnp.arange(steps, dtype=starts.dtype)[:, None], jnp.asarray(self.replayed)
        inputs, residuals = (table[(times + origin[None]) % self.count] for origin in (starts, starts + lag))
        with jax.default_matmul_precision("highest"):
            start = first[:, :d], first[:, d:-m], memory
            action, reached = lax.scan(advance, start, jnp.where(kept[None] > 0, residuals, inputs))[1]
            state = jnp.concatenate([first[None, :, :d], reached[:-1]])
            move = jnp.diff(action, axis=0, prepend=first[None, :, -m:])
            inputs = jnp.concatenate([state, action, move, reached], axis=2)
            reward = self.reward(inputs.reshape(-1, inputs.shape[2])).reshape(steps, -1)
        return Run(state, action, move, reward, reached)
