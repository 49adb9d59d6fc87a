"""Distances between embedded points."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from npalp_jax.errors import InputError

NORMS = {"1": 1, "2": 2, "max": math.inf}  # by their names in a file
# Up to this width each coordinate is its own term, which XLA vectorises far better than a short axis.
MAX_UNROLLED_WIDTH = 64

Coordinates = Sequence[jax.Array] | jax.Array


def coordinates(points: jax.Array) -> Coordinates:
    """Put points [..., e] in the form that `separation` is fastest on."""
    if points.shape[-1] > MAX_UNROLLED_WIDTH:
        return points
    return [points[..., axis] for axis in range(points.shape[-1])]


def separation(first: Coordinates, second: Coordinates, norm: float) -> jax.Array:
    """Return the norm of the difference, squared for the 2-norm.

    It is taken from coordinate differences: expanding the square would lose three digits or more.
    """
    term = jnp.square if norm == 2 else jnp.abs
    if isinstance(first, jax.Array) and isinstance(second, jax.Array):
        return (jnp.max if norm == math.inf else jnp.sum)(term(first - second), axis=-1)
    terms = [term(a - b) for a, b in zip(first, second, strict=True)]
    return functools.reduce(jnp.maximum if norm == math.inf else jnp.add, terms)


def distance(first: jax.Array, second: jax.Array, norm: float) -> jax.Array:
    """Return the distance between embedded points [..., e]. Its derivative at zero distance is 0."""
    apart = separation(coordinates(first), coordinates(second), norm)
    touching = apart == 0
    apart = jnp.where(touching, 1, apart)
    return jnp.where(touching, 0, jnp.sqrt(apart) if norm == 2 else apart)


def checked_norm(norm: float) -> float:
    if norm not in NORMS.values():
        raise InputError(f"norm must be 1, 2 or math.inf, not {norm!r}")
    return norm
