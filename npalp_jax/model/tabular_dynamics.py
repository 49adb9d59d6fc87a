"""For a log whose states repeat, as a grid world's do, the best model is the log itself."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax import envelope
from npalp_jax._util.arrays import Array, as_float
from npalp_jax._util.pytrees import pytree
from npalp_jax.data.repeats import distinct_rows, reached_states
from npalp_jax.data.transitions import Transitions
from npalp_jax.metric import distance
from npalp_jax.model.dynamics import ModelStep
from npalp_jax.model.encoding import Encoding

REPEATS = 1.5  # distinct rows for each distinct state, above which a log is a table
SAME_PAIR = 1e-5  # in standard deviations: float32's rounding, and far below any spacing of a table


@pytree
class TabularDynamics:
    """A step replays a random row of the same state and action. A pair that was never logged is unknown."""

    encoding: Encoding
    pair: Array  # [pairs, p]
    first: Array  # [pairs]: where its rows begin
    count: Array  # [pairs]
    reached: Array  # [n, ...], less the centre
    reward: Array  # [n]
    ends: Array  # [n]

    @classmethod
    def of(cls, log: Transitions, encoding: Encoding) -> "TabularDynamics":
        state, ends = encoding.state.centered(log.state), log.terminal[:, 0]
        inputs = encoding.host_inputs(state, log.action)
        pair, _, group, count = distinct_rows(inputs)
        order = np.argsort(group, kind="stable")
        return cls(
            encoding=encoding,
            pair=as_float(pair),
            first=(np.cumsum(count) - count).astype(np.int32),
            count=count.astype(np.int32),
            reached=encoding.state.centered(reached_states(log))[order],
            reward=as_float(log.reward[order]),
            ends=as_float(ends[order]),
        )

    def resampled(self, random: np.random.Generator) -> "TabularDynamics":
        """Return a bootstrap of the table: each pair's rows are drawn again, with replacement."""
        first, count = (np.repeat(column, self.count) for column in (self.first, self.count))
        rows = first + random.integers(count)
        return dataclasses.replace(
            self, reached=self.reached[rows], reward=self.reward[rows], ends=self.ends[rows]
        )

    def step(self, state: jax.Array, action: jax.Array, time: jax.Array, noise_seed: jax.Array) -> ModelStep:
        inputs, logged = self.encoding.inputs(state, action)
        pair = envelope.nearest(jnp.asarray(self.pair), jnp.ones(len(self.pair), bool), inputs, 1, 2)[0]
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(time), noise_seed)
        row = self.first[pair] + jax.vmap(
            lambda key, count: jax.random.randint(key, (), 0, count, jnp.int32)
        )(keys, self.count[pair])
        known = logged & (distance(inputs, jnp.asarray(self.pair)[pair], 2) <= SAME_PAIR)
        return ModelStep(
            state=self.reached[row],
            reward=self.reward[row],
            termination=self.ends[row],
            unknown=as_float(~known),
        )


def is_table(log: Transitions, encoding: Encoding) -> bool:
    """Tell whether actions are discrete, and states come back with other actions or outcomes."""
    if encoding.levels is None:
        return False
    rows = distinct_rows(log.state, log.action, reached_states(log), log.reward, log.terminal)
    return len(rows.first) >= REPEATS * len(distinct_rows(log.state).first)
