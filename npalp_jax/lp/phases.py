"""A solve as a state machine. One round works on the candidates, prices the result, and picks the next phase.

    phase      its work                             it leads to
    COLD       none: the values are 0               PDHG, or CROSSOVER if the solver is `PolicyIteration`
    PDHG       epochs of PDHG                       CROSSOVER, or DONE if that is off, once PDHG ends
    CROSSOVER  policy iteration on the candidates   DONE, once no cone gains or the pricings run out
    DONE

Every round ends in the same pricing, so that a solve compiles the kernel once. For the same reason a round
holds the work of every phase, as loops that take no step unless the phase is theirs.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from npalp_jax._util.pytrees import pytree
from npalp_jax._util.xla import apply_if
from npalp_jax.lp import candidates as rows
from npalp_jax.lp import crossover, pdhg
from npalp_jax.lp.candidates import Candidates
from npalp_jax.lp.program import Pricing, Program
from npalp_jax.lp.solvers import PDHG, Solver
from npalp_jax.lp.status import Work


class Phase:
    """Plain integers, which JAX types weakly where it would not an enum's."""

    COLD, PDHG, CROSSOVER, DONE = range(4)


@pytree
class State(Work):
    phase: jax.Array
    value: jax.Array  # [m]: -inf before the crossover's first evaluation
    slot: jax.Array  # [m]: each point's chosen candidate in the crossover
    candidates: Candidates
    pricing: Pricing  # the last one
    progress: pdhg.Progress | None
    lacks_nearest: jax.Array
    converged: jax.Array


@jax.jit
def start(program: Program, solver: Solver) -> State:
    none, zero = jnp.int32(0), jnp.zeros((), program.point.dtype)
    value, slot = jnp.zeros(program.live.shape, zero.dtype), jnp.zeros(program.live.shape, jnp.int32)
    q = jnp.zeros(program.valid.shape, zero.dtype)
    progress = pdhg.Progress(value_range=jnp.zeros(2, zero.dtype), last_halved=zero, stalled=none)
    return State(
        phase=jnp.int32(Phase.COLD),
        value=value,
        slot=slot,
        candidates=rows.empty(program, rows.GENERATED + rows.NEAREST * crosses_over(solver)),
        pricing=Pricing(q=q, best=slot, penalty=value, residual=zero, scale=zero),
        progress=progress if isinstance(solver, PDHG) else None,
        lacks_nearest=jnp.bool_(True),
        converged=jnp.bool_(False),
        pdhg_iterations=none,
        pdhg_pricings=none,
        handover_residual=zero + jnp.nan,
        crossover_iterations=none,
        crossover_pricings=none,
    )


def restart(program: Program, last: State) -> State:
    """Start the crossover from where it ended on a program with the same points."""
    sample, penalty = last.candidates.sample, last.candidates.penalty
    penalty = jnp.where(penalty < jnp.inf, program.cones.penalty(program.point, sample), jnp.inf)
    cold = last.phase == Phase.COLD
    return dataclasses.replace(
        last,
        phase=jnp.where(cold, last.phase, Phase.CROSSOVER),
        value=jnp.where(cold, last.value, -jnp.inf),
        candidates=Candidates(sample=sample, penalty=penalty),
        crossover_pricings=jnp.zeros_like(last.crossover_pricings),
    )


@jax.jit
def advance(program: Program, solver: Solver, state: State) -> State:
    """Do one round."""
    phase = state.phase
    state, dual = _work(program, solver, state)
    pricing = program.price(state.value)
    state = dataclasses.replace(state, pricing=pricing, candidates=state.candidates.admit(pricing, dual))
    return _next_phase(program, solver, state, phase)


def crosses_over(solver: Solver) -> bool:
    return not isinstance(solver, PDHG) or solver.crossover


def _work(program: Program, solver: Solver, state: State) -> tuple[State, jax.Array]:
    """Return the state with new values, and the dual weights [GENERATED, m] of the replaceable candidates."""
    dual = jnp.zeros_like(state.candidates.generated.penalty)
    if isinstance(solver, PDHG):
        state, dual = _run_pdhg(program, solver, state)
    if crosses_over(solver):
        state = _run_policy_iteration(program, solver, state)
        active = state.phase == Phase.CROSSOVER
        dual = jnp.where(active, rows.one_hot(state.slot, len(dual)).astype(dual.dtype), dual)
    return state, dual


def _run_pdhg(program: Program, solver: PDHG, state: State) -> tuple[State, jax.Array]:
    assert state.progress is not None
    steps = jnp.where(
        state.phase == Phase.PDHG, pdhg.iteration_cap(program, solver) - state.pdhg_iterations, 0
    )
    value, dual, taken = pdhg.run_epochs(
        program, state.candidates.generated, state.progress, state.value, state.pricing.residual, steps
    )
    return dataclasses.replace(state, value=value, pdhg_iterations=state.pdhg_iterations + taken), dual


def _run_policy_iteration(program: Program, solver: Solver, state: State) -> State:
    active = state.phase == Phase.CROSSOVER
    # Many solves end without the nearest samples, in the rounds that finding them would cost.
    delay = rows.SEARCH_COST if program.layout is None else int(isinstance(solver, PDHG))
    needed = active & state.lacks_nearest & (state.crossover_pricings >= delay)
    candidates = apply_if(needed, rows.with_nearest, state.candidates, program, state.pricing.best)
    value, slot, iterations = crossover.policy_iteration(program, candidates, state.value, state.slot, active)
    return dataclasses.replace(
        state,
        value=value,
        slot=slot,
        candidates=candidates,
        lacks_nearest=state.lacks_nearest & ~needed,
        crossover_iterations=state.crossover_iterations + iterations,
        crossover_pricings=state.crossover_pricings + active.astype(jnp.int32),
    )


def _next_phase(program: Program, solver: Solver, state: State, phase: jax.Array) -> State:
    """Follow the table's last column, from the `phase` in which the round began."""
    if isinstance(solver, PDHG):
        state = _from_cold_or_pdhg(program, solver, state)
    else:
        state = dataclasses.replace(state, phase=jnp.full_like(phase, Phase.CROSSOVER))
    return _into_or_from_crossover(program, solver, state, phase) if crosses_over(solver) else state


def _from_cold_or_pdhg(program: Program, solver: PDHG, state: State) -> State:
    """COLD leads to PDHG, with its first values. PDHG ends when it converges, stalls or reaches its cap."""
    assert state.progress is not None
    progress, converged, gives_up = pdhg.check_progress(
        program, solver, state.progress, state.pricing, state.pdhg_iterations
    )
    first_value, first_progress = pdhg.start(program, state.pricing)
    cold, in_pdhg = state.phase == Phase.COLD, state.phase == Phase.PDHG
    after_pdhg = jnp.where(
        in_pdhg & (converged | gives_up), Phase.CROSSOVER if solver.crossover else Phase.DONE, state.phase
    )
    return dataclasses.replace(
        state,
        phase=jnp.where(cold, Phase.PDHG, after_pdhg),
        value=jnp.where(cold, first_value, state.value),
        progress=jax.tree.map(functools.partial(jnp.where, cold), first_progress, progress),
        converged=converged,
        pdhg_pricings=state.pdhg_pricings + in_pdhg.astype(jnp.int32),
        handover_residual=jnp.where(in_pdhg, state.pricing.relative_residual, state.handover_residual),
    )


def _into_or_from_crossover(program: Program, solver: Solver, state: State, last_phase: jax.Array) -> State:
    """On entering CROSSOVER take the best candidates, and in it the new ones that gain. If none does, end."""
    in_crossover = last_phase == Phase.CROSSOVER
    entering = (last_phase != Phase.CROSSOVER) & (state.phase == Phase.CROSSOVER)
    floor = jnp.where(in_crossover, state.value, -jnp.inf)
    raised, better_slot, gains = crossover.improve(
        program, state.candidates, state.pricing.q, floor, state.slot
    )
    done = in_crossover & (~gains | (state.crossover_pricings >= solver.max_pricings))
    return dataclasses.replace(
        state,
        phase=jnp.where(done, Phase.DONE, state.phase),
        # The last state must be the one that was priced.
        value=jnp.where(entering, -jnp.inf, jnp.where(in_crossover & ~done, raised, state.value)),
        slot=jnp.where(done, state.slot, better_slot),
        converged=~gains,
    )
