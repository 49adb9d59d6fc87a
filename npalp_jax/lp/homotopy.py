"""The homotopy of the paper's section 4: jump to the next L at which another sample ties, and pivot."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax.arrays import AnyArray, Carry, positive_count, pytree, varying_like
from npalp_jax.data.transitions import Transitions
from npalp_jax.errors import InputError
from npalp_jax.lp.neighbors import Neighbors
from npalp_jax.lp.optimize import optimize
from npalp_jax.lp.path import Family, Path, evaluate_choice
from npalp_jax.lp.problem import Problem, is_lipschitz, pose
from npalp_jax.lp.program import largest
from npalp_jax.lp.solvers import PolicyIteration
from npalp_jax.metric import Metric

TIE = 16  # gaps and rates within this many roundings count as zero
MAX_PIVOTS = 10_000  # at one breakpoint


@pytree
class _Vertex:
    """A choice of samples at one L, and the rival that first overtakes each point's choice as L grows."""

    choice: jax.Array  # [m]
    value: jax.Array  # [m]
    rate: jax.Array  # [m]: dv/dL
    rival: jax.Array  # [m]
    wait: jax.Array  # [m]: the growth of L until the rival ties. Only the least entries are exact


def homotopy(
    data: Transitions,
    lipschitz: AnyArray,
    discount: AnyArray,
    *,
    breakpoints: int = 100,
    metric: Metric | None = None,
    neighbors: int | Neighbors = 1,
) -> Path:
    """Return the solution at `lipschitz`, which may be 0, and at each of the next `breakpoints` kinks above.

    Values are linear from each point to the next, with the slope given at the lower one. Places after the
    last kink have L = inf and NaN values. Kinks closer than rounding merge, so prefer float64.
    """
    problem = pose(data, lipschitz, discount, metric, neighbors)
    if problem.lipschitz.ndim:
        raise InputError("the homotopy follows one Lipschitz constant, not one per action")
    return _homotopy(problem, positive_count(breakpoints, "breakpoints"))


@functools.partial(jax.jit, static_argnames="breakpoints")
def _homotopy(problem: Problem, breakpoints: int) -> Path:
    problem = lax.stop_gradient(problem)
    family = Family.of(problem)
    optimum = optimize(family.at(problem.lipschitz), PolicyIteration())

    @jax.jit
    def visit(carry: Carry) -> tuple[Carry, Path]:
        lipschitz, choice = carry
        vertex = _settle(family, lipschitz, choice)
        wait = vertex.wait.min()
        residual = family.at(lipschitz).price(vertex.value).residual
        point = family.point(lipschitz, vertex.value, vertex.rate, residual, optimum.converged & (wait > 0))
        following = jnp.where(is_lipschitz(lipschitz), lipschitz + wait, jnp.inf)
        return (following, jnp.where(vertex.wait == wait, vertex.rival, vertex.choice)), point

    def skip(carry: Carry) -> tuple[Carry, Path]:
        def blank(field: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.full(
                field.shape, jnp.nan if jnp.issubdtype(field.dtype, jnp.floating) else 0, field.dtype
            )

        point = dataclasses.replace(jax.tree.map(blank, shapes), lipschitz=carry[0])
        return carry, varying_like(point, problem)

    def advance(carry: Carry, place: jax.Array) -> tuple[Carry, Path]:
        return lax.cond((carry[0] < jnp.inf) | (place == 0), visit, skip, carry)

    start = varying_like((problem.lipschitz, optimum.choice), problem)
    shapes = jax.eval_shape(visit, start)[1]
    return lax.scan(advance, start, jnp.arange(breakpoints + 1))[1]


def _settle(family: Family, lipschitz: jax.Array, choice: jax.Array) -> _Vertex:
    """Pivot to the tied rivals, whose values fall more slowly, until the choice is optimal just above L."""

    def pivot(carry: tuple[_Vertex, jax.Array]) -> tuple[_Vertex, jax.Array]:
        vertex, pivots = carry
        return _find_rivals(
            family, lipschitz, jnp.where(vertex.wait == 0, vertex.rival, vertex.choice)
        ), pivots + 1

    zero = jnp.zeros_like(choice, lipschitz.dtype)
    start = _Vertex(choice=choice, value=zero, rate=zero, rival=choice, wait=zero), jnp.int32(0)
    return lax.while_loop(
        lambda carry: (carry[0].wait == 0).any() & (carry[1] < MAX_PIVOTS), pivot, varying_like(start, family)
    )[0]


def _find_rivals(family: Family, lipschitz: jax.Array, choice: jax.Array) -> _Vertex:
    """Find the least wait over all pairs by Newton's method on the envelope, which is convex in L."""
    program, rates = family.at(lipschitz), family.rate
    value, rate = evaluate_choice(program, choice), evaluate_choice(rates, choice)
    cones, cone_rates = (
        program.cones.with_height(program.backup(value)),
        rates.cones.with_height(rates.backup(rate)),
    )
    points, live, tie = program.point, program.live, TIE * jnp.finfo(value.dtype).eps
    least_gap = tie * (largest(value, live) + largest(cones.height, program.valid))
    least_gain = tie * largest(rate, live)
    # Against the choice's own cone, so that the evaluation's rounding cannot make it its own rival.
    held, held_rate = cones.at(points, choice), cone_rates.at(points, choice)

    def wait_for(rival: jax.Array) -> jax.Array:
        gap, gain = held - cones.at(points, rival), cone_rates.at(points, rival) - held_rate
        wait = jnp.where(gap > least_gap, gap / gain, 0)
        return jnp.where(
            live & (gain > least_gain), jnp.where(lipschitz + wait > lipschitz, wait, 0), jnp.inf
        )

    def shorten(carry: Carry) -> Carry:
        rival, wait, _ = carry
        # The cones at L + wait, over 1 + wait: as the wait grows to inf, only the rates are left.
        near = 1 / (1 + wait.min())
        far = jnp.where(near > 0, wait.min() * near, 1)
        height = jnp.where(program.valid, near * cones.height + far * cone_rates.height, -jnp.inf)
        ahead = dataclasses.replace(cones, height=height, slope=near * cones.slope + far)
        challenger = program.highest(ahead)
        sooner = wait_for(challenger)
        improved = (sooner.min() < wait.min()) & (sooner.min() > 0)
        return jnp.where(sooner < wait, challenger, rival), jnp.minimum(sooner, wait), improved

    start = varying_like((choice, jnp.full_like(value, jnp.inf), jnp.bool_(True)), value)
    rival, wait, _ = lax.while_loop(lambda carry: carry[2], shorten, start)
    return _Vertex(choice=choice, value=value, rate=rate, rival=rival, wait=wait)
