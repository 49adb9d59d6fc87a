"""The homotopy of the paper's section 4: jump to the next L at which another sample ties, and pivot."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from npalp_jax._util.arrays import Array
from npalp_jax._util.checks import positive_count
from npalp_jax._util.pytrees import pytree
from npalp_jax._util.xla import varying_like
from npalp_jax.data.transitions import Transitions, checked
from npalp_jax.errors import InputError
from npalp_jax.lp.neighbors import Neighbors
from npalp_jax.lp.optimize import optimize
from npalp_jax.lp.path import Family, Path, evaluate_choice
from npalp_jax.lp.problem import Problem, is_lipschitz, make_problem
from npalp_jax.lp.program import largest
from npalp_jax.lp.solvers import PolicyIteration
from npalp_jax.metric import Metric

TIE = 16  # gaps and rates within this many roundings count as zero
MAX_PIVOTS = 10_000  # at one breakpoint


@pytree
class _Vertex:
    """A choice of samples at one L, and the sample that first overtakes each point's choice as L grows."""

    choice: jax.Array  # [m]
    value: jax.Array  # [m]
    rate: jax.Array  # [m]: dv/dL
    entering: jax.Array  # [m]
    step: jax.Array  # [m]: the growth of L until it ties. Only the least entries are exact


class _Breakpoint(NamedTuple):
    lipschitz: jax.Array
    choice: jax.Array  # [m]


class _Pivoting(NamedTuple):
    vertex: _Vertex
    pivots: jax.Array


class _RatioTest(NamedTuple):
    entering: jax.Array  # [m]
    step: jax.Array  # [m]
    improving: jax.Array


def homotopy(
    data: Transitions,
    lipschitz: Array,
    discount: ArrayLike,
    *,
    breakpoints: int = 100,
    metric: Metric | None = None,
    neighbors: int | Neighbors = 1,
) -> Path:
    """Return the solution at `lipschitz`, which may be 0, and at each of the next `breakpoints` kinks above.

    Values are linear from each point to the next, with the slope given at the lower one. Points after the
    last kink have L = inf and NaN values. Kinks closer than rounding merge, so prefer float64.

    Args:
        data, discount, metric, neighbors: as for `solve`.

    Returns:
        A `Path` of `breakpoints` + 1 points.

    >>> data = npalp.Transitions(
    ...     state=[-9, 3, 1], action=[0, 0, 0], reward=[0, 4, 2], next_state=[0, 0, 0], terminal=[0, 1, 1]
    ... )
    >>> npalp.homotopy(data, 0.0, 0.5, breakpoints=2).lipschitz.tolist()
    [0.0, 1.0, inf]
    """
    problem = make_problem(checked(data), lipschitz, discount, metric, neighbors)
    if problem.lipschitz.ndim:
        raise InputError("the homotopy follows one Lipschitz constant, not one per action")
    return _homotopy(problem, positive_count(breakpoints, "breakpoints"))


@functools.partial(jax.jit, static_argnames="breakpoints")
def _homotopy(problem: Problem, breakpoints: int) -> Path:
    problem = lax.stop_gradient(problem)
    family, first = Family.of(problem), jnp.asarray(problem.lipschitz)
    optimum = optimize(family.at(first), PolicyIteration())

    @jax.jit
    def visit(now: _Breakpoint) -> tuple[_Breakpoint, Path]:
        lipschitz, choice = now
        vertex = _pivot_to_optimum(family, lipschitz, choice)
        step = vertex.step.min()
        residual = family.at(lipschitz).price(vertex.value).residual
        point = family.point(lipschitz, vertex.value, vertex.rate, residual, optimum.converged & (step > 0))
        following = jnp.where(is_lipschitz(lipschitz), lipschitz + step, jnp.inf)
        return _Breakpoint(following, jnp.where(vertex.step == step, vertex.entering, vertex.choice)), point

    def skip(now: _Breakpoint) -> tuple[_Breakpoint, Path]:
        def blank(field: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.full(
                field.shape, jnp.nan if jnp.issubdtype(field.dtype, jnp.floating) else 0, field.dtype
            )

        point = dataclasses.replace(jax.tree.map(blank, shapes), lipschitz=now.lipschitz)
        return now, varying_like(point, problem)

    def advance(now: _Breakpoint, number: jax.Array) -> tuple[_Breakpoint, Path]:
        return lax.cond((now.lipschitz < jnp.inf) | (number == 0), visit, skip, now)

    start = varying_like(_Breakpoint(first, optimum.choice), problem)
    shapes = jax.eval_shape(visit, start)[1]
    return lax.scan(advance, start, jnp.arange(breakpoints + 1))[1]


def _pivot_to_optimum(family: Family, lipschitz: jax.Array, choice: jax.Array) -> _Vertex:
    """Pivot to the tied samples, whose values fall more slowly, until the choice is optimal just above L."""

    def pivot(now: _Pivoting) -> _Pivoting:
        choice = jnp.where(now.vertex.step == 0, now.vertex.entering, now.vertex.choice)
        return _Pivoting(_ratio_test(family, lipschitz, choice), now.pivots + 1)

    def has_ties(now: _Pivoting) -> jax.Array:
        return (now.vertex.step == 0).any() & (now.pivots < MAX_PIVOTS)

    zero = jnp.zeros_like(choice, lipschitz.dtype)
    start = _Pivoting(_Vertex(choice=choice, value=zero, rate=zero, entering=choice, step=zero), jnp.int32(0))
    return lax.while_loop(has_ties, pivot, varying_like(start, family)).vertex


def _ratio_test(family: Family, lipschitz: jax.Array, choice: jax.Array) -> _Vertex:
    """Find the least step over all pairs by Newton's method on the envelope, which is convex in L."""
    program, rates = family.at(lipschitz), family.rate
    value, rate = evaluate_choice(program, choice), evaluate_choice(rates, choice)
    cones, cone_rates = (
        program.cones.with_height(program.backup(value)),
        rates.cones.with_height(rates.backup(rate)),
    )
    points, live, tie = program.point, program.live, TIE * jnp.finfo(value.dtype).eps
    least_gap = tie * (largest(value, live) + largest(cones.height, program.valid))
    least_gain = tie * largest(rate, live)
    # Against the choice's own cone, so that the evaluation's rounding cannot make it tie with itself.
    held, held_rate = cones.at(points, choice), cone_rates.at(points, choice)

    def step_to_tie(entering: jax.Array) -> jax.Array:
        gap, gain = held - cones.at(points, entering), cone_rates.at(points, entering) - held_rate
        step = jnp.where(gap > least_gap, gap / gain, 0)
        return jnp.where(
            live & (gain > least_gain), jnp.where(lipschitz + step > lipschitz, step, 0), jnp.inf
        )

    def shorten(now: _RatioTest) -> _RatioTest:
        entering, step, _ = now
        # The cones at L + step, over 1 + step: as the step grows to inf, only the rates are left.
        near = 1 / (1 + step.min())
        far = jnp.where(near > 0, step.min() * near, 1)
        height = jnp.where(program.valid, near * cones.height + far * cone_rates.height, -jnp.inf)
        ahead = dataclasses.replace(cones, height=height, slope=near * cones.slope + far)
        highest = program.highest(ahead)
        shorter = step_to_tie(highest)
        improved = (shorter.min() < step.min()) & (shorter.min() > 0)
        return _RatioTest(jnp.where(shorter < step, highest, entering), jnp.minimum(shorter, step), improved)

    start = varying_like(_RatioTest(choice, jnp.full_like(value, jnp.inf), jnp.bool_(True)), value)
    entering, step, _ = lax.while_loop(lambda now: now.improving, shorten, start)
    return _Vertex(choice=choice, value=value, rate=rate, entering=entering, step=step)
