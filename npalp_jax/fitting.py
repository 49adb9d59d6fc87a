"""`fit`: the host's way from a log to a policy. It checks, pads, reports progress and raises."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from npalp_jax.arrays import AnyArray, is_traced, padded_size
from npalp_jax.errors import InputError
from npalp_jax.lp.neighbors import Neighbors, checked_neighbors
from npalp_jax.lp.solution import Solution
from npalp_jax.lp.solve import solve_with_progress
from npalp_jax.lp.solvers import Solver
from npalp_jax.metric import Metric
from npalp_jax.policy import Policy
from npalp_jax.progress import activity
from npalp_jax.transitions import Transitions, checked


def fit(
    data: Transitions,
    discount: AnyArray = 0.99,
    *,
    lipschitz: AnyArray,
    metric: Metric | None = None,
    neighbors: int | Neighbors = 1,
    solver: Solver | None = None,
    progress: bool = True,
) -> Policy:
    """Solve a log and return its policy, with the non-basic samples dropped. Raises unless it converged.

    The metric is the standardised one unless given. Progress shows when stderr is a terminal.
    """
    return fit_solution(
        data,
        discount,
        lipschitz=lipschitz,
        metric=metric,
        neighbors=neighbors,
        solver=solver,
        progress=progress,
    ).policy


def fit_solution(
    data: Transitions,
    discount: AnyArray,
    *,
    lipschitz: AnyArray,
    metric: Metric | None = None,
    neighbors: int | Neighbors = 1,
    solver: Solver | None = None,
    progress: bool = True,
) -> Solution:
    """Do `fit`'s work, and keep the solver's report. Its `q` covers the valid rows, then padding."""
    if is_traced(data, discount, lipschitz, metric):
        raise InputError("fit runs on the host: use npalp.solve inside jit, vmap or grad")
    log = checked(data)
    if metric is None:
        metric = Metric.standardized(log.state, valid=log.valid)
    # Solve the valid rows alone, so that a log that is mostly padding costs no more than its content.
    rows = np.flatnonzero(log.valid).astype(np.int32)
    packed = jax.tree.map(lambda column: column[rows], log).padded(padded_size(len(rows)))

    with activity(f"Compiling for {len(rows):,} transitions", progress) as show:
        solution = solve_with_progress(
            packed,
            lipschitz,
            discount,
            metric=metric,
            neighbors=_with_standard_actions(neighbors, log),
            solver=solver,
            on_round=functools.partial(_show_round, show),
        ).check()
        show("Dropping non-basic samples")
        policy = solution.policy.sparsify()

    state = np.zeros((len(log.valid), *policy.state_shape), policy.centered_state.dtype)
    state[rows] = np.asarray(policy.centered_state)[: len(rows)]
    row, state, valid = jax.device_put((rows[np.asarray(policy.row)], state, log.valid.copy()))
    return dataclasses.replace(
        solution, policy=dataclasses.replace(policy, row=row, centered_state=state, valid=valid)
    )


def _show_round(show: Callable[[str], None], phase: str, pricings: int, residual: float) -> None:
    show(f"{phase}: pricing {pricings}, residual {residual:.1e} of the largest value")


def _with_standard_actions(neighbors: int | Neighbors, log: Transitions) -> Neighbors:
    """Put continuous actions on the scale of standardised states, unless the caller chose a scale."""
    given = neighbors.action_scale if isinstance(neighbors, Neighbors) else None
    filled = checked_neighbors(neighbors, log.action)
    if given is None and not filled.discrete:
        given = Metric.standardized(log.action, valid=log.valid).weight
    return dataclasses.replace(filled, action_scale=given)
