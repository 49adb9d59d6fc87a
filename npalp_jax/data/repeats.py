"""Rows that repeat a state and action: find those whose outcomes differ, and pool them."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from npalp_jax._util.arrays import Array, trailing
from npalp_jax.data.transitions import Transitions

MOST_OUTCOMES = 16  # of one state and action, for them to be pooled; every row is padded to the largest count
_MIXING_STEPS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)  # SplitMix64's shifts and factors


class Groups(NamedTuple):
    rows: np.ndarray  # [g, columns]: the distinct rows, in order
    first: np.ndarray  # [g]: the first index of each
    group: np.ndarray  # [n]: each row's group
    size: np.ndarray  # [g]


def distinct_rows(*columns: Array) -> Groups:
    """Group the equal rows of arrays [n, ...] that lie side by side."""
    table = np.concatenate([column.reshape(len(column), -1).astype(float) for column in columns], axis=1)
    rows, first, group, size = np.unique(
        table, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    return Groups(rows, first, group.reshape(-1), size)


def reached_states(log: Transitions) -> np.ndarray:
    """Return each row's one successor. A terminal row's may hold anything, so its own state stands in."""
    ends = trailing(log.terminal.reshape(-1), log.state.ndim)
    return np.where(ends, log.state, log.next_state.reshape(log.state.shape))


def conflicting_rows(log: Transitions) -> np.ndarray:
    """Return the first row of each state and action that has more than one outcome.

    The log has only valid rows, each with one successor.
    """
    pair, outcome = _hashed(log.state, log.action), _hashed(log.reward, log.terminal, reached_states(log))
    _, first, group = np.unique(pair, return_index=True, return_inverse=True)
    return np.unique(first[group[outcome != outcome[first[group]]]])


def pooled(log: Transitions) -> Transitions | None:
    """Give the first row of each state and action the outcomes of them all, and mark the others as padding.

    This is the exact mean that averaging over neighbours approximates. None if there are too many outcomes.
    """
    rows = np.flatnonzero(log.valid)
    own = jax.tree.map(lambda column: column[rows], log)
    _, first, pair, repeats = distinct_rows(own.state, own.action)
    keys, example, _, count = distinct_rows(pair, reached_states(own), own.terminal)
    owner = keys[:, 0].astype(int)
    slot = np.arange(len(owner)) - np.searchsorted(owner, owner)
    if slot.max() >= MOST_OUTCOMES:
        return None
    # Unused slots repeat the row's own successor, with probability 0.
    source = np.repeat(np.arange(len(log.valid))[:, None], slot.max() + 1, axis=1)
    probability, reward, valid = np.zeros(source.shape), log.reward.astype(float), np.zeros_like(log.valid)
    source[rows[first[owner]], slot], probability[rows[first[owner]], slot] = (
        rows[example],
        count / repeats[owner],
    )
    reward[rows[first]], valid[rows[first]] = np.bincount(pair, reward[rows]) / repeats, True
    outcomes = {"next_state": log.next_state[source, 0], "terminal": log.terminal[source, 0]}
    return dataclasses.replace(log, reward=reward, probability=probability, valid=valid, **outcomes)


def _hashed(*columns: np.ndarray) -> np.ndarray:
    """Return 64 bits for each row, which sort far faster than the rows do."""
    mixed = np.zeros(len(columns[0]), np.uint64)
    for array in columns:
        for column in array.reshape(len(array), -1).T:
            mixed ^= (column.astype(float) + 0.0).view(np.uint64)  # adding 0.0 turns -0.0 into 0.0
            for shift, factor in _MIXING_STEPS:
                mixed ^= mixed >> np.uint64(shift)
                mixed *= np.uint64(factor)
    return mixed
