"""Cones on a window of the past, for a log whose observation is no state and that no linear law suits."""

import dataclasses

import numpy as np

from npalp_jax.data.transitions import Notes, Transitions
from npalp_jax.errors import InputError
from npalp_jax.model.plant import structure
from npalp_jax.model.plant.identification import CLEAR_HISTORY_GAIN, FEW_COLUMNS, Plant
from npalp_jax.model.plant.record import Record
from npalp_jax.policy import Policy
from npalp_jax.policy.guard import Guard
from npalp_jax.policy.window import Window, window_columns

LENGTHS = (1, 2, 3, 4, 6, 8, 12)
ENOUGH = 0.75  # of the best window's gain, on a log scale; every further column makes the cones sparser


def needed_steps(plant: Plant) -> int:
    """Return the shortest window that predicts nearly as well as any, or 0 if none clearly helps."""
    if (
        not plant.has_runs
        or plant.record.widths[0] > FEW_COLUMNS
        or plant.markov.best_gain < CLEAR_HISTORY_GAIN
    ):
        return 0
    test = structure.MarkovTest.of(plant.record, LENGTHS)
    if test.best_gain < CLEAR_HISTORY_GAIN:
        return 0
    return next(steps for steps in test.with_past if test.gain(steps) >= test.best_gain**ENOUGH)


def stacked(log: Transitions, steps: int) -> Transitions:
    """Return a checked log whose states are windows, row for row."""
    if log.probability.shape[1] > 1:
        raise InputError("weighted successors have no past: leave history out")
    record = Record.of(log, most=None)
    if record.age.max() < steps:
        raise InputError(
            f"history is {steps}, but no unbroken run of the log has more than {record.age.max() + 1} rows"
        )
    d, windows = record.widths[0], record.windows(np.arange(len(record.age)), steps)
    # As the policy will: an episode starts from the usual action, and not from a peek at its first one.
    window, (seen, acted) = _window(log, record, steps), window_columns(*record.widths, steps)
    for age, places in enumerate(acted):
        windows[np.ix_(record.age <= age, places)] = window.usual_action[-1]
    state, next_state = np.zeros((2, len(log.valid), windows.shape[1]))
    state[record.source] = windows
    next_state[record.source] = np.c_[
        record.next_state, window.advanced(windows[:, d:], record.state, record.action)
    ]
    angles = tuple((int(place), period) for column, period in log.notes.angles for place in seen[:, column])
    return dataclasses.replace(log, state=state, next_state=next_state[:, None], notes=Notes(angles=angles))


def with_window(policy: Policy, log: Transitions, steps: int) -> Policy:
    """Make the policy of a stacked log take the observations of the `log` itself."""
    record = Record.of(log)
    return dataclasses.replace(
        policy,
        window=_window(log, record, steps),
        guard=Guard.of(record.state, log.notes.angles),
        notes=log.notes,
        report=policy.report and dataclasses.replace(policy.report, history=steps),
    )


def _window(log: Transitions, record: Record, steps: int) -> Window:
    valid = log.action[log.valid]
    usual = np.quantile(valid.reshape(len(valid), -1).astype(float), 0.5, axis=0, method="lower")
    return Window(
        usual_action=np.r_[np.zeros(record.widths), [usual]],
        steps=steps,
        observation_shape=log.state.shape[1:],
    )
