"""A sine and cosine for hot loops."""

import math
from typing import Any

import jax
import jax.numpy as jnp


@jax.jit
def sine_and_cosine(angle: jax.Array) -> tuple[jax.Array, jax.Array]:
    """In float32, sum series, good to 3e-7 within a hundred turns: a CPU does not vectorise `jnp.sin`."""
    if angle.dtype != jnp.float32:
        return jnp.sin(angle), jnp.cos(angle)
    half_turns = jnp.floor(angle * (1 / math.pi) + 0.5)
    # The leading digits of pi multiply exactly.
    rest = angle - half_turns * 3.140625 - half_turns * (math.pi - 3.140625)
    sign = 1 - 2 * (half_turns - 2 * jnp.floor(half_turns / 2))
    return sign * rest * _series(rest * rest, 11), sign * _series(rest * rest, 12)


def _series(square: jax.Array, degree: int) -> jax.Array:
    """Return Taylor's series of cos x up to an even degree, or of sin x / x for an odd one."""
    total: Any = 0
    for power in range(degree, -1, -2):
        total = 1 / math.factorial(power) - square * total
    return total
