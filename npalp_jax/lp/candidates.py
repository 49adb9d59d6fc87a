"""Row generation: the few constraints per point that the solvers work on between pricings."""

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax import envelope
from npalp_jax._util.pytrees import pytree
from npalp_jax._util.xla import take
from npalp_jax.lp.program import Pricing, Program
from npalp_jax.metric import distance

GENERATED = 2  # slots that pricing refills
NEAREST = 4  # slots kept for the nearest samples; without them value spreads one state per pricing
SEARCH_COST = 6  # of the nearest samples, in rounds


@pytree
class Candidates:
    """sample, penalty: [C, m], a cone and L d to it; inf marks an empty slot."""

    sample: jax.Array
    penalty: jax.Array

    def scores(self, q: jax.Array) -> jax.Array:
        return q[self.sample] - self.penalty

    @property
    def generated(self) -> "Candidates":
        return Candidates(sample=self.sample[:GENERATED], penalty=self.penalty[:GENERATED])

    def pick(self, slot: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the sample and penalty [m] at each point's `slot`."""
        return at_slot(self.sample, slot), at_slot(self.penalty, slot)

    def admit(self, pricing: Pricing, dual: jax.Array) -> "Candidates":
        """Swap in each point's best cone, given the dual weights [GENERATED, m].

        It replaces the slackest candidate without dual weight, or else the one with the least.
        """
        slack = -self.generated.scores(pricing.q)
        idle = dual == 0
        slot = best_slot(jnp.where(idle.any(axis=0)[None], jnp.where(idle, slack, -jnp.inf), -dual))
        known = ((self.sample == pricing.best[None]) & (self.penalty < jnp.inf)).any(axis=0)
        swap = one_hot(slot, len(self.sample)) & ~known[None]
        sample = jnp.where(swap, pricing.best[None], self.sample)
        return Candidates(sample=sample, penalty=jnp.where(swap, pricing.penalty[None], self.penalty))


def empty(program: Program, slots: int) -> Candidates:
    shape = slots, len(program.live)
    return Candidates(
        sample=jnp.zeros(shape, jnp.int32), penalty=jnp.full(shape, jnp.inf, program.point.dtype)
    )


def with_nearest(candidates: Candidates, program: Program, best: jax.Array) -> Candidates:
    """Fill the last slots, which pricing never replaces, with each point's nearest samples.

    With a layout, those around the point's `best` sample [m] serve as well, and take no search.
    """
    cones = program.cones
    if program.layout is None:
        sample = envelope.nearest(
            cones.apex, program.valid, program.point, NEAREST, cones.norm, mesh=program.mesh
        )
    else:
        around = program.layout.around(best, len(program.valid))
        apart = distance(
            take(jnp.where(program.valid[:, None], cones.apex, jnp.inf), around),
            program.point[:, None],
            cones.norm,
        )
        sample = jnp.take_along_axis(around.T, _least_indices(apart), axis=0)
    return Candidates(
        sample=candidates.sample.at[GENERATED:].set(sample),
        penalty=candidates.penalty.at[GENERATED:].set(cones.penalty(program.point, sample)),
    )


def _least_indices(apart: jax.Array) -> jax.Array:
    """Return the indices [NEAREST, m] of about the least distances [m, k], in a fraction of top_k's time.

    Each index is written over its distance's last bits, so that a plain minimum finds it.
    """
    last_bits = (1 << (apart.shape[1] - 1).bit_length()) - 1
    bits = lax.bitcast_convert_type(jnp.clip(apart.astype(jnp.float32), 1e-30, 1e30), jnp.int32)
    index = jnp.arange(apart.shape[1], dtype=jnp.int32)[None]
    key = lax.bitcast_convert_type((bits & ~last_bits) | index, jnp.float32)

    def following(last: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        return (jnp.where(key > last[:, None], key, jnp.inf).min(axis=1),) * 2

    least = lax.scan(following, jnp.zeros_like(key[:, 0]), length=NEAREST)[1]
    return lax.bitcast_convert_type(least, jnp.int32) & last_bits


def one_hot(slot: jax.Array, slots: int) -> jax.Array:
    return jnp.arange(slots, dtype=slot.dtype)[:, None] == slot[None]


def best_slot(scores: jax.Array) -> jax.Array:
    """Return argmax over the short leading axis, as selects, which a CPU vectorises."""
    top, slot = scores[0], jnp.zeros_like(scores[0], jnp.int32)
    for other in range(1, len(scores)):
        slot = jnp.where(scores[other] > top, other, slot)
        top = jnp.maximum(top, scores[other])
    return slot


def at_slot(array: jax.Array, slot: jax.Array) -> jax.Array:
    return lax.select_n(slot, *array)
