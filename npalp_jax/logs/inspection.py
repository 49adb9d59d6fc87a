"""What `inspect` reports: how a log was read, and the signs of a wrong reading."""

import dataclasses

import numpy as np
import pandas as pd

from npalp_jax.data.repeats import conflicting_rows
from npalp_jax.data.transitions import Transitions
from npalp_jax.logs import continuity
from npalp_jax.logs.pairing import Reading
from npalp_jax.logs.rows import indices

EXAMPLES = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inspection:
    """docs/logs.md describes the fields. Those about episodes are None where these are unknown.

    >>> found = npalp.inspect({"obs": [1.0, 2.0, 4.0], "action": [0, 1, 0], "reward": [0, 0, 1]})
    >>> found.rows, found.transitions, found.columns["state"]
    (3, 2, ['obs'])
    """

    format: str
    rows: int
    columns: dict[str, list[str]]
    ignored_columns: list[str]
    angles: dict[str, float]
    action_labels: list[str]
    assumptions: list[str]
    transitions: int
    episodes: int | None
    terminals: int
    episode_length: dict[str, float] | None
    returns: dict[str, float] | None
    dropped_rows: int
    dropped: dict[str, int]
    constant_columns: list[str]
    still_steps: int
    jumps: int
    jump_examples: list[str]
    conflicting_pairs: int
    conflict_examples: list[str]


def inspection_of(reading: Reading) -> Inspection:
    data, table, notes = reading.data, reading.table, reading.data.notes
    count = len(data.reward)
    source = indices(reading.rows, len(table))
    state, next_state, action = (
        column.reshape(count, -1) for column in (data.state, data.next_state, data.action)
    )
    lengths = returns = None
    episode = reading.ids if reading.ends is None else np.cumsum(reading.ends) - reading.ends
    if episode is not None:
        episode = pd.factorize(episode[reading.is_step])[0]
        rewards = reading.rewards[reading.is_step]
        lengths, returns = (
            np.bincount(episode),
            np.bincount(episode, np.where(np.isfinite(rewards), rewards, 0)),
        )
    names = [*notes.state_names, *notes.action_names, "the reward"]
    columns = [*state.T, *action.T, data.reward]
    jumped, changes = _jumps(data, state, next_state)
    conflicts = conflicting_rows(data)
    return Inspection(
        format=table.kind,
        rows=len(table),
        columns=reading.columns,
        ignored_columns=reading.ignored,
        angles={notes.state_names[column]: period for column, period in notes.angles},
        action_labels=list(notes.action_labels),
        assumptions=table.assumptions,
        transitions=count,
        episodes=None if lengths is None else len(lengths),
        terminals=int(data.terminal.sum()),
        episode_length=_spread(lengths),
        returns=_spread(returns),
        dropped_rows=notes.dropped_rows,
        dropped=reading.dropped,
        constant_columns=[
            name for name, values in zip(names, columns, strict=True) if (values == values[0]).all()
        ],
        still_steps=int(((state == next_state).all(axis=1) & ~data.terminal).sum()),
        jumps=len(jumped),
        jump_examples=[
            f"{table.place(int(source[row]))}: {notes.state_names[column]} changes by {change:.4g}"
            for row, (column, change) in zip(jumped[:EXAMPLES], changes, strict=False)
        ],
        conflicting_pairs=len(conflicts),
        conflict_examples=[table.place(int(source[row])) for row in conflicts[:EXAMPLES]],
    )


def _spread(values: np.ndarray | None) -> dict[str, float] | None:
    if values is None:
        return None
    return {"min": float(values.min()), "mean": float(values.mean()), "max": float(values.max())}


def _jumps(
    data: Transitions, state: np.ndarray, next_state: np.ndarray
) -> tuple[np.ndarray, list[tuple[int, float]]]:
    """Return the rows whose state leaps, and for the first few a column that does and its change."""
    change = continuity.changes(state, np.where(data.terminal[:, None], state, next_state), data.notes.angles)
    sizes = (size[size > 0] for size in abs(change).T)
    usual = np.array([np.quantile(size, 0.9, method="lower") if len(size) else 0 for size in sizes])
    least = np.maximum(continuity.JUMP * usual, state.std(axis=0, dtype=float) / 2)
    leaps = abs(change) > least
    rows = np.flatnonzero(leaps.any(axis=1))
    return rows, [(column := int(leaps[row].argmax()), change[row, column]) for row in rows[:EXAMPLES]]
