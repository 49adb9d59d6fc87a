"""Check that consecutive rows join up: find the codes of failed sensors, and resets that nothing marks."""

import numpy as np

from npalp_jax.data.angles import wrap
from npalp_jax.data.transitions import Angles

SAMPLE = 1000  # rows that tell what is usual
MOST_COLUMNS = 256  # wider states are images
NINES = (999, 9999, 99_999, 999_999, 9_999_999, 999.9, 999.99, 9999.9, 9999.99, 999.25)
CODES = np.array([*NINES, *np.negative(NINES), -99, -99.9, 2**15 - 1, -(2**15), 1 - 2**15, 2**16 - 1])
HUGE = 1e30
JUMP = 10  # times the change that nine tenths of a column's steps stay within
JOINT_JUMP = 4  # times the third quartile of a prediction's errors, in each of several columns at once
LONE_JUMP = 20  # the same, in a state with one predictable column
SETTLING = 30  # steps within which a jump of the action may explain one of the state


def sentinels(column: np.ndarray, low: float, high: float) -> np.ndarray | None:
    """Mark the cells that hold a code in place of a reading. `low` and `high` are the column's extremes."""
    if not _outlying(np.unique(np.r_[column[:: len(column) // SAMPLE | 1], low, high])):
        return None
    marks = np.zeros(len(column), bool)
    for value in _outlying(np.unique(column)):
        found = column == value
        # A 0 is a real reading, of a pump that is off, unless it is rare and brief.
        if value or found.sum() <= min(0.01 * len(column), 2 * np.count_nonzero(found[1:] > found[:-1])):
            marks |= found
    return marks if marks.any() else None


def _outlying(values: np.ndarray) -> list[float]:
    """Among sorted distinct values, return usual codes outside the rest's range, and extremes far outside."""
    values = values[np.isfinite(values)]
    ends = np.r_[values[:4], values[-4:]].astype(float)
    is_code = np.isclose(ends[:, None], CODES, rtol=1e-6).any(axis=1) | (abs(ends) >= HUGE)
    codes = np.unique(np.r_[values[:4], values[-4:]][is_code])
    rest = values[~np.isin(values, codes)] if len(codes) else values
    if not len(rest):
        return []

    def is_outside(value: float, others: np.ndarray, ranges: float) -> bool:
        low, high, value = float(others[0]), float(others[-1]), float(value)
        return max(low - value, value - high) > ranges * (high - low)

    # A sensor may read 999 on its way to 1000, but nothing reads -999 beside positive values alone.
    found = [code for code in codes if is_outside(code, rest, 0 if code < -99.9 and rest[0] >= 0 else 0.5)]
    if len(rest) > 20:  # else a setpoint or a switch
        found += [end for end in rest[[0, -1]] if is_outside(end, rest[1:-1], 100 if end else 0.5)]
    return found


def changes(state: np.ndarray, next_state: np.ndarray, angles: Angles) -> np.ndarray:
    change = next_state.astype(float) - state
    for column, period in angles:
        change[:, column] = wrap(change[:, column], period)
    return change


def unmarked_resets(
    state: np.ndarray, action: np.ndarray, next_state: np.ndarray, terminal: np.ndarray, angles: Angles
) -> tuple[np.ndarray, np.ndarray]:
    """Return the transitions that surely are resets, and all that may be.

    A reset upsets a linear prediction of nearly every column that it otherwise fits, for one step. A setpoint
    step or a wrapped angle moves one column, an impact leaves the positions alone, and the response to an
    input goes on for several steps.
    """
    state, action, next_state = (array.reshape(len(array), -1) for array in (state, action, next_state))
    none = np.zeros(0, int), np.zeros(0, int)
    some = np.arange(0, len(state), len(state) // SAMPLE | 1)
    some = some[~terminal[some]]
    width = state.shape[1] + action.shape[1]
    if len(some) < 20 + 3 * width or width > MOST_COLUMNS:
        return none
    sampled = np.c_[state[some], action[some]].astype(float)
    center, scale = sampled.mean(axis=0), np.where(np.ptp(sampled, axis=0) > 0, sampled.std(axis=0), 1)
    spread = scale[: state.shape[1]]

    def step(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs = np.c_[(np.c_[state[rows], action[rows]] - center) / scale, np.ones(len(rows))]
        return inputs, changes(state[rows], next_state[rows], angles)

    inputs, change = step(some)
    weights = _trimmed_regression(inputs, change, spread)
    usual = np.quantile(abs(change - inputs @ weights), 0.75, axis=0)
    fitted = np.flatnonzero((usual < 0.3 * spread) & ((change != 0).mean(axis=0) > 0.1))
    if not len(fitted):
        return none
    least = np.maximum((LONE_JUMP if len(fitted) == 1 else JOINT_JUMP) * usual, spread / 2)
    # To spare a pass over the whole log, look only where the column that moves least does jump.
    slowest = fitted[(np.median(abs(change), axis=0)[fitted] / spread[fitted]).argmin()]
    moved = np.subtract(next_state[:, slowest], state[:, slowest], dtype=np.result_type(state, "f4"))
    rows = np.flatnonzero(np.abs(moved, out=moved) > float(least[slowest]))
    if not len(rows := rows[~terminal[rows]]):
        return none

    def error(rows: np.ndarray) -> np.ndarray:
        inputs, change = step(rows % len(state))
        return abs(change - inputs @ weights) * ~terminal[rows % len(state), None]

    jump, raw = error(rows), abs(step(rows)[1])
    is_isolated = jump > 3 * np.maximum(error(rows - 1), error(rows + 1))
    share = ((jump > least) & (raw > spread / 4) & is_isolated)[:, fitted].mean(axis=1)
    if len(fitted) == 1:  # among several columns, an angle that wraps is outvoted
        turn = np.ptp(state[:, slowest].astype(float))
        share *= abs(raw[:, slowest] - turn) >= 3 * np.quantile(abs(change[:, slowest]), 0.9)
    sure, possible = rows[share > 2 / 3], rows[share >= 1 / 3]
    if len(fitted) > 6 and len(possible) > 3 and np.gcd.reduce(np.diff(possible)) >= 10:
        sure = possible  # a robot's weaker jumps count too if they come at multiples of a time limit
    if len(sure):
        moves = abs(np.diff(action.astype(float), axis=0, prepend=action[:1]))
        kicks = np.cumsum((moves > JUMP * np.quantile(moves[some], 0.9, axis=0)).any(axis=1))
        sure = sure[kicks[sure] == kicks[np.maximum(sure - SETTLING, 0)]]
    return sure, possible


def _trimmed_regression(inputs: np.ndarray, targets: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Fit the three quarters of the rows that fit best, so that resets do not bend the fit."""
    errors = targets
    for _ in range(3):
        worst = (abs(errors) / scale).sum(axis=1)
        best = worst <= np.quantile(worst, 0.75)
        weights = np.linalg.lstsq(inputs[best].T @ inputs[best], inputs[best].T @ targets[best], rcond=None)[
            0
        ]
        errors = targets - inputs @ weights
    return weights
