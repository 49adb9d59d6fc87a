"""Policy iteration on the candidates, which ends on the LP's exact vertex."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax.arrays import pytree, varying_like
from npalp_jax.lp import candidates as rows
from npalp_jax.lp.candidates import Candidates
from npalp_jax.lp.chain import Chain, payoff
from npalp_jax.lp.program import Pricing, Program
from npalp_jax.lp.solvers import Solver

# A smaller gain, in roundings of the terms of a score, may be noise, and switching for noise cycles.
LEAST_GAIN = 4


@pytree
class State:
    value: jax.Array  # [m]: -inf until the first evaluation
    place: jax.Array  # [m]: each point's chosen candidate
    candidates: Candidates
    pricing: Pricing
    iterations: jax.Array
    pricings: jax.Array
    converged: jax.Array  # no choice changed at the last improvement
    done: jax.Array


@jax.jit
def start(program: Program, candidates: Candidates, pricing: Pricing, nearest: jax.Array) -> State:
    """Start from the candidates that are best under `pricing`."""
    candidates = rows.extended(candidates, program, nearest)
    return State(
        value=jnp.full_like(pricing.drop, -jnp.inf),
        place=rows.best_place(candidates.scores(pricing.q)),
        candidates=candidates,
        pricing=pricing,
        iterations=jnp.int32(0),
        pricings=jnp.int32(0),
        converged=jnp.bool_(False),
        done=jnp.bool_(False),
    )


@jax.jit
def advance(program: Program, solver: Solver, state: State) -> State:
    """Solve the LP on the candidates exactly, price its solution, and admit the best cones."""
    Carry = tuple[jax.Array, jax.Array, jax.Array, jax.Array]  # value, place, settled, iterations

    def iterate(carry: Carry) -> Carry:
        value, place, _, iterations = carry
        choice, drop = state.candidates.pick(place)
        guess = jnp.where(value > -jnp.inf, value, 0)
        # Values only rise in exact arithmetic. Holding them to that rules out cycling on rounding.
        value = jnp.maximum(value, Chain.of(program, choice).value(payoff(program, choice, drop), guess))
        return *_improve(program, state.candidates, value, place), iterations + 1

    first = varying_like((state.value, state.place, jnp.bool_(False), state.iterations), (program, state))
    value, place, _, iterations = lax.while_loop(lambda carry: ~carry[2], iterate, first)
    pricing = program.price(value)
    candidates = state.candidates.admit(pricing, rows.one_hot(place, rows.GENERATED).astype(value.dtype))
    raised, better_place, converged = _improve(program, candidates, value, place)
    done = converged | (state.pricings + 1 >= solver.max_pricings)
    return dataclasses.replace(
        state,
        # The last state must be the one that was priced.
        value=jnp.where(done, value, raised),
        place=jnp.where(done, place, better_place),
        candidates=candidates,
        pricing=pricing,
        iterations=iterations,
        pricings=state.pricings + 1,
        converged=converged,
        done=done,
    )


def _improve(
    program: Program, candidates: Candidates, value: jax.Array, place: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the raised values, the better places, and whether there were none."""
    scores = candidates.scores(program.backup(value))
    best = rows.best_place(scores)
    top, drop = rows.at_place(scores, best), rows.at_place(candidates.drop, best)
    noise = LEAST_GAIN * jnp.finfo(value.dtype).eps * (abs(top + drop) + drop)
    switch = program.live & (top > jnp.maximum(value, rows.at_place(scores, place)) + noise)
    return jnp.where(switch, top, value), jnp.where(switch, best, place), ~switch.any()
