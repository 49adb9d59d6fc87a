"""The entry point: from transitions to a solution."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, use_abstract_mesh
from jax.typing import ArrayLike

from npalp_jax._util.arrays import ArrayInput, as_array, trailing
from npalp_jax.data.transitions import Transitions, checked
from npalp_jax.lp.derivative import differentiable_value
from npalp_jax.lp.neighbors import Neighbors
from npalp_jax.lp.optimize import Optimum, optimize_compiled
from npalp_jax.lp.problem import Problem, assemble, make_problem
from npalp_jax.lp.program import Program
from npalp_jax.lp.solution import Solution, certify
from npalp_jax.lp.solvers import Solver, checked_solver
from npalp_jax.lp.status import Work, unless_failed
from npalp_jax.metric import Metric
from npalp_jax.policy import Policy


def solve(
    data: Transitions,
    lipschitz: ArrayInput,
    discount: ArrayLike,
    *,
    metric: Metric | None = None,
    neighbors: int | Neighbors = 1,
    solver: Solver | None = None,
    mesh: Mesh | None = None,
) -> Solution:
    """Solve the non-parametric approximate LP on the device. Composes with jit, vmap, grad and shard_map.

    Args:
        data: n transitions.
        lipschitz: the most that value may change per unit of distance. One number, or one per integer action.
        discount: in [0, 1).
        metric: Euclidean by default.
        neighbors: how many nearby samples each backup averages.
        solver: `PDHG()` by default.
        mesh: devices that share every search over pairs. The answer is that of one device.

    Returns:
        A `Solution`, with each row's value q [n] and the policy.

    Raises:
        InputError: for unusable values. If they are traced, they give a failed `status` and NaN values.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> solution = npalp.solve(data, lipschitz=2.0, discount=0.5)
    >>> solution.q.tolist(), int(solution.policy.act(0.9))
    ([1.0, 2.0], 1)
    """
    return solve_problem(
        make_problem(checked(data), lipschitz, discount, metric, neighbors, mesh), solver, data
    )


def solve_problem(problem: Problem, solver: Solver | None, data: Transitions) -> Solution:
    """Solve what `make_problem` made of `data`, which is not checked again."""
    # This mesh stands in for any that the caller has set, whose axes may be explicit.
    with contextlib.nullcontext() if problem.mesh is None else use_abstract_mesh(problem.mesh.abstract_mesh):
        return with_logged_actions(_solve(problem, checked_solver(solver)), data)


@jax.jit
def _solve(problem: Problem, solver: Solver) -> Solution:
    # In a caller's jit some columns are constants, and XLA would take seconds to fold reductions over them.
    problem = dataclasses.replace(problem, data=jax.tree.map(lax.optimization_barrier, problem.data))
    program, status = assemble(problem)
    return describe(problem, program, status, optimize_compiled(*lax.stop_gradient((program, solver))))


def with_logged_actions(solution: Solution, data: Transitions) -> Solution:
    """Attach what need not pass through the device: the notes, and the actions in their own dtype."""
    action = as_array(data.action, "action")
    action = action.copy() if isinstance(action, np.ndarray) else action
    return dataclasses.replace(
        solution, policy=dataclasses.replace(solution.policy, action=action, notes=data.notes)
    )


@jax.jit
def describe(problem: Problem, program: Program, status: jax.Array, optimum: Optimum) -> Solution:
    """Turn the solver's point into values, a policy, a status and an error bound."""
    height = program.backup(differentiable_value(program, optimum.choice, optimum.value))
    offset = problem.base_reward * program.horizon
    status, error_bound = certify(program, status, optimum.value, offset, optimum.residual, optimum.converged)
    state, valid = problem.data.state, problem.data.valid
    policy = Policy(
        metric=problem.metric,
        cones=program.cones.with_height(unless_failed(status, height)),
        row=jnp.arange(len(height), dtype=jnp.int32),
        action=None,  # type: ignore[arg-type]  # until `with_logged_actions`
        offset=unless_failed(status, offset),
        lipschitz=problem.lipschitz,
        discount=problem.discount,
        centered_state=jnp.where(trailing(valid, state.ndim), state, state[valid.argmax()][None]),
        valid=valid,
    )
    return Solution(
        q=unless_failed(status, height + offset),
        dual=unless_failed(status, optimum.dual),
        policy=policy,
        status=status,
        residual=unless_failed(status, optimum.residual),
        error_bound=error_bound,
        **{field.name: getattr(optimum, field.name) for field in dataclasses.fields(Work)},
    )
