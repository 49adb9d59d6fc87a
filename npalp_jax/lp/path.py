"""How the solution moves with the Lipschitz constant: each value is convex, piecewise linear and falling."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from npalp_jax._util.arrays import Array, ArrayInput, as_array, as_float, is_traced
from npalp_jax._util.pytrees import pytree
from npalp_jax._util.xla import varying_like
from npalp_jax.data.transitions import Transitions, checked
from npalp_jax.errors import InputError
from npalp_jax.lp.chain import Chain, payoff
from npalp_jax.lp.neighbors import Neighbors
from npalp_jax.lp.optimize import run_rounds
from npalp_jax.lp.phases import State, restart, start
from npalp_jax.lp.problem import Problem, assemble, checked_lipschitz, is_lipschitz, make_problem
from npalp_jax.lp.program import Program
from npalp_jax.lp.solution import certify
from npalp_jax.lp.solvers import PolicyIteration
from npalp_jax.lp.status import Status, require_converged, unless_failed
from npalp_jax.metric import Metric
from npalp_jax.policy.basic import basic_cones


@pytree
class Path:
    """Solutions at G values of the Lipschitz constant, from `path` or `homotopy`.

    lipschitz, error_bound, status: [G]. q, and its slope in L: [G, n].
    basic_samples: [G], how many samples the policy needs.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> npalp.path(data, [0.5, 2.0, 4.0], 0.5).check().basic_samples.tolist()
    [1, 2, 2]
    """

    lipschitz: jax.Array  # [G]
    q: jax.Array  # [G, n]: as `Solution.q`
    slope: jax.Array  # [G, n]: dq/dL
    basic_samples: jax.Array  # [G]: how many samples `Policy.sparsify` keeps
    error_bound: jax.Array  # [G]
    status: jax.Array  # [G]

    def check(self) -> "Path":
        """Return the path if every point of it converged, and otherwise raise, naming the cause."""
        require_converged(self.status, self.error_bound)
        return self


@pytree
class Family:
    """The programs of one log for every L. They are affine in L, so neighbours are searched once."""

    at_zero: Program
    height_rate: jax.Array  # [n]: minus the mean distance to each row's neighbours
    offset: Array
    status: jax.Array

    @classmethod
    def of(cls, problem: Problem) -> "Family":
        zero = jnp.zeros_like(problem.lipschitz)
        program, rate, status = jax.jvp(
            lambda lipschitz: assemble(dataclasses.replace(problem, lipschitz=lipschitz)),
            (zero,),
            (zero + 1,),
            has_aux=True,
        )
        offset = problem.base_reward * program.horizon
        return cls(at_zero=program, height_rate=rate.cones.height, offset=offset, status=status)

    def at(self, lipschitz: jax.Array) -> Program:
        lipschitz = jnp.where(is_lipschitz(lipschitz), lipschitz, 0)
        return self._with(self.at_zero.cones.height + lipschitz * self.height_rate, lipschitz)

    @property
    def rate(self) -> Program:
        """The program's derivative in L. Evaluating a choice in it gives the slopes of the values."""
        return self._with(jnp.where(self.at_zero.valid, self.height_rate, -jnp.inf), 1.0)

    def _with(self, height: jax.Array, slope: ArrayLike) -> Program:
        cones = self.at_zero.cones
        cones = dataclasses.replace(cones, height=height, slope=jnp.zeros_like(cones.slope) + slope)
        return dataclasses.replace(self.at_zero, cones=cones)

    def point(
        self,
        lipschitz: jax.Array,
        value: jax.Array,
        rate: jax.Array,
        residual: jax.Array,
        converged: jax.Array,
    ) -> Path:
        """Describe one solution, given its values and their slopes [m]."""
        program = self.at(lipschitz)
        height = program.backup(value)
        usable = is_lipschitz(lipschitz) | (self.status != Status.CONVERGED.value)
        status = jnp.where(usable, self.status, Status.INVALID_LIPSCHITZ.value)
        status, error_bound = certify(program, status, value, self.offset, residual, converged)
        return Path(
            lipschitz=lipschitz,
            q=unless_failed(status, height + self.offset),
            slope=unless_failed(status, jnp.where(program.valid, self.rate.backup(rate), 0)),
            basic_samples=basic_cones(program.cones.with_height(unless_failed(status, height))).sum(),
            error_bound=error_bound,
            status=status,
        )


def evaluate_choice(program: Program, choice: jax.Array) -> jax.Array:
    """Return the values [m] that a fixed choice of samples earns."""
    return Chain.of(program, choice).value(
        payoff(program, choice, program.cones.penalty(program.point, choice))
    )


def path(
    data: Transitions,
    lipschitz: ArrayInput,
    discount: ArrayLike,
    *,
    metric: Metric | None = None,
    neighbors: int | Neighbors = 1,
) -> Path:
    """Solve exactly at each L of a grid, in any order, starting each solve from its neighbour's answer.

    Args:
        data, discount, metric, neighbors: as for `solve`.
        lipschitz: the grid [G].

    Returns:
        A `Path`, with values q [G, n].

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> npalp.path(data, [0.5, 2.0, 4.0], 0.5).q.shape
    (3, 2)
    """
    grid = as_float(as_array(lipschitz, "lipschitz"))
    if grid.ndim != 1 or not grid.size:
        raise InputError(f"lipschitz must be a list of values to solve at, not shape {grid.shape}")
    problem = make_problem(checked(data), 0.0, discount, metric, neighbors)
    if not is_traced(grid):
        for constant in jax.device_get(grid):
            checked_lipschitz(constant, problem.data)
    return _path(problem, grid)


@jax.jit
def _path(problem: Problem, grid: jax.Array) -> Path:
    problem, grid = lax.stop_gradient((problem, grid))
    family, order = Family.of(problem), jnp.argsort(grid)

    def solve_next(last: State, lipschitz: jax.Array) -> tuple[State, Path]:
        program = family.at(lipschitz)
        state = run_rounds(program, PolicyIteration(), restart(program, last))
        rate = evaluate_choice(family.rate, state.candidates.pick(state.slot)[0])
        return state, family.point(lipschitz, state.value, rate, state.pricing.residual, state.converged)

    cold = varying_like(start(family.at_zero, PolicyIteration()), (problem, grid))
    points = lax.scan(solve_next, cold, grid[order])[1]
    return jax.tree.map(lambda field: field[jnp.argsort(order)], points)
