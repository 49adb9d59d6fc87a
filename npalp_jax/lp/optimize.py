"""Run a solve's rounds to the end: in one compiled loop, or from the host, which can show progress."""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax import lax

from npalp_jax._util.batching import sequential_vmap
from npalp_jax._util.pytrees import pytree
from npalp_jax._util.xla import varying_like
from npalp_jax.lp.chain import Chain
from npalp_jax.lp.phases import Phase, State, advance, crosses_over, start
from npalp_jax.lp.program import Program
from npalp_jax.lp.segment_sum import SegmentSum
from npalp_jax.lp.solvers import Solver
from npalp_jax.lp.status import Work

# Called after each pricing with the phase, its pricings so far, and the residual over the largest value.
OnRound = Callable[[str, int, float], None]


@pytree
class Optimum(Work):
    value: jax.Array  # [m]
    choice: jax.Array  # [m]: the sample whose constraint binds at each point
    dual: jax.Array  # [n]
    residual: jax.Array
    converged: jax.Array


def optimize(program: Program, solver: Solver, on_round: OnRound | None = None) -> Optimum:
    """Solve the program. With `on_round` the host runs the outer loop, so nothing may be traced."""
    state = start(program, solver)
    if on_round is None:
        return conclude(program, solver, run_rounds(program, solver, state))
    while (phase := int(state.phase)) != Phase.DONE:
        state, residual = _outermost_round()(program, solver, state)
        if phase == Phase.PDHG:
            on_round("PDHG", int(state.pdhg_pricings), float(residual))
        elif phase == Phase.CROSSOVER:
            on_round("crossover", int(state.crossover_pricings), float(residual))
    return conclude(program, solver, state)


@functools.cache
def _outermost_round() -> Callable[[Program, Solver, State], tuple[State, jax.Array]]:
    """Let the kernel use AVX-512 where the CPU has it. Only an outermost jit can take compiler options."""

    def one_round(program: Program, solver: Solver, state: State) -> tuple[State, jax.Array]:
        state = advance(program, solver, state)
        return state, state.pricing.relative_residual

    options = {"xla_cpu_prefer_vector_width": 512} if jax.default_backend() == "cpu" else None
    return jax.jit(one_round, compiler_options=options)


def run_rounds(program: Program, solver: Solver, state: State) -> State:
    first = varying_like(state, (program, solver))
    return lax.while_loop(
        lambda now: now.phase != Phase.DONE, functools.partial(advance, program, solver), first
    )


@jax.jit
def conclude(program: Program, solver: Solver, last: State) -> Optimum:
    choice = last.candidates.pick(last.slot)[0] if crosses_over(solver) else last.pricing.best
    occupancy = Chain.of(program, choice).occupancy(program.live.astype(last.value.dtype))
    return Optimum(
        value=last.value,
        choice=choice,
        dual=SegmentSum.by(choice)(occupancy, len(program.valid)),
        residual=last.pricing.residual,
        converged=last.converged,
        **{field.name: getattr(last, field.name) for field in dataclasses.fields(Work)},
    )


@sequential_vmap
def optimize_compiled(program: Program, solver: Solver) -> Optimum:
    return optimize(program, solver)
