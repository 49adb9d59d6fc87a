"""PDHG on the candidates, restarted at each pricing.

The step is the reflected Halpern step of cuPDLPx. The dual is a discounted occupancy that runs from 1 to
m / (1 - discount), on which textbook diagonal scaling stalls. So each restart seats the dual on the
occupancy of the tightest candidates, and scales the steps by it.
"""

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax.arrays import pytree, varying_like
from npalp_jax.lp import candidates as rows
from npalp_jax.lp.candidates import Candidates
from npalp_jax.lp.chain import Chain
from npalp_jax.lp.program import Pricing, Program, largest, sum_rows
from npalp_jax.lp.solvers import PDHG

HANDOVER_RESIDUAL = 1e-3
MIN_EPOCH = 200  # shorter epochs diverge
EPOCH_GROWTH, MAX_GROWTH = 1.3, 8  # after a round that raised the residual
SLACK_STEP = 0.1  # the dual step of a slack candidate, beside its point's tightest one
PRIMAL_WEIGHT = 0.02  # over the typical violation; 0.01 to 0.1 do about as well


@pytree
class State:
    value: jax.Array  # [m]
    dual: jax.Array  # [C, m]
    candidates: Candidates
    pricing: Pricing  # of `value`
    value_range: jax.Array  # [2]: holds every optimal value
    epoch: jax.Array  # steps until the next restart
    iterations: jax.Array
    pricings: jax.Array
    converged: jax.Array
    done: jax.Array


@jax.jit
def start(program: Program, candidates: Candidates, first: Pricing) -> State:
    """Start from the pricing of zero values: each point takes its best immediate reward."""
    value = jnp.where(program.live, first.q[first.best] - first.drop, 0)
    return State(
        value=value,
        dual=jnp.zeros_like(candidates.drop),
        candidates=candidates,
        pricing=first,
        value_range=jnp.stack([value.min(initial=0), value.max(initial=0)]) * program.horizon,
        epoch=_shortest_epoch(program),
        iterations=jnp.int32(0),
        pricings=jnp.int32(0),
        converged=jnp.bool_(False),
        done=jnp.bool_(False),
    )


@jax.jit
def advance(program: Program, solver: PDHG, state: State) -> State:
    """Run one epoch, price its result, and admit the best cones."""
    cap = _iteration_cap(program, solver)
    steps = jnp.minimum(state.epoch, cap - state.iterations)
    value, dual = _epoch(program, state, steps)
    pricing = program.price(value)
    converged = pricing.relative_residual <= _tolerance(program, solver)
    worse = (pricing.residual > state.pricing.residual) & (state.pricings > 1)
    longer = jnp.minimum(state.epoch * EPOCH_GROWTH, MAX_GROWTH * _shortest_epoch(program))
    return State(
        value=value,
        dual=dual,
        candidates=state.candidates.admit(pricing, dual),
        pricing=pricing,
        value_range=state.value_range,
        epoch=jnp.where(worse, longer.astype(jnp.int32), state.epoch),
        iterations=state.iterations + steps,
        pricings=state.pricings + 1,
        converged=converged,
        done=converged | (state.iterations + steps >= cap) | ~jnp.isfinite(pricing.residual),
    )


def _epoch(program: Program, state: State, steps: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the values and dual weights after `steps` steps."""
    candidates, live = state.candidates, program.live

    def inflow(dual: jax.Array) -> jax.Array:
        return program.inflow(program.by_sample(candidates.sample, dual))

    # The primal iterate is the move since the restart, so float32 keeps its digits near the optimum.
    violation = candidates.scores(program.backup(state.value)) - state.value[None]
    violation = jnp.maximum(violation, jnp.finfo(violation.dtype).min)
    place = rows.best_place(violation)
    tightest = rows.one_hot(place, len(violation))
    occupancy = Chain.of(program, candidates.pick(place)[0]).occupancy(live.astype(violation.dtype))
    anchor = jnp.where(tightest, occupancy[None], 0)

    weight = PRIMAL_WEIGHT / _typical_size(rows.at_place(violation, place), occupancy)
    size = jnp.where(tightest, 1, SLACK_STEP) * (candidates.drop < jnp.inf) * occupancy[None]
    primal_step = jnp.where(live, 0.99 / (weight * (sum_rows(size) + inflow(size))), 0)
    dual_step = weight * size / (1 + sum_rows(program.weight)[candidates.sample])
    low, high = state.value_range[0] - state.value, state.value_range[1] - state.value
    most_dual = live.size * program.horizon

    def reflected_primal(move: jax.Array, dual: jax.Array) -> jax.Array:
        return 2 * jnp.clip(move - primal_step * (1 - sum_rows(dual) + inflow(dual)), low, high) - move

    def next_dual(dual: jax.Array, reflected: jax.Array, expected: jax.Array) -> jax.Array:
        reached = expected.at[candidates.sample].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.clip(dual + dual_step * (violation + reached - reflected[None]), 0, most_dual)

    # The loop is cut after the primal half of a step, or XLA would redo that half inside the gather.
    def halpern_step(k: jax.Array, now: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        _, dual, reflected, expected = now
        pull = 1 / (k + 2).astype(dual.dtype)
        move = (1 - pull) * reflected
        dual = (1 - pull) * (2 * next_dual(dual, reflected, expected) - dual) + pull * anchor
        reflected = reflected_primal(move, dual)
        return move, dual, reflected, program.expect(reflected)

    move = jnp.zeros_like(state.value)
    reflected = reflected_primal(move, anchor)
    first = varying_like((move, anchor, reflected, program.expect(reflected)), (program, state))
    move, dual, reflected, expected = lax.fori_loop(jnp.int32(0), steps - 1, halpern_step, first)
    return state.value + (move + reflected) / 2, next_dual(dual, reflected, expected)


def _typical_size(violation: jax.Array, occupancy: jax.Array) -> jax.Array:
    """Return the root mean square under the occupancy, or 1 if it is 0. The square itself could overflow."""
    used = occupancy > 0
    top = largest(violation, used)
    mean_square = jnp.where(used, occupancy * (violation / top) ** 2, 0).sum() / occupancy.sum()
    return jnp.where(top > 0, jnp.maximum(top * jnp.sqrt(mean_square), 1e-25), 1)


def _shortest_epoch(program: Program) -> jax.Array:
    return jnp.clip(2 * program.horizon, MIN_EPOCH, 1e6).astype(jnp.int32)


def _iteration_cap(program: Program, solver: PDHG) -> jax.Array:
    if solver.max_iterations is not None:
        return jnp.asarray(solver.max_iterations).astype(jnp.int32)
    return (200 if solver.crossover else 1000) * _shortest_epoch(program)


def _tolerance(program: Program, solver: PDHG) -> jax.Array | float:
    if solver.tolerance is not None:
        return solver.tolerance
    if solver.crossover:
        return HANDOVER_RESIDUAL
    return jnp.maximum(1e-3 * (1 - program.discount), 8 * jnp.finfo(program.discount.dtype).eps)
