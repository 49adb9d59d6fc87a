"""For a log whose states repeat, as a grid world's do, the best model is the log itself."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax import envelope
from npalp_jax.arrays import AnyArray, as_float, pytree, trailing
from npalp_jax.data.transitions import Transitions
from npalp_jax.metric import distance
from npalp_jax.tuning.coordinates import Coordinates
from npalp_jax.tuning.model import Outcome

REPEATS = 1.5  # distinct rows for each distinct state, above which a log is a table
MOST_OUTCOMES = 16  # of one state and action, for them to be pooled
SAME = 1e-5  # in standard deviations


@pytree
class ReplayModel:
    """A step replays a random row of the same state and action. A pair that was never logged is unknown."""

    coordinates: Coordinates
    pair: AnyArray  # [pairs, p]
    first: AnyArray  # [pairs]: where its rows begin
    count: AnyArray  # [pairs]
    reached: AnyArray  # [n, ...], less the centre
    reward: AnyArray  # [n]
    ends: AnyArray  # [n]

    @classmethod
    def of(cls, log: Transitions, coordinates: Coordinates) -> "ReplayModel":
        state, ends = coordinates.state.centered(log.state), log.terminal[:, 0]
        inputs = coordinates.logged_inputs(state, log.action)
        pair, _, group, count = _groups(inputs)
        order = np.argsort(group, kind="stable")
        return cls(
            coordinates=coordinates,
            pair=as_float(pair),
            first=(np.cumsum(count) - count).astype(np.int32),
            count=count.astype(np.int32),
            reached=coordinates.state.centered(_reached(log))[order],
            reward=as_float(log.reward[order]),
            ends=as_float(ends[order]),
        )

    def step(self, state: jax.Array, action: jax.Array, time: jax.Array, luck: jax.Array) -> Outcome:
        inputs, logged = self.coordinates.inputs(state, action)
        pair = envelope.nearest(self.pair, jnp.ones(len(self.pair), bool), inputs, 1, 2)[0]
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(time), luck)
        row = self.first[pair] + jax.vmap(
            lambda key, count: jax.random.randint(key, (), 0, count, jnp.int32)
        )(keys, self.count[pair])
        known = logged & (distance(inputs, self.pair[pair], 2) <= SAME)
        return Outcome(
            state=self.reached[row], reward=self.reward[row], ends=self.ends[row], doubt=as_float(~known)
        )


def is_table(log: Transitions, coordinates: Coordinates) -> bool:
    """Tell whether actions are discrete, and states come back with other actions or outcomes."""
    if coordinates.levels is None:
        return False
    states, _, rows = _distinct(log)
    return rows >= REPEATS * states


def has_conflicts(log: Transitions) -> bool:
    """Tell whether some state and action have two different outcomes."""
    _, pairs, rows = _distinct(log)
    return rows > pairs


def pooled(log: Transitions) -> Transitions | None:
    """Give the first row of each state and action the outcomes of them all, and mark the others as padding.

    This is the exact mean that averaging over neighbours approximates. None if there are too many outcomes.
    """
    rows = np.flatnonzero(log.valid)
    own = jax.tree.map(lambda column: column[rows], log)
    _, first, pair, repeats = _groups(own.state, own.action)
    keys, example, _, count = _groups(pair, _reached(own), own.terminal)
    owner = keys[:, 0].astype(int)
    place = np.arange(len(owner)) - np.searchsorted(owner, owner)
    if place.max() >= MOST_OUTCOMES:
        return None
    # Unused places repeat the row's own successor, with probability 0.
    source = np.repeat(np.arange(len(log.valid))[:, None], place.max() + 1, axis=1)
    probability, reward, valid = np.zeros(source.shape), log.reward.astype(float), np.zeros_like(log.valid)
    source[rows[first[owner]], place], probability[rows[first[owner]], place] = (
        rows[example],
        count / repeats[owner],
    )
    reward[rows[first]], valid[rows[first]] = np.bincount(pair, reward[rows]) / repeats, True
    outcomes = {"next_state": log.next_state[source, 0], "terminal": log.terminal[source, 0]}
    return dataclasses.replace(log, reward=reward, probability=probability, valid=valid, **outcomes)


def _groups(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct rows in order, the first place of each, each row's group, and the groups' sizes."""
    table = np.concatenate([column.reshape(len(column), -1).astype(float) for column in columns], axis=1)
    keys, first, group, count = np.unique(
        table, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    return keys, first, group.reshape(-1), count


def _reached(log: Transitions) -> np.ndarray:
    return np.where(trailing(log.terminal[:, 0], log.state.ndim), log.state, log.next_state[:, 0])


def _distinct(log: Transitions) -> list[int]:
    """Count the distinct states, pairs of state and action, and whole rows."""
    columns = log.state, log.action, _reached(log), log.reward, log.terminal
    return [len(_groups(*columns[:count])[0]) for count in (1, 2, 5)]
