"""Cones, their score at a point, and the run of scores that the CPU's searches are built from."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax._util.pytrees import pytree, static
from npalp_jax.metric import Coordinates, distance, separation

FIRST_RANK = 0x7E000000  # the bits of a large float32, which count down through 2e9 normal numbers


@pytree
class Cones:
    """apex: [n, e]. height, slope: [n]. A cone of height -inf is absent; its apex must still be finite."""

    apex: jax.Array
    height: jax.Array
    slope: jax.Array
    norm: float = static(2)

    def with_height(self, height: jax.Array) -> "Cones":
        return dataclasses.replace(self, height=height)

    def penalty(self, points: jax.Array, index: jax.Array) -> jax.Array:
        """Return slope times distance from points [m, e] to the cones `index` [..., m]. Differentiable."""
        apex = self.apex[index]
        return self.slope[index] * distance(jnp.broadcast_to(points, apex.shape), apex, self.norm)

    def at(self, points: jax.Array, index: jax.Array) -> jax.Array:
        """Return the height of the cones `index` [..., m] at points [m, e]. Differentiable."""
        return self.height[index] - self.penalty(points, index)


@functools.partial(jax.jit, static_argnames="norm", inline=True)
def score(
    point: Coordinates, apex: Coordinates, height: jax.Array, slope: jax.Array, norm: float
) -> jax.Array:
    if isinstance(point, list) and len(point) == 1:
        norm = 1  # on a line all norms agree, and this one needs no square root
    apart = separation(point, apex, norm)
    return height - slope * (jnp.sqrt(apart) if norm == 2 else apart)


# A leader, the highest cone so far, is a complex number: its score, and as the imaginary part its rank, which
# falls as its index rises. XLA's CPU loops have one output each, and this way a single loop gives both.


def rank_of(index: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return lax.bitcast_convert_type(FIRST_RANK - index, jnp.float32).astype(dtype)


def indices(leaders: jax.Array) -> jax.Array:
    """Return the cones of the leaders [positions, ...]. A position that no cone took repeats the first."""
    rank = jnp.where(leaders.real > -jnp.inf, leaders.imag, leaders.imag[:1])
    return FIRST_RANK - lax.bitcast_convert_type(rank.astype(jnp.float32), jnp.int32)


def no_leader(like: jax.Array) -> jax.Array:
    """Where no cone has a finite score, the answer is cone 0."""
    return lax.complex(jnp.full_like(like, -jnp.inf), rank_of(jnp.zeros_like(like, jnp.int32), like.dtype))


def infinite_leader(like: jax.Array) -> jax.Array:
    return jnp.full_like(like, complex(jnp.inf, jnp.inf))


def beats(first: jax.Array, second: jax.Array) -> jax.Array:
    return (first.real > second.real) | ((first.real == second.real) & (first.imag > second.imag))


def as_table(cones: Cones) -> jax.Array:
    """Return each cone's apex, height, slope and rank as one row, [n, e + 3]."""
    rank = rank_of(jnp.arange(len(cones.height), dtype=jnp.int32), cones.height.dtype)
    return jnp.column_stack([cones.apex, cones.height, cones.slope, rank])


def run_length(width: int) -> int:
    """Return how many cones to unroll. The code grows with that times the width."""
    return 16 if width <= 4 else 8


def update_leaders(
    leader: jax.Array, point: list[jax.Array], run: jax.Array, norm: float, below: jax.Array | None = None
) -> jax.Array:
    """Return the leaders [G, T] after each of G rows of points has been scored against its own run of cones.

    point: e arrays [G, T]. run: [G, R (e + 3)], rows of `as_table` in order of index.
    below: leaders [G, T] that a cone must lose to, or be passed over.
    XLA fuses the unrolled run into one loop over T only if each coordinate is its own array.
    """
    columns = [lax.slice_in_dim(run, column, column + 1, axis=1) for column in range(run.shape[1])]
    top, rank = jnp.full_like(leader.real, -jnp.inf), jnp.zeros_like(leader.imag)
    for first in range(0, len(columns), len(point) + 3):
        top, rank = _compare_cone(top, rank, point, columns[first : first + len(point) + 3], below, norm)
    best = lax.complex(top, rank)
    wins = beats(best, leader)
    return lax.complex(lax.select(wins, top, leader.real), lax.select(wins, rank, leader.imag))


@functools.partial(jax.jit, static_argnames="norm")
def _compare_cone(
    top: jax.Array,
    rank: jax.Array,
    point: list[jax.Array],
    cone: list[jax.Array],
    below: jax.Array | None,
    norm: float,
) -> tuple[jax.Array, jax.Array]:
    *apex, height, slope, own_rank = cone
    own, own_rank = score(point, apex, height, slope, norm), jnp.broadcast_to(own_rank, rank.shape)
    wins = own > top
    if below is not None:
        wins &= beats(below, lax.complex(own, own_rank))
    return lax.select(wins, own, top), lax.select(wins, own_rank, rank)
