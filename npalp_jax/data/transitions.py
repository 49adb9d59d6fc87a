"""Logged experience, and the checks that it must pass."""

import dataclasses
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from npalp_jax._util.arrays import Array, as_array, is_traced, namespace
from npalp_jax._util.checks import require_finite
from npalp_jax._util.padding import pad_rows
from npalp_jax._util.pytrees import pytree, static
from npalp_jax.errors import InputError

PROBABILITY_TOLERANCE = 1e-5

Angles: TypeAlias = tuple[tuple[int, float], ...]  # (column of the flattened state, period), by column
AnglesLike: TypeAlias = Mapping[int, float] | Iterable[int | tuple[int, float]]


def checked_angles(angles: AnglesLike) -> Angles:
    """Take columns in radians, or columns with their periods."""
    try:
        entries = angles.items() if isinstance(angles, Mapping) else angles
        pairs = [entry if isinstance(entry, tuple | list) else (entry, math.tau) for entry in entries]
        periods = {operator.index(column): float(period) for column, period in pairs}
    except (TypeError, ValueError) as error:
        raise InputError(f"angles must be column numbers, or map them to periods, not {angles!r}") from error
    if not all(column >= 0 and 0 < period < math.inf for column, period in periods.items()):
        raise InputError(f"angles need columns from 0 and finite, positive periods, not {angles!r}")
    return tuple(sorted(periods.items()))


def component_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """Name each number of an array, in flattened order."""
    return [f"{name}[{index}]" for index in range(math.prod(shape))] if shape else [name]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Notes:
    """What a log says about itself. `fit` hands it on to the policy. Only `angles` changes a solve.

    state_names, action_names: one for each column. action_labels: the text of each integer action.
    angles: state columns in radians, or a mapping of columns to their periods.
    dropped_rows: how many rows `read` left out.

    >>> npalp.Notes(state_names=["heading", "speed"], angles={0: 360}).angles
    ((0, 360.0),)
    """

    state_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    action_labels: tuple[str, ...] = ()  # for integer actions: the name of id 0, 1, ...
    angles: Angles = ()  # state columns that wrap; takes the forms that `Metric` does
    dropped_rows: int = 0  # rows of the source that made no transition
    reading: str = dataclasses.field(default="{}", repr=False)  # the options of `read`, as JSON

    def __post_init__(self) -> None:
        # Static fields of a pytree must hash, and callers pass lists or a data frame's columns.
        for name in ("state_names", "action_names", "action_labels"):
            object.__setattr__(self, name, tuple(str(text) for text in getattr(self, name)))
        object.__setattr__(self, "angles", checked_angles(self.angles))


@pytree
class Transitions:
    """n rows of experience.

    state, next_state: [n, ...]. action: [n, ...], of any numeric dtype. reward, terminal: [n].
    A terminal row's next state is ignored; a time limit is not a terminal.
    valid: [n], False on padding rows, which may hold anything. episode: [n] ids.
    probability: [n, K], for K weighted successors per row. Then next_state is [n, K, ...],
    terminal is [n, K] or [n], and reward is the expected reward.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> data.padded(3).valid.tolist()
    [True, True, False]
    """

    # Until `checked` has made arrays of them, the fields hold whatever the caller gave, such as lists.
    state: Any
    action: Any
    reward: Any
    next_state: Any
    terminal: Any
    valid: Any = None
    episode: Any = None
    probability: Any = None
    notes: Notes = static(Notes())

    def padded(self, size: int) -> "Transitions":
        """Append invalid rows up to `size`, so that logs of different lengths share one shape."""
        data = _with_checked_shapes(self)
        if size < len(data.state):
            raise InputError(f"cannot pad {len(data.state)} rows to {size}")
        return jax.tree.map(lambda column: pad_rows(column, size), data)


def checked(data: Transitions) -> Transitions:
    """Return the data as arrays, with boolean flags, a `valid` mask, and an axis of K successors.

    Wrong shapes always raise. Wrong values raise unless they are traced.
    """
    data = _with_checked_shapes(data)
    if not is_traced(data):
        data = jax.tree.map(np.asarray, data)
        _check_values(data)
    elif data.terminal.dtype != bool or data.valid.dtype != bool:
        # A trace cannot raise, and a NaN reward gives the failed status.
        bad = _bad_flags(data.terminal) | _bad_flags(data.valid)
        data = dataclasses.replace(data, reward=namespace(bad, data).where(bad, np.nan, data.reward))
    rows = len(data.state)
    next_state, probability = data.next_state, data.probability
    if probability is None:
        next_state, probability = next_state[:, None], np.ones((rows, 1), np.float32)
    terminal = data.terminal.astype(bool).reshape(rows, -1)
    return dataclasses.replace(
        data,
        next_state=next_state,
        probability=probability,
        terminal=namespace(terminal).broadcast_to(terminal, probability.shape),
        valid=data.valid.astype(bool),
    )


def _with_checked_shapes(data: Transitions) -> Transitions:
    if not isinstance(data, Transitions):
        raise InputError(f"data must be npalp.Transitions, not {type(data).__name__}")
    optional = [name for name in ("valid", "episode", "probability") if getattr(data, name) is not None]
    names = ["state", "action", "reward", "next_state", "terminal", *optional]
    columns: dict[str, Any] = {name: as_array(getattr(data, name), name) for name in names}
    state = columns["state"]
    if state.ndim == 0 or state.size == 0:
        raise InputError(f"the data is empty: state has shape {state.shape}")
    rows = len(state)
    columns.setdefault("valid", np.ones(rows, bool))
    for name, column in columns.items():
        if column.shape[:1] != (rows,):
            raise InputError(f"{name} has shape {column.shape}, but state has {rows} rows")

    successors: tuple[int, ...] = ()
    if "probability" in columns:
        shape = columns["probability"].shape
        if len(shape) != 2 or shape[1] == 0:
            raise InputError(f"probability must have shape (rows, successors), not {shape}")
        successors = shape[1:]
    expected = (rows, *successors, *state.shape[1:])
    if columns["next_state"].shape != expected:
        raise InputError(f"next_state has shape {columns['next_state'].shape}, but must have {expected}")

    for name in ("reward", "terminal", "valid", "episode"):
        if name not in columns or (name == "terminal" and columns[name].shape == (rows, *successors)):
            continue
        if columns[name].size != rows:
            raise InputError(f"{name} must have one number per row, not shape {columns[name].shape}")
        columns[name] = columns[name].reshape(rows)
    return dataclasses.replace(data, **columns)


def _bad_flags(flags: Array) -> Array:
    return (flags != flags.astype(bool).astype(flags.dtype)).reshape(len(flags), -1).any(axis=1)


def require_flags(flags: np.ndarray, name: str, rows: np.ndarray | None = None) -> None:
    """Raise on the first row whose flag is neither 0 nor 1, looking only at `rows`."""
    bad = _bad_flags(flags)
    if rows is not None:
        bad &= rows
    if bad.any():
        raise InputError(f"{name} must be true or false, but is {flags[bad.argmax()]} in row {bad.argmax()}")


def _check_values(data: Transitions) -> None:
    require_flags(data.valid, "valid")
    valid = data.valid.astype(bool)
    if not valid.any():
        raise InputError("the data is empty: no row is valid")
    require_flags(data.terminal, "terminal", valid)
    for name in ("state", "action", "reward"):
        require_finite(getattr(data, name), name, valid)
    continues = valid[:, None] & (data.terminal == 0).reshape(len(valid), -1)
    if data.probability is None:
        require_finite(data.next_state, "next_state", continues[:, 0])
        return
    bad = valid & ~is_distribution(data.probability)
    if bad.any():
        row = bad.argmax()
        raise InputError(
            f"probabilities must be at least 0 and sum to 1, but row {row} has "
            f"least {data.probability[row].min():g} and sum {data.probability[row].sum():g}"
        )
    require_finite(data.next_state, "next_state", continues & (data.probability > 0))


def is_distribution(probability: Array) -> Array:
    """Tell for each row of [n, K] whether it is non-negative and sums to 1."""
    with np.errstate(invalid="ignore"):
        return (probability >= 0).all(axis=1) & (abs(probability.sum(axis=1) - 1) <= PROBABILITY_TOLERANCE)
