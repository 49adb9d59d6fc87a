"""Which cones the envelope needs: the paper's basic samples."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from npalp_jax import envelope
from npalp_jax._util.xla import varying_like
from npalp_jax.envelope import Cones


class _Cover(NamedTuple):
    slope: jax.Array  # of the cones to look at next
    keep: jax.Array  # [b]


@jax.jit
def basic_cones(cones: Cones) -> jax.Array:
    """Keep, for each cone, the highest one at its apex among those that are no steeper.

    That cone covers it everywhere. The paper's test, a zero dual, would drop cones that win off the data.
    """
    cones = lax.stop_gradient(cones)
    present = cones.height > -jnp.inf

    def next_slope(above: ArrayLike) -> jax.Array:
        return jnp.where(present & (cones.slope > above), cones.slope, jnp.inf).min()

    def cover(now: _Cover) -> _Cover:
        slope, keep = now
        gentler = cones.with_height(jnp.where(cones.slope <= slope, cones.height, -jnp.inf))
        winner = envelope.highest(gentler, cones.apex)
        winner = jnp.where(present & (cones.slope == slope), winner, len(keep))
        return _Cover(next_slope(slope), keep.at[winner].set(True, mode="drop"))

    start = varying_like(_Cover(next_slope(-jnp.inf), jnp.zeros_like(present)), cones)
    return lax.while_loop(lambda now: now.slope < jnp.inf, cover, start).keep
