"""A log as unbroken runs, from which windows are cut."""

import dataclasses

import numpy as np

from npalp_jax.data.episodes import find_episodes
from npalp_jax.data.transitions import Transitions
from npalp_jax.policy.window import window_columns

MOST_ROWS, RUN = 24_000, 2000  # a longer log is sampled in evenly spaced runs
BLOCKS, FOLDS = 12, 4  # of time; every third is held out for the verdict, and the others make the folds


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """Rows in order of time, flattened, in float64."""

    state: np.ndarray  # [n, d]
    action: np.ndarray  # [n, m]
    reward: np.ndarray
    next_state: np.ndarray  # the state itself, on a terminal row
    terminal: np.ndarray
    age: np.ndarray  # steps since the run began
    source: np.ndarray  # each row's index in the log

    @classmethod
    def of(cls, log: Transitions, most: int | None = MOST_ROWS) -> "Record":
        """Take a checked log with one successor a row."""
        rows = find_episodes(log).rows
        if most is not None:
            rows = rows[np.arange(len(rows)) // RUN % -(-len(rows) // most) == 0]
        state, action, reached = (
            column[rows].reshape(len(rows), -1).astype(float)
            for column in (log.state, log.action, log.next_state)
        )
        terminal, index = log.terminal[rows, 0], np.arange(len(rows))
        joined = np.r_[False, ~terminal[:-1] & (reached[:-1] == state[1:]).all(axis=1)]
        return cls(
            state=state,
            action=action,
            reward=log.reward[rows].astype(float),
            next_state=np.where(terminal[:, None], state, reached),
            terminal=terminal,
            age=index - np.maximum.accumulate(np.where(joined, 0, index)),
            source=rows,
        )

    @property
    def widths(self) -> tuple[int, int]:
        return self.state.shape[1], self.action.shape[1]

    @property
    def longest_window(self) -> int:
        """The most past steps that a third of the rows have."""
        return int(np.quantile(self.age, 2 / 3))

    def rows(self, steps: int, held_out: bool | None = None) -> np.ndarray:
        """Return the rows that have a whole window and a successor: all, or one side of the split."""
        usable = (self.age >= steps) & ~self.terminal
        is_held = np.arange(len(self.age)) * BLOCKS // len(self.age) % 3 == 1
        return np.flatnonzero(usable if held_out is None else usable & (is_held == held_out))

    def windows(self, rows: np.ndarray, steps: int) -> np.ndarray:
        """Return the windows [len(rows), w]. Before a run's first row, the plant is taken to be at rest."""
        past = rows[:, None] - np.minimum(np.arange(1, steps + 1), self.age[rows, None])
        shape = len(rows), -1
        return np.c_[self.state[rows], self.action[past].reshape(shape), self.state[past].reshape(shape)]

    def differences(self, steps: int, observed: np.ndarray) -> tuple[np.ndarray, int]:
        """Return a map from a window to its latest values and then its changes, and the count of the former.

        Consecutive values are nearly equal, and their changes are not, which suits a ridge and a gradient.
        Of the observation, only the `observed` columns are taken.
        """
        seen, acted = window_columns(*self.widths, steps)
        unit, seen = np.eye(seen.size + acted.size), seen[:, observed]
        columns = [unit[:, seen[0]], unit[:, acted[:1].ravel()]]
        for age in range(steps):
            columns += [
                unit[:, old[age]] - unit[:, old[age + 1]] for old in (seen, acted) if age + 1 < len(old)
            ]
        return np.concatenate(columns, axis=1), columns[0].shape[1] + columns[1].shape[1]


def spread(values: np.ndarray) -> np.ndarray:
    """Return each column's deviation, or infinity for a constant one, so that dividing by it gives 0."""
    deviation = values.std(axis=0)
    return np.where(deviation > 1e-12 * abs(values).max(axis=0), deviation, np.inf)


def standard_scores(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=0)) / spread(values)
