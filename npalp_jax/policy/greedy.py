"""The highest cone at a state, and its value and action: the paper's section 4, which needs no model."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax import envelope
from npalp_jax._util.arrays import Array, is_traced
from npalp_jax.envelope import Cones
from npalp_jax.errors import InputError
from npalp_jax.metric import Metric


class Highest(NamedTuple):
    cone: jax.Array  # [m]
    height: jax.Array  # [m]


def highest_cone(cones: Cones, points: jax.Array) -> Highest:
    """Return the highest cone at each of points [m, e], and its height there."""
    cone = envelope.highest(cones, points)
    return Highest(cone, cones.at(points, cone))


def usable_cone(cones: Cones, points: jax.Array) -> Highest:
    """Like `highest_cone`, but where the height is not finite the index is one past the last."""
    cone, height = highest_cone(cones, points)
    return Highest(jnp.where(jnp.isfinite(height), cone, len(cones.height)), height)


@functools.partial(jax.jit, static_argnames="batch")
def value_at(metric: Metric, cones: Cones, offset: jax.Array, centered: jax.Array, batch: tuple) -> jax.Array:
    return (offset + usable_cone(cones, metric.embed_centered(centered)).height).reshape(batch)


@functools.partial(jax.jit, static_argnames="batch")
def cone_at(metric: Metric, cones: Cones, centered: jax.Array, batch: tuple) -> jax.Array:
    return usable_cone(cones, metric.embed_centered(centered)).cone.reshape(batch)


def action_at(action: Array, index: jax.Array) -> Array:
    """Look actions up, keeping their dtype. An index past the last stands for no answer."""
    if not is_traced(index):
        # On the host, since with float64 off the device would round 64-bit actions.
        indices = np.asarray(index)
        if (indices == len(action)).any():
            raise InputError("a state is too far from the data for its distance to be finite")
        return action[indices] if isinstance(action, np.ndarray) else take_or_fill(action, index)
    narrow = action.astype(jax.dtypes.canonicalize_dtype(action.dtype))
    if narrow.dtype != action.dtype and np.issubdtype(narrow.dtype, np.integer) and (narrow != action).any():
        raise InputError("these actions need 64 bits inside a trace: turn on jax_enable_x64")
    return take_or_fill(narrow, index)


@jax.jit
def take_or_fill(rows: Array, index: jax.Array) -> jax.Array:
    """An index past the last gives NaN, or the dtype's extreme value for integers."""
    return jnp.take(rows, index, axis=0, mode="fill")
