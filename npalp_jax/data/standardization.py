"""The mean and scale of a log's columns: the one place where they are measured."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from npalp_jax._util.arrays import Array, ArrayInput, as_array, as_float, namespace
from npalp_jax._util.checks import require_finite
from npalp_jax.data.angles import on_circles, source_columns
from npalp_jax.data.transitions import Angles
from npalp_jax.errors import InputError


class Standardized(NamedTuple):
    mean: Array  # [d]
    scale: Array  # [d + a]: the inverse deviation, or 0 for a constant column
    scores: Array  # [n, d + a]: 0 on padding


def standardize(states: ArrayInput, valid: ArrayInput | None = None, angles: Angles = ()) -> Standardized:
    """Measure the valid rows, with each angle put on its circle. On the host this works in float64."""
    states = as_array(states, "states")
    if states.ndim == 0 or states.size == 0:
        raise InputError(f"the data is empty: states have shape {states.shape}")
    valid = np.ones(len(states), bool) if valid is None else as_array(valid, "valid")
    if valid.size != len(states):
        raise InputError(f"valid has shape {valid.shape}, but there are {len(states)} states")
    xp = namespace(states, valid)
    valid = xp.asarray(valid).astype(bool).reshape(-1, 1)
    exact = not jnp.issubdtype(states.dtype, jnp.floating)
    rounding = 0.0 if exact else float(jnp.finfo(states.dtype).eps)
    states = xp.asarray(states).astype(float).reshape(len(states), -1)
    if xp is np:
        if not valid.any():
            raise InputError("the data is empty: no row is valid")
        require_finite(states, "state", valid)

    count, width = valid.sum().astype(float), states.shape[1]

    def average(values: ArrayLike) -> Array:
        return xp.where(valid, values, 0).sum(axis=0) / count

    mean = average(states)
    spread = xp.where(valid, states, -np.inf).max(axis=0) - xp.where(valid, states, np.inf).min(axis=0)
    constant = spread <= rounding * xp.abs(mean)
    source = source_columns(angles, width)
    for column, period in angles:
        turn = xp.where(valid, states[:, column, None], 0) * (math.tau / period)
        middle = xp.arctan2(average(xp.sin(turn)), average(xp.cos(turn))) * (period / math.tau)
        mean = xp.where(np.arange(width) == column, middle, mean)
    deviations = on_circles(xp.where(valid, states - mean[None], 0), angles)
    if angles:
        deviations = xp.where(valid, deviations - average(deviations)[None], 0)
    variance = average(deviations**2)
    if angles:
        # An angle's two coordinates share one weight, so that its circle stays round.
        variance = xp.where(source[:, None] == source[None], variance[None], 0).sum(axis=1)
        constant = constant[source] | (variance == 0)
    scale = xp.where(constant, 0, 1 / xp.sqrt(xp.where(constant, 1, variance)))
    return Standardized(mean, scale, deviations * scale[None])


@dataclasses.dataclass(frozen=True)
class Scaling:
    """The map x -> (x - origin) factor, column by column, on the host."""

    origin: np.ndarray  # [d]
    factor: np.ndarray  # [d]: 0 for a constant column

    @classmethod
    def of(cls, rows: np.ndarray, angles: Angles = ()) -> "Scaling":
        """Return the map to standard scores, and of angles to radians."""
        mean, scale, _ = standardize(rows)
        origin, factor = np.array(mean), np.array(scale)
        for column, period in angles:
            origin[column], factor[column] = 0, math.tau / period
        return cls(origin, factor)

    def apply(self, rows: Array) -> np.ndarray:
        """Map in float64 and round to float32, so that the same data in other units gives the same bits."""
        with np.errstate(all="ignore"):  # padding may hold anything
            scaled = (np.asarray(rows, float).reshape(-1, len(self.origin)) - self.origin) * self.factor
            return as_float(scaled.astype(np.float32).reshape(np.shape(rows)))

    def invert(self, row: Array) -> Array:
        """Undo `apply` on one row [d]."""
        return as_float(self.origin + row / np.where(self.factor > 0, self.factor, 1))
