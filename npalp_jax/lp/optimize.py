"""Run a solver's rounds to the end: in one compiled loop, or from the host, which can show progress."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax.arrays import pytree, varying_like
from npalp_jax.lp import candidates as rows
from npalp_jax.lp import crossover, pdhg
from npalp_jax.lp.candidates import Candidates
from npalp_jax.lp.chain import Chain
from npalp_jax.lp.program import Pricing, Program
from npalp_jax.lp.solvers import PDHG, Solver

Result = TypeVar("Result")
State = TypeVar("State", pdhg.State, crossover.State)
# Called after each pricing with the phase, its pricings so far, and the residual over the largest value.
OnRound = Callable[[str, int, float], None]


@pytree
class Work:
    """What a solve cost. A pricing is one pass over all pairs of a point and a sample."""

    pdhg_iterations: jax.Array
    pdhg_pricings: jax.Array
    handover_residual: jax.Array  # PDHG's last residual over the largest value; NaN if PDHG did not run
    crossover_iterations: jax.Array
    crossover_pricings: jax.Array


@pytree
class Optimum(Work):
    value: jax.Array  # [m]
    choice: jax.Array  # [m]: the sample whose constraint binds at each point
    dual: jax.Array  # [n]
    residual: jax.Array
    converged: jax.Array


def optimize(program: Program, solver: Solver, on_round: OnRound | None = None) -> Optimum:
    """Solve the program. With `on_round` the host runs the outer loops, so nothing may be traced."""

    def compiled(function: Callable[..., Result]) -> Callable[..., Result]:
        return function if on_round is None else _outermost(function)

    def repeat(phase: str, advance: Callable[..., State], state: State) -> State:
        if on_round is None:
            return run_rounds(advance, program, solver, state)
        while not state.done:
            state = compiled(advance)(program, solver, state)
            on_round(phase, int(state.pricings), float(relative_residual(state.pricing)))
        return state

    pricing, candidates = compiled(cold_start)(program)
    handover = None
    if isinstance(solver, PDHG):
        handover = repeat("PDHG", pdhg.advance, pdhg.start(program, candidates, pricing))
        if not solver.crossover:
            return conclude(program, handover, None)
        pricing, candidates = handover.pricing, handover.candidates
    vertex = crossover.start(program, candidates, pricing, compiled(rows.nearest_samples)(program))
    return conclude(program, handover, repeat("crossover", crossover.advance, vertex))


@functools.cache
def _outermost(function: Callable[..., Result]) -> Callable[..., Result]:
    """Let the kernel use AVX-512 where the CPU has it. Only an outermost jit can take compiler options."""
    options = {"xla_cpu_prefer_vector_width": 512} if jax.default_backend() == "cpu" else None
    return jax.jit(function, compiler_options=options)


def run_rounds(advance: Callable[..., State], program: Program, solver: Solver, state: State) -> State:
    start = varying_like(state, (program, solver))
    return lax.while_loop(lambda now: ~now.done, functools.partial(advance, program, solver), start)


relative_residual = jax.jit(lambda pricing: pricing.relative_residual)


@jax.jit
def cold_start(program: Program) -> tuple[Pricing, Candidates]:
    pricing = program.price(jnp.zeros_like(program.point[:, 0]))
    return pricing, rows.generated(pricing)


@jax.jit
def conclude(program: Program, handover: pdhg.State | None, vertex: crossover.State | None) -> Optimum:
    last = vertex or handover
    assert last is not None
    choice = last.pricing.best if vertex is None else vertex.candidates.pick(vertex.place)[0]
    occupancy = Chain.of(program, choice).occupancy(program.live.astype(last.value.dtype))
    dual = program.by_sample([choice], [occupancy])
    none, unmeasured = jnp.int32(0), jnp.full((), jnp.nan, dual.dtype)
    return Optimum(
        value=last.value,
        choice=choice,
        dual=dual,
        residual=last.pricing.residual,
        converged=last.converged,
        pdhg_iterations=handover.iterations if handover else none,
        pdhg_pricings=handover.pricings if handover else none,
        handover_residual=handover.pricing.relative_residual if handover else unmeasured,
        crossover_iterations=vertex.iterations if vertex else none,
        crossover_pricings=vertex.pricings if vertex else none,
    )


@jax.custom_batching.custom_vmap
def optimize_compiled(program: Program, solver: Solver) -> Optimum:
    return optimize(program, solver)


@optimize_compiled.def_vmap
def _optimize_batch(size: int, batched: list, *arguments: Any) -> tuple[Optimum, Optimum]:
    """On a CPU, solve a batch one by one: under vmap every loop would wait for its slowest lane."""
    leaves, structure = jax.tree.flatten(arguments)
    has_axis = jax.tree.leaves(batched)

    def solve_lane(lane: jax.Array) -> Optimum:
        own = [leaf[lane] if split else leaf for leaf, split in zip(leaves, has_axis, strict=True)]
        return optimize_compiled(*jax.tree.unflatten(structure, own))

    axes = jax.tree.unflatten(structure, [0 if split else None for split in has_axis])
    result = lax.platform_dependent(
        cpu=lambda: lax.map(solve_lane, jnp.arange(size)),
        default=lambda: jax.vmap(optimize, axes)(*arguments),
    )
    return result, jax.tree.map(lambda _: True, result)
