"""Notice several units, such as two tanks, whose rows are mixed in one log."""

import numpy as np
import pandas as pd

from npalp_jax.errors import InputError
from npalp_jax.logs import cells
from npalp_jax.logs.clock import SAMPLE, is_even
from npalp_jax.logs.options import option
from npalp_jax.logs.roles import Roles
from npalp_jax.logs.table import Table

MOST_TIED = 0.995  # where more rows have the time of the one before, it is the date of a whole run


def unit_column(
    table: Table, roles: Roles, rows: np.ndarray | slice, ids: np.ndarray | None, times: np.ndarray | None
) -> str | None:
    """Find an unused column that tells apart rows with the same `times`, or else rows that take turns."""
    names = [name for name in roles.unused if name not in table.costly]
    if not names:
        return None
    rows = np.arange(len(table))[rows][: SAMPLE if times is None else None]
    keys = {"id": 0 if ids is None else ids[: len(rows)], "time": times}
    fitting = []
    for name in names:
        if (column := table.peek(name)) is None or getattr(column, "ndim", 1) > 1:
            continue
        try:
            unit, distinct = pd.factorize(np.asarray(column.take(rows)))
        except TypeError:  # vectors
            continue
        if not 1 < len(distinct) <= len(rows) / 5:
            continue
        grouped = np.argsort(unit, kind="stable")
        same = np.diff(unit[grouped]) == 0
        if times is None:
            fits = np.median(strides := np.diff(grouped)[same]) > 1 and is_even(strides)
        else:
            fits = pd.DataFrame(keys | {"unit": unit}).duplicated().mean() < 0.002
        if fits:
            state = table.gather(roles.state, rows)
            is_smoother = _ratio(_steps(state[grouped], 1, same), _steps(state, 1)) < 0.7
            if is_smoother or (times is not None and cells.is_text(column)):
                return name
            fitting.append((len(distinct), name))
    if fitting and times is not None:
        raise InputError(
            f"many rows share a time, and {min(fitting)[1]!r} tells them apart. If it names separate units, "
            f"pass {option('episode', min(fitting)[1])}; if they are one run, pass {option('time', False)}"
        )
    return None


def require_one_run(state: np.ndarray, tied: np.ndarray, inside: np.ndarray, clock: str) -> None:
    """Raise unless the many rows that share a time look like steps under a clock that is too coarse."""
    if tied.sum() >= MOST_TIED * inside.sum():
        return
    moving = inside & ~tied
    per_time = round(inside.sum() / moving.sum())
    takes_turns = per_time > 1 and _ratio(_steps(state, per_time), _steps(state, 1)) < 0.6
    repeats = per_time < 5 and _ratio(_steps(state, 1, tied), _steps(state, 1, moving)) < 0.3
    if takes_turns or repeats or tied.sum() < 0.45 * inside.sum():
        raise InputError(
            f"{tied.sum():,} rows have the time of the row before in {clock}, but other values. Name what "
            f"tells them apart with {option('episode')}, or pass {option('time', False)} if they are one run"
        )


def _steps(state: np.ndarray, lag: int, among: np.ndarray | None = None) -> np.ndarray:
    """Return each column's mean change over `lag` rows."""
    state = state.reshape(len(state), -1).astype(float)
    return (
        pd.DataFrame(abs(state[lag:] - state[:-lag])[slice(None) if among is None else among]).mean().values
    )


def _ratio(steps: np.ndarray, others: np.ndarray) -> float:
    """Return the least ratio over the columns that change in both."""
    both = (steps > 0) & (others > 0)
    return float((steps[both] / others[both]).min(initial=np.inf))
