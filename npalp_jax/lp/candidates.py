"""Row generation: the few constraints per point that the solvers work on between pricings."""

import jax
import jax.numpy as jnp

from npalp_jax import envelope
from npalp_jax.arrays import pytree
from npalp_jax.lp.program import Pricing, Program

GENERATED = 3  # places that pricing refills
NEAREST = 4  # places kept for the nearest samples; without them value spreads one state per pricing


@pytree
class Candidates:
    """sample, drop: [C, m], a cone and L d to it; inf marks an empty place. Pricing refills the first few."""

    sample: jax.Array
    drop: jax.Array

    def scores(self, q: jax.Array) -> jax.Array:
        return q[self.sample] - self.drop

    def pick(self, place: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the sample and drop [m] at each point's `place`."""
        return at_place(self.sample, place), at_place(self.drop, place)

    def admit(self, pricing: Pricing, dual: jax.Array) -> "Candidates":
        """Swap in each point's best cone.

        It replaces the slackest candidate without dual weight, or else the one with the least.
        """
        slack, dual = -self.scores(pricing.q)[:GENERATED], dual[:GENERATED]
        idle = dual == 0
        place = best_place(jnp.where(idle.any(axis=0)[None], jnp.where(idle, slack, -jnp.inf), -dual))
        known = ((self.sample == pricing.best[None]) & (self.drop < jnp.inf)).any(axis=0)
        swap = one_hot(place, len(self.sample)) & ~known[None]
        sample = jnp.where(swap, pricing.best[None], self.sample)
        return Candidates(sample=sample, drop=jnp.where(swap, pricing.drop[None], self.drop))


def generated(pricing: Pricing) -> Candidates:
    """Start from each point's best cone alone."""
    first = one_hot(jnp.zeros_like(pricing.best), GENERATED)
    return Candidates(
        sample=jnp.broadcast_to(pricing.best, first.shape), drop=jnp.where(first, pricing.drop[None], jnp.inf)
    )


@jax.jit
def nearest_samples(program: Program) -> jax.Array:
    cones = program.cones
    return envelope.nearest(cones.apex, program.valid, program.point, NEAREST, cones.norm)


def extended(candidates: Candidates, program: Program, sample: jax.Array) -> Candidates:
    """Append places for the given samples [k, m], which pricing never replaces."""
    return Candidates(
        sample=jnp.concatenate([candidates.sample, sample]),
        drop=jnp.concatenate([candidates.drop, program.cones.drop(program.point, sample)]),
    )


def one_hot(place: jax.Array, places: int) -> jax.Array:
    return jnp.arange(places, dtype=place.dtype)[:, None] == place[None]


def best_place(scores: jax.Array) -> jax.Array:
    """Return argmax over the short leading axis, as selects, which a CPU vectorises."""
    top, place = scores[0], jnp.zeros_like(scores[0], jnp.int32)
    for other in range(1, len(scores)):
        place = jnp.where(scores[other] > top, other, place)
        top = jnp.maximum(top, scores[other])
    return place


def at_place(array: jax.Array, place: jax.Array) -> jax.Array:
    return jax.lax.select_n(place, *array)
