"""Policy iteration on the candidates, which ends on the LP's exact vertex."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax._util.xla import any_true, varying_like
from npalp_jax.lp import candidates as rows
from npalp_jax.lp.candidates import Candidates
from npalp_jax.lp.chain import Chain, payoff
from npalp_jax.lp.program import Program

# A smaller gain, in roundings of the terms of a score, may be noise, and switching for noise cycles.
LEAST_GAIN = 4


class _Iteration(NamedTuple):
    value: jax.Array
    slot: jax.Array
    improving: jax.Array
    iterations: jax.Array


def policy_iteration(
    program: Program, candidates: Candidates, value: jax.Array, slot: jax.Array, active: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """If `active`, solve the LP on the candidates exactly. Returns the values, the slots and the iterations.

    value: [m], earned by an earlier choice, or -inf. slot: [m], each point's chosen candidate.
    """

    def iterate(now: _Iteration) -> _Iteration:
        value, slot, _, iterations = now
        choice, penalty = candidates.pick(slot)
        guess = jnp.where(value > -jnp.inf, value, 0)
        # Values only rise in exact arithmetic. Holding them to that rules out cycling on rounding.
        value = jnp.maximum(value, Chain.of(program, choice).value(payoff(program, choice, penalty), guess))
        return _Iteration(*improve(program, candidates, program.backup(value), value, slot), iterations + 1)

    first = varying_like(_Iteration(value, slot, active, jnp.int32(0)), (program, candidates))
    end = lax.while_loop(lambda now: now.improving, iterate, first)
    return end.value, end.slot, end.iterations


def improve(
    program: Program, candidates: Candidates, q: jax.Array, value: jax.Array, slot: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the raised values, the better slots, and whether there were any."""
    scores = candidates.scores(q)
    best = rows.best_slot(scores)
    top, penalty = rows.at_slot(scores, best), rows.at_slot(candidates.penalty, best)
    noise = LEAST_GAIN * jnp.finfo(value.dtype).eps * (abs(top + penalty) + penalty)
    switch = program.live & (top > jnp.maximum(value, rows.at_slot(scores, slot)) + noise)
    return jnp.where(switch, top, value), jnp.where(switch, best, slot), any_true(switch)
