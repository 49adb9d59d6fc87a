"""State columns that wrap around."""

import math
from types import ModuleType

import jax.numpy as jnp
import numpy as np

from npalp_jax._util.arrays import SameArray
from npalp_jax.data.transitions import Angles
from npalp_jax.errors import InputError


def wrap(angle: np.ndarray, period: float | np.ndarray = math.tau, *, center: float = 0) -> np.ndarray:
    """Bring an angle to within half a period of `center`."""
    return angle - period * ((angle - center) / period).round()


def source_columns(angles: Angles, width: int) -> np.ndarray:
    """Return the state column behind each coordinate [d + a] that `on_circles` gives."""
    columns = np.array([column for column, _ in angles], int)
    if (columns >= width).any():
        raise InputError(f"column {columns.max()} cannot be an angle: states have {width} columns")
    return np.r_[:width, columns]


def on_circles(flat: SameArray, angles: Angles) -> SameArray:
    """Map rows [n, d] to [n, d + a]. A circle is one period round, so small differences keep their size."""
    if not angles:
        return flat
    xp: ModuleType = np if isinstance(flat, np.ndarray) else jnp
    columns = list(flat.T)
    for column, period in angles:
        radius = period / math.tau
        turn = columns[column] / radius
        columns[column] = radius * xp.sin(turn)
        columns.append(2 * radius * xp.sin(turn / 2) ** 2)  # 1 - cos, without its cancellation
    return xp.stack(columns, axis=1)
