"""Tests on a log: which columns the actions move, whether the past matters, and whether there is dither."""

import dataclasses

import numpy as np

from npalp_jax.model.plant.record import Record, spread, standard_scores
from npalp_jax.model.plant.ridge import held_out_error
from npalp_jax.policy.window import window_columns

TEST_STEPS, TEST_ROWS = 24, 6000
MOST_INPUTS = 400  # of a regression on windows
ROWS_PER_INPUT = 8
DIRECT_EFFECT, ANY_EFFECT = (
    0.01,
    0.15,
)  # shares of a column's error that the actions, or all else, may explain
FOURIER_FEATURES = 192
MISFIT = 0.02  # an unexplained share below this is the regression's own, whatever predicts it
DITHER = 0.01  # of an input's deviation


def affordable_steps(record: Record, most: int) -> int:
    """Return the longest window, up to `most`, that the log has the rows to fit."""
    inputs = min(MOST_INPUTS, len(record.age) // ROWS_PER_INPUT)
    return max(0, min(most, record.longest_window, inputs // sum(record.widths) - 1))


def _sampled(record: Record, steps: int, held_out: bool | None) -> tuple[np.ndarray, np.ndarray]:
    rows = record.rows(steps, held_out)
    rows = rows[:: -(-len(rows) // TEST_ROWS)]
    return rows, record.windows(rows, steps)


def influence(record: Record) -> np.ndarray:
    """Return how clearly the actions move each column [d], directly or through others: above 1 they do.

    This is Granger's test: what a column's own past cannot predict, and the others' can.
    """
    steps = affordable_steps(record, TEST_STEPS)
    rows, windows = _sampled(record, steps, False)
    seen, change = window_columns(*record.widths, steps)[0], (record.next_state - record.state)[rows]
    whole = held_out_error(change, windows, record.action[rows])
    unacted = held_out_error(change, windows[:, seen.ravel()])
    alone = np.concatenate([held_out_error(change[:, [k]], windows[:, own]) for k, own in enumerate(seen.T)])
    return np.maximum((1 - whole / unacted) / DIRECT_EFFECT, (1 - whole / alone) / ANY_EFFECT)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MarkovTest:
    """Shares of the variance of each column's change [d] that are left unexplained, on held-out rows."""

    linear: np.ndarray  # by a linear function of the observation and the action
    smooth: np.ndarray  # by any smooth function of them
    with_past: dict[int, np.ndarray]  # by that and a linear function of a window, by its steps

    @classmethod
    def of(cls, record: Record, lengths: tuple[int, ...]) -> "MarkovTest":
        longest = affordable_steps(record, max(lengths))
        rows, _ = _sampled(record, longest, None)
        change, present = (record.next_state - record.state)[rows], np.c_[record.state, record.action][rows]
        scores, random = standard_scores(present), np.random.default_rng(0)
        count = min(FOURIER_FEATURES, len(rows) // ROWS_PER_INPUT)
        frequencies = random.normal(size=(scores.shape[1], count)) * random.choice([0.5, 1.5], count)
        features = np.cos(scores @ frequencies / np.sqrt(scores.shape[1]) + random.uniform(0, np.pi, count))
        linear = held_out_error(change, present)
        with_past = {
            steps: np.minimum(
                held_out_error(change, present, past := record.windows(rows, steps)),
                held_out_error(change, present, past, features),
            )
            for steps in sorted({min(length, longest) for length in lengths})
        }
        smooth = np.minimum(linear, held_out_error(change, present, features))
        return cls(linear=linear, smooth=smooth, with_past=with_past)

    def gain(self, steps: int) -> float:
        """Return the largest factor by which a window cuts a column's error."""
        return float(((self.smooth + MISFIT) / (self.with_past[steps] + MISFIT)).max())

    @property
    def best_gain(self) -> float:
        return max(map(self.gain, self.with_past))


def free_action(record: Record) -> np.ndarray:
    """Return the share of each input's deviation [m] that no linear controller explains."""
    steps = affordable_steps(record, TEST_STEPS)
    rows, windows = _sampled(record, steps, None)
    # A controller is not linear at its limits.
    recent = np.c_[record.action[rows], windows[:, window_columns(*record.widths, steps)[1].ravel()]]
    ends = np.tile([record.action.min(axis=0), record.action.max(axis=0)], steps + 1)
    is_free = ((recent != ends[0]) & (recent != ends[1])).all(axis=1)
    is_free |= is_free.sum() < ROWS_PER_INPUT * windows.shape[1] / 4
    action = record.action[rows[is_free]]
    return np.sqrt(held_out_error(action, windows[is_free])) * action.std(axis=0) / spread(record.action)
