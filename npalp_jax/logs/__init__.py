"""Read logs in outside formats. A reader only names the columns; `pairing` makes transitions of them."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from npalp_jax.data.transitions import Transitions
from npalp_jax.errors import InputError
from npalp_jax.logs.inspection import Inspection, inspection_of
from npalp_jax.logs.options import checked_options, listed, option
from npalp_jax.logs.pairing import Reading, pair
from npalp_jax.logs.roles import usual_state
from npalp_jax.logs.rows import EVERY_ROW
from npalp_jax.logs.sources import opened
from npalp_jax.logs.table import folded

if TYPE_CHECKING:
    from npalp_jax.policy import Policy

__all__ = ["Inspection", "inspect", "read", "read_states", "reading_of"]


def read(source: Any, **options: Any) -> Transitions:
    """Read a log into NumPy arrays. Usual column names need no options.

    Args:
        source: a file, a folder, a pattern with *, a data frame, a mapping of arrays, or a list of these.
        state, action, next_state, episode: a column's name or position, a pattern with *, or a list of them.
        reward, terminal, timeout: a column, a formula such as "-abs(angle)", or a function of the columns.
        time: the column that orders the rows, or False for the file's order.
        day_first: whether 03/04/2025 is in April. Needed only where the rows do not tell.
        time_axis: in arrays with lanes, the axis of time.
        time_limit: the number of steps at which episodes were cut off, or 0 for none.
        angles: state columns in radians, or a mapping of columns to their periods.
        jumps: "keep" or "drop", for steps at which the rows do not join up.
        sheet, separator, decimal, encoding: for workbooks and text.
        like: a policy, or transitions, whose log was read with the options to use again.

    Returns:
        `Transitions` with states [n, ...], actions [n, ...], and rewards and terminal flags [n].

    Raises:
        InputError: where the log does not say enough. The message names the option to pass.

    >>> log = {"level": [1.0, 2.0, 4.0], "valve": ["open", "shut", "open"]}
    >>> data = npalp.read(log, state="level", action="valve", reward="-abs(next_level - 3)")
    >>> data.reward.tolist(), data.notes.action_labels
    ([-1.0, -1.0], ('open', 'shut'))
    """
    return reading_of(source, **options).data


def inspect(source: Any, **options: Any) -> Inspection:
    """Report what `read` makes of a log, what it assumes and drops, and what looks wrong.

    Args:
        source, options: as for `read`.

    >>> npalp.inspect({"obs": [1.0, 2.0, 4.0], "action": [0, 1, 0], "reward": [0, 0, 1]}).dropped
    {'the last of a cut episode, so without a successor': 1}
    """
    return inspection_of(reading_of(source, **options))


def reading_of(source: Any, **options: Any) -> Reading:
    """Return the transitions together with the record of how they were made."""
    checked = checked_options(options)
    with opened(source, checked) as table:
        return pair(table, checked)


def read_actions(source: Any, policy: "Policy", **options: Any) -> np.ndarray | None:
    """Return a table's actions [rows, m] by the policy's names, with NaN in bad cells, if it has them."""
    with opened(source, checked_options(options)) as table:
        found = [table.find(name) for name in policy.notes.action_names]
        if not found or None in found:
            return None
        names = list(filter(None, found))
        words = table.use_labels(names[0]) if policy.notes.action_labels else []
        actions = table.gather(names, EVERY_ROW).astype(float).reshape(len(table), -1)
    if not words:
        return actions
    ids = {folded(label): place for place, label in enumerate(policy.notes.action_labels)}
    known = np.array([*(ids.get(folded(word), np.nan) for word in words), np.nan])
    return known[np.nan_to_num(actions, nan=-1).astype(int)]


def read_states(source: Any, policy: "Policy", **options: Any) -> np.ndarray:
    """Return a table's rows as states for this policy, taking its columns by name in any order.

    Args:
        source: as for `read`. A bad cell is an error, since every row needs an action.
        policy: gives the names and the shape of a state.
        options: those of `read` called `state`, `sheet`, `separator`, `decimal` and `encoding`.

    Returns:
        An array [rows, *policy.state_shape].

    >>> log = {"x": [0.0, 1.0, 2.0], "v": [5.0, 6.0, 7.0], "action": [0, 1, 0], "reward": [0, 1, 1]}
    >>> policy = npalp.fit(npalp.read(log, state=["x", "v"]), 0.9, lipschitz=1.0, neighbors=1)
    >>> npalp.read_states({"V": [6.0], "X": [1.0]}, policy).tolist()
    [[1.0, 6.0]]
    """
    checked = checked_options(options)
    with opened(source, checked) as table:
        if checked.state is not None:
            names = table.select(listed(checked.state), option("state"))
        elif policy.notes.state_names:
            names = table.select(policy.notes.state_names, "the policy's state")
        elif not (names := usual_state(table.names)):
            raise InputError(
                f"the policy's columns have no names: pass {option('state')}. {table.contents()}"
            )
        states = table.gather(names, EVERY_ROW)
        for name in names:  # every row needs an action, so none can be left out
            if not (finite := np.isfinite(table.numbers(name)).reshape(len(states), -1).all(axis=1)).all():
                raise InputError(table.describe(int(finite.argmin()), name))
        width = math.prod(policy.state_shape)
        if states[0].size != width:
            raise InputError(f"this policy's states have {width} numbers, not {states[0].size}")
        return states.reshape(len(states), *policy.state_shape)
