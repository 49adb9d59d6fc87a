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

if TYPE_CHECKING:
    from npalp_jax.policy import Policy

__all__ = ["Inspection", "inspect", "read", "read_states", "reading_of"]


def read(source: Any, **options: Any) -> Transitions:
    """Read a log into NumPy arrays, from a file, a Minari folder, a data frame or a mapping of arrays.

    Usual column names need no options. Where the log does not say enough, the error names the one to pass.

    state, action, next_state, episode: a column's name, a pattern with *, or a list of them.
    reward, terminal, timeout: a column, a formula such as "-abs(angle)", or a function of the columns.
    time: the column that orders the rows, or False for the file's order.
    time_limit: the number of steps at which episodes were cut off, or 0 for none.
    angles: state columns in radians, or a mapping of columns to their periods.
    separator, decimal, encoding: for text.
    """
    return reading_of(source, **options).data


def inspect(source: Any, **options: Any) -> Inspection:
    """Read a log as `read` does, and report what was read, assumed and dropped, and what looks wrong."""
    return inspection_of(reading_of(source, **options))


def reading_of(source: Any, **options: Any) -> Reading:
    """Return the transitions together with the record of how they were made."""
    checked = checked_options(options)
    with opened(source, checked) as table:
        return pair(table, checked)


def read_states(source: Any, policy: "Policy", **options: Any) -> np.ndarray:
    """Return a table's rows as states for this policy, taking its columns by name in any order.

    Of `read`'s options, this uses `state`, `separator`, `decimal` and `encoding`.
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
