"""States that come with column names: frames, their rows, and mappings."""

import sys
from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from npalp_jax.data.transitions import component_names
from npalp_jax.errors import InputError

if TYPE_CHECKING:
    from npalp_jax.policy.policy import Policy


def in_policy_order(states: Any, policy: "Policy") -> Any:
    """Take named columns by the policy's names. Return anything else as it is, to be taken by position."""
    names = policy.notes.state_names
    if isinstance(states, Mapping):
        if not names:
            raise InputError("the policy's columns have no names: pass its states as an array")
        if all(map(_is_one_value, states.values())):
            return _read({name: [value] for name, value in states.items()}, policy)[0]
        return _read(states, policy)
    pandas = sys.modules.get("pandas")  # if it is not loaded, this is no Series
    if pandas and isinstance(states, pandas.Series):
        is_row = states.name not in names and any(isinstance(label, str) for label in states.index)
        # Where a state is one number, a Series may be a column of states, with any index.
        if (policy.state_shape or is_row) and _go_by_name(states.index, names):
            return _read(states.to_frame().T, policy)[0]
        return states
    labels = getattr(states, "column_names" if hasattr(states, "column_names") else "columns", None)
    if labels is None or not _go_by_name(labels, names):
        return states
    return _read(states, policy) if len(states) else np.empty((0, *policy.state_shape))


def _is_one_value(value: Any) -> bool:
    return isinstance(value, str | bytes) or not isinstance(value, Sized) or getattr(value, "ndim", 1) == 0


def _holds_any(labels: Any, names: tuple[str, ...]) -> bool:
    """Tell whether a label could be a spelling of one of the names."""
    return not {_letters(label) for label in labels if isinstance(label, str)}.isdisjoint(
        map(_letters, names)
    )


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _go_by_name(labels: Any, names: tuple[str, ...]) -> bool:
    """Tell whether both sides name their columns. Mere numbering, on either side, says nothing of order."""
    if not names:
        return False
    if all(isinstance(label, int | np.integer) for label in labels):
        return set(names) <= set(map(str, labels))
    vector = names[0].removesuffix("[0]")
    is_numbered = list(names) == component_names(vector, (len(names),))
    return not is_numbered or len(labels) != len(names) or _holds_any(labels, (vector, *names))


def _read(table: Any, policy: "Policy") -> np.ndarray:
    from npalp_jax.logs import read_states  # slow to import, and arrays never need it

    return read_states(table, policy)
