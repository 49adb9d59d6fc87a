"""From one row per step to transitions, keeping terminals apart from time limits."""

import dataclasses

import numpy as np

from npalp_jax.arrays import require_finite
from npalp_jax.errors import InputError
from npalp_jax.transitions import Notes, Transitions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Steps:
    """A log's columns, in order of time and with equal lengths."""

    state: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray  # bool
    ends_episode: np.ndarray  # bool: a time limit or any other cut; a terminal ends its episode anyway
    next_state: np.ndarray | None


def pair(steps: Steps) -> Transitions:
    """Give each step its successor. With no next states, a cut episode's last row has none and is dropped."""
    last = steps.ends_episode | steps.terminal
    last[-1] = True
    if steps.next_state is None:
        keep = ~last | steps.terminal
        next_state = steps.state[np.arange(len(last)) + ~last]
        is_used = keep | np.roll(~last, 1)
    else:
        keep = is_used = np.ones_like(last)
        next_state = steps.next_state
        require_finite(next_state, "the next state", ~steps.terminal)
    if not keep.any():
        raise InputError("no row has a successor, so the log holds no transition")
    # Checked here, so that errors count the file's rows.
    require_finite(steps.state, "the state", is_used)
    require_finite(steps.action, "the action", keep)
    require_finite(steps.reward, "the reward", keep)
    return Transitions(
        state=steps.state[keep],
        action=steps.action[keep],
        reward=steps.reward[keep],
        next_state=next_state[keep],
        terminal=steps.terminal[keep],
        episode=(np.cumsum(last) - last)[keep],
        notes=Notes(dropped_rows=int((~keep).sum())),
    )
