"""A policy of the paper's form for a checked log: choose the settings that are left out, and solve."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from npalp_jax._util.arrays import ArrayInput, as_float, trailing
from npalp_jax._util.padding import pad_rows, padded_size
from npalp_jax.data.standardization import standardize
from npalp_jax.data.transitions import Transitions
from npalp_jax.lp.neighbors import Neighbors, checked_neighbors
from npalp_jax.lp.optimize import optimize
from npalp_jax.lp.problem import Problem, assemble, checked_lipschitz, make_problem
from npalp_jax.lp.solve import describe, with_logged_actions
from npalp_jax.lp.solvers import Solver
from npalp_jax.metric import Metric, checked_metric
from npalp_jax.policy import Policy
from npalp_jax.policy.report import Convergence


def fit_cones(
    log: Transitions,
    *,
    discount: float,
    lipschitz: ArrayInput | None,
    metric: Metric | None,
    neighbors: int | Neighbors | None,
    solver: Solver,
    mesh: Mesh | None,
    show: Callable[[str], None],
    seed: int = 0,
    judge: Any = None,
    refine: bool = False,
) -> Policy:
    metric_name = "standardised" if metric is None else "given"
    if lipschitz is not None:
        lipschitz = checked_lipschitz(lipschitz, log)
        if metric is None:
            metric = Metric.standardized(log.state, valid=log.valid, angles=log.notes.angles)
    if metric is not None:
        metric = checked_metric(metric, log.state, log.valid, log.notes.angles)
    averaging = None if neighbors is None else _with_standard_actions(neighbors, log)

    choice = None
    if lipschitz is None or averaging is None:
        # This imports SciPy, which a fit with all its settings does not need.
        from npalp_jax.tuning.choice import choose

        choice = choose(
            log,
            float(discount),
            lipschitz=lipschitz,
            metric=metric,
            metric_name=metric_name,
            neighbors=averaging,
            judge=judge,
            refine=refine,
            seed=seed,
            show=show,
        )
    if choice is None:
        assert lipschitz is not None
        problem = make_problem(log, lipschitz, discount, metric, averaging or 1, mesh)
        return _solve_log(log, problem, solver, show)
    problem = make_problem(choice.log, choice.lipschitz, discount, choice.metric, choice.neighbors, mesh)
    policy = _solve_log(choice.log, problem, solver, show)
    show("Estimating the return")
    return dataclasses.replace(policy, report=choice.report(policy))


def _solve_log(log: Transitions, problem: Problem, solver: Solver, show: Callable[[str], None]) -> Policy:
    rows = np.flatnonzero(log.valid).astype(np.int32)
    packed = _packed(problem, rows)

    def show_round(phase: str, pricings: int, residual: float) -> None:
        show(f"{phase}: pricing {pricings}, residual {residual:.1e} of the largest value")

    # One pricing at a time from the host, so that it can report and be interrupted.
    show(f"Compiling for {len(rows):,} transitions")
    program, status = assemble(packed)
    solution = describe(packed, program, status, optimize(program, solver, show_round)).check()
    show("Dropping non-basic samples")
    policy = with_logged_actions(solution, packed.data).policy.sparsify()

    state = np.where(trailing(log.valid, log.state.ndim), problem.data.state, 0)
    row, state, valid = jax.device_put((rows[np.asarray(policy.row)], state, log.valid))
    convergence = Convergence(
        **{field.name: getattr(solution, field.name).item() for field in dataclasses.fields(Convergence)}
    )
    return dataclasses.replace(
        policy, row=row, centered_state=state, valid=valid, notes=log.notes, convergence=convergence
    )


def _packed(problem: Problem, rows: np.ndarray) -> Problem:
    """Keep the valid rows alone, then pad them to a size that other logs share."""
    data, action_id = jax.tree.map(
        lambda column: pad_rows(column[rows], padded_size(len(rows))), (problem.data, problem.action_id)
    )
    return dataclasses.replace(problem, data=data, action_id=action_id)


def _with_standard_actions(neighbors: int | Neighbors, log: Transitions) -> Neighbors:
    """Put continuous actions on the scale of standardised states, unless the caller chose a scale."""
    filled = checked_neighbors(neighbors, log.action)
    chosen = isinstance(neighbors, Neighbors) and neighbors.action_scale is not None
    if chosen or filled.discrete or filled.count == 1:
        return neighbors if isinstance(neighbors, Neighbors) else Neighbors(count=neighbors)
    return dataclasses.replace(filled, action_scale=as_float(standardize(log.action, log.valid).scale))
