"""Arrays with an axis of time and axes of environments that run side by side, as `scan` over `vmap` gives."""

import math

import numpy as np

from npalp_jax.errors import InputError
from npalp_jax.logs.cells import Cells
from npalp_jax.logs.options import Options, option
from npalp_jax.logs.roles import Roles
from npalp_jax.logs.table import Table

LANE = "worker"  # a name that tells episodes apart


def lane_by_lane(table: Table, roles: Roles, options: Options) -> Table | None:
    """Return a table of one lane after another, or None if rewards and flags have one number a row."""
    name = next((one for one in (roles.reward, roles.terminal, roles.timeout) if isinstance(one, str)), None)
    if name is None or name != table.base(name) or name not in table.arrays:
        return None
    shape = table.shape(name)
    shape = shape[:-1] if shape[-1] == 1 else shape
    if len(shape) < 2:
        return None
    axis = _time_axis(table, roles, shape) if options.time_axis is None else options.time_axis
    if axis not in range(len(shape)):
        raise InputError(f"{option('time_axis')} is {axis!r}, but {name!r} has shape {shape}")
    steps, lanes = shape[axis], math.prod(shape) // shape[axis]

    def flattened(name: str) -> Cells:
        if name == LANE and name not in table.names:
            return np.repeat(np.arange(lanes), steps)
        array = _array(table, name)
        if array.shape == (steps,):
            return np.tile(array, lanes)
        if array.shape[: len(shape)] != shape:
            raise InputError(f"{name!r} has shape {array.shape}, but the steps and lanes have {shape}")
        return np.moveaxis(array, axis, len(shape) - 1).reshape(steps * lanes, *array.shape[len(shape) :])

    flat = Table(
        table.kind,
        list(dict.fromkeys([*table.names, LANE])),
        lambda names: [flattened(name) for name in names],
        place=lambda row: "lane {}, step {}".format(*divmod(row, steps)),
        costly=table.names,
    )
    flat.assumptions = [*table.assumptions, f"axis {axis} is time, in each of {lanes} lanes"]
    return flat


def _array(table: Table, name: str) -> np.ndarray:
    return np.asarray(table.fetch([table.base(name)])[0])


def _time_axis(table: Table, roles: Roles, shape: tuple[int, ...]) -> int:
    """Take the axis along which each state leads to the next one."""
    state = _array(table, roles.state[0])
    reached = _array(table, roles.next_state[0]) if roles.next_state else state
    if state.shape[: len(shape)] != shape or reached.shape != state.shape:
        raise InputError(f"{roles.state[0]!r} has shape {state.shape}, but the steps and lanes have {shape}")
    start = (slice(100),) * len(shape)
    state, reached, misfit = state[start].astype(float), reached[start], np.full(len(shape), np.inf)
    for axis in np.flatnonzero(np.array(shape) > 1):
        misfit[axis] = np.nanmean(abs(np.delete(state, 0, axis) - np.delete(reached, -1, axis)))
    best, second = np.argsort(misfit, kind="stable")[:2]
    # Lanes that start alike may be closer than steps, so smoothness needs the axis's length to agree.
    if roles.next_state or (misfit[best] < 0.8 * misfit[second] and (best == 0 or shape[best] == max(shape))):
        return int(best)
    raise InputError(
        f"the arrays have shape {shape}, and it is unclear which axis is time: pass {option('time_axis', 0)} "
        f"for [time, lanes], or {option('time_axis', 1)} for [lanes, time]"
    )
