"""PDHG on the candidates, between pricings.

The step is the reflected Halpern step of cuPDLPx. The dual is a discounted occupancy that runs from 1 to
m / (1 - discount), on which textbook diagonal scaling stalls. So each restart seats the dual on the
occupancy of the tightest candidates, and scales the steps by it.
"""

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax.arrays import pytree, take, varying_like
from npalp_jax.lp import candidates as rows
from npalp_jax.lp.candidates import Candidates
from npalp_jax.lp.chain import Chain
from npalp_jax.lp.program import Pricing, Program, largest, sum_rows
from npalp_jax.lp.solvers import PDHG

HANDOVER_RESIDUAL = 1e-3
MIN_EPOCH = 200  # steps between restarts; shorter epochs diverge
SLACK_STEP = 0.01  # the dual step of a slack candidate, beside its point's tightest one
PRIMAL_WEIGHT = 0.03  # over horizon times typical violation; at 0.3 near ties hold the residual on a plateau
PATIENCE = 40  # pricings in which the residual must halve, or the crossover takes over
ROWS_PER_RESTART, MAX_RESTARTS = 10_000, 8  # between pricings, whose cost grows faster than an epoch's

Places = list[jax.Array]  # C vectors [m], which are faster on a CPU than one array [C, m]


@pytree
class State:
    value: jax.Array  # [m]
    candidates: Candidates
    pricing: Pricing  # of `value`
    value_range: jax.Array  # [2]: holds every optimal value
    milestone: jax.Array  # the residual when it last halved
    stalled: jax.Array  # pricings since then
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
        candidates=candidates,
        pricing=first,
        value_range=jnp.stack([value.min(initial=0), value.max(initial=0)]) * program.horizon,
        milestone=jnp.full_like(first.residual, jnp.inf),
        stalled=jnp.int32(0),
        iterations=jnp.int32(0),
        pricings=jnp.int32(0),
        converged=jnp.bool_(False),
        done=jnp.bool_(False),
    )


@jax.jit
def advance(program: Program, solver: PDHG, state: State) -> State:
    """Run epochs until the candidates' residual has fallen tenfold, price, and admit the best cones."""
    cap, epoch = _iteration_cap(program, solver), _epoch_length(program)
    restarts = min(max(1, len(program.valid) // ROWS_PER_RESTART), MAX_RESTARTS)
    stop = jnp.minimum(state.iterations + restarts * epoch, cap)
    Carry = tuple[jax.Array, jax.Array, jax.Array, jax.Array]  # value, dual, iterations, unfinished

    def restart(carry: Carry) -> Carry:
        steps = jnp.minimum(epoch, stop - carry[2])
        value, dual = _epoch(program, state, carry[0], steps)
        residual = largest(state.candidates.scores(program.backup(value)).max(axis=0) - value, program.live)
        iterations = carry[2] + steps
        return value, dual, iterations, (iterations < stop) & (residual > state.pricing.residual / 10)

    first = state.value, jnp.zeros_like(state.candidates.drop), state.iterations, jnp.bool_(True)
    value, dual, iterations, _ = lax.while_loop(
        lambda carry: carry[3], restart, varying_like(first, (program, solver, state))
    )
    pricing = program.price(value)
    converged = pricing.relative_residual <= _tolerance(program, solver)
    halved = pricing.residual < state.milestone / 2
    stalled = jnp.where(halved, 0, state.stalled + 1)
    gives_up = (iterations >= cap) | (solver.crossover & (stalled >= PATIENCE))
    return State(
        value=value,
        candidates=state.candidates.admit(pricing, dual),
        pricing=pricing,
        value_range=state.value_range,
        milestone=jnp.where(halved, pricing.residual, state.milestone),
        stalled=stalled,
        iterations=iterations,
        pricings=state.pricings + 1,
        converged=converged,
        done=converged | gives_up | ~jnp.isfinite(pricing.residual),
    )


def _epoch(program: Program, state: State, value: jax.Array, steps: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Restart from `value`, and return the values and dual weights [C, m] after `steps` steps."""
    candidates, samples, live = state.candidates, list(state.candidates.sample), program.live

    def inflow(dual: Places) -> jax.Array:
        return program.inflow(program.by_sample(samples, dual))

    violation = candidates.scores(program.backup(value)) - value[None]
    violation = jnp.maximum(violation, jnp.finfo(violation.dtype).min)
    place = rows.best_place(violation)
    tightest = rows.one_hot(place, len(violation))
    occupancy = Chain.of(program, candidates.pick(place)[0]).occupancy(live.astype(violation.dtype))
    seated = jnp.where(tightest, occupancy[None], 0)

    weight = PRIMAL_WEIGHT / program.horizon / _typical_size(rows.at_place(violation, place), occupancy)
    size = jnp.where(tightest, 1, jnp.where(candidates.drop < jnp.inf, SLACK_STEP, 0)) * occupancy[None]
    primal_step = jnp.where(live, 0.99 / (weight * (sum_rows(size) + inflow(list(size)))), 0)
    dual_step = weight * size / (1 + sum_rows(program.weight)[candidates.sample])
    low, high = state.value_range[0] - value, state.value_range[1] - value
    most_dual = live.size * program.horizon

    # Both iterates are moves since the restart, so float32 keeps its digits near the optimum.
    # The seated dual is feasible, so only its move enters the primal's gradient.
    def reflected_primal(move: jax.Array, dual_move: Places) -> jax.Array:
        return 2 * jnp.clip(move + primal_step * (sum(dual_move) - inflow(dual_move)), low, high) - move

    constants = list(zip(samples, violation, dual_step, -seated, strict=True))

    def next_dual(dual_move: Places, reflected: jax.Array, expected: jax.Array) -> Places:
        return [
            jnp.clip(moved + step * (excess + take(expected, sample) - reflected), least, most_dual)
            for moved, (sample, excess, step, least) in zip(dual_move, constants, strict=True)
        ]

    # The loop is cut after the primal half of a step, or XLA would redo that half inside the gather.
    def halpern_step(k: jax.Array, now: tuple) -> tuple:
        _, dual_move, reflected, expected = now
        keep = 1 - 1 / (k + 2).astype(value.dtype)
        move, stepped = keep * reflected, next_dual(dual_move, reflected, expected)
        dual_move = [keep * (2 * new - old) for new, old in zip(stepped, dual_move, strict=True)]
        reflected = reflected_primal(move, dual_move)
        return move, dual_move, reflected, program.expect(reflected)

    first = jax.tree.map(jnp.zeros_like, (value, list(seated), value, program.cones.height))
    move, *last = lax.fori_loop(jnp.int32(0), steps - 1, halpern_step, varying_like(first, (program, state)))
    return value + (move + last[1]) / 2, seated + jnp.stack(next_dual(*last))


def _typical_size(violation: jax.Array, occupancy: jax.Array) -> jax.Array:
    """Return the root mean square under the occupancy, or 1 if it is 0. The square itself could overflow."""
    used = occupancy > 0
    top = largest(violation, used)
    mean_square = jnp.where(used, occupancy * (violation / top) ** 2, 0).sum() / occupancy.sum()
    return jnp.where(top > 0, jnp.maximum(top * jnp.sqrt(mean_square), 1e-25), 1)


def _epoch_length(program: Program) -> jax.Array:
    return jnp.clip(2 * program.horizon, MIN_EPOCH, 1e6).astype(jnp.int32)


def _iteration_cap(program: Program, solver: PDHG) -> jax.Array:
    if solver.max_iterations is not None:
        return jnp.asarray(solver.max_iterations).astype(jnp.int32)
    return (300 if solver.crossover else 1000) * _epoch_length(program)


def _tolerance(program: Program, solver: PDHG) -> jax.Array | float:
    if solver.tolerance is not None:
        return solver.tolerance
    if solver.crossover:
        return HANDOVER_RESIDUAL
    return jnp.maximum(5e-4 * (1 - program.discount), 8 * jnp.finfo(program.discount.dtype).eps)
