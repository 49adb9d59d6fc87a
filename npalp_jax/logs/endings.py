"""Tell terminals from time limits, and resets from transitions. Ask where the log does not say."""

import numpy as np

from npalp_jax.errors import InputError
from npalp_jax.logs.cells import Cells
from npalp_jax.logs.options import option


def lengths_of(ends: np.ndarray, closing: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return each episode's last step, and its number of steps. A `closing` row is no step."""
    last = np.flatnonzero(ends)
    first = np.r_[0, last[:-1] + 1]
    if closing is not None:
        last = last - closing[last]
    return last[last >= first], (last - first + 1)[last >= first]


def cut_every(limit: int, ends: np.ndarray, closing: np.ndarray | None) -> np.ndarray:
    """Mark every `limit`-th step of each episode."""
    last, lengths = lengths_of(ends, closing)
    cuts = lengths // limit
    nth = np.arange(1, cuts.sum() + 1) - np.repeat(np.cumsum(cuts) - cuts, cuts)
    marks = np.zeros(len(ends), bool)
    marks[np.repeat(last - lengths, cuts) + limit * nth] = True
    return marks


def ask_about_time_limit(name: str, lengths: np.ndarray, flagged: np.ndarray, is_done: bool) -> None:
    """Raise if more episodes with a terminal flag have the greatest length than chance would explain."""
    longest, lengths = int(lengths.max(initial=0)), lengths[flagged]
    if longest < (10 if is_done else 50):
        return
    count = int((lengths == longest).sum())
    nearly = ((lengths < longest) & (lengths >= longest - 5)).sum()
    if count >= 2 and (longest % 50 == 0 or count == len(lengths) or count >= 4 + nearly):
        raise InputError(
            f"{count} of {len(lengths)} episodes that {name!r} ends last exactly {longest} steps, and "
            f"none is longer. If that is a time limit, pass {option('time_limit', longest)}; if they "
            f"are true terminals, pass {option('time_limit', 0)}"
        )


def ask_about_terminals(lengths: np.ndarray, timed_out: np.ndarray, limit: int | None) -> None:
    """Raise unless a time limit explains every ending. The log itself may cut the last episode short."""
    longest = limit or lengths.max(initial=0)
    early = int(((lengths < longest) & ~timed_out)[:-1].sum())
    if early:
        raise InputError(
            f"{early} of {len(lengths)} episodes end before step {longest}, and no column says whether at a "
            f"terminal state. Pass a column or a formula, such as {option('terminal', 'reward == 0')}, "
            f"or {option('terminal', False)} if every episode was merely cut off"
        )


def ask_about_mask(name: str, column: Cells) -> None:
    """Raise if a column such as `masks` or `discount` is 0 now and then, as it is at terminals."""
    values = np.asarray(column)
    if values.dtype.kind in "biuf" and values.size == len(values) and 0 < (values == 0).mean() < 0.5:
        raise InputError(
            f"{name!r} is 0 in {(values == 0).sum():,} rows. If those steps are terminal, pass "
            f"{option('terminal', f'{name} == 0')}; if none is, pass {option('terminal', False)}"
        )


def differs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Mark the rows in which two arrays differ."""
    unequal = (first != second).reshape(len(first), -1) if len(first) else np.zeros((0, 1), bool)
    if unequal.flags.f_contiguous:
        return np.asarray(unequal.any(axis=1))
    rows = np.zeros(len(first), bool)  # NumPy reduces a short last axis slowly
    rows[np.flatnonzero(unequal) // unequal.shape[1]] = True
    return rows


def resets(
    state: np.ndarray, next_state: np.ndarray, reward: np.ndarray, flagged: np.ndarray, moving: np.ndarray
) -> np.ndarray:
    """Return the rows that hold an automatic reset, among those `moving` on to a next state.

    Such a log runs on unbroken through its `flagged` endings. The reset is then a leap, either in a step of
    its own with reward 0, or to the next state of the ending row.
    """
    endings = np.flatnonzero(flagged[:-1])
    ordinary = moving & ~flagged
    ordinary[endings + 1] = False
    unbroken = endings[~differs(next_state[endings], state[endings + 1])]
    if 2 * len(unbroken) < len(endings) or not ordinary.any():
        return endings[:0]

    def moves(rows: np.ndarray) -> np.ndarray:
        return abs(next_state[rows].astype(float) - state[rows]).reshape(-1, state[0].size)

    after, furthest = unbroken + 1, np.fmax.reduce(moves(ordinary))
    unpaid = after[(reward[after] == 0) & moving[after] & ~flagged[after]]
    for rows, least in ((unpaid, 0.8 * moving[after].sum()), (unbroken[moving[unbroken]], 0)):
        if len(rows) >= max(1, least) and (moves(rows) > 2 * furthest).any(axis=1).mean() >= 0.5:
            return rows
    return endings[:0]
