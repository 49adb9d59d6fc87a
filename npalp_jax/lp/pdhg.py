"""PDHG on the candidates, between pricings.

The step is the reflected Halpern step of cuPDLPx. The dual is a discounted occupancy that runs from 1 to
m / (1 - discount), on which textbook diagonal scaling stalls. So each restart sets the dual to the
occupancy of the tightest candidates, and scales the steps by it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from npalp_jax._util.pytrees import Tree, pytree
from npalp_jax._util.xla import take, varying_like
from npalp_jax.lp import candidates as rows
from npalp_jax.lp.candidates import Candidates
from npalp_jax.lp.chain import Chain
from npalp_jax.lp.program import Pricing, Program, largest, sum_rows
from npalp_jax.lp.solvers import PDHG

HANDOVER_RESIDUAL = 1e-3
MIN_EPOCH = 100  # steps between restarts; epochs shorter than the horizon, or than this, can stall
SLACK_STEP = 0.01  # the dual step of a slack candidate, beside its point's tightest one
# The primal weight is this times (1 - discount) / RMS constraint violation. At 0.3 near ties stall it.
PRIMAL_WEIGHT = 0.03
PATIENCE = 40  # pricings in which the residual must halve, or the crossover takes over
ROWS_PER_RESTART, MAX_RESTARTS = 10_000, 8  # between pricings, whose cost grows faster than an epoch's
NARROW = 4  # up to this many coordinates a pruned pricing costs less than an epoch
STEP_BLOCK = 99  # steps that an accelerator runs without the host; the loop of the shortest epoch


@pytree
class Progress:
    value_range: jax.Array  # [2]: holds every optimal value
    last_halved: jax.Array  # the residual when it last halved
    stalled: jax.Array  # pricings since then


class _Epochs(NamedTuple):
    value: jax.Array  # [m]
    dual: jax.Array  # [C, m]
    steps: jax.Array
    unfinished: jax.Array


class _Iterate(NamedTuple):
    """Each is a move since the restart, so float32 keeps its digits near the optimum."""

    primal: jax.Array  # [m]
    dual: jax.Array  # [C, m]
    reflected: jax.Array  # [m]: the primal, reflected through its next step
    expected: jax.Array  # [n]: W times `reflected`


def start(program: Program, first: Pricing) -> tuple[jax.Array, Progress]:
    """Start from the pricing of zero values: each point takes its best immediate reward."""
    value = jnp.where(program.live, first.q[first.best] - first.penalty, 0)
    value_range = jnp.stack([jnp.minimum(value.min(), 0), jnp.maximum(value.max(), 0)]) * program.horizon
    return value, Progress(
        value_range=value_range, last_halved=jnp.full_like(first.residual, jnp.inf), stalled=jnp.int32(0)
    )


def run_epochs(
    program: Program,
    candidates: Candidates,
    progress: Progress,
    value: jax.Array,
    residual: jax.Array,
    steps: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Run epochs until the candidates' residual is a tenth of `residual`, for at most `steps` steps.

    Returns the values, the dual weights [C, m] and the steps taken.
    """
    epoch = _epoch_length(program)
    prunes_well = program.layout is not None and program.point.shape[1] <= NARROW
    restarts = 1 if prunes_well else min(max(1, len(program.valid) // ROWS_PER_RESTART), MAX_RESTARTS)
    stop = jnp.minimum(restarts * epoch, steps)

    def restart(now: _Epochs) -> _Epochs:
        value, taken = now.value, now.steps
        length = jnp.minimum(epoch, stop - taken)
        value, dual = _epoch(program, candidates, progress.value_range, value, length)
        unfinished = taken + length < stop
        if restarts > 1:
            left = largest(candidates.scores(program.backup(value)).max(axis=0) - value, program.live)
            unfinished &= left > residual / 10
        return _Epochs(value, dual, taken + length, unfinished)

    first = _Epochs(value, jnp.zeros_like(candidates.penalty), jnp.int32(0), stop > 0)
    end = lax.while_loop(
        lambda now: now.unfinished, restart, varying_like(first, (program, candidates, stop))
    )
    return end.value, end.dual, end.steps


def check_progress(
    program: Program, solver: PDHG, progress: Progress, pricing: Pricing, iterations: jax.Array
) -> tuple[Progress, jax.Array, jax.Array]:
    """Return the new progress, whether PDHG has converged, and whether it must stop even so."""
    halved = pricing.residual < progress.last_halved / 2
    progress = Progress(
        value_range=progress.value_range,
        last_halved=jnp.where(halved, pricing.residual, progress.last_halved),
        stalled=jnp.where(halved, 0, progress.stalled + 1),
    )
    gives_up = (iterations >= iteration_cap(program, solver)) | (
        solver.crossover & (progress.stalled >= PATIENCE)
    )
    converged = pricing.relative_residual <= _tolerance(program, solver)
    return progress, converged, gives_up | ~jnp.isfinite(pricing.residual)


def _epoch(
    program: Program, candidates: Candidates, value_range: jax.Array, value: jax.Array, steps: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Restart from `value`, and return the values and dual weights [C, m] after `steps` steps."""
    live, inflow = program.live, program.inflow(candidates.sample)
    violation = candidates.scores(program.backup(value)) - value[None]
    violation = jnp.maximum(violation, jnp.finfo(violation.dtype).min)
    slot = rows.best_slot(violation)
    tightest = rows.one_hot(slot, len(violation))
    occupancy = Chain.of(program, candidates.pick(slot)[0]).occupancy(live.astype(violation.dtype))
    restart_dual = jnp.where(tightest, occupancy[None], 0)

    weight = PRIMAL_WEIGHT / program.horizon / _typical_size(rows.at_slot(violation, slot), occupancy)
    size = jnp.where(tightest, 1, jnp.where(candidates.penalty < jnp.inf, SLACK_STEP, 0)) * occupancy[None]
    primal_step = jnp.where(live, 0.99 / (weight * (sum_rows(size) + inflow(size))), 0)
    dual_step = weight * size / (1 + sum_rows(program.weight)[candidates.sample])
    low, high = value_range[0] - value, value_range[1] - value
    most_dual = live.size * program.horizon

    # The dual at the restart is feasible, so only its move enters the primal's gradient.
    def reflected_primal(move: jax.Array, dual_move: jax.Array) -> jax.Array:
        return 2 * jnp.clip(move + primal_step * (sum_rows(dual_move) - inflow(dual_move)), low, high) - move

    def next_dual(now: _Iterate) -> jax.Array:
        reached = lax.optimization_barrier(take(now.expected, candidates.sample.reshape(-1)))
        excess = violation + reached.reshape(violation.shape) - now.reflected[None]
        return jnp.clip(now.dual + dual_step * excess, -restart_dual, most_dual)

    # The loop is cut after the primal half of a step, or XLA would redo that half inside the gather.
    def halpern_step(k: jax.Array, now: _Iterate) -> _Iterate:
        keep = 1 - 1 / (k + 2).astype(value.dtype)
        primal = keep * now.reflected
        dual = lax.optimization_barrier(keep * (2 * next_dual(now) - now.dual))
        reflected = reflected_primal(primal, dual)
        return _Iterate(primal, dual, reflected, program.expect(reflected))

    first = jax.tree.map(jnp.zeros_like, _Iterate(value, restart_dual, value, program.cones.height))
    last = _repeat(steps - 1, halpern_step, varying_like(first, (program, candidates, value, steps)))
    return value + (last.primal + last.reflected) / 2, restart_dual + next_dual(last)


def _repeat(steps: jax.Array, step: Callable[[jax.Array, Tree], Tree], first: Tree) -> Tree:
    """Run a loop whose length is traced. On a GPU such a loop reports to the host after every step."""
    step, zero = jax.jit(step), jnp.zeros_like(steps)

    def in_blocks(carry: Tree) -> Tree:
        def block(number: jax.Array, carry: Tree) -> Tree:
            counts = number * STEP_BLOCK + jnp.arange(STEP_BLOCK, dtype=jnp.int32)
            return lax.scan(lambda now, k: (step(k, now), None), carry, counts)[0]

        blocks = steps // STEP_BLOCK
        return lax.fori_loop(blocks * STEP_BLOCK, steps, step, lax.fori_loop(zero, blocks, block, carry))

    return lax.platform_dependent(
        first, cpu=lambda carry: lax.fori_loop(zero, steps, step, carry), default=in_blocks
    )


def _typical_size(violation: jax.Array, occupancy: jax.Array) -> jax.Array:
    """Return the root mean square under the occupancy, or 1 if it is 0. The square itself could overflow."""
    used = occupancy > 0
    top = largest(violation, used)
    mean_square = jnp.where(used, occupancy * (violation / top) ** 2, 0).sum() / occupancy.sum()
    return jnp.where(top > 0, jnp.maximum(top * jnp.sqrt(mean_square), 1e-25), 1)


def _epoch_length(program: Program) -> jax.Array:
    return jnp.clip(2 * program.horizon, MIN_EPOCH, 1e6).astype(jnp.int32)


def iteration_cap(program: Program, solver: PDHG) -> jax.Array:
    if solver.max_iterations is not None:
        return jnp.asarray(solver.max_iterations).astype(jnp.int32)
    return (300 if solver.crossover else 1000) * _epoch_length(program)


def _tolerance(program: Program, solver: PDHG) -> ArrayLike:
    if solver.tolerance is not None:
        return solver.tolerance
    if solver.crossover:
        return HANDOVER_RESIDUAL
    return jnp.maximum(5e-4 * (1 - program.discount), 8 * jnp.finfo(program.discount.dtype).eps)
